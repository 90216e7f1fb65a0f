"""Making masks."""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from .._core.alignment import as_bool, check_device
from .._core.checks import as_size, check_choice, check_integers, check_range, check_values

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


def pair_mask(mask: Tensor, other: Tensor | None = None) -> Tensor:
    """A bool mask that includes a pair when both of its members are included.

    Args:
        mask: `[*, N]`.
        other: `[*, M]`, where a leading axis may have size 1. None means `mask` again.

    Returns:
        A mask `[*, N, M]`.

    Example:
        >>> pair_mask(torch.tensor([1, 0]), torch.tensor([1, 1, 0]))
        tensor([[ True,  True, False],
                [False, False, False]])
    """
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
