"""The size of a padded axis, which is a different number for each sample.

`x.shape` hands the model an int that also carries each sample's own size, through arithmetic and
into the next torch call. Where Python needs one number and the samples differ, the tracker is told.
"""

import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .layout import Lengths, Samples


class Owner(Protocol):
    token: object  # of one forward pass. A size that a model keeps beyond it is a plain number.
    alive: list[int]  # the samples that include something

    def needs_one_value(self, reason: str) -> None: ...
    def look_for_readers(self) -> None: ...


class _Thread(threading.local):
    tracker: Any = None


thread = _Thread()


class BatchSize(int):
    """It marks the batch axis of a tensor that is made with it."""

    samples: Samples
    token: object

    def __reduce__(self) -> Any:
        return int, (int.__int__(self),)

    def __mul__(self, other: Any) -> Any:
        product = plain(self) * other
        if isinstance(other, Varying) and isinstance(product, Varying):
            product.spans_batch = True
        return product

    __rmul__ = __mul__


class Varying:
    """A number whose own value is the padded batch's."""

    each: tuple[Any, ...]
    token: object
    source: Lengths | None
    spans_batch: bool  # whether it is a product with the batch size, which serves only as a shape

    def _owner(self) -> Owner | None:
        tracker = thread.tracker
        return tracker if tracker is not None and tracker.token is self.token else None

    def _apply(self, function: Callable[..., Any], *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        result = function(plain(self), *map(plain, others))
        if (owner := self._owner()) is None:
            return result
        owner.look_for_readers()
        columns = [each_of(number, self.token, len(self.each)) for number in (self, *others)]
        each = [result] * len(self.each)
        try:
            for sample in owner.alive:
                each[sample] = function(*[column[sample] for column in columns])
        except ZeroDivisionError:
            return self._one(result, "divides by a size that is 0 for a sample")
        spans_batch = any(
            isinstance(n, BatchSize) or getattr(n, "spans_batch", False) for n in (self, *others)
        )
        if isinstance(result, bool):
            # Code that singles out the lengths 0 and 1 is taken for a shortcut to the same result.
            is_shortcut = self.source is not None and self.source.each == self.each
            is_shortcut = is_shortcut and all(type(n) is int and n <= 1 for n in others)
            is_same = spans_batch or is_shortcut or all(own == result for own in each)
            return result if is_same else self._one(result, "branches on a size")
        return varying(result, each, self.token, self.source, spans_batch)

    def _one(self, value: Any, what: str) -> Any:
        if (owner := self._owner()) is not None:
            owner.needs_one_value(f"its Python code {what} that differs between the samples")
        return value

    def _convert(self, kind: type) -> Any:
        value, owner = kind(plain(self)), self._owner()
        if owner is None or all(kind(self.each[sample]) == value for sample in owner.alive):
            return value
        return self._one(value, f"makes a plain {kind.__name__} of a size")

    def __int__(self) -> int:
        return self._convert(int)

    def __float__(self) -> float:
        return self._convert(float)

    def __bool__(self) -> bool:
        return self._apply(bool)

    def __hash__(self) -> int:
        """Unlike the plain number's, so that a cache by shape keeps the two apart."""
        return hash((plain(self), self.each, self.token)) if self._owner() else hash(plain(self))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, (list, tuple)):
            self._convert(int)
        return self._apply(operator.mul, other)

    __rmul__ = __mul__

    def __divmod__(self, other: Any) -> Any:
        return self._apply(operator.floordiv, other), self._apply(operator.mod, other)

    def __reduce__(self) -> Any:
        return type(plain(self)), (plain(self),)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self._apply(function, *others)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return _method(lambda own, other: function(other, own))


for _name in ("add", "sub", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and"):
    setattr(Varying, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Varying, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Varying, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(Varying, f"__{_function.__name__}__", _method(_function))


class PaddedSize(Varying, int):
    def bit_length(self) -> Any:
        return self._apply(int.bit_length)


class PaddedFraction(Varying, float):
    pass


def varying(
    value: float,
    each: Sequence[float],
    token: object,
    source: Lengths | None = None,
    spans_batch: bool = False,
) -> Any:
    if all(own == value for own in each):
        return value
    number = PaddedSize(value) if isinstance(value, int) else PaddedFraction(value)
    number.each, number.token = tuple(each), token
    number.source, number.spans_batch = source, spans_batch
    return number


def plain(number: Any) -> Any:
    """The padded batch's value, without telling anyone."""
    if isinstance(number, (PaddedSize, BatchSize)):
        return int.__int__(number)
    return float.__float__(number) if isinstance(number, PaddedFraction) else number


def each_of(number: Any, token: object, count: int) -> tuple[Any, ...]:
    if isinstance(number, Varying) and number.token is token:
        return number.each
    return (plain(number),) * count
