"""How a kernel of either back end takes its operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.slices import Slices
from . import layout
from .layout import Columns, Form

# The operands' places. What OTHER, EXTRA and the outputs after OUT hold is up to each kernel.
X, MASK, WEIGHTS, OTHER, EXTRA, GRAD, OUT, SLOTS = 0, 1, 2, 3, 4, 5, 6, 10
DTYPES = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


Operand = Tensor | Form | None


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel by the name that its C++ file registers. In Triton it is `<name>_kernel`."""

    name: str
    slots: tuple[int, ...] = tuple(range(OUT))  # where its inputs go, in rising order
    reads_x: bool = True
    maps: bool = False  # whether its output has x's shape, or else one value for each slice
    lists: bool = False  # whether it has `slices.segments` places along the reduced axis instead
    is_sequential: bool = False  # whether one thread must go through a whole slice
    has_grad_per_slice: bool = False
    is_ordered: bool = False  # whether the bits of its results are promised
    columns: Columns = "innermost"
    needs_whole_lines: bool = False  # whether the mask must not vary along the last axis
    has_wide_statistics: bool = False  # whether float64 there leaves the arithmetic as it is
    triton: tuple[Any, ...] = ()  # its file in triton/ if it has one, and then its passes


class Launch(NamedTuple):
    """A kernel with all that it needs but its inputs."""

    kernel: Kernel
    slices: Slices
    dtypes: tuple[torch.dtype, ...]  # of the outputs
    options: Mapping[str, float]  # by the names that the kernel declares

    def of(self, kernel: Kernel, *dtypes: torch.dtype) -> "Launch":
        """Another kernel on the same slices and options, such as the gradient's."""
        return Launch(kernel, self.slices, dtypes, self.options)


class Operands(NamedTuple):
    """The inputs and outputs of one call."""

    x: Form
    outputs: list[Form]
    forms: dict[int, Form]  # by slot, of all that the kernel reads or writes
    strides: list[list[int]]  # of each of those, along x's axes
    per_slice: set[int]  # the slots with one value for each slice


def input_forms(kernel: Kernel, inputs: Sequence[Any]) -> dict[int, Form]:
    return {slot: Form(*form) for slot, form in zip(kernel.slots, inputs, strict=False) if form}


def fits(kernel: Kernel, slices: Slices, inputs: dict[int, Form]) -> bool:
    """What every back end asks of its inputs."""
    x = inputs[X]
    masks_columns = any(size > 1 for size in inputs[MASK].shape[len(x.shape) - 1 :])
    return (
        x.dtype.is_floating_point
        and all(form.dtype in DTYPES for form in inputs.values())
        and 0 not in (*x.shape, slices.segments)
        and not (kernel.needs_whole_lines and masks_columns)
    )


def lay_out(
    kernel: Kernel, slices: Slices, dtypes: Sequence[torch.dtype], inputs: dict[int, Form]
) -> Operands:
    x, rank = inputs[X], len(inputs[X].shape)
    outputs = [layout.result_form(x, slices, dtype) for dtype in dtypes]
    if kernel.maps:
        outputs[0] = layout.dense_form(x.shape, layout.memory_order(x), dtypes[0])
    forms = inputs | dict(enumerate(outputs, OUT))
    if not kernel.reads_x:
        del forms[X]
    per_slice = set(range(OUT + (kernel.maps or kernel.lists), SLOTS))
    per_slice |= {GRAD} if kernel.has_grad_per_slice else set()
    strides = [
        layout.strides_per_slice(form, rank, slices)
        if slot in per_slice
        else layout.strides_per_entry(form, rank)
        for slot, form in forms.items()
    ]
    return Operands(x, outputs, forms, strides, per_slice)


def forms_of(inputs: Sequence[Operand]) -> list[Any]:
    """Each tensor's shape, strides and dtype, in a plain tuple, which is quicker to make."""
    return [(t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in inputs]
