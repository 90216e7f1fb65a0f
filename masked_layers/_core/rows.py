"""Tuned mechanism: where the mask selects whole rows of memory, read the included rows only."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .axes import reduced_shape
from .checks import Axes

MIN_ENTRIES = 2**17
MIN_ROW_WIDTH = 16
# embedding_bag adds in sequence, so rounding errors grow with the size of a bag.
MAX_BAG = 128
# In half precision it adds in float32 but rounds each bag, so a slice has to be one bag.
_MAX_HALF_BAG = {torch.float16: 1024, torch.bfloat16: 8192}


def sum_groups(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Sum `table[rows]` in consecutive groups that begin at `starts`."""
    if torch.diff(starts, append=starts.new_full((1,), len(rows))).max() <= MAX_BAG:
        return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)
    # Long groups are cut into short bags, and those are added in float64.
    cuts = torch.cat([starts, torch.arange(MAX_BAG, len(rows), MAX_BAG, device="cpu")]).unique()
    bags = F.embedding_bag(rows, table, cuts, mode="sum", per_sample_weights=weights)
    every_bag, first_bags = torch.arange(len(cuts), device="cpu"), torch.searchsorted(cuts, starts)
    return F.embedding_bag(every_bag, bags.double(), first_bags, mode="sum").to(table.dtype)


def sum_rows(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    divisor: Tensor | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """The weighted sum over `divisor`, or None if this layout is not one for rows."""
    if x.numel() < MIN_ENTRIES or (weights is not None and weights.dtype != x.dtype):
        return None
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    in_memory = x.permute(order)
    marks = mask if weights is None else weights
    row_axes = order[: max((i + 1 for i, a in enumerate(order) if marks.shape[a] > 1), default=0)]
    column_axes = order[len(row_axes) :]
    while column_axes and column_axes[0] in axes:
        row_axes.append(column_axes.pop(0))
    kept = [axis for axis in row_axes if axis not in axes]
    summed = [axis for axis in row_axes if axis in axes]
    width = math.prod(x.shape[axis] for axis in column_axes)
    length = math.prod(x.shape[axis] for axis in summed)
    if width < MIN_ROW_WIDTH or not in_memory.is_contiguous() or set(summed) != set(axes):
        return None
    is_half = x.dtype in _MAX_HALF_BAG
    if is_half and (dtype != x.dtype or length > _MAX_HALF_BAG[x.dtype]):
        return None

    grid = [1 if axis in column_axes else size for axis, size in enumerate(x.shape)]

    def by_slice(tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.expand(shape).permute(kept + summed + column_axes).reshape(-1)

    table = in_memory.view(-1, width)
    rows = by_slice(mask, grid).nonzero().squeeze(1)
    starts = torch.searchsorted(rows, torch.arange(0, len(table), length, device="cpu"))
    row_weights = None if weights is None else by_slice(weights, grid).index_select(0, rows)
    if is_half and divisor is not None:
        row_weights = by_slice(divisor, grid).index_select(0, rows).reciprocal()
    if kept + summed != row_axes:
        numbers = torch.arange(len(table), device="cpu")
        rows = by_slice(numbers.as_strided(grid, [s // width for s in x.stride()]), grid)[rows]

    sums = (_sum_half_groups if is_half else sum_groups)(table, rows, starts, row_weights)
    layout = kept + summed + column_axes
    shape = reduced_shape(x, axes)
    sums = sums.view([shape[axis] for axis in layout]).movedim(list(range(x.ndim)), layout)
    return (sums if is_half or divisor is None else sums / divisor).contiguous()


def _sum_half_groups(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor | None) -> Tensor:
    """One bag per group, rounded once.

    Factors must have the table's dtype, which is too coarse. So each row is read twice, the second
    time from the cache: with the rounded factor, and with what the rounding lost.
    """
    if factors is not None:
        rounded = factors.to(table.dtype)
        factors = torch.empty(len(rows), 2, dtype=table.dtype, device="cpu").copy_(
            torch.stack([rounded.float(), factors - rounded], 1)
        )
        rows, starts, factors = torch.stack([rows, rows], 1).view(-1), starts * 2, factors.view(-1)
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=factors)
