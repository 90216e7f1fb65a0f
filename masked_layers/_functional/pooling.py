"""Pooling a sequence axis away."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from .._core.alignment import align, as_bool, from_left, with_rank
from .._core.axes import span_axes
from .._core.checks import check_choice, check_index, check_values, refuse_dtensor
from .._core.dtypes import cast, float_dtype, sum_dtype, widest_float, work_dtype
from .._core.runtime import without_autocast
from .._core.slices import BySegment, Slices
from .._kernels import shortcut
from .._kernels.plain import safe_sqrt
from .._kernels.primitives.edge import Edge
from .._kernels.primitives.extreme import Extreme
from .._kernels.primitives.fill import fill
from .._kernels.primitives.logsumexp import LogSumExp
from .._kernels.primitives.total_weight import TotalWeight
from .._kernels.primitives.variance import Variance
from .._kernels.primitives.weighted_sum import WeightedSum
from .._kernels.shortcut import Described

WeightedMode = Literal["mean", "sum", "std", "mean_sqrt_len", "position_weighted"]
ModeName = Literal[WeightedMode, "max", "min", "first", "last", "logsumexp"]
Mode = ModeName | Sequence[ModeName]

WEIGHTED_MODES, MODES = get_args(WeightedMode), get_args(ModeName)
_SINGLE_MODES = ("mean", "sum", "max", "min", "std", "first", "last")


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
    x: Tensor, mask: Tensor | None, mode: Mode = "mean", *, weights: Tensor | None = None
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
    if isinstance(mode, str) and mode in _SINGLE_MODES:
        return shortcut.call(_describe, x, mask, weights, mode)
    modes = check_modes(mode, weights)
    return pool(x, *_line_up(x, mask, weights), modes)


def _line_up(
    x: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor | None, None, Slices]:
    check_values("x", x, min_rank=2)
    return *align(from_left, x, mask, weights), None, Slices((x.ndim - 2,), is_pooled=True)


def _describe(x: Tensor, mask: Tensor | None, weights: Tensor | None, mode: ModeName) -> Described:
    check_modes(mode, weights)
    return _single(x, *_line_up(x, mask, weights), mode)


def _single(
    x: Tensor, mask: Tensor, weights: Tensor | None, index: Tensor | None, slices: Slices, mode: str
) -> Described:
    """The modes that are one primitive."""
    if mode in ("max", "min"):
        return Extreme(slices, largest=mode == "max"), (x, mask, index)
    if mode in ("first", "last"):
        return Edge(slices, is_last=mode == "last"), (x, mask, index)
    operands = (x, mask, weights, index)
    if mode == "std":
        return Variance(slices, float_dtype(x), correction=1, is_root=True), operands
    if mode == "mean":
        return WeightedSum(slices, float_dtype(x), is_mean=True), operands
    return WeightedSum(slices, sum_dtype(x, weights)), operands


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
    (mode,) = modes
    if mode in _SINGLE_MODES:
        primitive, operands = _single(x, mask, weights, index, slices, mode)
        return primitive.outputs(*operands)
    if mode == "logsumexp":
        if index is None:
            return LogSumExp(slices)(x, mask)
        return _segment_logsumexp(x, mask, index, slices)
    if mode == "mean_sqrt_len":
        mean = WeightedSum(slices, work_dtype(x, weights), is_mean=True)(x, mask, weights, index)
        weight = TotalWeight(slices, widest_float(x.device))(x.detach(), mask, weights, index)
        return cast(mean * safe_sqrt(weight), float_dtype(x))
    mask = with_rank(as_bool(mask), x.ndim)
    ranks = _ranks(x, span_axes(mask, x, slices.axes), index, slices.segments)
    if weights is None:
        ranks = ranks.to(work_dtype(x))
    else:
        ranks = ranks.to(widest_float(x.device)) * with_rank(weights, x.ndim)
    return WeightedSum(slices, float_dtype(x), is_mean=True)(x, mask, ranks, index)


def _segment_logsumexp(x: Tensor, mask: Tensor, index: Tensor, slices: Slices) -> Tensor:
    wide, mask = cast(x, work_dtype(x)), with_rank(as_bool(mask), x.ndim)
    top = Extreme(slices, largest=True)(wide.detach(), mask, index)
    top = fill(top, top.isfinite(), 0)
    assert slices.segments is not None
    tops = BySegment(x, mask, with_rank(index, x.ndim), slices.segments).spread(top)
    powers = fill(wide - tops, mask, 0).exp()
    total = WeightedSum(slices, wide.dtype)(powers, mask, None, index)
    is_occupied = total != 0
    logs = fill(total, is_occupied, 1).log() + top
    return cast(fill(logs, is_occupied, -torch.inf), float_dtype(x))


def _ranks(x: Tensor, mask: Tensor, index: Tensor | None, segments: int | None) -> Tensor:
    """Each included position's place in its sequence or segment, from 1."""
    if index is None or segments is None:
        return mask.long().cumsum(x.ndim - 2)  # a sharded DTensor misreads a negative axis
    refuse_dtensor("x", x, "Weighing a segment by position")
    index, length = with_rank(index, x.ndim), x.shape[-2]
    check_index(index, mask, segments)
    over = BySegment(x, mask, index, segments)
    positions = torch.arange(length, device=x.device).unsqueeze(1)
    order = (over.slots * length + positions).argsort(-2)  # a stable sort, which ONNX lacks
    order, counts = torch.broadcast_tensors(order, mask.long())
    overall = torch.zeros_like(order).scatter(-2, order, counts.gather(-2, order).cumsum(-2))
    sizes = over.sum(counts, torch.int64)
    return overall - over.spread(sizes.cumsum(-2) - sizes)
