"""Tensors whose every entry is a known expression in its indices and the lengths.

The mask of one sample is such a tensor. So a model may ask whether all of it is true, or count it,
and attention can tell that a mask is causal, or excludes nothing.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._core.tracing import name_of
from .registry import axes_of
from .sizes import Expr, apply, evaluate, kind_of, symbol
from .trace import Slot, Step, leaves

_ARITHMETIC = {name: name for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt")}
_ARITHMETIC |= {"ge": "ge", "floor_divide": "floordiv", "minimum": "min", "maximum": "max"}
_ARITHMETIC |= {"clamp_min": "max", "clamp_max": "min", "floor": "pos", "ceil": "pos"}
_ARITHMETIC |= {"round": "pos"}
_LOGIC = {f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "not")}
_EXACT = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
_UNCHANGED = ("clone", "contiguous", "detach")
_PICKING = ("index", "index_select", "gather", "reshape", "amax", "amin", "any", "all", "mean")


@functools.cache
def index(axis: int) -> Expr:
    return symbol(f"index[{axis}]", 0)


def is_uniform(formula: Any) -> bool:
    """Whether it is known, and the same at all indices."""
    return formula is not None and not any(
        own.text.startswith("index[") for own in getattr(formula, "symbols", ())
    )


def _moved(x: Any, places: dict[int, Any]) -> Any:
    if not isinstance(x, Slot):
        return x
    return evaluate(x.formula, {index(axis): place for axis, place in places.items()})


def _broadcast(x: Any, out: Slot) -> Any:
    shape, shift = getattr(x, "shape", ()), len(out.shape) - len(getattr(x, "shape", ()))
    if any(size != 1 and size != out.shape[axis + shift] for axis, size in enumerate(shape)):
        return x.formula if is_uniform(x.formula) else None
    return _moved(x, {a: 0 if size == 1 else index(a + shift) for a, size in enumerate(shape)})


def _whole(number: Any) -> Any:
    """Floats that hold whole numbers are followed as integers, where rounding plays no part."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _pointwise(step: Step, out: Slot, example: Tensor) -> Any:
    name, arguments = name_of(step.op), step.arguments
    given = [value for key, value in arguments.items() if key in ("condition", "self", "other")]
    given += [
        arguments[key] for key in ("min", "max") if name.startswith("clamp_") and key in arguments
    ]
    if not any(isinstance(slot.formula, Expr) for slot in step.operands()):
        return _whole(example[(0,) * example.ndim].item()) if example.numel() else None
    values = [_whole(_broadcast(value, out)) for value in given]
    if None in values or arguments.get("alpha", 1) != 1:
        return None
    kinds = {kind_of(value) for value in values}
    if name == "where":
        return apply("where", *values)
    if name in ("eq", "ne") and values[0] == values[1] and "nan" not in repr(values[0]):
        return name == "eq"
    if name == "_to_copy" and (out.dtype == torch.bool) == (kinds == {bool}):
        return values[0] if kinds <= {int, bool} else None
    if name == "div" and kinds == {int} and values[0] == values[1] != 0:
        return 1 if apply("ge", values[0], 1) is True else None
    if name in _LOGIC and kinds == {bool}:
        return apply(_LOGIC[name], *values)
    is_plain = name in _ARITHMETIC and kinds == {int} and "decimals" not in arguments
    return apply(_ARITHMETIC[name], *values) if is_plain else None


def _of(step: Step, out: Slot, example: Tensor) -> Any:
    name, arguments = name_of(step.op), step.arguments
    x, *rest = arguments.values()
    if name == "full":
        value = (
            rest[0] if isinstance(rest[0], Expr) or not example.numel() else example.amax().item()
        )
        return _whole(value) if not isinstance(value, Expr) or value.kind is int else None
    if name == "arange":
        return index(0)
    if not isinstance(x, Slot) or x.formula is None:
        return None
    if name in _UNCHANGED or (name in _PICKING and is_uniform(x.formula) and 0 not in x.example):
        return x.formula
    if name == "sum" and is_uniform(x.formula) and kind_of(x.formula) is not float:
        count = math.prod(x.shape[axis] for axis in axes_of(rest[0], len(x.shape)))
        return (
            None
            if kind_of(x.formula) is bool and x.formula not in (0, 1)
            else count * (x.formula + 0)
        )
    if name == "expand":
        return _broadcast(x, out)
    if name == "permute":
        return _moved(x, {old: index(new) for new, old in enumerate(rest[0])})
    if name == "slice":
        return _moved(x, {rest[0]: rest[1] + index(rest[0]) * rest[3]})
    if name == "select":
        later = {axis: index(axis - 1) for axis in range(rest[0] + 1, len(x.shape))}
        return _moved(x, {rest[0]: rest[1], **later})
    if name == "reshape":
        old, new = ([(a, n) for a, n in enumerate(own.shape) if n != 1] for own in (x, out))
        if [size for _, size in old] != [size for _, size in new]:
            return None
        places = {a: index(b) for (a, _), (b, _) in zip(old, new, strict=True)}
        return _moved(x, dict.fromkeys(range(len(x.shape)), 0) | places)
    is_pointwise = torch.Tag.pointwise in step.op.tags or name in ("_to_copy", "floor_divide")
    is_known = all(own.formula is not None for own in leaves([step.operands()]))
    return _pointwise(step, out, example) if is_pointwise and is_known else None


def formula_of(step: Step, example: Tensor) -> Any:
    """Of a step's one result, or None."""
    out = step.results[0]
    if out.dtype.is_complex or example.is_meta or torch.Tag.nondeterministic_seeded in step.op.tags:
        return None
    formula = _of(step, out, example)
    if out.dtype == torch.bool and formula is not None and kind_of(formula) is not bool:
        return apply("ne", formula, 0)
    is_choice = isinstance(formula, Expr) and formula.operation == "where"
    return (
        None if isinstance(formula, Expr) and out.dtype not in _EXACT and not is_choice else formula
    )
