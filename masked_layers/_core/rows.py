"""Tuned mechanism: where the mask selects whole rows of memory, read the included rows only."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .checks import Axes
from .dtypes import work_dtype

MIN_ENTRIES = 2**18
MIN_ROW_WIDTH = 16
# embedding_bag adds in sequence, so rounding errors grow with the size of a bag.
MAX_BAG = 128
# In half precision it adds in float32 but rounds each bag, so a slice has to be one bag.
_MAX_HALF_BAG = {torch.float16: 1024, torch.bfloat16: 8192}


class RowLayout(NamedTuple):
    """`x` as a table `[slices * length, width]`, with `length` rows summed into each slice."""

    slices: int
    length: int
    width: int
    grid: tuple[int, ...]  # x's shape, with 1 along the columns
    order: tuple[int, ...]  # x's axes: kept rows, summed rows, columns
    is_in_order: bool  # whether memory has the rows in that order
    result_shape: tuple[int, ...]
    result_strides: tuple[int, ...]


def find_rows(
    x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, dtype: torch.dtype
) -> RowLayout | None:
    """The layout for a sum in `dtype`, or None if reading rows would not pay or not be exact."""
    if x.numel() < MIN_ENTRIES or (weights is not None and work_dtype(x, weights) != x.dtype):
        return None
    marked = mask.shape if weights is None else tuple(map(max, mask.shape, weights.shape))
    layout = _find_layout(x.shape, x.stride(), marked, axes)
    if layout is None or layout.width < MIN_ROW_WIDTH:
        return None
    is_half = x.dtype in _MAX_HALF_BAG
    if is_half and (dtype != x.dtype or layout.length > _MAX_HALF_BAG[x.dtype]):
        return None
    return layout


@lru_cache(maxsize=1024)
def _find_layout(
    shape: torch.Size, strides: tuple[int, ...], marked: tuple[int, ...], axes: Axes
) -> RowLayout | None:
    def size(of: list[int]) -> int:
        return math.prod(shape[axis] for axis in of)

    memory = sorted((a for a in range(len(shape)) if shape[a] > 1), key=lambda a: -strides[a])
    if any(strides[axis] != size(memory[i + 1 :]) for i, axis in enumerate(memory)):
        return None
    split = max((i + 1 for i, a in enumerate(memory) if marked[a] > 1 or a in axes), default=0)
    rows, columns = memory[:split], memory[split:]
    kept, summed = [a for a in rows if a not in axes], [a for a in rows if a in axes]
    result = kept + columns
    result_strides = {axis: size(result[i + 1 :]) for i, axis in enumerate(result)}
    every_axis = range(len(shape))
    return RowLayout(
        slices=size(kept),
        length=size(summed),
        width=size(columns),
        grid=tuple(shape[axis] if axis in rows else 1 for axis in every_axis),
        order=(*kept, *summed, *(axis for axis in every_axis if axis not in rows)),
        is_in_order=kept + summed == rows,
        result_shape=tuple(shape[axis] if axis in result else 1 for axis in every_axis),
        result_strides=tuple(result_strides.get(axis, 1) for axis in every_axis),
    )


def sum_rows(
    x: Tensor, mask: Tensor, weights: Tensor | None, layout: RowLayout, divisor: Tensor | None
) -> Tensor:
    """The weighted sum over `divisor`, with reduced axes kept."""
    slices, length, width, grid = layout[:4]

    def by_slice(tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.shape == grid else tensor.expand(grid)
        return tensor.permute(layout.order).reshape(-1)

    table = x.as_strided((slices * length, width), (width, 1))
    places = rows = by_slice(mask).nonzero().squeeze(1)
    if not layout.is_in_order:
        numbers = torch.arange(slices * length, device="cpu")
        rows = by_slice(numbers.as_strided(grid, [s // width for s in x.stride()]))[places]
    starts = torch.arange(0, slices * length, length, device="cpu")

    if x.dtype in _MAX_HALF_BAG:
        factors = (
            None if divisor is None else by_slice(divisor).index_select(0, places).reciprocal()
        )
        sums = _sum_half_bags(table, rows, torch.searchsorted(places, starts), factors)
        divisor = None
    else:
        if length > MAX_BAG:
            starts = (starts[:, None] + torch.arange(0, length, MAX_BAG, device="cpu")).view(-1)
        factors = None if weights is None else by_slice(weights).index_select(0, places)
        sums = _sum_bags(table, rows, torch.searchsorted(places, starts), factors)
        sums = sums.view(slices, -1, width).sum(1) if length > MAX_BAG else sums
    sums = sums.as_strided(layout.result_shape, layout.result_strides)
    return (sums if divisor is None else sums.div_(divisor)).contiguous()


def _sum_bags(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor | None) -> Tensor:
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=factors)


def _sum_half_bags(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor | None) -> Tensor:
    """One bag for each slice, rounded once.

    Factors must have the table's dtype, which is too coarse. So each row is read twice, the second
    time from the cache: with the rounded factor, and with what the rounding lost.
    """
    if factors is None:
        return _sum_bags(table, rows, starts, None)
    rounded = factors.to(table.dtype).float()
    factors = torch.stack([rounded, factors - rounded], 1).view(-1).to(table.dtype)
    return _sum_bags(table, torch.stack([rows, rows], 1).view(-1), starts * 2, factors)


def sum_groups(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Sum `table[rows]` in consecutive groups of any sizes, which begin at `starts`."""
    if torch.diff(starts, append=starts.new_full((1,), len(rows))).max() <= MAX_BAG:
        return _sum_bags(table, rows, starts, weights)
    # Long groups are cut into short bags, and those are added in float64.
    cuts = torch.cat([starts, torch.arange(0, len(rows), MAX_BAG, device="cpu")]).unique()
    bags = _sum_bags(table, rows, cuts, weights).double()
    every_bag = torch.arange(len(cuts), device="cpu")
    return _sum_bags(bags, every_bag, torch.searchsorted(cuts, starts), None).to(table.dtype)


def is_worth_dropping(x: Tensor, mask: Tensor) -> bool:
    """Whether `x` is large enough, and its rows under `mask` wide enough, for `map_rows`."""
    return x.numel() >= MIN_ENTRIES // 8 and x.numel() >= MIN_ROW_WIDTH * mask.numel()


def map_rows(function: Callable[..., Tensor], mask: Tensor, *tensors: Tensor) -> Tensor:
    """Apply `function` to the included rows only, and give the others 0.

    `mask` has the tensors' leading shape. This reads its values, so an accelerator waits.
    """
    included = mask.flatten().nonzero().squeeze(1)
    tables = [tensor.flatten(0, mask.ndim - 1) for tensor in tensors]
    if included.shape[0] == mask.numel():
        result = function(*tables)
    else:
        packed = function(*(table.index_select(0, included) for table in tables))
        result = packed.new_zeros((mask.numel(), *packed.shape[1:])).index_put_((included,), packed)
    return result.view(mask.shape + result.shape[1:])
