"""What a masked model did at its last call, and why."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .calls.samples import Samples

if TYPE_CHECKING:
    from .graph.cache import Records
    from .graph.plans import Plan

Route = Literal["graph", "loop", "plain"]

_MEANINGS = {
    "graph": "a captured graph, rewritten for the batch",
    "loop": "one sample at a time",
    "plain": "the model as it is",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    route: Route | None = None  # None before the first call with a mask
    reason: str | None = None  # why no faster route served
    graphs: int = 0
    captured_after: str | None = None  # what caused the latest capture
    skipped: float = 0.0  # an estimate, as a share of the padded batch's arithmetic

    def __repr__(self) -> str:
        if self.route is None:
            return "The model has not been called with a mask."
        lines = [f"route: {self.route} ({_MEANINGS[self.route]})"]
        if self.reason:
            lines.append(f"why: {self.reason}")
        if self.captured_after:
            lines.append(f"graphs: {self.graphs}, last captured after {self.captured_after}")
        return "\n".join([*lines, f"skipped: {self.skipped:.0%} of the padded batch's arithmetic"])


def explainer(
    route: Route,
    reason: Any,
    samples: Samples | None = None,
    plan: "Plan | None" = None,
    records: "Records | None" = None,
) -> Callable[[], Explanation]:
    """The function holds no tensor of the batch, and works nothing out before somebody asks."""
    sizes = (samples.lengths, samples.widths) if samples and route != "plain" else ([], ())
    parts = plan.parts if plan else []
    return functools.partial(_explain, route, reason, *sizes, parts, records)


def _explain(
    route: Route, reason: Any, lengths: Any, widths: Any, parts: Any, records: "Records | None"
) -> Explanation:
    work, looped = 0.0, set(range(len(lengths)))
    for graph, variant, rows in parts:
        work += len(rows) * (1 - graph.share_skipped([lengths[r] for r in rows], widths, variant))
        looped -= {*rows}
    work += sum(math.prod(lengths[row]) / max(math.prod(widths), 1) for row in looped)
    return Explanation(
        route,
        None if reason is None else str(reason),
        records.count_graphs() if records else 0,
        records.cause if records else None,
        1 - work / len(lengths) if lengths else 0.0,
    )
