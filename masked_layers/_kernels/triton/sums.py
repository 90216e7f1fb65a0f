"""Weighted sums and means of a term of each entry."""

import triton
import triton.language as tl

from .tiles import FIRST, INFINITY, UNIT, Job, Tile, get, load, number, put, reduce, write

SHRINK, GROW = tl.constexpr(2.0**-64), tl.constexpr(2.0**64)


@triton.jit
def _weight_if_a_number(job: Job, tile: Tile, _: tl.tuple) -> tuple:
    weight = load(job, job.weights, tile)
    return tl.where(weight < INFINITY, weight, 0), 0.0, 0.0


@triton.jit
def unit_of_weights(job: Job) -> tl.tensor:
    """float64 weights are measured in the largest of their slice, so that no product overflows."""
    unit = number(1.0)
    if job.weights.start is not None:  # noqa: SIM102
        if job.weights.start.dtype.element_ty == tl.float64:
            largest = reduce(job, UNIT, _weight_if_a_number, (unit,), True, tl.float64)[0]
            power = tl.maximum(largest.to(tl.int64, bitcast=True) >> 52, 1) << 52
            unit = tl.where(largest > 0, power.to(tl.float64, bitcast=True), unit)
    return unit


@triton.jit
def weight_of(job: Job, tile: Tile, unit: tl.tensor) -> tl.tensor:
    if job.weights.start is None:
        weight = tl.full((1, 1, 1), 1, job.WORK)
    elif job.weights.start.dtype.element_ty == tl.float64:
        weight = load(job, job.weights, tile) / unit
    else:
        weight = load(job, job.weights, tile)
    return weight


@triton.jit
def with_weight(job: Job, tile: Tile, term: tl.tensor, unit: tl.tensor) -> tuple:
    """What a mean adds up. The shrunken copy stands in if the sum overflows on the way."""
    weight = weight_of(job, tile, unit)
    return weight * term, weight * (term * SHRINK), weight


@triton.jit
def divided(totals: tl.tuple, divisor: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(totals[0]) < INFINITY, totals[0] / divisor, totals[1] / divisor * GROW)


@triton.jit
def put_sum(job: Job, totals: tl.tuple, unit: tl.tensor, IS_MEAN: tl.constexpr, eps: float) -> None:
    if IS_MEAN:
        result = tl.where(totals[2] == 0, 0, divided(totals, totals[2] + number(eps) / unit))
    else:
        result = divided(totals, 1 / unit)
    put(job, job.out, result)


@triton.jit
def weighted_entry(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    return with_weight(job, tile, load(job, job.x, tile), context[0])


@triton.jit
def sum_kernel(job: Job, IS_MEAN: tl.constexpr, eps: tl.float64) -> None:
    unit = unit_of_weights(job)
    put_sum(job, reduce(job, FIRST, weighted_entry, (unit,), False, job.WORK), unit, IS_MEAN, eps)


@triton.jit
def _weight(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    return weight_of(job, tile, context[0]), 0.0, 0.0


@triton.jit
def total_weight_kernel(job: Job) -> None:
    put(job, job.out, reduce(job, FIRST, _weight, (number(1.0),), False, job.WORK)[0])


@triton.jit
def pull(job: Job, IS_MEAN: tl.constexpr, eps: float) -> tuple:
    """The context of `share`."""
    factor, unit = get(job, job.grad), number(1.0)
    counts = unit > 0
    if IS_MEAN:
        unit = unit_of_weights(job)
        weight = reduce(job, FIRST, _weight, (unit,), False, job.WORK)[0]
        factor, counts = factor / (weight + number(eps) / unit), weight != 0
    return factor.to(job.WORK), unit, counts


@triton.jit
def share(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    """The gradient of each entry's term."""
    return tl.where(context[2], context[0] * weight_of(job, tile, context[1]), 0)


@triton.jit
def sum_backward_kernel(job: Job, IS_MEAN: tl.constexpr, eps: tl.float64) -> None:
    write(job, share, pull(job, IS_MEAN, eps), number(0.0))
