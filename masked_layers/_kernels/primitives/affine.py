"""Centring and scaling by given statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._core.dtypes import cast, float_dtype
from ..._core.runtime import may_be_differentiated
from ..._core.slices import Slices
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..layout import Form
from ..operands import EXTRA, GRAD, MASK, OTHER, WEIGHTS, Kernel, Launch, X
from ..plain import fill, rescale
from ..triton.plan import FIRST

AFFINE = Kernel("affine", (X, MASK, WEIGHTS, OTHER, EXTRA), maps=True, triton=("affine",))
PRODUCTS = Kernel(
    "products", (X, MASK, WEIGHTS, OTHER, GRAD), has_wide_statistics=True, triton=("affine", FIRST)
)


@dataclass
class Affine(Primitive):
    """`(x - centre) * scale + shift`, and 0 where excluded. The three have one shape."""

    operands = ("x", "mask", "centre", "scale", "shift")
    differentiates = ("x", "centre", "scale", "shift")
    keeps = "nothing"

    def reference(
        self, x: Tensor, mask: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None
    ) -> Tensor:
        deviations = (x if x.is_floating_point() else x.to(centre.dtype)) - centre
        if may_be_differentiated(deviations) or may_be_differentiated(scale):
            deviations = fill(deviations, mask, 0)
        return cast(rescale(deviations, mask, scale, shift), float_dtype(x))

    def launch(self, x: Tensor) -> Launch:
        return Launch(AFFINE, Slices(tuple(range(x.ndim))), (x.dtype,), {})

    def gradients(
        self,
        run: Run,
        grad: Tensor,
        wanted: Wanted,
        x: Tensor | Form,
        mask: Tensor,
        centre: Tensor,
        scale: Tensor,
        shift: Tensor | None,
    ) -> Gradients:
        found = {"x": run(self.launch(grad), grad, mask, None, scale)} if "x" in wanted else {}
        if isinstance(x, Tensor):  # it is kept only for these
            grad_scale, grad_shift = parameter_gradients(run, scale, x, mask, centre, None, grad)
            found |= {"centre": -grad_shift * scale, "scale": grad_scale, "shift": grad_shift}
        return found


def parameter_gradients(
    run: Run,
    like: Tensor,
    x: Tensor,
    mask: Tensor,
    centre: Tensor | None,
    scale: Tensor | None,
    grad: Tensor,
) -> Sequence[Tensor]:
    """`Σ grad·(x - centre)·scale` and `Σ grad`, in the shape of a parameter that broadcasts."""
    axes = tuple([a for a in range(x.ndim) if a >= like.ndim or like.shape[a] == 1])
    launch = Launch(PRODUCTS, Slices(axes, True), (like.dtype, like.dtype), {})
    sums = run(launch, x, mask, centre, scale, grad)
    return sums if like.ndim == x.ndim else [total.view(like.shape) for total in sums]
