"""Pooling a sequence axis into segments."""

import math

import torch
from torch import Tensor

from .._core.alignment import align, from_left
from .._core.checks import check_integers, check_size, check_values
from .._core.dtypes import cast, float_dtype, sum_dtype, work_dtype
from .._core.portable import deviations_from, worst_value
from .._core.reduce import safe_sqrt
from .._core.runtime import is_free_to_read
from .._core.segments import segment_sum, spread_to_rows
from .._core.select import keep
from .pooling import Mode, check_modes, concatenate


def masked_segment_pool(
    x: Tensor,
    mask: Tensor,
    index: Tensor,
    num_segments: int,
    mode: Mode = "mean",
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """Pool positions into segments: atoms into residues, tokens into words or documents.

    Args:
        x: `[*, L, C]`.
        mask: `[*, L]`, over the leading axes of `x`. An axis may have size 1.
        index: Each position's segment, in any order, lined up as `mask` is. It may hold anything
            where excluded, and must lie in `[0, num_segments)` where included.
        num_segments: `S`.
        mode, weights: As in `masked_pool`.

    Returns:
        `[*, S, C]` for each mode. An empty segment gives zeros.

    Example:
        >>> x, index = torch.tensor([[1.0], [3.0], [5.0], [99.0]]), torch.tensor([0, 0, 1, -1])
        >>> masked_segment_pool(x, index >= 0, index, num_segments=3)
        tensor([[2.],
                [5.],
                [0.]])
    """
    modes = check_modes(mode, weights)
    check_values("x", x, min_rank=2)
    check_integers("index", index)
    check_size("num_segments", num_segments, least=0)
    mask, weights = align(from_left, x, mask, weights)
    mask = _per_position("mask", mask, x)
    index = _per_position("index", from_left("index", index, x), x).long()
    weights = None if weights is None else keep(_per_position("weights", weights, x), mask)

    sequences = math.prod(x.shape[:-2])
    count = sequences * num_segments
    is_valid = (index >= 0) & (index < num_segments)
    if is_free_to_read(index) and (mask & ~is_valid).any():
        raise ValueError(
            f"index must lie in [0, num_segments) where included, got {index[mask & ~is_valid][0]} "
            f"with num_segments={num_segments}. Mask that position out, or raise num_segments."
        )
    first_slot = torch.arange(sequences, device=x.device).unsqueeze(1) * num_segments
    slots = (index.view(sequences, x.shape[-2]) + first_slot).view(-1, 1)
    # Where the check above cannot run, a slot out of bounds makes torch's own check fail.
    slots = torch.where(mask, torch.where(is_valid, slots, count + 1), count).squeeze(1)

    segments = _Segments(x.flatten(0, -2), mask, slots, count)
    pooled = concatenate([segments.pool(name, weights) for name in modes])
    return pooled.reshape(*x.shape[:-2], num_segments, pooled.shape[-1])


def _per_position(name: str, aligned: Tensor, x: Tensor) -> Tensor:
    """One row for each position of `x`."""
    if aligned.shape[-1] != 1:
        raise ValueError(
            f"{name} must be [*, L] for x [*, L, C], got {list(aligned.shape)} for "
            f"{list(x.shape)}. Segments take whole positions, so drop its last axis."
        )
    return aligned.expand(*x.shape[:-1], 1).flatten().unsqueeze(1)


class _Segments:
    """Rows `[N, C]`, each with its slot among `count` segments, or slot `count` if excluded."""

    def __init__(self, x: Tensor, mask: Tensor, slots: Tensor, count: int) -> None:
        self.x, self.mask, self.slots, self.count = x, mask, slots, count

    def pool(self, mode: str, weights: Tensor | None) -> Tensor:
        x = self.x
        if mode in ("max", "min"):
            return self._extreme(x, largest=mode == "max")
        if mode in ("first", "last"):
            row_numbers = torch.arange(1, x.shape[0] + 1, device=x.device).unsqueeze(1)
            row = self._extreme(row_numbers, largest=mode == "last").squeeze(1)
            return torch.nn.functional.pad(x, (0, 0, 1, 0)).index_select(0, row)
        if mode == "sum":
            dtype = sum_dtype(x, weights)
            return cast(segment_sum(x, self.slots, self.count, weights, dtype), dtype)

        work = work_dtype(x, weights)
        weights = None if weights is None else cast(weights, work)
        if mode == "position_weighted":
            weights = self._ranks().to(work) * (1 if weights is None else weights)
        weight = self._sum(self.mask.to(work) if weights is None else weights)
        divisor = torch.where(weight == 0, torch.inf, weight)
        if mode == "std":
            return cast(safe_sqrt(self._variance(weights, divisor)), float_dtype(x))
        divisor = divisor.sqrt() if mode == "mean_sqrt_len" else divisor
        return cast(self._sum(x, weights) / divisor, float_dtype(x))

    def _sum(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return segment_sum(x, self.slots, self.count, weights, torch.float32)

    def _variance(self, weights: Tensor | None, divisor: Tensor) -> Tensor:
        work = work_dtype(self.x, weights)
        estimate = cast((self._sum(self.x, weights) / divisor).detach(), work)
        deviations = deviations_from(spread_to_rows(estimate, self.slots), self.x, self.mask)
        offset = self._sum(deviations, weights) / divisor
        uncorrected = self._sum(deviations.square(), weights) / divisor - offset.square()
        if weights is None:
            freedom = 1 - 1 / divisor
        else:
            shares = weights / (spread_to_rows(divisor, self.slots) + ~self.mask)
            freedom = 1 - self._sum(shares.square())
        return uncorrected.clamp_min(0) / torch.where(freedom <= 0, torch.inf, freedom)

    def _ranks(self) -> Tensor:
        """Each included row's place within its segment, from 1, and 0 for excluded rows."""
        sizes = segment_sum(self.mask, self.slots, self.count, None, torch.int64)
        places = torch.arange(1, self.slots.shape[0] + 1, device=self.slots.device)
        order = (self.slots * places.shape[0] + places).argsort()  # a stable sort, which ONNX lacks
        overall = torch.zeros_like(order).scatter(0, order, places).unsqueeze(1)
        return (overall - spread_to_rows(sizes.cumsum(0) - sizes, self.slots)) * self.mask

    def _extreme(self, x: Tensor, largest: bool) -> Tensor:
        # scatter_reduce gives a share of the gradient to a start value that equals the result,
        # even with include_self=False. NaN equals nothing.
        start = torch.nan if x.is_floating_point() else worst_value(x.dtype, largest)
        best = x.new_full((self.count + 1, x.shape[1]), start).scatter_reduce(
            0,
            self.slots.unsqueeze(1).expand_as(x),
            keep(x, self.mask),
            "amax" if largest else "amin",
            include_self=False,
        )
        sizes = segment_sum(self.mask, self.slots, self.count, None, torch.int64)
        return keep(best[:-1], sizes > 0)
