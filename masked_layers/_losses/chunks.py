"""A loss of projected rows, a chunk at a time, so that their logits never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.dtypes import cast, work_dtype
from .._core.runtime import without_autocast

Score = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> each row's loss

_LOGITS_IN_A_CHUNK = 2**22
_FEWEST_ROWS = 128  # with fewer, a product waits for its weights to come from memory


def rows_in_a_chunk(classes: int) -> int:
    return max(_FEWEST_ROWS, _LOGITS_IN_A_CHUNK // max(classes, 1))


def score_in_chunks(
    score: Score, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> Tensor:
    """`score(F.linear(rows, weight, bias), labels)` for `[T, features]`."""
    if torch.is_autocast_enabled(rows.device.type) and rows.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(rows.device.type)  # once, and not for each chunk
        rows, weight, bias = (
            rows.to(dtype),
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
        )
    return _InChunks.apply(score, labels, rows, weight, bias)


class _InChunks(torch.autograd.Function):
    """Backward projects each chunk again, which makes four matrix products of three."""

    @staticmethod
    def forward(
        ctx: Any, score: Score, labels: Tensor, rows: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.score, size = score, rows_in_a_chunk(len(weight))
        ctx.save_for_backward(labels, rows, weight, bias)
        chunks = zip(rows.split(size), labels.split(size), strict=True)
        return torch.cat([score(F.linear(part, weight, bias), own) for part, own in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (labels, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        rows, weight, bias = inputs
        with without_autocast(rows):
            if torch.is_grad_enabled():  # a higher derivative needs the whole graph
                aliases = [
                    x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)
                ]
                wanted = [x for x, need in zip(aliases, needs, strict=True) if need]
                loss = ctx.score(F.linear(*aliases), labels)
                found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=True))
                return None, None, *[next(found) if need else None for need in needs]
            size, wide = rows_in_a_chunk(len(weight)), work_dtype(weight)
            grad_rows = torch.empty_like(rows) if needs[0] else None
            grad_weight = torch.zeros_like(weight, dtype=wide) if needs[1] else None
            grad_bias = torch.zeros_like(bias, dtype=wide) if needs[2] else None
            for part in (slice(start, start + size) for start in range(0, len(rows), size)):
                logits = F.linear(rows[part], weight, bias).requires_grad_()
                with torch.enable_grad():
                    (slope,) = torch.autograd.grad(
                        ctx.score(logits, labels[part]), logits, grad[part]
                    )
                del logits
                if grad_rows is not None:
                    grad_rows[part] = slope @ weight
                if grad_weight is not None and slope.dtype == wide:
                    grad_weight.addmm_(slope.T, rows[part])
                elif grad_weight is not None:
                    grad_weight += slope.T @ rows[part]
                if grad_bias is not None:
                    grad_bias += slope.sum(0, dtype=wide)
                del slope
        grads = (grad_rows, grad_weight, grad_bias)
        return (
            None,
            None,
            *[g if g is None else cast(g, x.dtype) for g, x in zip(grads, inputs, strict=True)],
        )
