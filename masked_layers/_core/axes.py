"""Working along one axis, and making one of several."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .checks import Axes


def reduced_shape(x: Tensor, axes: Axes) -> list[int]:
    """The shape of `x` with size 1 along `axes`."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def span_axes(mask: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """Expand `mask` to the size of `x` along `axes` only."""
    return mask.expand([x.shape[axis] if axis in axes else -1 for axis in range(x.ndim)])


def merge_axes(x: Tensor, axes: Axes) -> Tensor:
    """Flatten `axes` into the first of them. The others stay, with size 1."""
    if len(axes) == 1:
        return x
    shape = reduced_shape(x, axes)
    shape[axes[0]] = math.prod([x.shape[axis] for axis in axes])
    return x.movedim(axes, tuple(range(axes[0], axes[0] + len(axes)))).reshape(shape)


def positions_along(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along `axis`, in a shape that broadcasts to `x`."""
    shape = [size if a == axis else 1 for a, size in enumerate(x.shape)]
    return torch.arange(x.shape[axis], device=x.device).view(shape)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    """Lengthen one axis. A negative amount cuts it."""
    if not (before or after):
        return x
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=value)
