"""Replacing the excluded entries."""

from dataclasses import dataclass

from torch import Tensor

from ..._core.slices import Slices
from .. import plain
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..layout import Form
from ..operands import Kernel, Launch

FILL = Kernel("fill", maps=True, triton=("affine",))


@dataclass
class Fill(Primitive):
    """A copy of `x` with `value` where excluded."""

    value: float

    keeps = "nothing"

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        filled = plain.fill(x, mask, self.value)
        return x.clone() if filled is x else filled

    def launch(self, x: Tensor) -> Launch:
        return Launch(FILL, Slices(tuple(range(x.ndim))), (x.dtype,), {"value": float(self.value)})

    def gradients(self, run: Run, grad: Tensor, wanted: Wanted, x: Form, mask: Tensor) -> Gradients:
        return {"x": run(Fill(0).launch(grad), grad, mask)}


def fill(x: Tensor, mask: Tensor, value: float = 0) -> Tensor:
    return Fill(value)(x, mask)
