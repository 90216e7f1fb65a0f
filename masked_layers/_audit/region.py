"""Which positions of an activation are valid, worked out from shapes alone."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FILL_VALUE_SIZE = 9e3  # from here on, a value is taken for a stand-in for infinity, such as -1e4
_CELLS_OFF = 1.5  # by which convolutions' borders may move a length from its share of the axis


class Pick(NamedTuple):
    """The valid positions along one axis, in the padded and in the unpadded activation."""

    axis: int
    padded: Tensor
    unpadded: Tensor


class Reading(NamedTuple):
    """One way to find an activation's valid part."""

    picks: Sequence[Pick]
    entries: Tensor | None = None  # those of the picked that are valid, if the mask has gaps

    def take(self, tensor: Tensor, padded: bool = True) -> Tensor:
        for pick in self.picks:
            positions = pick.padded if padded else pick.unpadded
            tensor = tensor.index_select(pick.axis, positions.to(tensor.device))
        return tensor if self.entries is None else tensor[self.entries.expand(tensor.shape)]

    def mark(self, like: Tensor) -> Tensor:
        """True at the valid positions."""
        numbers = torch.arange(like.numel(), device=like.device).view(like.shape)
        marks = torch.zeros(like.numel(), dtype=torch.bool, device=like.device)
        return marks.index_fill(0, self.take(numbers).flatten(), True).view(like.shape)

    def surplus(self, unpadded: Tensor, padded: Tensor) -> float:
        """If the tensor looks like a mask, the share by which it includes too much when padded."""
        valid = self.take(unpadded, padded=False)
        if (
            not self.picks
            or valid.is_complex()
            or (value := valid.flatten()[0].item()) not in (0, 1)
        ):
            return 0.0
        others = padded[padded != value]
        if (valid != value).any() or (others != others[:1]).any():
            return 0.0
        if (
            padded.is_floating_point()
            and ((others != 1 - value) & (others > -FILL_VALUE_SIZE)).any()
        ):
            return 0.0
        shares = [0.0]
        for pick in self.picks:
            across = Reading([other for other in self.picks if other is not pick])
            old, new = across.take(unpadded, False) == value, across.take(padded) == value
            # A constant is a mask only if it is plainly one. Along queries, a key mask is constant.
            is_plain = value == 1 and len(self.picks) == 1 and not padded.is_floating_point()
            if is_plain or not new.all():
                shares.append(abs(int(new.sum()) / int(old.sum()) - 1))
        return max(shares)


class Line:
    """One sample's mask along one of its axes."""

    def __init__(self, included: Tensor, is_cropped: bool) -> None:
        self.included = included
        positions = included.nonzero()
        self.length, self.start = len(included), int(positions[0]) if is_cropped else 0
        self.span = int(positions[-1]) + 1 - self.start if is_cropped else self.length

    def pick(self, axis: int, size: int, unpadded_size: int, extras: str) -> Pick:
        """Line up an axis that has `size` with this padding and `unpadded_size` without.

        `extras` says where any positions that the model has added stand: a class token in "front"
        or at the "back", or those of a table of relative positions on both sides of its "centre".
        """
        inside = self.included[self.start : self.start + self.span]
        offset = round(self.start * (size - unpadded_size) / max(self.length - self.span, 1))
        if size == unpadded_size:  # nothing was cropped
            inside, offset = self.included, 0
        elif extras == "centre" and size % 2 and unpadded_size % 2:
            inside, offset = inside.new_ones(1), (size - unpadded_size) // 2
        padded = torch.arange(unpadded_size, device="cpu") + offset
        added = size - self.length
        if extras in ("front", "back") and added > 0 and unpadded_size - len(inside) == added:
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
    """One sample's included entries, and a line for each axis of its mask.

    The unpadded run cuts the excluded ends off each axis, except those that are `kept`.
    """

    def __init__(self, mask: Tensor, kept: Collection[int] = ()) -> None:
        self.mask = mask
        self.lines = [
            Line(mask.movedim(axis, 0).reshape(size, -1).any(1), axis not in kept)
            for axis, size in enumerate(mask.shape)
        ]
        self.has_padding = not mask.all()
        self.cropped = [axis for axis, line in enumerate(self.lines) if line.span < line.length]
        counts = torch.stack([line.included.sum() for line in self.lines])
        self._has_gaps = mask.sum() < counts.prod()  # which are no whole rows or columns

    def spread(self, axes: Sequence[int], rank: int) -> Tensor:
        """The mask in a tensor of that rank, whose `axes` cycle through the mask's."""
        result = self.mask.new_ones([1] * rank)
        for start in range(0, len(axes), self.mask.ndim):
            own, mask = axes[start : start + self.mask.ndim], self.mask
            mask = mask.reshape(*mask.shape[: len(own)], -1).any(-1)
            mask = mask.view(*mask.shape, *[1] * (rank - len(own)))
            result = result & mask.movedim(tuple(range(len(own))), tuple(own))
        return result

    def readings(
        self, shape: Sequence[int], unpadded: Sequence[int] | None, is_tentative: bool = True
    ) -> Iterator[Reading]:
        """The plausible ways to find an activation's valid part. It agrees if one of them does."""
        if 0 in shape:
            return
        if unpadded is not None and (
            len(unpadded) != len(shape)
            or any(not 0 < small <= size for small, size in zip(unpadded, shape, strict=True))
        ):
            return
        if unpadded is not None:
            yield from self._flattened(shape, unpadded)
        for lines in self._assign_lines(shape, unpadded):
            has_extras = any(shape[axis] > line.length for axis, line in lines.items())
            may_be_table = is_tentative and len(lines) == 1 and unpadded is not None
            for extras in ["", *["front", "back"] * has_extras, *["centre"] * may_be_table]:
                picks = [
                    line.pick(axis, shape[axis], (unpadded or shape)[axis], extras)
                    for axis, line in lines.items()
                ]
                if all(len(pick.padded) for pick in picks):
                    yield Reading(picks, self._entries(shape, lines, picks))
        if unpadded is not None:
            yield from self._in_runs(shape, unpadded)

    def _in_runs(self, shape: Sequence[int], unpadded: Sequence[int]) -> Iterator[Reading]:
        """A padded axis that was flattened with the axes before it, as in `[C, L].flatten()`."""
        changed = [axis for axis, size in enumerate(shape) if size != unpadded[axis]]
        if len(self.lines) != 1 or len(changed) != 1:
            return
        size, own = shape[changed[0]], unpadded[changed[0]]
        for count in range(2, (most := math.gcd(size, own)) + 1):
            if not most % count:
                run = self.lines[0].pick(changed[0], size // count, own // count, "")
                starts = torch.arange(count, device="cpu")[:, None]
                places = (
                    starts * (size // count) + run.padded,
                    starts * (own // count) + run.unpadded,
                )
                if len(run.padded):
                    yield Reading([Pick(changed[0], *map(torch.flatten, places))])

    def _flattened(self, shape: Sequence[int], unpadded: Sequence[int]) -> Iterator[Reading]:
        """Two padded axes that have become one, as in `x.flatten(2)`. Pairs may have two such."""
        changed = [axis for axis, size in enumerate(shape) if size != unpadded[axis]]
        if len(self.lines) != 2 or len({(shape[a], unpadded[a]) for a in changed}) != 1:
            return
        rows, columns = self.lines
        for height, width in _rectangles(shape[changed[0]], rows.length / columns.length):
            for own_height, own_width in _rectangles(
                unpadded[changed[0]], rows.span / columns.span
            ):
                sides = [(rows, height, own_height), (columns, width, own_width)]
                if all(
                    own <= size and abs(own - size * line.span / line.length) <= _CELLS_OFF
                    for line, size, own in sides
                ):
                    down, across = (line.pick(0, size, own, "") for line, size, own in sides)
                    padded = (down.padded[:, None] * width + across.padded).flatten()
                    own = (down.unpadded[:, None] * own_width + across.unpadded).flatten()
                    if len(padded):
                        yield Reading([Pick(axis, padded, own) for axis in changed])

    def _entries(
        self, shape: Sequence[int], lines: dict[int, Line], picks: Sequence[Pick]
    ) -> Tensor | None:
        """An activation that has all of the mask's axes may hold anything in its gaps."""
        axes = {id(line): axis for axis, line in lines.items() if shape[axis] == line.length}
        if not self._has_gaps or len(axes) < len(self.lines):
            return None
        entries = self.spread([axes[id(line)] for line in self.lines], len(shape))
        return Reading([pick for pick in picks if pick.axis in axes.values()]).take(entries)

    def _assign_lines(
        self, shape: Sequence[int], unpadded: Sequence[int] | None
    ) -> Iterator[dict[int, Line]]:
        """Say which axes of an activation follow which line."""
        lines: dict[int, Line] = {}
        for axis, size in enumerate(shape):
            if unpadded is not None and unpadded[axis] != size:
                ratio = unpadded[axis] / size
                cropped = [self.lines[number] for number in self.cropped] or self.lines
                lines[axis] = min(
                    cropped,
                    key=lambda line: (abs(line.span / line.length - ratio), line in lines.values()),
                )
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


def _rectangles(area: int, aspect: float) -> list[tuple[int, int]]:
    """The heights and widths with this area whose ratio is about `aspect`."""
    sides = [(height, area // height) for height in range(1, area + 1) if not area % height]
    return [(h, w) for h, w in sides if abs(h - w * aspect) <= _CELLS_OFF * (1 + aspect)]
