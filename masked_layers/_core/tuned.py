"""Variance, extremes, softmax and normalisation of eager CPU tensors.

Each computes its result and first derivative with few temporaries, and leaves higher derivatives
to its portable definition. Each returns None where a result is not finite: only the portable path
tells an included NaN or infinity from one that was excluded, or from an overflow on the way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import portable, runtime
from .blocks import Workspace, reduce_in_blocks, update_in_blocks
from .checks import Axes
from .counts import has_any, total_weight
from .dtypes import cast, work_dtype
from .select import as_gate, gate_into, gated, keep
from .tuned_sum import is_finite

# (the gradient from above, the result if it was asked for, the operands) -> one for each operand
_Gradients = Callable[..., Sequence[Tensor | None]]


class _Attach(torch.autograd.Function):
    """Put a finished result on the graph of its operands."""

    @staticmethod
    def forward(ctx: Any, finished: tuple[Any, ...], *operands: Tensor | None) -> Tensor:
        result, ctx.gradients, ctx.define, needs_result = finished
        result = result.detach()
        ctx.save_for_backward(result if needs_result else None, *operands)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, *operands = ctx.saved_tensors
        if runtime.is_plain_backward(grad):
            grads = list(ctx.gradients(grad, result, *operands))
            return None, *grads, *[None] * (len(operands) - len(grads))
        wanted, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        inputs = [operand for operand, needed in zip(operands, wanted, strict=True) if needed]
        with torch.enable_grad():
            result = ctx.define(*operands)
        found = iter(torch.autograd.grad(result, inputs, grad, create_graph=create_graph))
        return None, *[next(found) if needed else None for needed in wanted]


def _attach(
    result: Tensor,
    gradients: _Gradients,
    define: Callable[..., Tensor],
    *operands: Tensor | None,
    needs_result: bool = False,
) -> Tensor:
    if any(map(runtime.records_grad, operands)):
        return _Attach.apply((result, gradients, define, needs_result), *operands)
    return result


def _penalty(gate: Tensor) -> Tensor:
    """Turn a gate into 0 where it is open and -inf where it is shut, in place."""
    return torch.threshold_(gate.sub_(1), -0.5, -math.inf)


def _moments(
    x: Tensor, mask: Tensor, share: Tensor | None, axes: Axes, estimate: Tensor
) -> tuple[Tensor, Tensor, Tensor | int]:
    """The mean's offset from `estimate`, the uncorrected variance, and their divisor."""
    space = Workspace(estimate.dtype)

    def kernel(x: Tensor, mask: Tensor, share: Tensor | None, estimate: Tensor) -> Tensor:
        deviations = space.select(x, space.gate(mask), estimate)
        terms = deviations if share is None else deviations * share
        return torch.stack([terms.sum(axes, True), terms.mul_(deviations).sum(axes, True)])

    count = total_weight(mask, x, axes, space.dtype).clamp_min_(1) if share is None else 1
    offset, square = reduce_in_blocks(kernel, axes, x.detach(), mask, share, estimate).div_(count)
    return offset, square.addcmul(offset, offset, value=-1).clamp_min_(0), count


def variance(
    x: Tensor, mask: Tensor, weights: Tensor | None, axes: Axes, estimate: Tensor
) -> Tensor | None:
    """As `portable.spread(...).variance()`, for weights that need no gradient."""
    share = None if weights is None else portable.shares(x, mask, weights, axes)
    offset, result, count = _moments(x, mask, share, axes, estimate)

    def gradients(grad: Tensor, _: None, x: Tensor, mask: Tensor, __: Tensor) -> list[Tensor]:
        slope = (x - estimate).sub_(offset).mul_(2 * grad / count)
        slope = slope if share is None else slope.mul_(share)
        return [cast(keep(slope, mask, reuse=True), x.dtype)]

    def define(x: Tensor, mask: Tensor, weights: Tensor | None) -> Tensor:
        return portable.spread(x, mask, weights, axes, estimate).variance()

    return _attach(result, gradients, define, x, mask, weights) if is_finite(result) else None


def extreme(x: Tensor, mask: Tensor, axes: Axes, largest: bool) -> Tensor | None:
    """As `portable.extreme`."""
    space = Workspace(work_dtype(x))
    pick, sign = (torch.amax, 1) if largest else (torch.amin, -1)

    def search(select: bool) -> Tensor:
        def kernel(x: Tensor, mask: Tensor) -> Tensor:
            gate = space.gate(mask)
            x = space.select(x, gate) if select else x
            return pick(torch.add(x, _penalty(gate), alpha=sign, out=space.like(x)), axes, True)

        return reduce_in_blocks(kernel, axes, x.detach(), mask, combine=pick)

    best = search(select=False)  # finite padding loses to the penalty alone
    if not is_finite(best):
        best = keep(search(select=True) if best.isnan().any() else best, has_any(mask, x, axes))
        if not is_finite(best):
            return None

    def gradients(grad: Tensor, best: Tensor, x: Tensor, mask: Tensor) -> list[Tensor]:
        hits = torch.eq(x, best, out=torch.empty_like(x)).mul_(as_gate(mask, x.dtype))
        ties = reduce_in_blocks(lambda part: part.sum(axes, True, dtype=space.dtype), axes, hits)
        return [gate_into(hits, cast(grad / ties, x.dtype), hits)]

    def define(x: Tensor, mask: Tensor) -> Tensor:
        return portable.extreme(x, mask, axes, largest)

    return _attach(cast(best, x.dtype), gradients, define, x, mask, needs_result=True)


def softmax(x: Tensor, mask: Tensor) -> Tensor | None:
    """As `portable.softmax` along the last axis, in one buffer."""
    result = torch.add(x.detach(), _penalty(as_gate(mask, x.dtype)), out=x.new_empty(x.shape))
    torch.softmax(result, -1, out=result)
    # A NaN anywhere in a row, or a row with nothing included, makes the whole row NaN.
    if not is_finite(result[..., 0]):
        return None

    def gradients(grad: Tensor, result: Tensor, x: Tensor, mask: Tensor) -> list[Tensor]:
        grad_x = torch.ops.aten._softmax_backward_data(grad, result, -1, x.dtype)
        if is_finite(grad_x[..., 0]):
            return [grad_x]
        grad_x = torch.ops.aten._softmax_backward_data(keep(grad, mask), result, -1, x.dtype)
        return [keep(grad_x, mask, reuse=True)]

    def define(x: Tensor, mask: Tensor) -> Tensor:
        return portable.softmax(x, mask, (x.ndim - 1,), log=False)

    return _attach(result, gradients, define, x, mask, needs_result=True)


def normalise(
    x: Tensor,
    mask: Tensor,
    axes: Axes,
    estimate: Tensor,
    correction: float,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
) -> portable.Normalised | None:
    """As `portable.normalise` without weights: one buffer forward, and one backward."""
    offset, variance, count = _moments(x, mask, None, axes, estimate)
    if not is_finite(variance):
        return None
    freedom = portable.freedom(x, mask, None, axes, correction, estimate.dtype)
    inverse_std = portable.inverse_std(variance / freedom if correction else variance, eps)
    scale = inverse_std if weight is None else inverse_std * weight.detach()
    shift = None if bias is None else bias.detach()
    result = portable.rescale(x.detach() - estimate, mask, offset, scale, None, shift)

    def gradients(
        grad: Tensor, _: None, x: Tensor, mask: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> list[Tensor | None]:
        grad_x = gated(cast(grad, estimate.dtype), as_gate(mask, estimate.dtype))
        # Sum first along the axes that the weight is constant on. The rest is small.
        inner = tuple(axis for axis in axes if weight is None or weight.shape[axis] == 1)
        space = Workspace(estimate.dtype)

        def kernel(x: Tensor, mask: Tensor, grad: Tensor, estimate: Tensor) -> Tensor:
            products = space.select(x, space.gate(mask), estimate).mul_(grad)
            pair = [grad, products]
            return torch.stack([part.sum(inner, True) for part in pair] if inner else pair)

        plain, paired = reduce_in_blocks(kernel, inner, x, mask, grad_x, estimate)
        paired = (paired - plain * offset) * inverse_std  # Σ grad · the normalised x
        pulls = torch.stack([plain, paired]) * scale
        mean_pull, spread_pull = pulls.sum([axis + 1 for axis in axes], True) / count
        slope = spread_pull * inverse_std / freedom

        def finish(grad_x: Tensor, x: Tensor, *small: Tensor) -> Tensor:
            estimate, scale, slope, shift = small
            deviations = torch.sub(x, estimate, out=space.like(x))
            return grad_x.mul_(scale).addcmul_(deviations, slope, value=-1).add_(shift)

        update_in_blocks(finish, grad_x, x, estimate, scale, slope, offset * slope - mean_pull)
        return [
            cast(keep(grad_x, mask, reuse=True), x.dtype),
            None,
            None if weight is None else paired.sum_to_size(weight.shape),
            None if bias is None else plain.sum_to_size(bias.shape),
        ]

    def define(x: Tensor, mask: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return portable.normalise(
            x, mask, None, axes, estimate, correction, eps, weight, bias
        ).result

    result = _attach(cast(result, x.dtype), gradients, define, x, mask, weight, bias)
    return portable.Normalised(result, estimate + offset, variance)
