"""Running along an axis, from one included entry to the next."""

import torch
from torch import Tensor

from .._core.alignment import align_for_axis, as_bool
from .._core.axes import pad_axis, positions_along, span_axes
from .._core.checks import check_flag, check_fraction
from .._core.dtypes import cast, float_dtype, sum_dtype, widest_float, work_dtype
from .._core.runtime import is_certain, is_eager
from .._kernels import dispatch

_BLOCK = 8


def masked_cumsum(
    x: Tensor, mask: Tensor, dim: int = -1, *, discount: float = 1.0, reverse: bool = False
) -> Tensor:
    """The running sum `y = x + discount · (y at the included entry before)`, and 0 where excluded.

    Args:
        x, mask: As in `masked_reductions`.
        dim: One axis.
        discount: In `[0, 1]`. It applies once for each included step, and never for a gap.
        reverse: Whether to run from the end, as for the returns of rewards.

    Returns:
        A tensor of `x`'s shape and dtype. Without a discount, integers and bools give int64.

    Example:
        >>> masked_cumsum(torch.tensor([4.0, 9.0, 1.0]), torch.tensor([1, 0, 1]), discount=0.5)
        tensor([4., 0., 3.])
    """
    mask, axis = align_for_axis(x, mask, dim)
    check_fraction("discount", discount)
    check_flag("reverse", reverse)
    dtype = sum_dtype(x, None) if discount == 1 else float_dtype(x)
    terms = cast(dispatch.fill(x, mask, 0), dtype if dtype == torch.int64 else work_dtype(x))
    terms = terms.flip(axis) if reverse else terms
    if discount != 1:
        steps = cast(span_axes(as_bool(mask), x, (axis,)), widest_float(x.device))
        sums = _discounted(terms, steps.flip(axis) if reverse else steps, discount, axis)
    elif terms.dtype == torch.float32 and not (is_eager() and terms.is_cpu):
        sums = cast(terms, widest_float(x.device)).cumsum(axis)  # as eager CPU code does itself
    else:
        sums = terms.cumsum(axis)
    return dispatch.fill(cast(sums.flip(axis) if reverse else sums, dtype), mask, 0)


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


def fill_forward(x: Tensor, mask: Tensor, dim: int = -1, *, reverse: bool = False) -> Tensor:
    """Give each position the latest included value up to it, or 0 if there is none yet.

    Args:
        x, mask: As in `masked_reductions`.
        dim: One axis.
        reverse: Whether to take the next included value instead.

    Example:
        >>> fill_forward(torch.tensor([9, 2, 9, 9, 5]), torch.tensor([0, 1, 0, 0, 1]))
        tensor([0, 2, 2, 2, 5])
    """
    mask, axis = align_for_axis(x, mask, dim)
    check_flag("reverse", reverse)
    mask, positions = span_axes(as_bool(mask), x, (axis,)), positions_along(x, axis)
    if reverse:
        mask, positions = mask.flip(axis), positions.flip(axis)
    # A table of positions by rank, where a running maximum would do, because ONNX has none.
    counts = mask.long()
    ranks = counts.cumsum(axis)
    table = pad_axis(counts, axis, 1, 0).scatter(axis, ranks * counts, positions.expand_as(ranks))
    sources, exists = table.gather(axis, ranks), ranks > 0
    if reverse:
        sources, exists = sources.flip(axis), exists.flip(axis)
    return dispatch.fill(x.gather(axis, sources.expand_as(x)), exists, 0)
