"""Convolutions that leave the padding out, on the CPU, sample by sample."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from .._functional.boxes import crop, place
from .._functional.costs import costs_on
from .windows import Window


def convolve_each(
    run: Callable[[Tensor], Tensor],
    x: Tensor,
    sizes: Sequence[Sequence[int]],
    windows: Sequence[Window],
    channels: int,
    weights: int,
) -> Tensor | None:
    """A convolution of samples that start at 0 and have these sizes, or None if it costs more."""
    whole = [window.outputs(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    outputs = [
        [w.outputs(n) if n else 0 for w, n in zip(windows, own, strict=True)] for own in sizes
    ]
    rows = [row for row, own in enumerate(outputs) if min(own) > 0]
    if not (x.is_cpu and rows):
        return None
    costs, total = costs_on(x.device), len(x) * math.prod(whole)
    saved = (total - sum(math.prod(outputs[row]) for row in rows)) * weights
    # Each call also reads all the weights. The plain path makes as many copies, to mask.
    if saved < len(rows) * (2 * costs.call + costs.move * weights):
        return None
    sources, targets = (
        [(slice(row, row + 1), slice(None), *map(slice, own[row])) for row in rows]
        for own in (sizes, outputs)
    )
    return place((len(x), channels, *whole), targets, map(run, crop(x, sources)))
