"""Cutting boxes out of a tensor and placing them in one, with a single copy for the gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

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


def crop(x: Tensor, boxes: Sequence[Box]) -> tuple[Tensor, ...]:
    """The boxes must not overlap."""
    return _Crop.apply(x, boxes)


def place(shape: Sequence[int], boxes: Sequence[Box], parts: Iterable[Tensor]) -> Tensor:
    return _Place.apply(shape, boxes, *parts)
