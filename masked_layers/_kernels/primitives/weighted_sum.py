"""Weighted sums and means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.dtypes import work_dtype
from ..._core.slices import Slices, group
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..layout import Form
from ..operands import GRAD, MASK, OTHER, WEIGHTS, Kernel, Launch, X
from ..plain import check_weights_and_index, fill, finish, weigh
from ..triton.plan import FIRST, UNIT
from .affine import parameter_gradients
from .total_weight import TotalWeight

SUM = Kernel("sum", is_ordered=True, triton=("sums", UNIT, FIRST))
SUM_BACKWARD = Kernel(
    "sum_backward",
    (X, MASK, WEIGHTS, OTHER, GRAD),
    reads_x=False,
    maps=True,
    has_grad_per_slice=True,
    triton=("sums", UNIT, FIRST),
)


@dataclass
class WeightedSum(Primitive):
    """`Σ w·x`, or as a mean `Σ w·x / (Σ w + eps)`, which is 0 where `Σ w` is."""

    slices: Slices
    dtype: torch.dtype
    is_mean: bool = False
    eps: float = 0

    operands = ("x", "mask", "weights", "index")
    keeps = "nothing"

    def check(self, operands: Operands) -> None:
        check_weights_and_index(operands, self.slices)

    def reference(
        self, x: Tensor, mask: Tensor, weights: Tensor | None, index: Tensor | None
    ) -> Tensor:
        over = group(x, mask, index, self.slices)
        if not self.dtype.is_floating_point:
            terms = x if weights is None else x.long() * weights.long()
            return finish(over.sum(fill(terms, mask, 0), self.dtype), self.slices, self.dtype)
        work = torch.promote_types(work_dtype(x, weights), self.dtype)
        terms = fill(x, mask, 0) if weights is None else x
        total = weigh(over, mask, weights, work).sum(terms, self.is_mean, self.eps)
        return finish(total, self.slices, self.dtype)

    def launch(self, x: Tensor) -> Launch:
        return Launch(SUM, self.slices, (self.dtype,), {"is_mean": self.is_mean, "eps": self.eps})

    def has_gradient_kernels(self, wanted: Wanted, operands: Operands) -> bool:
        return operands[3] is None or "weights" not in wanted

    def gradients(
        self,
        run: Run,
        grad: Tensor,
        wanted: Wanted,
        x: Tensor | Form,
        mask: Tensor,
        weights: Tensor | None,
        index: Tensor | None,
    ) -> Gradients:
        found, inputs = {}, (x, mask, weights, index)
        if "x" in wanted:
            options = {"is_mean": self.is_mean, "eps": self.eps}
            found["x"] = run(Launch(SUM_BACKWARD, self.slices, (x.dtype,), options), *inputs, grad)
        if "weights" in wanted:
            assert isinstance(x, Tensor)
            assert weights is not None
            centre = scale = None
            if self.is_mean:
                kept = Slices(self.slices.axes, keepdim=True)
                centre = run(WeightedSum(kept, torch.float64, True, self.eps).launch(x), *inputs)
                weight = run(TotalWeight(kept, torch.float64).launch(x), *inputs)
                scale = (weight + self.eps).reciprocal_().masked_fill_(weight == 0, 0)
            for axis in () if self.slices.keepdim else self.slices.axes:
                grad = grad.unsqueeze(axis)
            found["weights"] = parameter_gradients(run, weights, x, mask, centre, scale, grad)[0]
        return found
