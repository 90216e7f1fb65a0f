"""Between a program's tensors, `[samples, *one sample]`, and those of the caller's batch."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from ..._core.transfers import send
from ..calls.as_the_model import batch_axis, extent_like
from ..calls.extents import Extent
from ..calls.moves import placed, resized, shifted
from ..calls.samples import Lengths, Samples
from .meeting.layouts import Layout
from .sizes import Expr, apply, evaluate
from .trace import BATCH, Slot, Trace

_FAR = 2**10 * 3**4 * 5**3 * 7  # which the usual strides divide


class Placement:
    """For the samples in `rows`. `each` has their lengths, and what was read from them if known."""

    def __init__(
        self,
        samples: Samples,
        rows: Sequence[int],
        each: Sequence[Lengths],
        trace: Trace,
        size: Callable[[Expr, Lengths], int],
    ) -> None:
        self._samples, self._rows, self._each, self._trace, self._size = (
            samples,
            rows,
            each,
            trace,
            size,
        )
        self._is_moved = any(extent.starts for extent in samples.extents)

    def number(self, value: Any) -> Any:
        """Returns a size as the padded batch has it, and any other value as it is."""
        given = self._trace.given(self._samples.widths) | {BATCH: self._samples.count}
        return evaluate(value, given)

    def _extents(self, slot: Slot) -> dict[int, Extent]:
        """Returns where the samples are to lie along each padded axis."""
        samples, found = self._samples, dict[int, Extent]()
        knows_values = len(self._each[0]) > len(samples.widths)
        for number, axis in enumerate(slot.ragged()):
            size: Any = slot.shape[axis]
            if not knows_values and self._trace.reads and self._trace.is_from_values(size):
                continue
            sizes = [self._size(size, lengths) for lengths in self._each]
            width = max(self._size(size, samples.widths), *sizes)
            found[axis] = Extent((), width)
            if self._is_moved:
                by_row = dict(zip(self._rows, sizes, strict=True))
                each = [by_row.get(row, 0) for row in range(samples.count)]
                found[axis] = extent_like(each, width, number, samples.extents, self._scale(size))
        return found

    def _scale(self, size: Expr) -> Fraction:
        """Returns by how much a size grows with its length, such as one over a stride."""
        near, far = (self._size(size, (n,) * len(self._samples.widths)) for n in (_FAR, 2 * _FAR))
        return Fraction(far - near, _FAR) if len(size.symbols) == 1 else Fraction(1)

    def _with_all_rows(self, y: Tensor, axis: int = 0) -> Tensor:
        if len(self._rows) == self._samples.count:
            return y
        zeros = y.new_zeros(*y.shape[:axis], self._samples.count, *y.shape[axis + 1 :])
        return zeros.index_copy(axis, send(torch.tensor(self._rows, device="cpu"), y.device), y)

    def whole(self, y: Tensor, sample_axes: Sequence[int]) -> Tensor:
        """Returns a tensor of the whole batch, with zeros for the samples that are empty."""
        for axis in sample_axes:
            y = self._with_all_rows(y, axis)
        return y

    def place(
        self, y: Tensor, slot: Slot, layout: Layout | None, is_by_sample: bool = True
    ) -> Tensor:
        if not is_by_sample:
            return y
        y = self._with_all_rows(y)
        for axis, extent in self._extents(slot).items():
            y = placed(y, axis + 1, extent)
        return merged(y, slot, layout)

    def take_back(
        self, y: Tensor, like: Tensor, slot: Slot, layout: Layout | None, is_by_sample: bool
    ) -> Tensor:
        """The inverse of `place`, which was given `like`."""
        if not is_by_sample:
            return y
        count = self._samples.count
        if (axis := _axis_of(slot, layout)) is not None:
            outer = _outer_of(slot, layout, y.shape[axis] // count)
            y = (
                y.unflatten(axis, (outer, count, -1))
                .movedim(axis + 1, 0)
                .flatten(axis + 1, axis + 2)
            )
        for axis, extent in self._extents(slot).items():
            if extent.starts:
                starts = send(torch.tensor(extent.starts, device="cpu"), y.device)
                y = shifted(y, axis + 1, starts, like.shape[axis + 1])
            y = resized(y, axis + 1, like.shape[axis + 1])
        return y if len(self._rows) == count else y[list(self._rows)]


def merged(y: Tensor, slot: Slot, layout: Layout | None) -> Tensor:
    """Joins the samples' axis with the one that the model has them on."""
    if (axis := _axis_of(slot, layout)) is None:
        return y
    if (outer := _outer_of(slot, layout, y.shape[axis + 1])) == 1:
        return y.movedim(0, axis).flatten(axis, axis + 1)
    return y.unflatten(axis + 1, (outer, -1)).movedim(0, axis + 1).flatten(axis, axis + 2)


def _axis_of(slot: Slot, layout: Layout | None) -> int | None:
    """A tensor that has no axis for the samples gets them along one of size 1, or a new one."""
    return batch_axis(slot.shape, None) if layout is None else layout.axis  # type: ignore[arg-type]


def _outer_of(slot: Slot, layout: Layout | None, size: int) -> int:
    """Returns the number of blocks along the samples' axis, which has that size for one sample."""
    if layout is None or layout.outer is None:
        return 1
    if isinstance(layout.outer, int):
        return layout.outer
    inner = apply("floordiv", slot.shape[layout.axis], layout.outer)  # the length comes first
    return size // inner if isinstance(inner, int) else 1
