"""Much code has a shortcut for a length of 1. Where it changes nothing, one graph serves both."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core.tracing import name_of
from ..trust.chance import is_random
from . import sizes
from .trace import Slot, Source, Trace, map_arguments

_MOVING = {"clone", "contiguous", "reshape", "expand", "slice"}


def bytes_of(x: Tensor) -> bytes:
    return bytes(x.cpu().contiguous().view(-1).view(torch.uint8).tolist())


def _meaning(trace: Trace, numbers: dict[Any, int]) -> list[int]:
    """A number for each output at length 1. Tensors that are made alike get the same."""
    given, names = trace.given((1,)), dict[Slot, int]()

    def number(*description: Any) -> int:
        return numbers.setdefault(repr(description), len(numbers))

    def shape(slot: Slot) -> list[int]:
        return [sizes.evaluate(size, given) for size in slot.shape]

    def plain(value: Any) -> Any:
        if not isinstance(value, Slot):
            return sizes.evaluate(value, given)
        if value.tensor is None:
            return [names[value]]
        if value.source == Source.MODEL:
            return [number(id(value.tensor))]
        return [number(value.dtype, value.example, bytes_of(value.tensor))]

    names |= {slot: number("input", place) for place, slot in enumerate(trace.inputs)}
    draws = 0
    for step in trace.steps:
        name, arguments, operands = (
            name_of(step.op),
            map_arguments(plain, step.arguments),
            step.operands(),
        )
        if name == "scaled_dot_product_attention" and shape(operands[1])[2] == 1:
            arguments["is_causal"] = False  # each query sees the one key either way
        draws += is_random(step.op)  # no two of which are alike
        for place, slot in enumerate(step.results):
            if (
                name in _MOVING
                and step.has_grad >= operands[0].needs_grad
                and shape(slot) == shape(operands[0])
            ):
                (names[slot],) = plain(operands[0])
            else:
                names[slot] = number(
                    step.op,
                    draws * is_random(step.op),
                    arguments,
                    place,
                    shape(slot),
                    slot.needs_grad,
                )
    return list(map(plain, trace.outputs))


def absorb(trace: Trace, short: Trace) -> Trace | None:
    """Returns `trace` for length 1 too, if `short`, which was captured there, does the same."""
    if list(short.lengths.values()) != [1] or any(
        own.reads or own.effects for own in (trace, short)
    ):
        return None
    (length,) = trace.lengths
    try:
        failed = [guard for guard in trace.guards if not sizes.evaluate(guard, {length: 1})]
        numbers: dict[Any, int] = {}
        is_same = _meaning(trace, numbers) == _meaning(short, numbers)
    except (ArithmeticError, ValueError):
        return None
    if not is_same or any(
        sizes.evaluate(guard, {length: length + 1}) is not True for guard in failed
    ):
        return None
    return replace(trace, guards={g: line for g, line in trace.guards.items() if g not in failed})
