"""Convolutions that leave the padding out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._functional.boxes import crop, place
from ..._functional.costs import costs_on
from .windows import Window


def convolve_each(
    x: Tensor,
    sizes: Sequence[Sequence[int]],
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: int,
) -> Tensor | None:
    """A convolution of samples that start at 0 and have these sizes, or None if it costs more."""
    weights = weight.numel()
    whole = [window.outputs(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    outputs = [
        [w.outputs(n) if n else 0 for w, n in zip(windows, own, strict=True)] for own in sizes
    ]
    rows = [row for row, own in enumerate(outputs) if min(own) > 0]
    if not (x.is_cpu and rows):
        return None
    costs, total = costs_on(x.device), len(x) * math.prod(whole)
    saved = (total - sum(math.prod(outputs[row]) for row in rows)) * weights
    # Each call also reads all the weights. The plain path makes as many copies, to mask.
    if saved < len(rows) * (2 * costs.call + costs.move * weights):
        return None
    sources, targets = (
        [(slice(row, row + 1), slice(None), *map(slice, own[row])) for row in rows]
        for own in (sizes, outputs)
    )
    results = convolve_samples(crop(x, sources), weight, bias, windows, groups)
    return place((len(x), len(weight), *whole), targets, results)


def convolve_samples(
    samples: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: int,
) -> list[Tensor]:
    """Each is `[B, C, *]`. Short ones of one axis are laid end to end, so that one call does."""
    (window, *others), costs = windows, costs_on(weight.device)
    convolve = getattr(torch, f"conv{len(windows)}d")
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    calls = (len(samples) - 1) * (costs.call + costs.move * weight.numel())
    gaps = len(samples) * window.reach() * weight.numel() / window.stride
    if others or calls <= gaps + costs.move * sum(map(Tensor.numel, samples)):
        padding = (
            [w.before for w in windows] if all(w.before == w.after for w in windows) else "same"
        )
        return [convolve(x, weight, bias, strides, padding, dilations, groups) for x in samples]
    # Each sample starts at a multiple of the stride, after zeros that serve as both paddings.
    zeros = samples[0].new_zeros(
        *samples[0].shape[:2], window.reach() + window.stride + 2 * window.after
    )
    parts, counts = [zeros[..., : window.before]], []
    for x in samples:
        outputs = window.outputs(x.shape[2])
        taken = max(-(-(x.shape[2] + window.after) // window.stride), outputs)
        parts += [x, zeros[..., : taken * window.stride - x.shape[2]]]
        counts += [outputs, taken - outputs]
    y = convolve(torch.cat([*parts, zeros], 2), weight, bias, strides, 0, dilations, groups)
    return list(y.split([*counts, y.shape[2] - sum(counts)], 2)[:-1:2])
