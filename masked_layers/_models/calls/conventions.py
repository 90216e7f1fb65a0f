"""transformers' conventions. These are the only names of arguments that decide anything.

`generate` and the collators add inputs that the user never sees, and so cannot declare.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .declaration import Declaration
from .images import PIXELS
from .samples import Samples
from .trees import tensors_in

MASK, POSITIONS = "attention_mask", "position_ids"
BORDERS, DOCUMENT_NUMBERS = "cu_seq_lens_q", "seq_idx"
# What describes a packed row, and so means nothing to one of its documents.
OF_PACKED_ROWS = (BORDERS, DOCUMENT_NUMBERS, "cu_seq_lens_k", "max_length_q", "max_length_k")
LABELS, IGNORED = ("labels", "shift_labels"), -100
LAST_COLUMNS = "logits_to_keep"
PREPARED_MASK = (
    "mask_model cannot read a mask that was prepared for the attention layers, as generate_batch "
    "and the outer part of some models do. Mask the whole model and call generate, or call "
    "unmask_model."
)
# The inputs that go with each mask, and their padded axis.
COVERED = {
    MASK: {
        "input_ids": 1,
        "inputs_embeds": 1,
        "token_type_ids": 1,
        POSITIONS: -1,
        "labels": 1,
        "shift_labels": 1,
        "special_tokens_mask": 1,
        "global_attention_mask": 1,
        "encoder_outputs.last_hidden_state": 1,
    },
    "decoder_attention_mask": {
        "decoder_input_ids": 1,
        "decoder_inputs_embeds": 1,
        "decoder_position_ids": -1,
        "labels": 1,
    },
}


def belongs_elsewhere(name: str, mask: str, given: Collection[str], taken: Collection[str]) -> bool:
    """Whether an input goes with another sequence. `taken` are the names that the model takes."""
    if mask == MASK and name.startswith(PIXELS) and "input_ids" in given:
        return True
    own = mask.partition("_")[0]
    others = {"decoder", *(n.partition("_")[0] for n in given if n.endswith("_mask"))}
    others -= {own, "attention", "input", "position", "token"}
    first = name.partition("_")[0]
    has_decoder = "decoder" in others and any(n.startswith("decoder_") for n in (*given, *taken))
    is_shared = first == "decoder" or sum(n.partition("_")[0] == first for n in given) > 1
    return (first in others and is_shared) or (name == "labels" and has_decoder)


def advice_for(given: Collection[str]) -> str | None:
    """Returns what to do if a model takes this batch, but refuses one of its samples."""
    if "input_ids" in given and any(name.startswith(PIXELS) for name in given):
        return (
            "To take such images, mask only the language model, as in "
            f'mask_model(model.get_decoder(), "{MASK}").'
        )
    if "input_features" in given:
        return "If the model needs its padding, as Whisper does, call unmask_model on it."
    return None


def dotted_names(given: Mapping[str, Any]) -> list[str]:
    """Those of the table that reach into an argument of this call."""
    is_given = isinstance(given.get("encoder_outputs"), Mapping)
    return ["encoder_outputs.last_hidden_state"] if is_given else []


def completed(
    declared: Declaration, given: Mapping[str, Any], taken: Collection[str]
) -> Declaration:
    """With the inputs of the table that have their mask's length, and that nothing covers yet."""
    named, whole = {name for covered in declared.values() for name in covered}, dict(declared)
    for mask in declared.keys() & COVERED.keys():
        width = given[mask].shape[-1] if isinstance(given.get(mask), Tensor) else None
        for name, axis in COVERED[mask].items():
            found = tensors_in(given.get(name)) if name in given and name not in named else []
            is_long = all(x.ndim > 1 and x.shape[axis] == width for x in found)
            is_own = not belongs_elsewhere(name, mask, given, taken)
            if (
                found
                and is_long
                and is_own
                and (name != "labels" or _are_by_position(found[0], given))
            ):
                whole[mask] = whole[mask] | {name: (axis,)}
    return whole


def _are_by_position(labels: Tensor, given: Mapping[str, Any]) -> bool:
    """Floats `[N, K]` are those of K classes, and a waveform's labels are its transcript."""
    has_tokens = any(given.get(name) is not None for name in ("input_ids", "inputs_embeds"))
    return not labels.is_floating_point() and (has_tokens or "decoder_attention_mask" in given)


def counts_the_padding(name: str, x: Tensor) -> bool:
    """Whether it holds the positions 0, 1, 2... of the padded row."""
    return name == POSITIONS and bool((x == torch.arange(x.shape[-1], device=x.device)).all())


def with_own_positions(samples: Samples) -> Samples:
    """Positions 0, 1, 2... of the padded row mean a sample's own, also if it starts later."""
    if POSITIONS not in samples.names:
        return samples
    x, role = samples.given[POSITIONS], samples.roles[samples.names.index(POSITIONS)]
    starts = samples.extents[role.padded[-1][1]].starts if role.padded else ()
    if not (starts and x.ndim == 2 and counts_the_padding(POSITIONS, x)):
        return samples
    own = (x - torch.tensor(starts, device=x.device)[:, None]).clamp_min(0)
    return samples.with_values({POSITIONS: own})


def is_a_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def has_a_cache(given: Mapping[str, Any]) -> bool:
    return any(map(is_a_cache, given.values()))


def is_a_filled_cache(value: Any) -> bool:
    try:
        return is_a_cache(value) and int(value.get_seq_length()) > 0
    except ValueError:  # in older transformers, a cache without attention layers has no length
        return bool(value.has_previous_state())


def has_a_filled_cache(given: Mapping[str, Any]) -> bool:
    return any(map(is_a_filled_cache, given.values()))


def with_finite_padding(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a call with a cache, which has only the model's masking. That cannot hide a NaN."""
    x, mask = given.get("inputs_embeds"), given.get(MASK)
    if not (has_a_cache(given) and isinstance(x, Tensor) and isinstance(mask, Tensor)):
        return given
    if x.ndim != 3 or mask.ndim != 2 or mask[:, -x.shape[1] :].shape != x.shape[:2]:
        return given
    return {**given, "inputs_embeds": x.where(mask[:, -x.shape[1] :, None].to(x.device) != 0, 1)}


def position_limit(model: Any) -> int | None:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def room_in(cache: Any) -> int | None:
    """Returns how many positions a static cache takes."""
    sizes = [getattr(layer, "max_cache_len", None) for layer in getattr(cache, "layers", ())]
    return max(filter(None, sizes), default=None)


def has_a_source(given: Mapping[str, Any]) -> bool:
    """Whether the mask is that of an encoder's input, and so does not grow with the cache."""
    names = "encoder_outputs", "decoder_input_ids", "decoder_inputs_embeds"
    return any(given.get(name) is not None for name in names)


def own_positions(mask: Tensor) -> Tensor:
    return ((mask != 0).cumsum(1) - 1).clamp_min(0)


def has_own_positions(mask: Tensor, given: Mapping[str, Any]) -> bool:
    """Whether the positions of a step from a cache, if it has any, leave the padding out."""
    positions = given.get(POSITIONS)
    if not isinstance(positions, Tensor) or has_a_source(given):
        return True
    if positions.ndim == 3:  # along each axis of an image, which only the caller can know
        return True
    new = slice(-positions.shape[-1], None)
    return bool(
        ((positions.to(mask.device) == own_positions(mask)[:, new]) | (mask[:, new] == 0)).all()
    )
