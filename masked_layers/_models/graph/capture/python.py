"""Python's own functions that would ask a length for one plain number."""

import math
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from ...._core.symbols import SYMBOLIC


class Conversion:
    """A line that has called `int` or `float` on a size."""

    def __init__(self, frame: FrameType) -> None:
        self.namespace = frame.f_globals
        self.line: tuple[CodeType, int] = frame.f_code, frame.f_lineno

    def __hash__(self) -> int:
        return hash(self.line)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversion) and self.line == other.line


class _Converting(type):
    """Stands for `int` or `float`, and leaves a size symbolic."""

    plain: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], (torch.SymInt, torch.SymFloat))
        return cls.convert(*args) if is_size else cls.plain(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (cls.plain, torch.SymInt if cls.plain is int else torch.SymFloat))


_STAND_INS = {
    plain.__name__: _Converting(plain.__name__, (plain,), {"plain": plain, "convert": convert})
    for plain, convert in ((int, torch.sym_int), (float, torch.sym_float))
}


class _PrivateName(str):
    """The name of a global that only some lines find, and only in the thread that made it."""

    thread: int
    lines: Collection[tuple[CodeType, int]]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if threading.get_ident() != self.thread or not str.__eq__(self, other):
            return False
        frame = sys._getframe(1)
        return (frame.f_code, frame.f_lineno) in self.lines


def _symbolic_log(number: Any, base: float = math.e) -> Any:
    return torch.sym_float(number).__sym_log2__() / math.log2(base)


@contextmanager
def symbolic_python(conversions: Collection[Conversion]) -> Iterator[None]:
    """On plain numbers, and so for any other thread, each function does as before."""

    def either(plain: Any, symbolic: Any) -> Any:
        return lambda x, *rest: (symbolic if isinstance(x, SYMBOLIC) else plain)(x, *rest)

    stand_ins = {"sqrt": torch.sym_sqrt, "pow": lambda x, power: torch.sym_float(x) ** power}
    with ExitStack() as undo:
        for name, symbolic in (stand_ins | {"log": _symbolic_log}).items():
            undo.callback(setattr, math, name, plain := getattr(math, name))
            setattr(math, name, either(plain, symbolic))
        for namespace in {id(own.namespace): own.namespace for own in conversions}.values():
            for name in [name for name in _STAND_INS if name not in namespace]:
                key = _PrivateName(name)
                key.thread, key.lines = threading.get_ident(), {own.line for own in conversions}
                undo.callback(namespace.pop, key)
                namespace[key] = _STAND_INS[name]
        yield
