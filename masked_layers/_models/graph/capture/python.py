"""Functions of Python's and NumPy's that would ask a length for one plain number."""

import math
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import FrameType
from typing import Any

import torch

from ...._core.patches import intercepted
from ...._core.symbols import SYMBOLIC, value_of
from ...trust.reach import CACHED, Reach
from ..traced import Traced


class Conversion:
    """A line that has called `int`, `float` or `range` on a size."""

    def __init__(self, frame: FrameType) -> None:
        self.namespace = frame.f_globals
        self.line = frame.f_code.co_filename, frame.f_lineno

    def __hash__(self) -> int:
        return hash(self.line)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversion) and self.line == other.line


def _is_size(*args: Any) -> bool:
    return len(args) == 1 and isinstance(args[0], (torch.SymInt, torch.SymFloat))


def _range(*args: Any) -> Any:
    """A loop over chunks asks for their number only."""
    if (
        len(args) < 3
        or isinstance(args[0], SYMBOLIC)
        or isinstance(args[2], SYMBOLIC)
        or args[2] < 2
    ):
        return range(*args)
    start, stop, step = args
    return range(start, start + int((stop - start + step - 1) // step) * step, step)


def _plain_like(value: Any) -> Any:
    """Returns a number of the kind that a size stands for, and any other value as it is."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)]() if type(value) in kinds else value


def _type(*args: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Traced):
        return torch.Tensor
    return type(*map(_plain_like, args))


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(_plain_like(value), kinds) or isinstance(value, kinds)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Traced) and value.ndim else len(value)


def _extreme(stock: Callable[..., Any], of_sizes: Callable[..., Any]) -> Callable[..., Any]:
    """`min` or `max`. To ask which of two padded axes is longer would halve what a graph serves."""

    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 else args
        if type(items) in (tuple, list, torch.Size) and {*map(type, items)} == {torch.SymInt}:
            symbols = {getattr(value_of(size), "symbols", None) for size in items}
            if len(symbols) > 1 and not kwargs:
                return reduce(of_sizes, items)
        return stock(*args, **kwargs)

    extreme.__name__ = stock.__name__
    return extreme


class _StandIn(type):
    """For a built-in class, which it is in all but what a call of it does."""

    call: Callable[..., Any]
    instances: tuple[type, ...]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.call(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.instances)


def _stand_in(call: Callable[..., Any], *instances: type) -> type:
    return _StandIn(instances[0].__name__, (), {"call": call, "instances": instances})


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Traced):
        return args[0].long().item()
    return torch.sym_int(*args) if _is_size(*args) else int(*args, **kwargs)


_CONVERTING = {
    "int": _stand_in(_int, int, torch.SymInt),
    "float": _stand_in(
        lambda *a: torch.sym_float(*a) if _is_size(*a) else float(*a), float, torch.SymFloat
    ),
    "range": _stand_in(_range, range),
}
# Nothing tells a size that it is asked these, so all of the model's code that names one gets ours.
_ASKING: dict[str, Any] = {"type": _stand_in(_type, type), "isinstance": _isinstance, "len": _len}
_ASKING |= {"min": _extreme(min, torch.sym_min), "max": _extreme(max, torch.sym_max)}


class _PrivateName(str):
    """The name of a global that only some lines find, and only in the thread that made it."""

    thread: int
    lines: Collection[tuple[str, int | None]]  # None for each line of a file
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if threading.get_ident() != self.thread or not str.__eq__(self, other):
            return False
        frame = sys._getframe(1)
        return any(
            (frame.f_code.co_filename, line) in self.lines for line in (frame.f_lineno, None)
        )


def _symbolic_log(number: Any, base: float = math.e) -> Any:
    return torch.sym_float(number).__sym_log2__() / math.log2(base)


def _either(symbolic: Callable[..., Any], stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the stock function, unless it is given a size or a tensor of the capture."""
    given = [*args, *kwargs.values()]
    given += [own for value in given if isinstance(value, tuple) for own in value]
    is_symbolic = any(isinstance(value, (*SYMBOLIC, Traced)) for value in given)
    return (symbolic if is_symbolic else stock)(*args, **kwargs)


def _replacements(reach: Reach) -> Iterator[tuple[dict[str, Any], str, Callable[..., Any]]]:
    yield vars(math), "sqrt", torch.sym_sqrt
    yield vars(math), "pow", lambda x, power: torch.sym_float(x) ** power
    yield vars(math), "log", _symbolic_log
    if (numpy := sys.modules.get("numpy")) is not None:
        for name, own in (("minimum", torch.sym_min), ("maximum", torch.sym_max)):
            if reach.has_named(name):
                yield vars(numpy), name, own
        if reach.has_named("arange") and (reach.has_named("np") or reach.has_named("numpy")):
            yield vars(numpy), "arange", torch.arange
            yield vars(torch), "from_numpy", lambda x: x
    for table, name, value in reach.globals():
        if type(value) is CACHED:  # which would need one number to look up
            yield table, name, value.__wrapped__


def _hide(
    undo: ExitStack, name: str, value: Any, namespaces: Iterable[dict[str, Any]], lines: Any
) -> None:
    for namespace in {id(own): own for own in namespaces if name not in own}.values():
        key = _PrivateName(name)
        key.thread, key.lines = threading.get_ident(), lines
        undo.callback(namespace.pop, key)
        namespace[key] = value


@contextmanager
def symbolic_python(conversions: Collection[Conversion], reach: Reach) -> Iterator[None]:
    """On plain numbers, and so for any other thread, each function does as before."""
    with ExitStack() as undo:
        for table, name, symbolic in _replacements(reach):
            undo.enter_context(intercepted(table, name, partial(_either, symbolic)))
        lines: set[Any] = {own.line for own in conversions}
        for name, stand_in in _CONVERTING.items():
            _hide(undo, name, stand_in, [own.namespace for own in conversions], lines)
        for name, function in _ASKING.items():
            asking = [own for own in reach.own_code() if name in own[0].co_names]
            lines = {(code.co_filename, None) for code, _ in asking}
            _hide(undo, name, function, [namespace for _, namespace in asking], lines)
        yield
