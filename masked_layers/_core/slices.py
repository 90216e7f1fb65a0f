"""Which entries are reduced together, and the plain torch that sums over them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import dtypes
from .checks import Axes
from .dtypes import cast, widest_float, worst_value
from .runtime import is_eager

_BUCKET = 64


class Slices(NamedTuple):
    """The slices of a reduction. Each gives one value of the result."""

    axes: Axes
    keepdim: bool = False
    # Whether a sum's order must ignore left padding and holes, which can cost a copy.
    is_pooled: bool = False
    # If given, an index shares the one reduced axis, the last but one, among this many segments.
    # To a kernel that lists, which takes no index, it is the number of places on the list.
    segments: int | None = None


class AlongAxes:
    """Reduces tensors that broadcast to `x`. Reduced axes stay, with size 1."""

    def __init__(self, x: Tensor, axes: Axes) -> None:
        self.shape, self.axes = x.shape, axes

    def sum(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.axes:  # torch would read that as all axes
            return cast(terms, dtype)
        # torch adds in a tree, but in a loop that drifts once it is compiled for the CPU.
        if torch.compiler.is_dynamo_compiling() and terms.is_cpu and dtype == torch.float32:
            total = terms.sum(self.axes, True, dtype=torch.float64).float()
        else:
            total = terms.sum(self.axes, True, dtype=dtype)
        for axis in self.axes:
            if terms.shape[axis] == 1:
                total = total * self.shape[axis]
        return total

    def extreme(self, terms: Tensor, largest: bool) -> Tensor:
        return terms.amax(self.axes, True) if largest else terms.amin(self.axes, True)

    def size(self) -> Tensor | int:
        """How many entries `extreme` compares."""
        return math.prod([self.shape[axis] for axis in self.axes])

    def spread(self, per_slice: Tensor) -> Tensor:
        """Each entry's slice's value."""
        return per_slice


class BySegment:
    """The same for segments of `[*, L, C]`, in memory that is linear in the input."""

    def __init__(self, x: Tensor, mask: Tensor, index: Tensor, count: int) -> None:
        # Excluded positions go to a spare segment. A bad index goes beyond, for torch to refuse.
        checked = torch.where((index >= 0) & (index < count), index, count + 1)
        is_included = mask if mask.shape[-1] == 1 else mask.any(-1, True)
        self.slots = torch.where(is_included, checked, count).expand(*x.shape[:-1], 1)
        self.count = count

    def sum(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        # Scattering adds in sequence, which drifts in float32.
        wide = widest_float(terms.device) if dtype.is_floating_point else dtype
        is_costly = is_eager() and not dtypes.is_float64_cheap(terms.device)
        if is_costly and dtype == torch.float32 and terms.shape[-1] > 1:
            return self._sum_in_buckets(cast(terms, dtype), wide)
        start, slots, terms = self._line_up(cast(terms, wide), 0)
        return cast(start.scatter_add(-2, slots, terms)[..., :-1, :], dtype)

    def _sum_in_buckets(self, terms: Tensor, wide: torch.dtype) -> Tensor:
        """Buckets of a few positions of one segment cannot drift, and are few enough to widen."""
        start, _, terms = self._line_up(terms, 0)
        ordered, order = self.slots.sort(-2)
        length = ordered.shape[-2]
        runs = torch.arange(length, device=terms.device).unsqueeze(1) // _BUCKET
        buckets = torch.empty_like(order).scatter(-2, order, ordered + runs)
        shape = (*ordered.shape[:-2], self.count + 2 + length // _BUCKET)
        sums = terms.new_zeros((*shape, terms.shape[-1]))
        sums = sums.scatter_add(-2, buckets.expand_as(terms), terms)
        owners = order.new_zeros((*shape, 1)).scatter(-2, buckets, self.slots).expand_as(sums)
        return cast(start.to(wide).scatter_add(-2, owners, sums.to(wide))[..., :-1, :], terms.dtype)

    def extreme(self, terms: Tensor, largest: bool) -> Tensor:
        # scatter_reduce gives a share of the gradient to a start value that equals the result,
        # even with include_self=False. NaN equals nothing.
        unequal = math.nan if terms.is_floating_point() else worst_value(terms.dtype, largest)
        start, slots, terms = self._line_up(terms, unequal)
        how = "amax" if largest else "amin"
        return start.scatter_reduce(-2, slots, terms, how, include_self=False)[..., :-1, :]

    def size(self) -> Tensor | int:
        return self.sum(torch.ones_like(self.slots), torch.int64)

    def spread(self, per_slice: Tensor) -> Tensor:
        slots = self.slots.expand(*self.slots.shape[:-1], per_slice.shape[-1])
        return F.pad(per_slice, (0, 0, 0, 1)).gather(-2, slots)

    def _line_up(self, terms: Tensor, start: float) -> tuple[Tensor, Tensor, Tensor]:
        *leading, length, _ = self.slots.shape
        shape = (*leading, length, terms.shape[-1])
        result = terms.new_full((*leading, self.count + 1, terms.shape[-1]), start)
        return result, self.slots.expand(shape), terms.expand(shape)


Grouping = AlongAxes | BySegment


def group(x: Tensor, mask: Tensor, index: Tensor | None, slices: Slices) -> Grouping:
    """The way to sum over `slices`. The mask is bool, and it and the index have `x`'s rank."""
    if index is None or slices.segments is None:
        return AlongAxes(x, slices.axes)
    return BySegment(x, mask, index, slices.segments)
