"""Collectives that a model calls in its forward, as steps that run once for the batch."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...._core import tracing
from ...trust.ranks import as_the_only_rank
from ..trace import Boxed, Marker, Source
from ..traced import Cell
from ..values import Call, Value
from .recorder import Recorder

_IN_PLACE = {"all_reduce", "broadcast"}
_GATHERING = {"all_gather", "all_gather_into_tensor", "all_gather_single"}


def _exchange(collective: Boxed, tensors: list[Tensor]) -> list[Tensor]:
    """Autograd does not see what a collective writes, here as in the model."""
    function, options, is_a_list = collective.value
    *targets, last = tensors
    targets = [x.clone(memory_format=torch.contiguous_format) for x in targets or [last]]
    data = [x.data for x in targets]
    given = [data if is_a_list else data[0], *[last.detach().contiguous()] * (len(tensors) > 1)]
    function(*given, **options)
    return targets


def _lower(call: Call, collective: Boxed, tensors: list[Value]) -> list[Value]:
    program = call.batch.program
    ys = program.draw(_exchange, program.constant(collective), [x.data for x in tensors])
    call.batch.results.append(ys)
    return call.give(ys if len(call.results) > 1 else ys[0], is_batched=False, is_tame=True)


COLLECTIVE = Marker("collective", _lower)


def record_collective(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> None:
    name, options = function.__name__, inspect.signature(function).bind(*args, **kwargs).arguments
    if name not in _IN_PLACE | _GATHERING or options.get("async_op"):
        raise recorder.refuse(f"it calls {name}, which a graph cannot make once for the batch")
    first, *sent = [options.pop(key) for key in list(options)[: 1 + (name in _GATHERING)]]
    targets = list(map(recorder.traced, first if isinstance(first, list) else [first]))
    given = [*targets, *map(recorder.traced, sent)]
    with tracing.paused():
        reals = [x.cell.real.clone() for x in given]
        written = reals[: len(targets)] if isinstance(first, list) else reals[0]
        as_the_only_rank(function, (written, *reals[len(targets) :]), options)
    slots = [replace(x.cell.slot, source=Source.SAMPLE, formula=None, tensor=None) for x in targets]
    collective = Boxed((function, options, isinstance(first, list)))
    step = recorder.mark(COLLECTIVE, {"collective": collective, "tensors": given}, slots)
    recorder.trace.effects.append(step)
    for x, slot, real in zip(targets, slots, reals, strict=False):
        x.copy_(recorder.wrap(Cell(slot, real)))
