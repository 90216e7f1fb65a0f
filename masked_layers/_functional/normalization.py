"""What the norm layers need beyond the primitives: their layout, and given statistics."""

import torch
from torch import Tensor

from .._core.alignment import check_device, fits
from .._core.checks import Axes, check_tensor, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks
from .._core.dtypes import cast, work_dtype
from .._core.slices import Slices
from .._kernels import dispatch
from .._kernels.reference import inverse_std

Affine = tuple[Tensor | None, Tensor | None]  # weight and bias, over x's leading axes


def align_channels_first(x: Tensor, mask: Tensor, channels: int, min_rank: int) -> Tensor:
    """Check `x` `[N, C, *]` and its mask `[N, *]`, and return the mask as `[N, 1, *]`."""
    check_values("x", x, min_rank)
    if x.shape[1] != channels:
        raise ValueError(
            f"x must be [N, C, *] with C={channels}, got shape {list(x.shape)}. "
            "For channels last, pass x.movedim(-1, 1)."
        )
    check_tensor("mask", mask)
    check_device("mask", mask, x)
    wanted = (x.shape[0], *x.shape[2:])
    if not fits(mask.shape, wanted):
        raise ValueError(
            f"mask must be [N, *] = {list(wanted)} for x of shape {list(x.shape)}, got "
            f"{list(mask.shape)}. It has no channel axis, and its other axes may have size 1."
        )
    return mask.unsqueeze(1)


def normalise(x: Tensor, mask: Tensor, axes: Axes, eps: float, affine: Affine) -> Tensor:
    """Normalise each slice by its own statistics."""
    return dispatch.normalise(x, mask, None, *affine, Slices(axes, True), 0, eps, True, False)


def normalise_and_report(
    x: Tensor, mask: Tensor, axes: Axes, eps: float, affine: Affine
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same, with each slice's count, mean and uncorrected variance as constants."""
    return dispatch.normalise(x, mask, None, *affine, Slices(axes, True), 0, eps, True, True)


def normalise_over_ranks(
    x: Tensor, mask: Tensor, axes: Axes, eps: float, affine: Affine, group: ProcessGroup
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same, by the statistics of all ranks, each weighed by its count."""
    over = (x, mask, None, None, Slices(axes), work_dtype(x))
    own_count = dispatch.total_weight(x.detach(), *over[1:])
    own_mean, own_variance = (
        dispatch.weighted_sum(*over, True, 0),
        dispatch.variance(*over, 0, False),
    )
    total, count = sum_over_ranks(torch.stack([own_mean * own_count, own_count]), group)
    count = count.detach()
    mean = total / count.clamp_min(1)
    squares = (own_variance + (own_mean - mean).square()) * own_count
    variance = sum_over_ranks(squares, group) / count.clamp_min(1)
    result = normalise_by(x, mask, mean, variance, eps, affine)
    return result, count, mean.detach(), variance.detach()


def normalise_by(
    x: Tensor, mask: Tensor, mean: Tensor, variance: Tensor, eps: float, affine: Affine
) -> Tensor:
    """Normalise by given statistics `[C]`."""
    (weight, bias), work = affine, work_dtype(x)
    scale = inverse_std(cast(variance, work), eps).unsqueeze(0)
    scale = scale if weight is None else scale * weight
    return dispatch.affine(x, mask, cast(mean, work).unsqueeze(0), scale, bias)
