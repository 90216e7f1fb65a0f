"""The variance, and normalising by it. The other operand is the gain, and the extra the bias."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .sums import GROW, SHRINK, divided, unit_of_weights, weight_of, weighted_entry
from .tiles import (
    FIRST,
    INFINITY,
    PAIRS,
    SECOND,
    SLOPES,
    Job,
    Tile,
    as_dtype,
    get,
    load,
    look,
    number,
    put,
    reduce,
    write,
)


class Moments(NamedTuple):
    unit: Any
    weight: Any
    estimate: Any  # of the mean, in the working dtype
    offset: Any  # what it lacks
    divisor: Any  # of the squares: infinite where there are too few entries
    variance: Any


@triton.jit
def _deviations(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    deviation = load(job, job.x, tile) - context[1]
    weighted = weight_of(job, tile, context[0]) * deviation
    return weighted * deviation, (weighted * SHRINK) * (deviation * SHRINK), weighted


@triton.jit
def _minor_shares(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    part = weight_of(job, tile, context[0]) / context[1]
    minor = tl.where(part < 0.75, part, 0)
    return minor * (1 - minor), minor, part - minor


@triton.jit
def _moments(job: Job, correction: float) -> Moments:
    unit, fewer = unit_of_weights(job), number(correction)
    totals = reduce(job, FIRST, weighted_entry, (unit,), False, job.WORK)
    weight = totals[2]
    estimate = tl.where(weight == 0, 0, divided(totals, weight)).to(job.WORK)
    squares, shrunk, total = reduce(job, SECOND, _deviations, (unit, estimate), False, job.WORK)
    offset = tl.where(weight == 0, 0, total / weight)
    squares = tl.where(squares < INFINITY, squares, shrunk * GROW * GROW)
    squares = tl.where(squares < INFINITY, squares - offset * total, squares)
    if job.weights.start is None:
        divisor = weight - fewer
    else:
        # 1 - Σ share² is Σ share · (1 - share). For a share near 1, the rest is summed instead.
        paired, rest, major = reduce(job, PAIRS, _minor_shares, (unit, weight), False, job.WORK)
        divisor = tl.where(weight == 0, 0, weight * ((1 - fewer) + fewer * (paired + major * rest)))
    divisor = tl.where(divisor <= 0, INFINITY, divisor)
    variance = tl.where((weight == 0) | (squares < 0), 0, squares / divisor)
    return Moments(unit, weight, estimate, offset, divisor, variance)


@triton.jit
def _deviation(job: Job, tile: Tile, moments: Moments) -> tl.tensor:
    return (load(job, job.x, tile) - moments.estimate) - moments.offset.to(job.WORK)


@triton.jit
def variance_kernel(job: Job, correction: tl.float64, IS_ROOT: tl.constexpr) -> None:
    variance = _moments(job, correction).variance
    put(job, job.out, tl.sqrt(variance) if IS_ROOT else variance)


@triton.jit
def _variance_slope(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    moments = context[0]
    slope = context[1] * (_deviation(job, tile, moments) * weight_of(job, tile, moments.unit))
    return tl.where(moments.weight == 0, 0, slope)


@triton.jit
def variance_backward_kernel(job: Job, correction: tl.float64, IS_ROOT: tl.constexpr) -> None:
    moments = _moments(job, correction)
    factor = get(job, job.grad) / moments.divisor
    if IS_ROOT:
        factor = tl.where(moments.variance == 0, 0, factor / tl.sqrt(moments.variance))
    else:
        factor = factor + factor
    write(job, _variance_slope, (moments, factor.to(job.WORK)), number(0.0))


@triton.jit
def _scale(moments: Moments, eps: float, IS_SCALED: tl.constexpr) -> tl.tensor:
    spread = moments.variance + number(eps)
    return tl.where(spread == 0, 0, 1 / tl.sqrt(spread)) if IS_SCALED else number(1.0)


@triton.jit
def _times_gain(job: Job, tile: Tile, value: tl.tensor) -> tl.tensor:
    if job.other.start is not None:
        value = value * as_dtype(look(job, job.other, tile), job.WORK)
    return value


@triton.jit
def _normalised(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    result = _times_gain(job, tile, _deviation(job, tile, context[0]) * context[1])
    if job.extra.start is not None:
        result = result + as_dtype(look(job, job.extra, tile), job.WORK)
    return result


@triton.jit
def normalise_kernel(
    job: Job, correction: tl.float64, eps: tl.float64, IS_SCALED: tl.constexpr
) -> None:
    moments = _moments(job, correction)
    write(job, _normalised, (moments, _scale(moments, eps, IS_SCALED).to(job.WORK)), number(0.0))
    if job.statistic1.start is not None:
        put(job, job.statistic1, moments.weight)
        put(job, job.statistic2, moments.estimate + moments.offset)
        put(job, job.statistic3, moments.variance)


@triton.jit
def _incoming(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    grad = _times_gain(job, tile, load(job, job.grad, tile))
    return grad, grad * (_deviation(job, tile, context[0]) * context[1]), 0.0


@triton.jit
def _normalised_slope(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    moments, scale, shared = context[0], context[1], context[2]
    if context[4]:
        shared = shared + (_deviation(job, tile, moments) * scale) * context[3]
    grad = _times_gain(job, tile, load(job, job.grad, tile))
    return (grad - shared * weight_of(job, tile, moments.unit)) * scale


@triton.jit
def normalise_backward_kernel(
    job: Job, correction: tl.float64, eps: tl.float64, IS_SCALED: tl.constexpr
) -> None:
    """The statistics are the centre and the scale, for the gradients of the gain and the bias."""
    moments = _moments(job, correction)
    scale = _scale(moments, eps, IS_SCALED)
    rounded = scale.to(job.WORK)
    sums = reduce(job, SLOPES, _incoming, (moments, rounded), False, job.WORK)
    by_mean = tl.where(moments.weight == 0, 0, sums[0] / moments.weight).to(job.WORK)
    by_spread = (sums[1] / moments.divisor).to(job.WORK)
    write(job, _normalised_slope, (moments, rounded, by_mean, by_spread, IS_SCALED), number(0.0))
    if job.statistic1.start is not None:
        put(job, job.statistic1, moments.estimate + moments.offset)
        put(job, job.statistic2, scale)
