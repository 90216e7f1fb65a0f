"""Whether packing pays for a batch, from the work that a graph does at each length."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...._core.tracing import name_of
from ...._functional.costs import Costs, costs_on
from ...calls.samples import Lengths
from ..sizes import evaluate
from ..trace import Step, Trace
from .rowwise import needs_the_batch, rowwise_steps, skips

_FEWEST_ROWS = 64  # a product with fewer takes as long, since it waits for its weights
_VIEWS = {"reshape", "permute", "expand", "slice", "select", "detach"}


def _work(step: Step, costs: Costs) -> Any:
    """For one sample, in multiply-adds."""
    name, operands, entries = name_of(step.op), step.operands(), math.prod(step.results[0].shape)
    each: Any = 0
    if name in ("linear", "matmul"):
        each = operands[0].shape[-1]
    elif name == "convolution":
        each = math.prod(operands[1].shape[1:])
    elif name == "scaled_dot_product_attention":
        each = 3 * operands[1].shape[2]
    return 0 if name in _VIEWS else entries * (each + int(costs.move))


class Estimate:
    def __init__(self, trace: Trace) -> None:
        self._costs = costs = costs_on(trace.inputs[0].device)
        steps = [step for step in trace.steps if skips(step)]
        rowwise = rowwise_steps(trace)
        others = [step for step in steps if step not in rowwise]
        single = [step for step in others if not needs_the_batch(step)]
        # On packed rows, on single samples, and in moving to the padded form and back.
        self._sums = [
            sum(_work(step, costs) for step in steps if step in rowwise),
            sum(_work(step, costs) for step in single),
            sum(
                math.prod(x.shape) * int(costs.move)
                for step in others
                for x in (*step.operands(), *step.results)
                if x.ragged()
            ),
        ]
        weights = sum(
            math.prod(x.example) for step in single for x in step.operands() if x.is_fixed()
        )
        products = [step for step in rowwise if name_of(step.op) == "linear"]
        self._floor = (
            0
            if trace.has_grad
            else _FEWEST_ROWS * sum(math.prod(step.operands()[1].example) for step in products)
        )
        self._calls, self._for_each = (
            len(others),
            len(single) * costs.call / 2 + weights * costs.move,
        )
        self._trace = trace
        self._at = functools.lru_cache(4096)(self._evaluate)

    def _evaluate(self, lengths: Lengths) -> list[int]:
        """What is read from a sample is taken to grow as its lengths do."""
        trace = self._trace
        scale = sum(lengths) / max(sum(trace.lengths.values()), 1)
        given = trace.given(
            (*lengths, *[math.ceil(own.example * scale) for own in trace.reads.values()])
        )
        return [evaluate(total, given) for total in self._sums]

    def share_skipped(self, each: Sequence[Lengths], widths: Lengths, packs: str | None) -> float:
        longest = self._at(tuple(map(max, zip(*each, strict=True))))
        own = list(map(sum, zip(*map(self._at, each), strict=True)))
        rows = own[0] if packs else len(each) * longest[0]
        single = own[1] if packs == "samples" else len(each) * longest[1]
        return (
            1 - (rows + single) / whole if (whole := len(each) * sum(self._at(widths)[:2])) else 0.0
        )

    def pays_when_traced(self) -> bool:
        """For a graph that packs or not once and for all: whether most of its work is on rows."""
        rows, single, moves = self._at(tuple(self._trace.lengths.values()))
        return rows > single + moves

    def cheapest(self, each: Sequence[Lengths], widths: Lengths) -> str | None:
        """ "rows", "samples", or None for the padded batch as it is."""
        call, count = self._costs.call, len(each)
        rows, single, moves = (count * total for total in self._at(widths))
        if rows + single < 4 * call:
            return None
        own_rows, own_single, own_moves = map(sum, zip(*map(self._at, each), strict=True))
        rows, own_rows = max(rows, self._floor), max(own_rows, self._floor)
        options = {
            None: rows + single + moves / 2,  # it fills the padding
            "rows": own_rows + single + 1.5 * moves + (4 + 4 * self._calls) * call,
            "samples": own_rows
            + own_single
            + own_moves / 4
            + count * self._for_each
            + (4 + self._calls) * call,
        }
        if self._costs.most_groups is not None and count > self._costs.most_groups:
            del options["samples"]
        return min(options, key=options.__getitem__)
