"""The core's reductions, and the place where their tuned or portable form is chosen.

Masks are bool, masks and weights have `x`'s rank, and reduced axes stay with size 1.
"""

import torch
from torch import Tensor

from . import portable, runtime, tuned
from .checks import Axes
from .counts import total_weight
from .dtypes import cast, work_dtype


def weighted_sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    dtype: torch.dtype,
    eps: float | None = None,
) -> Tensor:
    """`Σ w·x` in `dtype`. With `eps` it is the mean, `Σ w·x / (Σ w + eps)`."""
    if not dtype.is_floating_point:
        return portable.integer_sum(x, mask, weights, axes)
    if runtime.can_tune(x, mask, weights):
        result = tuned.weighted_sum(x, mask, weights, axes, eps, dtype)
        if result is not None:
            return result
    return cast(portable.weighted_sum(x, mask, weights, axes, eps), dtype)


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
    return correct_variance(result, x, mask, weights, axes, correction)


def correct_variance(
    uncorrected: Tensor,
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    correction: float,
) -> Tensor:
    """Apply Bessel's correction, for weights as `torch.cov(aweights=)` does."""
    if correction == 0:
        return uncorrected
    if weights is None:
        count = total_weight(mask, x, axes, uncorrected.dtype)
        freedom = (count - correction) / count.clamp_min(1)
    else:
        squares = portable.shares(x, mask, weights, axes).square()
        freedom = 1 - correction * total_weight(squares, x, axes, uncorrected.dtype)
    return uncorrected / torch.where(freedom <= 0, torch.inf, freedom)


def safe_sqrt(value: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0 rather than infinite."""
    if not runtime.may_be_differentiated(value):
        return value.sqrt()
    is_zero = value == 0
    return value.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
