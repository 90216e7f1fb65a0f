"""Extremes, their positions, and the median."""

import torch
from torch import Tensor

from .._core.alignment import align_for_dim, as_bool
from .._core.axes import merge_axes, reduced_shape, span_axes
from .._core.checks import Dim, check_flag
from .._core.dtypes import worst_value
from .._core.runtime import is_eager
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.plain import first_true
from .._kernels.primitives.extreme import Extreme, LocateExtreme
from .._kernels.primitives.fill import fill
from .._kernels.shortcut import Described


def _extreme(
    x: Tensor, mask: Tensor | None, _: None, dim: Dim, keepdim: bool, largest: bool
) -> Described:
    mask, _weights, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    return Extreme(Slices(axes, keepdim), largest), (x, mask)


def masked_amax(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The largest included entry, or 0 if there is none. Ties share the gradient evenly.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_amax(torch.tensor([-3.0, -2.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor(-2.)
    """
    return shortcut.call(_extreme, x, mask, None, dim, keepdim, True)


def masked_amin(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The smallest included entry, or 0 if there is none. Ties share the gradient evenly.

    Example:
        >>> masked_amin(torch.tensor([3.0, 2.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor(2.)
    """
    return shortcut.call(_extreme, x, mask, None, dim, keepdim, False)


def _locate(x: Tensor, mask: Tensor | None, dim: Dim, keepdim: bool, largest: bool) -> Tensor:
    mask, _, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    if len(axes) == 1:
        return LocateExtreme(Slices(axes, keepdim), largest)(x.detach(), mask)
    mask, x = merge_axes(span_axes(mask, x, axes), axes), merge_axes(x.detach(), axes)
    position = LocateExtreme(Slices(axes[:1], True), largest)(x, mask)
    return position if keepdim else position.squeeze(axes)


def masked_argmax(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The position in `x` of the first largest included entry, or -1 if there is none.

    Over several axes it is the position within those axes, flattened in `x`'s order.

    Example:
        >>> x, mask = torch.tensor([[9, 3, 6], [1, 2, 3]]), torch.tensor([[0, 1, 1], [0, 0, 0]])
        >>> masked_argmax(x, mask)
        tensor([ 2, -1])
    """
    return _locate(x, mask, dim, keepdim, largest=True)


def masked_argmin(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """As `masked_argmax`, for the smallest included entry.

    Example:
        >>> masked_argmin(torch.tensor([0, 3, 6]), torch.tensor([0, 1, 1]))
        tensor(1)
    """
    return _locate(x, mask, dim, keepdim, largest=False)


def masked_median(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The median of the included entries, or 0 if there are none.

    As in `torch.median`, it is the lower of two middle values, and among ties the gradient goes
    to one entry, or to all evenly if `dim` is None. No indices are returned.

    Example:
        >>> masked_median(torch.tensor([7.0, 1.0, 4.0, 0.0]), torch.tensor([1, 1, 1, 0]))
        tensor(4.)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    if any(x.shape[axis] == 0 for axis in axes):
        return x.sum(axes, keepdim).to(x.dtype)
    axis = axes[0]
    mask, x = merge_axes(span_axes(as_bool(mask), x, axes), axes), merge_axes(x, axes)
    # The largest is the first NaN if one is included, and nowhere if nothing is.
    top = LocateExtreme(Slices((axis,), True), largest=True)(x.detach(), mask)
    is_occupied, top = top >= 0, top.clamp_min(0)
    middle = _locate_middle(x.detach(), mask, axis)
    position = torch.where(x.detach().gather(axis, top).isnan(), top, middle)
    median = fill(x.gather(axis, position), is_occupied, 0)
    if dim is None:
        ties = mask.logical_and((x == median) | x.isnan())
        median = Extreme(Slices(axes, True), largest=True)(x, ties)
    return median if keepdim else median.squeeze(axes)


def _locate_middle(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Where the median is in slices that include something, and no NaN."""
    if is_eager() and x.is_floating_point() and x.is_cpu:  # selecting is faster than sorting
        return fill(x, mask, torch.nan).nanmedian(axis, keepdim=True).indices
    # The position is found by counting among included ties, so the filler cannot take it. That
    # picks the entry that a stable sort would, which ONNX lacks.
    middle = (mask.sum(axis, keepdim=True) - 1).clamp_min(0) // 2
    ordered = fill(x, mask, worst_value(x.dtype, largest=False)).sort(axis).values
    value = ordered.gather(axis, middle.expand(reduced_shape(x, (axis,))))
    smaller = mask.logical_and(x < value).sum(axis, keepdim=True)
    return first_true(mask.logical_and(x == value).cumsum(axis) + smaller > middle, axis)
