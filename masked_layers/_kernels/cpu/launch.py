"""Calling a compiled kernel."""

from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import empty_on_cpu
from ..._core.slices import Slices
from ..operands import Kernel
from . import library
from .plan import Plan, plan


class BadValueError(ValueError):
    """A kernel met a mask value, weight or index that the rules forbid."""


def execute(planned: Plan, numbers: tuple[float, ...], addresses: list[int]) -> Any:
    """Allocate the outputs and fill them. Several come as a tuple."""
    outputs = []
    for shape, strides, dtype in planned.outputs:
        output = empty_on_cpu(shape, strides, dtype)
        outputs.append(output)
        addresses.append(output.data_ptr())
    threads = torch.get_num_threads() if planned.is_parallel else 1
    assert library.loaded is not None
    if library.loaded.module.run(planned.packed, threads, numbers, *addresses):
        raise BadValueError("A mask, weight or index holds a value that is not allowed.")
    return output if len(outputs) == 1 else tuple(outputs)


def launch(
    kernel: Kernel,
    slices: Slices,
    dtypes: tuple[torch.dtype, ...],
    numbers: tuple[float, ...],
    *inputs: Any,
) -> Any:
    """Plan and execute. If the kernel does not read `x`, its `Form` will do."""
    forms: list[Any] = []
    addresses = []
    for tensor in inputs:
        if isinstance(tensor, Tensor):
            if forms or kernel.reads_x:
                addresses.append(tensor.data_ptr())
            tensor = (tensor.shape, tensor.stride(), tensor.dtype)
        forms.append(tensor)
    return execute(plan(kernel, slices, dtypes, *forms), numbers, addresses)
