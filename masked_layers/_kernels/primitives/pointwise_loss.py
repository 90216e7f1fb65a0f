"""Sums and means of a loss that compares each entry with its target."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._core.alignment import check_weights
from ..._core.dtypes import cast
from ..._core.runtime import may_be_differentiated
from ..._core.slices import Slices
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..operands import Kernel, Launch
from ..plain import fill
from ..triton.plan import FIRST, UNIT
from .weighted_sum import WeightedSum

LossName = Literal["squared", "absolute", "huber", "binary"]
LOSSES = get_args(LossName)

LOSS = Kernel("loss", triton=("losses", UNIT, FIRST))
LOSS_BACKWARD = Kernel(
    "loss_backward", maps=True, has_grad_per_slice=True, triton=("losses", UNIT, FIRST)
)


@dataclass
class PointwiseLoss(Primitive):
    """The `WeightedSum` of a loss of `x` and `target`."""

    slices: Slices
    dtype: torch.dtype
    is_mean: bool
    name: LossName
    delta: float = 0

    operands = ("x", "mask", "weights", "target", "pos_weight")

    def check(self, operands: Operands) -> None:
        check_weights(operands[2], operands[1])

    def reference(
        self,
        x: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        target: Tensor,
        pos_weight: Tensor | None,
    ) -> Tensor:
        # The losses of excluded entries may hold anything, but must pass no gradient on.
        if any(may_be_differentiated(part) for part in (x, target, pos_weight) if part is not None):
            x, target = fill(x, mask, 0), fill(target, mask, 0)
        losses = self._each(cast(x, self.dtype), cast(target, self.dtype), pos_weight)
        total = WeightedSum(self.slices, self.dtype, self.is_mean)
        return total.reference(losses, mask, weights, None)

    def _each(self, x: Tensor, target: Tensor, pos_weight: Tensor | None) -> Tensor:
        if self.name == "binary":
            return F.binary_cross_entropy_with_logits(
                x, target, reduction="none", pos_weight=pos_weight
            )
        if self.name == "huber":
            return F.huber_loss(x, target, reduction="none", delta=self.delta)
        return (F.mse_loss if self.name == "squared" else F.l1_loss)(x, target, reduction="none")

    def launch(self, x: Tensor) -> Launch:
        loss = LOSSES.index(self.name)
        options = {"is_mean": self.is_mean, "eps": 0, "loss": loss, "delta": self.delta}
        return Launch(LOSS, self.slices, (self.dtype,), options)

    def has_gradient_kernels(self, wanted: Wanted, operands: Operands) -> bool:
        known = ("x",) if self.name == "binary" else ("x", "target")  # the others are symmetric
        return all(name in known for name in wanted)

    def gradients(
        self,
        run: Run,
        grad: Tensor,
        wanted: Wanted,
        x: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        target: Tensor,
        pos_weight: Tensor | None,
    ) -> Gradients:
        found = {}
        for name in wanted:
            own, other = (x, target) if name == "x" else (target, x)
            launch = self.launch(x).of(LOSS_BACKWARD, own.dtype)
            found[name] = run(launch, own, mask, weights, other, pos_weight, grad)
        return found
