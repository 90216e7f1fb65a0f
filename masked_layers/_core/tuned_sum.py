"""The weighted sum and mean of eager CPU tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from . import runtime
from .blocks import Workspace, fits_one_block, reduce_in_blocks
from .checks import Axes
from .counts import total_weight
from .dtypes import cast, work_dtype
from .rows import RowLayout, find_rows, sum_rows
from .select import as_gate, gate_into, gated, keep


def is_finite(result: Tensor) -> bool:
    """Whether every entry is finite. A rare false alarm only costs the portable path."""
    wide = result.float() if result.dtype == torch.float16 else result
    return math.isfinite(wide.sum().item())


def weighted_sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    eps: float | None,
    dtype: torch.dtype,
    keepdim: bool,
) -> Tensor | None:
    """As `portable.weighted_sum`, in `dtype`. None if something is not finite on the way."""
    layout = find_rows(x, mask, weights, axes, dtype)
    result: Tensor | None
    if layout is None and weights is None and fits_one_block(x):
        result = _sum_at_once(x, mask, axes, eps, keepdim)
    else:
        result = _sum_in_parts(x, mask, weights, axes, layout, eps, dtype)
        if result is None:
            return None
        result = result if keepdim else result.squeeze(axes)
    result = cast(result, dtype)
    return result if is_finite(result) else None


def _as_divisor(count: Tensor, eps: float) -> Tensor:
    """A count that is safe to divide a sum by. An empty slice's sum is 0 already."""
    count = count.clamp_min_(1)
    is_felt = eps > 2**-25 or (eps and count.dtype == torch.float64)  # or else it rounds away
    return count.add_(eps) if is_felt else count


def _sum_at_once(x: Tensor, mask: Tensor, axes: Axes, eps: float | None, keepdim: bool) -> Tensor:
    """For small inputs, where each call into torch counts. Autograd follows it as it stands."""
    wide = None if x.itemsize >= 4 else torch.float32
    gate = as_gate(mask, x.dtype)
    count = None if eps is None else total_weight(gate, x, axes, wide, keepdim)
    may_overwrite = gate.shape == x.shape and not x.requires_grad
    terms = gate_into(gate, x, gate) if may_overwrite else gated(x, gate)
    total = terms.sum(axes, keepdim, dtype=wide)
    return total if count is None or eps is None else total.div_(_as_divisor(count, eps))


def _sum_in_parts(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    layout: RowLayout | None,
    eps: float | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """By rows or by blocks. None if the weights overflow."""
    work, divisor = work_dtype(x, weights), None
    if weights is not None:
        weights = keep(cast(weights, work), mask)
        if eps is not None:
            weight = total_weight(weights, x, axes, work)
            if not is_finite(weight):
                return None
            divisor = (weight + eps if eps else weight).masked_fill(weight == 0, math.inf)
    if divisor is not None and divisor.requires_grad:
        return _Sum.apply(x, mask, weights, axes, layout, None, None, work) / divisor
    if runtime.records_grad(x) or runtime.records_grad(weights):
        return _Sum.apply(x, mask, weights, axes, layout, eps, divisor, dtype)
    return _sum(x, mask, weights, axes, layout, eps, divisor, dtype)[0]


def _sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    layout: RowLayout | None,
    eps: float | None,
    divisor: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """The result and its divisor, which is counted here for an unweighted mean."""
    space = Workspace(work_dtype(x, weights))
    if eps is not None and weights is None:
        if layout is None and mask.shape == x.shape:  # a mask this large is worth reading once

            def sum_and_count(x: Tensor, mask: Tensor) -> Tensor:
                gate = space.gate(mask)
                count = gate.sum(axes, True)
                return torch.stack([space.select(x, gate).sum(axes, True), count])

            total, count = reduce_in_blocks(sum_and_count, axes, x, mask)
            divisor = _as_divisor(count, eps)
            return cast(total / divisor, dtype), divisor
        divisor = _as_divisor(total_weight(mask, x, axes, space.dtype), eps)
    if layout is not None:
        return cast(sum_rows(x, mask, weights, layout, divisor), dtype), divisor
    total = sum_of_products(x, mask, weights, axes, space)
    return cast(total if divisor is None else total.div_(divisor), dtype), divisor


def sum_of_products(
    x: Tensor, mask: Tensor, factors: Tensor | None, axes: Axes, space: Workspace
) -> Tensor:
    """`Σ factors·x` over the included entries, with no temporary of `x`'s size."""

    def kernel(x: Tensor, mask: Tensor, factors: Tensor | None) -> Tensor:
        terms = space.select(x, space.gate(mask))
        return (terms if factors is None else terms.mul_(factors)).sum(axes, True)

    return reduce_in_blocks(kernel, axes, x, mask, factors)


class _Sum(torch.autograd.Function):
    """`_sum` with a differentiable backward that writes `x`'s gradient once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, weights: Tensor | None, *rest: Any) -> Tensor:
        result, divisor = _sum(x.detach(), mask, weights, *rest)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, mask, weights, divisor)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return result.detach()  # autograd forbids changing a view made in here in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, weights, divisor = ctx.saved_tensors
        grad = grad if divisor is None else grad / divisor
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            scaled = cast(grad if weights is None else grad * weights, ctx.dtype)
            is_temporary = weights is not None and scaled.shape == ctx.shape
            grad_x = keep(
                scaled if is_temporary else scaled.expand(ctx.shape), mask, reuse=is_temporary
            )
        if ctx.needs_input_grad[2]:
            shared = tuple(axis for axis, size in enumerate(weights.shape) if size < x.shape[axis])
            grad = cast(grad, weights.dtype)
            if shared and runtime.is_plain_backward(grad):
                grad_weights = sum_of_products(x, mask, grad, shared, Workspace(grad.dtype))
            else:
                grad_weights = (keep(x, mask) * grad).sum_to_size(weights.shape)
        return grad_x, None, grad_weights, *[None] * 5
