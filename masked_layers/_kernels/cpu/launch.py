"""Calling a compiled kernel."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import FREED, empty_on_cpu
from ..operands import Launch, Operand, forms_of
from . import library
from .plan import Plan, plan

BAD_VALUE = "A mask, weight or index holds a value that is not allowed."


class Call(NamedTuple):
    plan: Plan
    numbers: tuple[float, ...]  # the options, in the kernel's order
    forms: list[Any]  # of the inputs
    gradients: dict[Hashable, "OneKernel | None"]  # how backward went for a call like this one


def prepare(launch: Launch, inputs: Sequence[Operand]) -> Call | None:
    """None if the kernel does not take such inputs."""
    kernel, slices, dtypes, options = launch
    forms = forms_of(inputs)
    planned = plan(kernel, slices, dtypes, *forms)
    if planned is None:
        return None
    return Call(planned, tuple([options[name] for name in planned.options]), forms, {})


def execute(call: Call, inputs: Sequence[Any]) -> Any:
    """Allocate the outputs and fill them. Several come as a tuple, and None means a bad value."""
    (packed, _, reaches, forms, is_parallel), numbers, _, _ = call
    addresses: list[int] = []
    for tensor in inputs:
        if tensor is not None:
            itemsize, reach = reaches[len(addresses)]
            if tensor.storage_offset() * itemsize + reach > tensor.untyped_storage().nbytes():
                raise RuntimeError(FREED)
            addresses.append(tensor.data_ptr())
    outputs = []
    for shape, strides, dtype in forms:
        output = empty_on_cpu(shape, strides, dtype)
        outputs.append(output)
        addresses.append(output.data_ptr())
    threads = torch.get_num_threads() if is_parallel else 1
    if library.loaded.module.run(packed, threads, numbers, *addresses):  # type: ignore[union-attr]
        return None
    return output if len(outputs) == 1 else tuple(outputs)


class OneKernel(NamedTuple):
    """A backward pass that is one kernel on tensors at hand, so that it needs no more planning."""

    call: Call
    sources: Callable[[Any], Sequence[Tensor]]  # picks its inputs from those tensors
    before: tuple[None, ...]  # the gradients before its output
    after: tuple[None, ...]

    def repeat(self, tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        call, sources, before, after = self
        if (gradient := execute(call, sources(tensors))) is None:
            raise ValueError(BAD_VALUE)
        return *before, gradient, *after


class NotedRun:
    """Runs kernels, and notes what they read of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = tensors
        self._runs: list[tuple[Call, Sequence[Operand], Any]] = []

    def __call__(self, launch: Launch, *inputs: Operand) -> Any:
        """If the kernel does not read `x`, its `Form` will do."""
        call, read = prepare(launch, inputs), inputs if launch.kernel.reads_x else inputs[1:]
        assert call is not None, "backward takes what forward took"
        if (result := execute(call, read)) is None:
            raise ValueError(BAD_VALUE)
        self._runs.append((call, read, result))
        return result

    def summary(self, gradients: Sequence[Tensor | None]) -> OneKernel | None:
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        if len(self._runs) != 1 or len(places) != 1 or gradients[places[0]] is not self._runs[0][2]:
            return None
        call, read, _ = self._runs[0]
        sources = [
            [i for i, t in enumerate(self._tensors) if t is x] for x in read if x is not None
        ]
        # A tensor that stands in two places this time may be two tensors next time.
        if any(len(found) != 1 for found in sources):
            return None
        around = (None,) * places[0], (None,) * (len(gradients) - places[0] - 1)
        return OneKernel(call, itemgetter(*[found[0] for found in sources]), *around)
