"""Products and vector norms."""

import math
from numbers import Real

import torch
from torch import Tensor

from .._core.alignment import align_for_dim
from .._core.checks import Dim, check_flag
from .._core.dtypes import cast, float_dtype, sum_dtype, work_dtype
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.primitives.extreme import Extreme
from .._kernels.primitives.fill import fill
from .._kernels.primitives.norm import Norm
from .._kernels.primitives.product import Product
from .._kernels.primitives.weighted_sum import WeightedSum
from .._kernels.shortcut import Described


def masked_prod(x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False) -> Tensor:
    """The product of the included entries, or 1 if there are none.

    The arguments are those of `masked_reductions`. Floats are multiplied in float64, and integers
    and bools give int64.

    Example:
        >>> masked_prod(torch.tensor([2.0, 4.0, 0.0]), torch.tensor([1, 1, 0]))
        tensor(8.)
    """
    return shortcut.call(_product, x, mask, None, dim, keepdim)


def _slices(x: Tensor, mask: Tensor | None, dim: Dim, keepdim: bool) -> tuple[Tensor, Slices]:
    mask, _, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    return mask, Slices(axes, keepdim)


def _product(x: Tensor, mask: Tensor | None, _: None, dim: Dim, keepdim: bool) -> Described:
    mask, slices = _slices(x, mask, dim, keepdim)
    return Product(slices, sum_dtype(x, None)), (x, mask)


def _norm(
    x: Tensor, mask: Tensor | None, _: None, dim: Dim, keepdim: bool, ord: float
) -> Described:
    mask, slices = _slices(x, mask, dim, keepdim)
    return Norm(slices, is_root=ord == 2), (x, mask)


def masked_norm(
    x: Tensor, mask: Tensor | None, dim: Dim = -1, keepdim: bool = False, *, ord: float = 2
) -> Tensor:
    """The vector norm `(Σ |x|^ord)^(1 / ord)` of the included entries, or 0 if there are none.

    Args:
        x, mask, dim, keepdim: As in `masked_reductions`.
        ord: As in `torch.linalg.vector_norm`: any number, where 0 counts the entries that are not
            0, and the infinities give the largest and the smallest magnitude.

    Returns:
        A tensor of `x`'s dtype. Where the norm is 0, so is its gradient.

    Example:
        >>> masked_norm(torch.tensor([3.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(5.)
    """
    if not isinstance(ord, (float, int, Real)) or isinstance(ord, bool):
        raise TypeError(f"ord must be a number, got {ord!r}. For the Frobenius norm, pass 2.")
    if ord != ord:
        raise ValueError("ord must be a number or an infinity, got nan.")
    if ord in (1, 2):
        return shortcut.call(_norm, x, mask, None, dim, keepdim, ord)
    mask, slices = _slices(x, mask, dim, keepdim)
    axes = slices.axes
    sizes = cast(fill(x, mask, 0), work_dtype(x)).abs()
    if ord in (math.inf, -math.inf):
        norm = Extreme(slices, largest=ord > 0)(sizes, mask)
    elif ord == 0:
        counted = torch.where(sizes.isnan(), sizes, sizes.sign())
        norm = WeightedSum(slices, sizes.dtype)(counted, mask)
    else:
        norm = _power_norm(sizes, mask, Slices(axes, True), float(ord))
        norm = norm if keepdim else norm.squeeze(axes)
    return cast(norm, float_dtype(x))


def _power_norm(sizes: Tensor, mask: Tensor, slices: Slices, power: float) -> Tensor:
    """In units of the entry that counts most, so that no power overflows."""
    unit = Extreme(slices, largest=power > 0)(sizes.detach(), mask)
    is_regular = unit.isfinite() & (unit != 0)
    counts = is_regular & (sizes != 0)  # the slope of a power at 0 may be infinite
    ratios = fill(sizes, counts, 1) / torch.where(is_regular, unit, 1)
    powers = fill(ratios, counts, 1).pow(power)
    total = WeightedSum(slices, sizes.dtype)(powers, counts)
    return unit * fill(total, is_regular, 1).pow(1 / power)
