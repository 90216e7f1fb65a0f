"""The statistics and the affine map behind the norm layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.alignment import as_bool, check_device, fits
from .._core.checks import Axes, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks
from .._core.counts import total_weight
from .._core.dtypes import cast, work_dtype
from .._core.portable import deviations_from, spread
from .._core.reduce import estimate_mean
from .._core.select import keep


class Moments(NamedTuple):
    """Statistics with `x`'s rank. The mean is `estimate + offset`."""

    deviations: Tensor  # x - estimate, and 0 where excluded
    estimate: Tensor
    offset: Tensor
    variance: Tensor


def align_channels_first(x: Tensor, mask: Tensor, channels: int, min_rank: int) -> Tensor:
    """Check `x` `[N, C, *]` and its mask `[N, *]`, and return the mask as `[N, 1, *]`."""
    check_values("x", x, min_rank)
    if x.shape[1] != channels:
        raise ValueError(
            f"x must be [N, C, *] with C={channels}, got shape {list(x.shape)}. "
            "For channels last, pass x.movedim(-1, 1)."
        )
    mask = as_bool(mask)
    check_device("mask", mask, x)
    wanted = (x.shape[0], *x.shape[2:])
    if not fits(mask.shape, wanted):
        raise ValueError(
            f"mask must be [N, *] = {list(wanted)} for x of shape {list(x.shape)}, got "
            f"{list(mask.shape)}. It has no channel axis, and its other axes may have size 1."
        )
    return mask.unsqueeze(1)


def local_moments(x: Tensor, mask: Tensor, axes: Axes) -> Moments:
    """The statistics of the included entries along `axes`."""
    estimate = estimate_mean(x, mask, None, axes)
    centred = spread(x, mask, None, axes, estimate)
    return Moments(centred.deviations, estimate, centred.offset, centred.variance())


def global_moments(
    x: Tensor, mask: Tensor, axes: Axes, group: ProcessGroup
) -> tuple[Moments, Tensor]:
    """The statistics and the count over all ranks, each rank weighed by its count."""
    local_mean = estimate_mean(x, mask, None, axes)
    local_count = total_weight(mask, x, axes, local_mean.dtype).expand_as(local_mean)
    total, count = sum_over_ranks(torch.stack([local_mean * local_count, local_count]), group)
    divisor = count.clamp_min(1)
    estimate = total / divisor
    deviations = deviations_from(estimate, x, mask)
    sums = torch.stack([deviations.sum(axes, True), deviations.square().sum(axes, True)])
    offset, square = sum_over_ranks(sums, group) / divisor
    return Moments(deviations, estimate, offset, (square - offset.square()).clamp_min(0)), count


def stored_moments(x: Tensor, mask: Tensor, mean: Tensor, variance: Tensor) -> Moments:
    """Running statistics `[C]`, in the form of measured ones."""
    shape, work = (-1, *[1] * (x.ndim - 2)), work_dtype(x)
    mean, variance = cast(mean, work).view(shape), cast(variance, work).view(shape)
    return Moments(deviations_from(mean, x, mask), mean, torch.zeros_like(mean), variance)


def normalise(
    moments: Moments, mask: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, and 0 where excluded."""
    variance = moments.variance + eps
    scale = (variance if eps else torch.where(variance == 0, torch.inf, variance)).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -moments.offset * scale if bias is None else bias - moments.offset * scale
    return keep(torch.addcmul(shift, moments.deviations, scale), mask, reuse=True)
