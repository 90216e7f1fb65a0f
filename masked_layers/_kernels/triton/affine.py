"""Maps of single entries, and the sums that give their parameters' gradients.

The weights' slot holds the centre, the other operand is the scale, and the extra one the shift.
"""

import triton
import triton.language as tl

from .tiles import FIRST, Job, Tile, as_dtype, load, look, number, put, reduce, write


@triton.jit
def _centred(job: Job, tile: Tile, _: tl.tuple) -> tl.tensor:
    x = load(job, job.x, tile)
    if job.weights.start is not None:
        x = x - as_dtype(look(job, job.weights, tile), job.WORK)
    return x


@triton.jit
def fill_kernel(job: Job, value: tl.float64) -> None:
    write(job, _centred, (0,), number(value))


@triton.jit
def _affine(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    result = _centred(job, tile, context) * as_dtype(look(job, job.other, tile), job.WORK)
    if job.extra.start is not None:
        result = result + as_dtype(look(job, job.extra, tile), job.WORK)
    return result


@triton.jit
def affine_kernel(job: Job) -> None:
    write(job, _affine, (0,), number(0.0))


@triton.jit
def _products(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    grad, factor = load(job, job.grad, tile), _centred(job, tile, context)
    if job.other.start is not None:  # a scale of 0 marks a slice without weight or spread
        scale = as_dtype(look(job, job.other, tile), job.WORK)
        factor = tl.where(scale == 0, 0, factor * scale)
    return grad * factor, grad, 0.0


@triton.jit
def products_kernel(job: Job) -> None:
    """`Σ grad·(x - centre)·scale`, and as a statistic `Σ grad`."""
    sums = reduce(job, FIRST, _products, (0,), False, job.WORK)
    put(job, job.out, sums[0])
    put(job, job.statistic1, sums[1])
