"""The largest or smallest included entry, and its position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.axes import reduced_shape, span_axes
from ..._core.checks import check_index, refuse_dtensor
from ..._core.dtypes import cast, work_dtype, worst_value
from ..._core.runtime import may_be_differentiated
from ..._core.slices import Slices, group
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..operands import GRAD, MASK, OTHER, Kernel, Launch, X
from ..plain import fill, finish, first_true, has_no_entries
from ..triton.plan import FIRST, SECOND

EXTREME = Kernel("extreme", (X, MASK, OTHER), triton=("extremes", FIRST))
EXTREME_BACKWARD = Kernel(
    "extreme_backward",
    (X, MASK, OTHER, GRAD),
    maps=True,
    has_grad_per_slice=True,
    triton=("extremes", FIRST, SECOND),
)
LOCATE_EXTREME = Kernel("locate_extreme", triton=("extremes", FIRST, SECOND))


@dataclass
class Extreme(Primitive):
    """The largest or smallest included entry, or 0. Ties share the gradient evenly."""

    slices: Slices
    largest: bool

    operands = ("x", "mask", "index")

    def check(self, operands: Operands) -> None:
        if operands[2] is not None:
            refuse_dtensor("x", operands[0], "A segment's extreme")
        check_index(operands[2], operands[1], self.slices.segments)

    def reference(self, x: Tensor, mask: Tensor, index: Tensor | None) -> Tensor:
        over = group(x, mask, index, self.slices)
        if has_no_entries(x, self.slices):
            return finish(over.sum(x, work_dtype(x)), self.slices, x.dtype)
        worst = worst_value(x.dtype, self.largest)
        best = over.extreme(fill(x, mask, worst), self.largest)
        count = over.sum(mask, torch.float32)
        if x.is_floating_point() and may_be_differentiated(x):
            # An included infinity ties with the filler, which takes shares of the gradient. This
            # factor gives them back, and leaves an infinity as it is.
            shares = over.size() / cast(count, work_dtype(x)).clamp_min(1)
            best = best * torch.where(best == worst, shares, 1)
        return finish(fill(best, count > 0, 0), self.slices, x.dtype)

    def launch(self, x: Tensor) -> Launch:
        return Launch(EXTREME, self.slices, (x.dtype,), {"sign": 1 if self.largest else -1})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, mask: Tensor, index: Tensor | None
    ) -> Gradients:
        return {"x": run(self.launch(x).of(EXTREME_BACKWARD, x.dtype), x, mask, index, grad)}


@dataclass
class LocateExtreme(Primitive):
    """The position of the first `Extreme` along one axis, or -1. `x` must be detached."""

    slices: Slices
    largest: bool

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        slices = self.slices
        if has_no_entries(x, slices):
            nowhere = x.new_full(reduced_shape(x, slices.axes), -1, dtype=torch.int64)
            return finish(nowhere, slices, torch.int64)
        (axis,), worst = slices.axes, worst_value(x.dtype, self.largest)
        filled, mask = fill(x, mask, worst), span_axes(mask, x, slices.axes)
        best, position = filled.max(axis, True) if self.largest else filled.min(axis, True)
        first = torch.where(mask.any(axis, True), first_true(mask, axis), -1)
        return finish(torch.where(best == worst, first, position), slices, torch.int64)

    def launch(self, x: Tensor) -> Launch:
        options = {"sign": 1 if self.largest else -1}
        return Launch(LOCATE_EXTREME, self.slices, (torch.int64,), options)
