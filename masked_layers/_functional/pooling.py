"""Pooling a sequence axis away."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.alignment import align, from_left
from .._core.axes import span_axes
from .._core.checks import check_choice, check_values
from .._core.counts import total_weight
from .._core.dtypes import cast, float_dtype, sum_dtype, work_dtype
from .._core.reduce import extreme, safe_sqrt, variance, weighted_sum
from .._core.runtime import without_autocast
from .._core.select import keep

Mode = str | Sequence[str]

WEIGHTED_MODES = ("mean", "sum", "std", "mean_sqrt_len", "position_weighted")
MODES = (*WEIGHTED_MODES, "max", "min", "first", "last")


def check_modes(mode: Mode, weights: Tensor | None = None) -> tuple[str, ...]:
    """Return `mode` as a tuple of known modes that can all use `weights`."""
    if weights is None and isinstance(mode, str) and mode in MODES:
        return (mode,)
    modes = tuple(mode) if isinstance(mode, (list, tuple)) and mode else (mode,)
    for name in modes:
        check_choice("mode", name, MODES)
        if weights is not None and name not in WEIGHTED_MODES:
            raise ValueError(
                f"weights apply to the modes {list(WEIGHTED_MODES)} only, got mode {name!r}. "
                "Pool that mode in a call without weights."
            )
    return modes


def concatenate(pooled: list[Tensor]) -> Tensor:
    """Join the results of several modes along the features."""
    if len(pooled) == 1:
        return pooled[0]
    with without_autocast(pooled[0]):
        return torch.cat(pooled, -1)


def masked_pool(
    x: Tensor, mask: Tensor, mode: Mode = "mean", *, weights: Tensor | None = None
) -> Tensor:
    """Pool each sequence into one vector.

    The modes are "mean" (exact, with no eps), "sum", "max", "min", "std" (as `masked_std`),
    "first" and "last" (included position), "mean_sqrt_len" (`Σ w·x / sqrt(Σ w)`) and
    "position_weighted" (the mean that weighs the included positions 1, 2, 3...).

    Args:
        x: `[*, L, C]`.
        mask: `[*, L]`, over the leading axes of `x`. An axis may have size 1.
        mode: A mode, or a list of modes whose results are concatenated.
        weights: Lined up as `mask` is. Max, min, first and last take none.

    Returns:
        `[*, C]` for each mode. An empty sequence gives zeros.

    Example:
        >>> x = torch.tensor([[[9.0], [3.0], [6.0]]])
        >>> masked_pool(x, torch.tensor([[0, 1, 1]]), ["mean", "first", "max"])
        tensor([[4.5000, 3.0000, 6.0000]])
    """
    modes = check_modes(mode, weights)
    check_values("x", x, min_rank=2)
    mask, weights = align(from_left, x, mask, weights)
    if mode == "mean":  # the commonest call, spared every step that it can be
        return weighted_sum(x, mask, weights, (x.ndim - 2,), float_dtype(x), 0.0, keepdim=False)
    return concatenate([_pool(x, mask, weights, name).squeeze(-2) for name in modes])


def _pool(x: Tensor, mask: Tensor, weights: Tensor | None, mode: str) -> Tensor:
    axes = (x.ndim - 2,)
    if mode == "mean":
        return weighted_sum(x, mask, weights, axes, float_dtype(x), eps=0.0)
    if mode == "sum":
        return weighted_sum(x, mask, weights, axes, sum_dtype(x, weights))
    if mode in ("max", "min"):
        return extreme(x, mask, axes, largest=mode == "max")
    if mode == "std":
        return cast(safe_sqrt(variance(x, mask, weights, axes, correction=1)), float_dtype(x))
    work = work_dtype(x, weights)
    if mode == "mean_sqrt_len":
        marks = mask if weights is None else keep(cast(weights, work), mask)
        root = safe_sqrt(total_weight(marks, x, axes, work))
        return cast(weighted_sum(x, mask, weights, axes, work, eps=0.0) * root, float_dtype(x))

    mask = span_axes(mask, x, axes)
    if mode == "position_weighted":
        ranks = mask.cumsum(-2).to(work)
        ranks = ranks if weights is None else ranks * keep(weights, mask)
        return weighted_sum(x, mask, ranks, axes, float_dtype(x), eps=0.0)
    if x.shape[-2] == 0:
        return x.sum(-2, keepdim=True).to(x.dtype)
    flags = (mask if mode == "first" else mask.flip(-2)).to(torch.uint8)
    is_occupied, position = flags.max(-2, keepdim=True)
    position = position if mode == "first" else x.shape[-2] - 1 - position
    return keep(x.gather(-2, position.expand(*x.shape[:-2], 1, x.shape[-1])), is_occupied.bool())
