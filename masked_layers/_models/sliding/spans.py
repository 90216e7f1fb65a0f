"""Where each sample lies along its padded axes, and moving it.

In this package a mask is bool and has `x`'s rank, with size 1 where it does not vary. It may be on
the CPU while `x` is not, so that decisions cost no wait. A sample spans its first to its last
included position, and what is excluded between them is a hole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import is_free_to_read
from ..._core.transfers import send
from ..._kernels.primitives.fill import Fill


class Span(NamedTuple):
    """Tensors of the mask's rank, with size 1 along the window's axes. Empty samples have 0, 0."""

    start: Tensor
    length: Tensor


def positions(size: int, axis: int, like: Tensor) -> Tensor:
    """0 to `size` along one axis."""
    shape = [-1 if other == axis else 1 for other in range(like.ndim)]
    return torch.arange(size, device=like.device).view(shape)


def between(start: Tensor, length: Tensor, size: int, axis: int) -> Tensor:
    steps = positions(size, axis, start)
    return (steps >= start) & (steps < start + length)


def beside(tensor: Tensor, x: Tensor) -> Tensor:
    return send(tensor, x.device)


def fill(x: Tensor, mask: Tensor, value: float = 0) -> Tensor:
    return Fill(value)(x, beside(mask, x))


def find_spans(mask: Tensor, shape: Sequence[int], axes: Sequence[int]) -> dict[int, Span]:
    """The span along each of `axes` that the mask does not broadcast along."""
    spans = {}
    for axis in [axis for axis in axes if mask.shape[axis] == shape[axis]]:
        line = mask
        for other in [other for other in axes if other != axis]:
            line = line.any(other, keepdim=True)
        # Arithmetic on narrow integers, which is vectorised where argmax and `where` are not.
        flags = torch.nn.functional.pad(line.int().movedim(axis, -1), (0, 1)).movedim(-1, axis)
        steps = positions(shape[axis] + 1, axis, mask).int()
        end = (flags * (steps + 1)).amax(axis, True).long()
        start = shape[axis] - (flags * (shape[axis] - steps)).amax(axis, True).long()
        spans[axis] = Span(start.minimum(end), (end - start).clamp_min(0))
    return spans


def find_holes(mask: Tensor, spans: dict[int, Span]) -> Tensor | None:
    """True in the holes, or None if it is free to see that there are none."""
    if not spans:
        return None
    if is_free_to_read(mask):
        volume = torch.stack([span.length for span in spans.values()]).prod(0)
        if volume.sum() == mask.count_nonzero():
            return None
    holes = ~mask
    for axis, span in spans.items():
        holes = holes & between(*span, mask.shape[axis], axis)
    return holes


def starts_at_zero(span: Span) -> bool:
    """Whether it is free to see that no sample has padding before it."""
    return is_free_to_read(span.start) and not span.start.any()


def shortest(mode: str, before: int, after: int) -> int:
    """The shortest sample that torch would pad in this mode."""
    most = max(before, after, 0)
    return {"reflect": most + 1, "circular": max(most, 1)}.get(mode, 1)


def source_of(offset: Tensor, span: Span, mode: str) -> Tensor:
    """The position that holds a sample's entry at `offset`, which may lie beyond its own ends."""
    last = (span.length - 1).clamp_min(0)
    if mode == "reflect":
        offset = last - (last - offset.abs()).abs()
    elif mode == "circular":
        offset = torch.where(offset < 0, offset + span.length, offset)
        offset = torch.where(offset > last, offset - span.length, offset)
    return span.start + offset.clamp_min(0).minimum(last)


def take(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather`, where the tensor and the index broadcast along the other axes."""
    sizes = zip(tensor.shape, index.shape, strict=True)
    shape = [
        -1 if a == axis else own if own != 1 else other for a, (own, other) in enumerate(sizes)
    ]
    return tensor.expand(shape).gather(axis, beside(index, tensor).expand(shape))
