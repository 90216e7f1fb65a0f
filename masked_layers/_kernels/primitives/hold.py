"""Carrying the latest included entry forward."""

from dataclasses import dataclass

from torch import Tensor

from ..._core.axes import pad_axis, positions_along, span_axes
from ..._core.checks import refuse_dtensor
from ..._core.slices import Slices
from ..dispatch import Gradients, Operands, Primitive, Run, Wanted
from ..layout import Form
from ..operands import Kernel, Launch
from ..plain import fill

HOLD = Kernel("hold", maps=True, is_sequential=True)
COLLECT = Kernel("collect", maps=True, is_sequential=True)


@dataclass
class Hold(Primitive):
    """The latest included entry at each position, or 0."""

    slices: Slices
    reverse: bool

    keeps = "nothing"

    def check(self, operands: Operands) -> None:
        refuse_dtensor("x", operands[0], "fill_forward")

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        (axis,) = self.slices.axes
        mask, positions = span_axes(mask, x, (axis,)), positions_along(x, axis)
        if self.reverse:
            mask, positions = mask.flip(axis), positions.flip(axis)
        # A table of positions by rank, where a running maximum would do, because ONNX has none.
        counts = mask.long()
        ranks = counts.cumsum(axis)
        table = pad_axis(counts, axis, 1, 0)
        table = table.scatter(axis, ranks * counts, positions.expand_as(ranks))
        sources, exists = table.gather(axis, ranks), ranks > 0
        if self.reverse:
            sources, exists = sources.flip(axis), exists.flip(axis)
        return fill(x.gather(axis, sources.expand_as(x)), exists, 0)

    def launch(self, x: Tensor) -> Launch:
        return Launch(HOLD, self.slices, (x.dtype,), {"reverse": self.reverse})

    def gradients(self, run: Run, grad: Tensor, wanted: Wanted, x: Form, mask: Tensor) -> Gradients:
        launch = Launch(COLLECT, self.slices, (x.dtype,), {"reverse": not self.reverse})
        return {"x": run(launch, grad, mask)}
