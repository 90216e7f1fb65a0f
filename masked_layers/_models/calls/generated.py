"""What `generate` gave for groups of prompts, laid out as it would be for their batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .conventions import MASK
from .prompts import CALLBACKS, Prompts

# transformers' callbacks that hold no row, column or state of one call.
_FOR_ANY_TEXTS = """EosTokenCriteria StopStringCriteria TemperatureLogitsWarper TopKLogitsWarper
    TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper EpsilonLogitsWarper EtaLogitsWarper
    NoRepeatNGramLogitsProcessor NoBadWordsLogitsProcessor SequenceBiasLogitsProcessor
    SuppressTokensLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization"""


def _takes_any_texts(callback: Any) -> bool:
    kind = type(callback)
    return kind.__module__.startswith("transformers.") and kind.__name__ in _FOR_ANY_TEXTS.split()


def _bar_to_cutting(prompts: Prompts, cache: Any) -> str | None:
    import transformers

    if type(cache) is not transformers.DynamicCache or prompts.has_an_encoder:
        return "is no DynamicCache of a decoder"
    if any((prompts.option(name) or 1) > 1 for name in ("num_beams", "num_return_sequences")):
        return "has several rows for each prompt"
    is_whole = prompts.samples.given[MASK][:, : int(cache.get_seq_length())].all()
    return None if is_whole else "holds padding"


def bar_to_groups(prompts: Prompts) -> str | None:
    """Returns what would not be as in the batch."""
    given, samples = prompts.given, prompts.samples
    for cache in prompts.filled_caches().values():
        if bar := _bar_to_cutting(prompts, cache):
            return f"the cache that it is given {bar}"
    for name in CALLBACKS if samples.count > 1 else ():
        if not all(map(_takes_any_texts, given.get(name) or ())):
            return f"{name} may rely on the rows and columns of the batch"
    if names := [n for n in ("output_attentions", "output_hidden_states") if prompts.option(n)]:
        return f"{names[0]} needs one batch"
    if len(samples.masks) > 1:
        return "the decoder's prompts have a mask"
    return None


def _stacked(parts: Sequence[Tensor], order: Tensor, fill: Any) -> Tensor:
    width = max(x.shape[-1] for x in parts) if parts[0].ndim > 1 else None
    parts = [x if width is None else F.pad(x, (0, width - x.shape[-1]), value=fill) for x in parts]
    return torch.cat(list(parts))[_each(order, sum(map(len, parts))).to(parts[0].device)]


def _each(rows: Tensor, count: int) -> Tensor:
    """Returns the places of these prompts' beams or samples, of which there are `count` in all."""
    copies = count // len(rows)
    return (rows[:, None] * copies + torch.arange(copies, device="cpu")).flatten()


def _sequences(
    prompts: Prompts, groups: Sequence[Sequence[int]], parts: Sequence[Tensor], order: Tensor
) -> Tensor:
    pad = prompts.option("pad_token_id")
    pad = next(iter(prompts.ends()), 0) if pad is None else pad
    if prompts.has_an_encoder or (ids := prompts.given.get("input_ids")) is None:
        return _stacked(parts, order, pad)
    lengths = prompts.lengths
    new = [x[:, lengths[rows[0]] :] for rows, x in zip(groups, parts, strict=True)]
    tokens = _stacked(new, order, pad)
    return torch.cat([ids.to(tokens).repeat_interleave(len(tokens) // len(ids), 0), tokens], 1)


def _by_step(parts: Sequence[Sequence[Tensor]], order: Tensor) -> tuple[Tensor, ...]:
    """Scores are 0 after a group has ended."""
    return tuple(
        _stacked([own[n] if n < len(own) else torch.zeros_like(own[0]) for own in parts], order, 0)
        for n in range(max(map(len, parts)))
    )


def _beams(groups: Sequence[Sequence[int]], parts: Sequence[Tensor], beams: int) -> list[Tensor]:
    """Returns the indices of each group's beams as those of the batch's."""
    places = [_each(torch.tensor(rows, device="cpu"), len(rows) * beams) for rows in groups]
    return [own.to(x)[x.long()].where(x >= 0, x) for own, x in zip(places, parts, strict=True)]


def laid_out(prompts: Prompts, groups: Sequence[Sequence[int]], results: Sequence[Any]) -> Any:
    """No cache is the batch's, so the result has none."""
    order = torch.tensor([row for rows in groups for row in rows], device="cpu").argsort()
    if isinstance(first := results[0], Tensor):
        return _sequences(prompts, groups, results, order)
    fields: dict[str, Any] = {}
    for name in first:
        parts = [own[name] for own in results]
        if name == "sequences":
            fields[name] = _sequences(prompts, groups, parts, order)
        elif name == "beam_indices":
            fields[name] = _stacked(_beams(groups, parts, prompts.option("num_beams")), order, -1)
        elif name in ("scores", "logits"):
            fields[name] = _by_step(parts, order)
        elif isinstance(parts[0], Tensor):
            fields[name] = _stacked(parts, order, 0)
    return type(first)(**fields)


def stream(prompts: Prompts, streamer: Any, result: Any) -> None:
    """Tells a streamer what the batch would have told it, once all groups have ended."""
    sequences = (result if isinstance(result, Tensor) else result["sequences"]).cpu()
    ids = prompts.given.get("decoder_input_ids" if prompts.has_an_encoder else "input_ids")
    start = int(prompts.has_an_encoder) if ids is None else ids.shape[1]
    streamer.put(sequences[:, :start])
    for tokens in sequences[:, start:].unbind(1):
        streamer.put(tokens)
    streamer.end()
