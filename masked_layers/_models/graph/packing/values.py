"""Values of a program that are kept without their padding: as packed rows, or sample by sample."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...._core import tracing
from ..program import Data
from ..sizes import Expr, evaluate
from ..trace import RefusalError, Slot, map_arguments
from ..values import Batch, Call, Value
from . import packed, packings


def packing_of(batch: Batch, *sizes: Any) -> Data:
    widths = list(map(batch.width, sizes))
    if batch.is_portable:
        return batch.call(packings.traced_packing, list(map(batch.each, sizes)), widths)
    if batch.is_traced:  # made before the compiled part, which then has no size from values
        return batch.packings[batch.packed_sizes.setdefault(sizes, len(batch.packed_sizes))]
    counts = [evaluate(size, batch.host_lengths, batch.program.on_tensors) for size in sizes]
    return batch.call(packings.packing, counts, widths, batch.device)


def packing_for(batch: Batch, slot: Slot) -> Data:
    return packing_of(batch, *slot.ragged_sizes())


def _leads(slot: Slot) -> bool:
    first, *others = slot.ragged()
    return not others and all(size == 1 for size in slot.shape[:first])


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
        repeats = batch.is_traced and rows is not None
        super().__init__(
            batch, slot, None, is_batched=True, is_tame=not repeats, padding=None if repeats else 0
        )
        self.rows, self.each, self.given, self.repeats_itself = rows, each, given, repeats
        self.view: Callable[[], Value] | None = None  # makes it of another's padded form

    @functools.cached_property
    def data(self) -> Data:
        batch = self.batch
        if self.view is not None:
            return self.view().data
        if self.given is not None:
            return self.given.filled(0).batched()
        if self.rows is not None:
            unpack = packed.unpack_leading if _leads(self.slot) else packed.unpack
            return batch.call(unpack, self.rows, self.slot.ragged(), packing_for(batch, self.slot))
        return batch.call(packed.stack, self.each, [batch.count, *map(batch.width, self.shape)])

    def detached(self) -> Value:
        if self.rows is not None:
            return Unpadded(self.batch, self.slot, rows=self.rows.detach())
        return super().detached()


def has_rows(x: Value) -> bool:
    return isinstance(x, Unpadded) and x.each is None


def rows_of(x: Value, out: Slot) -> Data:
    """Packed as `out` is, or ready to broadcast to that. Their axes line up from the right."""
    batch, own, axes = x.batch, x.slot.ragged(), out.ragged()
    if not (own or x.is_batched):
        return x.data
    if len(own) == len(axes) and isinstance(x, Unpadded) and x.given is None:
        return x.rows if x.rows is not None else batch.call(packed.join, x.each, own)
    x = getattr(x, "given", None) or x
    if len(own) == len(axes) and x.is_batched:
        pack = packed.pack_leading if _leads(x.slot) else packed.pack
        return batch.call(pack, x.data, own, packing_for(batch, x.slot))
    if len(own) == len(axes) == 1:
        return x.data.index_select(own[0], packing_for(batch, x.slot).places[1])
    shift = 0 if len(own) == len(axes) else len(out.shape) - x.rank
    axes = own if len(own) == len(axes) else axes
    varying = [0] * x.is_batched + [axes.index(axis + shift) + 1 for axis in own]
    data = x.data if x.is_batched else x.data.unsqueeze(0)
    data = data[(slice(None), *[None] * shift)]
    return batch.call(packed.spread, data, axes, varying, packing_for(batch, out))


def each_of(x: Value) -> Data:
    batch, ragged = x.batch, x.slot.ragged()
    if isinstance(x, Unpadded) and x.each is not None:
        return x.each
    if isinstance(x, Unpadded) and x.rows is not None:
        return batch.call(packed.split, x.rows, ragged, packing_for(batch, x.slot))
    x = getattr(x, "given", x)
    if not (ragged or x.is_batched):
        return x.data
    sizes = {axis: packing_of(batch, x.shape[axis]) for axis in ragged}
    return batch.call(packed.cut, x.data, None if x.is_batched else batch.count, sizes)


def for_each_sample(batch: Batch, value: Any) -> Any:
    if isinstance(value, Expr):
        counts = evaluate(value, batch.host_lengths, batch.program.on_tensors)
        return batch.call(packed.Each, counts.tolist())
    return each_of(value) if isinstance(value, Value) else value


def on_each(call: Call, *_: Any, instead: Callable[..., Any] | None = None) -> list[Value]:
    """Make the call once for each sample, or with its arguments call `instead`."""
    batch = call.batch
    if batch.is_portable:
        raise RefusalError(f"{call.name} over a padded axis runs on each sample")
    args, kwargs = tracing.unbound(
        call.op, map_arguments(functools.partial(for_each_sample, batch), call.arguments)
    )
    function = batch.program.constant(instead or tracing.binding_of(call.op))
    y = batch.program.draw(packed.for_each, function, batch.count, args, kwargs)
    results: list[Value] = []
    for number, slot in enumerate(call.results):
        each = y if len(call.results) == 1 else batch.call(packed.column, y, number)
        if not slot.ragged():
            results.append(Value(batch, slot, batch.call(torch.stack, each), is_batched=True))
        elif call.name == "scaled_dot_product_attention" and len(slot.ragged()) == 1:
            results.append(Unpadded(batch, slot, rows=batch.call(packed.join, each, slot.ragged())))
        else:
            results.append(Unpadded(batch, slot, each=each))
    return results
