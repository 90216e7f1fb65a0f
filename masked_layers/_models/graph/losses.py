"""A loss over the whole batch, from a graph of one sample.

The graph gives each sample's sums and means. The few steps from those to the loss then run once,
on their totals.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import tracing
from ..._core.transfers import send
from ..calls.samples import Lengths
from .sizes import Expr, evaluate
from .trace import RefusalError, Slot, Step, Trace, leaves, map_arguments


class BatchLosses:
    def __init__(self, trace: Trace, numbers: Collection[int]) -> None:
        """Adds what it needs to the outputs of `trace`."""
        self._given, self._first = trace.given, len(trace.outputs)
        self._losses = {number: trace.outputs[number] for number in numbers}
        self._terms: dict[Slot, Step | None] = {}  # each reduction, or None for what all share
        self._steps: list[Step] = []
        needed, shared = set(self._losses.values()), {trace.inputs[n] for n in trace.shared}
        for step in reversed(trace.steps):
            if (slot := next(iter(step.results), None)) not in needed or slot.is_fixed():
                continue
            needed.remove(slot)
            if _is_total(step):
                self._terms[slot] = step
            elif _is_on_scalars(step):
                self._steps.insert(0, step)
                needed.update(step.operands())
            else:
                raise RefusalError("its loss is no function of sums over the batch", step.line)
        if not all(slot.is_fixed() or slot in shared for slot in needed):
            raise RefusalError("its loss is no function of sums over the batch")
        self._terms |= dict.fromkeys(needed)
        trace.outputs += self._terms

    def _total(self, y: Tensor, step: Step | None, each: Sequence[Lengths]) -> Tensor:
        if step is None:
            return y[0]
        if tracing.name_of(step.op) == "sum":
            return y.sum(dtype=y.dtype)
        size = math.prod(step.operands()[0].shape)
        counts = [evaluate(size, self._given(own)) for own in each]
        work = torch.promote_types(y.dtype, torch.float32)
        shares = send(torch.tensor(counts, dtype=work, device="cpu") / sum(counts), y.device)
        return (y.where(shares != 0, 0) * shares).sum().to(y.dtype)  # an empty one's mean is NaN

    def applied(self, outputs: list[Tensor], each: Sequence[Lengths]) -> list[Tensor]:
        """The model's own outputs, of which the losses are scalars."""
        values: dict[Any, Tensor] = {
            slot: self._total(y, step, each)
            for (slot, step), y in zip(self._terms.items(), outputs[self._first :], strict=True)
        }
        for step in self._steps:
            given = map_arguments(lambda x: values[x] if isinstance(x, Slot) else x, step.arguments)
            args, kwargs = tracing.unbound(step.op, given)
            with torch.set_grad_enabled(step.has_grad and torch.is_grad_enabled()):
                values[step.results[0]] = step.op(*args, **kwargs)
        own = enumerate(outputs[: self._first])
        return [values[self._losses[n]] if n in self._losses else y for n, y in own]


def _is_total(step: Step) -> bool:
    is_reduction = tracing.name_of(step.op) in ("sum", "mean") and bool(step.operands()[0].shape)
    return is_reduction and not step.results[0].shape


def _is_on_scalars(step: Step) -> bool:
    has_sizes = any(isinstance(own, Expr) for own in leaves(step.arguments.values()))
    is_scalar = all(not slot.shape for slot in step.operands())
    return len(step.results) == 1 and is_scalar and not has_sizes
