"""How transformers says that a row holds several documents, as its flattening collator does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .conventions import BORDERS, DOCUMENT_NUMBERS, POSITIONS, has_a_filled_cache
from .documents import numbered
from .extents import included


def _tokens_of(given: Mapping[str, Any]) -> Tensor | None:
    found = (given.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((x for x in found if isinstance(x, Tensor) and x.ndim > 1), None)


def _before(values: Tensor, is_included: Tensor) -> Tensor:
    """Returns the value at the last included position before each, or else that at position 0."""
    places = (torch.arange(values.shape[1], device="cpu") * is_included).cummax(1).values
    return values.gather(1, torch.cat([places[:, :1], places[:, :-1]], 1))


def _restarts(positions: Tensor, is_included: Tensor) -> Tensor:
    """Positions that stand still, or fall back to several places, are the user's own scheme."""
    is_later = is_included & (is_included.cumsum(1) > 1)
    rises = positions > _before(positions, is_included)
    first = positions.gather(1, is_included.long().argmax(1, keepdim=True))
    start = positions.where(is_included, first).amin(1, keepdim=True)
    falls = is_later & ~rises
    is_counting = (is_later & rises).any() & (~falls | (positions == start)).all(1, keepdim=True)
    return falls & is_counting & ((start == 0) | (start == first))


def documents_in(given: Mapping[str, Any], name: str) -> Tensor | None:
    """Returns the documents' numbers `[N, L]` on the host, or None if no row has several."""
    tokens, mask = _tokens_of(given), given.get(name)
    told = {key: given.get(key) for key in (POSITIONS, DOCUMENT_NUMBERS, BORDERS)}
    told = {key: x for key, x in told.items() if isinstance(x, Tensor)}
    if tokens is None or not told or not tokens.numel() or has_a_filled_cache(given):
        return None
    shape = tokens.shape[:2]
    if mask is not None and getattr(mask, "shape", None) != shape:
        return None
    is_first = torch.zeros(shape, dtype=torch.bool, device="cpu")
    is_included = ~is_first if mask is None else included(name, mask.cpu(), "included")
    for key, x in told.items():
        assert isinstance(x, Tensor)
        if key == BORDERS:
            borders = x.cpu().long()
            is_first.view(-1)[borders[borders < is_first.numel()]] = True
        elif x.shape in (shape, (1, shape[1])) and not x.is_floating_point():
            own = x.cpu().expand(shape)
            is_other = own != _before(own, is_included)
            is_first |= _restarts(own, is_included) if key == POSITIONS else is_other & is_included
    numbers = numbered(is_first, is_included)
    has_several = (numbers != numbers.amax(1, keepdim=True)) & is_included
    return numbers if has_several.any() else None


def mask_for_documents(given: Mapping[str, Any], name: str) -> Tensor | None:
    """For a call without a mask. Returns one that includes everything, if there are documents."""
    if documents_in(given, name) is None or (tokens := _tokens_of(given)) is None:
        return None
    return torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
