"""Finding the padded axes of a model's inputs, and moving left padding out of the way and back."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from .._core.alignment import as_bool
from .._core.checks import check_integers, check_values
from .._core.runtime import pytree
from .._sliding.spans import beside, find_holes, find_spans, take
from .layout import Factor, Guess, Layout, Lengths, Samples, compressed

MaskMeans = Literal["included", "padding", "lengths"]
Rejected = Collection[tuple[str, int]]  # inputs and axes that have turned out not to be padded

_LARGEST_PADDING = 1e4  # larger values could overflow on their way through the model


def read_mask(name: str, given: Tensor, means: MaskMeans) -> Tensor:
    """As a bool mask on the CPU in which true includes."""
    mask = given.detach().cpu()
    if means == "included":
        return as_bool(mask, name)
    is_additive = mask.is_floating_point() and (mask <= 0).all()  # as torch's attention takes it
    return mask == 0 if is_additive else ~as_bool(mask, name)


class Padding:
    """What the mask says. It is read on the host, which is the one wait of a forward pass."""

    def __init__(self, name: str, given: Any, means: MaskMeans) -> None:
        self.name, self.means, self.is_lengths = name, means, means == "lengths"
        self.present: Tensor | None = None
        if self.is_lengths:
            lengths = torch.as_tensor(given)
            check_integers(name, lengths)
            if lengths.ndim != 1 or min(each := lengths.tolist(), default=0) < 0:
                raise ValueError(
                    f'With mask_means="lengths", {name} must be [N] and not negative, got '
                    f"{lengths.tolist()!r:.60}."
                )
            self.shape = [len(each), max(each, default=0)]
            self.lengths = [Lengths(tuple(each), self.shape[1])]
            return
        check_values(name, given, min_rank=2)
        mask, self.shape = read_mask(name, given, means), list(given.shape)
        sizes = [size for size in mask.shape[1:] if size != 1]
        mask = mask.reshape(len(mask), *sizes)
        spans = find_spans(mask, mask.shape, range(1, mask.ndim))
        self.lengths = []
        for axis, (start, length) in spans.items():
            starts = tuple(start.flatten().tolist()) if start.any() else ()
            self.lengths.append(Lengths(tuple(length.flatten().tolist()), mask.shape[axis], starts))
        if (holes := find_holes(mask, spans)) is not None:
            self.present = rolled(~holes, self._layout_of(0, 1), 1)

    def _layout_of(self, batch: int | None, first: int) -> Layout:
        factors = [Factor(first + number, holds) for number, holds in enumerate(self.lengths)]
        return Layout((*self.samples(batch), *factors))

    def samples(self, axis: int | None) -> list[Factor]:
        count = self.shape[0]
        return [] if axis is None or count == 1 else [Factor(axis, Samples(tuple(range(count))))]

    def is_absent(self) -> bool:
        is_full = all(holds.is_full() for holds in self.lengths) and self.present is None
        return not self.shape[0] or (is_full and not self.is_lengths)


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

    def __init__(self, given: Mapping[str, Any], padding: Padding, rejected: Rejected) -> None:
        self._padding, self._rejected, self._names = padding, rejected, list(given)
        self.layouts: list[tuple[Tensor, Layout]] = []
        self.guesses: list[Guess] = []
        self.has_padded_data = False
        # A second mask of this shape, as a decoder has, may be the one that an input goes with.
        mask = given[padding.name]
        self._rivals = [
            name
            for name, other in given.items()
            if name.endswith("mask") and name != padding.name and isinstance(other, Tensor)
            if other.shape == getattr(mask, "shape", None)
            and not torch.equal(other != 0, mask != 0)
        ]
        self.values = {name: self._prepare(name, value) for name, value in given.items()}

    def _prepare(self, name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)) and name == self._padding.name:
            return value
        if not isinstance(value, (Tensor, dict, list, tuple)):
            return value
        return pytree.tree_map_only(Tensor, lambda x: self._tensor(name, x), value)

    def _is_anothers(self, name: str) -> bool:
        """Whether its name says that it belongs to another sequence than the mask does."""
        own = self._padding.name.partition("_")[0]
        others = {"decoder", *(n.partition("_")[0] for n in self._names if n.endswith("_mask"))}
        others -= {own, "attention", "input", "position", "token"}
        first = name.partition("_")[0]
        has_decoder = "decoder" in others and any(n.startswith("decoder_") for n in self._names)
        is_shared = first == "decoder" or sum(n.partition("_")[0] == first for n in self._names) > 1
        return (first in others and is_shared) or (name == "labels" and has_decoder)

    def _runs(self, name: str, x: Tensor, batch: int | None) -> list[tuple[int, list[Lengths]]]:
        """The axes at which the padded ones may start, with their lengths."""
        padding, shape = self._padding, list(x.shape)
        free = [a for a in range(x.ndim) if a != batch and (name, a) not in self._rejected]
        if self._is_anothers(name) or not padding.lengths or (padding.is_lengths and batch is None):
            return []
        sizes = [holds.size for holds in padding.lengths]
        starts = [axis for axis in free if shape[axis : axis + len(sizes)] == sizes]
        if padding.is_lengths and not starts and not self.has_padded_data:
            wider = [axis for axis in free if shape[axis] > sizes[0]]
            return [(axis, [replace(padding.lengths[0], size=shape[axis])]) for axis in wider]
        rank = len(padding.shape)
        if len(starts) > 1 and rank > 2 and rank in (x.ndim, x.ndim - 1):  # as [N, C, *]
            first = next(axis for axis in range(1, rank) if padding.shape[axis] != 1)
            starts = [axis for axis in starts if axis == first + x.ndim - rank] or starts
        apart = [a for a in starts if not any(a < other < a + len(sizes) for other in starts)]
        return [(axis, padding.lengths) for axis in apart]

    def _tensor(self, name: str, x: Tensor) -> Tensor:
        padding, count = self._padding, self._padding.shape[0]
        if x.is_nested or x.layout != torch.strided or not x.ndim:
            return x
        batch = next((axis for axis in (0, 1) if x.shape[axis : axis + 1] == (count,)), None)
        is_the_mask = name == padding.name
        runs = [] if is_the_mask and padding.is_lengths else self._runs(name, x, batch)
        if batch is None and runs and x.shape[0] == 1 and any(h.starts for h in padding.lengths):
            x, batch = x.expand(count, *x.shape[1:]), 0  # such as position ids that all share
        is_data = not (is_the_mask or name.endswith("mask"))
        is_doubtful = len(runs) > 1 or batch is None or (self._rivals and self.has_padded_data)
        factors, present = padding.samples(batch), None
        for first, lengths in runs:
            if (is_doubtful and is_data) or batch is None:
                self.guesses.append(guess := Guess(name, first))
                lengths = [replace(holds, guess=guess) for holds in lengths]
            factors += [Factor(first + number, holds) for number, holds in enumerate(lengths)]
            if padding.present is not None and is_data and batch is not None:
                places = [batch, *range(first, first + len(lengths))]
                own = Layout((), padding.present).moved(places, x.ndim).present
                present = own if present is None or own is None else compressed(present & own)
        layout = Layout(tuple(factors), present, is_mask=is_the_mask)
        if runs and is_data and batch is not None:
            self.has_padded_data = True
            if padding.is_lengths and len(runs) == 1:
                padding.lengths = [replace(runs[0][1][0], guess=None)]
        y = x if name == "position_ids" and _counts_the_padding(x, layout) else rolled(x, layout, 1)
        if runs and is_data and batch is not None and y.is_floating_point():
            included = beside(layout.included(y.shape, layout.padded()), y)
            y = y.where(included | (y.abs() < _LARGEST_PADDING), 0)
        y = y.view_as(y) if y is x else y  # one tensor may be given under two names
        self.layouts.append((y, layout))
        return y


def _counts_the_padding(positions: Tensor, layout: Layout) -> bool:
    """Whether they are 0, 1, 2... in spite of left padding. Alone, a sample would start at 0."""
    is_left_padded = any(any(getattr(factor.holds, "starts", ())) for factor in layout.factors)
    numbers = torch.arange(positions.shape[-1], device=positions.device)
    return is_left_padded and bool((positions == numbers).all())
