"""Padding, adaptive pooling and upsampling, each at a sample's own ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._core.dtypes import worst_value
from ..._core.slices import Slices
from ..._kernels.primitives.weighted_sum import WeightedSum
from .placement import Run
from .spans import Span, beside, between, fill, find_spans, positions, shortest, source_of, take
from .windows import per_axis


def _whole(size: int, mask: Tensor) -> Span:
    start = mask.new_zeros([1] * mask.ndim, dtype=torch.int64)
    return Span(start, start + size)


def pad(
    x: Tensor, mask: Tensor, amounts: Sequence[int], mode: str, value: float | None
) -> tuple[Tensor, Tensor]:
    """`F.pad`. What it adds is included. Excluded outputs hold anything."""
    if mode == "circular" and min(amounts) < 0:  # torch crops first in this mode
        x, mask = pad(x, mask, [min(amount, 0) for amount in amounts], "constant", 0)
        amounts = [max(amount, 0) for amount in amounts]
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    # Only the axes that change: the batch may be among the others.
    changed = {x.ndim - 1 - number: pair for number, pair in pairs if pair[0] or pair[1]}
    spans = find_spans(mask, x.shape, list(changed))
    exists = is_old = mask.new_ones([1] * mask.ndim)
    y = F.pad(x, list(amounts), value=value) if mode == "constant" else x
    for axis, (before, after) in changed.items():
        span, size = spans.get(axis, _whole(x.shape[axis], mask)), x.shape[axis] + before + after
        offset = positions(size, axis, mask) - span.start - before
        if mode != "constant":
            y = take(y, axis, source_of(offset, span, mode))
        if axis in spans and x.shape[axis] == 0:
            exists = exists & (offset != offset)
            mask = F.pad(mask, [0, 0] * (x.ndim - 1 - axis) + [0, size])
        elif axis in spans:
            mask = take(mask, axis, source_of(offset, span, mode))
            is_long_enough = span.length >= shortest(mode, before, after)
            exists = exists & between(span.start, span.length + before + after, size, axis)
            exists = exists & is_long_enough
            is_old = is_old & (offset >= 0) & (offset < span.length)
    if mode == "constant":
        return fill(y, is_old | ~exists, value or 0), exists & (mask | ~is_old)
    return y, exists & mask


def adaptive_pool(
    x: Tensor, mask: Tensor, sizes: Sequence[int | None], is_max: bool
) -> tuple[Tensor, Tensor]:
    """Adaptive pooling of the trailing axes. A size of None leaves an axis as it is."""
    first = x.ndim - len(sizes)
    spans = find_spans(mask, x.shape, [a for a, size in enumerate(sizes, first) if size])
    for axis, size in reversed(list(enumerate(sizes, first))):  # each becomes [size, window]
        length = x.shape[axis]
        if size is None or size == 1:
            x, mask = (t.unsqueeze(axis + (size is None)) for t in (x, mask))
        else:
            span = spans.get(axis, _whole(length, mask))
            start, own = (t.view(*t.shape[:axis], *[1] * (x.ndim + 1 - axis)) for t in span)
            width, number = (length + size - 1) // size + 1, positions(size, axis, start)
            offset = number * own // size + positions(width, axis + 1, start)
            is_inside = offset < ((number + 1) * own + size - 1) // size
            index = (start + offset).clamp_max(length - 1).flatten(axis, axis + 1)
            x = take(x, axis, index).unflatten(axis, (size, width))
            if axis in spans:
                mask = take(mask, axis, index).unflatten(axis, (size, width)) & is_inside
            else:
                mask = mask.unsqueeze(axis) & is_inside
    reduced = [first + 2 * number + 1 for number in range(len(sizes))]
    occupied = mask
    for axis in reversed(reduced):
        occupied = occupied.any(axis)
    if not is_max or 0 in x.shape:
        slices = Slices(tuple(reduced))
        y = WeightedSum(slices, x.dtype, is_mean=True)(x, beside(mask, x))
        return y, occupied
    y = fill(x, mask, worst_value(x.dtype, True))
    for axis in reversed(reduced):
        y = y.max(axis).values  # as in torch's pool, the first of ties takes the gradient
    return fill(y, occupied), occupied


def upsampling_factors(rank: int, scale_factor: Any, mode: str, align_corners: Any) -> list[int]:
    """The whole factors of an interpolation that is local, or else nothing."""
    factors = per_axis(scale_factor, rank)
    is_local = mode != "area" and not align_corners
    is_whole = all(factor is not None and factor >= 1 and factor % 1 == 0 for factor in factors)
    return [int(factor) for factor in factors] if is_local and is_whole else []


def upsample(run: Run, x: Tensor, mask: Tensor, factors: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Interpolation by whole factors. It reads holes as zero, and a sample's own edge beyond it."""
    x, spans = fill(x, mask), find_spans(mask, x.shape, range(2, x.ndim))
    for axis, span in spans.items():
        offset = positions(x.shape[axis], axis, mask) - span.start
        x = take(x, axis, source_of(offset, span, "replicate"))
        factor = factors[axis - 2]
        mask = take(mask, axis, positions(x.shape[axis] * factor, axis, mask) // factor)
    return run(x), mask
