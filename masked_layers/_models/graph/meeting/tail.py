"""From a trace with a symbolic batch size to a trace of one sample, with the steps that run once.

The body is all that reaches an output of a single sample, and runs with a batch size of 1. The tail
is the rest, such as a loss. It gives what the model would give if the batch needed no padding. A
step of the tail still runs on each sample where that keeps them apart, and else on the whole batch.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...._core.tracing import name_of
from ..registry import RULES, axes_of
from ..rules.norms import is_plain_norm, mixes_samples
from ..sizes import Expr, evaluate
from ..trace import (
    BATCH,
    Boxed,
    Marker,
    RefusalError,
    Selection,
    Slot,
    Source,
    Step,
    Trace,
    leaves,
    map_arguments,
)
from .crossings import COMBINE, COMBINED, GATHER, SPLIT
from .layouts import Layout, Layouts
from .parts import Parts, is_collective
from .totals import Total, bare_parts, for_one, grows

_SUM = torch.ops.aten.sum.dim_IntList
_MOVING = {"select", "slice", "permute", "reshape", "clone", "contiguous", "_to_copy"}


class Output(NamedTuple):
    """How the model gives one of its tensors to a batch."""

    layout: Layout | None  # None if it has no axis for the samples
    is_shared: bool = False  # whether it has nothing to do with the samples
    sample_axes: tuple[int, ...] = ()  # of a tensor for the whole batch


class Meeting(NamedTuple):
    """How the samples of a graph meet, and how its outputs make the batch's."""

    outputs: list[Output]
    has_a_tail: bool = False
    flows_back: bool = False  # whether the tail reaches the samples, as a batch norm by hand does
    differs_in_a_batch: bool = False  # whether the model's own body would let the samples meet
    bare_lengths: Mapping[Expr, str] = {}  # what all samples must agree on, with the model's line
    guards: Mapping[Expr, str] = {}  # the conditions of the tail on the batch size
    needs_a_graph: bool = False  # whether the tail is more than the loop can give a meaning


class _Splitter:
    def __init__(self, general: Trace, is_training: bool) -> None:
        self._general, self._layouts = general, Layouts(general)
        self._parts = Parts(general, self._layouts, is_training)
        self._counts = set(self._layouts.counts)
        self._agreed: set[Expr] = set()  # numbers that were read from a tensor of the whole batch
        self._own: dict[Slot, Slot] = {}  # in the body
        self._tail: dict[Slot, Slot] = {}
        self._crossed: dict[Slot, Slot] = {}  # the other form of each new slot
        self._listed: set[Slot] = set()  # indices that count from each sample's own first row
        self._selections: dict[Selection, bool] = {}
        self._symbols = {read.step: symbol for symbol, read in general.reads.items()}
        self._bare: dict[Expr, str] = {}
        self._bare_since: dict[Slot, str] = {}  # the line at which a length has entered a value
        self.trace = replace(general, steps=[], effects=[], reads={})
        self.trace.inputs = [self._own.setdefault(x, self._one(x)) for x in general.inputs]

    @staticmethod
    def _one(slot: Slot, **changed: Any) -> Slot:
        shape, formula = tuple(map(for_one, slot.shape)), for_one(slot.formula)
        return replace(slot, **{"shape": shape, "formula": formula} | changed)

    @staticmethod
    def _whole(slot: Slot) -> Slot:
        return replace(slot, shape=slot.example, formula=None, source=Source.SAMPLE, is_whole=True)

    def _add(self, like: Step, results: list[Slot], **changed: Any) -> Step:
        self.trace.steps.append(step := replace(like, results=results, **changed))
        return step

    def _emit(self, step: Step, arguments: dict[str, Any], results: list[Slot]) -> list[Slot]:
        new = self._add(step, results, arguments=arguments)
        if step in self._general.effects:
            self.trace.effects.append(new)
        if (symbol := self._symbols.get(step)) is not None:
            self.trace.reads[symbol] = self._general.reads[symbol]._replace(step=new)
            if new.operands()[0].is_whole:
                self._counts.discard(symbol)
                self._agreed.add(symbol)
        return results

    def _emit_for_each(self, step: Step, operand: Any) -> list[Slot]:
        arguments = map_arguments(
            lambda x: operand(x) if isinstance(x, Slot) else for_one(x), step.arguments
        )
        given = list(leaves(arguments.values()))
        sources = [
            x.source if isinstance(x, Slot) else Source.LENGTHS
            for x in given
            if isinstance(x, (Slot, Expr))
        ]
        source = max([*sources, Source.MODEL])
        return self._emit(
            step,
            arguments,
            [
                self._one(x, source=source if x.source < Source.SAMPLE else x.source)
                for x in step.results
            ],
        )

    def _total(self, value: Any, line: str) -> Any:
        if not isinstance(value, Expr):
            return value
        for part in bare_parts(value, self._counts):
            if not self._general.is_from_values(part):
                self._bare.setdefault(part, line)
        return Total(value, frozenset(self._counts), line)

    def _in_the_body(self, slot: Slot) -> Slot:
        if slot.tensor is not None:
            return slot
        return (
            self._own[slot] if slot in self._own else self._for_each(slot, self._parts.maker[slot])
        )

    def _in_the_tail(self, slot: Slot) -> Slot:
        return self._tail[slot] if slot in self._tail else self._in_the_body(slot)

    def _is_spread(self, slot: Slot) -> bool:
        """Whether the tail has it whole, though it has an axis for the samples."""
        return self._in_the_tail(slot).is_whole and bool(self._layouts.axes(slot))

    def _for_each(self, slot: Slot, user: Step) -> Slot:
        """Returns a tensor of the tail as each sample's own part."""
        if not self._is_spread(slot):
            return self._in_the_tail(slot)
        if (whole := self._tail[slot]) not in self._crossed:
            layout = self._layouts.of(slot)
            assert layout is not None
            arguments = {
                "x": whole,
                "axis": layout.axis,
                "outer": self._total(layout.outer or 1, user.line),
            }
            results = [self._one(slot, source=Source.SAMPLE, formula=None)]
            step = self._add(user, results, op=SPLIT, arguments=arguments, rule=None, has_grad=True)
            self._crossed[whole] = step.results[0]
        return self._crossed[whole]

    def _for_all(self, slot: Slot, user: Step) -> Slot:
        """Returns a tensor of the tail as one for the whole batch."""
        own = self._in_the_tail(slot)
        if own.is_whole or not (slot in self._parts.of_the_batch or slot in self._parts.of_lengths):
            return own
        if own not in self._crossed:
            if slot in self._listed:
                raise RefusalError("its loss computes with the numbers of rows", user.line)
            layout, line = self._layouts.of(slot), self._bare_since.get(slot, user.line)
            bare = [size for size in slot.shape if not grows(size, self._counts)]
            bare += [] if layout else sorted(self._lengths_in(slot), key=repr)
            arguments = {
                "x": own,
                "axis": layout and layout.axis,
                "outer": self._total((layout and layout.outer) or 1, line),
                "agreed": [self._total(size, line) for size in bare],
            }
            results = [self._whole(slot)]
            self._add(user, results, op=GATHER, arguments=arguments, rule=None, has_grad=True)
            self._crossed[own] = results[0]
        return self._crossed[own]

    def _lengths_in(self, slot: Slot) -> set[Expr]:
        return self._parts.of_lengths.get(slot, set()) - self._agreed

    def _has_a_bare_length(self, step: Step) -> bool:
        """Whether running it on the whole batch would need all samples to be equally long."""
        values: list[Any] = [size for x in (*step.operands(), *step.results) for size in x.shape]
        values += [(self._layouts.of(x) or Layout(0)).outer for x in step.operands()]
        parts = [
            p
            for own in (*values, *leaves(step.arguments.values()))
            for p in bare_parts(own, self._counts)
        ]
        return any(part.symbols - self._agreed for part in parts) or any(
            self._lengths_in(x) and not (self._layouts.axes(x) or self._in_the_tail(x).is_whole)
            for x in step.operands()
        )

    def _stays_within_samples(self, selection: Selection) -> bool:
        if selection not in self._selections:
            x, layouts = selection.tensor, self._layouts
            at, layout = selection.indices, layouts.of(x)
            rows = at[layout.axis] if layout and layout.axis < len(at) else None
            is_numbered = rows is not None and layouts.numbers_rows(rows, x)
            others = [own for own in (x, *at) if own and not (is_numbered and own is rows)]
            self._selections[selection] = (
                is_numbered or rows in self._listed or layouts.is_over_the_batch(selection)
            ) and not any(own in self._tail and self._is_spread(own) for own in others)
        return self._selections[selection]

    def _selecting(self, step: Step) -> list[Slot]:
        assert step.selection is not None
        x = step.selection.tensor

        def operand(slot: Slot) -> Slot:
            is_rows = slot in step.selection.indices and self._layouts.numbers_rows(slot, x)  # type: ignore[union-attr]
            return self._in_the_body(slot) if is_rows else self._for_each(slot, step)

        self._listed.update(step.results if step.selection.name == "nonzero" else ())
        return self._emit_for_each(step, operand)

    def _combining(self, step: Step) -> list[Slot]:
        """Each sample reduces its own entries, and one more reduction joins those."""
        (out,), name, count = step.results, name_of(step.op), None
        arguments = map_arguments(
            lambda x: self._for_each(x, step) if isinstance(x, Slot) else x, step.arguments
        )
        part, changed = self._one(out, formula=None, source=Source.SAMPLE), {}
        if name == "mean":
            x = step.operands()[0]
            count = for_one(math.prod(x.shape[a] for a in axes_of(arguments["dim"], len(x.shape))))
            changed = {"op": _SUM, "rule": RULES[_SUM]}
        if name in ("mean", "sum") and out.dtype.is_floating_point:
            part.dtype = arguments["dtype"] = torch.promote_types(out.dtype, torch.float32)
        self._add(step, [part], arguments=arguments, **changed)
        given = {"x": part, "how": COMBINED[name], "order": arguments.get("ord"), "count": count}
        return self._add(step, [self._whole(out)], op=COMBINE, arguments=given, rule=None).results

    def _can_combine(self, step: Step) -> bool:
        if name_of(step.op) not in COMBINED or not self._layouts.reduces_the_batch(step):
            return False
        own: list[Any] = [self._layouts.of(x) for x in step.operands() if self._layouts.axes(x)]
        if name_of(step.op) == "einsum" and len(self._layouts.labels(step)[0]) > 1:
            return False
        return (
            len({layout.outer for layout in own} - {None}) < 2
            and not step.results[0].ragged()
            and step.arguments.get("ord", 1) > 0
            and (len(own) > 1 or name_of(step.op) != "matmul")
        )

    def _run_in_the_tail(self, step: Step) -> list[Slot]:
        layouts, operands = self._layouts, step.operands()
        if step.selection is not None and self._stays_within_samples(step.selection):
            return self._selecting(step)
        if self._listed.intersection(operands):
            if name_of(step.op) not in _MOVING or step not in layouts.apart:
                raise RefusalError("its loss computes with the numbers of rows", step.line)
            self._listed.update(step.results)
        spread = [x for x in operands if self._is_spread(x)]
        is_bare = self._has_a_bare_length(step)
        # Whole numbers may count the rows of the batch, which mean nothing to one sample.
        may_split = is_bare and all(
            layouts.of(x) and (x.dtype.is_floating_point or x.dtype == torch.bool) for x in spread
        )
        is_agreed = any(grows(n, self._agreed) for x in step.results for n in x.shape)
        if (may_split or not spread) and not is_agreed and not is_collective(step):
            if step in layouts.apart:
                return self._emit_for_each(step, lambda x: self._for_each(x, step))
            if self._can_combine(step):
                return self._combining(step)
            has_samples = any(layouts.axes(x) for x in (*operands, *step.results))
            is_counted = any(grows(n, self._counts) for n in leaves(step.arguments.values()))
            if is_bare and not (has_samples or is_counted):  # a sample may yet use it as its own
                self._bare_since |= dict.fromkeys(step.results, self._line_of_length(step))
                return self._emit_for_each(step, self._in_the_tail)
        if mixes_samples(step) and not is_plain_norm(step):
            raise RefusalError("its batch norm takes a tensor of the whole batch", step.line)
        arguments = map_arguments(
            lambda x: self._for_all(x, step) if isinstance(x, Slot) else self._total(x, step.line),
            step.arguments,
        )
        return self._emit(step, arguments, [*map(self._whole, step.results)])

    def _line_of_length(self, step: Step) -> str:
        return next(
            (self._bare_since[x] for x in step.operands() if x in self._bare_since), step.line
        )

    def _run_hook(self, step: Step) -> None:
        """A hook sees each tensor in the form that exists, and hands it on in that form."""
        results = step.results

        def operand(slot: Slot) -> Slot:
            return self._own.get(slot) or self._in_the_tail(slot)

        if not results:
            layouts = Boxed([*map(self._layouts.of, step.operands())])
            self._emit(
                step,
                map_arguments(lambda x: operand(x) if isinstance(x, Slot) else x, step.arguments)
                | {"layouts": layouts},
                [],
            )
            return
        for known, needed in ((self._own, self._parts.body), (self._tail, self._parts.tail)):
            if step in needed:
                x = step.operands()[0]
                old = self._in_the_body(x) if known is self._own else self._in_the_tail(x)
                arguments = step.arguments | {"x": old}
                (known[results[0]],) = self._emit(step, arguments, [replace(old, tensor=None)])

    def run(self) -> Meeting:
        parts, general = self._parts, self._general
        for step in general.steps:
            if isinstance(step.op, Marker) and step.operands() and not is_collective(step):
                self._run_hook(step)
                continue
            if step in parts.body:
                results = self._emit_for_each(step, self._in_the_body)
                self._own.update(zip(step.results, results, strict=True))
            if step in parts.tail:
                self._tail.update(zip(step.results, self._run_in_the_tail(step), strict=True))
        outputs, self.trace.outputs = [], []
        for slot, is_whole in zip(general.outputs, parts.are_whole, strict=True):
            if is_whole:
                self.trace.outputs.append(self._for_all(slot, parts.maker[slot]))
                axes = tuple(axis for axis, size in enumerate(slot.shape) if size == BATCH)
                outputs.append(Output(None, sample_axes=axes))
            else:
                self.trace.outputs.append(self._in_the_body(slot))
                is_shared = slot not in parts.of_the_batch and slot not in parts.of_lengths
                outputs.append(Output(self._layouts.of(slot), is_shared))
        has_a_tail = any(x.is_whole for step in self.trace.steps for x in step.results)
        guards = {own: line for own, line in general.guards.items() if BATCH in own.symbols}
        found = has_a_tail, parts.flows_back, parts.differs_in_a_batch, self._bare
        steps = self.trace.steps
        needs_a_graph = parts.flows_back or any(
            step.op is GATHER
            or any(isinstance(own, Total) for own in leaves(step.arguments.values()))
            for step in steps
        )
        return Meeting(outputs, *found, guards if has_a_tail else {}, needs_a_graph)


def split(general: Trace, is_training: bool, example_count: int) -> tuple[Trace, Meeting]:
    """`example_count` is the batch size of the capture, at which its conditions hold."""
    general.prune()
    splitter = _Splitter(general, is_training)
    meeting, trace = splitter.run(), splitter.trace
    trace.guards = _at(general.guards, example_count)
    trace.value_guards = _at(general.value_guards, 1)
    return trace, meeting


def _at(guards: Mapping[Expr, str], count: int) -> dict[Expr, str]:
    each = [(evaluate(guard, {BATCH: count}), line) for guard, line in guards.items()]
    return {guard: line for guard, line in each if isinstance(guard, Expr)}
