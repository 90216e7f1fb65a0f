"""`logits_to_keep`, which counts the padded batch's columns, as each sample's own positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.transfers import send
from .conventions import LAST_COLUMNS
from .declaration import FIRST_ROW
from .samples import Samples
from .trees import mapped


def with_own_columns(samples: Samples, kept: int | Tensor) -> Samples:
    """A column in a sample's padding gets the logits of its nearest position."""
    given = samples.given
    has_decoder = any(
        given.get(f"decoder_{name}") is not None for name in ("input_ids", "inputs_embeds")
    )
    mask = (
        samples.masks.get("decoder_attention_mask")
        if has_decoder
        else next(iter(samples.masks.values()))
    )
    extent = None if mask is None else samples.extents[mask.extents[0]]
    if not isinstance(kept, Tensor):
        if extent is None or extent.is_left() or {*extent.lengths} <= {0, extent.width}:
            return samples  # every sample ends where the batch does
        kept = torch.arange(max(extent.width - kept, 0), extent.width, device="cpu")
    columns = send(kept.nonzero().flatten() if kept.dtype == torch.bool else kept, samples.device)
    columns = columns.expand(samples.count, *columns.shape)
    if extent is not None:
        ends = [extent.starts or [0] * samples.count, [max(n - 1, 0) for n in extent.lengths]]
        starts, lasts = send(torch.tensor(ends, device="cpu"), samples.device).view(
            2, -1, *[1] * (columns.ndim - 1)
        )
        columns = (columns + (columns < 0) * extent.width - starts).clamp_min(0).minimum(lasts)
    return Samples({**given, LAST_COLUMNS: 0, FIRST_ROW + LAST_COLUMNS: columns}, samples.terms)


def of_packed_rows(result: Any, given: Mapping[str, Any]) -> Any:
    """Documents get all their logits, so the columns that were asked for are picked afterwards."""
    kept = given.get(LAST_COLUMNS)
    if not (isinstance(kept, Tensor) or kept):
        return result
    if not isinstance(result, Mapping) or result.get("logits") is None:
        raise ValueError(f"With packed documents, {LAST_COLUMNS} needs logits returned by name.")
    columns = kept if isinstance(kept, Tensor) else slice(-kept, None)
    return mapped(lambda y: y[:, columns] if y is result["logits"] else y, result)
