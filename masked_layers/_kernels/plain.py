"""The plain torch that the primitives' references share. It knows of no kernel.

Masks are bool, and every tensor has `x`'s rank. Excluded entries are always selected away, since
0 * NaN is NaN.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.alignment import check_weights, is_known_to_include_all
from .._core.checks import check_index
from .._core.dtypes import cast, work_dtype
from .._core.runtime import is_eager, may_be_differentiated, without_autocast
from .._core.slices import AlongAxes, Grouping, Slices


def check_weights_and_index(operands: Sequence[Any], slices: Slices) -> None:
    _, mask, weights, index = operands
    check_weights(weights, mask)
    check_index(index, mask, slices.segments)


def fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    """`x` where included, and `value` elsewhere."""
    if is_known_to_include_all(mask):
        return x
    return torch.where(mask, x, value if x.is_floating_point() else x.new_full((), value))


def safe_sqrt(value: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0 rather than infinite."""
    if not may_be_differentiated(value):
        return value.sqrt()
    is_zero = value == 0
    return value.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def add_product(base: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> Tensor:
    """`base + sign · left · right`. torch 2.6 cannot export an `addcmul` that broadcasts."""
    if is_eager():
        with without_autocast(base):  # on CUDA it refuses the half dtype that is not its own
            return base.addcmul(left, right, value=sign)
    return base + left * right if sign > 0 else base - left * right


def inverse_std(variance: Tensor, eps: float) -> Tensor:
    """`1 / sqrt(variance + eps)`, and 0 where that would divide by 0."""
    return (variance + eps if eps else variance.masked_fill(variance == 0, math.inf)).rsqrt()


def finish(result: Tensor, slices: Slices, dtype: torch.dtype) -> Tensor:
    return cast(result if slices.keepdim else result.squeeze(slices.axes), dtype)


def has_no_entries(x: Tensor, slices: Slices) -> bool:
    return any(x.shape[axis] == 0 for axis in slices.axes)


def first_true(flags: Tensor, axis: int) -> Tensor:
    """The position of the first true entry along a non-empty axis, or 0."""
    return flags.to(torch.uint8).argmax(axis, keepdim=True)


def hide_excluded(x: Tensor, mask: Tensor, slices: Slices) -> tuple[Tensor, Tensor]:
    """Fill with -inf, but empty slices with 0: all -inf would make NaN, also in backward."""
    is_occupied = AlongAxes(x, slices.axes).sum(mask, torch.float32) > 0
    if is_known_to_include_all(mask):
        return x, is_occupied
    return torch.where(mask, x, torch.where(is_occupied, -math.inf, 0.0).to(x.dtype)), is_occupied


def rescale(deviations: Tensor, mask: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    result = deviations * scale if shift is None else add_product(shift, deviations, scale)
    return fill(result, mask, 0)


def _exponent(weight: Tensor) -> Tensor:
    """Terms that are halved this often cannot overflow their sum, and round as before."""
    return torch.log2(weight).ceil()


class _Counts:
    """Sums and means in which each included entry counts once."""

    def __init__(self, over: Grouping, mask: Tensor, dtype: torch.dtype) -> None:
        self.over, self.mask, self.dtype = over, mask, dtype
        self.weight = over.sum(mask, dtype)
        self.divisor = self.weight.clamp_min(1)

    def sum(self, terms: Tensor, is_mean: bool, eps: float = 0) -> Tensor:
        """Of what is 0 where excluded."""
        divisor = self.divisor + eps if eps else self.divisor
        if terms.dtype == torch.float16 or not terms.is_floating_point():  # too narrow to overflow
            total = self.over.sum(terms, self.dtype)
            return total / divisor if is_mean else total
        scale = 0.5 ** _exponent(self.divisor)
        total = self.over.sum(terms * cast(self.over.spread(scale), terms.dtype), self.dtype)
        return total / (divisor * scale if is_mean else scale)

    def moments(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the mean square of what is 0 where excluded."""
        first, second = (self.over.sum(t, self.dtype) for t in (deviations, deviations.square()))
        return first / self.divisor, second / self.divisor

    def bessel(self, correction: float) -> Tensor:
        return (self.weight - correction) / self.divisor


class _Weights:
    """The same with weights, which are scaled so that they add up to about 1."""

    def __init__(self, over: Grouping, mask: Tensor, weights: Tensor, dtype: torch.dtype) -> None:
        self.over, self.mask, self.dtype = over, mask, dtype
        self.given = fill(cast(weights, dtype), mask, 0)
        self.weight = over.sum(self.given.detach(), dtype)
        self.has_weight = self.weight != 0
        limit = 1022 if dtype == torch.float64 else 126
        exponent = _exponent(torch.where(self.has_weight, self.weight, 1))
        self.scale = 0.5 ** exponent.clamp(-limit, limit)
        self.scaled = self.given * over.spread(self.scale)
        self.divisor = torch.where(self.has_weight, over.sum(self.scaled, dtype), 1)

    def sum(self, x: Tensor, is_mean: bool, eps: float = 0) -> Tensor:
        if not is_mean:
            scale = self.scale.clamp_max(1)  # scaling up would make the gradient underflow
            terms = fill(x, self.mask, 0) * (self.given * self.over.spread(scale))
            return self.over.sum(terms, self.dtype) / scale
        counted = fill(x, self.mask.logical_and(self.over.spread(self.has_weight)), 0)
        return self.over.sum(counted * self.scaled, self.dtype) / (self.divisor + eps * self.scale)

    def moments(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        counted = fill(deviations, self.over.spread(self.has_weight), 0)
        weighted = counted * self.scaled
        first, second = (self.over.sum(t, self.dtype) for t in (weighted, weighted * counted))
        return first / self.divisor, second / self.divisor

    def bessel(self, correction: float) -> Tensor:
        """`1 - correction · Σ share²`, as in `torch.cov(aweights=)`."""
        shares = self.scaled / fill(self.over.spread(self.divisor), self.mask, 1)
        # 1 - Σ share² is Σ share · (1 - share). For a share near 1, the rest is summed instead.
        minor = fill(shares, shares < 0.75, 0)
        major, rest, paired = (
            self.over.sum(terms, self.dtype)
            for terms in (shares - minor, minor, minor * (1 - minor))
        )
        return (1 - correction) + correction * (paired + major * rest)


def weigh(
    over: Grouping, mask: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> _Counts | _Weights:
    return _Counts(over, mask, dtype) if weights is None else _Weights(over, mask, weights, dtype)


class Moments(NamedTuple):
    weight: Tensor
    estimate: Tensor  # of the mean, as a constant
    deviations: Tensor  # from the estimate, and 0 where excluded
    offset: Tensor  # their mean, which is what the estimate lacks
    variance: Tensor


def moments(
    x: Tensor, mask: Tensor, weights: Tensor | None, over: Grouping, correction: float
) -> Moments:
    weighing = weigh(over, mask, weights, work_dtype(x, weights))
    filled, gate = fill(x, mask, 0), cast(mask, weighing.dtype)
    filled = filled if x.is_floating_point() else filled.to(weighing.dtype)
    estimate = weighing.sum(filled.detach(), is_mean=True).detach()
    if weights is not None:
        # One unit of rounding under a dominant weight could be more than the whole variance.
        error = add_product(filled.detach(), gate, over.spread(estimate), -1)
        estimate = estimate + weighing.sum(error, is_mean=True).detach()
    # A product spares a pass. It can spread a NaN only within a slice that is NaN anyway.
    deviations = add_product(filled, gate, over.spread(estimate), -1)
    offset, square = weighing.moments(deviations)
    result = (square - offset.square()).clamp_min(0)
    if correction:
        bessel = weighing.bessel(correction)
        result = result / bessel.masked_fill(bessel <= 0, math.inf)
    return Moments(weighing.weight, estimate, deviations, offset, result)
