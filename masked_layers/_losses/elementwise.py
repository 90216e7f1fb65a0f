"""Losses that compare an input with a target of the same shape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import runtime
from .._core.alignment import align, check_device, from_left, from_right
from .._core.blocks import reduce_in_blocks
from .._core.checks import check_non_negative, check_tensor, check_values
from .._core.dtypes import cast, loss_dtype
from .._core.rows import is_worth_dropping, map_rows
from .._core.select import keep
from .tally import reduce_loss

# A Tensor, or a Tally for reduction="tally". A union would make every caller narrow it.
Loss = Any


def _compare(
    function: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    average: str,
    count_empty: bool,
    reduction: str,
    pos_weight: Tensor | None = None,
) -> Loss:
    """Apply one of torch's elementwise losses, and reduce it."""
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
    options = {"reduction": "none"} | _pos_weight_option(pos_weight, input, dtype)

    def losses(input: Tensor, target: Tensor) -> Tensor:
        return function(cast(input, dtype), cast(target, dtype), **options)

    # The reduction drops excluded losses. Only a derivative could bring their NaN back.
    parts = [part for part in (input, target, pos_weight) if part is not None]
    must_clean = any(runtime.may_be_differentiated(part) for part in parts)
    if pos_weight is None and reduction != "none" and runtime.can_tune(input, mask, target):
        marks = [mask] if weights is None else [mask, weights]
        rank = max([1, *(a + 1 for part in marks for a, size in enumerate(part.shape) if size > 1)])
        positions = mask.flatten(rank - 1).expand(input.shape[:rank])
        if rank < input.ndim and is_worth_dropping(input, positions):
            # Each position becomes one loss, which counts for all of its entries.
            if must_clean:
                loss = map_rows(
                    lambda *rows: losses(*rows).flatten(1).sum(1), positions, input, target
                )
            else:
                axes = tuple(range(rank, input.ndim))
                loss = reduce_in_blocks(
                    lambda *block: losses(*block).sum(axes, True), axes, input, target
                ).squeeze(axes)
            weights = None if weights is None else weights.flatten(rank - 1)
            width = loss.new_full((), input.numel() // positions.numel())
            return reduce_loss(loss, positions, weights, average, count_empty, reduction, width)
    if must_clean:
        input, target = keep(input, mask), keep(target, mask)
    return reduce_loss(losses(input, target), mask, weights, average, count_empty, reduction)


def _pos_weight_option(
    pos_weight: Tensor | None, input: Tensor, dtype: torch.dtype
) -> dict[str, Any]:
    if pos_weight is None:
        return {}
    check_tensor("pos_weight", pos_weight)
    return {"pos_weight": cast(from_right("pos_weight", pos_weight, input), dtype)}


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
    return _compare(F.mse_loss, input, target, mask, weights, average, count_empty, reduction)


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
    return _compare(F.l1_loss, input, target, mask, weights, average, count_empty, reduction)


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
    return _compare(
        partial(F.huber_loss, delta=delta),
        input,
        target,
        mask,
        weights,
        average,
        count_empty,
        reduction,
    )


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
    return _compare(
        F.binary_cross_entropy_with_logits,
        input,
        target,
        mask,
        weights,
        average,
        count_empty,
        reduction,
        pos_weight,
    )
