"""One value that is, on each path through a statement, what that path has made.

A path that leaves a tensor as it is has padded it by 0, or cropped it to its own size. So the paths
make the same calls, and differ in numbers only. Those are merged into one expression. That it is
each path's number is a guard of the graph, so the lengths that suggested it vouch for nothing.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import permutations
from typing import Any, NamedTuple

import torch

from ....._core import tracing
from ....._core.symbols import symbolic, value_of
from ....trust.places import SCALARS, is_same
from ... import sizes
from ...sizes import Expr, Size, apply
from ...traced import Traced
from ..recorder import Recorder
from .effects import UnlikeError
from .statements import RETURNED, Statement

ITEMS = "the items"  # among a path's results: those of the lists that it was given
_ANY = object()  # on a path that has no use for the value
_SIZES = {"pad", "start", "end", "length", "size", "shape", "repeats", "output_size"}


class Call(NamedTuple):
    op: tracing.Operator
    arguments: dict[str, Any]
    result: Traced

    def kind(self) -> Any:
        """Calls of one kind differ in their tensors and sizes only."""
        options = {
            name: len(own) if name == "tensors" else own
            for name, own in self.arguments.items()
            if name not in _SIZES and not isinstance(own, Traced)
        }
        return self.op, options


@dataclass
class Path:
    numbers: dict[Expr, int]  # at which the model takes it
    conditions: list[Expr] = field(default_factory=list)
    calls: dict[int, Call] = field(default_factory=dict)  # by the ids of their results
    results: dict[str, Any] = field(default_factory=dict)

    def is_taken(self) -> Any:
        return reduce(partial(apply, "and"), self.conditions, True)


def _rounded_down_once_more(condition: Expr) -> Iterator[tuple[Expr, Size]]:
    """For a question about `n % k`, yields `n // k` and `(n - 1) // k`.

    They are equal unless `k` divides `n`. With the second, a padding of `k - n % k` is then 0.
    """
    if not all(sizes.kind_of(side) is int for side in condition.args):
        return
    difference = condition.args[0] - condition.args[1]
    for atom, count in sizes.terms_of(difference).items():
        if atom != 1 and atom.operation == "floordiv" and abs(count) > 1:
            rest = (difference - count * atom) * (-1 if count > 0 else 1)
            dividends = [n for n in (rest, rest + 1, rest - 1) if n // abs(count) == atom]
            yield from ((atom, (n - 1) // abs(count)) for n in dividends)


def _exchanged(value: Size, atom: Expr, new: Size) -> Size:
    return sizes.evaluate(value, {}, lambda *given: new if (own := apply(*given)) == atom else own)


def _candidates(values: Sequence[Size], conditions: Sequence[Expr]) -> Iterator[Size]:
    yield from values
    exchanges = [pair for own in conditions for pair in _rounded_down_once_more(own)]
    yield from (_exchanged(own, *pair) for pair in exchanges for own in values)
    for one, other in permutations(values, 2):
        yield from (one + (other - one) * (atom - lower) for atom, lower in exchanges)
        yield from (apply(name, one, other) for name in ("max", "min"))


class Merger:
    """Its methods take one value for each path."""

    def __init__(self, recorder: Recorder, paths: Sequence[Path], lists: Sequence[Any]) -> None:
        """`lists` are those that the paths may have written to."""
        self._recorder, self._paths, self._lists = recorder, paths, {*map(id, lists)}
        self._owners: dict[int, Traced] = {}  # what stands for the memory of a path's tensor
        self._calls = {key: call for path in paths for key, call in path.calls.items()}
        self._tensors: dict[tuple[int, ...], Traced] = {}
        self._is_a_flag = False  # whether the source shows that only the value's truth is used
        self._points = [
            path.numbers | {symbol: path.numbers[symbol] + more}
            for path in paths
            for symbol in recorder.trace.lengths
            for more in (0, 1, 2, 3, 5, 8, 13)
        ]

    def results(self, statement: Statement) -> dict[str, Any]:
        ends = [RETURNED in path.results for path in self._paths]
        if len(self._paths) < 2 or any(ends) != all(ends) or ends[0] != statement.returns:
            raise UnlikeError
        self._recorder.require(reduce(partial(apply, "or"), map(Path.is_taken, self._paths)))
        found = {}
        for name in [*statement.results, ITEMS]:
            values = [path.results.get(name, _ANY) for path in self._paths]
            if any(value is not _ANY for value in values):
                self._is_a_flag = name in statement.flags and bool in map(type, values)
                found[name] = self._merged(values)
        return found

    def _truth(self, values: Sequence[Any]) -> Any:
        """It is asked for only where the model branches on it. But `is True` would not ask."""
        taken = [p.is_taken() for p, own in zip(self._paths, values, strict=True) if own is True]
        self._recorder.has_loose_flags |= not self._is_a_flag
        return symbolic(self._recorder, reduce(partial(apply, "or"), taken))

    def _merged(self, values: Sequence[Any]) -> Any:
        first, *_ = given = [value for value in values if value is not _ANY]
        kinds = {type(value) for value in given}
        if len(given) > 1 and all(own is first for own in given):
            return first
        if self._lists.intersection(map(id, given)):
            raise UnlikeError
        if kinds == {Traced}:
            if (key := tuple(map(id, values))) not in self._tensors:
                self._tensors[key] = self._tensor(values)
            return self._tensors[key]
        if kinds == {bool} and len({*given}) > 1:
            return self._truth(values)
        if kinds <= {int, torch.SymInt}:
            return symbolic(self._recorder, self._size([*map(value_of, values)]))
        if len(kinds) == 1 and kinds <= {tuple, list, torch.Size} and len({*map(len, given)}) == 1:
            rows = [[_ANY] * len(first) if own is _ANY else own for own in values]
            return type(first)([self._merged(column) for column in zip(*rows, strict=True)])
        # A container that one path has made may hold that path's tensors.
        is_safe = len(given) > 1 or isinstance(first, SCALARS)
        if is_safe and all(is_same(own, first) for own in given):
            return first
        raise UnlikeError

    def _size(self, values: Sequence[Any]) -> Size:
        pairs = [(p, n) for p, n in zip(self._paths, values, strict=True) if n is not _ANY]
        conditions = [*dict.fromkeys(own for path in self._paths for own in path.conditions)]
        for size in _candidates([*dict.fromkeys(n for _, n in pairs)], conditions):
            claims = [
                apply("or", apply("not", p.is_taken()), apply("eq", size, n)) for p, n in pairs
            ]
            if all(sizes.all_hold(claims, point) for point in self._points):
                for claim in claims:
                    self._recorder.require(claim)
                return size
        raise UnlikeError

    def _tensor(self, xs: Sequence[Any]) -> Traced:
        given = [x for x in xs if x is not _ANY]
        calls = [call for x in given if (call := self._calls.get(id(x)))]
        if not calls and all(x is given[0] for x in given):
            return given[0]
        for lead in calls:
            each = [self._as_a_call_like(lead, x) for x in xs]
            if all(own is not None for own in each):
                y = self._called(lead, each)
                if any((x.dtype, x.device) != (y.dtype, y.device) for x in given):
                    break
                for x in map(self._viewed, given):
                    is_new = id(x) in self._calls
                    _may_share_memory(self._owners.setdefault(id(x), y) if is_new else x, y)
                return y
        raise UnlikeError

    def _viewed(self, x: Traced) -> Traced:
        """Returns the tensor in whose memory a path's tensor may lie."""
        while (call := self._calls.get(id(x))) is not None and call.op.is_view:
            x = call.arguments["self"]
        return x

    def _as_a_call_like(self, lead: Call, x: Any) -> Any:
        """Returns arguments for which the lead's operator gives `x`, or None."""
        if x is _ANY:
            return dict.fromkeys(lead.arguments, _ANY)
        if (call := self._calls.get(id(x))) is not None and call.kind() == lead.kind():
            return call.arguments
        name, arguments = tracing.name_of(lead.op), lead.arguments
        if x.ndim != lead.result.ndim:
            return None
        if name in ("pad", "constant_pad_nd"):
            return arguments | {"self": x, "pad": [0] * len(arguments["pad"])}
        if name in ("slice", "narrow"):
            end = "end" if name == "slice" else "length"
            return arguments | {"self": x, "start": 0, end: x.shape[arguments["dim"]]}
        if name in ("contiguous", "clone", "alias"):
            return arguments | {"self": x}
        if name.startswith("upsample_") and arguments.get("scale_factors", ()) is None:
            return arguments | {"input": x, "output_size": [*x.shape[2:]]}
        if name in ("cat", "concat"):
            parts = arguments["tensors"]
            main = x if any(part is x for part in parts) else max(parts, key=_entries)
            place = next(n for n, part in enumerate(parts) if part is main)
            return arguments | {"tensors": [x if n == place else _ANY for n in range(len(parts))]}
        return None

    def _called(self, lead: Call, each: Sequence[dict[str, Any]]) -> Traced:
        arguments = dict(lead.arguments)
        for name, value in lead.arguments.items():
            values = [own[name] for own in each]
            if name == "tensors":
                arguments[name] = [
                    self._part(values, n, arguments["dim"]) for n in range(len(value))
                ]
            elif name in _SIZES or isinstance(value, Traced):
                arguments[name] = self._merged(values)
        for name in {"size", "repeats"} & arguments.keys():  # on a path that makes no use of it
            arguments[name] = [
                n if type(n) is int else torch.sym_max(n, 0) for n in arguments[name]
            ]
        args, kwargs = tracing.unbound(lead.op, arguments)
        return lead.op(*args, **kwargs)

    def _part(self, lists: Sequence[Any], place: int, dim: int) -> Traced:
        """Returns one part of a `cat`. It is empty on the paths that do not join it."""
        xs = [_ANY if own is _ANY else own[place] for own in lists]
        y = self._merged(xs)
        counts = [
            own if own is _ANY else 0 if x is _ANY else x.shape[dim]
            for own, x in zip(lists, xs, strict=True)
        ]
        return y.narrow(dim, 0, self._merged(counts))


def _entries(x: Traced) -> int:
    return x.cell.real.numel()


def _may_share_memory(a: Traced, b: Traced) -> None:
    if (one := a.cell.root()) is not (other := b.cell.root()):
        one.twins.append(weakref.ref(other))
        other.twins.append(weakref.ref(one))
