"""The one traversal that all Triton kernels share.

A program owns a group of slices. It goes over them in tiles `[kept, planes, line]`, as often as
its kernel asks. When slices are few and long, several programs share a group, and the kernel is
launched once for each pass: it then reads the earlier passes' results from `partials`, and skips
the later ones. So a kernel is written as if it ran once, and nothing is added atomically.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import plan

UNIT, FIRST, SECOND = tl.constexpr(plan.UNIT), tl.constexpr(plan.FIRST), tl.constexpr(plan.SECOND)
PAIRS, SLOPES, LAST = tl.constexpr(plan.PAIRS), tl.constexpr(plan.SLOPES), tl.constexpr(plan.LAST)
TOGETHER, TERMS = tl.constexpr(plan.TOGETHER), tl.constexpr(plan.TERMS)
INFINITY = tl.constexpr(float("inf"))
TILES_IN_A_ROW = tl.constexpr(32)  # that a lane adds before float64 takes over, against drift
PARTIALS_AT_ONCE = tl.constexpr(16)


class Operand(NamedTuple):
    """A tensor and its `plan.Strides`. All are None if it is absent."""

    start: Any
    outer: Any
    planes: Any
    kept: Any
    line: Any


class Job(NamedTuple):
    """An `Operand` for each slot of operands.py, and then the `plan.Plan`."""

    x: Any
    mask: Any
    weights: Any
    other: Any
    extra: Any
    grad: Any
    out: Any
    statistic1: Any
    statistic2: Any
    statistic3: Any
    outer: Any
    planes: Any
    plane_count: Any
    kept: Any
    line: Any
    partials: Any
    splits: Any
    KEPT_BLOCK: Any
    PLANE_BLOCK: Any
    LINE_BLOCK: Any
    WORK: Any  # the dtype of the arithmetic on entries. That on slices is float64.
    PHASE: Any


class Tile(NamedTuple):
    """Where entries stand, in int64, and which of them are included."""

    outer: Any
    kept: Any
    plane: Any
    line: Any
    included: Any


@triton.jit
def _locate(job: Job, number: tl.tensor) -> Tile:
    """This program's tile of that number, with all that lies within the tensor as included."""
    group = tl.program_id(0).to(tl.int64)
    kept_tiles = (job.kept - 1) // job.KEPT_BLOCK + 1  # tl.cdiv could overflow an int32
    line_tiles = (job.line - 1) // job.LINE_BLOCK + 1
    kept = group % kept_tiles * job.KEPT_BLOCK + tl.arange(0, job.KEPT_BLOCK)[:, None, None]
    plane = number // line_tiles * job.PLANE_BLOCK + tl.arange(0, job.PLANE_BLOCK)[None, :, None]
    line = number % line_tiles * job.LINE_BLOCK + tl.arange(0, job.LINE_BLOCK)[None, None, :]
    within = (kept < job.kept) & (plane < job.plane_count) & (line < job.line)
    return Tile(group // kept_tiles, kept, plane, line, within)


@triton.jit
def _address(job: Job, operand: Operand, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and which are in bounds, with size 1 where the operand broadcasts."""
    offset, outer, plane = tl.full((1, 1, 1), 0, tl.int64), tile.outer, tile.plane
    within = offset == 0
    for i in tl.static_range(len(job.outer)):
        if operand.outer[i] is not None:
            offset += outer % job.outer[i] * operand.outer[i]
        outer = outer // job.outer[i]
    for i in tl.static_range(len(job.planes)):
        if operand.planes[i] is not None:
            offset = (
                offset
                + (plane if i == len(job.planes) - 1 else plane % job.planes[i]) * operand.planes[i]
            )
            within = within & (tile.plane < job.plane_count)
        plane = plane // job.planes[i]
    if operand.kept is not None:
        offset, within = offset + tile.kept * operand.kept, within & (tile.kept < job.kept)
    if operand.line is not None:
        offset, within = offset + tile.line * operand.line, within & (tile.line < job.line)
    return operand.start + offset, within


@triton.jit
def look(job: Job, operand: Operand, tile: Tile) -> tl.tensor:
    """An operand in its own dtype, whatever the mask says. For masks and parameters."""
    pointers, within = _address(job, operand, tile)
    return tl.load(pointers, within, 0)


@triton.jit
def load(job: Job, operand: Operand, tile: Tile) -> tl.tensor:
    """The included entries, and 0 for the others, which are never read."""
    pointers = tl.broadcast_to(_address(job, operand, tile)[0], tile.included.shape)
    return as_dtype(tl.load(pointers, tile.included, 0), job.WORK)


@triton.jit
def as_dtype(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`value.to(DTYPE)`, spelled out for bfloat16, which Triton's interpreter rounds wrongly."""
    if value.dtype == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        value = bits.to(tl.float32, bitcast=True)
    if tl.bfloat16 == DTYPE:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def number(value: float) -> tl.tensor:
    """An option as a float64 tensor."""
    return tl.full((1, 1, 1), value, tl.float64)


@triton.jit
def _first_tile(job: Job) -> Tile:
    return _locate(job, tl.full((), 0, tl.int64))


@triton.jit
def get(job: Job, operand: Operand) -> tl.tensor:
    """An operand with one value for each slice, in float64."""
    return as_dtype(look(job, operand, _first_tile(job)), tl.float64)


@triton.jit
def put(job: Job, operand: Operand, value: tl.tensor) -> None:
    """Write one value for each slice."""
    if job.PHASE == TOGETHER or job.PHASE == LAST:
        pointers, within = _address(job, operand, _first_tile(job))
        value = as_dtype(value, operand.start.dtype.element_ty)
        tl.store(pointers, value, within & (tl.full((1, 1, 1), tl.program_id(1), tl.int32) == 0))


@triton.jit
def _own_tiles(job: Job) -> tuple[tl.tensor, tl.tensor]:
    """The first of this program's tiles, and the first that is not its own."""
    one = tl.full((), 1, tl.int64)
    planes = (job.plane_count - one) // job.PLANE_BLOCK + 1
    count = planes * ((job.line - one) // job.LINE_BLOCK + 1)
    return count * tl.program_id(1) // job.splits, count * (tl.program_id(1) + 1) // job.splits


@triton.jit
def _masked(job: Job, tile: Tile) -> Tile:
    included = tile.included & (as_dtype(look(job, job.mask, tile), job.WORK) != 0)
    return Tile(tile.outer, tile.kept, tile.plane, tile.line, included)


@triton.jit
def write(job: Job, FORMULA: tl.constexpr, context: tl.tuple, blank: tl.tensor) -> None:
    """Write `FORMULA(job, tile, context)` where included, and `blank` elsewhere."""
    if job.PHASE == TOGETHER or job.PHASE == LAST:
        at, end = _own_tiles(job)
        while at < end:
            whole = _locate(job, at)
            tile = _masked(job, whole)
            value = tl.where(tile.included, FORMULA(job, tile, context), blank.to(job.WORK))
            pointers = tl.broadcast_to(_address(job, job.out, tile)[0], tile.included.shape)
            tl.store(pointers, as_dtype(value, job.out.start.dtype.element_ty), whole.included)
            at += 1


@triton.jit
def _merge(first: tl.tensor, second: tl.tensor, IS_MAX: tl.constexpr) -> tl.tensor:
    return tl.maximum(first, second) if IS_MAX else first + second


@triton.jit
def _collapse(lanes: tl.tensor, IS_MAX: tl.constexpr) -> tl.tensor:
    if IS_MAX:
        merged = tl.max(tl.max(lanes, 2, keep_dims=True), 1, keep_dims=True)
    else:
        merged = tl.sum(tl.sum(lanes, 2, keep_dims=True), 1, keep_dims=True)
    return merged.to(tl.float64)


@triton.jit
def _partials(job: Job, PASS: tl.constexpr, split: tl.tensor) -> tl.tensor:
    """Where a program's first term lies. The others follow, a block apart."""
    program = (tl.num_programs(0).to(tl.int64) * PASS + tl.program_id(0)) * job.splits + split
    lanes = tl.arange(0, job.KEPT_BLOCK)[:, None, None]
    return job.partials + program * (TERMS * job.KEPT_BLOCK) + lanes


@triton.jit
def reduce(
    job: Job,
    PASS: tl.constexpr,
    FORMULA: tl.constexpr,
    context: tl.tuple,
    IS_MAX: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sum the three terms `FORMULA(job, tile, context)` over each slice's included entries.

    With `IS_MAX` the first is maximised instead, and must not be NaN.
    """
    NEUTRAL: tl.constexpr = -INFINITY if IS_MAX else 0.0
    first = tl.full((job.KEPT_BLOCK, 1, 1), NEUTRAL, tl.float64)
    second = tl.full((job.KEPT_BLOCK, 1, 1), 0, tl.float64)
    third = second
    if job.PHASE == TOGETHER or job.PHASE == PASS:
        at, end = _own_tiles(job)
        while at < end:
            a = tl.full((job.KEPT_BLOCK, job.PLANE_BLOCK, job.LINE_BLOCK), NEUTRAL, DTYPE)
            b = tl.full((job.KEPT_BLOCK, job.PLANE_BLOCK, job.LINE_BLOCK), 0, DTYPE)
            c, pause = b, tl.minimum(end, at + TILES_IN_A_ROW)
            while at < pause:
                tile = _masked(job, _locate(job, at))
                terms = FORMULA(job, tile, context)
                a = _merge(a, tl.where(tile.included, terms[0], NEUTRAL).to(DTYPE), IS_MAX)
                b += tl.where(tile.included, terms[1], 0).to(DTYPE)
                c += tl.where(tile.included, terms[2], 0).to(DTYPE)
                at += 1
            first = _merge(first, _collapse(a, IS_MAX), IS_MAX)
            second += _collapse(b, False)
            third += _collapse(c, False)
        if job.PHASE == PASS:
            own = _partials(job, PASS, tl.program_id(1))
            tl.store(own, first)
            tl.store(own + job.KEPT_BLOCK, second)
            tl.store(own + 2 * job.KEPT_BLOCK, third)
    elif job.PHASE > PASS:
        done = tl.full((), 0, tl.int32)
        while done < job.splits:
            splits = done + tl.arange(0, PARTIALS_AT_ONCE)[None, None, :]
            each, exists = _partials(job, PASS, splits), splits < job.splits
            first = _merge(first, _collapse(tl.load(each, exists, NEUTRAL), IS_MAX), IS_MAX)
            second += _collapse(tl.load(each + job.KEPT_BLOCK, exists, 0), False)
            third += _collapse(tl.load(each + 2 * job.KEPT_BLOCK, exists, 0), False)
            done += PARTIALS_AT_ONCE
    return first, second, third
