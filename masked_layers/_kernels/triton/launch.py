"""Loading Triton when it is first needed, and calling a kernel."""

import importlib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._core import runtime
from ..layout import Form
from ..operands import OUT, SLOTS, Kernel, Launch, Operand
from .plan import LAST, TERMS, Plan, plan

failures: list[str] = []  # once there is one, the reference runs for good


class UnavailableError(RuntimeError):
    """Triton is missing, or could not compile or start a kernel."""


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def can_read(tensors: Sequence[Any]) -> bool:
    """Whether they are plain tensors on one device that the kernels run on."""
    device = tensors[0].device
    return (
        not failures
        and (device.type == "cuda" or (device.type == "cpu" and is_interpreted()))
        and all(t is None or (runtime.address(t) and t.device == device) for t in tensors)
    )


def plan_for(launch: Launch, inputs: Sequence[Operand]) -> Plan | None:
    forms = [Form.of(tensor) if isinstance(tensor, Tensor) else tensor for tensor in inputs]
    return plan(launch.kernel, launch.slices, launch.dtypes, *forms)


def run(launch: Launch, *inputs: Any) -> Any:
    """Allocate the outputs and fill them. Several come as a tuple."""
    kernel, planned, device = launch.kernel, plan_for(launch, inputs), inputs[1].device
    assert planned is not None
    outputs = [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in planned.outputs
    ]
    tensors = dict(zip(kernel.slots, inputs, strict=False)) | dict(enumerate(outputs, OUT))
    partials = None
    if len(planned.phases) > 1:
        size = LAST * TERMS * planned.groups * planned.splits * planned.blocks[0]
        partials = torch.empty(size, dtype=torch.float64, device=device)
    try:
        with _surroundings(device):
            _start(kernel, planned, tensors, partials, launch.options)
    except Exception as error:  # Triton's errors, and its C compiler's, share no other base
        if not failures:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            failures.append(f"{type(cause).__name__}: {cause}")
            message = f"The Triton kernels cannot run, so they are off. {failures[0]}"
            warnings.warn(message, stacklevel=2)
        raise UnavailableError(failures[0]) from error
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _surroundings(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device and its current stream."""
    if not is_interpreted():
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    import numpy  # the interpreter computes with it, also in lanes that are then discarded

    return numpy.errstate(all="ignore")


def _start(
    kernel: Kernel,
    planned: Plan,
    tensors: dict[int, Tensor],
    partials: Tensor | None,
    options: Mapping[str, float],
) -> None:
    from . import tiles

    module = importlib.import_module(f".{kernel.triton[0]}", __package__)
    function = getattr(module, kernel.name + "_kernel")
    given = [options[name.lower()] for name in function.arg_names[1:]]
    numbers = [number if isinstance(number, bool) else float(number) for number in given]
    operands = [tiles.Operand(None, None, None, None, None)] * SLOTS
    for slot, strides in planned.strides.items():
        tensor = tensors[slot]
        # As bytes, since a true bool need not be 1.
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        operands[slot] = tiles.Operand(tensor, *strides)
    sizes = (planned.outer, planned.planes, math.prod(planned.planes), planned.kept, planned.line)
    work = tiles.tl.float64 if planned.is_double else tiles.tl.float32
    for phase in planned.phases:
        constants = [tiles.tl.constexpr(value) for value in (*planned.blocks, work, phase)]
        job = tiles.Job._make([*operands, *sizes, partials, planned.splits, *constants])
        splits = planned.splits if kernel.maps or phase != LAST else 1
        # Unfused, a GPU rounds each step as the interpreter does, which is what the tests check.
        function[planned.groups, splits](job, *numbers, enable_fp_fusion=False)
