"""Packing a view into the `Plan` of native/job.h, once for each combination of shapes."""

import math
from array import array
from functools import lru_cache
from typing import NamedTuple

import torch

from ..._core.slices import Slices
from .. import layout
from ..layout import Axis, Form, View
from ..operands import (
    DTYPES,
    EXTRA,
    GRAD,
    MASK,
    OTHER,
    OUT,
    SLOTS,
    WEIGHTS,
    Kernel,
    X,
    fits,
    input_forms,
    lay_out,
)
from . import library

MAX_AXES = 8
# The pieces of an ordered sum must not depend on any size. Others are cut for speed.
ORDERED_PIECE, ORDERED_PIECE_OUTER = 4096, 32
FREE_PIECE, MIN_FREE_LINES = 2**14, 256
MIN_ENTRIES_FOR_THREADS = 2**15
_UNCUT = 2**62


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
    forms = input_forms(kernel, inputs)
    if not (fits(kernel, slices, forms) and _is_small_enough(forms[X], slices)):
        return Plan(False, b"", [], False)
    x, outputs, present, all_strides, per_slice = lay_out(kernel, slices, dtypes, forms)
    if kernel.lists:
        slices = slices._replace(segments=None)
    is_ordered = kernel.is_ordered and len(slices.axes) <= 2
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
        if slot in present and slot not in per_slice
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


def _is_small_enough(x: Form, slices: Slices) -> bool:
    entries = math.prod([x.shape[axis] for axis in slices.axes])
    return len(x.shape) <= MAX_AXES and entries < 2**31  # Count is an int32


def _piece(view: View, is_ordered: bool) -> tuple[int, int, int]:
    """The most planes, lines and columns that one thread reduces in one go."""
    if is_ordered and view.reduces_columns:
        return 1, ORDERED_PIECE_OUTER, ORDERED_PIECE
    if is_ordered:
        return ORDERED_PIECE_OUTER, ORDERED_PIECE, _UNCUT
    lines = max(1 if view.reduces_columns else MIN_FREE_LINES, FREE_PIECE // view.columns.size)
    return max(1, lines // view.lines.size), lines, FREE_PIECE if view.reduces_columns else _UNCUT
