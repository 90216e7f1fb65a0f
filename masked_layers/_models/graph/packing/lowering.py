"""The packing pass: a program in which no arithmetic is spent on the padding.

A step that treats the positions of its padded axes apart runs once, on packed rows. Any other
runs on each sample, or by its rule on the padded batch where a call for each costs too much.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...sliding.cropped import convolve_samples
from ...sliding.windows import Window
from ..lowering import Lowering, Variant
from ..program import Data
from ..rules.norms import mixes_samples
from ..rules.opaque import OPAQUE
from ..rules.windows import convolution_windows
from ..sizes import Expr, rises
from ..trace import Slot, Step, Trace, leaves, map_arguments
from ..values import Call, Value
from . import packed, varlen
from .rowwise import WANTING_ROWS, needs_the_batch, rowwise_steps, skips
from .values import Unpadded, each_of, has_rows, on_each, packing_for, rows_of

_VIEWS = ("permute", "reshape", "contiguous")
_FRESH = ("matmul", "add")  # whose result has its own memory, which their gradient does not read


class PackedLowering(Lowering):
    def __init__(self, trace: Trace, variant: Variant) -> None:
        self._is_by_sample = variant.packs == "samples"
        self._uses_varlen, self._rowwise = variant.uses_varlen, rowwise_steps(trace)
        self._packs_all, self._gives_rows = variant.packs != "chosen", variant.gives_rows
        self._rowwise = self._rowwise if self._packs_all else set()
        self._readers = Counter([*trace.outputs, *(x for s in trace.steps for x in s.operands())])
        self._fresh: dict[Slot, int | None] = {}  # with their regions
        super().__init__(trace, variant)
        if self.batch.is_traced:
            self._rowwise = {step for step in self._rowwise if self._suits_a_tracer(step)}

    def _suits_a_tracer(self, step: Step) -> bool:
        """No sample may be empty there, and one that stands in for another must not be counted."""
        sizes = step.results[0].ragged_sizes()
        is_filled = all(rises(size) and not self.trace.is_from_values(size) for size in sizes)
        return is_filled and not mixes_samples(step)

    def entered(self, x: Value) -> Value:
        if not self._packs_all:
            return super().entered(x)
        return Unpadded(x.batch, x.slot, given=x) if x.slot.ragged() else x

    def output(self, x: Value) -> tuple[Data, Data]:
        if self._gives_rows and self.trace.axis_of_positions(x.slot) is not None:
            return rows_of(x, x.slot), None
        return super().output(x)

    def run(self, step: Step, arguments: dict[str, Any]) -> list[Value]:
        call = Call(self.batch, step, arguments)
        if step.rule is OPAQUE:
            return super().run(step, arguments)
        given = [x for x in leaves(arguments.values()) if isinstance(x, Value)]
        is_padded = not any(isinstance(x, Unpadded) for x in given)
        if step in self._rowwise and is_padded and call.name in _VIEWS:
            return super().run(step, arguments)  # packing may then need no second copy
        if step in self._rowwise and (
            is_padded or call.name in WANTING_ROWS or any(map(has_rows, given))
        ):
            results = self._on_rows(call)
            if call.name == "permute":  # ONNX would copy for it, and again to undo it
                results[0].view = lambda: step.rule.batch(call, *arguments.values())[0]
            return list(results)
        if self._uses_varlen and varlen.takes(step) and all(map(has_rows, given)):
            return varlen.attend(call)
        # A mask of pairs for each document would be as large as its scores.
        is_large = self._gives_rows and step.rule and len(step.results[0].ragged()) > 1
        is_large = is_large and any(x.is_batched for x in given)
        if (skips(step) or is_large) and self._is_by_sample and not needs_the_batch(step):
            return self._on_each(step, call)
        return super().run(step, arguments)

    def call_on_rows(self, call: Call, total: Data, rows: Callable[[Value], Data]) -> list[Data]:
        """Makes the call on `total` rows, which `rows` gives for each operand."""
        arguments = map_arguments(lambda x: rows(x) if isinstance(x, Value) else x, call.arguments)
        if call.name == "slice" and arguments["dim"] in call.out.ragged():  # which takes them all
            return [arguments["self"]]
        if call.name in ("reshape", "expand"):
            shape = [1 if isinstance(size, Expr) else size for size in call.out.shape]
            shape[call.out.ragged()[0]] = total
            arguments["shape" if call.name == "reshape" else "size"] = shape
        y = call.run(**arguments)
        if call.name == "batch_norm" and call.arguments["training"]:
            self.batch.results.append(y)
        return [y] if len(call.results) == 1 else [y[n] for n in range(len(call.results))]

    def _on_rows(self, call: Call) -> list[Unpadded]:
        total = packing_for(self.batch, call.out).total
        parts = self.call_on_rows(call, total, lambda x: rows_of(x, call.out))
        return [Unpadded(self.batch, *pair) for pair in zip(call.results, parts, strict=True)]

    def _may_add_over(self, step: Step) -> bool:
        """An attention's scores are large, and a copy for each bias would take most of its time."""
        if step.op is not torch.ops.aten.add.Tensor:
            return False
        x, (y,) = step.arguments["self"], step.results
        is_spare = x in self._fresh and self._fresh[x] == step.region and self._readers[x] == 1
        is_alike = (x.shape, x.dtype) == (y.shape, y.dtype)
        return is_spare and is_alike and step.has_grad >= x.needs_grad

    def _on_each(self, step: Step, call: Call) -> list[Value]:
        x, *rest = given = call.arguments.values()
        if call.name != "convolution" or not _can_lay_end_to_end(*given):
            instead = packed.add_over if self._may_add_over(step) else None
            self._fresh |= {call.out: step.region} if call.name in _FRESH else {}
            return on_each(call, instead=instead)
        weight, bias, *options = rest
        (window,) = convolution_windows(weight.shape[2:], options)
        learned = weight.data, bias and bias.data
        y = self.batch.call(_convolve, each_of(x), *learned, tuple(window), options[-1])
        return [Unpadded(self.batch, call.out, each=y)]


def _can_lay_end_to_end(x: Value, weight: Value, bias: Any, *options: Any) -> bool:
    return x.slot.ragged() == [2] and x.rank == 3 and not (weight.is_batched or options[3])


def _convolve(parts: Any, weight: Any, bias: Any, window: Any, groups: int) -> packed.Each:
    return packed.Each(convolve_samples(parts, weight, bias, [Window(*window)], groups))
