"""Sums of rows by segment, in memory that is linear in the input.

`x` is `[N, C]`. `slots` is `[N]`: each row's segment, or `count` for an excluded row.
"""

from typing import Any

import torch
from torch import Tensor

from . import runtime
from .dtypes import cast, widest_float, work_dtype
from .rows import sum_groups
from .select import keep
from .tuned_sum import is_finite


def segment_sum(
    x: Tensor, slots: Tensor, count: int, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`Σ w·x` as `[count, C]`. `weights` is `[N, 1]` and 0 where excluded.

    The result is at least as wide as `dtype`, and wider where it might overflow that.
    """
    if runtime.can_tune(x, slots, weights) and count and not runtime.records_grad(weights):
        work = work_dtype(x, weights)
        cast_weights = None if weights is None else cast(weights, work)
        result = _SegmentSum.apply(cast(x, work), slots, count, cast_weights)
        if is_finite(result):
            return result
    # Scattering adds in sequence, which drifts in float32.
    wide = widest_float(x.device) if dtype.is_floating_point else dtype
    if weights is not None:
        x = keep(x, (slots < count).unsqueeze(1)).to(wide) * weights.to(wide)
    spare = x.new_zeros((count + 1, x.shape[1]), dtype=wide)
    return spare.scatter_add(0, slots.unsqueeze(1).expand_as(x), x.to(wide))[:-1]


def spread_to_rows(per_segment: Tensor, slots: Tensor) -> Tensor:
    """Give each row its segment's value, and excluded rows 0."""
    return torch.nn.functional.pad(per_segment, (0, 0, 0, 1)).index_select(0, slots)


class _SegmentSum(torch.autograd.Function):
    """Sort the included rows by segment and read only those."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, count: int, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(slots, weights)
        ordered, rows = slots.sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(count + 1, device="cpu"))
        rows = rows[: int(bounds[-1])]
        row_weights = None if weights is None else weights[rows, 0]
        return sum_groups(x.detach().contiguous(), rows, bounds[:-1], row_weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slots, weights = ctx.saved_tensors
        grad_x = spread_to_rows(grad, slots)
        return grad_x if weights is None else grad_x * weights, None, None, None
