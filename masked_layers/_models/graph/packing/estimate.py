"""Whether packing pays for a batch, from the work that a graph does at each length."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...._core.tracing import name_of
from ...._functional.costs import Costs, costs_on
from ...calls.samples import Lengths
from ..lowering import Variant
from ..sizes import evaluate
from ..trace import Step, Trace
from .choices import RowChoices
from .rowwise import needs_the_batch, rowwise_steps, skips

_FEWEST_ROWS = 64  # a product with fewer takes as long, since it waits for its weights
_CHOOSING = 30  # calls, to find some rows and to move between them and all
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
    def __init__(self, trace: Trace, choices: RowChoices) -> None:
        self._choices = choices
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
        self._chosen_at = functools.lru_cache(4096)(self._evaluate_chosen)
        self._at = functools.lru_cache(4096)(self._evaluate)

    def _given(self, lengths: Lengths) -> dict[Any, int]:
        """What is read from a sample is taken to grow as its lengths do."""
        trace = self._trace
        scale = sum(lengths) / max(sum(trace.lengths.values()), 1)
        read = [math.ceil(own.example * scale) for own in trace.reads.values()]
        return trace.given((*lengths, *read))

    def _evaluate(self, lengths: Lengths) -> list[int]:
        return [evaluate(total, self._given(lengths)) for total in self._sums]

    @functools.cached_property
    def _chosen_sums(self) -> list[Any]:
        """The work of the steps that could skip unread rows, and of those that could share rows."""
        kinds = self._choices.unread.steps, self._choices.shareable
        return [sum(_work(step, self._costs) for step in steps if skips(step)) for steps in kinds]

    def _evaluate_chosen(self, lengths: Lengths) -> list[int]:
        return [evaluate(total, self._given(lengths)) for total in self._chosen_sums]

    def _pays(self, each: Sequence[Lengths], kind: int, share: float, least: float) -> bool:
        """Whether it pays to leave out that share of one kind's work, if that is `least` of all."""
        work, overhead = sum(sum(self._at(own)[:2]) for own in each), _CHOOSING * self._costs.call
        if work < overhead:
            return False
        return share * sum(self._chosen_at(own)[kind] for own in each) > max(overhead, least * work)

    def pays_to_skip_unread(self, each: Sequence[Lengths]) -> bool:
        return self._pays(each, 0, 1, 0.03)

    def pays_to_share(self, each: Sequence[Lengths], repeated: float) -> bool:
        """`repeated` is the share of the rows that repeat another."""
        return self._pays(each, 1, repeated, 0.08)

    def share_skipped(self, each: Sequence[Lengths], widths: Lengths, variant: Variant) -> float:
        packs = None if variant.packs == "chosen" else variant.packs
        longest = self._at(tuple(map(max, zip(*each, strict=True))))
        own = list(map(sum, zip(*map(self._at, each), strict=True)))
        rows: float = own[0] if packs else len(each) * longest[0]
        for kind, is_chosen in enumerate((variant.skips_unread, variant.shares_prefixes)):
            if is_chosen:
                rows -= self._choices.left_out[kind] * sum(self._chosen_at(n)[kind] for n in each)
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
