"""Batch, instance and group norm, for our layers and torch's. A mask here has `x`'s rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core.alignment import check_device, fits, including_all
from .._core.checks import check_tensor, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks, world_size
from .._core.dtypes import cast, work_dtype
from .._core.slices import Slices
from .._kernels.dispatch import Outputs
from .._kernels.plain import inverse_std
from .._kernels.primitives.affine import Affine
from .._kernels.primitives.normalise import Normalise
from .._kernels.primitives.total_weight import TotalWeight
from .._kernels.primitives.variance import Variance
from .._kernels.primitives.weighted_sum import WeightedSum
from .reductions import masked_mean

Parameters = tuple[Tensor | None, Tensor | None]  # weight and bias, [C]
Running = tuple[Tensor, Tensor]  # mean and variance, [C]


class Ranks(NamedTuple):
    """The processes that share a batch norm's statistics. A group of None is all of them."""

    group: ProcessGroup


class Statistics(NamedTuple):
    """A batch's constants, for each channel."""

    is_usable: Tensor  # whether there were two entries or more
    mean: Tensor
    variance: Tensor  # unbiased


def align_channels_first(x: Tensor, mask: Tensor | None, channels: int, min_rank: int) -> Tensor:
    """Check `x` `[N, C, *]` and its mask `[N, *]` or `[N, C, *]`, and return it as the second."""
    check_values("x", x, min_rank)
    if x.shape[1] != channels:
        raise ValueError(
            f"x must be [N, C, *] with C={channels}, got shape {list(x.shape)}. "
            "For channels last, pass x.movedim(-1, 1)."
        )
    if mask is None:
        return including_all(x)
    check_tensor("mask", mask)
    check_device("mask", mask, x)
    wanted = (x.shape[0], *x.shape[2:])
    if fits(mask.shape, wanted):
        return mask.unsqueeze(1)
    if not fits(mask.shape, x.shape):
        raise ValueError(
            f"mask must be [N, *] = {list(wanted)}, or have x's shape {list(x.shape)}, got "
            f"{list(mask.shape)}. An axis may have size 1."
        )
    return mask


def _over_channels(affine: Parameters, *channels: int) -> list[Tensor | None]:
    return [None if part is None else part.view(1, *channels) for part in affine]


def _normalise(
    x: Tensor,
    mask: Tensor,
    first: tuple[int, ...],
    affine: Sequence[Tensor | None],
    eps: float,
    report: bool,
) -> Outputs:
    slices = Slices((*first, *range(2, x.ndim)), True)
    return Normalise(slices, eps=eps, with_statistics=report).outputs(x, mask, None, *affine)


def _unbiased(count: Tensor, mean: Tensor, variance: Tensor) -> Statistics:
    return Statistics(count > 1, mean, variance * count / (count - 1).clamp_min(1))


def normalise_by(
    x: Tensor, mask: Tensor, running: Running, affine: Parameters, eps: float
) -> Tensor:
    """Normalise by given statistics."""
    (weight, bias), (mean, variance), work = _over_channels(affine, -1), running, work_dtype(x)
    scale = inverse_std(cast(variance, work), eps).unsqueeze(0)
    scale = scale if weight is None else scale * weight
    return Affine()(x, mask, cast(mean, work).unsqueeze(0), scale, bias)


def track(running: Running, batch: Statistics, rate: Tensor | float) -> None:
    """Move the running statistics toward a batch's."""
    for old, new in zip(running, (batch.mean, batch.variance), strict=True):
        moved = cast(old, new.dtype).lerp(new.flatten(), rate)
        old.copy_(torch.where(batch.is_usable.flatten(), moved, old))


def batch_norm(
    x: Tensor, mask: Tensor, affine: Parameters, eps: float, ranks: Ranks | None = None
) -> tuple[Tensor, Statistics]:
    if ranks is not None and world_size(ranks.group) > 1:
        return _batch_norm_over_ranks(x, mask, affine, eps, ranks.group)
    result, *statistics = _normalise(x, mask, (0,), _over_channels(affine, -1), eps, True)
    return result, _unbiased(*statistics)


def _batch_norm_over_ranks(
    x: Tensor, mask: Tensor, affine: Parameters, eps: float, group: ProcessGroup
) -> tuple[Tensor, Statistics]:
    """By the statistics of all ranks, each weighed by its count."""
    slices, work = Slices((0, *range(2, x.ndim))), work_dtype(x)
    own_count = TotalWeight(slices, work)(x.detach(), mask)
    own_mean = WeightedSum(slices, work, is_mean=True)(x, mask)
    own_variance = Variance(slices, work, correction=0)(x, mask)
    total, count = sum_over_ranks(torch.stack([own_mean * own_count, own_count]), group)
    count = count.detach()
    mean = total / count.clamp_min(1)
    squares = (own_variance + (own_mean - mean).square()) * own_count
    variance = sum_over_ranks(squares, group) / count.clamp_min(1)
    result = normalise_by(x, mask, (mean, variance), affine, eps)
    return result, _unbiased(count, mean.detach(), variance.detach())


def batch_norm_of(layer: Any, x: Tensor, mask: Tensor, is_synced: bool) -> Tensor:
    """The forward of a layer with the attributes of torch's batch norms.

    A function mode sees it as one call, so that a masked model can give it the whole batch.
    """
    if not torch.compiler.is_dynamo_compiling() and has_torch_function_unary(x):
        return handle_torch_function(batch_norm_of, (x,), layer, x, mask, is_synced)
    return normalise_batch(layer, x, mask, is_synced)


def normalise_batch(layer: Any, x: Tensor, mask: Tensor, is_synced: bool) -> Tensor:
    affine, running = (layer.weight, layer.bias), (layer.running_mean, layer.running_var)
    if not layer.training and layer.running_mean is not None:
        return normalise_by(x, mask, running, affine, layer.eps)
    ranks = Ranks(layer.process_group) if layer.training and is_synced else None
    result, batch = batch_norm(x, mask, affine, layer.eps, ranks)
    if layer.training and layer.track_running_stats:
        layer.num_batches_tracked.add_(batch.is_usable.any())
        rate = layer.momentum
        if rate is None:
            rate = 1 / layer.num_batches_tracked.to(batch.mean.dtype).clamp_min(1)
        track(running, batch, rate)
    return result


def instance_norm(
    x: Tensor,
    mask: Tensor,
    affine: Parameters,
    eps: float,
    running: Running | None,
    momentum: float | None,
) -> Tensor:
    """By each sample's statistics. Running ones move toward their mean over the usable samples."""
    if running is None or not momentum:  # torch reads None as 0 here
        return _normalise(x, mask, (), _over_channels(affine, -1), eps, False)
    result, *statistics = _normalise(x, mask, (), _over_channels(affine, -1), eps, True)
    is_usable, *each = _unbiased(*statistics)
    means = [masked_mean(part, is_usable, 0, eps=0) for part in each]
    track(running, Statistics(is_usable.any(0), *means), momentum)
    return result


def instance_norm_of(layer: Any, x: Tensor, mask: Tensor) -> Tensor:
    """The forward of a layer with the attributes of torch's instance norms."""
    affine = (layer.weight, layer.bias)
    running = (layer.running_mean, layer.running_var) if layer.track_running_stats else None
    if running is not None and not layer.training:
        return normalise_by(x, mask, running, affine, layer.eps)
    return instance_norm(x, mask, affine, layer.eps, running, layer.momentum)


def group_norm(x: Tensor, mask: Tensor, groups: int, affine: Parameters, eps: float) -> Tensor:
    split = (groups, x.shape[1] // groups)
    mask = mask.unsqueeze(1) if mask.shape[1] == 1 else mask.unflatten(1, split)
    grouped = _normalise(
        x.unflatten(1, split), mask, (), _over_channels(affine, *split), eps, False
    )
    return grouped.flatten(1, 2)
