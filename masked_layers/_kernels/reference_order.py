"""The primitives that go through a slice in order, in plain torch, on reference.py's terms."""

from typing import Any

import torch
from torch import Tensor

from .._core.axes import merge_axes, pad_axis, positions_along, span_axes
from .._core.dtypes import cast, widest_float, work_dtype
from .._core.runtime import is_certain, is_eager, is_eager_in_reverse_mode, is_free_to_read
from .._core.slices import Slices
from .reference import add_product, fill

_BLOCK = 8


def product(x: Tensor, mask: Tensor, slices: Slices, dtype: torch.dtype) -> Tensor:
    """`Π x`, or 1."""
    wide = widest_float(x.device) if x.is_floating_point() else torch.int64
    factors, axis = merge_axes(cast(fill(x, mask, 1), wide), slices.axes), slices.axes[0]
    if is_eager_in_reverse_mode() and not is_free_to_read(factors):
        result = _ProductWithoutWaiting.apply(factors, axis)
    else:
        result = factors.prod(axis, True)
    return cast(result if slices.keepdim else result.squeeze(slices.axes), dtype)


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


def running_sum(
    x: Tensor, mask: Tensor, slices: Slices, dtype: torch.dtype, discount: float, reverse: bool
) -> Tensor:
    """`x + discount · (the result at the included entry before)`, and 0 where excluded."""
    (axis,) = slices.axes
    terms = cast(fill(x, mask, 0), dtype if dtype == torch.int64 else work_dtype(x))
    terms = terms.flip(axis) if reverse else terms
    if discount != 1:
        steps = cast(span_axes(mask, x, (axis,)), widest_float(x.device))
        sums = _discounted(terms, steps.flip(axis) if reverse else steps, discount, axis)
    elif terms.dtype == torch.float32 and not (is_eager() and terms.is_cpu):
        sums = cast(terms, widest_float(x.device)).cumsum(axis)  # as eager CPU code does itself
    else:
        sums = terms.cumsum(axis)
    return fill(cast(sums.flip(axis) if reverse else sums, dtype), mask, 0)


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
    terms, steps = (
        pad_axis(t, axis, 0, -length % _BLOCK).unflatten(axis, (-(-length // _BLOCK), _BLOCK))
        for t in (terms, steps)
    )
    within, elapsed = _in_sequence(terms, steps, discount, axis + 1), steps.cumsum(axis + 1)
    totals = cast(within.select(axis + 1, -1), steps.dtype)  # few, so float64 costs little
    ends = _discounted(totals, elapsed.select(axis + 1, -1), discount, axis)
    carried = pad_axis(cast(ends, terms.dtype), axis, 1, -1).unsqueeze(axis + 1)
    sums = within.addcmul(cast(discount**elapsed, terms.dtype), carried)
    return sums.flatten(axis, axis + 1).narrow(axis, 0, length)


def _in_sequence(terms: Tensor, steps: Tensor, discount: float, axis: int) -> Tensor:
    sums, factors = list(terms.unbind(axis)), cast(discount**steps, terms.dtype).unbind(axis)
    for t in range(1, len(sums)):
        sums[t] = sums[t].addcmul(factors[t], sums[t - 1])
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


def hold(x: Tensor, mask: Tensor, slices: Slices, reverse: bool) -> Tensor:
    """The latest included entry at each position, or 0."""
    (axis,) = slices.axes
    mask, positions = span_axes(mask, x, (axis,)), positions_along(x, axis)
    if reverse:
        mask, positions = mask.flip(axis), positions.flip(axis)
    # A table of positions by rank, where a running maximum would do, because ONNX has none.
    counts = mask.long()
    ranks = counts.cumsum(axis)
    table = pad_axis(counts, axis, 1, 0).scatter(axis, ranks * counts, positions.expand_as(ranks))
    sources, exists = table.gather(axis, ranks), ranks > 0
    if reverse:
        sources, exists = sources.flip(axis), exists.flip(axis)
    return fill(x.gather(axis, sources.expand_as(x)), exists, 0)


def locate_top(x: Tensor, mask: Tensor, slices: Slices, largest: bool) -> Tensor:
    """The positions of the `slices.segments` best entries, and -1 where there are too few.

    NaN comes first, and of equal entries the earlier. The axis must be at least that long.
    """
    (axis,), k = slices.axes, slices.segments or 0
    positions = _best_first(x, mask, k, axis, largest)
    return fill(positions, mask.expand_as(x).gather(axis, positions), -1)


def _best_first(x: Tensor, mask: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    """The first `k` positions in an order that the padding cannot change. Excluded ones go last."""
    if x.dtype.itemsize == 8 or widest_float(x.device) != torch.float64:
        key = x if largest else -x if x.is_floating_point() else ~x
        order = key.sort(stable=True, dim=axis, descending=True).indices
        included = mask.expand_as(x).gather(axis, order).to(torch.uint8)
        first = included.sort(stable=True, dim=axis, descending=True).indices.narrow(axis, 0, k)
        return order.gather(axis, first)
    # torch.topk is faster, but settles ties by the length. In float64 these values have room below
    # their last bit for the position, and room at both ends to tell infinity from the filler.
    key = x.double()
    if is_eager():
        key.clamp_(-1e60, 1e60)
    else:  # the ONNX exporter passes numbers through float32
        bound = key.new_full((), 1e30).square()
        key = key.maximum(-bound).minimum(bound)
    key = key if largest else key.neg_()
    lateness = positions_along(x, axis).double() / 2**52
    key = add_product(key, key.abs().add_(1e-45), lateness, -1)
    return fill(key, mask, -torch.inf).topk(k, axis).indices
