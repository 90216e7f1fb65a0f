"""A `torch.SymInt` whose arithmetic is ours.

Unlike a subclass of `int`, it is asked at every use, in Python and in C++. torch hands each
operation to its node, by the names that `torch.fx.experimental.sym_node.SymNode` has.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FROM_OPERATOR = "add sub mul mod floordiv truediv pow neg pos abs lshift rshift eq ne lt le gt ge"
_FROM_MATH = "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _FROM_OPERATOR.split()},
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.not_},
    **{"min": min, "max": max, "round": round, "float": float, "is_integer": float.is_integer},
    "where": lambda condition, one, other: one if condition else other,
}
_OTHER_NAMES = {"int_floordiv": "floordiv", "int_truediv": "truediv", "float_truediv": "truediv"}
_OTHER_NAMES |= {"float_pow": "pow", "pow_by_natural": "pow", "sym_ite": "where"}
_OTHER_NAMES |= {f"bitwise_{name}": name for name in ("and", "or", "xor")}
_OTHER_NAMES |= {f"sym_{name}": name for name in OPERATIONS}


class Algebra(Protocol):
    """What the numbers that stand behind the symbols can do. A constant is a Python number."""

    def apply(self, operation: str, *values: Any) -> Any: ...

    def kind_of(self, value: Any) -> type: ...

    def settle(self, value: Any) -> Any:
        """One plain number, which Python or C++ insists on."""

    def spell(self, value: Any) -> str: ...

    def may_hash(self, frame: FrameType) -> bool: ...


class SymbolNode:
    shape_env = expr = None  # torch's Python helpers then prove nothing, and ask

    def __init__(self, algebra: Algebra, value: Any) -> None:
        self.algebra, self.value = algebra, value
        self._is_plain = isinstance(value, (int, float))
        self._kind = type(value) if self._is_plain else algebra.kind_of(value)

    def __getattr__(self, name: str) -> Callable[..., "SymbolNode"]:
        if (operation := _OTHER_NAMES.get(name, name)) not in OPERATIONS:
            raise AttributeError(name)

        def apply(*others: Any) -> SymbolNode:
            values = [getattr(other, "value", other) for other in others if other is not None]
            return SymbolNode(self.algebra, self.algebra.apply(operation, self.value, *values))

        return apply

    def _wrap(self, number: float) -> "SymbolNode":
        return SymbolNode(self.algebra, number)

    def _settle(self, *_: Any) -> Any:
        return self.value if self._is_plain else self.algebra.settle(self.value)

    def _spell(self) -> str:
        return repr(self.value) if self._is_plain else self.algebra.spell(self.value)

    def is_int(self) -> bool:
        return self._kind is int

    def is_float(self) -> bool:
        return self._kind is float

    def is_bool(self) -> bool:
        return self._kind is bool

    def is_constant(self) -> bool:
        """torch then hands Python the plain value. Many functions take no symbolic bool."""
        return self._kind is bool or (self._is_plain and self._kind is int and _takes_constants())

    def is_symbolic(self) -> bool:
        return not self._is_plain

    def maybe_as_int(self) -> int | None:
        return self.value if self._is_plain else None

    def statically_known_true(self, *_: Any) -> bool:
        return self.value is True

    def is_nested_int(self) -> bool:
        """Only such a `SymInt` can be hashed, so that a dict may be keyed on a shape."""
        is_hashed = sys._getframe(1).f_code is torch.SymInt.__hash__.__code__
        return is_hashed and self.algebra.may_hash(sys._getframe(2))

    def nested_int(self) -> int:
        return hash(self.value)

    def has_hint(self) -> bool:
        return True

    def clone(self) -> "SymbolNode":
        return self

    wrap_int = wrap_float = wrap_bool = _wrap
    int_ = bool_ = guard_int = guard_float = guard_bool = expect_true = expect_size = _settle
    guard_or_false = guard_or_true = guard_size_oblivious = _settle
    str = _graph_repr = _spell


@functools.cache
def _takes_constants() -> bool:
    """torch 2.6 takes only a bool for a constant."""

    class Constant(SymbolNode):
        def is_constant(self) -> bool:
            return True

    try:
        return torch.SymInt(Constant(None, 1)) + 1 == 2  # type: ignore[arg-type]
    except AssertionError:
        return False


def symbolic(algebra: Algebra, value: Any) -> Any:
    """The `SymInt`, `SymFloat` or `SymBool` for a value. A constant stays as it is."""
    if isinstance(value, (int, float)):
        return value
    node = SymbolNode(algebra, value)
    return SYMBOLIC[(int, float, bool).index(node._kind)](node)


def value_of(number: Any) -> Any:
    """The inverse of `symbolic`."""
    return number.node.value if isinstance(number, SYMBOLIC) else number
