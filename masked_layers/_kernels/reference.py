"""The primitives in plain torch. These define every result, and run wherever no kernel does.

Masks are bool, and every tensor has `x`'s rank. Excluded entries are always selected away, since
0 * NaN is NaN.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.axes import merge_axes, reduced_shape, span_axes
from .._core.dtypes import cast, float_dtype, loss_dtype, widest_float, work_dtype, worst_value
from .._core.runtime import is_eager, may_be_differentiated
from .._core.slices import AlongAxes, Grouping, Slices, group

LossName = Literal["squared", "absolute", "huber", "binary"]


def fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    """`x` where included, and `value` elsewhere."""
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
        return base.addcmul(left, right, value=sign)
    return base + left * right if sign > 0 else base - left * right


def inverse_std(variance: Tensor, eps: float) -> Tensor:
    """`1 / sqrt(variance + eps)`, and 0 where that would divide by 0."""
    return (variance + eps if eps else variance.masked_fill(variance == 0, math.inf)).rsqrt()


def _finish(result: Tensor, slices: Slices, dtype: torch.dtype) -> Tensor:
    return cast(result if slices.keepdim else result.squeeze(slices.axes), dtype)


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


def _weigh(
    over: Grouping, mask: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> _Counts | _Weights:
    return _Counts(over, mask, dtype) if weights is None else _Weights(over, mask, weights, dtype)


def weighted_sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    index: Tensor | None,
    slices: Slices,
    dtype: torch.dtype,
    is_mean: bool,
    eps: float,
) -> Tensor:
    """`Σ w·x`, or as a mean `Σ w·x / (Σ w + eps)`, which is 0 where `Σ w` is."""
    over = group(x, mask, index, slices)
    if not dtype.is_floating_point:
        terms = x if weights is None else x.long() * weights.long()
        return _finish(over.sum(fill(terms, mask, 0), dtype), slices, dtype)
    work = torch.promote_types(work_dtype(x, weights), dtype)
    terms = fill(x, mask, 0) if weights is None else x
    return _finish(_weigh(over, mask, weights, work).sum(terms, is_mean, eps), slices, dtype)


def total_weight(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    index: Tensor | None,
    slices: Slices,
    dtype: torch.dtype,
) -> Tensor:
    """`Σ w`, after broadcasting to `x`."""
    terms = mask if weights is None else fill(weights, mask, 0)
    total = group(x, mask, index, slices).sum(terms, dtype)
    shape = [-1 if axis in slices.axes else size for axis, size in enumerate(x.shape)]
    return _finish(total.expand(shape), slices, dtype).contiguous()


class _Moments(NamedTuple):
    weight: Tensor
    estimate: Tensor  # of the mean, as a constant
    deviations: Tensor  # from the estimate, and 0 where excluded
    offset: Tensor  # their mean, which is what the estimate lacks
    variance: Tensor


def _moments(
    x: Tensor, mask: Tensor, weights: Tensor | None, over: Grouping, correction: float
) -> _Moments:
    weighing = _weigh(over, mask, weights, work_dtype(x, weights))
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
    return _Moments(weighing.weight, estimate, deviations, offset, result)


def variance(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    index: Tensor | None,
    slices: Slices,
    dtype: torch.dtype,
    correction: float,
    is_root: bool,
) -> Tensor:
    """The variance or its root, and 0 where there are too few entries."""
    result = _moments(x, mask, weights, group(x, mask, index, slices), correction).variance
    return _finish(safe_sqrt(result) if is_root else result, slices, dtype)


def _rescale(deviations: Tensor, mask: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    result = deviations * scale if shift is None else add_product(shift, deviations, scale)
    return fill(result, mask, 0)


def affine(x: Tensor, mask: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """`(x - centre) * scale + shift`, and 0 where excluded. The three have one shape."""
    deviations = (x if x.is_floating_point() else x.to(centre.dtype)) - centre
    if may_be_differentiated(deviations) or may_be_differentiated(scale):
        deviations = fill(deviations, mask, 0)
    return cast(_rescale(deviations, mask, scale, shift), float_dtype(x))


def normalise(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    slices: Slices,
    correction: float,
    eps: float,
    is_scaled: bool,
    with_statistics: bool,
) -> Tensor | tuple[Tensor, ...]:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, and 0 where excluded.

    Unless `is_scaled`, it only centres. The statistics are each slice's weight, mean and variance.
    """
    moments = _moments(x, mask, weights, AlongAxes(x, slices.axes), correction)
    if is_scaled:
        scale = inverse_std(moments.variance, eps)
        scale = scale if gain is None else scale * gain
        shift = -moments.offset * scale if bias is None else bias - moments.offset * scale
        result = _rescale(moments.deviations, mask, scale, shift)
    else:
        result = fill(moments.deviations - moments.offset, mask, 0)
    result = cast(result, float_dtype(x))
    if not with_statistics:
        return result
    mean = (moments.estimate + moments.offset).detach()
    return result, moments.weight.expand_as(mean), mean, moments.variance.detach()


def norm(x: Tensor, mask: Tensor, slices: Slices, is_root: bool) -> Tensor:
    """`sqrt(Σ x²)`, or else `Σ |x|`."""
    # In a dtype in which no square overflows or vanishes.
    wide = widest_float(x.device) if is_root and x.dtype != torch.float16 else work_dtype(x)
    terms = cast(fill(x, mask, 0), wide)
    total = AlongAxes(x, slices.axes).sum(terms.square() if is_root else terms.abs(), wide)
    return _finish(safe_sqrt(total) if is_root else total, slices, float_dtype(x))


def _has_no_entries(x: Tensor, slices: Slices) -> bool:
    return any(x.shape[axis] == 0 for axis in slices.axes)


def extreme(x: Tensor, mask: Tensor, index: Tensor | None, slices: Slices, largest: bool) -> Tensor:
    """The largest or smallest included entry, or 0. Ties share the gradient evenly."""
    over = group(x, mask, index, slices)
    if _has_no_entries(x, slices):
        return _finish(over.sum(x, work_dtype(x)), slices, x.dtype)
    worst = worst_value(x.dtype, largest)
    best, count = over.extreme(fill(x, mask, worst), largest), over.sum(mask, torch.float32)
    if x.is_floating_point() and may_be_differentiated(x):
        # An included infinity ties with the filler, which takes shares of the gradient. This
        # factor gives them back, and leaves an infinity as it is.
        work = work_dtype(x)
        best = best * torch.where(best == worst, over.size() / cast(count, work).clamp_min(1), 1)
    return _finish(fill(best, count > 0, 0), slices, x.dtype)


def first_true(flags: Tensor, axis: int) -> Tensor:
    """The position of the first true entry along a non-empty axis, or 0."""
    return flags.to(torch.uint8).argmax(axis, keepdim=True)


def locate_extreme(x: Tensor, mask: Tensor, slices: Slices, largest: bool) -> Tensor:
    """The position of the first `extreme` along one axis, or -1."""
    if _has_no_entries(x, slices):
        nowhere = x.new_full(reduced_shape(x, slices.axes), -1, dtype=torch.int64)
        return _finish(nowhere, slices, torch.int64)
    (axis,), worst = slices.axes, worst_value(x.dtype, largest)
    filled, mask = fill(x, mask, worst), span_axes(mask, x, slices.axes)
    best, position = filled.max(axis, keepdim=True) if largest else filled.min(axis, keepdim=True)
    first = torch.where(mask.any(axis, True), first_true(mask, axis), -1)
    return _finish(torch.where(best == worst, first, position), slices, torch.int64)


def edge(x: Tensor, mask: Tensor, index: Tensor | None, slices: Slices, is_last: bool) -> Tensor:
    """The first or last included position of `[*, L, C]`, or 0."""
    over, length = group(x, mask, index, slices), x.shape[-2]
    if _has_no_entries(x, slices):
        return _finish(over.sum(x, work_dtype(x)), slices, x.dtype)
    positions = torch.arange(length, device=x.device).unsqueeze(1)
    found = over.extreme(torch.where(mask, positions, -1 if is_last else length), is_last)
    exists = (found >= 0) & (found < length)
    found = fill(found, exists, 0).expand(*x.shape[:-2], found.shape[-2], x.shape[-1])
    return _finish(fill(x.gather(-2, found), exists, 0), slices, x.dtype)


def _hide_excluded(x: Tensor, mask: Tensor, slices: Slices) -> tuple[Tensor, Tensor]:
    """Fill with -inf, but empty slices with 0: all -inf would make NaN, also in backward."""
    is_occupied = AlongAxes(x, slices.axes).sum(mask, torch.float32) > 0
    return torch.where(mask, x, torch.where(is_occupied, -math.inf, 0.0).to(x.dtype)), is_occupied


def softmax(x: Tensor, mask: Tensor, slices: Slices, is_log: bool) -> Tensor:
    """The softmax or its logarithm, and 0 or -inf where excluded."""
    axes = slices.axes
    merged = merge_axes(_hide_excluded(x, mask, slices)[0], axes)
    # In half precision, only torch's softmax along the last axis rounds nothing but its result.
    wide = None if axes[0] == x.ndim - 1 and not is_log else work_dtype(x)
    result = merged.log_softmax(axes[0], wide) if is_log else merged.softmax(axes[0], wide)
    if len(axes) > 1:
        adjacent = tuple(range(axes[0], axes[0] + len(axes)))
        result = result.reshape(x.movedim(axes, adjacent).shape).movedim(adjacent, axes)
    return fill(cast(result, x.dtype), mask, -math.inf if is_log else 0)


def softmax_backward(
    grad: Tensor, result: Tensor, mask: Tensor, slices: Slices, is_log: bool
) -> Tensor:
    """The gradient of `softmax` from its result, which spares keeping the scores."""
    grad, wide = fill(cast(grad, work_dtype(result)), mask, 0), cast(result, work_dtype(result))
    if is_log:
        slope = grad - wide.exp() * grad.sum(slices.axes, True)
    else:
        slope = wide * (grad - (grad * wide).sum(slices.axes, True))
    return fill(cast(slope, result.dtype), mask, 0)


def logsumexp(x: Tensor, mask: Tensor, slices: Slices) -> Tensor:
    """`log Σ exp(x)`, or -inf."""
    hidden, is_occupied = _hide_excluded(cast(x, work_dtype(x)), mask, slices)
    total = fill(hidden.logsumexp(slices.axes, True), is_occupied, -math.inf)
    return _finish(total, slices, float_dtype(x))


def negative_log_likelihood(x: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """`-log_softmax(x)[label]` along the last axis, and 0 where excluded."""
    # Spelled out, because F.cross_entropy with reduction="none" does not export to ONNX.
    logs = cast(fill(x, mask, 0), loss_dtype(x)).log_softmax(-1)
    return fill(-logs.gather(-1, fill(labels, mask, 0)), mask, 0).squeeze(-1)


def pointwise_losses(
    x: Tensor,
    mask: Tensor,
    target: Tensor,
    pos_weight: Tensor | None,
    dtype: torch.dtype,
    name: LossName,
    delta: float,
) -> Tensor:
    """Each entry's loss. Those of excluded entries hold anything, and pass no gradient on."""
    if any(may_be_differentiated(part) for part in (x, target, pos_weight) if part is not None):
        x, target = fill(x, mask, 0), fill(target, mask, 0)
    x, target = cast(x, dtype), cast(target, dtype)
    if name == "binary":
        return F.binary_cross_entropy_with_logits(x, target, None, None, None, "none", pos_weight)
    if name == "huber":
        return F.huber_loss(x, target, reduction="none", delta=delta)
    return (F.mse_loss if name == "squared" else F.l1_loss)(x, target, reduction="none")


def pointwise_loss(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    target: Tensor,
    pos_weight: Tensor | None,
    slices: Slices,
    dtype: torch.dtype,
    is_mean: bool,
    name: LossName,
    delta: float,
) -> Tensor:
    """The `weighted_sum` of a loss of `x` and `target`."""
    losses = pointwise_losses(x, mask, target, pos_weight, dtype, name, delta)
    return weighted_sum(losses, mask, weights, None, slices, dtype, is_mean, 0)
