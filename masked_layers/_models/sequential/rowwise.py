"""Layers that take `[N, *, C]`, transformers among them, on the included rows if that pays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._core.runtime import has_hooks, is_eager_in_reverse_mode, is_free_to_read
from ..._functional.costs import costs_on
from ..._functional.grouped_attention import Plan, attend_rows, plan_attention
from ..._functional.rows import Rows
from ..._kernels.primitives.fill import fill
from .kinds import ATTENTION, is_pointwise, is_stock


def is_rowwise(layer: nn.Module, is_last: bool) -> bool:
    """Whether it takes the channels last here. Otherwise a Linear runs along the last axis."""
    if is_stock(layer, (nn.LayerNorm, nn.RMSNorm)):
        return is_last and len(layer.normalized_shape) == 1  # type: ignore[arg-type]
    return is_stock(layer, ATTENTION) or (is_last and is_stock(layer, nn.Linear))


def run_rowwise(layers: Sequence[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
    """For `x` `[N, *, C]` and a mask `[N, *]`. Excluded outputs are 0."""
    if x.ndim != 3 and any(isinstance(layer, ATTENTION) for layer in layers):
        raise ValueError(f"Attention needs one axis of positions here, got {list(x.shape[1:-1])}.")
    mask = mask.expand(x.shape[:-1])
    if not _pays(layers, x, mask):
        for layer in layers:
            x = (
                _attend(layer, fill(x, mask), mask)
                if isinstance(layer, ATTENTION)
                else layer(x if layer is not layers[0] else fill(x, mask))
            )
        return fill(x, mask)
    rows = Rows.of(mask, x.device)
    packed, packing = rows.pack(x.reshape(-1, x.shape[-1])), _Packing(mask)
    for layer in layers:
        packed = packing.run(layer, packed)
    return rows.unpack(packed).view(*mask.shape, -1)


def _pays(layers: Sequence[nn.Module], x: Tensor, mask: Tensor) -> bool:
    if not (is_free_to_read(mask) and is_eager_in_reverse_mode() and all(map(_can_pack, layers))):
        return False
    costs, included = costs_on(x.device), int(mask.count_nonzero())
    weights = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    saved = (mask.numel() - included) * weights
    return included > 0 and saved > (4 + 4 * len(layers)) * costs.call + costs.move * x.numel()


def _can_pack(layer: nn.Module) -> bool:
    """A hook must see the padded batch, and a subclass may do anything."""
    for part in layer.modules():
        known = (*ATTENTION, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.ModuleList)
        if has_hooks(part) or not (is_stock(part, known) or is_pointwise(part)):
            return False
        if isinstance(part, nn.MultiheadAttention) and (
            part.in_proj_weight is None or part.bias_k is not None or part.add_zero_attn
        ):
            return False
    return not any(nn.parameter.is_lazy(parameter) for parameter in layer.parameters())


def _attend(layer: Any, x: Tensor, mask: Tensor) -> Tensor:
    """torch's own forward, with the mask that it wants. An empty sample would give NaN."""
    if isinstance(layer, nn.TransformerEncoder) and not has_hooks(layer):
        for part in layer.layers:
            x = _attend(part, x, mask)
        return x if layer.norm is None else layer.norm(x)
    hidden = ~mask & mask.any(1, keepdim=True)
    attention = next(part for part in layer.modules() if isinstance(part, nn.MultiheadAttention))
    x = x if attention.batch_first else x.transpose(0, 1)
    if layer is attention:
        y = layer(x, x, x, key_padding_mask=hidden, need_weights=False)[0]
    elif isinstance(layer, nn.TransformerEncoder):  # whose nested tensors need right padding
        y = layer(
            x,
            mask=hidden.new_zeros(mask.shape[1], mask.shape[1]),
            src_key_padding_mask=hidden,
            is_causal=False,
        )
    else:
        y = layer(x, src_key_padding_mask=hidden)
    return y if attention.batch_first else y.transpose(0, 1)


class _Packing:
    """Runs layers on the included rows `[T, C]`."""

    def __init__(self, mask: Tensor) -> None:
        self._lengths = mask.flatten(1).sum(1).tolist() if mask.ndim > 1 else []
        self._plans: dict[int, Plan] = {}

    def run(self, layer: Any, x: Tensor) -> Tensor:
        if isinstance(layer, nn.TransformerEncoder):
            for part in layer.layers:
                x = self.run(part, x)
            return x if layer.norm is None else layer.norm(x)
        if isinstance(layer, nn.TransformerEncoderLayer):
            return self._encode(layer, x)
        return self._attend(layer, x) if isinstance(layer, nn.MultiheadAttention) else layer(x)

    def _encode(self, layer: Any, x: Tensor) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return layer.dropout1(self._attend(layer.self_attn, x))

        def feed_forward(x: Tensor) -> Tensor:
            return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

        if layer.norm_first:
            x = x + attend(layer.norm1(x))
            return x + feed_forward(layer.norm2(x))
        x = layer.norm1(x + attend(x))
        return layer.norm2(x + feed_forward(x))

    def _attend(self, layer: Any, x: Tensor) -> Tensor:
        if (width := layer.embed_dim) not in self._plans:
            rows = torch.arange(len(x), device="cpu").split(self._lengths)
            self._plans[width] = plan_attention(rows, rows, len(x), width, x.device)
        projected = F.linear(x, layer.in_proj_weight, layer.in_proj_bias)
        query, key, value = projected.view(len(x), 3, layer.num_heads, -1).unbind(1)
        dropout = layer.dropout * layer.training
        y = attend_rows(self._plans[width], query, key, value, None, False, dropout_p=dropout)
        return layer.out_proj(y.flatten(1))
