"""The core's reductions, and the place where their tuned or portable form is chosen.

Masks are bool, masks and weights have `x`'s rank, and reduced axes stay with size 1.
"""

import torch
from torch import Tensor

from . import portable, runtime, tuned, tuned_sum
from .checks import Axes
from .dtypes import cast, work_dtype


def weighted_sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    dtype: torch.dtype,
    eps: float | None = None,
    keepdim: bool = True,
) -> Tensor:
    """`Σ w·x` in `dtype`. With `eps` it is the mean, `Σ w·x / (Σ w + eps)`."""
    if runtime.can_tune(x, mask, weights):
        result = tuned_sum.weighted_sum(x, mask, weights, axes, eps, dtype, keepdim)
        if result is not None:
            return result
    if dtype.is_floating_point:
        result = cast(portable.weighted_sum(x, mask, weights, axes, eps), dtype)
    else:
        result = portable.integer_sum(x, mask, weights, axes)
    return result if keepdim else result.squeeze(axes)


def extreme(x: Tensor, mask: Tensor, axes: Axes, largest: bool) -> Tensor:
    """The largest or smallest included entry, or 0."""
    if runtime.can_tune(x, mask):
        result = tuned.extreme(x, mask, axes, largest)
        if result is not None:
            return result
    return portable.extreme(x, mask, axes, largest)


def estimate_mean(x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes) -> Tensor:
    """The mean as a constant in the working dtype, to centre on."""
    weights = None if weights is None else weights.detach()
    return weighted_sum(x.detach(), mask, weights, axes, work_dtype(x, weights), eps=0.0)


def variance(
    x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, correction: float
) -> Tensor:
    """The variance in the working dtype, or 0 where there are too few entries."""
    estimate = estimate_mean(x, mask, weights, axes)
    result = None
    if runtime.can_tune(x, mask, weights) and not runtime.records_grad(weights):
        result = tuned.variance(x, mask, weights, axes, estimate)
    if result is None:
        result = portable.spread(x, mask, weights, axes, estimate).variance()
    return result / portable.freedom(x, mask, weights, axes, correction, result.dtype)


def normalise(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    correction: float,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> portable.Normalised:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, and 0 where excluded."""
    estimate = estimate_mean(x, mask, weights, axes)
    if weights is None and runtime.can_tune(x, mask, weight):
        result = tuned.normalise(x, mask, axes, estimate, correction, eps, weight, bias)
        if result is not None:
            return result
    return portable.normalise(x, mask, weights, axes, estimate, correction, eps, weight, bias)


def softmax(x: Tensor, mask: Tensor, axes: Axes, log: bool = False) -> Tensor:
    """The softmax or log-softmax of floating `x`."""
    if not log and axes == (x.ndim - 1,) and runtime.can_tune(x, mask):
        result = tuned.softmax(x, mask)
        if result is not None:
            return result
    return portable.softmax(x, mask, axes, log)


def safe_sqrt(value: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0 rather than infinite."""
    if not runtime.may_be_differentiated(value):
        return value.sqrt()
    is_zero = value == 0
    return value.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
