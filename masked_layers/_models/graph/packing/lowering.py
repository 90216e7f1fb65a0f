"""The packing pass: a program in which no arithmetic is spent on the padding.

A step that treats the positions of its one padded axis apart runs once, on packed rows. Any other
runs on each sample, or by its rule on the padded batch where a call for each costs too much.
"""

import functools
from typing import Any

import torch

from ...._core import tracing
from ...shared.sliding.cropped import convolve_samples
from ...shared.sliding.windows import Window
from ..lowering import Lowering, Variant
from ..program import Data
from ..rules.windows import convolution_windows
from ..sizes import Expr, evaluate
from ..trace import Slot, Source, Step, Trace, leaves, map_arguments
from ..values import Batch, Call, Value
from . import packed
from .rowwise import has_one_padded_axis, is_rowwise, needs_the_batch

_WANTING_ROWS = ("linear", "matmul", "batch_norm")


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


def _has_rows(x: Value) -> bool:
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


def skips(step: Step) -> bool:
    """What follows from the lengths alone is cheap, and mostly shared by the samples."""
    slots = [*step.operands(), *step.results]
    is_sample = any(slot.source == Source.SAMPLE for slot in step.operands())
    return step.has_rule and is_sample and any(slot.ragged() for slot in slots)


class PackedLowering(Lowering):
    def __init__(self, trace: Trace, variant: Variant) -> None:
        self._is_by_sample = variant.packs == "samples"
        super().__init__(trace, variant)

    def entered(self, x: Value) -> Value:
        return Unpadded(x.batch, x.slot, given=x) if x.slot.ragged() else x

    def run(self, step: Step, arguments: dict[str, Any]) -> list[Value]:
        call = Call(self.batch, step, arguments)
        given = [x for x in leaves(arguments.values()) if isinstance(x, Value)]
        if skips(step) and is_rowwise(step):
            wants_rows = call.name in _WANTING_ROWS or any(map(_has_rows, given))
            if wants_rows or not any(isinstance(x, Unpadded) for x in given):
                return self._on_rows(call)
        if skips(step) and self._is_by_sample and not needs_the_batch(step):
            return self._on_each(call)
        return super().run(step, arguments)

    def _on_rows(self, call: Call) -> list[Value]:
        (axis,), rank = call.out.ragged(), len(call.out.shape)
        size: Any = call.out.shape[axis]

        def own(value: Any) -> Any:
            if isinstance(value, Value):
                return rows_of(value, rank, axis, size)
            return packing_of(self.batch, size).total if isinstance(value, Expr) else value

        y = call.run(**map_arguments(own, call.arguments))
        if call.name == "batch_norm" and call.arguments["training"]:
            self.batch.results.append(y)
        parts = [y] if len(call.results) == 1 else [y[n] for n in range(len(call.results))]
        return [Unpadded(self.batch, *pair) for pair in zip(call.results, parts, strict=True)]

    def _on_each(self, call: Call) -> list[Value]:
        batch = self.batch

        def own(value: Any) -> Any:
            if isinstance(value, Expr):
                counts = evaluate(value, batch.host_lengths, batch.program.on_tensors)
                return batch.call(packed.Each, counts.tolist())
            return each_of(value) if isinstance(value, Value) else value

        args, kwargs = tracing.unbound(call.op, map_arguments(own, call.arguments))
        function = tracing.binding_of(call.op)
        if call.name == "convolution" and _can_lay_end_to_end(*call.arguments.values()):
            (window,) = convolution_windows(call.arguments["weight"].shape[2:], args[3:])
            y = batch.call(_convolve, args[0], args[1], args[2], tuple(window), args[-1])
        else:
            y = batch.program.draw(
                packed.for_each, batch.program.constant(function), batch.count, args, kwargs
            )
        results: list[Value] = []
        for number, slot in enumerate(call.results):
            each = y if len(call.results) == 1 else batch.call(packed.column, y, number)
            if not slot.ragged():
                results.append(Value(batch, slot, batch.call(torch.stack, each), is_batched=True))
            elif call.name == "scaled_dot_product_attention" and has_one_padded_axis(slot):
                results.append(
                    Unpadded(batch, slot, rows=batch.call(packed.join, each, *slot.ragged()))
                )
            else:
                results.append(Unpadded(batch, slot, each=each))
        return results


def _can_lay_end_to_end(x: Value, weight: Value, bias: Any, *options: Any) -> bool:
    return x.slot.ragged() == [2] and x.rank == 3 and not (weight.is_batched or options[3])


def _convolve(parts: Any, weight: Any, bias: Any, window: Any, groups: int) -> packed.Each:
    return packed.Each(convolve_samples(parts, weight, bias, [Window(*window)], groups))
