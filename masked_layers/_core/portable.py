"""The reductions in plain tensor operations. These define every result.

Masks are bool, masks and weights have `x`'s rank, and reduced axes stay with size 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .axes import merge_axes
from .checks import Axes
from .counts import has_any, long_sum, total_weight
from .dtypes import cast, float_dtype, work_dtype
from .runtime import may_be_differentiated
from .select import keep


def weighted_sum(
    x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, eps: float | None
) -> Tensor:
    """`Σ w·x`, divided by `Σ w + eps` unless `eps` is None, in the working dtype."""
    work = work_dtype(x, weights)
    if weights is None:
        count = total_weight(mask, x, axes, work).clamp_min(1)
        if x.dtype == torch.float16 or not x.is_floating_point():  # too narrow to overflow
            total = long_sum(keep(x, mask), axes, work)
            return total if eps is None else total / (count + eps)
        scale = _power_of_two_below(count)
        total = long_sum(keep(x, mask) * scale, axes, work)
        return total / (scale if eps is None else (count + eps) * scale)

    weights = keep(cast(weights, work), mask)
    weight = total_weight(weights.detach(), x, axes, work)
    is_weighted = weight != 0
    scale = _power_of_two_below(torch.where(is_weighted, weight, 1))
    weights = weights * scale
    if eps is None:
        return long_sum(keep(x, mask) * weights, axes, work) / scale
    total = long_sum(keep(x, mask & is_weighted) * weights, axes, work)
    return total / torch.where(is_weighted, total_weight(weights, x, axes, work) + eps * scale, 1)


def _power_of_two_below(weight: Tensor) -> Tensor:
    """About `1 / weight`. Terms scaled by it cannot overflow their sum, and round as before."""
    limit = 1022 if weight.dtype == torch.float64 else 126
    return 0.5 ** torch.log2(weight).ceil().clamp(-limit, limit)


def integer_sum(x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes) -> Tensor:
    """The exact sum of integers with integer weights."""
    terms = x if weights is None else x.long() * weights.long()
    return keep(terms, mask).sum(axes, True, dtype=torch.int64)


def shares(x: Tensor, mask: Tensor, weights: Tensor, axes: Axes) -> Tensor:
    """Weights that sum to 1 over each slice, or to 0 if it has no weight."""
    weights = keep(cast(weights, work_dtype(x, weights)), mask)
    weight = total_weight(weights, x, axes, weights.dtype)
    return weights / torch.where(weight == 0, math.inf, weight)


class Spread(NamedTuple):
    """Deviations from a first estimate of the mean, and what they say about its error."""

    deviations: Tensor  # 0 where excluded
    offset: Tensor  # the mean of the deviations
    average: Callable[[Tensor], Tensor]  # the mean of a tensor that is 0 where excluded

    def variance(self) -> Tensor:
        """The uncorrected variance, free of the estimate's rounding error."""
        return (self.average(self.deviations.square()) - self.offset.square()).clamp_min(0)


def deviations_from(estimate: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """`x - estimate` in the estimate's dtype, and 0 where excluded."""
    return keep((x if x.is_floating_point() else x.to(estimate.dtype)) - estimate, mask, reuse=True)


def spread(x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, estimate: Tensor) -> Spread:
    """Centre `x` on `estimate`, a detached mean in the working dtype."""
    deviations = deviations_from(estimate, x, mask)
    if weights is None:
        count = total_weight(mask, x, axes, estimate.dtype).clamp_min(1)

        def average(terms: Tensor) -> Tensor:
            return long_sum(terms, axes, terms.dtype) / count
    else:
        share = shares(x, mask, weights, axes)

        def average(terms: Tensor) -> Tensor:
            return long_sum(terms * share, axes, terms.dtype)

    return Spread(deviations, average(deviations), average)


def freedom(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    correction: float,
    dtype: torch.dtype,
) -> Tensor | float:
    """What to divide a variance by for Bessel's correction, as `torch.cov(aweights=)` does.

    It is infinite where there are too few entries, which makes their variance 0.
    """
    if correction == 0:
        return 1.0
    if weights is None:
        count = total_weight(mask, x, axes, dtype)
        result = (count - correction) / count.clamp_min(1)
    else:
        squares = shares(x, mask, weights, axes).square()
        result = 1 - correction * total_weight(squares, x, axes, dtype)
    return result.masked_fill(result <= 0, math.inf)


def inverse_std(variance: Tensor, eps: float) -> Tensor:
    """`1 / sqrt(variance + eps)`, and 0 where that would divide by 0."""
    return (variance + eps if eps else variance.masked_fill(variance == 0, math.inf)).rsqrt()


class Normalised(NamedTuple):
    """A normalised tensor, and the mean and uncorrected variance that were taken out of it."""

    result: Tensor
    mean: Tensor
    variance: Tensor


def rescale(
    deviations: Tensor,
    mask: Tensor,
    offset: Tensor | float,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """`(deviations - offset) * scale * weight + bias`, and 0 where excluded.

    `deviations` may be overwritten.
    """
    scale = scale if weight is None else scale * weight
    shift = -offset * scale if bias is None else bias - offset * scale
    if may_be_differentiated(deviations) or may_be_differentiated(shift):
        return keep(deviations * scale + shift, mask)
    return keep(deviations.mul_(scale).add_(shift), mask, reuse=True)


def normalise(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    estimate: Tensor,
    correction: float,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Normalised:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, and 0 where excluded."""
    centred = spread(x, mask, weights, axes, estimate)
    variance = centred.variance()
    scale = inverse_std(variance / freedom(x, mask, weights, axes, correction, variance.dtype), eps)
    result = rescale(centred.deviations, mask, centred.offset, scale, weight, bias)
    return Normalised(cast(result, float_dtype(x)), estimate + centred.offset, variance)


def hide_excluded(x: Tensor, mask: Tensor, is_occupied: Tensor) -> Tensor:
    """Fill with -inf, but empty slices with 0: all -inf would make NaN, also in backward."""
    return keep(x, mask, torch.where(is_occupied, -math.inf, 0.0))


def softmax(x: Tensor, mask: Tensor, axes: Axes, log: bool) -> Tensor:
    """The softmax or log-softmax of floating `x`, and 0 or -inf where excluded."""
    merged = merge_axes(hide_excluded(x, mask, has_any(mask, x, axes)), axes)
    # In half precision, only torch's softmax along the last axis rounds nothing but its result.
    wide = None if axes[0] == x.ndim - 1 and not log else work_dtype(x)
    result = merged.log_softmax(axes[0], wide) if log else merged.softmax(axes[0], wide)
    if len(axes) > 1:
        adjacent = tuple(range(axes[0], axes[0] + len(axes)))
        result = result.reshape(x.movedim(axes, adjacent).shape).movedim(adjacent, axes)
    return cast(keep(result, mask, -math.inf if log else 0, reuse=True), x.dtype)


def worst_value(dtype: torch.dtype, largest: bool) -> float:
    """The value that no other loses to in a search for the largest, or the smallest."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    if dtype == torch.bool:
        return not largest
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def extreme(x: Tensor, mask: Tensor, axes: Axes, largest: bool) -> Tensor:
    """The largest or smallest included entry. Ties share the gradient evenly."""
    if any(x.shape[axis] == 0 for axis in axes):
        return x.sum(axes, True).to(x.dtype)
    worst = worst_value(x.dtype, largest)
    filled = keep(x, mask, worst)
    best = filled.amax(axes, True) if largest else filled.amin(axes, True)
    if not (x.is_floating_point() and may_be_differentiated(x)):
        return keep(best, has_any(mask, x, axes))
    # An included infinity ties with the filler, which must get no share of the gradient. The mean
    # of such a slice has the right value and gradient, as does that of an empty one.
    is_tied = best == worst
    count = total_weight(mask, x, axes, work_dtype(x)).clamp_min(1)
    mean = keep(keep(x, mask), is_tied).sum(axes, True) / count
    return torch.where(is_tied, mean.to(x.dtype), best)
