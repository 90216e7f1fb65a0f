"""Extremes, their positions, and the median."""

import torch
from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.axes import drop_axes, merge_axes, reduced_shape, span_axes
from .._core.checks import Axes, Dim
from .._core.counts import has_any
from .._core.portable import worst_value
from .._core.reduce import extreme
from .._core.runtime import can_tune, is_free_to_read
from .._core.select import keep


def masked_amax(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The largest included entry, or 0 if there is none. Ties share the gradient evenly.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_amax(torch.tensor([-3.0, -2.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor(-2.)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    return drop_axes(extreme(x, mask, axes, largest=True), axes, keepdim)


def masked_amin(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The smallest included entry, or 0 if there is none. Ties share the gradient evenly.

    Example:
        >>> masked_amin(torch.tensor([3.0, 2.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor(2.)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    return drop_axes(extreme(x, mask, axes, largest=False), axes, keepdim)


def masked_argmax(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The position in `x` of the first largest included entry, or -1 if there is none.

    Over several axes it is the position within those axes, flattened in `x`'s order.

    Example:
        >>> x, mask = torch.tensor([[9, 3, 6], [1, 2, 3]]), torch.tensor([[0, 1, 1], [0, 0, 0]])
        >>> masked_argmax(x, mask)
        tensor([ 2, -1])
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    return drop_axes(_locate_extreme(x, mask, axes, largest=True), axes, keepdim)


def masked_argmin(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """As `masked_argmax`, for the smallest included entry.

    Example:
        >>> masked_argmin(torch.tensor([0, 3, 6]), torch.tensor([0, 1, 1]))
        tensor(1)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    return drop_axes(_locate_extreme(x, mask, axes, largest=False), axes, keepdim)


def _first_true(flags: Tensor, axis: int) -> Tensor:
    """The position of the first true entry along a non-empty axis, or 0."""
    return flags.to(torch.uint8).argmax(axis, keepdim=True)


def _locate_extreme(x: Tensor, mask: Tensor, axes: Axes, largest: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):
        return x.new_full(reduced_shape(x, axes), -1, dtype=torch.int64)
    axis = axes[0]
    mask, x = merge_axes(span_axes(mask, x, axes), axes), merge_axes(x.detach(), axes)
    worst = worst_value(x.dtype, largest)
    filled = keep(x, mask, worst)
    best, position = filled.max(axis, keepdim=True) if largest else filled.min(axis, keepdim=True)
    ties_with_filler = best == worst
    if is_free_to_read(best) and not ties_with_filler.any():
        return position
    first = torch.where(has_any(mask, x, (axis,)), _first_true(mask, axis), -1)
    return torch.where(ties_with_filler, first, position)


def masked_median(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The median of the included entries, or 0 if there are none.

    As in `torch.median`, it is the lower of two middle values, and among ties the gradient goes
    to one entry, or to all evenly if `dim` is None. No indices are returned.

    Example:
        >>> masked_median(torch.tensor([7.0, 1.0, 4.0, 0.0]), torch.tensor([1, 1, 1, 0]))
        tensor(4.)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    if any(x.shape[axis] == 0 for axis in axes):
        return drop_axes(x.sum(axes, True).to(x.dtype), axes, keepdim)
    axis = axes[0]
    mask, x = merge_axes(span_axes(mask, x, axes), axes), merge_axes(x, axes)
    position = _locate_median(x.detach(), mask, axis)
    median = keep(x.gather(axis, position), has_any(mask, x, (axis,)))
    if dim is None:
        median = extreme(x, mask & ((x == median) | x.isnan()), axes, largest=True)
    return drop_axes(median, axes, keepdim)


def _locate_median(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    if can_tune(x, mask) and not keep(x, mask).sum().isnan():
        # Selection is faster than sorting, and no included NaN can be mistaken for the filler.
        return keep(x, mask, torch.nan).nanmedian(axis, keepdim=True).indices
    # The position is found by counting among included ties, so the filler cannot take it. That
    # picks the entry that a stable sort would, which ONNX lacks.
    middle = (mask.sum(axis, keepdim=True) - 1).clamp_min(0) // 2
    ordered = keep(x, mask, worst_value(x.dtype, largest=False)).sort(axis).values
    value = ordered.gather(axis, middle.expand(reduced_shape(x, (axis,))))
    smaller = (mask & (x < value)).sum(axis, keepdim=True)
    middle = _first_true((mask & (x == value)).cumsum(axis) + smaller > middle, axis)
    is_nan = mask & x.isnan()
    return torch.where(is_nan.any(axis, keepdim=True), _first_true(is_nan, axis), middle)
