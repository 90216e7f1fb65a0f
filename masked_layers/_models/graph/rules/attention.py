"""Attention. Its rewrite has given each operand four axes, and dropped a mask that says nothing."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import broadcast, is_ragged, rule, same
from ..sizes import Expr, apply
from ..values import Call, Data, Value
from .windows import folded, unfolded


def _attended(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *__: Any) -> Any:
    if is_ragged(query.shape[1], key.shape[1], query.shape[3], key.shape[3]):
        return NotImplemented
    count = same(query.shape[0], key.shape[0], value.shape[0])
    pairs = [count, query.shape[1], query.shape[2], same(key.shape[2], value.shape[2])]
    broadcast(pairs, () if mask is None else mask.shape)
    return [*pairs[:3], value.shape[3]]


def _allowed(call: Call, query: Value, key: Value, mask: Value | None, is_causal: bool) -> Data:
    """With the padded keys shut out. A padded query keeps some key, so that no kernel gives NaN."""
    batch, (count, _, rows, _), keys = call.batch, query.shape, key.shape[2]
    allowed = batch.mask((1, 1, 1, keys))
    if is_causal and allowed is not None:
        allowed = allowed & (batch.steps(keys) <= batch.steps(rows, 1))
    if mask is not None:
        example = (*query.slot.example[:3], key.slot.example[2])
        mask = mask.towards((*query.shape[:3], keys), example)
        own = mask.filled(mask.slot.dtype == torch.bool, may_share=True).batched()
        if allowed is None:
            allowed = own
        elif mask.slot.dtype == torch.bool:
            allowed = own & allowed
        else:
            allowed = batch.call(torch.where, allowed, own, -math.inf)
    if allowed is None:
        return None
    if mask is None and batch.is_portable:  # ONNX searches the scores for NaN under a bool mask
        allowed = batch.call(torch.where, allowed, 0.0, -math.inf).to(query.slot.dtype)
    return allowed.expand(-1, batch.width(count), -1, -1, -1).flatten(0, 1)


@rule("scaled_dot_product_attention", _attended)
def _attend(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Any,
    dropout: float,
    is_causal: bool,
    *_: Any,
) -> list[Value]:
    count, keys = call.out.shape[0], key.shape[2]
    query, key = query.fitted(0, count), key.fitted(0, count)
    value = value.fitted(0, count).fitted(2, keys)
    query = query.tamed(call.needs_grad and not query.repeats_itself)
    key, value = (x if x.repeats_itself else x.filled(0) for x in (key, value))
    # No included query of a causal call reaches a padded key, unless there are more queries.
    is_enough = not isinstance(keys, Expr) or apply("le", query.shape[2], keys) is True
    is_flagged = is_causal and (is_enough or call.batch.is_full)
    allowed = None if is_flagged else _allowed(call, query, key, mask, is_causal)
    y = call.run(folded(query), folded(key), folded(value), allowed, dropout, is_flagged)
    return call.give(unfolded(call, y, count), is_batched=True, is_tame=query.is_tame)
