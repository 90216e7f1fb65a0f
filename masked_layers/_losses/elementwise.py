"""Losses that compare an input with a target of the same shape."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from .._core.alignment import align, check_device, from_left, from_right
from .._core.checks import check_non_negative, check_tensor, check_values
from .._core.dtypes import cast, loss_dtype
from .._core.slices import Slices
from .._kernels import shortcut
from .._kernels.primitives.pointwise_loss import LossName, PointwiseLoss
from .._kernels.shortcut import Described
from .tally import Reduction, Tally, TensorReduction, reduce_loss
from .terms import Average, Averaging, LossOptions, Terms

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _HuberOptions(LossOptions, total=False):
    delta: float


class _BinaryOptions(LossOptions, total=False):
    pos_weight: Tensor | None


def _loss(
    name: LossName,
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    averaging: Averaging,
    reduction: Reduction,
    delta: float = 0,
    pos_weight: Tensor | None = None,
) -> Tensor | Tally:
    if weights is None and pos_weight is None and averaging.is_default() and reduction == "mean":
        return shortcut.call(
            _describe_mean, input, mask, target, name, delta, torch.get_default_dtype()
        )
    dtype, operands = _line_up(input, target, mask, weights, pos_weight)

    def reduce(slices: Slices, is_mean: bool) -> Tensor:
        return PointwiseLoss(slices, dtype, is_mean, name, delta)(*operands)

    return reduce_loss(Terms(*operands[:3], reduce), averaging, reduction)


def _describe_mean(
    input: Tensor, mask: Tensor | None, target: Tensor, name: LossName, delta: float, _: torch.dtype
) -> Described:
    """The last option is the default dtype, which an integer target brings in."""
    dtype, operands = _line_up(input, target, mask, None, None)
    return PointwiseLoss(Slices(tuple(range(input.ndim))), dtype, True, name, delta), operands


def _line_up(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    pos_weight: Tensor | None,
) -> tuple[torch.dtype, tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None]]:
    check_values("input", input)
    check_tensor("target", target)
    check_device("target", target, input)
    if target.shape != input.shape:
        raise ValueError(
            f"target must have the shape of input, {list(input.shape)}, got {list(target.shape)}. "
            "If it is meant to broadcast, pass target.expand_as(input)."
        )
    mask, weights = align(from_left, input, mask, weights)
    dtype = torch.float64 if loss_dtype(target) == torch.float64 else loss_dtype(input)
    if pos_weight is not None:
        check_tensor("pos_weight", pos_weight)
        pos_weight = cast(from_right("pos_weight", pos_weight, input), dtype)
    return dtype, (input, mask, weights, target, pos_weight)


@overload
def masked_mse_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[LossOptions]",
) -> Tensor: ...
@overload
def masked_mse_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[LossOptions]",
) -> Tally: ...
@overload
def masked_mse_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Reduction,
    **options: "Unpack[LossOptions]",
) -> Tensor | Tally: ...
def masked_mse_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """The squared error of the included entries. Excluded inputs and targets may be NaN.

    Args:
        input: Rank 1 or more.
        target: Of the same shape.
        mask, weights, average, count_empty, segments: As in `Tally.of`.
        reduction: "tally" returns the `Tally`, "mean" its mean and "sum" its total. "none"
            returns the weighted loss of each entry, and 0 where excluded.

    Returns:
        At least float32. It is 0, with zero gradients, if nothing is included.

    Example:
        >>> masked_mse_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(4.)
    """
    averaging = Averaging(average, count_empty, segments)
    return _loss("squared", input, target, mask, weights, averaging, reduction)


@overload
def masked_l1_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[LossOptions]",
) -> Tensor: ...
@overload
def masked_l1_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[LossOptions]",
) -> Tally: ...
@overload
def masked_l1_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Reduction,
    **options: "Unpack[LossOptions]",
) -> Tensor | Tally: ...
def masked_l1_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """The absolute error of the included entries, with the arguments of `masked_mse_loss`.

    Example:
        >>> masked_l1_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(2.)
    """
    averaging = Averaging(average, count_empty, segments)
    return _loss("absolute", input, target, mask, weights, averaging, reduction)


@overload
def masked_huber_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[_HuberOptions]",
) -> Tensor: ...
@overload
def masked_huber_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[_HuberOptions]",
) -> Tally: ...
@overload
def masked_huber_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Reduction,
    **options: "Unpack[_HuberOptions]",
) -> Tensor | Tally: ...
def masked_huber_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    delta: float = 1.0,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """The Huber loss of the included entries: quadratic up to an error of `delta`, then linear.

    The other arguments are those of `masked_mse_loss`.

    Example:
        >>> masked_huber_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(1.5000)
    """
    check_non_negative("delta", delta)
    if delta == 0:
        raise ValueError("delta must be positive, got 0. For no quadratic part use masked_l1_loss.")
    averaging = Averaging(average, count_empty, segments)
    return _loss("huber", input, target, mask, weights, averaging, reduction, delta)


@overload
def masked_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[_BinaryOptions]",
) -> Tensor: ...
@overload
def masked_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[_BinaryOptions]",
) -> Tally: ...
@overload
def masked_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    reduction: Reduction,
    **options: "Unpack[_BinaryOptions]",
) -> Tensor | Tally: ...
def masked_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    pos_weight: Tensor | None = None,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """The binary cross-entropy of the included logits.

    `pos_weight` is torch's: it broadcasts from the right and does not enter the denominator.
    The other arguments are those of `masked_mse_loss`.

    Example:
        >>> target, mask = torch.tensor([1.0, -100.0]), torch.tensor([1, 0])
        >>> masked_binary_cross_entropy_with_logits(torch.zeros(2), target, mask)
        tensor(0.6931)
    """
    averaging = Averaging(average, count_empty, segments)
    return _loss(
        "binary", input, target, mask, weights, averaging, reduction, pos_weight=pos_weight
    )
