"""What is known of a tensor inside a model: where each sample's own tensor lies in it.

Inside the model every sample starts at position 0 of a padded axis, so an index means the same as
it would alone. Left padding is moved to the right on the way in, and back on the way out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.extents import Extent
from ..sliding.spans import positions


class UnsureError(Exception):
    """Why a rule cannot vouch for a call. With `loses`, not even the result's layout is known."""

    def __init__(self, reason: str, loses: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.loses = reason, loses


class MixingError(UnsureError):
    """The samples meet, so that running them apart would give another result."""


class ApartError(UnsureError):
    """The samples need different shapes or code paths, so they can only be run one by one."""


class ValuesError(UnsureError):
    """Python asks about values, and the samples' answers differ."""


@dataclass(frozen=True, eq=False)
class Lengths:
    """A padded axis."""

    each: tuple[int, ...]  # by the sample's number in the model's input
    size: int
    starts: tuple[int, ...] = ()  # where the caller expects the samples, unless all are at 0

    def resized(self, each: Sequence[int], size: int, stride: int = 1, scale: int = 1) -> "Lengths":
        """A sample that is padded on the left only stays so. Any other keeps its start."""
        each = tuple([max(length, 0) for length in each])
        if max(each) > size:
            raise ApartError("a sample would be longer than the padded batch")
        if not self.starts:
            return Lengths(each, size)
        extent = Extent(self.each, self.size, self.starts)
        starts = [extent.start_of(row, own, size, scale / stride) for row, own in enumerate(each)]
        return Lengths(each, size, tuple(starts))

    def is_full(self) -> bool:
        return min(self.each) == self.size

    def agrees_with(self, other: "Lengths") -> bool:
        """A sample that is empty, or too short for a kernel, agrees with anything."""
        pairs = zip(self.each, other.each, strict=True)
        return self.each == other.each or all(a == b or not (a and b) for a, b in pairs)


@dataclass(frozen=True)
class Samples:
    """The batch axis."""

    order: tuple[int, ...]  # which sample each position holds
    size: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", len(self.order))


class Factor(NamedTuple):
    """An axis, or after a reshape a part of one. Its index is `position // inner % size`."""

    axis: int
    holds: Lengths | Samples
    inner: int = 1

    def indices(self, shape: Sequence[int]) -> Tensor:
        like = torch.empty([0] * len(shape), device="cpu")
        steps = positions(shape[self.axis], self.axis, like)
        is_whole = self.holds.size == shape[self.axis]
        return steps if is_whole else steps // self.inner % self.holds.size


class Layout(NamedTuple):
    factors: tuple[Factor, ...] = ()
    # False in the holes within the samples, or None. It is on the CPU, and has the tensor's rank.
    present: Tensor | None = None
    is_lost: bool = False  # whether a doubted call has made it unknown
    is_mask: bool = False  # whether it was made of the model's mask and nothing else
    is_pooled: bool = False  # whether it was reduced over the samples
    each: Tensor | None = None  # what such a scalar would be for each sample alone

    def padded(self, axes: Collection[int] | None = None) -> list[Factor]:
        return [
            factor
            for factor in self.factors
            if isinstance(factor.holds, Lengths) and (axes is None or factor.axis in axes)
        ]

    def lengths_held(self) -> list[Lengths]:
        return [factor.holds for factor in self.factors if isinstance(factor.holds, Lengths)]

    def placed_as(self, given: dict[tuple[tuple[int, ...], int], Lengths]) -> "Layout":
        """An axis that has an input's lengths lies where that input's did."""
        factors = [
            f._replace(holds=given.get((f.holds.each, f.holds.size), f.holds))
            if isinstance(f.holds, Lengths) and f.holds not in given.values()
            else f
            for f in self.factors
        ]
        return self._replace(factors=tuple(factors))

    def batch(self) -> Factor | None:
        found = [factor for factor in self.factors if isinstance(factor.holds, Samples)]
        return found[0] if len(found) == 1 else None

    def has_batch_in(self, axes: Collection[int]) -> bool:
        return any(isinstance(f.holds, Samples) and f.axis in axes for f in self.factors)

    def lengths(self, axis: int, shape: Sequence[int]) -> Lengths | None:
        """Of an axis whose positions are about to count, so that it must be nothing else."""
        own = [factor for factor in self.factors if factor.axis == axis]
        if not self.padded([axis]):
            return None
        if len(own) > 1 or own[0].holds.size != shape[axis]:
            raise ApartError("it needs the positions along an axis that was merged with another")
        assert isinstance(own[0].holds, Lengths)
        return own[0].holds

    def spread(self, values: Sequence[float], shape: Sequence[int]) -> Tensor:
        """One number for each sample, in a CPU tensor that broadcasts to `shape`."""
        dtype = torch.float64 if any(isinstance(v, float) for v in values) else torch.int64
        if len(set(values)) == 1:
            return torch.full([1] * len(shape), values[0], dtype=dtype, device="cpu")
        if (batch := self.batch()) is None:
            raise ApartError("it differs between the samples, in a tensor that has no batch axis")
        assert isinstance(batch.holds, Samples)
        ordered = torch.tensor([values[i] for i in batch.holds.order], dtype=dtype, device="cpu")
        return ordered[batch.indices(shape)]

    def included(self, shape: Sequence[int], factors: Sequence[Factor]) -> Tensor:
        """The mask that these padded factors and the holes give, on the CPU."""
        mask = self.present
        for factor in factors:
            assert isinstance(factor.holds, Lengths)
            own = factor.indices(shape) < self.spread(factor.holds.each, shape)
            mask = own if mask is None else mask & own
        return (
            torch.ones([1] * len(shape), dtype=torch.bool, device="cpu") if mask is None else mask
        )

    def moved(self, places: Sequence[int | None], rank: int) -> "Layout":
        """With each axis sent to its place in a tensor of that rank, or dropped."""
        factors = [f._replace(axis=a) for f in self.factors if (a := places[f.axis]) is not None]
        present = self.present
        if present is not None:
            for axis in reversed([axis for axis, place in enumerate(places) if place is None]):
                present = present.any(axis)
            kept = tuple([place for place in places if place is not None])
            present = present[(..., *[None] * (rank - len(kept)))]
            present = compressed(present.movedim(tuple(range(len(kept))), kept))
        return Layout(tuple(factors), present, is_pooled=self.is_pooled)

    def without(self, axes: Collection[int], rank: int) -> "Layout":
        return self.moved([None if axis in axes else axis for axis in range(rank)], rank)

    def replaced(self, axis: int, holds: Lengths | Samples | None) -> "Layout":
        factors = [factor for factor in self.factors if factor.axis != axis]
        factors += [] if holds is None else [Factor(axis, holds)]
        return Layout(tuple(factors), self.present, is_pooled=self.is_pooled)


PLAIN = Layout()


def compressed(present: Tensor) -> Tensor | None:
    """With size 1 along the axes that it does not vary along, and None if it has no holes."""
    for axis in range(present.ndim):
        first = present.narrow(axis, 0, min(1, present.shape[axis]))
        if present.stride(axis) == 0 or torch.equal(present, first.expand_as(present)):
            present = first
    return None if present.all() else present
