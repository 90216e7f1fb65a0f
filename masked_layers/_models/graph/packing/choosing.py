"""A packed program in which some steps run only on the rows that count."""

from typing import Any

from torch import Tensor

from ...._core.tracing import name_of
from ..lowering import Variant
from ..program import Data
from ..sizes import Expr, evaluate
from ..trace import Slot, Step, Trace
from ..values import Batch, Call, Value
from . import choices as chosen_rows
from .choices import RowChoices
from .heads import heads_in, scored
from .lowering import PackedLowering
from .unread import index_of
from .values import Unpadded, packing_for, packing_of, rows_of


def _rows_at(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """Along the first axis torch copies whole rows, also for the gradient."""
    return x.movedim(axis, 0).index_select(0, places).movedim(0, axis)


class _Chosen(Unpadded):
    """A value that was computed for a subset of the rows. Each other row is a copy of one."""

    def __init__(self, batch: Batch, slot: Slot, chosen: Data, subset: Data) -> None:
        super().__init__(
            batch, slot, rows=batch.call(_rows_at, chosen, slot.ragged()[0], subset.sources)
        )
        self.chosen, self.subset = chosen, subset


def _chosen_of(x: Value, out: Slot, subset: Data) -> Data:
    if isinstance(x, _Chosen) and x.subset is subset:
        return x.chosen
    if not (x.slot.ragged() or x.is_batched):
        return x.data
    return x.batch.call(
        _rows_at, rows_of(x, out), (x.slot.ragged() or out.ragged())[0], subset.chosen
    )


class ChoosingLowering(PackedLowering):
    def __init__(self, trace: Trace, variant: Variant, choices: RowChoices) -> None:
        super().__init__(trace, variant)
        self._choices, self._subsets = choices, dict[Expr | None, Data]()
        # For each step, the size of the rows that it reads in part, or None if it shares them.
        self._kinds: dict[Step, Expr | None] = {}
        read_in_part = choices.unread.steps if variant.skips_unread else {}
        self._early = choices.unread.early if variant.skips_unread else set()
        self._heads = heads_in(trace, read_in_part)
        if variant.shares_prefixes:
            self._kinds |= dict.fromkeys(choices.shareable)
        self._kinds |= read_in_part
        self.steps = sorted(trace.steps, key=lambda step: step not in self._early)

    def _flags(self, pick: Step, size: Expr) -> Data:
        """Returns for each packed row whether the pick reads it."""
        batch, name, arguments = self.batch, name_of(pick.op), pick.arguments
        packing = packing_of(batch, size)

        def on_host(key: str) -> Data:
            return evaluate(arguments[key], batch.host_lengths, batch.program.on_tensors)

        if name == "slice":
            return batch.call(chosen_rows.in_spans, packing, on_host("start"), on_host("end"))
        if (slot := index_of(pick)) is None:
            return batch.call(chosen_rows.at_places, packing, on_host("index"))
        if name == "where":
            return rows_of(self.values[slot], slot)
        return batch.call(chosen_rows.at_places, packing, self.values[slot].batched())

    def _choose(self) -> None:
        """It reads tokens and labels, so it comes before any work that the host would wait for."""
        batch, choices = self.batch, self._choices
        region, batch.program.region = batch.program.region, None
        given: tuple[Any, ...]
        for size in dict.fromkeys(self._kinds.values()):
            if size is None:
                keys = [self.trace.inputs[number] for number in choices.keys]
                rows = [rows_of(self.values[x], x) for x in keys]
                given = choices.distinct, packing_for(batch, keys[0]), rows
            else:
                flags = [self._flags(pick, size) for pick in choices.unread.picks[size]]
                given = choices.read, flags, batch.home_device
            self._subsets[size] = batch.program.call_object(*given)
        batch.program.region = region

    def run(self, step: Step, arguments: dict[str, Any]) -> list[Value]:
        if not self._subsets and step not in self._early:
            self._choose()
        if step not in self._kinds or step in self._early:
            return super().run(step, arguments)
        call, subset = Call(self.batch, step, arguments), self._subsets[self._kinds[step]]
        if (head := self._heads.get(step)) is None:
            parts = self.call_on_rows(call, subset.total, lambda x: _chosen_of(x, call.out, subset))
        else:
            given = [self._operand(x, step) for x in head.linear.arguments.values()]
            rows = [x and _chosen_of(x, x.slot, subset) for x in (*given, arguments["index"])]
            parts = [self.batch.call(scored, self.batch.program.constant(head), *rows)]
        return [
            _Chosen(self.batch, *pair, subset) for pair in zip(call.results, parts, strict=True)
        ]
