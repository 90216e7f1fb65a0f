"""The size of a padded axis, which is a different number for each sample.

The model is handed a `torch.SymInt`. Unlike a subclass of `int`, that is asked at every use, so
where Python needs one number and the samples differ, the tracker is told. A rule is handed a plain
number, the padded batch's, that carries each sample's own.
"""

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from ..._core.symbols import OPERATIONS, SymbolNode
from .doubts import is_for_a_reader
from .layout import Lengths, Samples


class Owner(Protocol):
    """One forward pass. A size that a model keeps beyond it is a plain number."""

    token: object
    alive: list[int]  # the samples that include something

    def needs_one_value(self, reason: str, *, is_slight: bool = False) -> None: ...
    def assume(self) -> None: ...
    def needs_a_hash(self) -> None: ...


class _Thread(threading.local):
    tracker: Any = None

    def __init__(self) -> None:
        self.sizes: list[weakref.ref[Any]] = []  # that have been handed to a model


thread = _Thread()


class BatchSize(int):
    """It marks the batch axis of a tensor that is made with it."""

    samples: Samples
    token: object

    def __reduce__(self) -> Any:
        return int, (int.__int__(self),)


class Varying:
    """A number whose own value is the padded batch's."""

    each: tuple[Any, ...]
    token: object
    source: Lengths | None
    spans_batch: bool  # whether it is a product with the batch size, which serves only as a shape


class PaddedSize(Varying, int):
    pass


class PaddedFraction(Varying, float):
    pass


def varying(
    value: float,
    each: Sequence[float],
    token: object,
    source: Lengths | None = None,
    spans_batch: bool = False,
) -> Any:
    if each.count(value) == len(each):
        return value
    number = PaddedSize(value) if isinstance(value, int) else PaddedFraction(value)
    number.each, number.token = tuple(each), token
    number.source, number.spans_batch = source, spans_batch
    return number


def plain(number: Any) -> Any:
    """The padded batch's value, without telling anyone."""
    number = carried(number)
    if isinstance(number, (PaddedSize, BatchSize)):
        return int.__int__(number)
    return float.__float__(number) if isinstance(number, PaddedFraction) else number


def each_of(number: Any, token: object, count: int) -> tuple[Any, ...]:
    number = carried(number)
    if isinstance(number, Varying) and number.token is token:
        return number.each
    return (plain(number),) * count


def compute(owner: Owner, function: Callable[..., Any], *numbers: Any) -> Any:
    """For the padded batch, and for each sample."""
    result = function(*map(plain, numbers))
    own = [n for n in numbers if isinstance(n, Varying) and n.token is owner.token]
    if not own:
        return result
    columns = [each_of(number, owner.token, len(own[0].each)) for number in numbers]
    each = [result] * len(own[0].each)
    try:
        for sample in owner.alive:
            each[sample] = function(*[column[sample] for column in columns])
    except (ArithmeticError, ValueError):
        owner.needs_one_value("its Python code cannot compute with the size of one sample")
        return result
    spans_batch = any(isinstance(n, BatchSize) or getattr(n, "spans_batch", 0) for n in numbers)
    if type(result) in (int, float):
        return varying(result, each, owner.token, own[0].source, spans_batch)
    if each.count(result) == len(each):
        return result
    if (spans_batch and type(result) is bool) or (type(result) is str and is_for_a_reader()):
        owner.assume()
    elif type(result) is bool:
        owner.needs_one_value("its Python code branches on a size that differs between the samples")
    else:
        reason = "its Python code writes out a size that differs between the samples"
        owner.needs_one_value(reason, is_slight=True)
    return result


class Asking:
    """What the model holds. `isinstance` takes it for an int or a float."""

    number: Any

    def __init__(self, number: Varying) -> None:
        self.number = number
        thread.sizes.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(plain(self))

    @property
    def node(self) -> SymbolNode:
        """C++ that is handed a size, past the tracker, gets one number."""
        return SymbolNode(None, self._convert(self.__class__))  # type: ignore[arg-type]

    def _owner(self) -> Owner | None:
        tracker = thread.tracker
        return tracker if tracker is not None and tracker.token is self.number.token else None

    def _apply(self, function: Callable[..., Any], *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        if (owner := self._owner()) is None:
            return function(*map(plain, (self, *others)))
        return asking(compute(owner, function, self.number, *map(carried, others)))

    def _convert(self, kind: Callable[[Any], Any]) -> Any:
        if type(result := self._apply(kind)) in _ASKING:
            thread.tracker.needs_one_value(
                "its Python code makes a plain number of a size that differs between the samples"
            )
        return plain(result)

    def __int__(self) -> int:
        return self._convert(int)

    def __float__(self) -> float:
        return self._convert(float)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.array(self._convert(self.__class__), dtype)

    def __format__(self, form: str) -> str:
        return self._apply(lambda number: format(number, form))

    def __hash__(self) -> int:
        if (owner := self._owner()) is not None:
            owner.needs_a_hash()
        return hash(plain(self))

    def __divmod__(self, other: Any) -> Any:
        return self._apply(operator.floordiv, other), self._apply(operator.mod, other)

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __reduce_ex__(self, _: Any) -> Any:
        return self.__class__, (self._convert(self.__class__),)

    def __deepcopy__(self, _: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self._apply(function, *others)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return _method(lambda own, other: function(other, own))


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]:
    setattr(Asking, f"__{_name}__", _method(OPERATIONS[_name]))
    setattr(Asking, f"__r{_name}__", _reflected(OPERATIONS[_name]))
for _name in [
    "neg",
    "pos",
    "abs",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "ceil",
    "floor",
    "trunc",
    "round",
]:
    setattr(Asking, f"__{_name}__", _method(OPERATIONS[_name]))
for _name in ("min", "max", "float", "sqrt"):
    setattr(Asking, f"__sym_{_name}__", _method(OPERATIONS[_name]))
for _name, _function in (("bool", bool), ("repr", repr), ("str", str), ("invert", operator.inv)):
    setattr(Asking, f"__{_name}__", _method(_function))


class AskingSize(Asking, torch.SymInt):
    __index__ = Asking.__int__
    __sym_int__ = _method(math.trunc)
    bit_length = _method(int.bit_length)


class AskingFraction(Asking, torch.SymFloat):
    is_integer = _method(float.is_integer)


class Kept(Asking):
    """What a size becomes after its pass, since torch's kernels take no symbolic one."""

    __index__ = Asking.__int__

    def _apply(self, function: Callable[..., Any], *others: Any) -> Any:
        return function(*map(plain, (self, *others)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*unwrapped(args, plain), **dict(unwrapped([*(kwargs or {}).items()], plain)))


_ASKING = (AskingSize, AskingFraction, Kept)


def retire(sizes: Iterable[weakref.ref[Asking]], holders: Iterable[Any]) -> None:
    """After a pass, make plain numbers of the sizes that attributes have kept."""
    kept = [size for size in (own() for own in sizes) if size is not None]
    for holder in holders if kept else ():
        own = getattr(holder, "__dict__", {})
        own.update({name: plain(value) for name, value in own.items() if type(value) in _ASKING})
    for size in kept:
        vars(object)["__class__"].__set__(size, Kept)


def asking(number: Any) -> Any:
    """A rule's number, for the model."""
    if not isinstance(number, Varying):
        return number
    return AskingSize(number) if isinstance(number, int) else AskingFraction(number)


def carried(number: Any) -> Any:
    """The model's number, for a rule."""
    return number.number if type(number) in _ASKING else number


def unwrapped(value: Any, unwrap: Callable[[Any], Any] = carried) -> Any:
    """A call's arguments, with each size among them exchanged."""
    if type(value) in (tuple, list, torch.Size):
        return type(value)([unwrapped(part, unwrap) for part in value])
    if type(value) is slice:
        return slice(unwrap(value.start), unwrap(value.stop), unwrap(value.step))
    return unwrap(value)
