"""Variance, and centring and scaling by it."""

from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.checks import Dim, check_flag, check_non_negative
from .._core.dtypes import float_dtype
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.primitives.normalise import Normalise
from .._kernels.primitives.variance import Variance
from .._kernels.shortcut import Described


def _variance(
    x: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    dim: Dim,
    keepdim: bool,
    correction: float,
    is_root: bool,
) -> Described:
    check_non_negative("correction", correction)
    mask, weights, axes = align_for_dim(x, mask, weights, dim)
    check_flag("keepdim", keepdim)
    return Variance(Slices(axes, keepdim), float_dtype(x), correction, is_root), (x, mask, weights)


def masked_var(
    x: Tensor,
    mask: Tensor | None,
    dim: Dim = -1,
    keepdim: bool = False,
    *,
    weights: Tensor | None = None,
    correction: float = 1,
) -> Tensor:
    """The variance of the included entries.

    It is `Σ w·(x - mean)² / (D - correction · Σ w² / D)` with `D = Σ w`, as in
    `torch.cov(aweights=)`. Without weights the denominator is `n - correction`.

    Args:
        x, mask, dim, keepdim, weights: As in `masked_reductions`.
        correction: 1 for the sample variance, 0 for the population's.

    Returns:
        A tensor of `x`'s dtype: 0, with zero gradients, where there are too few entries.

    Example:
        >>> masked_var(torch.tensor([2.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(2.)
    """
    return shortcut.call(_variance, x, mask, weights, dim, keepdim, correction, False)


def masked_std(
    x: Tensor,
    mask: Tensor | None,
    dim: Dim = -1,
    keepdim: bool = False,
    *,
    weights: Tensor | None = None,
    correction: float = 1,
) -> Tensor:
    """The square root of `masked_var`. Where the spread is 0, so is the gradient.

    Example:
        >>> masked_std(torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1, 1, 0]), correction=0)
        tensor(1.)
    """
    return shortcut.call(_variance, x, mask, weights, dim, keepdim, correction, True)


def masked_center(
    x: Tensor, mask: Tensor | None, dim: Dim = -1, *, weights: Tensor | None = None
) -> Tensor:
    """`x` minus the exact mean of the included entries, and 0 at excluded positions.

    The arguments are those of `masked_reductions`.

    Example:
        >>> masked_center(torch.tensor([10.0, 14.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor([-2.,  2.,  0.])
    """
    mask, weights, axes = align_for_dim(x, mask, weights, dim)
    return Normalise(Slices(axes, True), is_scaled=False)(x, mask, weights)


def masked_standardize(
    x: Tensor,
    mask: Tensor | None,
    dim: Dim = -1,
    *,
    weights: Tensor | None = None,
    correction: float = 1,
    eps: float = 1e-8,
) -> Tensor:
    """`(x - mean) / sqrt(var + eps)` over the included entries, and 0 at excluded positions.

    Args:
        x, mask, dim, weights, correction: As in `masked_var`.
        eps: Added to the variance. With `correction=0, eps=1e-5` this is layer normalisation.

    Returns:
        A tensor of `x`'s shape and dtype. A slice with no spread gives zeros.

    Example:
        >>> masked_standardize(torch.tensor([1.0, 3.0, 5.0, 99.0]), torch.tensor([1, 1, 1, 0]))
        tensor([-1.,  0.,  1.,  0.])
    """
    check_non_negative("correction", correction)
    check_non_negative("eps", eps)
    mask, weights, axes = align_for_dim(x, mask, weights, dim)
    return Normalise(Slices(axes, True), correction, eps)(x, mask, weights)
