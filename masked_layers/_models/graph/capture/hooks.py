"""Recording where a hook is to be called, in place of calling it."""

from dataclasses import replace
from typing import Any

from torch import nn

from ...._core.hooks import Hook, Passage, Purpose
from ...._core.symbols import value_of
from ...calls.with_masks import Outputs
from ...trust.module_calls import with_fetched_dtypes
from ...trust.stand_ins import StandIns, fetched_by
from ..hooks import FETCH, HAND_ON, VISIT, Visit
from ..trace import Boxed, Source
from ..traced import Cell, Traced
from .recorder import Recorder


def _seen_by(hook: Hook, passage: Passage) -> tuple[Any, ...]:
    args, kwargs, result = passage
    if hook.purpose is not Purpose.USER and not hook.is_before:
        return (), {}, result
    return args, kwargs if hook.takes_keywords else {}, result


def _fetch_weights(recorder: Recorder, stand_ins: StandIns, module: nn.Module) -> None:
    for table, name, _ in fetched_by(module):
        real = stand_ins.swapped(table[name])
        x = recorder.enter(real, real.shape, Source.MODEL)
        x.cell.slot.tensor = None
        recorder.mark(FETCH, {"weight": Boxed((table, name))}, [x.cell.slot])
        recorder.hold(real, x)


def _hand_on(recorder: Recorder, x: Traced, visit: Visit) -> Cell:
    cell = x.cell
    slot = replace(cell.slot, formula=None)
    recorder.mark(HAND_ON, {"x": x, "visit": visit}, [slot])
    return recorder.wrap(Cell(slot, cell.real)).cell


def record_visit(recorder: Recorder, stand_ins: StandIns, hook: Hook, passage: Passage) -> Passage:
    passage = with_fetched_dtypes(hook, passage)
    seen = Outputs.of(_seen_by(hook, passage))
    tensors = list(map(recorder.traced, seen.tensors))
    first = len(Outputs.of(_seen_by(hook, passage)[:2]).tensors) * (not hook.is_before)
    handed_on = {
        id(x.cell): number
        for number, x in enumerate(tensors)
        if number >= first and x.cell.slot.needs_grad and x.cell.slot.source == Source.SAMPLE
    }
    if hook.purpose is Purpose.WEIGHTS:
        tensors = [tensors[number] for number in handed_on.values()]
        handed_on = {id(x.cell): number for number, x in enumerate(tensors)}
    form = seen.form._replace(leaves=tuple(map(value_of, seen.form.leaves)))
    visit = Visit(hook, form, set(handed_on.values()))
    recorder.mark(VISIT, {"visit": visit, "tensors": tensors, "layouts": Boxed([])}, [])
    cells = {key: _hand_on(recorder, tensors[number], visit) for key, number in handed_on.items()}
    if hook.purpose is Purpose.WEIGHTS and hook.is_before:
        _fetch_weights(recorder, stand_ins, hook.module)
    if hook.purpose is Purpose.GRADIENT:  # which must not see the gradient of any other use
        new = [recorder.wrap(cells[id(x.cell)]) if id(x.cell) in cells else x for x in tensors]
        args, _, result = seen.form.filled(new)
        return passage._replace(args=args) if hook.is_before else passage._replace(result=result)
    for key, number in handed_on.items():  # the same tensor goes on, as the module may write to it
        tensors[number].cell.slot = cells[key].slot
    return passage
