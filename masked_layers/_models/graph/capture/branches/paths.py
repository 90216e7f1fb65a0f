"""Recording each way through a statement, at lengths that take it, and leaving no step behind."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch

from ....._core import runtime, tracing
from ....._core.symbols import symbolic
from ....trust.reach import Reach
from ... import sizes
from ...sizes import Expr
from ...trace import RefusalError, map_arguments
from ...traced import Cell, Traced
from ..recorder import ON_MEMORY, Recorder
from .effects import OPERATORS, Checks, UnlikeError
from .merging import ITEMS, Call, Merger, Path
from .statements import Statement, rewritten

_MOST_PATHS = 32
_LONGEST, _MOST_ENTRIES = 2**16, 2**26  # of the example for another path

_thread = threading.local()


class _Noting(tracing.DispatchMode):
    """It gives the recorder examples of the path's sizes, and notes the model's calls."""

    def __init__(self, recorder: Recorder, path: Path) -> None:
        super().__init__()
        self._recorder, self._path = recorder, path

    def _resized(self, x: Any) -> Any:
        if not isinstance(x, Traced) or id(x) in self._path.calls:
            return x
        slot = x.cell.slot
        if slot.present is not None:
            raise UnlikeError
        shape = torch.Size([sizes.evaluate(size, self._path.numbers) for size in slot.shape])
        if shape.numel() > max(_MOST_ENTRIES, 4 * x.cell.real.numel()):
            raise UnlikeError
        with tracing.unwatched():
            real = x.cell.real if shape == slot.example else x.cell.real.new_zeros(shape)
        return self._recorder.wrap(Cell(dataclasses.replace(slot, example=tuple(shape)), real))

    def _bounds(self, arguments: dict[str, Any], y: Traced) -> dict[str, Any]:
        """Returns those of a slice as the recorder has read them, without None or a negative."""
        x, dim, _, _, step = arguments.values()
        made = [own for own in self._recorder.trace.steps[-1:] if own.results == [y.cell.slot]]
        if step != 1 or not (made or y.cell.slot is x.cell.slot):
            raise UnlikeError
        is_whole = y.cell.slot is x.cell.slot
        start = 0 if is_whole else symbolic(self._recorder, made[0].arguments["start"])
        return {"dim": dim % x.ndim, "start": start, "end": start + y.shape[dim]}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = tracing.name_of(op) if isinstance(op, tracing.Operator) else ""
        if name in ON_MEMORY:
            return op(*args, **kwargs or {})
        made = self._path.calls.get(id(args[0])) if name == "detach" else None
        if made and not made.result.cell.slot.needs_grad:  # torch does that to a factory's result
            return self._noted(made.op, made.arguments, made.result)
        if not (name.startswith("upsample_") or name in OPERATORS) or op.namespace != "aten":
            raise UnlikeError
        arguments = tracing.bound(op, args, kwargs or {})
        resized = map_arguments(self._resized, arguments)
        given, keywords = tracing.unbound(op, resized)
        y = op(*given, **keywords)
        if name == "slice":
            arguments |= self._bounds(resized, y)
        return self._noted(op, arguments, y)

    def _noted(self, op: Any, arguments: dict[str, Any], y: Traced) -> Traced:
        y = self._recorder.wrap(Cell(y.cell.slot, y.cell.real))
        self._path.calls[id(y)] = Call(op, arguments, y)
        return y


def _constants(value: Any) -> Iterator[int]:
    if isinstance(value, Expr):
        yield from (n for own in value.args for n in _constants(own))
    elif isinstance(value, int):
        yield abs(value)


@functools.lru_cache(1024)
def _lengths_for(
    wanted: tuple[Expr, ...], start: tuple[tuple[Expr, int], ...], free: tuple[Expr, ...]
) -> dict[Expr, int] | None:
    """Returns numbers that meet these conditions, and differ from `start` in one of `free`."""
    numbers, reach = dict(start), min(2 * max(_constants(wanted[0]), default=0) + 64, _LONGEST)
    for symbol in free:
        above = range(numbers[symbol] + 1, numbers[symbol] + reach)
        for length in (*above, *range(min(numbers[symbol], reach), 0, -1)):
            if sizes.all_hold(wanted, other := numbers | {symbol: length}):
                return other
    return None


def _paths(recorder: Recorder, run: Callable[[], dict[str, Any]]) -> list[Path]:
    """Returns those that end well, with the example's own first. Any others are not served."""
    found, waiting, guards = list[Path](), [(recorder.numbers, 0)], tuple(recorder.trace.guards)
    for numbers, known in waiting:
        path, answers = Path(numbers), dict[Expr, bool]()
        try:
            with recorder.supposing(numbers, answers), _Noting(recorder, path):
                path.results = run()
            found.append(path)
        except Exception as error:
            if runtime.is_out_of_memory(error):
                raise
            if not found:
                raise UnlikeError from error
        path.conditions = conditions = list(answers)
        for place, condition in list(enumerate(conditions))[known:]:
            free = tuple(own for own in recorder.trace.lengths if own in condition.symbols)
            wanted = sizes.apply("not", condition), *conditions[:place], *guards
            if answers[condition] and (other := _lengths_for(wanted, (*numbers.items(),), free)):
                waiting.append((other, place + 1))
        if len(waiting) > _MOST_PATHS:
            raise UnlikeError
    return found


def _fill(lists: list[list[Any]], items: list[list[Any]]) -> None:
    for own, new in zip(lists, items, strict=True):
        own[:] = new


class _Replacer:
    def __init__(self, statement: Statement) -> None:
        self._statement = statement

    def merged(self) -> dict[str, Any] | None:
        """The model's function calls this. In any other thread, the statement runs as it is."""
        recorder, frame = getattr(_thread, "recorder", None), sys._getframe(1)
        if recorder is None or not tracing.is_watching(recorder):
            return None
        given = {name: x for name, x in frame.f_locals.items() if name in self._statement.named}
        lists = [*{id(value): value for value in given.values() if type(value) is list}.values()]
        before = [*map(list, lists)]
        for x in [x for x in given.values() if isinstance(x, Traced)]:
            recorder.traced(x)  # a view catches up with writes now, in steps that are kept

        def run() -> dict[str, Any]:
            try:
                found = Checks(lists).run(self._statement, given, frame.f_globals)
                return found | {ITEMS: [*map(list, lists)]}
            finally:
                _fill(lists, before)

        try:
            paths = _paths(recorder, run)
            with recorder.unless_it_fails():
                results = Merger(recorder, paths, lists).results(self._statement)
            _fill(lists, results.pop(ITEMS))
            return results
        except (UnlikeError, RefusalError):
            return None


class Branches:
    """The functions in which earlier attempts at one capture have branched on a length."""

    def __init__(self) -> None:
        self._lines: dict[int, tuple[CodeType, frozenset[int]]] = {}  # by the id of each code
        self._rewritten: list[tuple[CodeType, Any]] = []

    def note(self, lines: Collection[tuple[CodeType, int]]) -> bool:
        """Returns whether there is a new statement among these that may have one graph."""
        before = dict(self._lines)
        for code, number in lines:
            code = next((old for old, new in self._rewritten if new is code), code)
            if _rewritten(code, frozenset([number])) is not None:
                _, known = self._lines.get(id(code), (code, frozenset()))
                self._lines[id(code)] = code, known | {number}
        self._rewritten = [(code, _rewritten(code, own)) for code, own in self._lines.values()]
        return before != self._lines

    @contextmanager
    def merged_by(self, recorder: Recorder, reach: Reach) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(setattr, _thread, "recorder", getattr(_thread, "recorder", None))
            _thread.recorder, codes = recorder, {id(old): new for old, new in self._rewritten}
            for own in reach.functions() if codes else ():
                if id(own.__code__) in codes:
                    undo.callback(setattr, own, "__code__", own.__code__)
                    own.__code__ = codes[id(own.__code__)]
            yield


def _rewritten(code: CodeType, lines: frozenset[int]) -> CodeType | None:
    return rewritten(code, code.co_filename, lines, _Replacer)
