"""What is known of one form of call, while the model is in one state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..calls.samples import Lengths
from ..trust.reach import Reach
from ..trust.state import State
from .graph import Graph
from .lowering import Variant
from .trace import RefusalError


@dataclass(frozen=True, eq=False)
class Known:
    """Learning something makes a new record. Nothing in one is the fault of a single batch."""

    form: Any
    reach: Reach
    state: State  # of the places that the model's Python reads, as the graphs have read them
    graphs: tuple[Graph, ...] = ()
    refusals: Mapping[Lengths, RefusalError] = field(default_factory=dict)  # of captures
    verdicts: Mapping[tuple[Graph, Variant], RefusalError | None] = field(default_factory=dict)
    # For each graph, the calls in a row in which most samples failed a condition on values.
    misses: Mapping[Graph, int] = field(default_factory=dict)
    bar: RefusalError | None = None  # why nothing is captured for now

    def verdicts_on(self, graph: Graph) -> dict[Variant, RefusalError | None]:
        return {variant: fault for (own, variant), fault in self.verdicts.items() if own is graph}
