"""Attention, which gets the keys' mask in addition to any that the model gives it."""

import inspect
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...sliding.spans import beside
from ..call import Call, Labelled
from ..layout import ApartError, Layout, MixingError, UnsureError
from ..registry import rule, taking_sizes
from ..skipping import attend_by_length

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _stays_within(call: Call, query: Tensor, key: Tensor) -> bool:
    """Whether no included query of a causal call can reach a key in the padding."""
    own, theirs = (call.layout(x).lengths(x.ndim - 2, x.shape) for x in (query, key))
    if own is None or theirs is None or call.layout(key).present is not None:
        return False
    return all(a <= b for a, b in zip(own.each, theirs.each, strict=True))


def _attending(f: Any, x: Tensor) -> Any:
    heads = x.mT.unflatten(2, (2, 2)).transpose(1, 2)
    bias = (x.mT @ x)[:, None]
    return (
        f(heads, heads, heads),
        f(heads, heads, heads, is_causal=True),
        f(heads, heads, heads, bias),
    )


@rule("F.scaled_dot_product_attention", _attending)
@taking_sizes
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    def labels(x: Tensor, *last: str) -> list[Hashable]:
        leading: list[Hashable] = [*range(-x.ndim, -2)]
        if options.get("enable_gqa") and last[0] == "key":
            leading[-1] = "group"
        return [*leading, *last][-x.ndim :]

    if call.varies(options.get("scale")):
        raise ApartError("its scale is made of a padded size")
    operands: list[Labelled] = [
        (query, labels(query, "query", "feature")),
        (key, labels(key, "key", "feature")),
        (value, labels(value, "key", "value")),
    ]
    operands += [] if attn_mask is None else [(attn_mask, labels(attn_mask, "query", "key"))]
    leading = [*range(-max(x.ndim for x, _ in operands), -2)]
    scores = call.meet(operands, [*leading, "query", "key", "feature"])
    layout = call.meet(
        operands[::2] if attn_mask is None else operands, [*leading, "query", "value"]
    )
    layout = layout._replace(
        present=call.layout(query).present if query.ndim == len(leading) + 2 else None
    )
    if scores.has_batch_in([len(leading) + 1]):
        raise MixingError("it attends over the samples")
    if scores.padded([len(leading) + 2]):
        raise ApartError("its features are padded")
    if (
        y := attend_by_length(call, query, key, value, attn_mask, dropout_p, is_causal, options)
    ) is not None:
        return call.give(y, layout)
    keys = call.mask(key, [key.ndim - 2])
    if keys is None:
        return call.give(call.run(), layout)
    inputs = [call.filled(x) if call.layout(x).batch() else x for x in (query, key, value)]
    if is_causal and attn_mask is None and _stays_within(call, query, key):
        return call.give(call.function(*inputs, None, dropout_p, True, **options), layout)
    allowed = beside(keys.any(-1, True).mT, key)
    if allowed.shape[-3:-2] not in ((), (1,), query.shape[-3:-2]):
        raise ApartError("its grouped heads have other masks")
    if is_causal:
        allowed = allowed & allowed.new_ones(query.shape[-2], key.shape[-2]).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        allowed = allowed & attn_mask
    elif attn_mask is not None:
        allowed = torch.where(allowed, attn_mask, -math.inf)
    return call.give(call.function(*inputs, allowed, dropout_p, **options), layout)


def _multi_head(f: Any, x: Tensor) -> Any:
    steps, weight = x.permute(2, 0, 1), torch.arange(48.0).sin().view(12, 4).to(x)
    y, weights = f(
        steps, steps, steps, 4, 2, weight, None, None, None, False, 0.0, weight[:4], None
    )
    return y.transpose(0, 1), weights


@rule("F.multi_head_attention_forward", _multi_head)
def multi_head_attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Any:
    given = _MULTI_HEAD.bind(*call.args, **call.kwargs).arguments
    excluded, bias = given.get("key_padding_mask"), given.get("attn_mask")
    if query.ndim != 3 or any(call.layout(x).has_batch_in([0]) for x in (query, key)):
        raise MixingError("it attends over the samples")
    if any(given.get(name) is not None for name in ("static_k", "static_v")):
        raise UnsureError("it is given keys or values that are projected already")
    for x in (query, key, value):
        call.mixes(x, [2])
    operands: list[Labelled] = [(query, "qbe"), (key, "kbf"), (value, "kbg")]
    operands += [] if excluded is None else [(excluded, "bk")]
    if bias is not None:
        operands.append((bias, "hqk"[-bias.ndim :]))
        own, batch = call.layout(bias).batch(), call.layout(query).batch()
        if (
            own
            and batch
            and (own.holds, own.inner) != (batch.holds, batch.inner * given["num_heads"])
        ):
            raise MixingError("its mask has the samples in another order than their heads")
    layout = call.meet(operands, "qbe")._replace(present=call.layout(query).present)
    pairs = call.meet(operands, "bqk" if given.get("average_attn_weights", True) else "bHqk")
    if (keys := call.mask(key, [0])) is not None:
        keys = keys.any(2).expand(key.shape[:2]).T
        hidden = beside(~keys & keys.any(1, True), key)  # an empty sample would give NaN
        like = excluded if excluded is not None else bias
        if like is not None and like.is_floating_point():
            start = like.new_zeros(hidden.shape) if excluded is None else excluded
            given["key_padding_mask"] = start.masked_fill(hidden, -math.inf)
        else:
            given["key_padding_mask"] = hidden if excluded is None else hidden | excluded
    y, weights = call.function(**given)
    if given["bias_k"] is not None or given["add_zero_attn"]:  # more keys, after the padding
        pairs = Layout(is_lost=True)
    return call.give(y, layout), call.give(weights, pairs)
