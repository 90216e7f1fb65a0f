"""The first or last included position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.checks import check_index, refuse_dtensor
from ..._core.dtypes import work_dtype
from ..._core.slices import Slices, group
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..layout import Form
from ..operands import GRAD, MASK, OTHER, Kernel, Launch, X
from ..plain import fill, finish, has_no_entries

EDGE = Kernel("edge", (X, MASK, OTHER), columns="last", needs_whole_lines=True)
EDGE_BACKWARD = Kernel(
    "edge_backward",
    (X, MASK, OTHER, GRAD),
    reads_x=False,
    maps=True,
    has_grad_per_slice=True,
    columns="last",
)


@dataclass
class Edge(Primitive):
    """The first or last included position of `[*, L, C]`, or 0."""

    slices: Slices
    is_last: bool

    operands = ("x", "mask", "index")
    keeps = "nothing"

    def check(self, operands: Operands) -> None:
        refuse_dtensor("x", operands[0], "First and last pooling")
        check_index(operands[2], operands[1], self.slices.segments)

    def reference(self, x: Tensor, mask: Tensor, index: Tensor | None) -> Tensor:
        over, length = group(x, mask, index, self.slices), x.shape[-2]
        if has_no_entries(x, self.slices):
            return finish(over.sum(x, work_dtype(x)), self.slices, x.dtype)
        positions = torch.arange(length, device=x.device).unsqueeze(1)
        candidates = torch.where(mask, positions, -1 if self.is_last else length)
        found = over.extreme(candidates, self.is_last)
        exists = (found >= 0) & (found < length)
        found = fill(found, exists, 0).expand(*x.shape[:-2], found.shape[-2], x.shape[-1])
        return finish(fill(x.gather(-2, found), exists, 0), self.slices, x.dtype)

    def launch(self, x: Tensor | Form) -> Launch:
        return Launch(EDGE, self.slices, (x.dtype,), {"is_last": self.is_last})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Form, mask: Tensor, index: Tensor | None
    ) -> Gradients:
        return {"x": run(self.launch(x).of(EDGE_BACKWARD, x.dtype), x, mask, index, grad)}
