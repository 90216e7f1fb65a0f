"""Products, norms, attention and RNNs, in the forms that their rules take."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import sizes
from ..formulas import index
from ..registry import broadcast, is_ragged, rewrite, same
from ..traced import is_fixed, slot_of

aten = torch.ops.aten


@rewrite("linear.default")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    is_plain = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    if is_plain and is_fixed(weight, bias) and not is_ragged(x.shape[-1]):
        return NotImplemented
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rewrite("matmul.default")
def _matmul(a: Tensor, b: Tensor) -> Any:
    if b.ndim == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    return (a.unsqueeze(0) @ b).squeeze(-2) if a.ndim == 1 else NotImplemented


rewrite("mm.default bmm.default mv.default dot.default")(torch.matmul)


@rewrite("addmm.default baddbmm.default addmv.default")
def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    if beta == alpha == x.ndim == 1 and a.ndim == b.ndim == 2 and is_fixed(x, b):
        return F.linear(a, b.t(), x)
    y = a @ b if alpha == 1 else a @ b * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


@rewrite("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = torch.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@rewrite("prelu")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    shape = [-1, *[1] * (x.ndim - 2)] if x.ndim > 1 else []
    return torch.where(x > 0, x, x * weight.reshape(shape))


@rewrite("convolution.default")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if bias is None or is_fixed(weight, bias):
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + _by_channel(bias, x)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _standardised(x: Tensor, axes: Any, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, True)
    return (centred * (centred.square().mean(axes, True) + eps).rsqrt()).to(x.dtype)


def _scaled(y: Tensor, weight: Any, bias: Any, are_channels: bool = True) -> Tensor:
    weight, bias = (
        _by_channel(p, y) if are_channels and p is not None else p for p in (weight, bias)
    )
    scaled = y if weight is None else y * weight
    return (scaled if bias is None else scaled + bias).to(y.dtype)


@rewrite("layer_norm")
def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    axes = list(range(-len(shape), 0))
    if is_fixed(weight, bias) and not is_ragged(*shape, *x.shape[axes[0] :]):
        return NotImplemented
    for axis in axes:
        same(x.shape[axis], shape[axis])
    return _scaled(_standardised(x, axes, eps), weight, bias, False)


@rewrite("rms_norm")
def _rms_norm(x: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    if is_fixed(weight) and not is_ragged(*shape, *x.shape[-len(shape) :]):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), True)
    y = wide * (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return _scaled(y, weight, None, False).to(x.dtype)


@rewrite("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    if is_fixed(weight, bias) and not is_ragged(x.shape[1]):
        return NotImplemented
    y = _standardised(x.unflatten(1, (groups, -1)), list(range(2, x.ndim + 1)), eps)
    return _scaled(y.flatten(1, 2), weight, bias)


@rewrite("batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    if is_ragged(x.shape[1]) or not is_fixed(mean, variance):
        raise NotImplementedError("its batch norm has channels or statistics that vary by sample")
    if not options[0] and any(own is not None and slot_of(own).needs_grad for own in (x, weight)):
        # For a batch of one, torch's own backward misreads some layouts on the CPU.
        scale = (variance + options[2]).rsqrt()
        return _scaled(
            x - _by_channel(mean, x), scale if weight is None else scale * weight, bias
        ).to(x.dtype)
    if is_fixed(weight, bias):
        return NotImplemented
    return _scaled(torch.batch_norm(x, None, None, mean, variance, *options), weight, bias)


@rewrite("instance_norm")
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any
) -> Any:
    is_by_sample, momentum, eps = options[:3]
    if not is_by_sample:
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)
    if mean is not None and momentum:
        raise NotImplementedError("its instance norm moves running statistics once for each sample")
    if is_ragged(x.shape[1]):
        return _scaled(_standardised(x, list(range(2, x.ndim)), eps), weight, bias)
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


def _statistics(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor]:
    """A norm's backward reads them, so a gradient of that needs theirs."""
    return x.mean(axes, True), (x.var(axes, correction=0, keepdim=True) + eps).rsqrt()


@rewrite("native_layer_norm")
def _native_layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = torch.layer_norm(x, shape, weight, bias, eps)
    return y, *_statistics(x, list(range(-len(shape), 0)), eps)


@rewrite("native_group_norm")
def _native_group_norm(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    groups, eps = options[-2:]
    each = _statistics(x.reshape(x.shape[0], groups, -1), [2], eps)
    return torch.group_norm(x, groups, weight, bias, eps), *[own.squeeze(2) for own in each]


def _meaning(mask: Tensor) -> str | None:
    """Whether a mask `[*, *, L, S]` is known to be "full" or "causal"."""
    formula, is_bool = slot_of(mask).formula, mask.dtype == torch.bool
    if not isinstance(formula, sizes.Expr):
        return "full" if formula is not None and formula == is_bool else None
    if formula.operation == "where" and not any(
        isinstance(n, sizes.Expr) for n in formula.args[1:]
    ):
        condition, one, other = formula.args
        if max(one, other) == 0 and min(one, other) <= torch.finfo(mask.dtype).min:
            formula = condition if one == 0 else sizes.apply("not", condition)
    return "causal" if formula == sizes.apply("ge", index(2), index(3)) else None


@rewrite("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Any:
    dropout, is_causal, scale, is_grouped = options
    inputs, keywords = (query, key, value), {"scale": scale, "enable_gqa": is_grouped}

    def attend(*given: Any, is_causal: bool = is_causal) -> Tensor:
        given = (*given, dropout, is_causal)
        return F.scaled_dot_product_attention(*given, **keywords)

    leading = broadcast(*[x.shape[: -2 - is_grouped] for x in inputs])
    rank = len(leading) + 2 + is_grouped
    is_normal = rank == 4 and not is_ragged(query.shape[1], key.shape[1])
    if is_normal and all(x.ndim == 4 and x.shape[0] == leading[0] for x in inputs):
        if mask is not None and mask.ndim < 4:
            return attend(*inputs, mask[(None,) * (4 - mask.ndim)])
        if mask is not None and (meaning := _meaning(mask)):
            return attend(*inputs, None, is_causal=is_causal or meaning == "causal")
        if mask is not None and is_causal:
            earlier = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
            mask = mask & earlier if mask.dtype == torch.bool else mask.where(earlier, -math.inf)
            return attend(*inputs, mask, is_causal=False)
        return NotImplemented

    def with_four_axes(x: Tensor) -> Tensor:
        own = x[(None,) * (rank - x.ndim)].shape[len(leading) :]
        return x.expand([*leading, *own]).reshape([math.prod(leading), *[1] * (3 - len(own)), *own])

    y = attend(*map(with_four_axes, inputs), None if mask is None else with_four_axes(mask))
    return y.reshape([*leading, *y.shape[2 - is_grouped :]])


def _recurrent(name: str) -> None:
    run = getattr(torch, name)

    @rewrite(f"{name}.input")
    def batch_first(x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
        if not is_fixed(*weights):
            raise NotImplementedError("the weights of its RNN vary by sample")
        if options[-1]:
            return NotImplemented
        y, *states = run(x.transpose(0, 1), state, weights, *options[:-1], True)
        return y.transpose(0, 1), *states

    @rewrite(f"{name}.data")
    def packed(rows: Tensor, counts: Tensor, state: Any, *options: Any) -> Any:
        y, *states = run(_unpacked(rows, counts), state, *options, False)
        return y.flatten(0, 1), *states


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _recurrent(_name)


# Packing changes nothing for sequences of one length, as a sample alone has.
@rewrite("_pack_padded_sequence.default")
def _pack(x: Tensor, lengths: Tensor, is_batch_first: bool) -> Any:
    x = (x.transpose(0, 1) if is_batch_first else x)[: lengths.amax().item()]
    return x.flatten(0, 1), lengths.new_full([x.shape[0]], x.shape[1])


def _unpacked(rows: Tensor, counts: Tensor) -> Tensor:
    return rows.unflatten(0, (counts.shape[0], counts.amax().item()))


@rewrite("_pad_packed_sequence")
def _unpack(rows: Tensor, counts: Tensor, is_batch_first: bool, value: Any, total: int) -> Any:
    x = _unpacked(rows, counts)
    lengths = counts.new_full([x.shape[1]], x.shape[0])
    if total > 0:
        x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, total - x.shape[0]], value=value)
    return x.transpose(0, 1) if is_batch_first else x, lengths


@rewrite("linalg_solve.default")
def _solve(a: Tensor, b: Tensor, is_left: bool) -> Any:
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    return (
        torch.linalg.solve(a, b[..., None], left=is_left)[..., 0] if is_vector else NotImplemented
    )
