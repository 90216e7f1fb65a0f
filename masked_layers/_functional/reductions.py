"""Weighted sums and means."""

from typing import Literal

from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.checks import Dim, check_choice, check_flag, check_non_negative
from .._core.dtypes import float_dtype, sum_dtype
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.primitives.weighted_sum import WeightedSum
from .._kernels.shortcut import Described


def masked_reductions(
    x: Tensor,
    mask: Tensor | None,
    weights: Tensor | None = None,
    dim: Dim = -1,
    keepdim: bool = False,
    reduction: Literal["sum", "mean"] = "mean",
    eps: float = 1e-8,
) -> Tensor:
    """The weighted sum or mean of the included entries.

    With `S = Σ w·x` and `D = Σ w` over the included entries of a slice, after broadcasting, the
    sum is `S` and the mean is `S / (D + eps)`. The mean is global over all of `dim`.

    Args:
        x: Values of rank 1 or more.
        mask: Bool or 0/1, true to include. It broadcasts to `x` from the right. None includes all.
        weights: Non-negative, and broadcast as `mask` is. None means 1 everywhere.
        dim: An axis, a list or tuple of distinct axes, or None for all.
        keepdim: Whether reduced axes stay, with size 1.
        reduction: "sum" or "mean".
        eps: Added once to the mean's denominator. The sum ignores it.

    Returns:
        A tensor of `x`'s dtype. Where `D` is 0 the mean is exactly 0, with zero gradients.

    Example:
        >>> x, weights = torch.tensor([2.0, 6.0, 100.0]), torch.tensor([1.0, 3.0, 9.0])
        >>> masked_reductions(x, torch.tensor([True, True, False]), weights, reduction="sum")
        tensor(20.)
    """
    return shortcut.call(_describe, x, mask, weights, dim, keepdim, reduction, eps)


def _describe(
    x: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    dim: Dim,
    keepdim: bool,
    reduction: str,
    eps: float,
) -> Described:
    check_choice("reduction", reduction, ("sum", "mean"))
    check_non_negative("eps", eps)
    mask, weights, axes = align_for_dim(x, mask, weights, dim)
    check_flag("keepdim", keepdim)
    is_mean = reduction == "mean"
    dtype = float_dtype(x) if is_mean else sum_dtype(x, weights)
    return WeightedSum(Slices(axes, keepdim), dtype, is_mean, eps), (x, mask, weights)


def masked_sum(
    x: Tensor,
    mask: Tensor | None,
    dim: Dim = -1,
    keepdim: bool = False,
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """`Σ w·x` over the included entries, or 0 if there are none.

    The arguments are those of `masked_reductions`. Integers and bools sum to int64, unless their
    weights are floating.

    Example:
        >>> masked_sum(torch.tensor([2.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(6.)
    """
    return shortcut.call(_describe, x, mask, weights, dim, keepdim, "sum", 0)


def masked_mean(
    x: Tensor,
    mask: Tensor | None,
    dim: Dim = -1,
    keepdim: bool = False,
    *,
    weights: Tensor | None = None,
    eps: float = 1e-8,
) -> Tensor:
    """`Σ w·x / (Σ w + eps)` over the included entries, or 0 if there are none.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_mean(torch.tensor([2.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(3.)
    """
    return shortcut.call(_describe, x, mask, weights, dim, keepdim, "mean", eps)
