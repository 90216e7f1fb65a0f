"""`log Σ exp`, and the negative log-likelihood, which takes one entry from it."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..._core.checks import check_range
from ..._core.dtypes import cast, float_dtype, loss_dtype, work_dtype
from ..._core.runtime import is_free_to_read
from ..._core.slices import Slices
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..operands import GRAD, MASK, OTHER, Kernel, Launch, X
from ..plain import fill, finish, hide_excluded
from ..triton.plan import FIRST, SECOND

_PASSES = ("softmax", FIRST, SECOND)
LOGSUMEXP = Kernel("logsumexp", triton=_PASSES)
LIKELIHOOD = Kernel(
    "negative_log_likelihood",
    (X, MASK, OTHER),
    columns="last",
    needs_whole_lines=True,
    triton=_PASSES,
)
# The softmax times a gradient, and less that gradient at the labels if there are any.
SCALED_SOFTMAX = Kernel(
    "softmax", (X, MASK, OTHER, GRAD), maps=True, has_grad_per_slice=True, triton=_PASSES
)


@dataclass
class LogSumExp(Primitive):
    """`log Σ exp(x)`, or -inf."""

    slices: Slices

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        hidden, is_occupied = hide_excluded(cast(x, work_dtype(x)), mask, self.slices)
        total = fill(hidden.logsumexp(self.slices.axes, True), is_occupied, -math.inf)
        return finish(total, self.slices, float_dtype(x))

    def launch(self, x: Tensor) -> Launch:
        return Launch(LOGSUMEXP, self.slices, (x.dtype,), {})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, mask: Tensor
    ) -> Gradients:
        return {"x": run(self.launch(x).of(SCALED_SOFTMAX, x.dtype), x, mask, None, grad)}


@dataclass
class NegativeLogLikelihood(Primitive):
    """`-log_softmax(x)[label]` along the last axis, and 0 where excluded."""

    operands = ("x", "mask", "labels")

    def check(self, operands: Operands) -> None:
        x, mask, labels = operands
        if is_free_to_read(labels):
            fix = "Mask that label out, or use ignore_index."
            check_range("target", labels.masked_select(mask), x.shape[-1], fix)

    def reference(self, x: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        # Spelled out, because F.cross_entropy with reduction="none" does not export to ONNX.
        logs = cast(fill(x, mask, 0), loss_dtype(x)).log_softmax(-1)
        return fill(-logs.gather(-1, fill(labels, mask, 0)), mask, 0).squeeze(-1)

    def launch(self, x: Tensor) -> Launch:
        return Launch(LIKELIHOOD, Slices((x.ndim - 1,)), (loss_dtype(x),), {})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, x: Tensor, mask: Tensor, labels: Tensor
    ) -> Gradients:
        return {"x": run(self.launch(x).of(SCALED_SOFTMAX, x.dtype), x, mask, labels, grad)}
