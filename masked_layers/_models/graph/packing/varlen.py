"""Attention on packed rows as they are, which torch has for CUDA in half precision."""

from typing import Any

import torch
from torch import Tensor

from ...._core.tracing import name_of
from ..trace import Slot, Step
from ..values import Call, Value
from .packings import Packing
from .values import Unpadded, packing_for, rows_of


def has_a_kernel(x: Slot) -> bool:
    return x.device.type == "cuda" and x.dtype in (torch.float16, torch.bfloat16)


def takes(step: Step) -> bool:
    """What else the kernel asks of the device and the heads, the check finds out."""
    if name_of(step.op) != "scaled_dot_product_attention":
        return False
    query, key, value, mask, dropout, is_causal, *_ = step.arguments.values()
    is_plain = all(x.shape[0] == 1 and x.ragged() == [2] for x in (query, key, value))
    is_aligned = not is_causal or query.shape[2] == key.shape[2]  # its window ends at the last key
    return is_plain and is_aligned and mask is None and not dropout and has_a_kernel(query)


def _attend(rows: list[Tensor], queries: Packing, keys: Packing, options: dict[str, Any]) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # which an older torch lacks

    query, key, value = (x[0].transpose(0, 1).contiguous() for x in rows)
    longest = max(queries.counts), max(keys.counts)
    y: Any = varlen_attn(query, key, value, queries.starts, keys.starts, *longest, **options)
    return y.transpose(0, 1)[None]


def attend(call: Call) -> list[Value]:
    batch, (query, key, value, _, _, is_causal, scale, is_grouped) = (
        call.batch,
        call.arguments.values(),
    )
    options = {
        "scale": scale,
        "window_size": (-1, 0 if is_causal else -1),
        "enable_gqa": is_grouped,
    }
    rows = [rows_of(x, x.slot) for x in (query, key, value)]
    y = batch.call(
        _attend, rows, packing_for(batch, query.slot), packing_for(batch, key.slot), options
    )
    return [Unpadded(batch, call.out, rows=y)]
