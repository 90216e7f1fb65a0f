"""The weight of each slice."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.slices import Slices, group
from ..dispatch import Operands, Primitive
from ..operands import Kernel, Launch
from ..plain import check_weights_and_index, fill, finish
from ..triton.plan import FIRST

TOTAL_WEIGHT = Kernel("total_weight", triton=("sums", FIRST))


@dataclass
class TotalWeight(Primitive):
    """`Σ w`, after broadcasting to `x`."""

    slices: Slices
    dtype: torch.dtype

    operands = ("x", "mask", "weights", "index")
    differentiates = ()

    def check(self, operands: Operands) -> None:
        check_weights_and_index(operands, self.slices)

    def reference(
        self, x: Tensor, mask: Tensor, weights: Tensor | None, index: Tensor | None
    ) -> Tensor:
        terms = mask if weights is None else fill(weights, mask, 0)
        total = group(x, mask, index, self.slices).sum(terms, self.dtype)
        shape = [-1 if axis in self.slices.axes else size for axis, size in enumerate(x.shape)]
        return finish(total.expand(shape), self.slices, self.dtype).contiguous()

    def launch(self, x: Tensor) -> Launch:
        return Launch(TOTAL_WEIGHT, self.slices, (self.dtype,), {})
