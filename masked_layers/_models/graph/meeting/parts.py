"""Which outputs belong to the whole batch, and so which steps are the body and which the tail."""

import math
from typing import Any

from ...._core.tracing import name_of
from ...trust.chance import is_random
from ..rules.norms import mixes_samples
from ..rules.pointwise import draws
from ..sizes import Expr
from ..trace import BATCH, Marker, RefusalError, Slot, Source, Step, Trace, leaves
from .layouts import Layouts
from .totals import grows

_ADDING = {"sum", "nansum", "mean", "matmul", "einsum", "linalg_vector_norm", "logsumexp"}
_ADDING |= {"var", "std"}
_REDUCING = _ADDING - {"matmul", "einsum"} | {"amax", "amin", "max", "min", "prod"}


class MeetingError(RefusalError):
    """The model lets its samples meet in a way that no route can give a meaning."""

    is_final = True


def is_collective(step: Step) -> bool:
    return isinstance(step.op, Marker) and "collective" in step.arguments


class Parts:
    def __init__(self, trace: Trace, layouts: Layouts, is_training: bool) -> None:
        self._trace, self._layouts, self._is_training = trace, layouts, is_training
        self.maker = {slot: step for step in trace.steps for slot in step.results}
        # What depends on the batch, and for what has no axis for it, on which bare lengths.
        self.of_the_batch = {x for x in trace.inputs if layouts.axes(x)}
        self.of_lengths: dict[Slot, set[Expr]] = {}
        self._totals: set[Slot] = set()  # that a sum has made, as a loss is
        self._pooled: dict[Slot, Step] = {}  # with the step that has named the batch axis
        for x in trace.inputs:
            self._note_lengths(x, set())
        for step in trace.steps:
            self._follow(step)
        self.are_whole = [self._is_whole(slot) for slot in trace.outputs]
        self.body, self.tail = set[Step](), set[Step]()
        self.differs_in_a_batch = self.flows_back = False
        self._divide()

    def _note_lengths(self, slot: Slot, symbols: set[Expr]) -> None:
        symbols = symbols.union(*[size.symbols for size in slot.ragged_sizes()])
        if (symbols := symbols - self._layouts.counts) and not self._layouts.axes(slot):
            self.of_lengths[slot] = symbols

    def _follow(self, step: Step) -> None:
        layouts, operands, name = self._layouts, step.operands(), name_of(step.op)
        numbers = [own for own in leaves(step.arguments.values()) if isinstance(own, Expr)]
        is_drawn = is_random(step.op) and draws(step)
        is_counted = any(grows(own, layouts.counts) for own in numbers)
        if (
            is_drawn
            or is_counted
            or is_collective(step)
            or self.of_the_batch.intersection(operands)
        ):
            self.of_the_batch.update(step.results)
        bare = [own.symbols for own in numbers if not grows(own, layouts.counts)]
        symbols = set().union(*bare, *[self.of_lengths.get(x, ()) for x in operands])
        has_samples = any(map(layouts.axes, operands))
        for y in step.results:
            self._note_lengths(y, symbols)
            if is_collective(step):
                self._pooled[y] = step
            if layouts.axes(y) or y not in self.of_the_batch:
                continue
            is_sum = name in _ADDING and (has_samples or not y.shape)
            if is_sum or (is_counted and not operands) or self._totals.intersection(operands):
                self._totals.add(y)
            is_named = has_samples and step.names_axes and name in _REDUCING
            if is_named and y.dtype.is_floating_point and y.source == Source.SAMPLE:
                self._pooled[y] = step
            elif first := next((self._pooled[x] for x in operands if x in self._pooled), None):
                self._pooled[y] = first

    def _is_whole(self, slot: Slot) -> bool:
        layouts = self._layouts
        if axes := layouts.axes(slot):
            is_listed = grows(slot.shape[axes[0]], layouts.counts - {BATCH})
            return layouts.of(slot) is None or is_listed
        return slot in self._totals or slot in self._pooled

    def _is_the_batchs_read(self, symbol: Expr, last: int) -> bool:
        """Whether a number is read for the tail only, and is no sample's length."""
        trace, step = self._trace, self._trace.reads[symbol].step
        if not any(self.are_whole) or trace.steps.index(step) < last:
            return False
        if step.selection is not None:
            return True
        slots = [slot for own in trace.steps for slot in own.results]
        used: list[Any] = [*trace.value_guards, *(math.prod(slot.shape) for slot in slots)]
        return not any(grows(own, {symbol}) and own.symbols - {*trace.reads} for own in used)

    def _divide(self) -> None:
        trace, layouts = self._trace, self._layouts
        pairs = list(zip(trace.outputs, self.are_whole, strict=True))
        own, shared = ({x for x, whole in pairs if whole == side} for side in (False, True))
        last = max(
            (n for n, step in enumerate(trace.steps) if own.intersection(step.results)), default=0
        )
        reads = {
            r.step: self._is_the_batchs_read(symbol, last) for symbol, r in trace.reads.items()
        }
        seen = set[Slot]()  # by a hook, in whichever form
        for step in reversed(trace.steps):
            results, operands = set(step.results), step.operands()
            if isinstance(step.op, Marker) and operands and not results:
                seen.update(operands)
                continue
            for y in results & seen - own - shared:
                (
                    shared
                    if self._is_whole(y) or (any(self.are_whole) and y in self.of_the_batch)
                    else own
                ).add(y)
            is_own, is_shared = bool(results & own), bool(results & shared)
            if step in reads or (step in trace.effects and not (is_own or is_shared)):
                is_shared = reads.get(step, False) or is_collective(step)
                is_own = not is_shared
            if is_own and (
                named := next((self._pooled[y] for y in results if y in self._pooled), None)
            ):
                self._check_named(named)
                is_own, is_shared, self.flows_back = False, True, True
            for y in step.results[:1] if is_shared else ():
                is_sample = is_own and y.source == Source.SAMPLE and layouts.of(y) is not None
                if is_sample or y not in self.of_the_batch:
                    is_own, is_shared = True, False
            if is_own:
                self._add_to_the_body(step)
                own.update(operands)
            if is_shared:
                self._add_to_the_tail(step, is_own)
                shared.update(operands)
                if step.selection is not None:
                    own.update(
                        x for x in operands if layouts.numbers_rows(x, step.selection.tensor)
                    )

    def _add_to_the_body(self, step: Step) -> None:
        self.body.add(step)
        is_dependent = self.of_the_batch.intersection(step.results) and not isinstance(
            step.op, Marker
        )
        is_apart = step in self._layouts.apart or step.selection is not None
        if is_dependent and not is_apart and not is_random(step.op):
            self.differs_in_a_batch = True

    def _add_to_the_tail(self, step: Step, is_in_the_body: bool) -> None:
        if is_in_the_body and (mixes_samples(step) or (is_random(step.op) and draws(step))):
            raise RefusalError("its samples and its loss share one random draw", step.line)
        if step.is_alone and step not in self._layouts.apart:
            raise RefusalError("a module that runs alone reduces over the batch", step.line)
        self.tail.add(step)

    def _check_named(self, step: Step) -> None:
        if step.is_alone:
            raise RefusalError("a module that runs alone reduces over the batch", step.line)
        if not (self._is_training or is_collective(step)):
            raise MeetingError(
                "it reduces over the batch axis in eval mode, so that each sample would depend on "
                "the others",
                step.line,
            )
