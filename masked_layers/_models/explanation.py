"""What a masked model did at its last call and why, and what all its calls have cost."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
    route: Route | None = None  # None before the first call with a mask, and if the last has raised
    reason: str | None = None  # why no faster route served
    graphs: int = 0
    captured_after: str | None = None  # what caused the latest capture
    skipped: float = 0.0  # an estimate, as a share of the padded batch's arithmetic
    error: str | None = None  # if the last call has raised
    calls: Mapping[str, int] = field(default_factory=dict)  # by their route, or "raised"
    captures: Mapping[str, int] = field(default_factory=dict)  # by their cause
    seconds: Mapping[str, float] = field(default_factory=dict)  # on "captures" and on "checks"

    def __repr__(self) -> str:
        if not self.calls:
            return "The model has not been called with a mask."
        lines = [f"route: {self.route} ({_MEANINGS[self.route]})"] if self.route else []
        lines += [f"raised: {self.error}"] if self.error else []
        lines += [f"why: {self.reason}"] if self.reason else []
        if self.captured_after:
            lines.append(f"graphs: {self.graphs}, last captured after {self.captured_after}")
        if not self.error:
            lines.append(f"skipped: {self.skipped:.0%} of the padded batch's arithmetic")
        totals = {
            "calls": [f"{n} {route}" for route, n in self.calls.items()],
            "captures": [f"{n} after {cause}" for cause, n in self.captures.items()],
            "seconds": [f"{n:.1f} on {job}" for job, n in self.seconds.items()],
        }
        return "\n".join(
            lines + [f"{name}: {', '.join(own)}" for name, own in totals.items() if own]
        )


class Ledger:
    """It holds no tensor of a batch, and works nothing out before somebody asks."""

    def __init__(self) -> None:
        self.calls, self.captures = Counter[str](), Counter[str]()
        self._seconds: dict[str, float] = {}
        self._route: Route | None = None
        self._last: Callable[[], Explanation] = Explanation

    def report(
        self,
        route: Route,
        reason: Any,
        samples: Samples | None = None,
        plan: "Plan | None" = None,
        records: "Records | None" = None,
        skipped: float = 0.0,
    ) -> None:
        """`skipped` is for a plain call."""
        sizes = (samples.lengths, samples.widths) if samples and route != "plain" else ([], ())
        parts, self._route = plan.parts if plan else [], route
        self._last = functools.partial(_explain, route, reason, *sizes, parts, records, skipped)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Counts one call, by the last route that it reports."""
        try:
            yield
        except Exception as error:
            self.calls["raised"] += 1
            self._last = functools.partial(
                Explanation, error=f"{type(error).__name__}: {error!s:.500}"
            )
            raise
        if self._route is not None:
            self.calls[self._route] += 1

    @contextmanager
    def timing(self, job: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[job] = self._seconds.get(job, 0) + time.perf_counter() - start

    def explain(self) -> Explanation:
        calls, captures, seconds = dict(self.calls), dict(self.captures), dict(self._seconds)
        return replace(self._last(), calls=calls, captures=captures, seconds=seconds)


def _explain(
    route: Route,
    reason: Any,
    lengths: Any,
    widths: Any,
    parts: Any,
    records: "Records | None",
    skipped: float,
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
        1 - work / len(lengths) if lengths else skipped,
    )
