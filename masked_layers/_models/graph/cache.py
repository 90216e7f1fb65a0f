"""The graphs of one model: when one is captured, checked and dropped, and which samples it gets."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import runtime, tracing
from ..calls.samples import Lengths, Samples
from ..loop.habits import has_batch_statistics
from ..trust.places import SCALARS, Values
from ..trust.reach import Reach
from ..trust.rehearsal import rehearsal
from ..trust.state import State
from .capture.recording import Purpose, capture, reach_of
from .checking import fault_of
from .graph import Graph, Ran
from .lowering import Variant
from .reads import UnservedError
from .trace import RefusalError

MOST_GRAPHS = 8  # for one form of call and one state of the model
MOST_FORMS = 16
_MOST_FAILURES = 3  # of captures for one form
_MOST_RECAPTURES = 3  # for one cause, unless it then rests
_MOST_MISSES = 3  # calls in a row in which a graph does not serve the values of most samples
_REST = 32  # calls, after which a capture has paid for itself
_log = logging.getLogger("masked_layers")


@dataclass
class _Known:
    """What has been captured for one form of call, while the model was in one state."""

    key: Any
    reach: Reach
    state: State | None = None
    graphs: list[Graph] = field(default_factory=list)
    refusals: list[RefusalError] = field(default_factory=list)
    refused: set[Lengths] = field(default_factory=set)
    calls: int = 0


class Part(NamedTuple):
    graph: Graph
    variant: Variant
    rows: list[int]

    def lengths(self, samples: Samples) -> list[Lengths]:
        return [samples.lengths[row] for row in self.rows]

    def prepare(
        self, samples: Samples, is_compiled: bool = False
    ) -> tuple[Callable[[list[Tensor]], Ran], list[Tensor]]:
        """A function, and the tensors that it takes."""
        each = self.lengths(samples)
        widths = list(map(max, zip(*each, strict=True)))
        tensors = samples.stacked(self.rows, widths)
        if is_compiled:  # or it would compile anew for each layout
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        return self.graph.prepare(each, widths, self.variant), tensors

    def run(self, samples: Samples) -> Ran:
        run, tensors = self.prepare(samples)
        return run(tensors)


class Plan(NamedTuple):
    parts: list[Part]
    looped: list[int]  # the samples that have no graph
    refusal: RefusalError | None  # why they have none
    reach: Reach
    ran: dict[Graph, Ran]  # only a run tells which samples a graph serves, if it reads values

    def bar_to_one_batch(self, samples: Samples) -> RefusalError | None:
        """Why the graphs do not give what the model would give the whole batch."""
        if self.refusal is not None or not self.parts:
            return self.refusal or RefusalError("all samples are empty")
        first = self.parts[0].graph.form
        if len(self.parts) > 1 and any(
            graph.mixes_samples or graph.losses or not graph.form.is_like(first)
            for graph, *_ in self.parts
        ):
            return self.why_several(samples)
        return None

    def why_several(self, samples: Samples) -> RefusalError:
        trace = self.parts[0].graph.trace
        guard = next(filter(None, map(trace.failed_guard, samples.lengths)), None)
        if guard is None:
            return RefusalError("some inputs are empty")
        return RefusalError(f"one graph holds only where {guard}", trace.guards[guard])


class _Restless(NamedTuple):
    """Something that keeps changing, as it was at the last call."""

    key: Any
    state: State
    calls: int  # since it last changed


class Graphs:
    def __init__(self, purpose: Purpose, is_insistent: bool = False) -> None:
        """An insistent one captures again however often the model changes."""
        self._purpose, self._is_insistent = purpose, is_insistent
        self._known: list[_Known] = []  # the latest first
        self._recaptures = Counter[str]()
        self._restless: _Restless | None = None
        self.cause: str | None = None  # of the latest capture
        self.keeps_changing: str | None = None  # a cause of one capture after another

    def count(self) -> int:
        return sum(len(known.graphs) for known in self._known)

    def _find(self, model: Any, samples: Samples) -> _Known:
        self.keeps_changing = None
        modes = torch.is_grad_enabled(), tracing.autocast_state(samples.device)
        key = samples.form, *modes, torch.get_default_dtype(), _is_training(model)
        for known in self._known:
            if known.key == key and known.state is not None and known.state.is_unchanged():
                known.calls += 1
                break
        else:
            known = self._start_anew(model, samples, key)
        if not self._known or self._known[0] is not known:
            self._known = [known, *[old for old in self._known if old is not known]][:MOST_FORMS]
        return known

    def _start_anew(self, model: Any, samples: Samples, key: Any) -> _Known:
        known = [old for old in self._known if old.state is not None]
        before = next((old for old in known if _kind(old.key) == _kind(key)), None)
        if before is None or before.state is None:
            cause = "a new form of call" if known else "the first call"
        else:
            changed = next(iter(before.state.changes()), None) or _changed_argument(before.key, key)
            cause = f"a change of {changed}"
            if before.calls >= _REST:
                self._recaptures[cause] = 0
            if self._recaptures[cause] >= _MOST_RECAPTURES and not self._has_rested(before, key):
                self.keeps_changing = changed
                if not (self._is_insistent or has_batch_statistics(before.reach.called)):
                    reason = f"{changed} keeps changing, and each change would need a new graph"
                    raise (before.refusals or [RefusalError(reason)])[-1].with_traceback(None)
            self._recaptures[cause] += 1
        self._known = [old for old in known if not _holds_replaced(old)]
        self.cause, self._restless = cause, None
        return _Known(key, reach_of(model, samples, self._purpose))

    def _has_rested(self, before: _Known, key: Any) -> bool:
        last, calls = self._restless, 0
        if last is not None and last.key == key and not last.state.changes():
            calls = last.calls + 1
        assert before.state is not None
        self._restless = _Restless(key, State(before.state.changed()), calls)
        return calls >= _REST

    def _capture(self, model: Any, known: _Known, samples: Samples, rows: list[int]) -> None:
        lengths = samples.lengths[rows[0]]
        try:
            graph = capture(model, samples, rows[0], known.reach, self._purpose)
            # Beside another graph, one for a single length is a special case, as for length 1.
            if graph.pinned is not None and not known.graphs and min(lengths) > 1:
                reason = f"its graph would hold only where {graph.pinned}"
                raise RefusalError(reason, graph.trace.guards[graph.pinned])
            if not any(old.absorbs(graph) for old in known.graphs):
                known.graphs.append(graph)
            _log.info("captured a graph at the lengths %s, after %s", list(lengths), self.cause)
        except RefusalError as refusal:
            known.refusals.append(RefusalError(refusal.reason, refusal.line))
            known.refused.add(lengths)
        known.state = State(known.reach.places)

    def _why_not(self, known: _Known, lengths: Lengths) -> RefusalError | None:
        """None if a capture is worth trying."""
        if not runtime.is_eager():
            return RefusalError("no graph can be captured under torch.func or a tracer")
        is_hopeless = not known.graphs and any(min(old, default=2) > 1 for old in known.refused)
        if known.refusals and (
            is_hopeless or lengths in known.refused or len(known.refusals) >= _MOST_FAILURES
        ):
            return known.refusals[-1]
        if len(known.graphs) >= MOST_GRAPHS:
            trace = known.graphs[0].trace
            guard = trace.failed_guard(lengths)
            reason = (
                f"it needs more than {MOST_GRAPHS} graphs, of which one holds only where {guard}"
            )
            return RefusalError(reason, trace.guards.get(guard, ""))  # type: ignore[arg-type]
        return None

    def _checked(
        self, model: Any, known: _Known, samples: Samples, part: Part
    ) -> Variant | RefusalError:
        """The part's variant, or else the plain one, once it has passed the check."""
        graph, rows = part.graph, part.rows
        is_varied = len(rows) > 1 and (
            part.variant.is_full
            or bool(graph.trace.reads)
            or len({samples.lengths[r] for r in rows}) > 1
        )
        for variant in (part.variant, part.variant._replace(uses_varlen=False), Variant()):
            if variant not in graph.faults and (variant, is_varied) not in graph.passed:
                if not runtime.is_eager():
                    return RefusalError("no graph can be checked under torch.func or a tracer")
                fault = fault_of(model, graph, variant, samples, rows, known.reach, self._purpose)
                known.state = State(known.reach.places)
                if fault is None:
                    graph.passed |= {(variant, is_varied), (variant, False)}
                else:
                    graph.faults[variant] = fault
                    _log.info("dropped %s of a graph, since %s", variant, fault)
            if variant not in graph.faults:
                return variant
        return graph.faults[Variant()]

    def _run_reading(
        self, model: Any, known: _Known, samples: Samples, part: Part
    ) -> tuple[Part, Ran | None, RefusalError | None]:
        """The part without the samples whose values its graph does not serve, and its results."""
        graph, count, refusal = part.graph, len(part.rows), None
        # These cannot leave a sample out, and a run of theirs cannot be thrown away.
        needs_all = self._purpose.owner is not None or graph.mixes_samples
        if graph.mixes_samples and count < len(samples.alive()):
            return part, None, RefusalError("its batch norm needs all samples in one graph")
        before = State([Values("", x) for x in graph.statistics()])
        while Variant() not in graph.faults:
            try:
                if not graph.passed:  # the check needs samples that are served
                    with rehearsal(known.reach), torch.no_grad():
                        part._replace(variant=Variant()).run(samples)
                if isinstance(found := self._checked(model, known, samples, part), RefusalError):
                    return part, None, found
                part = part._replace(variant=found)
                ran, graph.misses = part.run(samples), 0
                return part, ran, refusal
            except UnservedError as error:
                before.restore()
                refusal = refusal or RefusalError(error.reason, error.line)
                part = part._replace(
                    rows=[r for n, r in enumerate(part.rows) if n not in error.rows]
                )
            if needs_all or graph.trace.has_drawn or 2 * len(part.rows) < count:
                graph.misses += 1
                if graph.misses >= _MOST_MISSES and not graph.mixes_samples:
                    graph.faults[Variant()] = refusal
                return part, None, refusal
        return part, None, graph.faults[Variant()]

    def _capture_for_length_1(self, model: Any, known: _Known, samples: Samples) -> None:
        """Before any sample is placed, since the graph of the longest may come to serve it too."""
        if (1,) in samples.lengths:
            for row in samples.by_size(samples.alive())[0], samples.lengths.index((1,)):
                lengths = samples.lengths[row]
                is_served = any(graph.serves(lengths) for graph in known.graphs)
                if not is_served and self._why_not(known, lengths) is None:
                    self._capture(model, known, samples, [row])

    def plan(self, model: Any, samples: Samples, is_compiled: bool = False) -> Plan:
        try:
            known = self._find(model, samples)
        except RefusalError as restless:
            return Plan([], samples.alive(), restless, self._known[0].reach, {})
        rows, parts, looped = samples.alive(), list[Part](), list[int]()
        refusal, tried, results = None, 0, {}
        self._capture_for_length_1(model, known, samples)
        while rows:
            for graph in known.graphs[tried:]:
                served = [row for row in rows if graph.serves(samples.lengths[row])]
                if not served:
                    continue
                rows = [] if len(served) == len(rows) else sorted({*rows} - {*served})
                part = Part(graph, graph.variant_for(samples, served, is_compiled), sorted(served))
                if graph.trace.reads:
                    part, ran, why = self._run_reading(model, known, samples, part)
                    if ran is not None:
                        parts.append(part)
                        results[graph] = ran
                    refusal = refusal or why
                    looped += {*served} - {*(() if ran is None else part.rows)}
                elif isinstance(found := self._checked(model, known, samples, part), RefusalError):
                    refusal, looped = refusal or found, looped + served
                else:
                    parts.append(part._replace(variant=found))
            if not (rows := samples.by_size(rows)):
                break
            tried = len(known.graphs)
            if (reason := self._why_not(known, samples.lengths[rows[0]])) is None:
                self._capture(model, known, samples, rows)
            else:
                refusal = refusal or reason
                looped.append(rows.pop(0))
        return Plan(parts, sorted(looped), refusal, known.reach, results)


def _is_training(model: Any) -> bool | None:
    return getattr(getattr(model, "__self__", model), "training", None)


def _kind(key: Any) -> Any:
    """Without the values of the arguments that are no tensors."""
    (entries, *form), *modes = key
    kinds = [(entry.name, entry.tree, len(entry.leaves)) for entry in entries]
    return kinds, form, modes


def _changed_argument(old: Any, new: Any) -> str:
    pairs = zip(old[0][0], new[0][0], strict=True)
    return next((f"the argument {a.name}" for a, b in pairs if a != b), "the model")


def _holds_replaced(known: _Known) -> bool:
    """A flag may be turned back, but no graph must keep a replaced weight alive."""
    assert known.state is not None
    old = runtime.pytree.tree_leaves(list(known.state.changes().values()))
    return not all(isinstance(own, (*SCALARS, torch.dtype, torch.device)) for own in old)
