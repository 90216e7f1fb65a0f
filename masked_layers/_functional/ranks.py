"""The k largest entries, and quantiles."""

from typing import Literal, get_args

import torch
from torch import Tensor

from .._core.alignment import align_for_axis, align_for_dim, as_bool, check_device
from .._core.axes import merge_axes, pad_axis, span_axes
from .._core.checks import Dim, as_size, check_choice, check_flag, check_fraction, check_tensor
from .._core.dtypes import cast, float_dtype, widest_float, work_dtype, worst_value
from .._core.runtime import is_eager, is_free_to_read
from .._core.slices import Slices
from .._core.transfers import send
from .._kernels.primitives.extreme import LocateExtreme
from .._kernels.primitives.fill import fill
from .._kernels.primitives.top import LocateTop

Interpolation = Literal["linear", "lower", "higher", "midpoint", "nearest"]
INTERPOLATIONS = get_args(Interpolation)


def masked_topk(
    x: Tensor, mask: Tensor | None, k: int, dim: int = -1, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest included entries, best first, and their positions in `x`.

    Of equal entries the earlier comes first. An included NaN comes before all, in either direction.

    Args:
        x, mask: As in `masked_reductions`.
        k: How many. It may exceed the length of the axis.
        dim: One axis.
        largest: False for the smallest.

    Returns:
        `(values, indices)`, with size `k` along `dim`. Where there are too few they are 0 and -1.

    Example:
        >>> masked_topk(torch.tensor([3.0, 9.0, 5.0]), torch.tensor([1, 0, 1]), 3)
        (tensor([5., 3., 0.]), tensor([ 2,  0, -1]))
    """
    mask, axis = align_for_axis(x, mask, dim)
    k = as_size("k", k, least=0)
    check_flag("largest", largest)
    if not is_eager() or k > x.shape[axis]:  # a traced graph may meet any length
        x, mask = pad_axis(x, axis, 0, k), pad_axis(span_axes(mask, x, (axis,)), axis, 0, k)
    positions = LocateTop(axis, k, largest)(x.detach(), mask)
    return fill(x.gather(axis, positions.clamp_min(0)), positions >= 0, 0), positions


def masked_quantile(
    x: Tensor,
    mask: Tensor | None,
    q: float | Tensor,
    dim: Dim = -1,
    keepdim: bool = False,
    *,
    interpolation: Interpolation = "linear",
) -> Tensor:
    """`torch.quantile` of the included entries, or 0 if there are none.

    Args:
        x, mask, dim, keepdim: As in `masked_reductions`.
        q: A number in `[0, 1]`, or a tensor of them with at most one axis, which then comes first
            in the result.
        interpolation: "linear", "lower", "higher", "midpoint" or "nearest".

    Example:
        >>> masked_quantile(torch.tensor([1.0, 5.0, 99.0]), torch.tensor([1, 1, 0]), 0.25)
        tensor(2.)
    """
    mask, _, axes = align_for_dim(x, mask, None, dim)
    check_flag("keepdim", keepdim)
    check_choice("interpolation", interpolation, INTERPOLATIONS)
    levels, axis = _check_levels(q, x), axes[0]
    mask, x = merge_axes(span_axes(as_bool(mask), x, axes), axes), merge_axes(x, axes)
    if x.shape[axis] == 0:
        x, mask = pad_axis(x, axis, 0, 1), pad_axis(mask, axis, 0, 1)
    count = mask.sum(axis, keepdim=True)
    last = (count - 1).clamp_min(0)
    rank = _ranks(levels.reshape([-1 if a == axis else 1 for a in range(x.ndim)]), last, q)
    if interpolation in ("linear", "midpoint"):
        below = rank.detach().floor()
        ranks = torch.cat([below, rank.detach().ceil()], axis)
        picked = cast(_pick(x, mask, ranks.long().minimum(last), axis), widest_float(x.device))
        low, high = picked.unflatten(axis, (2, -1)).unbind(axis)
        share = cast(rank - below, low.dtype).expand_as(low) if interpolation == "linear" else 0.5
        middle = low / 2 + high / 2  # where one is infinite, lerp would give NaN
        result = torch.where(middle.isinf(), middle, low.lerp(high, share))
    else:
        rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        result = _pick(x, mask, rounding[interpolation](rank).long().minimum(last), axis)
    result = cast(result, float_dtype(x))
    if levels.ndim:
        result, axes = result.unsqueeze(0).transpose(0, axis + 1), tuple([a + 1 for a in axes])
    return result if keepdim else result.squeeze(axes)


def _ranks(levels: Tensor, last: Tensor, q: float | Tensor) -> Tensor:
    """Rounded as torch rounds them, as far as float32 can count. torch refuses longer slices."""
    wide = widest_float(last.device)
    exact = cast(levels, wide) * last if isinstance(q, Tensor) else cast(last, wide) * q
    return torch.where(last > 2**24, exact, cast(levels * last, wide))


def _check_levels(q: float | Tensor, x: Tensor) -> Tensor:
    """`q` as a tensor, no wider than it came: in float64, float32's 0.1 times 10 is above 1."""
    if not isinstance(q, Tensor):
        check_fraction("q", q)
        return x.new_full((), q, dtype=work_dtype(x))
    check_tensor("q", q)
    if q.ndim > 1:
        raise ValueError(f"q must have at most one axis, got shape {list(q.shape)}.")
    if q.ndim:
        check_device("q", q, x)
    for level in q.flatten().tolist() if is_free_to_read(q) else ():
        check_fraction("q", level)
    is_narrow = work_dtype(q) == torch.float32
    return send(cast(q, torch.float32 if is_narrow else widest_float(x.device)), x.device)


def _pick(x: Tensor, mask: Tensor, ranks: Tensor, axis: int) -> Tensor:
    """The included entries of these ranks, or NaN if one is included."""
    filler = worst_value(x.dtype, largest=False)
    filled = fill(x.detach(), mask, filler)
    # ONNX has no stable sort, and no gradient that would show the difference.
    ordered, order = filled.sort(stable=True, dim=axis) if is_eager() else filled.sort(axis)
    ranks = ranks.expand([-1 if a == axis else size for a, size in enumerate(x.shape)])
    # The first NaN, or else the largest entry, which stands in where the filler ties with it.
    top = LocateExtreme(Slices((axis,), True), largest=True)(x.detach(), mask)
    is_occupied, top = top >= 0, top.clamp_min(0)
    takes_top = x.detach().gather(axis, top).isnan() | (ordered.gather(axis, ranks) == filler)
    picked = x.gather(axis, torch.where(takes_top, top, order.gather(axis, ranks)))
    return fill(picked, is_occupied, 0)
