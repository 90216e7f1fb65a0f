"""Statistics, norms and order along a padded axis, as sums and sorts."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import axes_of, is_one, is_ragged, rewrite

_MOST_COORDINATES = 4


def _is_across(x: Tensor, dim: Any) -> bool:
    return is_ragged(*[x.shape[axis] for axis in axes_of(dim, x.ndim)])


def _all(x: Tensor) -> list[int]:
    return list(range(max(x.ndim, 1)))


rewrite("sum.default")(lambda x, dtype: x.sum(_all(x), dtype=dtype))
rewrite("mean.default")(lambda x, dtype: x.mean(_all(x), dtype=dtype))
rewrite("prod.default")(lambda x, dtype: x.reshape(-1).prod(0, dtype=dtype))
rewrite("max.default")(lambda x: x.amax(_all(x)))
rewrite("min.default")(lambda x: x.amin(_all(x)))
rewrite("any.default")(lambda x: x.any(_all(x)))
rewrite("all.default")(lambda x: x.all(_all(x)))
rewrite("any.dims all.dims")(lambda x, dim, _: x.bool().clone() if dim == [] else NotImplemented)
rewrite("sort.default")(lambda x, dim, down: x.sort(stable=True, dim=dim, descending=down))
rewrite("_softmax")(lambda x, dim, widen: x.softmax(dim, torch.float32 if widen else None))
rewrite("_log_softmax")(lambda x, dim, widen: x.log_softmax(dim, torch.float32 if widen else None))
rewrite("aminmax")(
    lambda x, dim, keep: (x.amin(axes_of(dim, x.ndim), keep), x.amax(axes_of(dim, x.ndim), keep))
)


@rewrite("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Any) -> Tensor:
    is_shut = (x == -math.inf).all(dim, True)
    return x.masked_fill(is_shut, 0).softmax(dim, dtype).masked_fill(is_shut, 0)


@rewrite("sort.stable")
def _sort(x: Tensor, is_stable: bool | None, dim: int, down: bool) -> Any:
    """Only a stable sort keeps the padding behind a sample's own extremes."""
    if not x.ndim or is_one(x.shape[dim]):
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    return NotImplemented if is_stable else x.sort(stable=True, dim=dim, descending=down)


@rewrite("median.default")
def _median_of_all(x: Tensor) -> Tensor:
    """Equal entries share the gradient."""
    middle = x.detach().reshape(-1).median(0)[0]
    if not x.is_floating_point():
        return middle
    is_middle = (x == middle) | x.isnan()
    return middle + torch.where(is_middle, x - x.detach(), 0).sum() / is_middle.sum()


def _index_of(name: str) -> None:
    @rewrite(name)
    def over_all(x: Tensor, dim: int | None, keepdim: bool) -> Any:
        if dim is not None:
            return NotImplemented
        return getattr(x.reshape(-1), name)(0).reshape([1] * (x.ndim * keepdim))


_index_of("argmax")
_index_of("argmin")


@rewrite("var.correction")
def _var(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    if not _is_across(x, dim) or x.is_complex():
        return NotImplemented
    axes, wide = axes_of(dim, x.ndim), x.to(torch.promote_types(x.dtype, torch.float32))
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    total = (wide - wide.mean(axes, True)).square().sum(axes, keepdim)
    return (total / torch.sym_max(count, 0)).to(x.dtype)


@rewrite("std.correction")
def _std(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if (variance := _var(wide, dim, correction, keepdim)) is NotImplemented:
        return variance
    is_zero = variance == 0  # where torch's gradient is 0, and a root's is not finite
    return variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(x.dtype)


def _with_mean(name: str) -> None:
    @rewrite(f"{name}_mean.correction")
    def both(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
        axes = axes_of(dim, x.ndim)
        return getattr(x, name)(axes, correction=correction, keepdim=keepdim), x.mean(axes, keepdim)


_with_mean("var")
_with_mean("std")


@rewrite("linalg_vector_norm")
def _norm(x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    if order > 0 or not _is_across(x, dim):
        return NotImplemented
    sizes, axes = x.to(dtype or x.dtype).abs(), axes_of(dim, x.ndim)
    if order == -math.inf:
        return sizes.amin(axes, keepdim)
    if order == 0:
        return (sizes != 0).sum(axes, keepdim, dtype=sizes.dtype)
    return sizes.pow(order).sum(axes, keepdim).pow(1 / order)


@rewrite("topk")
def _topk(x: Tensor, count: Any, dim: int, is_largest: bool, *_: Any) -> Any:
    if not (_is_across(x, dim) or is_ragged(count)):
        return NotImplemented
    return tuple(own.narrow(dim, 0, count) for own in x.sort(dim, is_largest))


@rewrite("kthvalue.default")
def _kthvalue(x: Tensor, rank: Any, dim: int, keepdim: bool) -> Any:
    if not (_is_across(x, dim) or is_ragged(rank)):
        return NotImplemented
    parts = [own.select(dim, rank - 1) for own in x.sort(dim)]
    return tuple(own.unsqueeze(dim) if keepdim else own for own in parts)


@rewrite("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool) -> Any:
    if not _is_across(x, dim):
        return NotImplemented
    index = _kthvalue(x.detach(), (x.shape[dim] + 1) // 2, dim, True)[1]
    has_nan, first_nan = x.isnan().byte().max(dim, True)
    index = torch.where(has_nan.bool(), first_nan, index)
    return tuple(own if keepdim else own.squeeze(dim) for own in (x.gather(dim, index), index))


@rewrite("histc")
def _histogram(x: Tensor, bins: int, low: float, high: float) -> Any:
    if low == high:  # the range is then the data's
        return NotImplemented
    x = x.detach().reshape(-1)
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= low) & (x <= high)).to(x.dtype))


@rewrite("glu")
def _glu(x: Tensor, dim: int) -> Any:
    if not _is_across(x, dim):
        return NotImplemented
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@rewrite("cdist _cdist_forward")
def _cdist(a: Tensor, b: Tensor, order: float, _: Any) -> Any:
    """Coordinates' differences take little room, and torch's kernel has no second derivative."""
    if not is_ragged(a.shape[-1]) and a.shape[-1] > _MOST_COORDINATES:
        return NotImplemented
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


@rewrite("cosine_similarity")
def _cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, True)
        return x / (norm.detach().clamp_min(eps) + (norm - norm.detach()))  # as torch's gradient

    return torch.mul(*map(unit, torch.broadcast_tensors(a, b))).sum(dim)


@rewrite("renorm.default")
def _renorm(x: Tensor, order: float, dim: int, most: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    norm = torch.linalg.vector_norm(wide, order, [a for a in _all(x) if a != dim % x.ndim], True)
    is_large = norm > most
    return (wide * (most / (norm.where(is_large, 1) + 1e-7)).where(is_large, 1)).to(x.dtype)


@rewrite("nll_loss_nd nll_loss.default nll_loss2d.default")
def _nll_loss(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Tensor:
    is_counted, classes = target != ignored, min(scores.ndim - 1, 1)
    target = target.long().masked_fill(~is_counted, 0)
    losses = -scores.gather(classes, target.unsqueeze(classes)).squeeze(classes)
    weights = is_counted.to(scores.dtype) * (1 if weight is None else weight[target])
    losses = torch.where(is_counted, losses * weights, 0)
    if not reduction:
        return losses
    wide = torch.promote_types(losses.dtype, torch.float32)
    total = losses.to(wide).sum()
    return (total / weights.to(wide).sum() if reduction == 1 else total).to(losses.dtype)


@rewrite("ctc_loss.Tensor")
def _ctc_loss(scores: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, *options: Any) -> Any:
    blank, reduction, is_forgiving = options
    if scores.ndim == 2:
        given = scores[:, None], labels.reshape(1, -1), frames.reshape(1), counts.reshape(1)
        return torch.ctc_loss(*given, *options).reshape(())
    if not reduction:
        return NotImplemented
    each = torch.ctc_loss(scores, labels, frames, counts, blank, 0, is_forgiving)
    return (each / counts.to(each.device).clamp_min(1)).mean() if reduction == 1 else each.sum()
