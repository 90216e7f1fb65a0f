"""The softmax and its logarithm."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..._core.axes import merge_axes
from ..._core.dtypes import cast, work_dtype
from ..._core.slices import Slices
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..operands import GRAD, MASK, Kernel, Launch, X
from ..plain import fill, hide_excluded
from ..triton.plan import FIRST, SECOND

SOFTMAX = Kernel("softmax", maps=True, triton=("softmax", FIRST, SECOND))
LOG_SOFTMAX = Kernel("log_softmax", maps=True, triton=("softmax", FIRST, SECOND))
SOFTMAX_BACKWARD = Kernel("softmax_backward", (X, MASK, GRAD), maps=True, triton=("softmax", FIRST))


@dataclass
class Softmax(Primitive):
    """The softmax or its logarithm, and 0 or -inf where excluded."""

    slices: Slices
    is_log: bool = False

    keeps = "result"  # which spares keeping the scores

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        axes, is_log = self.slices.axes, self.is_log
        merged = merge_axes(hide_excluded(x, mask, self.slices)[0], axes)
        # In half precision, only torch's softmax along the last axis rounds nothing but its result.
        wide = None if axes[0] == x.ndim - 1 and not is_log else work_dtype(x)
        result = merged.log_softmax(axes[0], wide) if is_log else merged.softmax(axes[0], wide)
        if len(axes) > 1:
            adjacent = tuple(range(axes[0], axes[0] + len(axes)))
            result = result.reshape(x.movedim(axes, adjacent).shape).movedim(adjacent, axes)
        return fill(cast(result, x.dtype), mask, -math.inf if is_log else 0)

    def gradient_from_result(self, grad: Tensor, result: Tensor, mask: Tensor) -> Tensor:
        grad, wide = fill(cast(grad, work_dtype(result)), mask, 0), cast(result, work_dtype(result))
        if self.is_log:
            slope = grad - wide.exp() * grad.sum(self.slices.axes, True)
        else:
            slope = wide * (grad - (grad * wide).sum(self.slices.axes, True))
        return fill(cast(slope, result.dtype), mask, 0)

    def launch(self, x: Tensor) -> Launch:
        return Launch(LOG_SOFTMAX if self.is_log else SOFTMAX, self.slices, (x.dtype,), {})

    def gradients(
        self, run: Run, grad: Tensor, wanted: Wanted, result: Tensor, mask: Tensor
    ) -> Gradients:
        launch = Launch(SOFTMAX_BACKWARD, self.slices, (result.dtype,), {"is_log": self.is_log})
        return {"x": run(launch, result, mask, grad)}
