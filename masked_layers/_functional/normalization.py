"""What the norm layers need beyond the core: their layout, stored statistics, and other ranks."""

import torch
from torch import Tensor

from .._core.alignment import as_bool, check_device, fits
from .._core.checks import Axes, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks
from .._core.counts import total_weight
from .._core.dtypes import cast, float_dtype, work_dtype
from .._core.portable import Normalised, deviations_from, inverse_std, rescale
from .._core.reduce import estimate_mean

Affine = tuple[Tensor | None, Tensor | None]  # weight and bias, with x's rank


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


def normalise_over_ranks(
    x: Tensor, mask: Tensor, axes: Axes, eps: float, affine: Affine, group: ProcessGroup
) -> tuple[Normalised, Tensor]:
    """Normalise by the statistics of all ranks, each weighed by its count. Also the total count."""
    local_mean = estimate_mean(x, mask, None, axes)
    local_count = total_weight(mask, x, axes, local_mean.dtype).expand_as(local_mean)
    total, count = sum_over_ranks(torch.stack([local_mean * local_count, local_count]), group)
    divisor = count.clamp_min(1)
    estimate = total / divisor
    deviations = deviations_from(estimate, x, mask)
    sums = torch.stack([deviations.sum(axes, True), deviations.square().sum(axes, True)])
    offset, square = sum_over_ranks(sums, group) / divisor
    variance = (square - offset.square()).clamp_min(0)
    result = rescale(deviations, mask, offset, inverse_std(variance, eps), *affine)
    return Normalised(cast(result, float_dtype(x)), estimate + offset, variance), count.flatten()[0]


def normalise_by(
    x: Tensor, mask: Tensor, mean: Tensor, variance: Tensor, eps: float, affine: Affine
) -> Tensor:
    """Normalise by running statistics `[C]`."""
    shape, work = (-1, *[1] * (x.ndim - 2)), work_dtype(x)
    deviations = deviations_from(cast(mean, work).view(shape), x, mask)
    scale = inverse_std(cast(variance, work).view(shape), eps)
    return cast(rescale(deviations, mask, 0, scale, *affine), float_dtype(x))
