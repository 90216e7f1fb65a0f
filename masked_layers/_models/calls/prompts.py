"""A call of transformers' `generate`, read as prompts of which each could be a call by itself."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.transfers import send
from . import images
from .containers import closed
from .conventions import MASK, is_a_cache, is_a_filled_cache, position_limit
from .extents import included
from .reading import Reader
from .samples import Samples
from .trees import tensors_in

FIRST_ARGUMENTS = ("inputs", "generation_config")
CALLBACKS = ("logits_processor", "stopping_criteria")
# What generate takes for itself, beside the options of its configuration.
_OWN_ARGUMENTS = {
    *CALLBACKS,
    "generation_config",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
    "assistant_tokenizer",
    "tokenizer",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "custom_generate",
}
_DEFAULT_NEW_TOKENS = 20

Columns = Sequence[Tensor]  # for each padded axis, `[rows, width]`: where its entries come from


def is_generative(module: Any) -> bool:
    kind = type(module)
    return hasattr(kind, "generate") and hasattr(kind, "main_input_name")


def first_input_of(model: Any) -> str:
    encoder = getattr(model, "encoder", None) if model.config.is_encoder_decoder else None
    return getattr(encoder, "main_input_name", model.main_input_name)


def _rows_of(cache: Any, rows: Sequence[int]) -> Any:
    """Returns a copy. `deepcopy` would refuse a tensor that has a history."""
    part = copy.deepcopy(cache, {id(x): x.detach().clone() for x in tensors_in(cache)})
    part.reorder_cache(torch.tensor(rows, device="cpu"))
    return part


class Prompts:
    """`given` has the arguments by their names, the first one as the model calls it."""

    def __init__(self, model: Any, reader: Reader, given: dict[str, Any]) -> None:
        self.model, self.given = model, given
        self.has_an_encoder = bool(model.config.is_encoder_decoder)
        if given.get(MASK) is None and (mask := self._mask_of_the_ids()) is not None:
            given[MASK] = mask
        inputs = {
            name: value
            for name, value in given.items()
            if not (name in _OWN_ARGUMENTS or hasattr(model.generation_config, name))
            and (isinstance(value, Tensor) or name == "encoder_outputs")
        }
        mask, ids = given.get(MASK), given.get("input_ids", given.get("inputs_embeds"))
        is_readable = isinstance(mask, Tensor) and mask.ndim == 2
        is_readable &= ids is None or getattr(mask, "shape", None) == ids.shape[:2]
        self._samples = reader.read(images.by_prompt(model, inputs), 0) if is_readable else None
        self.is_padded = self._samples is not None and not self._samples.is_full()
        self.is_a_batch = self._samples is not None and self._samples.count > 1
        # Such as a mask that also covers a cache. Each step is then a call like any other.
        self.is_unread = mask is not None and self._samples is None

    @property
    def samples(self) -> Samples:
        assert self._samples is not None
        return self._samples

    def option(self, name: str) -> Any:
        """Returns the value that generate will use, or None for its default."""
        if name in self.given:
            return self.given[name]
        configs = self.given.get("generation_config"), self.model.generation_config
        return next((n for own in configs if (n := getattr(own, name, None)) is not None), None)

    def ends(self) -> list[int]:
        ids = self.option("eos_token_id")
        return [] if ids is None else torch.as_tensor(ids).flatten().tolist()

    def _mask_of_the_ids(self) -> Tensor | None:
        """Given no mask, generate takes the padding token for padding, unless that ends a text."""
        ids, pad = self.given.get("input_ids"), self.option("pad_token_id")
        if self.has_an_encoder or ids is None or pad is None or pad in self.ends():
            return None
        return None if (mask := ids != pad).all() else mask.long()

    def is_text(self) -> bool:
        """Whether a prompt can be cut short. With another input, the cut may lose an image."""
        return self.samples.is_padded_throughout()

    def caches(self) -> list[Any]:
        return [value for value in self.given.values() if is_a_cache(value)]

    def filled_caches(self) -> dict[str, Any]:
        return {name: own for name, own in self.given.items() if is_a_filled_cache(own)}

    @functools.cached_property
    def places(self) -> list[list[Tensor]]:
        """For each padded axis and each prompt, the columns that it includes."""
        samples = self.samples
        masks = [included(n, samples.given[n].cpu(), samples.terms.means) for n in samples.masks]
        return [[row.nonzero().flatten() for row in mask] for mask in masks]

    @property
    def lengths(self) -> list[int]:
        """Those that the first mask gives."""
        return list(map(len, self.places[0]))

    @functools.cached_property
    def padding_ids(self) -> list[int]:
        """The least and the greatest of the ids that the padding holds."""
        if (ids := self.given.get("input_ids")) is None or not self.is_padded:
            return []
        held = ids.cpu()[self.samples.given[MASK].cpu() == 0]
        return sorted({*map(int, held.aminmax())}) if held.numel() else []

    def most_new_tokens(self) -> int:
        if (count := self.option("max_new_tokens")) is not None:
            return count
        return self.option("max_length") or _DEFAULT_NEW_TOKENS

    def position_limit(self) -> int | None:
        return position_limit(self.model)

    def why_apart(self) -> str | None:
        """Returns why no model, however well it masks, can take these prompts as one batch."""
        option, counting = self.option, ["encoder_no_repeat_ngram_size", "token_healing"]
        if option("encoder_repetition_penalty") not in (None, 1):
            return "encoder_repetition_penalty counts the padding"
        count = getattr(self.model.config.get_text_config(), "vocab_size", None) or math.inf
        if not all(
            0 <= n < count or n == count == option("pad_token_id") for n in self.padding_ids
        ):
            return "the padding holds an id that the model lacks"
        if not self.has_an_encoder:
            if not all(
                len(own) and own[-1] == self.samples.widths[0] - 1 for own in self.places[0]
            ):
                return "a prompt ends in padding"
            counting += ["min_length"] * (option("min_new_tokens") is None)
            counting += ["no_repeat_ngram_size", "bad_words_ids", "sequence_bias"]
            counting += ["watermarking_config", "exponential_decay_length_penalty", "penalty_alpha"]
            counting += ["guidance_scale"] * (option("guidance_scale") != 1)
            counting += ["forced_bos_token_id"] * (min(self.lengths) == 1)
        if self.samples.count == 1 and not self.caches():
            return "it is one prompt"
        return next((f"{name} counts the padding" for name in counting if option(name)), None)

    def greatest_width(self) -> int | None:
        """Returns a limit that generate sets on the padded texts, and not on their new tokens."""
        if self.has_an_encoder or self.option("max_new_tokens") is not None:
            return None
        limit = self.position_limit()
        is_near = limit and self.samples.widths[0] + _DEFAULT_NEW_TOKENS > limit
        return self.option("max_length") or (limit if is_near else None)

    def why_apart_if_long(self) -> str | None:
        """Returns why the batch would be wrong, or be given up, if its texts grew long enough."""
        if self.greatest_width() is not None:
            return "max_length counts the padding"
        limit = None if self.has_an_encoder else self.position_limit()
        may_outgrow = limit and max(self.lengths) + self.most_new_tokens() > limit
        if may_outgrow and (self.option("do_sample") or self.given.get("streamer") is not None):
            return "the texts may grow beyond max_position_embeddings"
        return None

    def taken(self, rows: Sequence[int], columns: Columns, masks: Columns) -> dict[str, Any]:
        """Returns the model's inputs for these prompts, made of these columns."""
        samples, parts = self.samples, []
        for x, role in zip(samples.tensors, samples.roles, strict=True):
            each = []
            for number, row in enumerate(rows):
                own = x if role.batch is None else x.narrow(role.batch, row, 1)
                for axis, extent in role.padded:
                    own = own.index_select(axis, send(columns[extent][number], x.device))
                each.append(own)
            if role.batch is None and not role.padded:
                parts.append(x)
            else:
                parts.append(torch.cat(each, role.batch or 0))
        named = {n: x.to(samples.given[n]) for n, x in zip(samples.masks, masks, strict=True)}
        lists = {name: own for name, own in samples.others(rows).items() if name in samples.lists}
        return images.joined(closed(samples.filled(parts, named) | named | lists))

    def groups(self) -> list[list[int]]:
        """Returns the prompts of each length."""
        found: dict[Any, list[int]] = {}
        for row in range(self.samples.count):
            found.setdefault(tuple(len(own[row]) for own in self.places), []).append(row)
        return list(found.values())

    def without_padding(self, rows: Sequence[int]) -> dict[str, Any]:
        """Returns the arguments of generate for prompts of one length."""
        columns = [torch.stack([own[row] for row in rows]) for own in self.places]
        given = {name: x for name, x in self.given.items() if name not in self.samples.lists}
        given |= self.taken(rows, columns, [torch.ones_like(x) for x in columns])
        if allowed := given.get("prefix_allowed_tokens_fn"):
            given["prefix_allowed_tokens_fn"] = lambda number, ids: allowed(rows[number], ids)
        for name in ("negative_prompt_ids", "negative_prompt_attention_mask"):
            if given.get(name) is not None and len(given[name]) > 1:
                given[name] = given[name][list(rows)]
        caches = {name: _rows_of(cache, rows) for name, cache in self.filled_caches().items()}
        return {name: value for name, value in given.items() if not is_a_cache(value)} | caches

    def _with_sound_padding(self) -> dict[str, Any]:
        """Returns the inputs with each prompt's last entry in its padding, as a probe has it.

        Attention cannot mask a NaN. The ids stay, since callbacks and the result show them.
        """
        samples, columns = self.samples, []
        pairs = zip(samples.names, samples.roles, strict=True)
        if {name for name, role in pairs if role.padded} <= {"input_ids", MASK}:
            return {}
        for places, width in zip(self.places, samples.widths, strict=True):
            lasts = torch.tensor([own[-1] if len(own) else 0 for own in places], device="cpu")
            columns.append(lasts[:, None].repeat(1, width))
            for row, own in zip(columns[-1], places, strict=True):
                row[own] = own
        masks = [samples.given[name] for name in samples.masks]
        inputs = self.taken(range(samples.count), columns, masks)
        return {name: value for name, value in inputs.items() if name != "input_ids"}

    def as_one_batch(self, on_step: Callable[[int], None]) -> dict[str, Any]:
        """Returns the arguments of generate. `on_step` is told the width after each new token."""
        import transformers

        def never(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            on_step(ids.shape[1])
            return ids.new_zeros(len(ids), dtype=torch.bool)

        criteria = transformers.StoppingCriteriaList(self.given.get("stopping_criteria") or [])
        criteria.append(never)
        given = self.given | {"stopping_criteria": criteria}
        read = images.joined(self.samples.given)
        given |= {name: x for name, x in read.items() if isinstance(given.get(name), Tensor)}
        given |= self._with_sound_padding()
        penalty, ids = self.option("repetition_penalty"), given.get("input_ids")
        if penalty in (None, 1) or ids is None or self.has_an_encoder:
            return given
        # The penalty would count the padding, so it sees the prompt's last token there.
        stock = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
        seen = ids.where(given[MASK].bool(), ids[:, -1:])

        def penalised(ids: Any, scores: Any) -> Tensor:
            start = seen.to(ids.device).repeat_interleave(len(ids) // len(seen), 0)
            return stock(torch.cat([start, ids[:, seen.shape[1] :]], 1), scores)

        processors = transformers.LogitsProcessorList(given.get("logits_processor") or [])
        processors.insert(0, penalised)
        return given | {"repetition_penalty": 1.0, "logits_processor": processors}

    def settings(self) -> dict[str, Any]:
        """Returns the arguments that are no inputs, but may change what the model computes."""
        config = self.model.generation_config
        names = ["use_cache", "cache_implementation", "cache_config", "prefill_chunk_size"]
        names += ["pad_token_id", "decoder_start_token_id"]
        chosen = {name: own for name in names if (own := self.option(name)) is not None}
        if any(getattr(cache, "is_compileable", False) for cache in self.caches()):
            chosen["cache_implementation"] = "static"
        return chosen | {
            name: value
            for name, value in self.given.items()
            if not (name in _OWN_ARGUMENTS or hasattr(config, name) or is_a_cache(value))
            and name not in self.samples.given
        }

    def for_a_probe(self, steps: int) -> dict[str, Any]:
        """Returns options under which every prompt gets the same tokens, and shows its logits."""
        import transformers

        token = next(
            n for n in range(5, 99) if n not in [*self.ends(), self.option("pad_token_id")]
        )

        def forced(_: Tensor, scores: Tensor) -> Tensor:
            is_token = (
                torch.arange(scores.shape[1], device=scores.device) == token % scores.shape[1]
            )
            return torch.where(is_token, 0, -torch.inf).expand_as(scores).to(scores)

        return self.settings() | {
            "logits_processor": transformers.LogitsProcessorList([forced]),
            "max_new_tokens": steps,
            "max_length": None,
            "num_beams": 1,
            "num_return_sequences": 1,
            "output_logits": True,
            "return_dict_in_generate": True,
            "disable_compile": True,
            "synced_gpus": False,
        }
