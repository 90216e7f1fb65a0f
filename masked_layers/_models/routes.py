"""The choice of a route for a call under mask_model. It reads what is known, and runs nothing."""

from typing import TYPE_CHECKING, Any, NamedTuple

from .calls import conventions
from .calls.samples import Samples
from .calls.trees import tensors_in
from .explanation import Route

if TYPE_CHECKING:
    from .graph.plans import Plan


class Choice(NamedTuple):
    route: Route
    reason: Any = None  # why it is not the graph
    plan: "Plan | None" = None


def without_a_graph(samples: Samples, is_alone: bool, has_more_to_do: bool) -> Choice | None:
    """Returns the route if the call itself decides it. Otherwise a graph is to be sought.

    `has_more_to_do` says that even one sample without padding gains from one, or needs one.
    """
    if not samples.count or 0 in samples.widths:
        return Choice("plain", "the batch is empty")
    if samples.count == 1 and samples.is_full() and not has_more_to_do:
        return Choice("plain", "it is one sample without padding")
    if is_alone:
        return Choice("loop", "alone=True asks for it")
    if conventions.has_a_cache(samples.given):
        return Choice("plain", "it fills a cache")
    holding = [name for name, value in samples.objects.items() if tensors_in(value)]
    if holding or samples.lists:
        return Choice("loop", f"a graph takes no such argument as {[*holding, *samples.lists]}")
    return None


def by_the_plan(plan: "Plan") -> Choice:
    return Choice("graph", None, plan) if plan.refusal is None else Choice("loop", plan.refusal)
