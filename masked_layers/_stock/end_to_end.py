"""A run of 1-D convolutions on the samples laid end to end in one row, with zeros between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.runtime import has_hooks, is_eager_in_reverse_mode, is_free_to_read
from .._functional.boxes import crop, place
from .._functional.costs import costs_on
from .._functional.normalization import batch_norm_of
from .._kernels.primitives.fill import fill
from .._sliding.spans import find_holes, find_spans
from .._sliding.windows import Window, windows_of
from .kinds import is_pointwise, is_stock


def _window(layer: Any) -> Window:
    return windows_of(1, layer.kernel_size, layer.stride, layer.padding, layer.dilation)[0]


def keeps_positions(layer: Any) -> bool:
    """Whether it can run on such a row: it keeps each position in its place."""
    if has_hooks(layer):
        return False
    if is_stock(layer, nn.Conv1d) and layer.padding_mode == "zeros":
        window = _window(layer)
        return window.stride == 1 and window.before + window.after == window.reach() - 1
    return is_pointwise(layer) or is_stock(layer, (nn.BatchNorm1d, nn.PReLU))


def run_end_to_end(layers: Sequence[Any], x: Tensor, mask: Tensor) -> Tensor | None:
    """For `[N, C, L]`, with 0 where excluded. None where it would not pay."""
    if (
        x.ndim != 3
        or mask.shape[2] != x.shape[2]
        or not (is_free_to_read(mask) and is_eager_in_reverse_mode())
    ):
        return None
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv1d)]
    costs, weights = costs_on(x.device), sum(layer.weight.numel() for layer in convolutions)
    gap = max((_window(layer).after for layer in convolutions), default=0)
    included = int(mask.count_nonzero())
    if included == mask.numel() and not any(isinstance(own, nn.BatchNorm1d) for own in layers):
        return nn.Sequential(*layers)(x)
    saved = (mask.numel() - included - gap * len(x)) * weights
    if not included or saved < (4 + len(x) // 4) * costs.call + costs.move * x.numel():
        return None
    spans = find_spans(mask, x.shape, [2])
    if find_holes(mask, spans) is not None:
        return None
    sources, targets, end = [], [], 0
    for row, (start, length) in enumerate(torch.cat(spans[2], 1)[..., 0].tolist()):
        if length:
            sources.append((slice(row, row + 1), slice(None), slice(start, start + length)))
            targets.append((slice(None), slice(None), slice(end, end + length)))
            end += length + gap
    y, is_sample = place((1, x.shape[1], end), targets, crop(x, sources)), mask.new_zeros(1, 1, end)
    for box in targets:
        is_sample[box] = True
    is_clean = True
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d):
            y, is_clean = batch_norm_of(layer, y, is_sample, False), True
        else:
            reads_gaps = isinstance(layer, nn.Conv1d) and not is_clean
            y, is_clean = layer(fill(y, is_sample) if reads_gaps else y), False
    return place((len(x), y.shape[1], x.shape[2]), sources, crop(y, targets))
