"""Attention without its padding: on views of each sequence, or else on gathered groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .boxes import Box, crop, place
from .costs import costs_on
from .grouped_attention import Plan, attend_rows, plan_attention, restricted


class Spans(NamedTuple):
    """Each sequence as its box in `[N, L]` and in `[N, S]`."""

    queries: list[Box]
    keys: list[Box]
    cost: float


def _box(rows: Tensor, length: int) -> Box | None:
    """None if the sequence has a hole."""
    (sample, start), count = divmod(int(rows[0]), length), len(rows)
    is_whole = int(rows[-1]) - int(rows[0]) == count - 1
    return (slice(sample, sample + 1), slice(start, start + count)) if is_whole else None


def plan_batch(
    own: Sequence[Tensor], theirs: Sequence[Tensor], query: Tensor, key: Tensor, bias: Tensor | None
) -> Plan | Spans | None:
    """The cheaper way for sequences given as their rows, or None if none has a query and a key."""
    (count, heads, length, features), costs = query.shape, costs_on(query.device)
    width = heads * features
    if not (pairs := [(q, k) for q, k in zip(own, theirs, strict=True) if len(q) and len(k)]):
        return None
    groups = plan_attention(own, theirs, count * length, width, query.device, bias is not None)
    products = sum(2 * len(q) * len(k) for q, k in pairs)
    cost = len(pairs) * costs.call + width * (products + costs.move * count * length)
    if costs.most_groups or cost >= groups.cost or (bias is not None and bias.requires_grad):
        return groups
    queries: list[Any] = [_box(q, length) for q, _ in pairs]
    keys: list[Any] = [_box(k, key.shape[2]) for _, k in pairs]
    return groups if None in queries or None in keys else Spans(queries, keys, cost)


def attend_batch(
    plan: Plan | Spans,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    """For `[N, H, L, E]`. The result lies in memory as `[N, L, H, V]`, which a projection wants."""
    count = len(query)
    bias = None if bias is None else bias[(None,) * (4 - bias.ndim)].expand(count, -1, -1, -1)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(plan, Plan):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        y = attend_rows(plan, q, k, v, bias, is_causal, **options)
        return y.unflatten(0, (count, -1)).transpose(1, 2)
    parts, cropped = [], (crop(q, plan.queries), crop(k, plan.keys), crop(v, plan.keys))
    for rows, columns, *inputs in zip(plan.queries, plan.keys, *cropped, strict=True):
        own = None
        if bias is not None:
            own = bias.expand(-1, -1, q.shape[1], k.shape[1])[rows[0], :, rows[1], columns[1]]
        if own is not None and is_causal:  # torch takes only one of the two
            own = restricted(own, query.new_ones(own.shape[2:], dtype=torch.bool).tril())
        a, b, c = (x.transpose(1, 2) for x in inputs)
        y = F.scaled_dot_product_attention(
            a, b, c, own, is_causal=is_causal and own is None, **options
        )
        parts.append(y.transpose(1, 2))
    return place((*q.shape[:3], v.shape[3]), plan.queries, parts).transpose(1, 2)
