"""The variance and the standard deviation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.slices import Slices, group
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..operands import GRAD, MASK, OTHER, WEIGHTS, Kernel, Launch, X
from ..plain import check_weights_and_index, finish, moments, safe_sqrt
from ..triton.plan import MOMENTS

VARIANCE = Kernel("variance", is_ordered=True, triton=("moments", *MOMENTS))
VARIANCE_BACKWARD = Kernel(
    "variance_backward",
    (X, MASK, WEIGHTS, OTHER, GRAD),
    maps=True,
    has_grad_per_slice=True,
    triton=("moments", *MOMENTS),
)


@dataclass
class Variance(Primitive):
    """The variance or its root, and 0 where there are too few entries."""

    slices: Slices
    dtype: torch.dtype
    correction: float
    is_root: bool = False

    operands = ("x", "mask", "weights", "index")

    def check(self, operands: Operands) -> None:
        check_weights_and_index(operands, self.slices)

    def reference(
        self, x: Tensor, mask: Tensor, weights: Tensor | None, index: Tensor | None
    ) -> Tensor:
        over = group(x, mask, index, self.slices)
        result = moments(x, mask, weights, over, self.correction).variance
        return finish(safe_sqrt(result) if self.is_root else result, self.slices, self.dtype)

    def launch(self, x: Tensor) -> Launch:
        options = {"correction": self.correction, "is_root": self.is_root}
        return Launch(VARIANCE, self.slices, (self.dtype,), options)

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, *others: Tensor | None
    ) -> Gradients:
        return {"x": run(self.launch(x).of(VARIANCE_BACKWARD, x.dtype), x, *others, grad)}
