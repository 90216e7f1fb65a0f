"""Running sums, with or without a discount."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._core import dtypes
from ..._core.axes import pad_axis, positions_along, span_axes
from ..._core.dtypes import cast, widest_float, work_dtype
from ..._core.runtime import is_certain, is_eager
from ..._core.slices import Slices
from ..dispatch import Gradients, Primitive, Run, Wanted
from ..layout import Form
from ..operands import Kernel, Launch
from ..plain import add_product, fill

RUNNING_SUM = Kernel("running_sum", maps=True, is_sequential=True)

_BLOCK, _UNDISCOUNTED_BLOCK = 8, 64


@dataclass
class RunningSum(Primitive):
    """`x + discount · (the result at the included entry before)`, and 0 where excluded."""

    slices: Slices
    dtype: torch.dtype
    discount: float
    reverse: bool

    keeps = "nothing"

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        (axis,), dtype, reverse = self.slices.axes, self.dtype, self.reverse
        terms = cast(fill(x, mask, 0), dtype if dtype == torch.int64 else work_dtype(x))
        terms = terms.flip(axis) if reverse else terms
        # A compiler fuses a conversion to float64 away, where eager code makes a copy.
        may_widen = dtypes.is_float64_cheap(x.device) or not is_eager()
        if self.discount != 1:
            wide = widest_float(x.device) if may_widen else terms.dtype
            steps = cast(span_axes(mask, x, (axis,)), wide)
            sums = _discounted(terms, steps.flip(axis) if reverse else steps, self.discount, axis)
        elif terms.dtype != torch.float32 or (is_eager() and may_widen):
            sums = terms.cumsum(axis)  # which on the CPU adds in float64 by itself
        elif may_widen:
            sums = cast(terms, widest_float(x.device)).cumsum(axis)
        else:
            sums = _in_blocks(terms, axis)
        return fill(cast(sums.flip(axis) if reverse else sums, dtype), mask, 0)

    def launch(self, x: Tensor) -> Launch:
        options = {"reverse": self.reverse, "discount": self.discount}
        return Launch(RUNNING_SUM, self.slices, (self.dtype,), options)

    def gradients(self, run: Run, grad: Tensor, wanted: Wanted, x: Form, mask: Tensor) -> Gradients:
        return {"x": run(replace(self, reverse=not self.reverse).launch(grad), grad, mask)}


def _blocks(tensor: Tensor, axis: int, size: int) -> Tensor:
    length = tensor.shape[axis]
    return pad_axis(tensor, axis, 0, -length % size).unflatten(axis, (-(-length // size), size))


def _in_blocks(terms: Tensor, axis: int) -> Tensor:
    """Sums within short blocks cannot drift, and their totals are few enough for float64."""
    if terms.shape[axis] <= _UNDISCOUNTED_BLOCK:
        return terms.cumsum(axis)
    within = _blocks(terms, axis, _UNDISCOUNTED_BLOCK).cumsum(axis + 1)
    ends = cast(within.select(axis + 1, -1), widest_float(terms.device)).cumsum(axis)
    sums = within + pad_axis(cast(ends, terms.dtype), axis, 1, -1).unsqueeze(axis + 1)
    return sums.flatten(axis, axis + 1).narrow(axis, 0, terms.shape[axis])


def _discounted(terms: Tensor, steps: Tensor, discount: float, axis: int) -> Tensor:
    """Solve `y[t] = terms[t] + discount ** steps[t] * y[t - 1]`.

    All blocks are summed at once, and then each takes over what the blocks before it left. Factors
    come from counts, since a product of rounded discounts would drift.
    """
    length = terms.shape[axis]
    if not is_eager() or length == 0:
        return _by_doubling(terms, steps, discount, axis)
    if length <= _BLOCK:
        return _in_sequence(terms, steps, discount, axis)
    terms, steps = _blocks(terms, axis, _BLOCK), _blocks(steps, axis, _BLOCK)
    within, elapsed = _in_sequence(terms, steps, discount, axis + 1), steps.cumsum(axis + 1)
    wide = widest_float(terms.device)  # the blocks are few, so it costs little
    totals, counts = (cast(t.select(axis + 1, -1), wide) for t in (within, elapsed))
    ends = _discounted(totals, counts, discount, axis)
    carried = pad_axis(cast(ends, terms.dtype), axis, 1, -1).unsqueeze(axis + 1)
    sums = add_product(within, cast(discount**elapsed, terms.dtype), carried)
    return sums.flatten(axis, axis + 1).narrow(axis, 0, length)


def _in_sequence(terms: Tensor, steps: Tensor, discount: float, axis: int) -> Tensor:
    sums, factors = list(terms.unbind(axis)), cast(discount**steps, terms.dtype).unbind(axis)
    for t in range(1, len(sums)):
        sums[t] = add_product(sums[t], factors[t], sums[t - 1])
    return torch.stack(sums, axis)


def _by_doubling(sums: Tensor, steps: Tensor, discount: float, axis: int) -> Tensor:
    """More work, but one graph for every length: each round doubles how far a sum reaches back."""
    elapsed, length = steps.cumsum(axis), sums.shape[axis]
    positions = torch.arange(length, device=sums.device)
    for reach in [2**power for power in range(31)]:
        if is_certain(length <= reach):
            break
        earlier = (positions - reach).clamp_min(0)
        factors = cast(discount ** (elapsed - elapsed.index_select(axis, earlier)), sums.dtype)
        exists = positions_along(sums, axis) >= reach
        sums = sums + torch.where(exists, factors * sums.index_select(axis, earlier), 0)
    return sums
