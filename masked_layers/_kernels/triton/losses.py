"""Pointwise losses. The other operand is the target, and the extra one the positives' weight."""

import triton
import triton.language as tl

from ..primitives.pointwise_loss import LOSSES
from .sums import pull, put_sum, share, unit_of_weights, with_weight
from .tiles import FIRST, Job, Tile, load, number, reduce, write

SQUARED, ABSOLUTE, HUBER, BINARY = map(tl.constexpr, range(len(LOSSES)))


@triton.jit
def _positives(job: Job, tile: Tile, target: tl.tensor) -> tl.tensor:
    if job.extra.start is not None:
        target = target * load(job, job.extra, tile)
    return target


@triton.jit
def _loss(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    x, target, delta = load(job, job.x, tile), load(job, job.other, tile), context[1]
    error = tl.abs(x - target)
    if context[2] == SQUARED:
        loss = error * error
    elif context[2] == ABSOLUTE:
        loss = error
    elif context[2] == HUBER:
        loss = tl.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))
    else:
        tail = tl.exp(-tl.abs(x))
        # log1p, which the interpreter lacks: the ratio makes up for the rounding of the sum.
        rest = tl.where(1 + tail == 1, tail, tl.log(1 + tail) * (tail / ((1 + tail) - 1)))
        up, down = tl.where(x > 0, x, 0) + rest, tl.where(x < 0, -x, 0) + rest
        loss = (1 - target) * up + _positives(job, tile, target) * down
    return with_weight(job, tile, loss, context[0])


@triton.jit
def loss_kernel(
    job: Job, IS_MEAN: tl.constexpr, eps: tl.float64, LOSS: tl.constexpr, delta: tl.float64
) -> None:
    unit, limit = unit_of_weights(job), number(delta).to(job.WORK)
    totals = reduce(job, FIRST, _loss, (unit, limit, LOSS), False, job.WORK)
    put_sum(job, totals, unit, IS_MEAN, eps)


@triton.jit
def _slope(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    x, target, delta = load(job, job.x, tile), load(job, job.other, tile), context[1]
    error = x - target
    if context[2] == SQUARED:
        slope = error + error
    elif context[2] == ABSOLUTE:
        slope = tl.where(error > 0, 1, tl.where(error < 0, -1, error))
    elif context[2] == HUBER:
        slope = tl.where(error > delta, delta, tl.where(error < -delta, -delta, error))
    else:
        tail = tl.exp(-tl.abs(x))
        up, down = tl.where(x < 0, tail, 1) / (1 + tail), tl.where(x < 0, 1, tail) / (1 + tail)
        slope = (1 - target) * up - _positives(job, tile, target) * down
    return tl.where(context[0][2], slope * share(job, tile, context[0]), 0)


@triton.jit
def loss_backward_kernel(
    job: Job, IS_MEAN: tl.constexpr, eps: tl.float64, LOSS: tl.constexpr, delta: tl.float64
) -> None:
    write(job, _slope, (pull(job, IS_MEAN, eps), number(delta).to(job.WORK), LOSS), number(0.0))
