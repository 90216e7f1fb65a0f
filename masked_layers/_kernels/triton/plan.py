"""Cutting a call into tiles and programs, once for each combination of shapes."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..._core.slices import Slices
from .. import layout
from ..layout import Axis, Form
from ..operands import EXTRA, GRAD, OTHER, WEIGHTS, Kernel, X, fits, input_forms, lay_out

# The passes that reduce, in the order in which a kernel may take them. Its last pass writes.
UNIT, FIRST, SECOND, PAIRS, SLOPES, LAST = range(6)
TOGETHER = -1  # all passes in one launch
TERMS = 3  # that one pass reduces

MOMENTS = (UNIT, FIRST, SECOND, PAIRS)  # the passes over weights drop out where there are none

# A block takes one of few sizes, so that a new length rarely needs a new compilation. None of
# these numbers depends on the card, so neither does the order of a sum.
TILE = 2048
_BLOCKS, _WIDEST_KEPT_BLOCK = (4, 32, 256, 1024), 128
ENOUGH_PROGRAMS, FEWEST_TILES_EACH = 1024, 4
_MOST_PARTIALS, _MOST_SPLITS = 8192, 65535


class Strides(NamedTuple):
    """In entries, and None where an operand broadcasts."""

    outer: tuple[int | None, ...]
    planes: tuple[int | None, ...]
    kept: int | None
    line: int | None


class Plan(NamedTuple):
    """A view `[*outer, kept, *planes, line]`, of which the planes and the line are reduced."""

    outputs: list[Form]
    strides: dict[int, Strides]
    outer: tuple[int, ...]  # this and the planes run from the innermost axis outwards
    planes: tuple[int, ...]
    kept: int
    line: int
    blocks: tuple[int, int, int]  # a tile's size along kept, planes and line
    groups: int  # of slices. Each has `splits` programs.
    splits: int
    phases: tuple[int, ...]  # one launch for each
    is_double: bool


@lru_cache(maxsize=8192)
def plan(
    kernel: Kernel, slices: Slices, dtypes: tuple[torch.dtype, ...], *inputs: Any
) -> Plan | None:
    """None if there is no Triton kernel for such a call."""
    forms = input_forms(kernel, inputs)
    if not kernel.triton or slices.segments is not None or not fits(kernel, slices, forms):
        return None
    operands = lay_out(kernel, slices, dtypes, forms)
    by_axis = list(zip(*operands.strides, strict=True))
    order = [a for a in layout.memory_order(operands.x) if operands.x.shape[a] > 1]
    nothing = [Axis(1, (0,) * len(operands.forms))]

    def view(is_reduced: bool) -> tuple[Axis, list[Axis]]:
        chosen = [a for a in order if (a in slices.axes) == is_reduced]
        axes = layout.coalesce([Axis(operands.x.shape[a], by_axis[a]) for a in chosen]) or nothing
        return axes[-1], axes[-2::-1] or nothing

    (kept, outer), (line, planes) = view(False), view(True)
    strides = {
        slot: Strides(
            tuple(axis.strides[i] or None for axis in outer),
            tuple(axis.strides[i] or None for axis in planes),
            kept.strides[i] or None,
            line.strides[i] or None,
        )
        for i, slot in enumerate(operands.forms)
    }
    # Weights may span more than float32 can multiply, and are rare.
    is_weighted = WEIGHTS in forms and kernel.name not in ("affine", "products")
    values = [forms[slot].dtype for slot in (X, WEIGHTS, OTHER, EXTRA, GRAD) if slot in forms]
    is_double = is_weighted or torch.float64 in values

    sizes = (kept.size, math.prod([axis.size for axis in planes]), line.size)
    runs_along_kept = bool(order) and order[-1] not in slices.axes
    blocks = _blocks(sizes, (0, 2, 1) if runs_along_kept else (2, 1, 0), TILE // (1 + is_double))
    counts = [-(-size // block) for size, block in zip(sizes, blocks, strict=True)]
    groups = math.prod([axis.size for axis in outer]) * counts[0]

    passes = kernel.triton[1:]
    is_scaled = is_weighted and forms[WEIGHTS].dtype == torch.float64
    passes = tuple(p for p in passes if {UNIT: is_scaled, PAIRS: is_weighted}.get(p, True))
    most = min(ENOUGH_PROGRAMS // groups, _MOST_PARTIALS // blocks[0]) if passes else _MOST_SPLITS
    splits = max(1, min(most, counts[1] * counts[2] // FEWEST_TILES_EACH))
    return Plan(
        operands.outputs,
        strides,
        tuple(axis.size for axis in outer),
        tuple(axis.size for axis in planes),
        kept.size,
        line.size,
        blocks,
        groups,
        splits,
        (*passes, LAST) if passes and splits > 1 else (TOGETHER,),
        is_double,
    )


def _blocks(sizes: tuple[int, ...], order: tuple[int, ...], room: int) -> tuple[int, int, int]:
    """Serve the axes from the innermost in memory. The last takes what is left of the tile."""
    blocks, present = [1, 1, 1], [axis for axis in order if sizes[axis] > 1]
    for axis in present[:-1]:
        block = next((block for block in _BLOCKS if block >= sizes[axis]), _BLOCKS[-1])
        blocks[axis] = min(block, room, _WIDEST_KEPT_BLOCK if axis == 0 else room)
        room //= blocks[axis]
    for axis in present[-1:]:
        blocks[axis] = room
    return blocks[0], blocks[1], blocks[2]
