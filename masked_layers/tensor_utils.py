"""A drop-in for `masked_mean` from OpenFold's `tensor_utils`."""

from torch import Tensor

from ._core.checks import Dim, check_tensor
from ._functional.reductions import masked_reductions

__all__ = ["masked_mean"]


def masked_mean(mask: Tensor, value: Tensor, dim: Dim, eps: float = 1e-4) -> Tensor:
    """`Σ mask·value / (eps + Σ mask)`, with the mask first, as OpenFold calls it.

    Here alone a mask may be fractional, and then acts as weights. A value under a zero mask is
    excluded, so NaN there does not leak, and float16 does not overflow.

    Args:
        mask: Non-negative. It broadcasts to `value` from the right.
        value: Floating, integer or bool.
        dim: An axis, or a list or tuple of axes.
        eps: Added to the denominator, so one included 1.0 gives 0.9999.

    Returns:
        A tensor of `value`'s dtype, or the default float dtype. An empty slice gives 0.

    Example:
        >>> from masked_layers import tensor_utils
        >>> tensor_utils.masked_mean(torch.tensor([1.0, 0.0]), torch.tensor([1.0, torch.nan]), -1)
        tensor(0.9999)
    """
    check_tensor("mask", mask)
    check_tensor("value", value)
    included = mask.bool()
    return masked_reductions(value, included, None if included is mask else mask, dim, eps=eps)
