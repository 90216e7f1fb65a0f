"""The packing pass: a program in which no arithmetic is spent on the padding.

A step that treats the positions of its one padded axis apart runs once, on packed rows. Any other
runs on each sample, or by its rule on the padded batch where a call for each costs too much.
"""

from typing import Any

from ...shared.sliding.cropped import convolve_samples
from ...shared.sliding.windows import Window
from ..lowering import Lowering, Variant
from ..rules.windows import convolution_windows
from ..sizes import Expr
from ..trace import Source, Step, Trace, leaves, map_arguments
from ..values import Call, Value
from . import packed
from .rowwise import is_rowwise, needs_the_batch
from .values import Unpadded, each_of, has_rows, on_each, packing_of, rows_of

_WANTING_ROWS = ("linear", "matmul", "batch_norm")


def skips(step: Step) -> bool:
    """What follows from the lengths alone is cheap, and mostly shared by the samples."""
    slots = [*step.operands(), *step.results]
    is_sample = any(slot.source == Source.SAMPLE for slot in step.operands())
    return step.rule is not None and is_sample and any(slot.ragged() for slot in slots)


class PackedLowering(Lowering):
    def __init__(self, trace: Trace, variant: Variant) -> None:
        self._is_by_sample = variant.packs == "samples"
        super().__init__(trace, variant)

    def entered(self, x: Value) -> Value:
        return Unpadded(x.batch, x.slot, given=x) if x.slot.ragged() else x

    def run(self, step: Step, arguments: dict[str, Any]) -> list[Value]:
        call = Call(self.batch, step, arguments)
        given = [x for x in leaves(arguments.values()) if isinstance(x, Value)]
        if skips(step) and is_rowwise(step) and step.rule.batch is not on_each:
            wants_rows = call.name in _WANTING_ROWS or any(map(has_rows, given))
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
        x, *rest = given = call.arguments.values()
        if call.name != "convolution" or not _can_lay_end_to_end(*given):
            return on_each(call)
        weight, bias, *options = rest
        (window,) = convolution_windows(weight.shape[2:], options)
        learned = weight.data, bias and bias.data
        y = self.batch.call(_convolve, each_of(x), *learned, tuple(window), options[-1])
        return [Unpadded(self.batch, call.out, each=y)]


def _can_lay_end_to_end(x: Value, weight: Value, bias: Any, *options: Any) -> bool:
    return x.slot.ragged() == [2] and x.rank == 3 and not (weight.is_batched or options[3])


def _convolve(parts: Any, weight: Any, bias: Any, window: Any, groups: int) -> packed.Each:
    return packed.Each(convolve_samples(parts, weight, bias, [Window(*window)], groups))
