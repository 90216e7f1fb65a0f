"""Softmax and its logarithmic relatives."""

import torch
from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.checks import Dim, check_flag
from .._core.dtypes import cast, float_dtype
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.primitives.logsumexp import LogSumExp
from .._kernels.primitives.softmax import Softmax
from .._kernels.shortcut import Described


def _softmax(
    x: Tensor, mask: Tensor | None, _: None, dim: Dim, dtype: torch.dtype | None, is_log: bool
) -> Described:
    mask, _weights, axes = align_for_dim(x, mask, None, dim)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype or None, got {dtype!r}.")
    x = cast(x, dtype or float_dtype(x)).contiguous()  # the result is, as torch's
    return Softmax(Slices(axes, True), is_log), (x, mask)


def masked_softmax(
    x: Tensor, mask: Tensor | None, dim: Dim = -1, *, dtype: torch.dtype | None = None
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
    return shortcut.call(_softmax, x, mask, None, dim, dtype, False)


def masked_log_softmax(
    x: Tensor, mask: Tensor | None, dim: Dim = -1, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The logarithm of `masked_softmax`: -inf at excluded positions and in empty slices.

    Example:
        >>> masked_log_softmax(torch.tensor([1.0, 1.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor([-0.6931, -0.6931,    -inf])
    """
    return shortcut.call(_softmax, x, mask, None, dim, dtype, True)


def masked_logsumexp(
    x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False
) -> Tensor:
    """`log Σ exp(x)` over the included entries, or -inf if there are none.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_logsumexp(torch.tensor([0.0, 0.0, 50.0]), torch.tensor([1, 1, 0]))
        tensor(0.6931)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    return LogSumExp(Slices(axes, keepdim))(x, mask)
