"""Attention on sequences of similar length together, each padded to its group's longest only."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from .._core.transfers import send
from .costs import costs_on, group_by_size

_MOST_GROUPS_WITH_A_BIAS = 4  # the gradient of each is a tensor of the whole bias's size


class Group(NamedTuple):
    queries: Tensor  # [G, l], as rows. A spare place repeats the sequence's first.
    keys: Tensor  # [G, s]
    allowed: Tensor | None  # [G, 1, 1, s], unless the sequences have equally many keys
    is_square: bool  # whether each sequence has as many keys as queries


class Plan(NamedTuple):
    groups: list[Group]
    queries: Tensor  # all groups' rows, one after the other
    keys: Tensor
    sources: Tensor  # for each row of the result, its place among those
    idle: Tensor  # the rows of the result that are in no sequence
    cost: float


def plan_attention(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    rows: int,
    width: int,
    device: torch.device,
    has_bias: bool = False,
) -> Plan:
    """For sequences given as their rows, on the CPU. `width` is the features of all heads."""
    costs, sizes = costs_on(device), [(len(q), len(k)) for q, k in zip(queries, keys, strict=True)]
    most = costs.most_groups or (_MOST_GROUPS_WITH_A_BIAS if has_bias else None)
    groups, sources, start, cost = [], torch.full((rows,), -1, device="cpu"), 0, 0.0
    for members in group_by_size(sizes, costs.call / (2 * width), most):
        own, theirs = (
            pad_sequence([side[i] for i in members], True, -1) for side in (queries, keys)
        )
        is_query, is_key = own >= 0, theirs >= 0
        sources[own[is_query]] = start + is_query.flatten().nonzero()[:, 0]
        start += own.numel()
        cost += costs.call + width * (
            2 * own.numel() * theirs.shape[1] + costs.move * 2 * (own.numel() + theirs.numel())
        )
        groups.append(
            Group(
                send(own.where(is_query, own[:, :1]), device),
                send(theirs.where(is_key, theirs[:, :1]), device),
                None if is_key.all() else send(is_key[:, None, None], device),
                all(sizes[i][0] == sizes[i][1] for i in members),
            )
        )
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    all_queries = torch.cat([nothing, *[group.queries.flatten() for group in groups]])
    all_keys = torch.cat([nothing, *[group.keys.flatten() for group in groups]])
    idle = (sources < 0).nonzero()[:, 0]
    cost += 3 * costs.call + costs.move * rows * width
    sources = send(sources.clamp_min(0), device)
    return Plan(groups, all_queries, all_keys, sources, send(idle, device), cost)


def attend_rows(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    """For `[rows, H, E]`. A bias or bool mask is `[N, H, L, S]`, where `N·L` are the rows."""
    heads, parts = query.shape[1], []
    key_counts = [group.keys.numel() for group in plan.groups]
    taken = [
        query.index_select(0, plan.queries).split([group.queries.numel() for group in plan.groups]),
        *[x.index_select(0, plan.keys).split(key_counts) for x in (key, value)],
    ]
    for group, *inputs in zip(plan.groups, *taken, strict=True):
        count, allowed = len(group.queries), group.allowed
        is_flagged = is_causal and bias is None and (allowed is None or group.is_square)
        if is_flagged:  # then no query of a sequence reaches its spare keys
            allowed = None
        elif is_causal:
            earlier = query.new_ones(
                group.queries.shape[1], group.keys.shape[1], dtype=torch.bool
            ).tril()
            allowed = earlier if allowed is None else allowed & earlier
        if bias is not None:
            allowed = restricted(_own_bias(bias, group, len(query), len(key)), allowed)
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in inputs)
        y = F.scaled_dot_product_attention(q, k, v, allowed, is_causal=is_flagged, **options)
        parts.append(y.transpose(1, 2).reshape(-1, heads, y.shape[-1]))
    return torch.cat(parts).index_select(0, plan.sources).index_fill_(0, plan.idle, 0)


def restricted(bias: Tensor, allowed: Tensor | None) -> Tensor:
    if allowed is None:
        return bias
    return bias & allowed if bias.dtype == torch.bool else torch.where(allowed, bias, -math.inf)


def _own_bias(bias: Tensor, group: Group, query_rows: int, key_rows: int) -> Tensor:
    """Its first axis has the batch size, and the others may have size 1."""
    count = len(bias)
    length, keys = query_rows // count, key_rows // count
    indices = (
        group.queries[:, :1, None] // length,
        group.queries[..., None] % length,
        group.keys[:, None] % keys,
    )
    sizes = (count, *bias.shape[2:])
    samples, rows, columns = (
        i if size > 1 else i.flatten()[:1].view(1, 1, 1) * 0
        for i, size in zip(indices, sizes, strict=True)
    )
    return bias[samples, :, rows, columns].movedim(-1, 1)
