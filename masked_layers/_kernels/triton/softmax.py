"""The softmax, its logarithm, logsumexp, and the likelihood of the labels in the other operand."""

import triton
import triton.language as tl

from .extremes import peak
from .tiles import FIRST, INFINITY, SECOND, Job, Tile, get, load, look, number, put, reduce, write


@triton.jit
def _power(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    """exp(x - largest), and with labels the chosen entry's exponent and how many were chosen."""
    shifted = load(job, job.x, tile) - context[0]
    is_label = tl.full((1, 1, 1), False, tl.int1)
    if job.other.start is not None:
        is_label = tile.line == look(job, job.other, tile)
    return tl.exp(shifted), tl.where(is_label, shifted, 0), is_label.to(job.WORK)


@triton.jit
def _partition(job: Job) -> tuple:
    largest = peak(job, 1)[0].to(job.WORK)
    return largest, reduce(job, SECOND, _power, (largest,), False, job.WORK)


@triton.jit
def _share(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    power, _, is_label = _power(job, tile, context)
    return power * context[1] - tl.where(is_label > 0, context[2], 0)


@triton.jit
def softmax_kernel(job: Job) -> None:
    """Times a gradient it is that of logsumexp, and less 1 at the labels that of the likelihood."""
    largest, sums = _partition(job)
    grad = number(1.0)
    if job.grad.start is not None:
        grad = get(job, job.grad)
    write(job, _share, (largest, (grad / sums[0]).to(job.WORK), grad.to(job.WORK)), number(0.0))


@triton.jit
def _log_share(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    return (load(job, job.x, tile) - context[0]) - context[1]


@triton.jit
def log_softmax_kernel(job: Job) -> None:
    largest, sums = _partition(job)
    write(job, _log_share, (largest, tl.log(sums[0]).to(job.WORK)), number(-INFINITY))


@triton.jit
def logsumexp_kernel(job: Job) -> None:
    largest, sums = _partition(job)
    put(job, job.out, tl.where(tl.abs(largest) < INFINITY, largest + tl.log(sums[0]), largest))


@triton.jit
def negative_log_likelihood_kernel(job: Job) -> None:
    """A label that is no class gives NaN, since raising an error would make the host wait."""
    total, chosen, hits = _partition(job)[1]
    put(job, job.out, tl.where(total == 0, 0, (tl.log(total) - chosen) * (hits / hits)))


@triton.jit
def _incoming(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    grad = load(job, job.grad, tile)
    return grad if context[0] else grad * load(job, job.x, tile), 0.0, 0.0


@triton.jit
def _slope(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    result, grad, total = load(job, job.x, tile), load(job, job.grad, tile), context[1]
    return grad - tl.exp(result) * total if context[0] else result * (grad - total)


@triton.jit
def softmax_backward_kernel(job: Job, IS_LOG: tl.constexpr) -> None:
    """In the place of `x` it takes the result."""
    total = reduce(job, FIRST, _incoming, (IS_LOG,), False, job.WORK)[0]
    write(job, _slope, (IS_LOG, total.to(job.WORK)), number(0.0))
