"""What a masked model did at its last call, and why."""

from dataclasses import dataclass
from typing import Literal

Route = Literal["graph", "eager", "loop", "plain"]

_MEANINGS = {
    "graph": "a captured graph, rewritten for the batch",
    "eager": "the model's own code, with each torch call followed and masked",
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
