"""How much each slice includes: the denominator of every mean."""

import torch
from torch import Tensor

from .blocks import Workspace, reduce_in_blocks
from .checks import Axes
from .runtime import is_free_to_read

MIN_BLOCKED_ENTRIES = 2**14


def long_sum(terms: Tensor, axes: Axes, dtype: torch.dtype, keepdim: bool = True) -> Tensor:
    """A sum that does not drift. torch adds in a tree, but in a loop once compiled for the CPU."""
    if torch.compiler.is_dynamo_compiling() and terms.is_cpu and dtype == torch.float32:
        return terms.sum(axes, keepdim, dtype=torch.float64).float()
    return terms.sum(axes, keepdim, dtype=dtype)


def total_weight(
    marks: Tensor, x: Tensor, axes: Axes, dtype: torch.dtype | None, keepdim: bool = True
) -> Tensor:
    """Sum a mask, or weights that are 0 where excluded, as if broadcast to `x`."""
    if marks.dtype == torch.bool and is_free_to_read(marks) and marks.numel() > MIN_BLOCKED_ENTRIES:
        # torch would first convert the whole mask, slowly.
        space = Workspace(dtype or torch.int64)
        total = reduce_in_blocks(lambda part: space.gate(part).sum(axes, True), axes, marks)
        total = total if keepdim else total.squeeze(axes)
    elif dtype is None:
        total = marks.sum(axes, keepdim)
    else:
        total = long_sum(marks, axes, dtype, keepdim)
    for axis in axes:
        if marks.shape[axis] == 1:
            total = total * x.shape[axis]
    return total


def has_any(mask: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """Whether each slice includes anything."""
    return total_weight(mask, x, axes, torch.float32) > 0
