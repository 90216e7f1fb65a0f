"""From shapes and strides to the view that kernels take: `[kept, planes, lines, columns]`.

Planes and lines are reduced. Vectors run along the columns, which may be kept or reduced.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._core.slices import Slices

Columns = Literal["innermost", "last"]

# A vector along a reduced axis this short would be mostly empty, so it goes across slices. Up to
# three entries are added in the same order either way.
_SHORT_IN_ORDER, _SHORT = 3, 7


class Form(NamedTuple):
    """A tensor without its values."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def reach(self) -> int:
        """The bytes from the start of the first entry to the end of the last."""
        last = sum([(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)])
        return (last + 1) * self.dtype.itemsize


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand, and 0 where that broadcasts


class View(NamedTuple):
    kept: list[Axis]
    planes: list[Axis]
    lines: Axis
    columns: Axis
    reduces_columns: bool


def memory_order(x: Form) -> list[int]:
    """`x`'s axes from the outermost to the innermost. Expanded axes count as outermost."""
    return sorted(range(len(x.shape)), key=lambda a: (x.strides[a] != 0, -x.strides[a]))


def dense_form(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Form:
    """The form of a new tensor whose axes lie in memory in `order`."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return Form(tuple(shape), tuple(strides), dtype)


def result_form(x: Form, slices: Slices, dtype: torch.dtype) -> Form:
    """The form of a result with one value for each slice."""
    sizes = enumerate(x.shape)
    if slices.keepdim:
        shape = [(slices.segments or 1) if axis in slices.axes else size for axis, size in sizes]
    else:
        shape = [size for axis, size in sizes if axis not in slices.axes]
    return dense_form(shape, range(len(shape)), dtype)


def strides_per_entry(form: Form, rank: int) -> list[int]:
    """The strides along `x`'s axes of an operand that covers the leading ones."""
    strides = [s if size > 1 else 0 for size, s in zip(form.shape, form.strides, strict=True)]
    return strides + [0] * (rank + 1 - len(strides))


def strides_per_slice(form: Form, rank: int, slices: Slices) -> list[int]:
    """The same for an operand of a result's shape. One more stride, the last, is the segments'."""
    own = iter(strides_per_entry(form, rank))
    strides = [next(own) if slices.keepdim or a not in slices.axes else 0 for a in range(rank)]
    if slices.segments is None:
        return [*strides, 0]
    return [*strides[:-2], 0, strides[-1], strides[-2]]


def coalesce(axes: list[Axis]) -> list[Axis]:
    merged = axes[:1]
    for inner in axes[1:]:
        outer = merged[-1]
        if outer.strides == tuple([stride * inner.size for stride in inner.strides]):
            merged[-1] = Axis(outer.size * inner.size, inner.strides)
        else:
            merged.append(inner)
    return merged


def find_view(
    x: Form, strides: Sequence[Sequence[int]], slices: Slices, columns: Columns, is_ordered: bool
) -> View:
    """The view of operands with these `strides`.

    If `is_ordered`, reduced axes stay apart: merged, an entry's place would depend on the padding.
    """
    *by_axis, over_segments = zip(*strides, strict=True)
    axes = [Axis(size, own) for size, own in zip(x.shape, by_axis, strict=True)]
    nothing, last = Axis(1, (0,) * len(strides)), len(axes) - 1
    is_fixed = columns == "last" or slices.segments is not None
    order = [a for a in memory_order(x) if x.shape[a] > 1 and not (is_fixed and a == last)]
    kept = coalesce([axes[a] for a in order if a not in slices.axes])
    reduced = [axes[a] for a in order if a in slices.axes]
    reduced = reduced if is_ordered else coalesce(reduced)

    if is_fixed:
        along, reduces_columns = axes[last], last in slices.axes
    else:
        short = _SHORT_IN_ORDER if is_ordered else _SHORT
        is_short = len(reduced) == 1 and reduced[0].size <= short
        reduces_columns = not kept or (order[-1] in slices.axes and not is_short)
        along = ((reduced if reduces_columns else kept) or [nothing]).pop()
    if slices.segments is not None:
        kept.append(Axis(slices.segments, over_segments))
    lines = reduced.pop() if reduced else nothing
    return View(kept or [nothing], reduced or [nothing], lines, along, reduces_columns)
