"""What is known of a tensor inside a model: which of its axes are the batch and the padded ones."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .spans import find_spans, positions


class UnknownMaskError(Exception):
    """The reason why a tensor's mask cannot be told. The tracker adds the layer and the way out."""


class Extent:
    """A mask `[N, *]` on the CPU. Within one forward pass, equal masks are one object."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def line(self, number: int) -> Tensor:
        """`[N, L]` for one of its axes."""
        return self.mask.movedim(number + 1, 1).unsqueeze(-1).flatten(2).any(2)


class Extents:
    def __init__(self) -> None:
        self.all: list[Extent] = []

    def find(self, mask: Tensor) -> Extent | None:
        return next((known for known in self.all if torch.equal(known.mask, mask)), None)

    def of(self, mask: Tensor) -> Extent:
        if (extent := self.find(mask)) is None:
            self.all.append(extent := Extent(mask))
        return extent


BATCH, MOVED = "batch", "moved"


class Mark(NamedTuple):
    """An axis that is followed. After a reshape it may be a factor of a longer one.

    Its index is then `position // inner % size`.
    """

    axis: int
    size: int
    what: Extent | str  # or BATCH, or MOVED once an operation has put the positions out of order
    number: int = 0  # which of the extent's axes
    inner: int = 1
    is_guess: bool = False  # an input has several axes of the mask's length, and each is marked

    def at(self, axis: int) -> "Mark":
        return self if axis == self.axis else Mark(axis, *self[1:])

    def numbers(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return positions(shape[self.axis], self.axis, like) // self.inner % self.size


class Origin(IntEnum):
    DATA = 0
    MASKED = 1  # the model has just applied its mask to it
    MASK = 2  # it was made of the mask alone


class Tag(NamedTuple):
    marks: tuple[Mark, ...] = ()
    hidden: tuple[Mark, ...] = ()  # split by a reshape or lost in an unknown operation
    origin: Origin = Origin.DATA

    def padded(self, axes: Iterable[int]) -> list[Mark]:
        wanted = set(axes)
        return [mark for mark in self.marks if mark.what != BATCH and mark.axis in wanted]

    def batch(self) -> Mark | None:
        found = [mark for mark in self.marks if mark.what == BATCH]
        return found[0] if len(found) == 1 else None

    def mask(self, shape: Sequence[int], marks: Sequence[Mark]) -> Tensor:
        """The mask that these marks give, with the tensor's rank."""
        batch = self.batch()
        if batch is None or any(mark.what == MOVED for mark in marks):
            raise UnknownMaskError(
                "an earlier operation, such as a slice, cat or gather, left its "
                f"{'samples' if batch is None else 'positions'} in an order or of a length that "
                "no mask is known for"
            )
        if sum(mark.is_guess and not mark.number for mark in marks) > 1:
            raise UnknownMaskError(
                "there are two candidates: several of its axes have the mask's length. A mask "
                "with size 1 along the others, such as mask[:, :, None], settles that"
            )
        _check_agreement(marks)
        groups: list[dict[int, Mark]] = []  # a pair tensor has one extent twice
        for mark in marks:
            fitting = (g for g in groups if mark.number not in g and _extent(g) is mark.what)
            if (group := next(fitting, None)) is None:
                groups.append(group := {})
            group[mark.number] = mark
        like = torch.ones([1] * len(shape), dtype=torch.bool, device="cpu")
        result = like.expand_as(rows := batch.numbers(shape, like))
        for group in groups:
            mask = _extent(group).mask
            for number in reversed(range(mask.ndim - 1)):
                mask = mask if number in group else mask.any(number + 1)
            own = [batch, *(group[number] for number in sorted(group))]
            axes = [mark.axis for mark in own]
            if axes == sorted(set(axes)) and all(m.size == shape[m.axis] for m in own):
                mask = mask.reshape([size if a in axes else 1 for a, size in enumerate(shape)])
            else:
                mask = mask[(rows, *(mark.numbers(shape, like) for mark in own[1:]))]
            result = mask if len(groups) == 1 else result & mask
        return result


def _extent(group: dict[int, Mark]) -> Any:
    return next(iter(group.values())).what


def _check_agreement(marks: Sequence[Mark]) -> None:
    """Tensors that were combined must have had one length in every sample. Holes may differ."""
    for first, second in [
        (a, b) for i, a in enumerate(marks) for b in marks[:i] if a.axis == b.axis
    ]:
        if first.inner == second.inner and first.size == second.size:
            lines = [mark.what.line(mark.number) for mark in (first, second)]  # type: ignore[union-attr]
            ours, theirs = (torch.cat(find_spans(t, t.shape, [1])[1], 1) for t in lines)
            if ((ours != theirs).any(1) & lines[0].any(1) & lines[1].any(1)).any():
                raise UnknownMaskError(
                    f"there are two candidates: it combines tensors whose samples have the lengths "
                    f"{ours[:8, 1].tolist()} and {theirs[:8, 1].tolist()}, or other starts"
                )
