"""Capturing and checking, until what is known of a call is enough for a plan."""

import logging
from dataclasses import replace
from typing import Any

from ..._core import runtime
from ..._core.interpreter import with_room
from ..calls.samples import Lengths, Samples
from ..explanation import Ledger
from ..trust.state import State
from .building import Purpose, capture, reach_of
from .cache import Records, form_of
from .checking import UncheckedError, fault_of
from .graph import Graph
from .known import Known
from .lowering import Variant
from .plans import Part, Plan, Uncaptured, plan_for
from .trace import RefusalError
from .twins import does_the_same

_MOST_MISSES = 3  # calls in a row in which a graph does not serve the values of most samples
_TRACED = RefusalError("no graph can be captured or checked under torch.func or a tracer")

_log = logging.getLogger("masked_layers")


class Graphs:
    """The graphs of one model."""

    def __init__(
        self, model: Any, purpose: Purpose, ledger: Ledger, is_insistent: bool = False
    ) -> None:
        self._ledger = ledger
        self.model, self.purpose, self.records = model, purpose, Records(is_insistent)
        self.acting_hooks: dict[int, Any] = {}  # the user's that change a value, by their ids

    def _known(self, samples: Samples) -> Known:
        form = form_of(self.purpose.owner or self.model, samples)
        if known := self.records.find(form) or self.records.bar_to_a_new_one(form):
            return known
        reach = with_room(reach_of, self.model, samples, self.purpose)
        reach.acting_hooks = None if self.purpose.owner is None else set(self.acting_hooks)
        return Known(form, reach, reach.first_state)

    def plan(self, samples: Samples, is_compiled: bool = False) -> Plan:
        """Raises a `ModelError` if the model refuses one of the samples, and remembers none."""
        known = self._known(samples)
        if isinstance(found := plan_for(known, samples, self.purpose, is_compiled), Plan):
            return found
        return with_room(self._learn, known, samples, is_compiled)

    def _learn(self, known: Known, samples: Samples, is_compiled: bool) -> Plan:
        unchecked = dict[tuple[Graph, Variant], None]()
        while True:
            now = replace(known, verdicts={**known.verdicts, **unchecked}) if unchecked else known
            if isinstance(found := plan_for(now, samples, self.purpose, is_compiled), Plan):
                return found._replace(known=known) if unchecked else found
            if not runtime.is_eager():
                return plan_for(replace(now, bar=_TRACED), samples, self.purpose, is_compiled)  # type: ignore[return-value]
            try:
                if isinstance(found, Uncaptured):
                    cause = "a new length" if known.graphs or known.refusals else self.records.cause
                    self._ledger.captures[str(cause)] += 1
                    with self._ledger.timing("captures"):
                        known = self._with_a_capture(known, samples, found.row)
                else:
                    with self._ledger.timing("checks"):
                        known = self._with_a_verdict(known, samples, found.part)
            except UncheckedError:  # so a later batch is checked
                unchecked[found.part.graph, found.part.variant] = None  # type: ignore[union-attr]
            self.records.keep(known)

    def _with_a_capture(self, known: Known, samples: Samples, row: int) -> Known:
        lengths = samples.lengths[row]
        try:
            graph = capture(self.model, samples, row, known.reach, self.purpose)
            # Beside another graph, one for a single length is a special case, as for length 1.
            if graph.pinned is not None and not known.graphs and min(lengths) > 1:
                reason = f"its graph would hold only where {graph.pinned}"
                raise RefusalError(reason, graph.trace.guards[graph.pinned])
            if not graph.serves(lengths):
                raise RefusalError("its graph does not serve the sample that it was captured on")
        except RefusalError as refusal:
            refusals = {**known.refusals, lengths: type(refusal)(refusal.reason, refusal.line)}
            return replace(known, refusals=refusals, state=_watching(known, known.graphs))
        _log.info("captured a graph at the lengths %s, after %s", list(lengths), self.records.cause)
        known = self._with_the_graph(known, graph, lengths)
        return replace(known, state=_watching(known, known.graphs))

    def _with_the_graph(self, known: Known, graph: Graph, lengths: Lengths) -> Known:
        """A graph that is known already spares a new one its programs and their checks."""
        for old in known.graphs:
            if (wider := old.absorbing(graph)) is not None and wider.serves(lengths):
                verdicts = {(wider, v): fault for v, fault in known.verdicts_on(old).items()}
                graphs = tuple(wider if own is old else own for own in known.graphs)
                return replace(known, graphs=graphs, verdicts={**known.verdicts, **verdicts})
        for other in self.records:
            for old in other.graphs:
                if not any(other.verdicts_on(old).values()) and does_the_same(old, graph):
                    passed = {(old, variant): None for variant in other.verdicts_on(old)}
                    verdicts = {**known.verdicts, **passed}
                    return replace(known, graphs=(*known.graphs, old), verdicts=verdicts)
        return replace(known, graphs=(*known.graphs, graph))

    def _with_a_verdict(self, known: Known, samples: Samples, part: Part) -> Known:
        graph, variant, rows = part
        if (fault := fault_of(self.model, graph, variant, samples, rows, known.reach)) is not None:
            _log.info("dropped %s of a graph, since %s", variant, fault)
        verdicts = {**known.verdicts, (graph, variant): fault}
        return replace(known, verdicts=verdicts, state=_watching(known, known.graphs))

    def note_misses(self, known: Known, graph: Graph, refusal: RefusalError | None) -> None:
        """With a `refusal`, the graph has not served the values of most samples."""
        if refusal is None and not known.misses.get(graph):
            return
        misses = 0 if refusal is None else known.misses.get(graph, 0) + 1
        verdicts = dict(known.verdicts)
        if misses >= _MOST_MISSES and not (graph.mixes_samples or graph.meeting.needs_a_graph):
            verdicts |= dict.fromkeys(
                [*(k for k in verdicts if k[0] is graph), (graph, Variant())], refusal
            )
        self.records.keep(replace(known, misses={**known.misses, graph: misses}, verdicts=verdicts))


def _watching(known: Known, graphs: tuple[Graph, ...]) -> State:
    """Returns the state that the record depends on, without what a graph renews at each call."""
    first, kept = (
        known.reach.first_state,
        [own for graph in graphs for own in graph.kept if own.form],
    )
    return (
        first.without([own.place for own in kept], [own.stand_in() for own in kept])
        if kept
        else first
    )
