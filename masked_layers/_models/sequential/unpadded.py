"""A run of 1-D convolutions on the samples without their padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.runtime import has_hooks, is_eager_in_reverse_mode, is_free_to_read
from ..._functional.boxes import crop, place
from ..._functional.costs import costs_on
from ..._functional.normalization import batch_norm_of
from ..calls.extents import Extent, read_positions
from ..sliding.placement import Placement
from ..sliding.windows import Window, windows_of
from .kinds import is_pointwise, is_stock


def _window(layer: Any) -> Window:
    return windows_of(1, layer.kernel_size, layer.stride, layer.padding, layer.dilation)[0]


def takes_samples(layer: Any) -> bool:
    """Whether it can be part of such a run."""
    if has_hooks(layer):
        return False
    if is_stock(layer, nn.Conv1d):
        return layer.padding_mode == "zeros"
    return is_pointwise(layer) or is_stock(layer, (nn.BatchNorm1d, nn.PReLU))


def _boxes(extent: Extent) -> list[tuple[slice, ...]]:
    pairs = enumerate(zip(extent.starts or [0] * len(extent.lengths), extent.lengths, strict=True))
    return [(slice(row, row + 1), slice(None), slice(a, a + n)) for row, (a, n) in pairs if n]


def _room(layers: Sequence[Any], length: int) -> int:
    """For one sample on a line: a multiple of all strides, with zeros enough for each padding."""
    room, stride = length, 1
    for window in [_window(layer) for layer in layers if isinstance(layer, nn.Conv1d)]:
        room = max(room, (length + max(window.before, window.after)) * stride)
        length, stride = window.outputs(length), stride * window.stride
    return -(-max(room, length * stride) // stride) * stride


def _end_to_end(layers: Sequence[Any], samples: Sequence[Tensor]) -> list[Tensor]:
    """The samples are copied once onto one line, on which each layer makes one call."""
    lengths = [x.shape[2] for x in samples]
    rooms = [_room(layers, length) for length in lengths]
    gaps = [room - length for room, length in zip(rooms, lengths, strict=True)]
    zeros = samples[0].new_zeros(*samples[0].shape[:2], max(gaps))
    line = torch.cat(
        [own for x, n in zip(samples, gaps, strict=True) for own in (x, zeros[..., :n])], 2
    )

    def pieces() -> list[int]:
        """The sizes of the samples and of the gaps, in turn."""
        found = [
            n for room, length in zip(rooms, lengths, strict=True) for n in (length, room - length)
        ]
        return [*found[:-1], line.shape[2] - sum(found[:-1])]

    def is_gap() -> Tensor:
        kinds = torch.tensor([False, True] * len(lengths), device="cpu")
        return kinds.repeat_interleave(torch.tensor(pieces(), device="cpu")).to(line.device)

    for number, layer in enumerate(layers):
        if isinstance(layer, nn.BatchNorm1d):
            line = batch_norm_of(layer, line, ~is_gap()[None, None], False)
            continue
        if isinstance(layer, nn.Conv1d):
            window = _window(layer)
            if number and (window.before or window.after):
                fill = Tensor.index_fill if line.requires_grad else Tensor.index_fill_
                line = fill(line, 2, is_gap().nonzero()[:, 0], 0)
            lengths, rooms = (
                list(map(window.outputs, lengths)),
                [room // window.stride for room in rooms],
            )
        line = layer(line)
    return list(line.split(pieces(), 2)[::2])


def run_unpadded(layers: Sequence[Any], x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor] | None:
    """For `[N, C, L]`: the output, 0 where excluded, and its mask. None if it would not pay."""
    if x.ndim != 3 or mask.shape[2] != x.shape[2] or not is_free_to_read(mask):
        return None
    (extent,), holes = read_positions(mask[:, 0])
    lengths, width, saved, costs = (
        [n for n in extent.lengths if n],
        extent.width,
        0,
        costs_on(x.device),
    )
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv1d)]
    for layer in convolutions:
        lengths, width = [_window(layer).outputs(n) for n in lengths], _window(layer).outputs(width)
        if min(lengths, default=0) < 1 or holes is not None or nn.parameter.is_lazy(layer.weight):
            return None
        saved += (len(x) * width - sum(lengths)) * layer.weight.numel()
    if not saved and not any(isinstance(own, nn.BatchNorm1d) for own in layers):
        if min(extent.lengths) == extent.width:
            return (y := nn.Sequential(*layers)(x)), mask.new_ones(len(x), 1, y.shape[2])
        return None
    if (
        saved < (4 + len(x) // 4) * costs.call + costs.move * x.numel()
        or not is_eager_in_reverse_mode()
    ):
        return None
    samples = _end_to_end(layers, crop(x, _boxes(extent)))
    if extent.starts:
        for layer in convolutions:
            mask = Placement(mask, mask.shape, [_window(layer)]).mask
    else:
        remaining = iter(lengths)
        ends = torch.tensor([n and next(remaining) for n in extent.lengths], device="cpu")
        mask = torch.arange(width, device="cpu") < ends[:, None, None]
    boxes = _boxes(read_positions(mask[:, 0])[0][0])
    return place((len(x), samples[0].shape[1], width), boxes, samples), mask
