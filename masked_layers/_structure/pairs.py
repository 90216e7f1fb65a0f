"""Reducing over all pairs of two sets, a block at a time, so that memory stays linear."""

import math
from collections.abc import Callable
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
        return _whole(features), mask.clone()  # backward may read it, after the user changed it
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

    def reduce_block(
        part: slice, features: Tensor, others: Tensor, pair_mask: Tensor | None
    ) -> Tensor:
        pairs, positions = row_mask[:, part, None] & column_mask[:, None], rows.positions[:, part]
        if pair_mask is not None:
            lines = pair_mask.gather(1, positions.unsqueeze(2).expand(-1, -1, pair_mask.shape[2]))
            pairs = pairs & lines.gather(2, columns.positions.unsqueeze(1).expand_as(pairs))
        return function(Side(features, positions), Side(others, columns.positions), pairs)

    height = max(1, budget // max(1, column_mask.numel()))
    parts = [slice(start, start + height) for start in range(0, max(1, row_mask.shape[1]), height)]
    if is_recomputed:
        found = _Recomputed.apply(reduce_block, parts, rows.features, columns.features, pair_mask)
    else:
        found = torch.cat(
            [reduce_block(p, rows.features[:, p], columns.features, pair_mask) for p in parts], 1
        )
    result = found.new_zeros(*row_features.shape[:2], found.shape[2])
    return result.scatter(1, rows.positions.unsqueeze(2).expand_as(found), found)


class _Recomputed(torch.autograd.Function):
    """Keeps nothing of a block, not even a small result, which would fragment the heap."""

    @staticmethod
    def forward(
        ctx: Any,
        function: Callable[..., Tensor],
        parts: list[slice],
        rows: Tensor,
        columns: Tensor,
        pair_mask: Tensor | None,
    ) -> Tensor:
        ctx.function, ctx.parts = function, parts
        ctx.save_for_backward(rows, columns, pair_mask)  # so that autograd sees a change to it
        for part in parts:
            found = function(part, rows[:, part], columns, pair_mask)
            if part is parts[0]:
                result = found.new_empty(*rows.shape[:2], found.shape[2])
            result[:, part] = found
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, columns, pair_mask), create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        grad_rows, grad_columns = grad.new_zeros(rows.shape), grad.new_zeros(columns.shape)
        for part in ctx.parts:
            with torch.enable_grad(), without_autocast(grad):
                inputs = [t.clone().requires_grad_() for t in (rows[:, part], columns)]
                result = ctx.function(part, *inputs, pair_mask)
            found = torch.autograd.grad(result, inputs, grad[:, part], create_graph=create_graph)
            grad_rows[:, part] = found[0]
            grad_columns += found[1]
        return None, None, grad_rows, grad_columns, None
