"""Pooling a sequence axis away."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from .._core.alignment import align, as_bool, from_left, with_rank
from .._core.axes import span_axes
from .._core.checks import check_choice, check_index, check_values
from .._core.dtypes import cast, float_dtype, sum_dtype, widest_float, work_dtype
from .._core.runtime import without_autocast
from .._core.slices import BySegment, Slices
from .._kernels import dispatch
from .._kernels.reference import safe_sqrt

WeightedMode = Literal["mean", "sum", "std", "mean_sqrt_len", "position_weighted"]
ModeName = Literal[WeightedMode, "max", "min", "first", "last", "logsumexp"]
Mode = ModeName | Sequence[ModeName]

WEIGHTED_MODES, MODES = get_args(WeightedMode), get_args(ModeName)


def check_modes(mode: Mode, weights: Tensor | None = None) -> tuple[ModeName, ...]:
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
    "first" and "last" (included position), "logsumexp", "mean_sqrt_len" (`Σ w·x / sqrt(Σ w)`)
    and "position_weighted" (the mean that weighs the included positions 1, 2, 3...).

    Args:
        x: `[*, L, C]`.
        mask: `[*, L]`, over the leading axes of `x`. An axis may have size 1.
        mode: A mode, or a list of modes whose results are concatenated.
        weights: Lined up as `mask` is. Max, min, first, last and logsumexp take none.

    Returns:
        `[*, C]` for each mode. An empty sequence gives zeros, or -inf for "logsumexp".

    Example:
        >>> x = torch.tensor([[[9.0], [3.0], [6.0]]])
        >>> masked_pool(x, torch.tensor([[0, 1, 1]]), ["mean", "first", "max"])
        tensor([[4.5000, 3.0000, 6.0000]])
    """
    modes = check_modes(mode, weights)
    check_values("x", x, min_rank=2)
    mask, weights = align(from_left, x, mask, weights)
    return pool(x, mask, weights, None, Slices((x.ndim - 2,), False, True), modes)


def pool(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    index: Tensor | None,
    slices: Slices,
    modes: tuple[ModeName, ...],
) -> Tensor:
    """Pool whole sequences, or the segments that `index` names."""
    if len(modes) > 1:
        return concatenate([pool(x, mask, weights, index, slices, (mode,)) for mode in modes])
    (mode,), over = modes, (index, slices)
    if mode == "mean":
        return dispatch.weighted_sum(x, mask, weights, index, slices, float_dtype(x), True, 0)
    if mode == "sum":
        return dispatch.weighted_sum(x, mask, weights, *over, sum_dtype(x, weights), False, 0)
    if mode in ("max", "min"):
        return dispatch.extreme(x, mask, *over, mode == "max")
    if mode in ("first", "last"):
        return dispatch.edge(x, mask, *over, mode == "last")
    if mode == "logsumexp":
        if index is None:
            return dispatch.logsumexp(x, mask, slices)
        return _segment_logsumexp(x, mask, index, slices)
    if mode == "std":
        return dispatch.variance(x, mask, weights, *over, float_dtype(x), 1, True)
    if mode == "mean_sqrt_len":
        mean = dispatch.weighted_sum(x, mask, weights, *over, work_dtype(x, weights), True, 0)
        weight = dispatch.total_weight(x.detach(), mask, weights, *over, widest_float(x.device))
        return cast(mean * safe_sqrt(weight), float_dtype(x))
    mask = with_rank(as_bool(mask), x.ndim)
    ranks = _ranks(x, span_axes(mask, x, slices.axes), index, slices.segments)
    if weights is None:
        ranks = ranks.to(work_dtype(x))
    else:
        ranks = ranks.to(widest_float(x.device)) * with_rank(weights, x.ndim)
    return dispatch.weighted_sum(x, mask, ranks, *over, float_dtype(x), True, 0)


def _segment_logsumexp(x: Tensor, mask: Tensor, index: Tensor, slices: Slices) -> Tensor:
    wide, mask = cast(x, work_dtype(x)), with_rank(as_bool(mask), x.ndim)
    top = dispatch.extreme(wide.detach(), mask, index, slices, True)
    top = dispatch.fill(top, top.isfinite(), 0)
    assert slices.segments is not None
    tops = BySegment(x, mask, with_rank(index, x.ndim), slices.segments).spread(top)
    powers = dispatch.fill(wide - tops, mask, 0).exp()
    total = dispatch.weighted_sum(powers, mask, None, index, slices, wide.dtype, False, 0)
    is_occupied = total != 0
    logs = dispatch.fill(total, is_occupied, 1).log() + top
    return cast(dispatch.fill(logs, is_occupied, -torch.inf), float_dtype(x))


def _ranks(x: Tensor, mask: Tensor, index: Tensor | None, segments: int | None) -> Tensor:
    """Each included position's place in its sequence or segment, from 1."""
    if index is None or segments is None:
        return mask.long().cumsum(-2)
    index, length = with_rank(index, x.ndim), x.shape[-2]
    check_index(index, mask, segments)
    over = BySegment(x, mask, index, segments)
    positions = torch.arange(length, device=x.device).unsqueeze(1)
    order = (over.slots * length + positions).argsort(-2)  # a stable sort, which ONNX lacks
    order, counts = torch.broadcast_tensors(order, mask.long())
    overall = torch.zeros_like(order).scatter(-2, order, counts.gather(-2, order).cumsum(-2))
    sizes = over.sum(counts, torch.int64)
    return overall - over.spread(sizes.cumsum(-2) - sizes)
