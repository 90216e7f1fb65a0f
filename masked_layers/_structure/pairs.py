"""Reducing over all pairs of two sets, a block at a time, so that memory stays linear."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.runtime import is_eager, is_eager_in_reverse_mode, is_free_to_read, without_autocast

# A CPU wants a block in its cache, and an accelerator wants few launches.
_PAIRS_ON_CPU, _PAIRS_ELSEWHERE = 2**17, 2**21
_MOST_PAIRS_KEPT = 2**21  # for backward. With more, each block is worked out again there.


class Side(NamedTuple):
    """The rows or the columns of a block."""

    features: Tensor  # [*, n, F]
    positions: Tensor  # [*, n], in the padded input


PerRow = Callable[[Side, Side, Tensor], Tensor]


def reduce_pairs(
    function: PerRow,
    rows: Tensor,
    row_mask: Tensor,
    columns: Tensor,
    column_mask: Tensor,
    pair_mask: Tensor | None = None,
) -> Tensor:
    """Map rows `[*, N, F]` and columns `[*, M, G]` to `[*, N, K]`.

    `function(rows, columns, included pairs)` gives `K` numbers for each row of a block, and zeros
    for a row without pairs. Where looking is free, it is spared most of the padding.
    """
    with without_autocast(rows):
        if not is_eager() or not row_mask.numel():
            pairs = row_mask.unsqueeze(-1) & column_mask.unsqueeze(-2)
            pairs = pairs if pair_mask is None else pairs & pair_mask
            return function(_whole(rows), _whole(columns), pairs)
        leading, count = row_mask.shape[:-1], math.prod(row_mask.shape[:-1])
        per_sample = max(1, row_mask.shape[-1] * column_mask.shape[-1])
        budget = _PAIRS_ON_CPU if rows.is_cpu else _PAIRS_ELSEWHERE
        is_large = count * per_sample > _MOST_PAIRS_KEPT and is_eager_in_reverse_mode()
        groups = [
            t.reshape(count, *t.shape[len(leading) :]).split(max(1, budget // per_sample))
            for t in (rows, row_mask, columns, column_mask, pair_mask)
            if t is not None
        ]
        parts = [_reduce_group(function, budget, is_large, *g) for g in zip(*groups, strict=True)]
        return torch.cat(parts).view(*leading, *parts[0].shape[1:])


def _whole(features: Tensor) -> Side:
    positions = torch.arange(features.shape[-2], device=features.device)
    return Side(features, positions.expand(features.shape[:-1]))


def _trimmed(features: Tensor, mask: Tensor) -> tuple[Side, Tensor]:
    """The included items first and in order, as far as the longest sample needs."""
    if not is_free_to_read(mask):
        return _whole(features), mask
    order = mask.logical_not().argsort(stable=True, dim=1)[:, : int(mask.sum(1).max())]
    chosen = features.gather(1, order.unsqueeze(2).expand(-1, -1, features.shape[2]))
    return Side(chosen, order), mask.gather(1, order)


def _reduce_group(
    function: PerRow,
    budget: int,
    is_recomputed: bool,
    row_features: Tensor,
    row_mask: Tensor,
    column_features: Tensor,
    column_mask: Tensor,
    pair_mask: Tensor | None = None,
) -> Tensor:
    rows, row_mask = _trimmed(row_features, row_mask)
    columns, column_mask = _trimmed(column_features, column_mask)

    def reduce_block(features: Tensor, positions: Tensor, mask: Tensor, others: Tensor) -> Tensor:
        pairs = mask.unsqueeze(2) & column_mask.unsqueeze(1)
        if pair_mask is not None:
            lines = pair_mask.gather(1, positions.unsqueeze(2).expand(-1, -1, pair_mask.shape[2]))
            pairs = pairs & lines.gather(2, columns.positions.unsqueeze(1).expand_as(pairs))
        return function(Side(features, positions), Side(others, columns.positions), pairs)

    height = max(1, budget // max(1, column_mask.numel()))
    blocks = zip(*(t.split(height, 1) for t in (*rows, row_mask)), strict=True)
    run: Any = partial(_Recomputed.apply, reduce_block) if is_recomputed else reduce_block
    found = torch.cat([run(*block, columns.features) for block in blocks], 1)
    result = found.new_zeros(*row_features.shape[:2], found.shape[2])
    return result.scatter(1, rows.positions.unsqueeze(2).expand_as(found), found)


class _Recomputed(torch.autograd.Function):
    """A checkpoint of one block. torch's own would import the compiler, and keep its graph."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast(grad):
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            result = ctx.function(*inputs)
        wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph))
        return None, *[next(found) if need else None for need in needs]
