"""Attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.alignment import as_bool, check_device, fits
from .._core.checks import (
    check_flag,
    check_fraction,
    check_integers,
    check_tensor,
    check_values,
    refuse_dtensor,
)
from .._core.dtypes import cast, float_dtype
from .._core.runtime import has_values, is_eager_in_reverse_mode, is_free_to_read
from .._kernels.primitives.fill import fill
from .costs import costs_on
from .grouped_attention import restricted
from .span_attention import attend_batch, plan_batch


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    key_mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    is_causal: bool = False,
    segments: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` of each sample's included queries and keys.

    Args:
        query: `[N, H, L, E]`.
        key, value: `[N, H, S, E]` and `[N, H, S, V]`.
        mask: `[N, L]`, for the queries, and for the keys too unless `key_mask` is given.
        key_mask: `[N, S]`.
        bias: Added to the scores. It broadcasts to `[N, H, L, S]` from the right.
        is_causal: Whether a sample's i-th included query sees only its first i included keys. So
            with other lengths the two are lined up at their starts, as they are in torch.
        segments: Integer ids `[N, L]` of packed sequences, which then see only themselves. A
            negative id marks padding. An accelerator waits once for them, in eager mode.
        dropout_p, scale, enable_gqa: As in torch.

    Returns:
        `[N, H, L, V]`, and 0 for a query that is excluded or has no key.

    Example:
        >>> x = torch.tensor([[[[1.0], [3.0], [torch.nan]]]])
        >>> masked_attention(x * 0, x, x, torch.tensor([[1, 1, 0]])).flatten()
        tensor([2., 2., 0.])
    """
    _check_shapes(query, key, value, enable_gqa)
    check_flag("is_causal", is_causal)
    check_fraction("dropout_p", dropout_p)
    query, key, value = (cast(x, float_dtype(x)) for x in (query, key, value))
    if key_mask is None and mask is not None and key.shape[2] != query.shape[2]:
        raise ValueError(
            f"mask is the keys' too, but there are {query.shape[2]} queries and {key.shape[2]} "
            "keys. For cross-attention, pass key_mask as well."
        )
    is_shared = key_mask is None
    mask = _positions("mask", mask, query)
    key_mask = mask if is_shared else _positions("key_mask", key_mask, key)
    if segments is not None:
        segments = _check_segments(segments, query, key)
        mask, key_mask = (
            segments >= 0 if own is None else own & (segments >= 0) for own in (mask, key_mask)
        )
    if bias is not None:
        bias = _check_bias(bias, query, key)
    options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
    y = _attend(query, key, value, mask, key_mask, bias, is_causal, segments, is_shared, options)
    return cast(y, query.dtype)  # autocast may have run the products in another


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    key_mask: Tensor | None,
    bias: Tensor | None,
    is_causal: bool,
    segments: Tensor | None,
    is_shared: bool,
    options: Any,
) -> Tensor:
    if mask is None and key_mask is None:
        return _unmasked(query, key, value, bias, is_causal, options)
    mask = query.new_ones(query.shape[::2], dtype=torch.bool) if mask is None else mask
    assert key_mask is not None
    may_look = is_free_to_read(mask) or (segments is not None and has_values(mask))
    if may_look and is_eager_in_reverse_mode() and query.numel() and key.numel():
        y = _skipping(query, key, value, mask, key_mask, bias, is_causal, segments, options)
        if y is not None:
            return y
    if is_causal and is_shared and bias is None and segments is None:
        return _causal(query, key, value, mask, options)
    return _dense(query, key, value, mask, key_mask, bias, is_causal, segments, is_shared, options)


def _unmasked(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, options: Any
) -> Tensor:
    if bias is not None and is_causal:  # torch takes only one of the two
        earlier = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        bias, is_causal = restricted(bias, earlier), False
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal, **options)


def _causal(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Any) -> Tensor:
    """With the included positions moved to the front, torch's flag is mask enough."""
    inputs, places = [fill(x, mask[:, None]) for x in (query, key, value)], None
    if not is_free_to_read(mask) or (mask[:, 1:] > mask[:, :-1]).any():
        counts, steps = mask.long().cumsum(1), torch.arange(mask.shape[1], device=mask.device)
        places = torch.where(mask, counts - 1, counts[:, -1:] + steps - counts)
        order = torch.zeros_like(places).scatter(1, places, steps.expand_as(places))
        inputs = [x.gather(2, order[:, None, :, None].expand_as(x)) for x in inputs]
    query, key, value = inputs
    y = F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
    y = y if places is None else y.gather(2, places[:, None, :, None].expand_as(y))
    return fill(y, mask[:, None])


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    key_mask: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    segments: Tensor | None,
    is_shared: bool,
    options: Any,
) -> Tensor:
    """One call on the padded batch. No shape depends on the data."""
    allowed = key_mask[:, None]
    if segments is not None:
        allowed = allowed & (segments[:, :, None] == segments[:, None])
    if is_causal and (is_shared or segments is None):
        ranks, key_ranks = mask.long().cumsum(1), key_mask.long().cumsum(1)
        allowed = allowed & (key_ranks[:, None] <= ranks[:, :, None])
    elif is_causal and segments is not None:
        earlier = (segments[:, :, None] == segments[:, None]).tril()
        ranks, key_ranks = ((earlier & own[:, None]).sum(2) for own in (mask, key_mask))
        allowed = allowed & (key_ranks[:, None] <= ranks[:, :, None])
    # A row with no key may see all of them, so that no kernel gives NaN, and is zeroed afterwards.
    has_keys = allowed.any(2, True)
    is_active = (mask[:, :, None] & has_keys)[:, None]
    opened = (allowed | ~has_keys)[:, None]
    if bias is not None:
        opened = restricted(torch.where(is_active & allowed[:, None], bias, 0), opened)
    is_seen = key_mask if allowed.shape[1] == 1 else (allowed & mask[:, :, None]).any(1)
    is_seen = (is_seen & mask.any(1, True))[:, None]
    inputs = fill(query, is_active), fill(key, is_seen), fill(value, is_seen)
    return fill(F.scaled_dot_product_attention(*inputs, opened, **options), is_active)


def _skipping(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    key_mask: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    segments: Tensor | None,
    options: Any,
) -> Tensor | None:
    """None where the dense call is cheaper."""
    (count, heads, length, features), keys = query.shape, key.shape[2]
    if segments is None and mask.all() and key_mask.all():
        return _unmasked(query, key, value, bias, is_causal, options)
    costs, width = costs_on(query.device), heads * features
    dense = width * count * (2 * length * keys + costs.move * 2 * (length + keys)) + 3 * costs.call
    if dense < 16 * costs.call and segments is None:  # planning alone would take as long
        return None
    if segments is not None:  # in one copy to the host
        stacked = torch.stack([segments, mask.long(), key_mask.long()]).cpu()
        segments, mask, key_mask = stacked[0], stacked[1].bool(), stacked[2].bool()
    own, theirs = (rows_of_sequences(side, segments) for side in (mask, key_mask))
    plan = plan_batch(own, theirs, query, key, bias)
    if plan is None or (plan.cost >= dense and segments is None):
        return None
    return attend_batch(plan, query, key, value, bias, is_causal, **options)


def rows_of_sequences(mask: Tensor, segments: Tensor | None = None) -> list[Tensor]:
    """Each sequence's included positions in the flattened batch."""
    rows = mask.flatten().nonzero()[:, 0]
    if segments is None:
        return list(rows.split(mask.sum(1).tolist()))
    ids = segments.unique(return_inverse=True)[1]
    owners = (ids + torch.arange(len(mask), device="cpu")[:, None] * ids.numel()).flatten()
    names, owners = owners.unique(return_inverse=True)
    owners, order = owners[rows].sort(stable=True)
    return list(rows[order].split(owners.bincount(minlength=len(names)).tolist()))


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    check_flag("enable_gqa", enable_gqa)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_values(name, x)
        refuse_dtensor(name, x, "masked_attention")
        check_device(name, x, query)
        if x.ndim != 4:
            raise ValueError(
                f"{name} must be [N, heads, length, features], got {list(x.shape)}. For one head "
                f"pass {name}[:, None], and merge further leading axes into the heads."
            )
    is_grouped = key.shape[1] == 1 or (enable_gqa and not query.shape[1] % key.shape[1])
    if not (
        key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] == key.shape[1] or is_grouped)
    ):
        raise ValueError(
            f"query [N, H, L, E], key [N, H, S, E] and value [N, H, S, V] must agree, got "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}. For fewer heads of "
            "keys than of queries, pass enable_gqa=True."
        )


def _spanning(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    check_device(name, tensor, x)
    if not fits(tensor.shape, (x.shape[0], x.shape[2])):
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must be [N, length] = "
            f"{[x.shape[0], x.shape[2]]}. A mask over pairs goes in bias=, as 0 and -inf."
        )
    return tensor.expand(x.shape[0], x.shape[2])


def _positions(name: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else _spanning(name, as_bool(mask, name), x)


def _check_segments(segments: Tensor, query: Tensor, key: Tensor) -> Tensor:
    check_integers("segments", segments)
    if query.shape[2] != key.shape[2]:
        raise ValueError(
            f"segments need as many keys as queries, got {key.shape[2]} and {query.shape[2]}."
        )
    return _spanning("segments", segments[None] if segments.ndim == 1 else segments, query).long()


def _check_bias(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    check_tensor("bias", bias)
    check_device("bias", bias, query)
    if not bias.is_floating_point():
        raise TypeError(
            f"bias must be floating, got {bias.dtype}. For a mask over pairs, pass its log()."
        )
    scores = (*query.shape[:3], key.shape[2])
    if bias.ndim > 4 or not fits(bias.shape, scores[4 - bias.ndim :]):
        raise ValueError(f"bias of shape {list(bias.shape)} must broadcast to {list(scores)}.")
    return cast(bias[(None,) * (4 - bias.ndim)], query.dtype)
