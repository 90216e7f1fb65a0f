"""Values of a program that are kept without their padding: as packed rows, or sample by sample."""

import functools
from typing import Any

import torch

from ...._core import tracing
from ..program import Data
from ..sizes import Expr, evaluate
from ..trace import RefusalError, Slot, map_arguments
from ..values import Batch, Call, Value
from . import packed


def packing_of(batch: Batch, size: Any) -> Data:
    counts = evaluate(size, batch.host_lengths, batch.program.on_tensors)
    return batch.call(packed.packing, counts, batch.width(size), batch.device)


class Unpadded(Value):
    """A value that is kept as packed rows or sample by sample. Each form is made when asked for."""

    def __init__(
        self,
        batch: Batch,
        slot: Slot,
        rows: Data = None,
        each: Data = None,
        given: Value | None = None,
    ) -> None:
        super().__init__(batch, slot, None, is_batched=True, is_tame=True, padding=0)
        self.rows, self.each, self.given = rows, each, given

    @functools.cached_property
    def data(self) -> Data:
        batch, axis = self.batch, self.slot.ragged()[0]
        if self.given is not None:
            return self.given.filled(0).data
        if self.rows is not None:
            return batch.call(packed.unpack, self.rows, axis, packing_of(batch, self.shape[axis]))
        return batch.call(packed.stack, self.each, [batch.count, *map(batch.width, self.shape)])

    def detached(self) -> Value:
        if self.rows is not None:
            return Unpadded(self.batch, self.slot, rows=self.rows.detach())
        return super().detached()


def has_rows(x: Value) -> bool:
    return isinstance(x, Unpadded) and x.each is None


def rows_of(x: Value, rank: int, axis: int, size: Expr) -> Data:
    """Packed, or for a value without that padded axis, ready to broadcast to packed rows."""
    batch = x.batch
    if not x.slot.ragged():
        if not x.is_batched:
            return x.data
        owners = packing_of(batch, size).places[0]
        return x.with_rank(rank).index_select(0, owners).transpose(0, axis + 1).squeeze(0)
    (own,) = x.slot.ragged()
    if isinstance(x, Unpadded) and x.given is None:
        return x.rows if x.rows is not None else batch.call(packed.join, x.each, own)
    x, packing = getattr(x, "given", x), packing_of(batch, x.shape[own])
    if not x.is_batched:
        return x.data.index_select(own, packing.places[1])
    return batch.call(packed.pack, x.data, own, packing)


def each_of(x: Value) -> Data:
    batch, ragged = x.batch, x.slot.ragged()
    if isinstance(x, Unpadded) and x.each is not None:
        return x.each
    sizes = {axis: packing_of(batch, x.shape[axis]) for axis in ragged}
    if isinstance(x, Unpadded) and x.rows is not None:
        return batch.call(packed.split, x.rows, ragged[0], sizes[ragged[0]])
    x = getattr(x, "given", x)
    if not (ragged or x.is_batched):
        return x.data
    return batch.call(packed.cut, x.data, None if x.is_batched else batch.count, sizes)


def _for_each(batch: Batch, value: Any) -> Any:
    if isinstance(value, Expr):
        counts = evaluate(value, batch.host_lengths, batch.program.on_tensors)
        return batch.call(packed.Each, counts.tolist())
    return each_of(value) if isinstance(value, Value) else value


def on_each(call: Call, *_: Any) -> list[Value]:
    """Make the call once for each sample."""
    batch = call.batch
    if batch.is_portable:
        raise RefusalError(f"{call.name} over a padded axis runs on each sample")
    args, kwargs = tracing.unbound(
        call.op, map_arguments(functools.partial(_for_each, batch), call.arguments)
    )
    function = batch.program.constant(tracing.binding_of(call.op))
    y = batch.program.draw(packed.for_each, function, batch.count, args, kwargs)
    results: list[Value] = []
    for number, slot in enumerate(call.results):
        each = y if len(call.results) == 1 else batch.call(packed.column, y, number)
        if not slot.ragged():
            results.append(Value(batch, slot, batch.call(torch.stack, each), is_batched=True))
        elif call.name == "scaled_dot_product_attention" and len(slot.ragged()) == 1:
            results.append(
                Unpadded(batch, slot, rows=batch.call(packed.join, each, *slot.ragged()))
            )
        else:
            results.append(Unpadded(batch, slot, each=each))
    return results
