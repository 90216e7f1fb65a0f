"""Reductions, which leave the padding out."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import cast, float_dtype, worst_value
from ...._functional import order, ranks, reductions, statistics
from ...sliding.spans import beside
from ..call import Call, axes_of, fill, listed
from ..layout import PLAIN, ApartError, Layout, Samples
from ..registry import repeatable, rule
from .pointwise import pointwise

# (x, its mask or None, axes, keepdim) -> a tensor or a tuple
Masked = Callable[[Tensor, Tensor, list[int], bool], Any]


def without_axes(layout: Layout, rank: int, axes: list[int], keepdim: bool) -> Layout:
    kept = [axis for axis in range(rank) if keepdim or axis not in axes]
    moved = layout.moved([None if a in axes else kept.index(a) for a in range(rank)], len(kept))
    if not moved.padded():
        moved = moved._replace(present=None)
    return moved._replace(is_pooled=layout.is_pooled or layout.has_batch_in(axes))


def reduce(call: Call, x: Tensor, dim: Any, keepdim: bool, masked: Masked) -> Any:
    layout, axes = call.layout(x), axes_of(dim, x.ndim)
    if not x.ndim:
        return call.give(call.run(), layout)
    mask = call.mask(x, axes)
    y = call.run() if mask is None else masked(x, beside(mask, x), axes, keepdim)
    result, batch = without_axes(layout, x.ndim, axes, keepdim), layout.batch()
    # Alone, a reduction of everything would be each sample's own. A loss is the batch's.
    in_order = Samples(tuple(range(call.count)))
    if isinstance(y, Tensor) and not y.ndim and batch is not None and batch.holds == in_order:
        whole = x.new_ones((), dtype=torch.bool) if mask is None else beside(mask, x)
        rows = [
            t.unflatten(batch.axis, (-1, in_order.size, batch.inner)).movedim(batch.axis + 1, 0)
            for t in (x, whole.expand(x.shape))
        ]
        if x.numel() and "arg" not in call.name:
            each = masked(rows[0].flatten(1), rows[1].flatten(1), [1], False)
            result = result._replace(each=each if isinstance(each, Tensor) else each[0])
    return call.give(y, result)


def _over_time(f: Any, x: Tensor) -> Any:
    return f(x, 2), f(x, dim=-1, keepdim=True), f(x, 1), x * f(x)


@rule("sum nansum", _over_time)
@rule("prod", lambda f, x: (f(x, 2), f(x, 1)))
@repeatable
def total(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        if call.name != "prod":
            return call.function(fill(x, mask), axes, keepdim, **options)
        x = fill(x, mask, 1)
        for axis in sorted(axes, reverse=True):
            x = x.prod(axis, keepdim, **options)
        return x

    return reduce(call, x, dim, keepdim, masked)


@rule("mean nanmean", _over_time)
@repeatable
def mean(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        x, is_nan = cast(x, dtype or x.dtype), call.name == "nanmean"
        if x.is_complex():
            return torch.complex(*(masked(part, mask, axes, keepdim) for part in (x.real, x.imag)))
        y = reductions.masked_mean(x, mask & ~x.isnan() if is_nan else mask, axes, keepdim, eps=0)
        if not is_nan:
            return y
        only_nan = ~(mask & ~x.isnan()).any(axes, keepdim) & mask.expand_as(x).any(axes, keepdim)
        return y.masked_fill(only_nan, math.nan)

    return reduce(call, x, dim, keepdim, masked)


@rule("var std torch.var_mean torch.std_mean", lambda f, x: (f(x, 2), f(x, (1, 2), correction=0)))
def spread(
    call: Call,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if x.is_complex():
        raise ApartError("it takes the variance of complex values")
    function = statistics.masked_var if call.name.startswith("var") else statistics.masked_std

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Any:
        y = function(
            x, mask, axes, keepdim, correction=int(unbiased) if correction is None else correction
        )
        if not call.name.endswith("_mean"):
            return y
        return y, reductions.masked_mean(x, mask, axes, keepdim, eps=0)

    return reduce(call, x, dim, keepdim, masked)


@rule("amax amin", _over_time)
def extreme(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return reduce(
        call, x, dim, keepdim, order.masked_amax if "max" in call.name else order.masked_amin
    )


@rule("aminmax", lambda f, x: f(x.detach(), dim=2))  # it has no gradient in torch 2.6
def both_extremes(call: Call, x: Tensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    def masked(*given: Any) -> Any:
        return torch.return_types.aminmax((order.masked_amin(*given), order.masked_amax(*given)))

    return reduce(call, x, dim, keepdim, masked)


@rule("max min", lambda f, x: (*_over_time(f, x), f(x, x.mean(2, True))))
@rule("argmax argmin", lambda f, x: (f(x, 2), f(x, 1, True)))
def located(
    call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return pointwise(call)
    if dim is None and "arg" not in call.name:
        return extreme(call, x)
    if dim is None and call.layout(x).padded():
        raise ApartError("its position in the flattened tensor depends on the padding")
    for axis in axes_of(dim, x.ndim) if dim is not None else ():
        call.layout(x).lengths(axis, x.shape)  # an index along a merged axis counts the padding

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Any:
        # The padding comes last, so of equals it is never the first.
        found = call.function(
            fill(x, mask, worst_value(x.dtype, "max" in call.name)), axes[0], keepdim
        )
        if isinstance(found, Tensor):
            return found
        return type(found)((fill(found.values, mask.any(axes[0], keepdim)), found.indices))

    return reduce(call, x, dim, keepdim, masked)


@rule("any all", lambda f, x: (f(x > -1, 2), x * f(x == 0), x * f(x != 0)))
def truth(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is not None and not listed([dim]):  # which reduces nothing
        return call.give(call.run(), call.layout(x))
    # By `if mask.all()`, a model decides whether it has to mask.
    if dim is None and (call.layout(x).is_mask or not call.layout(x).batch()):
        return call.give(call.run(), PLAIN)

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        return call.function(fill(x, mask, call.name == "all"), axes, keepdim)

    return reduce(call, x, dim, keepdim, masked)


@rule("count_nonzero", lambda f, x: f(x > 0, 2))
def count(call: Call, x: Tensor, dim: Any = None) -> Any:
    return reduce(call, x, dim, False, lambda x, mask, axes, _: fill(x, mask).count_nonzero(axes))


@rule("logsumexp special.logsumexp", lambda f, x: f(x, (1, 2)))
def logsumexp(call: Call, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        is_occupied = mask.any(axes, True)
        hidden = fill(fill(cast(x, float_dtype(x)), mask, -math.inf), is_occupied)
        return hidden.logsumexp(axes, keepdim)

    return reduce(call, x, dim, keepdim, masked)


@rule("median", lambda f, x: (f(x, 2), x * f(x)))
def median(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if (
        dim is not None
        and call.layout(x).lengths(dim % max(x.ndim, 1), x.shape)
        and call.layout(x).present is None
    ):
        raise ApartError("of equal entries, it picks one by the order of its search")

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Any:
        values = order.masked_median(x, mask, axes, True)
        if dim is None:
            return values.squeeze(axes)
        indices = (((x == values) | x.isnan()) & mask).byte().argmax(axes[0], keepdim)
        return torch.return_types.median((values if keepdim else values.squeeze(axes), indices))

    return reduce(call, x, dim, keepdim, masked)


@rule("quantile", lambda f, x: f(x, 0.3, 2))
def quantile(
    call: Call, x: Tensor, q: Any, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    if isinstance(q, Tensor) and q.ndim:
        raise ApartError("it takes several quantiles")

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        return ranks.masked_quantile(x, mask, q, axes, keepdim, **options)

    return reduce(call, x, dim, keepdim, masked)


@rule("norm linalg.vector_norm linalg.norm", lambda f, x: (f(x, 1, 2), f(x, 2, 1), x / f(x)))
def norm(
    call: Call, x: Tensor, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    power = options.pop("ord", p)
    is_of_a_matrix = call.name == "linalg_norm" and len(axes_of(dim, x.ndim)) == 2
    if power == "nuc" or (is_of_a_matrix and power not in (None, "fro")):
        raise ApartError("it takes the norm of a matrix")
    power = 2 if power in (None, "fro") else power

    def masked(x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        neutral = fill(x, mask, 0 if power >= 0 else math.inf)
        return torch.linalg.vector_norm(neutral, power, axes, keepdim, dtype=options.get("dtype"))

    return reduce(call, x, dim, keepdim, masked)


@rule("F.cosine_similarity", lambda f, x: (f(x, x.sin(), 2), f(x, x.mean(2, True))))
def cosine_similarity(call: Call, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = call.follow(torch.broadcast_tensors, (x1, x2), {})
    axes = axes_of(dim, x1.ndim)
    y = call.function(call.filled(x1, axes), call.filled(x2, axes), dim, eps)
    return call.give(y, without_axes(call.layout(x1), x1.ndim, axes, False))


@rule("F.pairwise_distance", lambda f, x: f(x.mT, x.mT.sin()))
def pairwise_distance(
    call: Call, x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    x1, _ = call.follow(torch.broadcast_tensors, (x1, x2), {})
    if call.layout(x1).padded([x1.ndim - 1]):
        raise ApartError("it takes a distance along a padded axis")
    return call.give(call.run(), without_axes(call.layout(x1), x1.ndim, [x1.ndim - 1], keepdim))
