"""Centring and scaling by a slice's own statistics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.alignment import check_weights
from ..._core.dtypes import cast, float_dtype, work_dtype
from ..._core.slices import AlongAxes, Slices
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..operands import GRAD, MASK, OTHER, WEIGHTS, Kernel, Launch, X
from ..plain import fill, inverse_std, moments, rescale
from ..triton.plan import MOMENTS, SLOPES
from .affine import parameter_gradients

NORMALISE = Kernel("normalise", maps=True, triton=("moments", *MOMENTS))
NORMALISE_BACKWARD = Kernel(
    "normalise_backward",
    (X, MASK, WEIGHTS, OTHER, GRAD),
    maps=True,
    triton=("moments", *MOMENTS, SLOPES),
)


@dataclass
class Normalise(Primitive):
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, and 0 where excluded.

    Unless `is_scaled`, it only centres. `with_statistics` adds each slice's weight, mean and
    variance to the outputs.
    """

    slices: Slices
    correction: float = 0
    eps: float = 0
    is_scaled: bool = True
    with_statistics: bool = False

    operands = ("x", "mask", "weights", "gain", "bias")
    differentiates = ("x", "gain", "bias")

    def check(self, operands: Operands) -> None:
        check_weights(operands[2], operands[1])

    def reference(
        self,
        x: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        gain: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor | tuple[Tensor, ...]:
        found = moments(x, mask, weights, AlongAxes(x, self.slices.axes), self.correction)
        if self.is_scaled:
            scale = inverse_std(found.variance, self.eps)
            scale = scale if gain is None else scale * gain
            shift = -found.offset * scale if bias is None else bias - found.offset * scale
            result = rescale(found.deviations, mask, scale, shift)
        else:
            result = fill(found.deviations - found.offset, mask, 0)
        result = cast(result, float_dtype(x))
        if not self.with_statistics:
            return result
        mean = (found.estimate + found.offset).detach()
        return result, found.weight.expand_as(mean), mean, found.variance.detach()

    def launch(self, x: Tensor) -> Launch:
        dtypes = (x.dtype, *[work_dtype(x)] * 3) if self.with_statistics else (x.dtype,)
        options = {"correction": self.correction, "eps": self.eps, "is_scaled": self.is_scaled}
        return Launch(NORMALISE, self.slices, dtypes, options)

    def gradients(
        self,
        run: Run,
        grad: Tensor,
        wanted: Wanted,
        x: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        gain: Tensor | None,
        bias: Tensor | None,
    ) -> Gradients:
        inputs, like = (x, mask, weights, gain, grad), bias if gain is None else gain
        if like is None or not ("gain" in wanted or "bias" in wanted):
            return {"x": run(self.launch(x).of(NORMALISE_BACKWARD, x.dtype), *inputs)}
        launch = self.launch(x).of(NORMALISE_BACKWARD, x.dtype, torch.float64, torch.float64)
        grad_x, centre, scale = run(launch, *inputs)
        grad_gain, grad_bias = parameter_gradients(run, like, x, mask, centre, scale, grad)
        return {"x": grad_x, "gain": grad_gain, "bias": grad_bias}
