"""Reductions, scans, softmax and sorting. Along a padded axis, the padding is made neutral."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import worst_value
from ...._core.tracing import name_of, schema_of
from ..registry import RULES, Rule, axes_of, is_ragged, operators
from ..sizes import Expr
from ..values import Call, Value

_LOWEST, _HIGHEST = "lowest", "highest"
_NEUTRAL: dict[str, Any] = {
    "sum.dim_IntList nansum mean.dim cumsum.default any.dim any.dims linalg_vector_norm": 0,
    "cummax.default cummin.default logcumsumexp.default": 0,  # a scan never looks ahead
    "prod.dim_int cumprod.default all.dim all.dims": 1,
    "amax max.dim argmax logsumexp.default softmax.int log_softmax.int": _LOWEST,
    "amin min.dim argmin sort.stable": _HIGHEST,
    # These have rewrites for a padded axis, or else run on each sample.
    "var.correction std.correction glu flip topk kthvalue.default median.dim nanmedian.dim": None,
    "mode.default _fft_r2c _fft_c2r _fft_c2c": None,
}
NEUTRAL = {op: value for names, value in _NEUTRAL.items() for op in operators(names)}
_EXTREMES = ("amax", "amin", "max", "min", "argmax", "argmin")
_ADDING = ("sum", "mean", "cumsum")
_SMOOTH = (*_ADDING, "amax", "amin", "max", "min", "softmax", "log_softmax", "glu", "flip", "topk")


def dim_argument(op: Any) -> str:
    return "dims" if name_of(op) == "flip" else "dim"


def _shape_for(op: Any) -> Any:
    names = [argument.name for argument in schema_of(op).arguments]

    def shape(example: Any, x: Tensor, *rest: Any) -> Any:
        arguments = dict(zip(names[1:], rest, strict=True))
        axes = axes_of(arguments[dim_argument(op)], x.ndim)
        is_neutral = NEUTRAL[op] is not None and arguments.get("ord", 1) > 0
        if is_ragged(*[x.shape[axis] for axis in axes]) and not is_neutral:
            return NotImplemented
        if name_of(op) in _EXTREMES and any(x.shape[axis] < 1 for axis in axes):
            return NotImplemented  # torch raises, so a sample that is empty there is not served
        example = example if isinstance(example, Tensor) else example[0]
        if example.ndim < x.ndim:
            return [size for axis, size in enumerate(x.shape) if axis not in axes]
        is_kept = "keepdim" not in arguments
        return [
            size if axis not in axes or (is_kept and is_ragged(size)) else example.shape[axis]
            for axis, size in enumerate(x.shape)
        ]

    return shape


def _neutral(call: Call, x: Value) -> float:
    value, is_down = NEUTRAL[call.op], call.arguments.get("descending")
    if value in (_LOWEST, _HIGHEST):
        return worst_value(x.slot.dtype, value == _LOWEST or bool(is_down))
    return value


def _sort(x: Tensor, mask: Tensor | None, dim: int, is_down: bool) -> Any:
    """The padding stays last. ONNX has no stable sort, but the CPU's and its own are stable."""
    if mask is not None and x.is_floating_point() and not is_down:  # NaN comes after infinity
        x = x.where(mask | ~x.isnan().any(), math.nan)
    return x.sort(dim, is_down) if x.is_cpu else x.sort(stable=True, dim=dim, descending=is_down)


def _along(call: Call, x: Value, *_: Any) -> list[Value]:
    name = dim_argument(call.op)
    axes = axes_of(call.arguments[name], x.rank)
    count = math.prod(x.shape[axis] for axis in axes)
    is_across = x.is_padded and any(isinstance(x.shape[axis], Expr) for axis in axes)
    if is_across:
        x = x.filled(_neutral(call, x))
    elif call.needs_grad:
        x = (
            x.tamed(call.name not in _ADDING)
            if call.name in _SMOOTH
            else x.filled(1, may_share=True)
        )
    data, dims = (x.data, [*map(x.axis, axes)]) if x.rank else (x.data.unsqueeze(-1), [-1])
    dim = dims[0] if isinstance(call.arguments[name], int) else dims
    if call.name == "mean" and is_across:
        work = torch.promote_types(call.out.dtype, torch.float32)
        total = data.sum(dim, call.arguments["keepdim"], dtype=work)
        y = (total / call.batch.each(count, len(call.out.shape))).to(call.out.dtype)
    elif call.name == "sort":
        mask = call.batch.mask(x.shape) if is_across else None
        y = call.batch.call(_sort, data, mask, dim, call.arguments["descending"])
    else:
        y = call.run(data, **{name: dim})
    is_tame = x.is_tame and call.name in (_ADDING if is_across else _SMOOTH)
    results = call.give(y, is_batched=x.is_batched, is_tame=is_tame)
    if x.rank:
        return results
    return [
        own.like(own.data.reshape(call.widths(x.is_batched)), is_batched=x.is_batched, is_tame=True)
        for own in results
    ]


RULES.update({op: Rule(_shape_for(op), _along, ()) for op in NEUTRAL})
