"""The layout of a model's inputs, and moving left padding out of the way and back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_values
from ..._core.runtime import pytree
from ..shared import inference, inputs
from ..shared.declaration import Declaration, MaskMeans
from ..shared.extents import Extent, included, is_numbers, read_numbers, read_positions
from ..shared.sliding.spans import beside, take
from .layout import Factor, Guess, Layout, Lengths, Samples, compressed

Rejected = Collection[tuple[str, int]]  # inputs and axes that have turned out not to be padded
Run = tuple[Sequence[int], "Padding", list[Lengths]]  # an input's axes, their mask and lengths

_LARGEST_PADDING = 1e4  # larger values could overflow on their way through the model


class Masks(NamedTuple):
    """What the user has said. With one name only, `covered` is worked out for each call."""

    names: tuple[str, ...]
    means: MaskMeans = "included"
    covered: Declaration | None = None
    taken: tuple[str, ...] = ()  # the names of the model's arguments


class Padding:
    """What one mask says. It is read on the host, which is the one wait of a forward pass."""

    def __init__(
        self, name: str, extents: Sequence[Extent], holes: Tensor | None, shape: Any
    ) -> None:
        self.name, self.shape = name, list(shape)
        self.lengths = [Lengths(*extent) for extent in extents]
        self.present: Tensor | None = None
        if holes is not None:
            factors = [Factor(axis, holds) for axis, holds in enumerate(self.lengths, 1)]
            self.present = rolled(~holes, Layout((*self.samples(0), *factors)), 1)

    @classmethod
    def of(cls, name: str, given: Any, means: MaskMeans, width: int | None = None) -> "Padding":
        """Without a declaration, an axis of size 1 is one that the mask broadcasts along."""
        if is_numbers(means):
            extent = read_numbers(name, given, means, width)
            return cls(name, [extent], None, [len(extent.lengths), extent.width])
        check_values(name, given, min_rank=2)
        mask = included(name, given.detach().cpu(), means)
        sizes = [size for size in mask.shape[1:] if size != 1]
        return cls(name, *read_positions(mask.reshape(len(mask), *sizes)), given.shape)

    def samples(self, axis: int | None) -> list[Factor]:
        count = self.shape[0]
        return [] if axis is None or count == 1 else [Factor(axis, Samples(tuple(range(count))))]

    def is_absent(self) -> bool:
        is_full = all(holds.is_full() for holds in self.lengths if holds.each)
        return not self.shape[0] or (is_full and self.present is None)


def rolled(x: Tensor, layout: Layout, sign: int) -> Tensor:
    """Each sample moved from its start to position 0, or with a negative sign back."""
    for factor in layout.padded():
        holds: Any = factor.holds
        if any(holds.starts) and (layout.batch() or len(set(holds.starts)) == 1):
            own = factor.indices(x.shape)
            moves = (own + sign * layout.spread(holds.starts, x.shape)) % holds.size - own
            whole = Factor(factor.axis, Lengths((), x.shape[factor.axis])).indices(x.shape)
            x = take(x, factor.axis, whole + moves * factor.inner)
    return x


class Inputs:
    """A model's arguments with each sample at position 0, and the layout of each tensor."""

    def __init__(self, given: Mapping[str, Any], masks: Masks, rejected: Rejected = ()) -> None:
        self._given, self._masks, self._rejected = given, masks, rejected
        self.layouts: list[tuple[Tensor, Layout]] = []
        self.guesses: list[Guess] = []
        self.doubts: dict[str, str] = {}  # about inputs, which only a declaration settles
        self.covered: dict[str, list[int]] = {}
        self.paddings = self._read()
        self.values = dict(given)
        if self.paddings and (
            is_numbers(masks.means) or not all(map(Padding.is_absent, self.paddings))
        ):
            self.values = {name: self._prepare(name, value) for name, value in given.items()}

    def _read(self) -> list[Padding]:
        given, (name, *_), means = self._given, self._masks.names, self._masks.means
        if self._masks.covered is None:
            width = self._width_of_fractions() if means == "fractions" else None
            return [Padding.of(name, given[name], means, width)]
        self._declared = read = inputs.Padding(given, self._masks.covered, means)
        paddings = []
        for mask in read.masks.values():
            extents = [read.extents[number] for number in mask.extents]
            shape = [read.count, *[extent.width for extent in extents]]
            paddings.append(Padding(mask.name, extents, mask.holes, shape))
        return paddings

    def _width_of_fractions(self) -> int:
        """Axis 1 of the first input, as in SpeechBrain."""
        for name, x in self._given.items():
            if isinstance(x, Tensor) and x.ndim > 1:
                if x.ndim > 2:
                    self.doubts[name] = "fractions do not say which of its axes is padded"
                return x.shape[1]
        raise ValueError("Fractions need an input [N, length, ...], but the call has none.")

    def is_absent(self) -> bool:
        return all(
            holds.is_full() for _, own in self.layouts for holds in own.lengths_held()
        ) and all(padding.present is None for padding in self.paddings)

    def declaration(self, *left_out: Guess) -> str:
        """What was worked out, to paste."""
        covered = {
            name: [a for a in axes if not any((name, a) == (g.name, g.axis) for g in left_out)]
            for name, axes in self.covered.items()
        }
        return inference.spelled({self._masks.names[0]: covered})

    def _prepare(self, name: str, value: Any) -> Any:
        if name in self._masks.names and self._masks.means == "fractions" and value is not None:
            # Within the model, a padded size is each sample's own already.
            value = (
                torch.ones_like(value)
                if isinstance(value, Tensor)
                else type(value)([1.0] * len(value))
            )
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if name in self._masks.names or not isinstance(value, (dict, list, tuple)):
            return value
        return pytree.tree_map_only(Tensor, lambda x: self._tensor(name, x), value)

    def _as_declared(self, name: str, x: Tensor) -> tuple[int | None, list[Run]]:
        count, read = self.paddings[0].shape[0], self._declared
        owners = [(own, holds) for own in self.paddings for holds in own.lengths]
        if name in read.masks:
            role = inputs.Role(
                0, tuple(zip(read.masks[name].axes, read.masks[name].extents, strict=False))
            )
        else:
            role = read.role(name, x) if read.covers(name) else inputs.Role(0)
        runs: list[Run] = []
        for padding in self.paddings:
            own = [(axis, owners[n][1]) for axis, n in role.padded if owners[n][0] is padding]
            own.sort(key=lambda pair: padding.lengths.index(pair[1]))
            for start in range(0, len(own), len(padding.lengths)):
                axes, lengths = zip(*own[start : start + len(padding.lengths)], strict=True)
                runs.append((axes, padding, list(lengths)))
        is_batch = role.batch is not None and x.shape[role.batch] == count
        return role.batch if is_batch else None, runs

    def _worked_out(self, name: str, x: Tensor) -> tuple[int | None, list[Run]]:
        (padding,), masks, shape = self.paddings, self._masks, list(x.shape)
        batch, sizes = (
            inference.batch_axis(shape, padding.shape[0]),
            [h.size for h in padding.lengths],
        )
        is_mask = name == padding.name
        if not sizes or (is_numbers(masks.means) and (batch is None or is_mask)):
            return batch, []
        others = {batch, *(axis for own, axis in self._rejected if own == name)}
        starts, rank = inference.first_axes(shape, sizes, others), len(padding.shape)
        if inference.belongs_elsewhere(name, padding.name, self._given, masks.taken):
            if starts and not inference.belongs_elsewhere(name, padding.name, self._given, ()):
                self.doubts[name] = "it has the mask's length, but is taken for the decoder's"
            return batch, []
        if shape == padding.shape[:1] and not is_mask and _are_fractions(x, padding.lengths[0]):
            self.doubts[name] = 'it looks like the lengths again, which need mask_means="fractions"'
        options = [(axis, padding.lengths) for axis in starts]
        if masks.means == "fractions" and not self.covered:
            options = options[:1]
        elif masks.means == "lengths" and not starts and not self.covered:
            wider = [a for a, size in enumerate(shape) if a not in others and size > sizes[0]]
            options = [(axis, [replace(padding.lengths[0], size=shape[axis])]) for axis in wider]
            padding.lengths = options[0][1] if len(options) == 1 else padding.lengths
        elif len(starts) > 1 and rank > 2 and rank in (x.ndim, x.ndim - 1):  # as [N, C, *]
            first = next(axis for axis in range(1, rank) if padding.shape[axis] != 1)
            options = [own for own in options if own[0] == first + x.ndim - rank] or options
        options = [
            (a, own) for a, own in options if not any(a < b < a + len(sizes) for b, _ in options)
        ]
        # The first input is the mask's. Any other may have its length by chance.
        is_sure = is_mask or inference.is_a_mask(name) or (len(options) == 1 and not self.covered)
        runs: list[Run] = []
        for first, lengths in options:
            if not is_sure or batch is None:
                self.guesses.append(guess := Guess(name, first))
                lengths = [replace(holds, guess=guess) for holds in lengths]
            runs.append((range(first, first + len(lengths)), padding, lengths))
        return batch, runs

    def _tensor(self, name: str, x: Tensor) -> Tensor:
        if x.is_nested or x.layout != torch.strided or not x.ndim:
            return x
        is_declared, first = self._masks.covered is not None, self.paddings[0]
        batch, runs = (self._as_declared if is_declared else self._worked_out)(name, x)
        is_moved = any(holds.starts for _, _, lengths in runs for holds in lengths)
        if batch is None and is_moved and x.shape[0] == 1:
            x, batch = x.expand(first.shape[0], *x.shape[1:]), 0  # as position ids that all share
        is_the_mask = name in self._masks.names
        is_data = batch is not None and not (
            is_the_mask or (not is_declared and inference.is_a_mask(name))
        )
        factors, present = first.samples(batch), None
        for axes, padding, lengths in runs:
            factors += map(Factor, axes, lengths)
            if is_data:
                self.covered[name] = [*dict.fromkeys([*self.covered.get(name, ()), *axes])]
            if padding.present is not None and is_data:
                own = Layout((), padding.present).moved([batch, *axes], x.ndim).present
                present = own if present is None or own is None else compressed(present & own)
        layout = Layout(tuple(factors), present, is_mask=is_the_mask)
        stays = is_moved and not is_declared and inference.counts_the_padding(name, x)
        y = x if stays else rolled(x, layout, 1)
        if runs and is_data and y.is_floating_point():
            kept = beside(layout.included(y.shape, layout.padded()), y)
            y = y.where(kept | (y.abs() < _LARGEST_PADDING), 0)
        y = y.view_as(y) if y is x else y  # one tensor may be given under two names
        self.layouts.append((y, layout))
        return y


def _are_fractions(x: Tensor, lengths: Lengths) -> bool:
    if not (x.is_floating_point() and x.is_cpu) or lengths.is_full():
        return False
    return (x.detach() * lengths.size).round().tolist() == list(lengths.each)
