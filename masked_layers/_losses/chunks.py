"""A loss of projected rows, a chunk at a time, so that their logits never exist all at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from .._core.dtypes import cast, work_dtype
from .._core.runtime import without_autocast

Score = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> each row's loss

_LOGITS_IN_A_CHUNK = 2**22
_FEWEST_ROWS = 128  # with fewer, a product waits for its weights to come from memory


def rows_in_a_chunk(classes: int) -> int:
    return max(_FEWEST_ROWS, _LOGITS_IN_A_CHUNK // max(classes, 1))


def score_in_chunks(
    score: Score,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor | None,
) -> Tensor:
    """`score(F.linear(rows, weight, bias), labels)` for `[T, features]`.

    `shares` promises that the losses' gradient will be a multiple of it.
    """
    if torch.is_autocast_enabled(rows.device.type) and rows.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(rows.device.type)  # once, and not for each chunk
        rows, weight, bias = (
            rows.to(dtype),
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
        )
    if shares is not None:  # float16 needs the scale of the loss first, or it underflows
        tiny = torch.finfo(shares.dtype).tiny
        shares = None if rows.dtype == torch.float16 else shares / shares.amax().clamp_min(tiny)
    return _InChunks.apply(score, labels, shares, rows, weight, bias)


def _with_gradients(
    score: Score, labels: Tensor, grad: Tensor, inputs: Sequence[Any], needs: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The losses, and the inputs' gradients for `grad`."""
    rows, weight, bias = inputs
    size, wide, losses = rows_in_a_chunk(len(weight)), work_dtype(weight), []
    grad_rows = rows.new_empty(rows.shape) if needs[0] else None
    grad_weight = torch.zeros_like(weight, dtype=wide) if needs[1] else None
    grad_bias = torch.zeros_like(bias, dtype=wide) if needs[2] else None
    for part in (slice(start, start + size) for start in range(0, len(rows), size)):
        logits = F.linear(rows[part], weight, bias).requires_grad_()
        # Hooks, as those of gradient checkpointing, must not keep a chunk's logits.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
            (slope,) = torch.autograd.grad(loss := score(logits, labels[part]), logits, grad[part])
        losses.append(loss.detach())
        del logits, loss
        if grad_rows is not None:
            torch.mm(slope, weight, out=grad_rows[part])
        if grad_weight is not None and slope.dtype == wide:
            grad_weight.addmm_(slope.T, rows[part])
        elif grad_weight is not None:
            grad_weight += slope.T @ rows[part]
        if grad_bias is not None:
            grad_bias += slope.sum(0, dtype=wide)
        del slope
    return torch.cat(losses), [grad_rows, grad_weight, grad_bias]


class _InChunks(torch.autograd.Function):
    """With `shares`, forward takes the gradients and backward scales them: three matrix products.

    So it does if only the rows need one. Otherwise backward projects each chunk again: four.
    """

    @staticmethod
    def forward(ctx: Any, score: Score, labels: Tensor, shares: Any, *inputs: Any) -> Tensor:
        ctx.score, ctx.shares, ctx.grads, (rows, weight, bias) = score, shares, None, inputs
        ctx.save_for_backward(labels, *inputs)
        needs = ctx.needs_input_grad[3:]
        if shares is not None and any(needs):
            with without_autocast(rows):
                losses, ctx.grads = _with_gradients(score, labels, shares, inputs, needs)
            return losses
        if needs == (True, False, False) and rows.dtype != torch.float16:
            with without_autocast(rows):  # a row's gradient is a multiple of its own loss's
                ones = torch.ones(len(rows), dtype=work_dtype(rows), device=rows.device)
                losses, ctx.grads = _with_gradients(score, labels, ones, inputs, needs)
            return losses
        size = rows_in_a_chunk(len(weight))
        chunks = zip(rows.split(size), labels.split(size), strict=True)
        return torch.cat([score(F.linear(part, weight, bias), own) for part, own in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (labels, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grads, ctx.grads = ctx.grads, None  # they are scaled in place, so they serve once
        with without_autocast(grad):
            if torch.is_grad_enabled():  # a higher derivative needs the whole graph
                aliases = [
                    x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)
                ]
                wanted = [x for x, need in zip(aliases, needs, strict=True) if need]
                loss = ctx.score(F.linear(*aliases), labels)
                found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=True))
                return None, None, None, *[next(found) if need else None for need in needs]
            if grads is None:
                grads = _with_gradients(ctx.score, labels, grad, inputs, needs)[1]
            elif ctx.shares is None:
                grads = [grads[0].mul_(grad[:, None]), None, None]
            else:  # the largest share is 1
                scale = grad.index_select(0, ctx.shares.argmax()[None])[0]
                grads = [own if own is None else own.mul_(scale) for own in grads]
        pairs = zip(grads, inputs, strict=True)
        return None, None, None, *[g if g is None else cast(g, x.dtype) for g, x in pairs]
