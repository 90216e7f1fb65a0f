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
from . import dispatch
from .cpu import launch as cpu
from .cpu import library
from .dispatch import Primitive, enabled, forms_on_cpu

# A primitive and its operands: x, the mask lined up, and at most one other.
Described = tuple[Primitive, tuple[Tensor | None, ...]]

_CPU_ONLY = {"cpu": True, "triton": False}


class _Known(NamedTuple):
    primitive: Primitive
    call: cpu.Call
    mask: Tensor | None  # what stands in for None
    ranks: tuple[int, int]  # of the mask and the other operand, once they are lined up
    place: int  # of the other operand
    absent: tuple[None, ...]  # one for each operand after the mask


@lru_cache(maxsize=4096, typed=True)  # typed, since the checks tell True from 1
def _memory(*key: Hashable) -> list[_Known]:
    return []


def call(
    describe: Callable[..., Described], x: Tensor, mask: Any, other: Any, *options: Any
) -> Tensor:
    """Run what `describe(x, mask, other, *options)` returns. It may only check and line up."""
    memory = None
    if runtime.is_undisturbed() and enabled == _CPU_ONLY:
        try:
            memory = _memory(describe, library.loaded, *options, *forms_on_cpu((x, mask, other)))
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
    ranks, absent = (operands[1].ndim, operands[place].ndim), (None,) * (len(operands) - 2)
    memory.append(_Known(primitive, planned, mask, ranks, place, absent))


def _repeat(known: _Known, x: Tensor, mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """None if the call has to go the long way."""
    primitive, planned, stand_in, (mask_rank, other_rank), place, absent = known
    mask = stand_in if mask is None else mask
    assert mask is not None
    if not (torch.is_grad_enabled() and (x.requires_grad or (place and other.requires_grad))):  # type: ignore[union-attr]
        return cpu.execute(planned, (x, mask, other))
    if mask.requires_grad:
        return None
    if mask.ndim != mask_rank:
        mask = _lifted(mask, mask_rank)
    if other is None:
        return dispatch.record(primitive, planned, x, mask, *absent)
    others = *absent[: place - 2], _lifted(other, other_rank), *absent[place - 1 :]
    return dispatch.record(primitive, planned, x, mask, *others)


def _lifted(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]
