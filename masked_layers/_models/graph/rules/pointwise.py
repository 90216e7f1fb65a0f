"""Operators that treat each entry by itself, and those that make entries of nothing."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...._core.tracing import Operator, name_of
from ..registry import RULES, Rule, as_first, broadcast, operators, rule
from ..sizes import Expr
from ..trace import Step
from ..values import Call, Value, is_moderate

aten = torch.ops.aten


def _packets(*groups: tuple[Any, ...]) -> frozenset[Any]:
    return frozenset(op for group in groups for op in group)


# In backward, the padding gets a gradient of 0. These sets say when a product with that stays 0.
# An operator that is in none of them gets ones in its operands' padding, which is always safe.

# Their gradient is no product with an operand, so whatever the padding holds does no harm.
_PLAIN = _packets(
    (aten.add, aten.sub, aten.rsub, aten.neg),
    (aten.where, aten.nan_to_num),
    (aten.clone, aten.contiguous, aten.detach, aten._to_copy),
    (aten.maximum, aten.minimum, aten.fmax, aten.fmin),
    (aten.clamp, aten.clamp_min, aten.clamp_max, aten.relu, aten.relu6, aten.hardtanh),
    (aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign),
)
# They and their slopes are finite wherever their operands are.
_SMOOTH = _packets(
    (aten.mul, aten.square, aten.addcmul, aten.lerp, aten.abs),
    (aten.gelu, aten.silu, aten.mish, aten.elu, aten.selu, aten.celu, aten.leaky_relu),
    (aten.softplus, aten.hardswish, aten.hardsigmoid, aten.log_sigmoid),
    (aten.hardshrink, aten.softshrink, aten.threshold),
    (aten.tanh, aten.sigmoid, aten.sin, aten.cos, aten.atan, aten.erf),
)
# From ones in the padding, they make moderate values there.
_FINITE_AT_ONE = _packets(
    (aten.div, aten.reciprocal, aten.pow, aten.sqrt, aten.rsqrt),
    (aten.exp, aten.expm1, aten.log, aten.log2, aten.log10, aten.log1p),
)
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}  # which raise on a whole 0
_UNTAGGED = "contiguous detach _to_copy floor_divide hardswish log_sigmoid complex polar rsub"
_UNTAGGED += " where.self isclose __lshift__ __rshift__ _conj_physical round leaky_relu"
# They return no tensor, draw numbers, or take an operand that cannot have a batch axis.
_NOT_POINTWISE = {"equal", "rrelu", "masked_fill", "positive", "mvlgamma"}
SCALARS = ("self", "other", "exponent", "min", "max")


def _shape(_: Any, *operands: Any) -> list[Any]:
    return broadcast(*[x.shape for x in operands if isinstance(x, Tensor)])


def _prepared(call: Call, x: Value, is_last: bool) -> Value:
    is_integer = not (call.out.dtype.is_floating_point or call.out.dtype.is_complex)
    if call.op.overloadpacket in _DIVISIONS and is_last and is_integer:
        return x.filled(1, may_share=True)
    if not call.needs_grad or call.op.overloadpacket in _PLAIN:
        return x
    return x.tamed() if _is_smooth(call) else x.filled(1, may_share=True)


def _is_smooth(call: Call) -> bool:
    if call.name == "div":
        return not getattr(call.arguments["other"], "is_padded", False)
    return call.op.overloadpacket in _SMOOTH or call.arguments.get("exponent") in (2, 3)


def _is_tame(call: Call, given: list[Value]) -> bool:
    numbers = call.arguments.values()
    if not (all(x.is_tame for x in given) and all(map(is_moderate, numbers))):
        return False
    if call.op.overloadpacket in _PLAIN:  # a choice may put a large constant into the padding
        return call.name != "where" or all(
            x.is_padded or (x.slot.formula is not None and is_moderate(x.slot.formula))
            for x in given[1:]
        )
    if _is_smooth(call):
        return call.name != "pow" and sum(x.is_padded and x.slot.needs_grad for x in given) < 2
    return call.needs_grad and call.op.overloadpacket in _FINITE_AT_ONE


def _promoted(call: Call, values: list[Value]) -> torch.dtype:
    """The dtype in which torch combines them, where scalar tensors count for less."""
    like = [torch.empty([1] * min(x.rank, 1), dtype=x.slot.dtype, device="meta") for x in values]
    dtype = functools.reduce(
        lambda a, b: a.to(torch.result_type(a, b)), sorted(like, key=Tensor.dim)[::-1]
    ).dtype
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def pointwise(call: Call, *_: Any) -> list[Value]:
    out, names = call.out, [n for n, x in call.arguments.items() if isinstance(x, Value)]
    given = [
        _prepared(call, call.arguments[name].towards(out.shape, out.example), name == "other")
        for name in names
    ]
    data = {name: x.with_rank(len(out.shape)) for name, x in zip(names, given, strict=True)}
    combined = {name: x for name, x in zip(names, given, strict=True) if name != "condition"}
    # With its batch axis, a scalar tensor would raise the others' dtype.
    is_mixed = len({x.slot.dtype for x in combined.values()}) > 1
    is_mixed &= any(x.is_batched and not x.rank for x in combined.values())
    for name, x in combined.items() if is_mixed else ():
        if not x.rank:
            data[name] = data[name].to(_promoted(call, list(combined.values())))
    if "memory_format" in call.arguments:  # the sample's formats do not fit a batch's rank
        data["memory_format"] = torch.contiguous_format if call.name == "contiguous" else None
    y = call.run(**data)
    y = y.to(out.dtype) if is_mixed else y
    return call.give(y, is_batched=any(x.is_batched for x in given), is_tame=_is_tame(call, given))


POINTWISE = Rule(_shape, pointwise, ())
RULES.update(dict.fromkeys(operators(_UNTAGGED), POINTWISE))


def is_pointwise(op: Operator) -> bool:
    is_tagged = torch.Tag.pointwise in op.tags and name_of(op) not in _NOT_POINTWISE
    return RULES.get(op, POINTWISE if is_tagged else None) is POINTWISE


def draws(step: Step) -> bool:
    """Of an operator that can: whether this call draws random numbers."""
    rate = next((step.arguments[n] for n in ("dropout_p", "dropout") if n in step.arguments), 1)
    return bool(rate) and step.arguments.get("train", True)


@rule("dropout bernoulli.default", as_first)
def _draw_for_each(call: Call, x: Value, *_: Any) -> list[Value]:
    x = x.filled(0) if call.name == "bernoulli" else x
    return call.give(call.run(x.batched()), is_batched=True, is_tame=x.is_tame)


@rule("rand.default randn.default", lambda _, size, *__: size, "size")
def _draw(call: Call, *_: Any) -> list[Value]:
    return call.give(call.run(size=call.widths(is_batched=True)), is_batched=True, is_tame=True)


@rule("randint.low", lambda _, low, high, size, *__: size, "size")
def _draw_integers(call: Call, *_: Any) -> list[Value]:
    return _draw(call)


@rule("full.default", lambda _, size, *__: size, "size fill_value")
def _full(call: Call, size: Any, value: Any, *_: Any) -> list[Value]:
    if not isinstance(value, Expr):
        return call.give(
            call.run(call.widths(is_batched=False)), is_batched=False, is_tame=is_moderate(value)
        )
    each = call.batch.each(value, len(size)).to(call.out.dtype)
    return call.give(each.expand(call.widths(is_batched=True)), is_batched=True, is_tame=True)


@rule("arange.default", lambda _, end, *__: [end], "end")
def _arange(call: Call, end: Any, *_: Any) -> list[Value]:
    return call.give(call.batch.steps(end).to(call.out.dtype), is_batched=False, is_tame=True)
