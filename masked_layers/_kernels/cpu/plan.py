"""Packing a view into the `Plan` of native/job.h, once for each combination of shapes.

The compiled module says where each field lies, and what its limits are.
"""

import math
import struct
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

# The pieces of an ordered sum must not depend on any size. Others are cut for speed.
ORDERED_PIECE_OUTER = 32
FREE_PIECE, MIN_FREE_LINES = 2**14, 256
MIN_ENTRIES_FOR_THREADS = 2**15
_UNCUT = 2**62


class Plan(NamedTuple):
    packed: bytes
    options: tuple[str, ...]
    reaches: list[tuple[int, int]]  # of each input that is read: an entry's bytes, and all bytes
    outputs: list[Form]
    is_parallel: bool


@lru_cache(maxsize=8192)
def plan(
    kernel: Kernel,
    slices: Slices,
    dtypes: tuple[torch.dtype, ...],
    *inputs: tuple[torch.Size, tuple[int, ...], torch.dtype] | None,
) -> Plan | None:
    """How to run the kernel on inputs of these forms, or None if it does not take them."""
    native, forms = library.loaded, input_forms(kernel, inputs)
    assert native is not None
    if kernel.name not in native.kernels:
        return None
    max_axes = native.constants["max_axes"]
    if not (fits(kernel, slices, forms) and _is_small_enough(forms[X], slices, max_axes)):
        return None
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
        size = math.prod([axis.size for axis in axes])
        return [len(axes), size, *[field for axis in axes for field in pack(axis)]]

    values = (X, GRAD) if kernel.has_wide_statistics else (X, WEIGHTS, OTHER, EXTRA, GRAD)
    steps = dict(zip(present, view.columns.strides, strict=True))
    # Lines are listed by rank anyway. Along the columns it takes a copy, which pooling asks for.
    by_rank = is_ordered and len(slices.axes) == 1
    if view.reduces_columns:
        by_rank = by_rank and slices.is_pooled and steps[MASK] != 0
    piece = _piece(view, is_ordered, native.constants["ordered_piece"])
    piece = (_UNCUT, _UNCUT, _UNCUT) if kernel.is_sequential else piece
    fields: dict[str, int | list[int]] = {
        "kernel": list(native.kernels).index(kernel.name),
        "is_double": any(forms[slot].dtype == torch.float64 for slot in values if slot in forms),
        "reduces_columns": view.reduces_columns,
        "by_rank": by_rank,
        "has_segments": slices.segments is not None,
        "is_plain": all(
            present[slot].dtype == torch.float32 and steps[slot] == 1
            for slot in (X, GRAD, OUT)
            if slot in present and slot not in per_slice
        ),
        "out_bytes": math.prod(outputs[0].shape) * dtypes[0].itemsize,
        "piece_planes": piece[0],
        "piece_lines": piece[1],
        "piece_columns": piece[2],
        "dtype": [
            DTYPES.index(present[slot].dtype) if slot in present else len(DTYPES)
            for slot in range(SLOTS)
        ],
        "lines": pack(view.lines),
        "columns": pack(view.columns),
        "kept": pack_all(view.kept),
        "planes": pack_all(view.planes),
    }
    packed = bytearray(native.constants["plan_bytes"])
    for name, offset in native.offsets.items():
        field = fields[name]
        numbers = field if isinstance(field, list) else [field]
        struct.pack_into(f"{len(numbers)}q", packed, offset, *numbers)
    reaches = [(form.dtype.itemsize, form.reach()) for slot, form in present.items() if slot < OUT]
    is_parallel = math.prod(x.shape) >= MIN_ENTRIES_FOR_THREADS
    return Plan(bytes(packed), native.kernels[kernel.name], reaches, outputs, is_parallel)


def _is_small_enough(x: Form, slices: Slices, max_axes: int) -> bool:
    entries = math.prod([x.shape[axis] for axis in slices.axes])
    return len(x.shape) <= max_axes and entries < 2**31  # Count is an int32


def _piece(view: View, is_ordered: bool, ordered_piece: int) -> tuple[int, int, int]:
    """The most planes, lines and columns that one thread reduces in one go."""
    if is_ordered and view.reduces_columns:
        return 1, ORDERED_PIECE_OUTER, ordered_piece
    if is_ordered:
        return ORDERED_PIECE_OUTER, ordered_piece, _UNCUT
    lines = max(1 if view.reduces_columns else MIN_FREE_LINES, FREE_PIECE // view.columns.size)
    return max(1, lines // view.lines.size), lines, FREE_PIECE if view.reduces_columns else _UNCUT
