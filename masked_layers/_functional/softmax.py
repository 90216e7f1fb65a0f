"""Softmax and its logarithmic relatives."""

import torch
from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.axes import drop_axes, merge_axes
from .._core.checks import Axes, Dim
from .._core.counts import has_any
from .._core.dtypes import cast, float_dtype, work_dtype
from .._core.select import keep


def _hide_excluded(x: Tensor, mask: Tensor, is_occupied: Tensor) -> Tensor:
    """Fill with -inf, but empty slices with 0: all -inf would make NaN, also in backward."""
    return keep(x, mask, torch.where(is_occupied, -torch.inf, 0.0))


def normalise(x: Tensor, mask: Tensor, axes: Axes, log: bool) -> Tensor:
    """The softmax or log-softmax of floating `x` with an aligned mask."""
    logits = _hide_excluded(x, mask, has_any(mask, x, axes))
    merged = merge_axes(logits, axes)
    # In half precision, only torch's softmax along the last axis rounds nothing but its result.
    wide = None if axes[0] == x.ndim - 1 and not log else work_dtype(x)
    result = merged.log_softmax(axes[0], wide) if log else merged.softmax(axes[0], wide)
    if len(axes) > 1:
        adjacent = tuple(range(axes[0], axes[0] + len(axes)))
        result = result.reshape(x.movedim(axes, adjacent).shape).movedim(adjacent, axes)
    return cast(keep(result, mask, -torch.inf if log else 0, reuse=True), x.dtype)


def _softmax(x: Tensor, mask: Tensor, dim: Dim, dtype: torch.dtype | None, log: bool) -> Tensor:
    mask, _, axes = align_for_dim(x, mask, None, dim)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype or None, got {dtype!r}.")
    return normalise(cast(x, dtype or float_dtype(x)), mask, axes, log)


def masked_softmax(
    x: Tensor, mask: Tensor, dim: Dim = -1, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The softmax over the included entries, and 0 at excluded positions.

    Args:
        x, mask, dim: As in `masked_reductions`. Several axes form one distribution.
        dtype: If given, `x` is cast to it first.

    Returns:
        A tensor of `x`'s shape. An empty slice is all 0.

    Example:
        >>> masked_softmax(torch.tensor([1.0, 1.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor([0.5000, 0.5000, 0.0000])
    """
    return _softmax(x, mask, dim, dtype, log=False)


def masked_log_softmax(
    x: Tensor, mask: Tensor, dim: Dim = -1, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The logarithm of `masked_softmax`: -inf at excluded positions and in empty slices.

    Example:
        >>> masked_log_softmax(torch.tensor([1.0, 1.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor([-0.6931, -0.6931,    -inf])
    """
    return _softmax(x, mask, dim, dtype, log=True)


def masked_logsumexp(x: Tensor, mask: Tensor, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """`log Σ exp(x)` over the included entries, or -inf if there are none.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_logsumexp(torch.tensor([0.0, 0.0, 50.0]), torch.tensor([1, 1, 0]))
        tensor(0.6931)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    is_occupied = has_any(mask, x, axes)
    total = _hide_excluded(cast(x, work_dtype(x)), mask, is_occupied).logsumexp(axes, True)
    return drop_axes(cast(keep(total, is_occupied, -torch.inf), float_dtype(x)), axes, keepdim)
