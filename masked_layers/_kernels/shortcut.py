"""Skipping the argument checks and the planning for a call that is like an earlier one.

At everyday sizes a call is mostly Python. What that Python works out depends only on the shapes,
strides, dtypes and options, so one look-up by those replaces it. A kernel still checks the values.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import runtime
from .._core.runtime import PLAIN_TYPES
from . import dispatch
from .cpu import launch as cpu
from .cpu import library
from .dispatch import Primitive

# A primitive and its operands: x, the mask lined up, and at most one other.
Described = tuple[Primitive, tuple[Tensor | None, ...]]


class _Known(NamedTuple):
    primitive: Primitive
    call: cpu.Call
    mask: Tensor | None  # what stands in for None
    ranks: tuple[int, int]  # of the mask and the other operand, once they are lined up
    place: int  # of the other operand


@lru_cache(maxsize=4096, typed=True)  # typed, since the checks tell True from 1
def _memory(*key: Hashable) -> list[_Known]:
    return []


def call(
    describe: Callable[..., Described], x: Tensor, mask: Any, other: Any, *options: Any
) -> Tensor:
    """Run what `describe(x, mask, other, *options)` returns. It may only check and line up."""
    memory = None
    if (
        runtime.is_undisturbed()
        and type(x) in PLAIN_TYPES
        and x.is_cpu
        and dispatch.enabled["cpu"]
        and not dispatch.enabled["triton"]
    ):
        try:
            memory = _memory(
                describe, library.loaded, _form(x), _form(mask), _form(other), *options
            )
            if memory and (result := _repeat(memory[0], x, mask, other)) is not None:
                return result
        except (RuntimeError, TypeError):  # the long way takes it, or explains what is wrong
            memory = None
    primitive, operands = describe(x, mask, other, *options)
    operands += (None,) * (len(primitive.operands) - len(operands))
    result = dispatch.run(primitive, operands)
    if memory == [] and operands[0] is x:
        _remember(memory, primitive, operands, mask is None)
    return result


def _form(tensor: Any) -> Hashable:
    if tensor is None:
        return None
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.is_neg():
        raise TypeError
    return tensor.shape, tensor.stride(), tensor.dtype


def _remember(
    memory: list[_Known],
    primitive: Primitive,
    operands: dispatch.Operands,
    includes_all: bool,
) -> None:
    if (planned := dispatch.prepare_for_cpu(primitive, operands)) is None:
        return
    place = next((i for i in range(2, len(operands)) if operands[i] is not None), 0)
    with torch.inference_mode(False):  # a later call may save it for backward
        mask = torch.ones_like(operands[1]) if includes_all else None
    memory.append(_Known(primitive, planned, mask, (operands[1].ndim, operands[place].ndim), place))


def _repeat(known: _Known, x: Tensor, mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """None if the call has to go the long way."""
    primitive, planned, stand_in, (mask_rank, other_rank), place = known
    mask = stand_in if mask is None else mask
    assert mask is not None
    if not (torch.is_grad_enabled() and (x.requires_grad or (place and other.requires_grad))):  # type: ignore[union-attr]
        return cpu.execute(planned, (x, mask, other))
    if mask.requires_grad:
        return None
    operands: list[Tensor | None] = [None] * len(primitive.operands)
    if other is not None:
        operands[place] = _lifted(other, other_rank)
    operands[:2] = x, _lifted(mask, mask_rank)
    return dispatch.record(primitive, planned, *operands)


def _lifted(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]
