"""Packing a view into the `Plan` of native/job.h, once for each combination of shapes."""

import math
from array import array
from functools import lru_cache
from typing import NamedTuple

import torch

from ..._core.slices import Slices
from .. import layout
from ..layout import Axis, Columns, Form, View
from . import library

DTYPES = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
MAX_AXES = 8
X, MASK, WEIGHTS, OTHER, EXTRA, GRAD, OUT, SLOTS = 0, 1, 2, 3, 4, 5, 6, 10
# The pieces of an ordered sum must not depend on any size. Others are cut for speed.
ORDERED_PIECE, ORDERED_PIECE_OUTER = 4096, 32
FREE_PIECE, MIN_FREE_LINES = 2**14, 256
MIN_ENTRIES_FOR_THREADS = 2**15
_UNCUT = 2**62


class Kernel(NamedTuple):
    """An entry of the table in native/module.h, and how it takes its operands."""

    name: str
    slots: tuple[int, ...] = tuple(range(OUT))  # where its inputs go, in rising order
    reads_x: bool = True
    maps: bool = False  # whether its output has x's shape, or else one value for each slice
    lists: bool = False  # whether it has `slices.segments` places along the reduced axis instead
    is_sequential: bool = False  # whether one thread must go through a whole slice
    has_grad_per_slice: bool = False
    is_ordered: bool = False  # whether the bits of its results are promised
    columns: Columns = "innermost"
    needs_whole_lines: bool = False  # whether the mask must not vary along the last axis
    has_wide_statistics: bool = False  # whether float64 there leaves the arithmetic as it is


class Plan(NamedTuple):
    fits: bool  # whether the kernel takes such inputs at all
    packed: bytes
    outputs: list[Form]
    is_parallel: bool


@lru_cache(maxsize=8192)
def plan(
    kernel: Kernel,
    slices: Slices,
    dtypes: tuple[torch.dtype, ...],
    *inputs: tuple[torch.Size, tuple[int, ...], torch.dtype] | None,
) -> Plan:
    """How to run the kernel on inputs of these forms, with outputs of these `dtypes`."""
    forms = {slot: Form(*form) for slot, form in zip(kernel.slots, inputs, strict=False) if form}
    x, rank = forms[X], len(forms[X].shape)
    if not _fits(kernel, slices, forms):
        return Plan(False, b"", [], False)
    outputs = [layout.result_form(x, slices, dtype) for dtype in dtypes]
    if kernel.maps:
        outputs[0] = layout.dense_form(x.shape, layout.memory_order(x), dtypes[0])
    if kernel.lists:
        slices = slices._replace(segments=None)
    present = forms | dict(enumerate(outputs, OUT))
    if not kernel.reads_x:
        del present[X]

    def is_per_slice(slot: int) -> bool:
        return (slot == GRAD and kernel.has_grad_per_slice) or slot >= OUT + (
            kernel.maps or kernel.lists
        )

    def strides(slot: int, form: Form) -> list[int]:
        if is_per_slice(slot):
            return layout.strides_per_slice(form, rank, slices)
        return layout.strides_per_entry(form, rank)

    is_ordered = kernel.is_ordered and len(slices.axes) <= 2
    all_strides = [strides(*operand) for operand in present.items()]
    view = layout.find_view(x, all_strides, slices, kernel.columns, is_ordered)

    def pack(axis: Axis) -> list[int]:
        steps = [0] * SLOTS
        for (slot, form), stride in zip(present.items(), axis.strides, strict=True):
            steps[slot] = stride * form.dtype.itemsize
        return [axis.size, *steps]

    def pack_all(axes: list[Axis]) -> list[int]:
        unused = [0] * (SLOTS + 1) * (MAX_AXES - len(axes))
        size = math.prod([axis.size for axis in axes])
        return [len(axes), size, *[field for axis in axes for field in pack(axis)], *unused]

    values = (X, GRAD) if kernel.has_wide_statistics else (X, WEIGHTS, OTHER, EXTRA, GRAD)
    is_double = any(forms[slot].dtype == torch.float64 for slot in values if slot in forms)
    # Lines are listed by rank anyway. Along the columns it takes a copy, which pooling asks for.
    by_rank = is_ordered and len(slices.axes) == 1
    if view.reduces_columns:
        by_rank = by_rank and slices.is_pooled and pack(view.columns)[1 + MASK] != 0
    steps = dict(zip(present, view.columns.strides, strict=True))
    is_plain = all(
        present[slot].dtype == torch.float32 and steps[slot] == 1
        for slot in (X, GRAD, OUT)
        if slot in present and not is_per_slice(slot)
    )
    assert library.loaded is not None
    number = library.loaded.module.kernel_names().index(kernel.name)
    fields = [
        *(number, is_double, view.reduces_columns, by_rank, slices.segments is not None),
        is_plain,
        math.prod(outputs[0].shape) * dtypes[0].itemsize,
        *([_UNCUT] * 3 if kernel.is_sequential else _piece(view, is_ordered)),
        *[DTYPES.index(present[s].dtype) if s in present else len(DTYPES) for s in range(SLOTS)],
        *(*pack(view.lines), *pack(view.columns), *pack_all(view.kept), *pack_all(view.planes)),
    ]
    is_parallel = math.prod(x.shape) >= MIN_ENTRIES_FOR_THREADS
    return Plan(True, array("q", fields).tobytes(), outputs, is_parallel)


def _fits(kernel: Kernel, slices: Slices, forms: dict[int, Form]) -> bool:
    x = forms[X]
    masks_columns = math.prod(forms[MASK].shape[len(x.shape) - 1 :]) > 1
    return (
        x.dtype.is_floating_point
        and all(form.dtype in DTYPES for form in forms.values())
        and len(x.shape) <= MAX_AXES
        and math.prod([x.shape[axis] for axis in slices.axes]) < 2**31  # Count is an int32
        and 0 not in (*x.shape, slices.segments)
        and not (kernel.needs_whole_lines and masks_columns)
    )


def _piece(view: View, is_ordered: bool) -> tuple[int, int, int]:
    """The most planes, lines and columns that one thread reduces in one go."""
    if is_ordered and view.reduces_columns:
        return 1, ORDERED_PIECE_OUTER, ORDERED_PIECE
    if is_ordered:
        return ORDERED_PIECE_OUTER, ORDERED_PIECE, _UNCUT
    lines = max(1 if view.reduces_columns else MIN_FREE_LINES, FREE_PIECE // view.columns.size)
    return max(1, lines // view.lines.size), lines, FREE_PIECE if view.reduces_columns else _UNCUT
