"""The reductions in plain tensor operations. These define every result.

Masks are bool, masks and weights have `x`'s rank, and reduced axes stay with size 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import Axes
from .counts import has_any, total_weight
from .dtypes import cast, work_dtype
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
            total = keep(x, mask).sum(axes, True, dtype=work)
            return total if eps is None else total / (count + eps)
        scale = _power_of_two_below(count)
        total = (keep(x, mask) * scale).sum(axes, True)
        return total / (scale if eps is None else (count + eps) * scale)

    weights = keep(cast(weights, work), mask)
    weight = total_weight(weights.detach(), x, axes, work)
    is_weighted = weight != 0
    scale = _power_of_two_below(torch.where(is_weighted, weight, 1))
    weights = weights * scale
    if eps is None:
        return (keep(x, mask) * weights).sum(axes, True) / scale
    total = (keep(x, mask & is_weighted) * weights).sum(axes, True)
    return total / torch.where(is_weighted, total_weight(weights, x, axes, work) + eps * scale, 1)


def _power_of_two_below(weight: Tensor) -> Tensor:
    """About `1 / weight`. Terms scaled by it cannot overflow their sum, and round as before."""
    limit = 1022 if weight.dtype == torch.float64 else 126
    return torch.exp2(-torch.log2(weight).ceil().clamp(-limit, limit))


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
            return terms.sum(axes, True) / count
    else:
        share = shares(x, mask, weights, axes)

        def average(terms: Tensor) -> Tensor:
            return (terms * share).sum(axes, True)

    return Spread(deviations, average(deviations), average)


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
