"""Running a plan's graphs. A run may show that one does not serve, or that a hook acts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import hooks, runtime
from ..calls.samples import Samples
from ..trust.places import Values
from ..trust.rehearsal import rehearsed
from ..trust.state import State
from .building import reach_of
from .capture.recording import run_one
from .graph import Graph, Ran
from .hooks import HookCalls
from .learning import Graphs
from .placing import Placement
from .plans import Part, Plan
from .reads import UnservedError
from .results import as_the_model, joined_as_the_model
from .sizes import evaluate
from .trace import BATCH, RefusalError


class HookActsError(Exception):
    """A hook that was taken to look on has changed a value, so the run is for nothing."""

    def __init__(self, hook: hooks.Hook | None, made: list[Any]) -> None:
        """Without a `hook`, one has written to a place that the model reads."""
        self.hook, self.made = hook, made


def _statistics_of(graph: Graph) -> State:
    return State([Values("", x) for x in graph.statistics()])


def _run_served(part: Part, samples: Samples) -> tuple[Part, Ran | None, RefusalError | None]:
    """Returns the part without the samples whose values it does not serve, and its results."""
    graph, count, refusal = part.graph, len(part.rows), None
    if graph.mixes_samples and count < len(samples.alive()):
        return part, None, RefusalError("its batch norm needs all samples in one graph")
    before = _statistics_of(graph)
    while True:
        try:
            return part, part.run(samples), refusal
        except UnservedError as error:
            before.restore()
            refusal = refusal or RefusalError(error.reason, error.line)
            part = part._replace(rows=[r for n, r in enumerate(part.rows) if n not in error.rows])
        # These cannot leave a sample out, or a second run would draw again.
        if graph.mixes_samples or graph.trace.has_drawn or 2 * len(part.rows) < count:
            return part, None, refusal


def with_values_read(graphs: Graphs, plan: Plan, samples: Samples) -> Plan:
    """For masked_vmap: runs the graphs that read values, and hands the loop what they refuse."""
    if not any(part.graph.may_refuse for part in plan.parts):
        return plan
    parts, looped, refusal, results = [], set(plan.looped), plan.refusal, {}
    for part in plan.parts:
        served = part
        if part.graph.may_refuse:
            served, ran, why = _run_served(part, samples)
            graphs.note_misses(plan.known, part.graph, why if ran is None else None)
            refusal, looped = (
                refusal or why,
                looped | {*part.rows} - {*(served.rows if ran else ())},
            )
            if ran is None:
                continue
            results[part.graph] = ran
        parts.append(served)
    return Plan(parts, sorted(looped), refusal, plan.known, results)


def _finished(samples: Samples, graph: Graph, tensors: list[Tensor]) -> Any:
    remaining, counters = iter(tensors), graph.trace.counters
    leaves = [next(remaining) if own is Tensor else own for own in graph.form.leaves]
    for number, formula in counters.items():
        value = evaluate(formula, graph.trace.given(samples.widths) | {BATCH: samples.count})
        leaves[number] = value if (x := leaves[number]) is None else x.new_full((), value)
    result = graph.form.tree.filled(leaves)
    for kept in graph.kept:
        kept.store(remaining)
    return result


def prepare_for_a_compiler(
    plan: Plan, samples: Samples, then: Callable[[Any], Any]
) -> Callable[[], Any] | None:
    """For mask_model. The compiler sees what the returned function does. None if it could not.

    The result passes through `then`, which the compiler does not see.
    """
    part, *others = plan.parts
    if others or not part.suits_a_compiler():
        return None
    run, tensors = part.prepare(samples, is_compiled=True)

    @runtime.uncompiled
    def finish(ran: Ran) -> Any:
        tensors = as_the_model(part.graph, samples, part.rows, ran)
        return then(_finished(samples, part.graph, tensors))

    return lambda: finish(run(tensors))


def run_as_the_model(graphs: Graphs, plan: Plan, samples: Samples, done: Any = ()) -> Any:
    """For mask_model. It may raise an `UnservedError` or a `HookActsError`, and has no effect then.

    `done` are the calls of hooks that an earlier run of this batch has made.
    """
    may_fail = [p.graph for p in plan.parts if p.graph.may_refuse or p.graph.calls_hooks]
    before, results, made = list(map(_statistics_of, may_fail)), [], []
    try:
        for part in plan.parts:
            graph, calls = part.graph, None
            if graph.calls_hooks:
                each = part.lengths(samples)
                calls = HookCalls(
                    Placement(samples, part.rows, each, graph.trace, graph.size), done
                )
            results.append((part, part.run(samples, calls)))
            if calls is not None:
                made += calls.made
                if calls.acting or (calls.made and not plan.known.state.is_unchanged()):
                    raise HookActsError(calls.acting, made if calls.acting else [])
            if graph.may_refuse:
                graphs.note_misses(plan.known, graph, None)
    except (UnservedError, HookActsError) as error:
        for state in before:
            state.restore()
        if isinstance(error, UnservedError):
            graphs.note_misses(plan.known, graph, RefusalError(error.reason, error.line))
        raise
    if len(results) > 1:
        return _finished(samples, *joined_as_the_model(samples, results))
    return _finished(samples, graph, as_the_model(graph, samples, part.rows, results[0][1]))


def take_hooks_into_the_model(graphs: Graphs, samples: Samples, known: hooks.Hook | None) -> bool:
    """Makes those of the user's hooks part of the model that change a value, or else all of them.

    Returns whether there were any that are not part of it yet.
    """
    reach, row = (
        reach_of(graphs.model, samples, graphs.purpose),
        samples.by_size(samples.alive())[0],
    )
    found = [hook for module in reach.modules for hook in hooks.hooks_of(module)]
    users = {
        id(hook.function): hook.function
        for hook in found
        if hook.purpose is hooks.Purpose.USER and hook.module is not graphs.purpose.owner
        if id(hook.function) not in graphs.acting_hooks
    }
    if not users:
        return False

    def acting_in(own: Any) -> set[int]:
        own.run_model(run_one, graphs.model, samples, samples.cut(row), samples.lengths[row])
        return own.acting

    reach.sorts_hooks = True
    with torch.no_grad():
        acting = (rehearsed(reach, acting_in) | {id(known and known.function)}) & users.keys()
    graphs.acting_hooks |= {key: users[key] for key in acting or users}
    graphs.records.forget()
    return True
