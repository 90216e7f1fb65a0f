"""The reductions for eager CPU tensors. Each returns None where the portable path must decide.

That is whenever a result is not finite: only the portable path tells an included NaN or infinity
from an overflow on the way.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import portable, runtime
from .blocks import Workspace, fits_one_block, reduce_in_blocks
from .checks import Axes
from .counts import has_any, total_weight
from .dtypes import cast, work_dtype
from .rows import sum_rows
from .select import as_gate, gate_into, keep


def is_finite(result: Tensor) -> bool:
    """Whether every entry is finite. A rare false alarm only costs the portable path."""
    wide = torch.float32 if result.dtype == torch.float16 else None
    return math.isfinite((result.detach() if result.requires_grad else result).sum(dtype=wide))


def weighted_sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    eps: float | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """As `portable.weighted_sum`, in `dtype`."""
    work = work_dtype(x, weights)
    if weights is not None:
        weights = keep(cast(weights, work), mask)
    divisor = None
    if eps is not None and weights is None:
        divisor = total_weight(mask, x, axes, work).clamp_min_(1)
        divisor = divisor.add_(eps) if eps else divisor
    elif eps is not None and weights is not None:
        weight = total_weight(weights, x, axes, work)
        if not is_finite(weight):
            return None
        divisor = torch.where(weight == 0, math.inf, weight + eps)

    if divisor is not None and divisor.requires_grad:
        result = cast(_Sum.apply(x, mask, weights, axes, None, work) / divisor, dtype)
    elif runtime.records_grad(x) or runtime.records_grad(weights):
        result = _Sum.apply(x, mask, weights, axes, divisor, dtype)
    else:
        result = _sum(x, mask, weights, axes, divisor, dtype)
    return result if is_finite(result) else None


def _sum(
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    axes: Axes,
    divisor: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    work = work_dtype(x, weights)
    total = sum_rows(x, mask, weights, axes, divisor, dtype)
    if total is not None:
        return cast(total, dtype)
    if fits_one_block(x):
        terms = cast(keep(x, mask), work)
        total = (terms if weights is None else terms.mul_(weights)).sum(axes, True)
    else:
        space = Workspace(work)

        def kernel(x: Tensor, mask: Tensor, weights: Tensor | None) -> Tensor:
            terms = space.select(x, space.gate(mask))
            return (terms if weights is None else terms.mul_(weights)).sum(axes, True)

        with runtime.without_autocast(x):
            total = reduce_in_blocks(kernel, axes, x, mask, weights)
    return cast(total if divisor is None else total.div_(divisor), dtype)


class _Sum(torch.autograd.Function):
    """`_sum` with a differentiable backward that writes `x`'s gradient once."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, mask, weights, axes, divisor, dtype = arguments
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, mask, weights, divisor)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        # Detached, since autograd forbids changing a view made in here in place.
        return _sum(x.detach(), mask, weights, axes, divisor, dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, weights, divisor = ctx.saved_tensors
        grad = grad if divisor is None else grad / divisor
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            scaled = cast(grad if weights is None else grad * weights, ctx.dtype)
            if weights is not None and scaled.shape == ctx.shape:
                grad_x = keep(scaled, mask, reuse=True)
            else:
                grad_x = keep(scaled.expand(ctx.shape), mask)
        if ctx.needs_input_grad[2]:
            shared = tuple(axis for axis, size in enumerate(weights.shape) if size < x.shape[axis])
            grad = cast(grad, weights.dtype)
            if shared and _is_plain_backward(grad):
                grad_weights = _sum_of_products(x, mask, grad, shared)
            else:
                grad_weights = (keep(x, mask) * grad).sum_to_size(weights.shape)
        return grad_x, None, grad_weights, None, None, None


def _sum_of_products(x: Tensor, mask: Tensor, factors: Tensor, axes: Axes) -> Tensor:
    space = Workspace(factors.dtype)

    def kernel(x: Tensor, mask: Tensor, factors: Tensor) -> Tensor:
        return space.select(x, space.gate(mask)).mul_(factors).sum(axes, True)

    return reduce_in_blocks(kernel, axes, x, mask, factors)


def _is_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is neither batched nor recorded for another one."""
    return (
        not torch.is_grad_enabled() and runtime.can_tune(grad, grad) and runtime.is_unbatched(grad)
    )


class _Attach(torch.autograd.Function):
    """Put a finished result on the graph. `define`, its portable form, serves higher orders."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result, ctx.gradient, ctx.define, *operands = arguments
        ctx.save_for_backward(*operands)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *others = ctx.saved_tensors
        if _is_plain_backward(grad):
            grad_x = ctx.gradient(grad, x, *others)
        else:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                result = ctx.define(x, *others)
            (grad_x,) = torch.autograd.grad(result, x, grad, create_graph=create_graph)
        return None, None, None, grad_x, *[None] * len(others)


def _attach(
    result: Tensor,
    gradient: Callable[..., Tensor],
    define: Callable[..., Tensor],
    x: Tensor,
    *others: Tensor | None,
) -> Tensor | None:
    if not is_finite(result):
        return None
    return (
        _Attach.apply(result, gradient, define, x, *others) if runtime.records_grad(x) else result
    )


def variance(
    x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, estimate: Tensor
) -> Tensor | None:
    """As `portable.spread(...).variance()`, for weights that need no gradient."""
    space = Workspace(estimate.dtype)

    def kernel(x: Tensor, mask: Tensor, share: Tensor | None, estimate: Tensor) -> Tensor:
        deviations = space.select(x, space.gate(mask), estimate)
        terms = deviations if share is None else deviations * share
        return torch.stack([terms.sum(axes, True), terms.mul_(deviations).sum(axes, True)])

    share = None if weights is None else portable.shares(x, mask, weights, axes)
    count = total_weight(mask, x, axes, space.dtype).clamp_min_(1) if share is None else 1
    offset, square = reduce_in_blocks(kernel, axes, x.detach(), mask, share, estimate) / count

    def gradient(grad: Tensor, x: Tensor, mask: Tensor, weights: Tensor | None) -> Tensor:
        slope = (x - estimate).sub_(offset).mul_(2 * grad / count)
        return cast(keep(slope if share is None else slope.mul_(share), mask, reuse=True), x.dtype)

    def define(x: Tensor, mask: Tensor, weights: Tensor | None) -> Tensor:
        return portable.spread(x, mask, weights, axes, estimate).variance()

    return _attach((square - offset.square()).clamp_min_(0), gradient, define, x, mask, weights)


def extreme(x: Tensor, mask: Tensor, axes: Axes, largest: bool) -> Tensor | None:
    """As `portable.extreme`."""
    space = Workspace(work_dtype(x))
    pick = torch.amax if largest else torch.amin

    def kernel(x: Tensor, mask: Tensor) -> Tensor:
        gate = space.gate(mask)
        values = space.select(x, gate)
        penalty = torch.threshold_(gate.sub_(1), -0.5, -math.inf)
        return pick(values.add_(penalty) if largest else values.sub_(penalty), axes, True)

    best = reduce_in_blocks(kernel, axes, x.detach(), mask, combine=pick)
    if not is_finite(best):
        best = keep(best, has_any(mask, x, axes))
    best = cast(best, x.dtype)

    def gradient(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        hits = torch.eq(x, best, out=torch.empty_like(x)).mul_(as_gate(mask, x.dtype))
        ties = reduce_in_blocks(lambda part: part.sum(axes, True, dtype=space.dtype), axes, hits)
        return gate_into(hits, cast(grad / ties, x.dtype), hits)

    def define(x: Tensor, mask: Tensor) -> Tensor:
        return portable.extreme(x, mask, axes, largest)

    return _attach(best, gradient, define, x, mask)
