"""Tuned mechanism: reduce block by block, so that every temporary stays in the CPU's cache."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .checks import Axes
from .select import gate_into

ENTRIES_PER_THREAD = 2**18
# Cutting a reduced axis leaves one partial result per block. Thinner blocks would leave too many.
_MIN_REDUCED_STEP = 16


def fits_one_block(x: Tensor) -> bool:
    """Whether cutting `x` would cost more than it saves."""
    return x.numel() <= 4 * ENTRIES_PER_THREAD * torch.get_num_threads()


class Workspace:
    """The buffers that all blocks of one reduction share."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._buffers: dict[tuple[str, torch.Size], Tensor] = {}

    def like(self, tensor: Tensor, role: str = "values") -> Tensor:
        """The buffer for this role and shape."""
        key = (role, tensor.shape)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(tensor, dtype=self.dtype)
        return self._buffers[key]

    def gate(self, mask: Tensor) -> Tensor:
        """The mask as floats, valid until the next block."""
        return self.like(mask, "gate").copy_(mask.view(torch.uint8))

    def select(self, x: Tensor, gate: Tensor, shift: Tensor | None = None) -> Tensor:
        """`x - shift` where included and 0 elsewhere, valid until the next block."""
        out = self.like(x)
        if x.dtype != self.dtype:
            x = out.copy_(x)
        if shift is not None:
            x = torch.sub(x, shift, out=out)
        return gate_into(out, x, gate)


def reduce_in_blocks(
    kernel: Callable[..., Tensor],
    axes: Axes,
    x: Tensor,
    *others: Tensor | None,
    combine: Callable[..., Tensor] = torch.sum,
) -> Tensor:
    """Apply `kernel(x, *others)` to blocks and join the results.

    The kernel keeps reduced axes with size 1, and may stack several results along a new first
    axis. `combine` merges the results of blocks that share a slice.
    """
    if fits_one_block(x):
        return kernel(x, *others)
    axis, blocks = _split(axes, x, others)
    parts = [reduce_in_blocks(kernel, axes, *block, combine=combine) for block in blocks]
    joined = torch.cat(parts, axis - x.ndim)
    return combine(joined, axis - x.ndim, keepdim=True) if axis in axes else joined


def update_in_blocks(kernel: Callable[..., object], x: Tensor, *others: Tensor) -> None:
    """Apply `kernel(x, *others)`, which changes `x` in place, to blocks."""
    if fits_one_block(x):
        kernel(x, *others)
    else:
        for block in _split((), x, others)[1]:
            update_in_blocks(kernel, *block)


def _split(axes: Axes, x: Tensor, others: Sequence[Tensor | None]) -> tuple[int, Iterator[Any]]:
    axis, step = _cut(x, axes)
    columns = [
        repeat(other) if other is None or other.shape[axis] == 1 else other.split(step, axis)
        for other in others
    ]
    return axis, zip(x.split(step, axis), *columns, strict=False)


def _cut(x: Tensor, axes: Axes) -> tuple[int, int]:
    """The outermost axis in memory that is worth cutting, and the thickness of its blocks."""
    entries = ENTRIES_PER_THREAD * torch.get_num_threads()
    outermost_first = sorted(range(x.ndim), key=x.stride, reverse=True)
    cuts = [
        (axis, max(1, entries * x.shape[axis] // x.numel()))
        for axis in outermost_first
        if x.shape[axis] > 1
    ]
    worthwhile = (cut for cut in cuts if cut[0] not in axes or cut[1] >= _MIN_REDUCED_STEP)
    return next(worthwhile, cuts[0])
