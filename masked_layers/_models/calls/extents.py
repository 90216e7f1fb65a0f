"""Reading a mask on the host: where each sample lies along the axes that the mask covers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.alignment import as_bool
from ..._core.checks import check_integers, check_tensor
from ..sliding.spans import find_holes, find_spans
from .declaration import MaskMeans


class Extent(NamedTuple):
    """One padded axis."""

    lengths: tuple[int, ...]
    width: int
    starts: tuple[int, ...] = ()  # unless all are 0

    def is_left(self) -> bool:
        """Whether it is padded on the left only."""
        spans = zip(self.starts, self.lengths, strict=False)
        return any(self.starts) and all(not n or start + n == self.width for start, n in spans)

    def start_of(self, row: int, length: int, width: int, scale: float = 1) -> int:
        """Where a sample lies in an axis that was made of this one.

        One that is padded on the left only stays so. Any other keeps its start, times `scale`.
        """
        start = self.starts[row] if self.starts else 0
        if self.is_left() or (start and start + self.lengths[row] == self.width):
            return width - length
        return min(int(start * scale), width - length)


def is_numbers(means: MaskMeans) -> bool:
    """Whether such a mask is one number for each sample."""
    return means in ("lengths", "fractions")


def included(name: str, given: Tensor, means: MaskMeans) -> Tensor:
    """A mask over positions as bool, where true includes."""
    if means == "included":
        return as_bool(given, name)
    is_additive = given.is_floating_point() and (given <= 0).all()  # as torch's attention takes it
    return given == 0 if is_additive else ~as_bool(given, name)


def mask_axes(shape: Sequence[int], most: int) -> list[int]:
    """The axes of a mask that hold positions. Beyond the number covered, some may have size 1."""
    axes = list(range(1, len(shape)))
    for axis in [axis for axis in axes if shape[axis] == 1][: max(len(axes) - most, 0)]:
        axes.remove(axis)
    return axes


def read_positions(mask: Tensor) -> tuple[list[Extent], Tensor | None]:
    """For a bool mask `[N, *]` on the CPU: its extents, and its holes if it has any."""
    if mask.ndim == 2 and not (mask[:, 1:] > mask[:, :-1]).any():
        return [Extent(tuple(mask.sum(1).tolist()), mask.shape[1])], None
    spans = find_spans(mask, mask.shape, range(1, mask.ndim))
    extents = [
        Extent(
            tuple(length.flatten().tolist()),
            mask.shape[axis],
            tuple(start.flatten().tolist()) if start.any() else (),
        )
        for axis, (start, length) in spans.items()
    ]
    return extents, find_holes(mask, spans)


def read_numbers(name: str, given: Any, means: MaskMeans, width: int | None) -> Extent:
    """For lengths or fractions `[N]`. Without a `width`, the longest length is taken for it."""
    numbers = torch.as_tensor(given, device="cpu").detach()
    (check_integers if means == "lengths" else check_tensor)(name, numbers)
    most = 1 if means == "fractions" else float("inf") if width is None else width
    each = numbers.tolist()
    if numbers.ndim != 1 or not all(0 <= number <= most for number in each):
        raise ValueError(
            f'With mask_means="{means}", {name} must be [N], not negative and at most {most}, '
            f"got {each!r:.60}."
        )
    if means == "fractions":  # rounded, since 1 / 41 * 41 lies below 1
        each = [round(number * width) for number in each]
    return Extent(tuple(each), max(each, default=0) if width is None else width)
