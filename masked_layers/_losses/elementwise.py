"""Losses that compare an input with a target of the same shape."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.alignment import align, check_device, from_left, from_right
from .._core.checks import check_non_negative, check_tensor, check_values
from .._core.dtypes import cast, loss_dtype
from .._core.select import keep
from .tally import reduce_loss

# A Tensor, or a Tally for reduction="tally". A union would make every caller narrow it.
Loss = Any


def _prepare(
    input: Tensor, target: Tensor, mask: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Check and align the arguments, and give input and target the dtype of the loss."""
    check_values("input", input)
    check_tensor("target", target)
    check_device("target", target, input)
    if target.shape != input.shape:
        raise ValueError(
            f"target must have the shape of input, {list(input.shape)}, got {list(target.shape)}. "
            "If it is meant to broadcast, pass target.expand_as(input)."
        )
    mask, weights = align(from_left, input, mask, weights)
    dtype = torch.promote_types(loss_dtype(input), loss_dtype(target))
    return cast(input, dtype), cast(target, dtype), mask, weights


def masked_mse_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor,
    *,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The squared error of the included entries. Excluded inputs and targets may be NaN.

    Args:
        input: Rank 1 or more.
        target: Of the same shape.
        mask, weights, average, count_empty: As in `Tally.of`.
        reduction: "tally" returns the `Tally`, "mean" its mean and "sum" its total. "none"
            returns the weighted loss of each entry, and 0 where excluded.

    Returns:
        At least float32. It is 0, with zero gradients, if nothing is included.

    Example:
        >>> masked_mse_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(4.)
    """
    input, target, mask, weights = _prepare(input, target, mask, weights)
    loss = keep(input - target, mask, reuse=True).square()
    return reduce_loss(loss, mask, weights, average, count_empty, reduction)


def masked_l1_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor,
    *,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The absolute error of the included entries, with the arguments of `masked_mse_loss`.

    Example:
        >>> masked_l1_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(2.)
    """
    input, target, mask, weights = _prepare(input, target, mask, weights)
    loss = keep(input - target, mask, reuse=True).abs()
    return reduce_loss(loss, mask, weights, average, count_empty, reduction)


def masked_huber_loss(
    input: Tensor,
    target: Tensor,
    mask: Tensor,
    *,
    delta: float = 1.0,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The Huber loss of the included entries: quadratic up to an error of `delta`, then linear.

    The other arguments are those of `masked_mse_loss`.

    Example:
        >>> masked_huber_loss(torch.ones(2), torch.tensor([3.0, torch.nan]), torch.tensor([1, 0]))
        tensor(1.5000)
    """
    check_non_negative("delta", delta)
    if delta == 0:
        raise ValueError("delta must be positive, got 0. For no quadratic part use masked_l1_loss.")
    input, target, mask, weights = _prepare(input, target, mask, weights)
    error = keep(input - target, mask, reuse=True)
    zeros = error.new_zeros(()).expand_as(error)
    loss = F.huber_loss(error, zeros, reduction="none", delta=delta)
    return reduce_loss(loss, mask, weights, average, count_empty, reduction)


def masked_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    mask: Tensor,
    *,
    pos_weight: Tensor | None = None,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The binary cross-entropy of the included logits.

    `pos_weight` is torch's: it broadcasts from the right and does not enter the denominator.
    The other arguments are those of `masked_mse_loss`.

    Example:
        >>> target, mask = torch.tensor([1.0, -100.0]), torch.tensor([1, 0])
        >>> masked_binary_cross_entropy_with_logits(torch.zeros(2), target, mask)
        tensor(0.6931)
    """
    input, target, mask, weights = _prepare(input, target, mask, weights)
    if pos_weight is not None:
        check_tensor("pos_weight", pos_weight)
        pos_weight = cast(from_right("pos_weight", pos_weight, input), input.dtype)
    loss = F.binary_cross_entropy_with_logits(
        keep(input, mask), keep(target, mask), pos_weight=pos_weight, reduction="none"
    )
    return reduce_loss(loss, mask, weights, average, count_empty, reduction)
