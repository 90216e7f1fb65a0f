"""Products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.axes import merge_axes, pad_axis
from ..._core.dtypes import cast, widest_float
from ..._core.runtime import is_eager_in_reverse_mode, is_free_to_read
from ..._core.slices import Slices
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..operands import GRAD, MASK, Kernel, Launch, X
from ..plain import fill, finish

PRODUCT = Kernel("product")
PRODUCT_BACKWARD = Kernel("product_backward", (X, MASK, GRAD), maps=True, has_grad_per_slice=True)


@dataclass
class Product(Primitive):
    """`Π x`, or 1."""

    slices: Slices
    dtype: torch.dtype

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        wide, axes = (
            widest_float(x.device) if x.is_floating_point() else torch.int64,
            self.slices.axes,
        )
        factors = merge_axes(cast(fill(x, mask, 1), wide), axes)
        if is_eager_in_reverse_mode() and not is_free_to_read(factors):
            return finish(_ProductWithoutWaiting.apply(factors, axes[0]), self.slices, self.dtype)
        return finish(factors.prod(axes[0], True), self.slices, self.dtype)

    def launch(self, x: Tensor) -> Launch:
        return Launch(PRODUCT, self.slices, (self.dtype,), {})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, mask: Tensor
    ) -> Gradients:
        return {"x": run(self.launch(x).of(PRODUCT_BACKWARD, x.dtype), x, mask, grad)}


class _ProductWithoutWaiting(torch.autograd.Function):
    """torch.prod's own backward counts the zeros on the host."""

    @staticmethod
    def forward(ctx: Any, factors: Tensor, axis: int) -> Tensor:
        ctx.save_for_backward(factors)
        ctx.axis = axis
        return factors.prod(axis, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (factors,), axis = ctx.saved_tensors, ctx.axis

        def of_earlier(values: Tensor) -> Tensor:
            return pad_axis(values, axis, 1, 0, 1).cumprod(axis).narrow(axis, 0, values.shape[axis])

        return grad * of_earlier(factors) * of_earlier(factors.flip(axis)).flip(axis), None
