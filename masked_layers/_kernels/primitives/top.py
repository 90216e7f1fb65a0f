"""The positions of the best entries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.axes import pad_axis, positions_along
from ..._core.checks import refuse_dtensor
from ..._core.dtypes import worst_value
from ..._core.runtime import is_certain, is_eager
from ..._core.slices import Slices
from ..dispatch import Operands, Primitive
from ..operands import Kernel, Launch
from ..plain import fill

LOCATE_TOP = Kernel("locate_top", lists=True, is_sequential=True)


@dataclass
class LocateTop(Primitive):
    """The positions of the `k` best entries, and -1 where there are too few.

    NaN comes first, and of equal entries the earlier. The axis must be at least `k` long, and `x`
    must be detached.
    """

    axis: int
    k: int
    largest: bool

    def check(self, operands: Operands) -> None:
        refuse_dtensor("x", operands[0], "masked_topk")

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        axis, k, length = self.axis, self.k, x.shape[self.axis]
        if k == 0:
            return torch.zeros_like(x.narrow(axis, 0, 0), dtype=torch.int64)
        x = x.to(torch.uint8) if x.dtype == torch.bool else x
        key = x if self.largest else -x if x.is_floating_point() else ~x
        is_nan = (key != key).logical_and(mask)
        key = fill(key, mask, worst_value(key.dtype, True))
        key = key.masked_fill(is_nan, torch.inf) if x.is_floating_point() else key
        # torch.topk settles ties by the length, so it only finds the bar. A second one chooses
        # among ranks that are all different: NaN, above the bar, at the bar, and then the earlier.
        bar = key.topk(k, axis).values.narrow(axis, k - 1, 1)
        narrow = torch.int32 if is_certain(length < 2**29) else torch.int64
        tiers = (key >= bar).logical_and(mask).to(narrow) + (key > bar) + is_nan
        chosen = (tiers * length - positions_along(x, axis).to(narrow)).topk(k, axis).indices
        positions = chosen.gather(axis, _stable_order(key.gather(axis, chosen), axis))
        return fill(positions, mask.expand_as(x).gather(axis, positions), -1)

    def launch(self, x: Tensor) -> Launch:
        options = {"sign": 1 if self.largest else -1, "k": self.k}
        slices = Slices((self.axis,), keepdim=True, segments=self.k)
        return Launch(LOCATE_TOP, slices, (torch.int64,), options)


def _stable_order(key: Tensor, axis: int) -> Tensor:
    """From the largest down. ONNX has no stable sort, so there a second sort settles the ties."""
    if is_eager():
        return key.sort(stable=True, dim=axis, descending=True).indices
    values, order = key.sort(axis, descending=True)
    count = key.shape[axis]
    differs = values.narrow(axis, 1, count - 1) != values.narrow(axis, 0, count - 1)
    groups = pad_axis(differs.long(), axis, 1, 0).cumsum(axis)
    return order.gather(axis, (groups * count + order).argsort(axis))
