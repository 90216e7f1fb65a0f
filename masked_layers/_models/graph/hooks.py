"""Hooks that a graph calls as it runs: those that only look, and those that fetch weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._core import hooks
from ..._core.hooks import Hook, Passage, Purpose
from ..calls.trees import tensors_in
from ..calls.with_masks import Form
from .packing.values import Unpadded, rows_of
from .program import Data
from .sizes import Expr
from .trace import Boxed, Marker, Slot
from .values import Call, Value

if TYPE_CHECKING:
    from .placing import Placement


@dataclass(eq=False)
class Visit:
    """One call of one hook, with the form of what it sees."""

    hook: Hook
    form: Form
    handed_on: Collection[int]  # the tensors through which the gradient must pass afterwards


class HookCalls:
    """Calls the hooks for one run of a graph, and notes one that turns out to change a value."""

    def __init__(self, placement: "Placement", done: Collection[Any] = ()) -> None:
        """`done` are calls that an earlier run of this batch has made."""
        self._placement, self._done, self._pending = placement, done, list[Any]()
        self.made: list[Any] = []
        self.acting: Hook | None = None

    def _is_due(self, hook: Hook) -> bool:
        if self.acting is not None:  # this run is for nothing, and only keeps the ranks in step
            return False
        self.made.append(key := (id(hook.module), id(hook.function)))
        return self.made.count(key) > list(self._done).count(key) if self._done else True

    def show(self, visit: Visit, slots: Sequence[Any], tensors: list[Tensor]) -> list[Tensor]:
        hook, placement = visit.hook, self._placement
        if hook.purpose is Purpose.USER and not self._is_due(hook):
            return tensors
        shown = [placement.place(x, *own) for x, own in zip(tensors, slots, strict=True)]
        form = visit.form._replace(leaves=tuple(map(placement.number, visit.form.leaves)))
        passage = Passage(*form.filled(shown))
        if hook.purpose is Purpose.GRADIENT:
            shown = tensors_in(tuple(hook.run(passage, self._pending)))
        elif hooks.run_watched(hook, passage)[1]:
            self.acting = hook
            self.made.pop()
            return tensors
        return [
            placement.take_back(y, x, *own) if number in visit.handed_on else x
            for number, (x, y, own) in enumerate(zip(tensors, shown, slots, strict=True))
        ]


def _fetch_around(hook: Hook, tensors: list[Tensor]) -> list[Tensor]:
    """These hooks need no more than the tensors that a gradient passes through, in any form."""
    if hook.is_before:
        return list(hook.run(Passage(tuple(tensors), {}), []).args)
    return list(hook.run(Passage((), {}, tuple(tensors)), []).result)


def _run(calls: HookCalls | None, visit: Visit, slots: Any, tensors: list[Tensor]) -> list[Tensor]:
    """No hook fires in the check, which has no `calls`."""
    if calls is None:
        return tensors
    if visit.hook.purpose is Purpose.WEIGHTS:
        return _fetch_around(visit.hook, tensors)
    return calls.show(visit, slots, tensors)


def _forget(_: Any) -> None:
    """Keeps a call in the program without keeping its tensors alive."""


def _visit(call: Call, visit: Visit, tensors: list[Value], layouts: Boxed) -> list[Value]:
    batch, is_raw = call.batch, visit.hook.purpose is Purpose.WEIGHTS
    data: list[Data] = []
    for x in tensors:
        if is_raw and isinstance(x, Unpadded) and x.given is None:
            data.append(rows_of(x, x.slot))
        else:
            data.append(x.filled(0).batched() if _is_by_sample(x) else x.data)
    slots = [(x.slot, own, _is_by_sample(x)) for x, own in zip(tensors, layouts.value, strict=True)]
    given = batch.program.constant(visit), batch.program.constant(slots)
    ys = batch.program.draw(_run, batch.hooks, *given, data)
    batch.results.append(batch.program.draw(_forget, ys))
    for number in visit.handed_on:
        x = tensors[number]
        if is_raw and isinstance(x, Unpadded) and x.given is None:
            new: Value = Unpadded(batch, x.slot, rows=ys[number])
        else:
            new = Value(batch, x.slot, ys[number], is_batched=_is_by_sample(x))
        batch.shown[visit, x.slot] = new
    return []


def _is_by_sample(x: Value) -> bool:
    return x.is_batched or any(isinstance(size, Expr) for size in x.shape)


def _hand_on(call: Call, x: Value, visit: Visit) -> list[Value]:
    new = call.batch.shown.get((visit, x.slot), x)
    return [with_slot(new, call.out)]


def with_slot(x: Value, slot: Slot) -> Value:
    if isinstance(x, Unpadded) and x.rows is not None:
        return Unpadded(x.batch, slot, rows=x.rows)
    return Value(x.batch, slot, x.data, is_batched=x.is_batched, is_tame=x.is_tame)


def _fetch(call: Call, weight: Boxed) -> list[Value]:
    program = call.batch.program
    table, name = weight.value
    return call.give(
        program.draw(getitem, program.constant(table), name), is_batched=False, is_tame=True
    )


VISIT, HAND_ON, FETCH = Marker("hook", _visit), Marker("hand_on", _hand_on), Marker("fetch", _fetch)
