"""The choice of a route for each call: the fastest that is known to be right."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .calls.samples import Samples
from .explanation import Explanation, Route

if TYPE_CHECKING:
    from .graph.cache import Graphs, Plan
    from .held import Held


class Choice(NamedTuple):
    route: Route | None  # None if no route is right
    reason: Any = None  # why no faster one serves
    plan: "Plan | None" = None


def choose(
    model: Callable[..., Any],
    samples: Samples,
    graphs: Callable[[], "Graphs"],
    held: "Held | None" = None,
    prefers_graphs: bool = True,
    is_compiled: bool = False,
) -> Choice:
    """`held` is what mask_model knows of this call. masked_vmap has graphs and the loop only."""
    if held is not None and samples.is_full() and held.may_run_as_it_is():
        return Choice("plain", "nothing is padded")
    if held is not None and held.is_alone:
        return Choice("loop", "alone=True asks for it")

    def by_graphs() -> Choice:
        if held is not None and (bar := held.bar_to_graphs()) is not None:
            return Choice(None, bar)
        plan = graphs().plan(model, samples, is_compiled)
        why = plan.refusal if held is None else plan.bar_to_one_batch(samples)
        return Choice("graph" if why is None else None, why, plan)

    first = by_graphs() if prefers_graphs else Choice(None, "skip_padding is off")
    if first.route is not None:
        return first
    if held is None:
        return first._replace(route="loop")

    if (objection := held.objection_to_eager()) is None:
        return Choice("eager", first.reason)
    if held.bar_to_the_loop() is None:
        return Choice("loop", objection)
    last = first if prefers_graphs or objection.is_mixing else by_graphs()
    return Choice(last.route, objection, last.plan if last.route else None)


def explainer(
    choice: Choice, samples: Samples | None, graphs: "Graphs | None", skipped: float = 0
) -> Callable[[], Explanation]:
    """It holds no tensor, and works nothing out before somebody asks."""
    sizes = (samples.lengths, samples.widths) if samples else ([], ())
    if choice.plan is not None and choice.plan.ran:
        choice = choice._replace(plan=choice.plan._replace(ran={}))
    return functools.partial(_explain, choice, *sizes, graphs, skipped)


def _explain(
    choice: Choice, lengths: Any, widths: Any, graphs: "Graphs | None", skipped: float
) -> Explanation:
    work = 0.0 if choice.route in ("graph", "loop") else len(lengths) * (1 - skipped)
    looped = range(len(lengths)) if choice.route == "loop" else ()
    for graph, variant, rows in choice.plan.parts if choice.plan else ():
        work += len(rows) * (1 - graph.share_skipped([lengths[r] for r in rows], widths, variant))
    for row in choice.plan.looped if choice.plan else looped:
        work += math.prod(lengths[row]) / math.prod(widths)
    return Explanation(
        choice.route,
        None if choice.reason is None else str(choice.reason),
        graphs.count() if graphs else 0,
        graphs.cause if graphs else None,
        1 - work / len(lengths) if lengths else 0.0,
    )
