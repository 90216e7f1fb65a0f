"""Which positions of an activation are valid, worked out from shapes alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Pick(NamedTuple):
    """The valid positions along one axis, in the padded and in the unpadded activation."""

    axis: int
    padded: Tensor
    unpadded: Tensor


def take(tensor: Tensor, picks: Sequence[Pick], padded: bool = True) -> Tensor:
    """The valid part of an activation."""
    for pick in picks:
        positions = pick.padded if padded else pick.unpadded
        tensor = tensor.index_select(pick.axis, positions.to(tensor.device))
    return tensor


class Line:
    """One sample's mask along one of its axes."""

    def __init__(self, included: Tensor) -> None:
        self.included = included
        positions = included.nonzero()
        self.length, self.start = len(included), int(positions[0])
        self.span = int(positions[-1]) + 1 - self.start

    def pick(self, axis: int, size: int, unpadded_size: int, extras: str) -> Pick:
        """Line up an axis that has `size` with this padding and `unpadded_size` without.

        `extras` says where any positions that the model has added stand, such as a class token.
        """
        inside = self.included[self.start : self.start + self.span]
        offset = round(self.start * (size - unpadded_size) / max(self.length - self.span, 1))
        if size == unpadded_size:  # nothing was cropped
            inside, offset = self.included, 0
        padded = torch.arange(unpadded_size, device="cpu") + offset
        added = size - self.length
        if extras and added > 0 and unpadded_size - len(inside) == added:
            extra = inside.new_ones(added)
            inside = torch.cat([extra, inside] if extras == "front" else [inside, extra])
            if extras == "front":
                padded[:added] -= offset
            else:
                padded[-added:] = torch.arange(self.length, size, device="cpu")
        # At another resolution, a position is valid if all that it stands for is.
        is_valid = F.adaptive_max_pool1d((~inside).float()[None], unpadded_size)[0] == 0
        return Pick(axis, padded[is_valid], is_valid.nonzero().squeeze(1))


class Region:
    """One sample's included positions: a line for each padded axis of the mask."""

    def __init__(self, mask: Tensor) -> None:
        self.lines = [
            Line(mask.movedim(axis, 0).reshape(size, -1).any(1).cpu())
            for axis, size in enumerate(mask.shape)
        ]
        self.has_padding = not all(line.included.all() for line in self.lines)
        self.can_crop = any(line.span < line.length for line in self.lines)

    def readings(
        self, shape: Sequence[int], unpadded: Sequence[int] | None
    ) -> Iterator[list[Pick]]:
        """The plausible ways to find an activation's valid part. It agrees if one of them does."""
        if 0 in shape:
            return
        if unpadded is not None and (
            len(unpadded) != len(shape)
            or any(not 0 < small <= size for small, size in zip(unpadded, shape, strict=True))
        ):
            return
        for lines in self._assign_lines(shape, unpadded):
            has_extras = any(shape[axis] > line.length for axis, line in lines.items())
            for extras in ("", "front", "back") if has_extras else ("",):
                picks = [
                    line.pick(axis, shape[axis], (unpadded or shape)[axis], extras)
                    for axis, line in lines.items()
                ]
                if all(len(pick.padded) for pick in picks):
                    yield picks

    def _assign_lines(
        self, shape: Sequence[int], unpadded: Sequence[int] | None
    ) -> Iterator[dict[int, Line]]:
        """Say which axes of an activation follow which line."""
        lines: dict[int, Line] = {}
        for axis, size in enumerate(shape):
            if unpadded is not None and unpadded[axis] != size:
                ratio = unpadded[axis] / size
                lines[axis] = min(self.lines, key=lambda line: abs(line.span / line.length - ratio))
                continue
            same_size = [
                line
                for line in self.lines
                if line.length == size and (unpadded is None or line.span == size)
            ]
            if same_size:
                unused = [line for line in same_size if line not in lines.values()]
                lines[axis] = (unused or same_size)[0]
        yield lines
        if unpadded is None and not lines and len(shape) > 2:
            # With no unpadded run to tell, any axis may be the sequence at another resolution.
            for axis, size in enumerate(shape):
                yield from ({axis: line} for line in self.lines if size > 1)
