"""Making masks."""

from collections.abc import Sequence
from typing import Literal, cast, overload

import torch
from torch import Tensor

from .._core.alignment import as_bool, check_device
from .._core.checks import as_size, check_choice, check_integers, check_range, check_values
from .._core.runtime import has_values

PaddingSide = Literal["right", "left"]


def lengths_to_mask(
    lengths: Tensor | Sequence[int],
    max_length: int | None = None,
    *,
    padding_side: PaddingSide = "right",
) -> Tensor:
    """A bool mask that includes `lengths` positions of each sequence.

    Args:
        lengths: Integers `[*]`, from 0 to `max_length`.
        max_length: The padded length. None takes the largest length, which makes the shape depend
            on the data: give it on an accelerator and under `vmap`, compilation or export.
        padding_side: "right" or "left".

    Returns:
        A mask `[*, max_length]`.

    Example:
        >>> lengths_to_mask(torch.tensor([1, 3]), padding_side="left")
        tensor([[False, False,  True],
                [ True,  True,  True]])
    """
    check_choice("padding_side", padding_side, ("right", "left"))
    if not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths)
        lengths = lengths if lengths.numel() else lengths.long()  # [] would be floating
    check_integers("lengths", lengths)
    lengths = lengths.long()
    if max_length is None:
        max_length = cast(int, lengths.max().clamp_min(0).item()) if lengths.numel() else 0
    else:
        max_length = as_size("max_length", max_length, least=0)
    check_range("lengths", lengths, max_length + 1, "None may be negative or exceed max_length.")
    positions = torch.arange(max_length, device=lengths.device)
    if padding_side == "left":
        positions = max_length - 1 - positions
    return positions < lengths.unsqueeze(-1)


@overload
def pair_mask(mask: Tensor, other: Tensor | None = None) -> Tensor: ...
@overload
def pair_mask(mask: None, other: Tensor | None = None) -> Tensor | None: ...
def pair_mask(mask: Tensor | None, other: Tensor | None = None) -> Tensor | None:
    """A bool mask that includes a pair when both of its members are included.

    Args:
        mask: `[*, N]`. None includes all, and gives None, or `[*, 1, M]` with an `other`.
        other: `[*, M]`, where a leading axis may have size 1. None means `mask` again.

    Returns:
        A mask `[*, N, M]`.

    Example:
        >>> pair_mask(torch.tensor([1, 0]), torch.tensor([1, 1, 0]))
        tensor([[ True,  True, False],
                [False, False, False]])
    """
    if mask is None:
        return None if other is None else as_bool(other, "other").unsqueeze(-2)
    check_values("mask", mask)
    rows = columns = as_bool(mask)
    if other is not None:
        check_values("other", other)
        check_device("other", other, mask)
        sizes = zip(mask.shape[:-1], other.shape[:-1], strict=False)
        if other.ndim != mask.ndim or any(a != b and a != 1 and b != 1 for a, b in sizes):
            raise ValueError(
                f"mask [*, N] and other [*, M] must share their leading axes, got "
                f"{list(mask.shape)} and {list(other.shape)}. An axis may have size 1."
            )
        columns = as_bool(other, "other")
    return rows.unsqueeze(-1).logical_and(columns.unsqueeze(-2))


def segment_ids(*, cu_seqlens: Tensor | None = None, position_ids: Tensor | None = None) -> Tensor:
    """Number the sequences of a packed batch, for `segments=` and `masked_segment_pool`.

    Args:
        cu_seqlens: Where each sequence starts, from 0, and then the total length `T`. The result's
            shape depends on these values, so an accelerator waits.
        position_ids: `[*, T]`. A sequence starts wherever they fail to rise.

    Returns:
        Ids from 0 within each packed row: `[T]`, or `[*, T]` for `position_ids`.

    Example:
        >>> segment_ids(cu_seqlens=torch.tensor([0, 2, 5]))
        tensor([0, 0, 1, 1, 1])
        >>> segment_ids(position_ids=torch.tensor([[0, 1, 0, 1, 2]]))
        tensor([[0, 0, 1, 1, 1]])
    """
    if position_ids is not None and cu_seqlens is None:
        check_values("position_ids", position_ids)
        check_integers("position_ids", position_ids)
        starts = position_ids[..., 1:] <= position_ids[..., :-1]
        first = torch.zeros_like(position_ids[..., :1], dtype=torch.int64)
        return torch.cat([first, starts.long().cumsum(-1)], -1)
    if cu_seqlens is None or position_ids is not None:
        raise TypeError("segment_ids takes exactly one of cu_seqlens= and position_ids=.")
    check_integers("cu_seqlens", cu_seqlens)
    if cu_seqlens.ndim != 1 or not len(cu_seqlens):
        raise ValueError(
            f"cu_seqlens must be [sequences + 1], got shape {list(cu_seqlens.shape)}. "
            "For several packed rows, pass position_ids."
        )
    lengths = cu_seqlens.long().diff()
    if has_values(cu_seqlens) and (cu_seqlens[0] != 0 or (lengths < 0).any()):
        raise ValueError(
            f"cu_seqlens must start at 0 and never fall, got {cu_seqlens[:8].tolist()}. "
            "From lengths, it is F.pad(lengths.cumsum(0), (1, 0))."
        )
    return torch.repeat_interleave(lengths)
