"""Convolutions that leave the padding out, on the CPU: sample by sample, or end to end."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._functional.costs import costs_on
from .windows import Window

Box = tuple[slice, ...]


class _Place(torch.autograd.Function):
    """Parts, each in its box among zeros. torch's own gradient copies all for each part."""

    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], boxes: Sequence[Box], *parts: Tensor) -> Tensor:
        ctx.boxes, whole = boxes, parts[0].new_zeros(shape)
        for box, part in zip(boxes, parts, strict=True):
            whole[box] = part
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Crop.apply(grad, ctx.boxes)


class _Crop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, boxes: Sequence[Box]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.boxes = whole.shape, boxes
        return tuple(whole[box].detach() for box in boxes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Place.apply(ctx.shape, ctx.boxes, *grads), None


def moved(
    x: Tensor, sources: Sequence[Box], targets: Sequence[Box], shape: Sequence[int]
) -> Tensor:
    return _Place.apply(shape, targets, *_Crop.apply(x, sources))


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
    return _Place.apply((len(x), channels, *whole), targets, *map(run, _Crop.apply(x, sources)))
