"""A gradient that a model takes in its forward, as more steps of its graph.

Recording happens below autograd. So the steps from the inputs to the outputs are made again above
it, and what its backward then calls is recorded like any other call.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._core import tracing
from ...._core.runtime import pytree
from ...._core.symbols import symbolic
from ..sizes import Expr
from ..trace import Marker, Slot, Step, leaves, map_arguments
from ..traced import Cell
from .recorder import Recorder


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, Tensor) else list(values)


def _between(steps: Sequence[Step], inputs: set[Slot], outputs: set[Slot]) -> list[Step]:
    reached, onward = set(inputs), []
    for step in steps:
        is_cut = not step.has_grad or tracing.name_of(step.op) == "detach"
        if not is_cut and reached.intersection(step.operands()):
            reached.update(step.results)
            onward.append(step)
    needed, found = set(outputs), []
    for step in reversed(onward):
        if needed.intersection(step.results) and not inputs.intersection(step.results):
            needed.update(step.operands())
            found.append(step)
    return found[::-1]


class _Linear(torch.autograd.Function):
    """torch's own derivative flattens the leading axes, which would move padded samples."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, result: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with tracing.below_autograd():
            return F.linear(grad, ctx.weight.t()), None, None


def gradient(
    recorder: Recorder,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    create_graph: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """As `torch.autograd.grad`."""

    def slot_of(x: Tensor) -> Slot:
        return recorder.traced(x).cell.slot

    def tensor_of(slot: Slot) -> Tensor:
        return recorder.wrap(Cell(slot, recorder.examples[slot]))

    def argument(value: Any) -> Any:
        if isinstance(value, Slot):
            return again[value] if value in again else tensor_of(value)
        return symbolic(recorder, value) if isinstance(value, Expr) else value

    ends, starts = [*map(slot_of, _listed(outputs))], [*map(slot_of, _listed(inputs))]
    steps = _between(recorder.trace.steps, {*starts}, {*ends})
    if options.get("is_grads_batched") or any(map(recorder.differs_when_repeated, steps)):
        raise recorder.refuse("it takes a gradient through chance or batch statistics")
    with tracing.with_autograd(), torch.enable_grad(), ExitStack() as undo:
        undo.callback(setattr, recorder, "is_differentiating", False)
        recorder.is_differentiating = True
        again = {slot: tensor_of(slot).requires_grad_() for slot in starts}
        for step in steps:
            if isinstance(step.op, Marker):  # what a hook has seen, and handed on
                again[step.results[0]] = argument(step.operands()[0])
                continue
            args, kwargs = tracing.unbound(step.op, map_arguments(argument, step.arguments))
            if tracing.name_of(step.op) == "linear" and again.keys().isdisjoint(
                step.operands()[1:]
            ):
                made = _Linear.apply(*args[:2], partial(tensor_of, *step.results))
            else:
                made = step.op(*args, **kwargs)
            again.update(zip(step.results, leaves([made]), strict=False))
        found = torch.autograd.grad(
            [argument(slot) for slot in ends],
            [again[slot] for slot in starts],
            grad_outputs,
            create_graph=create_graph,
            allow_unused=options.get("allow_unused"),
            materialize_grads=options.get("materialize_grads", False),
        )
    return tuple(None if y is None else tensor_of(slot_of(y)) for y in found)


def gradient_and_value(
    function: Callable[..., Any], numbers: Any, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    """As `torch.func.grad_and_value`, whose own tensors a recording would not see."""
    args, listed = list(args), [numbers] if isinstance(numbers, int) else numbers
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        for number in listed:
            args[number] = pytree.tree_map(lambda x: x.clone().requires_grad_(), args[number])
        result = function(*args, **kwargs)
        inputs, tree = pytree.tree_flatten(tuple(args[number] for number in listed))
        value = result[0] if has_aux else result
        found = torch.autograd.grad(
            value, inputs, create_graph=creates_graph, materialize_grads=True
        )
    slopes = pytree.tree_unflatten(found, tree)
    result = result if creates_graph else pytree.tree_map_only(Tensor, Tensor.detach, result)
    return slopes[0] if isinstance(numbers, int) else slopes, result
