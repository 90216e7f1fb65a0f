"""A call that no rule describes, such as a custom kernel. Within the graph it runs on each sample.

The shapes of its results are taken from one example, so every run holds them against the samples'.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..packing import packed
from ..packing.values import Unpadded, for_each_sample
from ..reads import UnservedError
from ..registry import Rule
from ..trace import RefusalError
from ..values import Call, Value


def likely_shape(y: Tensor, operands: Sequence[tuple[Sequence[int], Sequence[Any]]]) -> list[Any]:
    """`operands` has the example's shape and the symbolic shape of each tensor among those."""
    shape = []
    for axis, size in enumerate(y.shape):
        places = [(own[axis], sizes[axis]) for own, sizes in operands if len(own) == y.ndim]
        places += [(own[0], sizes[0]) for own, sizes in operands if own and not axis]
        places += [
            pair for own, sizes in operands for pair in zip(own, sizes, strict=True) if size > 1
        ]
        shape.append(next((found for example, found in places if example == size), size))
    return shape


def _run_each(op: Any, count: int, args: Any, shapes: Any) -> list[packed.Each]:
    results = packed.for_each(op, count, args, {})
    wanted = packed.for_each(lambda *own: own, count, shapes, {})
    found = [tuple([*y.shape] for y in own) for own in results]
    if rows := [row for row in range(count) if found[row] != wanted[row]]:
        raise UnservedError(f"the shape of what {op.label} returns is unknown", op.line, rows)
    return [packed.Each(column) for column in zip(*results, strict=True)]


def _on_each(call: Call, *given: Any) -> list[Value]:
    batch = call.batch
    if batch.is_portable:
        raise RefusalError(f"there is no rule for {call.op.label}")
    args = [for_each_sample(batch, x) for x in given]
    shapes = [[for_each_sample(batch, size) for size in slot.shape] for slot in call.results]
    ys = batch.program.draw(_run_each, batch.program.constant(call.op), batch.count, args, shapes)
    return [
        Unpadded(batch, slot, each=ys[number])
        if slot.ragged()
        else Value(batch, slot, batch.call(torch.stack, ys[number]), is_batched=True)
        for number, slot in enumerate(call.results)
    ]


def _once(call: Call, *given: Value) -> list[Value]:
    """For a call on the model's own tensors, or on those of the whole batch."""
    batch = call.batch
    if batch.is_portable:
        raise RefusalError(f"there is no rule for {call.op.label}")
    args = [x.data if isinstance(x, Value) else x for x in given]
    ys = batch.program.call_object(call.op, *args)
    return [Value(batch, slot, ys[n], is_batched=False) for n, slot in enumerate(call.results)]


def _lowered(call: Call, *given: Any) -> list[Value]:
    is_once = call.out.is_whole or call.out.is_fixed()
    return (_once if is_once else _on_each)(call, *given)


OPAQUE = Rule(likely_shape, _lowered, ())
