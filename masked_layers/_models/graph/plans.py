"""Which graph takes which samples of a batch. Nothing here runs the model or changes a record."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.samples import Lengths, Samples
from .building import Purpose
from .graph import Graph, Ran
from .hooks import HookCalls
from .known import Known
from .lowering import Variant
from .meeting.totals import BARE_LENGTH
from .sizes import evaluate
from .trace import BATCH, RefusalError

MOST_GRAPHS = 8  # for one form of call and one state of the model
_USUAL_LENGTH = 16
_MOST_FAILURES = 3  # of captures for one form


class Part(NamedTuple):
    graph: Graph
    variant: Variant
    rows: list[int]

    def lengths(self, samples: Samples) -> list[Lengths]:
        return [samples.lengths[row] for row in self.rows]

    def prepare(
        self, samples: Samples, is_compiled: bool = False, hooks: HookCalls | None = None
    ) -> tuple[Callable[[list[Tensor]], Ran], list[Tensor]]:
        """Returns a function, and the tensors that it takes."""
        each = self.lengths(samples)
        widths = list(map(max, zip(*each, strict=True)))
        tensors = samples.stacked(self.rows, widths)
        if is_compiled:  # or it would compile anew for each layout
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        return self.graph.prepare(each, widths, self.variant, hooks), tensors

    def run(self, samples: Samples, hooks: HookCalls | None = None) -> Ran:
        run, tensors = self.prepare(samples, hooks=hooks)
        return run(tensors)

    def suits_a_compiler(self) -> bool:
        return self.graph.suits_a_compiler() and (
            self.variant.is_compiled or not self.variant.packs
        )


class Plan(NamedTuple):
    parts: list[Part]
    looped: list[int]  # the samples that have no graph
    refusal: RefusalError | None  # why they have none
    known: Known
    ran: Mapping[
        Graph, Ran
    ] = {}  # only a run tells which samples a graph serves, if it reads values

    def why_several(self, samples: Samples) -> RefusalError:
        trace = self.parts[0].graph.trace
        guard = next(filter(None, map(trace.failed_guard, samples.lengths)), None)
        if guard is None:
            return RefusalError("some inputs are empty")
        return RefusalError(f"one graph holds only where {guard}", trace.guards[guard])

    def all_looped(self, samples: Samples, refusal: RefusalError) -> "Plan":
        return Plan([], samples.alive(), refusal, self.known)


class Uncaptured(NamedTuple):
    """In place of a plan: a sample that no graph serves, and that may have one."""

    row: int


class Unchecked(NamedTuple):
    """In place of a plan: a part that has yet to pass the check."""

    part: Part


def _bar_to_a_capture(known: Known, lengths: Lengths) -> RefusalError | None:
    if known.bar is not None:
        return known.bar
    refusals = known.refusals
    is_hopeless = not known.graphs and any(min(old, default=2) > 1 for old in refusals)
    if lengths in refusals or is_hopeless or len(refusals) >= _MOST_FAILURES:
        return refusals.get(lengths) or list(refusals.values())[-1]
    if len(known.graphs) >= MOST_GRAPHS:
        trace = known.graphs[0].trace
        guard = trace.failed_guard(lengths)
        reason = f"it needs more than {MOST_GRAPHS} graphs, of which one holds only where {guard}"
        return RefusalError(reason, trace.guards.get(guard, ""))  # type: ignore[arg-type]
    return None


def _bar_to_one_batch(plan: Plan, samples: Samples) -> RefusalError | None:
    """Returns why these graphs do not give what the model would give the whole batch."""
    if plan.refusal is not None:
        return plan.refusal
    (graph, _, rows), *others = plan.parts
    is_sharded = plan.known.reach.fetching and plan.known.reach.is_sharded()
    if others and any(
        is_sharded
        or own.mixes_samples
        or own.meeting.has_a_tail
        or not own.form.is_like(graph.form)
        for own, *_ in plan.parts
    ):
        return plan.why_several(samples)
    if is_sharded and graph.trace.value_guards:  # a second run would leave the other ranks waiting
        return RefusalError("it branches on values", next(iter(graph.trace.value_guards.values())))
    if not graph.meeting.has_a_tail:
        return None
    each = [
        graph.trace.given(own) | {BATCH: len(rows)} for own in {samples.lengths[r] for r in rows}
    ]
    for guard, line in graph.meeting.guards.items():
        if not all(evaluate(guard, given) for given in each):
            return RefusalError(f"the graph of its loss holds only where {guard}", line)
    for size, line in graph.meeting.bare_lengths.items():
        if len({evaluate(size, given) for given in each}) > 1:
            return RefusalError(BARE_LENGTH, line)
    return None


def _with_a_sound_variant(known: Known, part: Part) -> Part | Unchecked | RefusalError:
    """A variant that has failed the check gives way to a plainer one."""
    for variant in (part.variant, part.variant._replace(uses_varlen=False), Variant()):
        if (part.graph, variant) not in known.verdicts:
            return known.bar or Unchecked(part._replace(variant=variant))
        if (fault := known.verdicts[part.graph, variant]) is None:
            return part._replace(variant=variant)
    assert fault is not None
    return fault


def _cheapest_first(samples: Samples, rows: list[int]) -> list[int]:
    """A capture runs its sample. One that is very short may be a special case of the model."""
    order = samples.by_size(rows)
    usual = [row for row in order if min(samples.lengths[row], default=0) >= _USUAL_LENGTH]
    return usual[::-1] + order[len(usual) :] if usual == order[: len(usual)] else order


def plan_for(
    known: Known, samples: Samples, purpose: Purpose, is_compiled: bool
) -> Plan | Uncaptured | Unchecked:
    """A graph for mask_model takes all of a batch, or else the loop does."""
    rows, parts, refusal = samples.alive(), list[Part](), None
    for graph in known.graphs:
        if served := [row for row in rows if graph.serves(samples.lengths[row])]:
            rows = [] if len(served) == len(rows) else sorted({*rows} - {*served})
            variant = graph.variant_for(samples, served, is_compiled)
            parts.append(
                Part(graph, variant if purpose.may_pack or not variant.packs else Variant(), served)
            )
    for row in _cheapest_first(samples, rows):
        if (bar := _bar_to_a_capture(known, samples.lengths[row])) is None:
            return Uncaptured(row)
        refusal = refusal or bar
    plan = Plan(parts, rows, refusal, known)
    if purpose.owner is not None and (bar := _bar_to_one_batch(plan, samples)) is not None:
        return plan.all_looped(samples, bar)
    sound = []
    for part in parts:
        if isinstance(found := _with_a_sound_variant(known, part), Unchecked):
            return found
        if isinstance(found, Part):
            sound.append(found)
        elif purpose.owner is not None:
            return plan.all_looped(samples, found)
        else:
            refusal, rows = refusal or found, sorted(rows + part.rows)
    return Plan(sound, rows, refusal, known)
