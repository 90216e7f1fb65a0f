"""The largest or smallest included entry, and its position. The sign is 1 or -1 respectively."""

import triton
import triton.language as tl

from .tiles import FIRST, INFINITY, SECOND, Job, Tile, get, load, number, put, reduce, write


@triton.jit
def _candidate(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    x = load(job, job.x, tile) * context[0]
    return tl.where(x == x, x, -INFINITY), tl.where(x == x, 1, x), 0.0


@triton.jit
def peak(job: Job, SIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The extreme, which a NaN wins, and whether the slice is empty."""
    best, count, _ = reduce(job, FIRST, _candidate, (SIGN,), True, job.WORK)
    return tl.where(count == count, best * SIGN, count), count == 0


@triton.jit
def extreme_kernel(job: Job, SIGN: tl.constexpr) -> None:
    best, is_empty = peak(job, SIGN)
    put(job, job.out, tl.where(is_empty, 0, best))


@triton.jit
def _hit(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    return (load(job, job.x, tile) == context[0]).to(job.WORK), 0.0, 0.0


@triton.jit
def _shared(job: Job, tile: Tile, context: tl.tuple) -> tl.tensor:
    return _hit(job, tile, context)[0] * context[1]


@triton.jit
def extreme_backward_kernel(job: Job, SIGN: tl.constexpr) -> None:
    """Ties share the gradient. A NaN ties with nothing, and gives NaN to its slice, as in torch."""
    best = peak(job, SIGN)[0].to(job.WORK)
    ties = reduce(job, SECOND, _hit, (best,), False, job.WORK)[0]
    write(job, _shared, (best, (get(job, job.grad) / ties).to(job.WORK)), number(0.0))


@triton.jit
def _earliness(job: Job, tile: Tile, context: tl.tuple) -> tuple:
    x = load(job, job.x, tile)
    return tl.where((x == context[0]) | (x != x), -tile.line.to(tl.float64), -INFINITY), 0.0, 0.0


@triton.jit
def locate_extreme_kernel(job: Job, SIGN: tl.constexpr) -> None:
    best, is_empty = peak(job, SIGN)
    found = reduce(job, SECOND, _earliness, (best.to(job.WORK),), True, tl.float64)[0]
    put(job, job.out, tl.where(is_empty, -1, -found))
