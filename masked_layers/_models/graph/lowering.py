"""From the trace of one sample to a program for a padded batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._core import tracing
from . import reads
from .meeting.totals import Total
from .program import Data, Program
from .rules.opaque import OPAQUE
from .rules.pointwise import draws
from .sizes import Expr
from .trace import Marker, RefusalError, Slot, Source, Step, Trace, leaves, map_arguments
from .values import Batch, Call, Value


class Variant(NamedTuple):
    is_full: bool = False  # whether no sample has padding
    is_portable: bool = False  # whether no call may read a value, or branch on a size
    # "rows"; "samples", to run the other steps on each sample too; or only the "chosen" rows.
    packs: str | None = None
    is_compiled: bool = False  # whether its packed rows must suit a compiler
    uses_varlen: bool = False  # whether attention takes packed rows as they are
    skips_unread: bool = False  # whether the rows that no result reads are left out
    shares_prefixes: bool = False
    gives_rows: bool = False  # whether the outputs that have the samples' positions stay packed


def _by_vmap(op: tracing.Operator, arguments: dict[str, Any], axes: dict[str, Any]) -> Any:
    def run(tensors: dict[str, Any]) -> Any:
        args, kwargs = tracing.unbound(op, arguments | tensors)
        return op(*args, **kwargs)

    return torch.vmap(run)({name: arguments[name] for name in axes})


def _on_fixed_sizes(call: Call, *_: Any) -> list[Value]:
    """torch can batch any operator that meets no padded axis."""
    names = [
        name
        for name, own in call.arguments.items()
        if any(isinstance(x, Value) for x in leaves([own]))
    ]
    given = map_arguments(lambda x: x.batched() if isinstance(x, Value) else x, call.arguments)
    return call.give(
        call.batch.call(_by_vmap, call.op, given, dict.fromkeys(names, 0)),
        is_batched=True,
        is_tame=True,
    )


class Lowering:
    def __init__(self, trace: Trace, variant: Variant) -> None:
        self.trace, self.steps, self.values = trace, trace.steps, dict[Slot, Value]()
        self.batch = batch = Batch(
            Program(), variant.is_full, variant.is_portable, variant.is_compiled
        )
        held, inputs, lengths, widths = map(
            batch.program.argument, ("held", "inputs", "lengths", "widths")
        )
        batch.count, served = map(batch.program.argument, ("count", "served"))
        on_host, batch.packings = map(batch.program.argument, ("lengths_on_host", "packings"))
        batch.hooks = batch.program.argument("hooks")
        batch.served, batch.home_device = served if variant.is_portable else None, inputs[0].device
        batch.home = trace.inputs[0].device
        for number, symbol in enumerate(trace.lengths):
            batch.lengths[symbol], batch.widths[symbol] = lengths[number], widths[number]
            batch.host_lengths[symbol] = on_host[number]
        for number, slot in enumerate(trace.held()):
            self.values[slot] = Value(batch, slot, held[number], is_batched=False)
        for number, slot in enumerate(trace.inputs):
            x = Value(
                batch, slot, inputs[number], is_batched=number not in trace.shared, is_tame=False
            )
            self.values[slot] = self.entered(x)

    def entered(self, x: Value) -> Value:
        return x.filled(0)

    def run(self, step: Step, arguments: dict[str, Any]) -> list[Value]:
        call, given = Call(self.batch, step, arguments), list(leaves(arguments.values()))
        if isinstance(step.op, Marker):
            return step.op.lower(call, *arguments.values())
        if step.rule is OPAQUE:
            return OPAQUE.batch(call, *arguments.values())
        is_random = torch.Tag.nondeterministic_seeded in step.op.tags and draws(step)
        is_shared = not is_random and not any(
            isinstance(x, Expr) or (isinstance(x, Value) and (x.is_batched or x.slot.ragged()))
            for x in given
        )
        if is_shared or any(slot.is_whole for slot in step.results):
            y = call.run()
            if step in self.trace.effects:
                self.batch.results.append(y)
            return call.give(y, is_batched=False, is_tame=True)
        return (step.rule.batch if step.rule else _on_fixed_sizes)(call, *arguments.values())

    def _operand(self, value: Any, step: Step) -> Any:
        if isinstance(value, Total):
            return value.lowered(self.batch)
        if not isinstance(value, Slot):
            return value
        x = self.values[value]
        if (
            step.results
            and not isinstance(step.op, Marker)
            and tracing.name_of(step.op) != "_to_copy"
        ):
            x = x.beside(step.results[0])
        return x.detached() if value.needs_grad and not step.has_grad else x

    def output(self, x: Value) -> tuple[Data, Data]:
        """With zeros in the padding, and without the first axis of a batch of one."""
        batch = self.batch
        if x.slot.is_whole:
            return x.data, None
        # A portable graph is filled once it has been moved back.
        y, mask = (x if batch.is_portable else x.filled(0)).batched(), batch.mask(x.shape)
        if mask is None:
            sizes = [batch.width(size) if isinstance(size, Expr) else 1 for size in x.shape]
            mask = batch.program.draw(
                torch.ones, [batch.count, *sizes], dtype=torch.bool, device=batch.device
            )
        if not x.is_batched or x.slot.source < Source.SAMPLE:
            y = y.clone()  # or it could be a parameter itself
        return (y.squeeze(1), mask.squeeze(1)) if x.shape[:1] == (1,) else (y, mask)

    def program(self) -> Callable[..., Any]:
        """It returns the outputs, their masks, the numbers that it read, and who was served."""
        symbols, numbers = {own.step: symbol for symbol, own in self.trace.reads.items()}, []
        for step in self.steps:
            self.batch.program.region = step.region if step.has_grad else None
            if step in symbols:
                x = self.values[step.arguments["self"]]
                numbers.append(reads.read(self.batch, self.trace, symbols[step], x))
                continue
            try:
                slots = step.results or step.operands() or self.trace.inputs
                with self.batch.on(slots[0].device):
                    arguments = map_arguments(partial(self._operand, step=step), step.arguments)
                    self.values.update(zip(step.results, self.run(step, arguments), strict=True))
            except RefusalError as refusal:
                raise RefusalError(refusal.reason, step.line) from None
            except (ArithmeticError, TypeError, ValueError, LookupError, AttributeError) as error:
                reason = f"the rule for {step.op} does not cover these arguments ({error!r})"
                raise RefusalError(reason, step.line) from error
        self.batch.program.region = None
        pairs = []
        for slot in self.trace.outputs:
            with self.batch.on(slot.device):
                pairs.append(self.output(self.values[slot]))
        results = [[y for y, _ in pairs], [mask for _, mask in pairs], numbers]
        results += [self.batch.served, self.batch.results]
        return self.batch.program.finish(results, not self.batch.is_portable)
