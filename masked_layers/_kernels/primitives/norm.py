"""The vector norms of order 1 and 2."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core import dtypes
from ..._core.dtypes import cast, float_dtype, work_dtype
from ..._core.slices import AlongAxes, Slices
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..operands import GRAD, MASK, Kernel, Launch, X
from ..plain import fill, finish, has_no_entries, safe_sqrt

NORM = Kernel("norm")
NORM_BACKWARD = Kernel("norm_backward", (X, MASK, GRAD), maps=True, has_grad_per_slice=True)


@dataclass
class Norm(Primitive):
    """`sqrt(Σ x²)`, or else `Σ |x|`."""

    slices: Slices
    is_root: bool

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        over, terms, work = AlongAxes(x, self.slices.axes), fill(x, mask, 0), work_dtype(x)
        if not self.is_root:
            return finish(over.sum(cast(terms, work).abs(), work), self.slices, float_dtype(x))
        # No square may overflow or vanish. Either a wider dtype sees to that, or a unit.
        if x.dtype != torch.float16 and dtypes.is_float64_cheap(x.device):
            work = torch.float64
        unit: Tensor | float = 1
        if (
            work == torch.float32
            and x.dtype != torch.float16
            and not has_no_entries(x, self.slices)
        ):
            largest = cast(over.extreme(terms.detach().abs(), True), work)
            unit = torch.where(largest.isfinite(), largest, 1).clamp_min(2.0**-126)
            terms = terms / unit
        total = safe_sqrt(over.sum(cast(terms, work).square(), work)) * unit
        return finish(total, self.slices, float_dtype(x))

    def launch(self, x: Tensor) -> Launch:
        return Launch(NORM, self.slices, (x.dtype,), {"is_root": self.is_root})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, mask: Tensor
    ) -> Gradients:
        return {"x": run(self.launch(x).of(NORM_BACKWARD, x.dtype), x, mask, grad)}
