"""The layout of a model's inputs, and moving left padding out of the way and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import samples as shared
from ..calls.inputs import Mask, Role
from ..sliding.spans import beside, take
from .layout import Factor, Layout, Lengths, Samples, compressed

_LARGEST_PADDING = 1e4  # larger values could overflow on their way through the model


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


def batch_factors(axis: int | None, count: int) -> list[Factor]:
    return [] if axis is None or count == 1 else [Factor(axis, Samples(tuple(range(count))))]


class Inputs:
    """A model's arguments with each sample at position 0, and the layout of each tensor."""

    def __init__(self, samples: shared.Samples) -> None:
        self._samples, self.layouts = samples, list[tuple[Tensor, Layout]]()
        self.lengths = [Lengths(*extent) for extent in samples.extents]
        self._present = [
            (mask, self._without_holes(mask))
            for mask in samples.masks.values()
            if mask.holes is not None
        ]
        tensors = list(map(self._tensor, samples.tensors, samples.roles))
        taken = [name for name in samples.masks if name not in samples.terms.added]
        self.values = samples.filled(tensors, {name: self._mask(name) for name in taken})

    def batch_factors(self, axis: int | None) -> list[Factor]:
        return batch_factors(axis, self._samples.count)

    def _without_holes(self, mask: Mask) -> Tensor:
        assert mask.holes is not None
        factors = [Factor(axis, self.lengths[n]) for axis, n in enumerate(mask.extents, 1)]
        return rolled(~mask.holes, Layout((*self.batch_factors(0), *factors)), 1)

    def _mask(self, name: str) -> Any:
        mask = self._samples.given[name]
        if self._samples.terms.means == "fractions":
            # Within the model, a padded size is each sample's own already.
            mask = (
                torch.ones_like(mask) if isinstance(mask, Tensor) else type(mask)([1.0] * len(mask))
            )
        if not isinstance(mask, Tensor):
            return mask
        return self._tensor(mask, self._samples.mask_role(name), is_mask=True)

    def _holes(self, role: Role, batch: int, rank: int) -> Tensor | None:
        present = None
        for mask, own in self._present:
            columns: list[Sequence[int]] = [
                [axis for axis, n in role.padded if n == number] for number in mask.extents
            ]
            for axes in zip(*columns, strict=False):  # twice, for pairs
                moved = Layout((), own).moved([batch, *axes], rank).present
                present = moved if present is None or moved is None else compressed(present & moved)
        return present

    def _tensor(self, x: Tensor, role: Role, is_mask: bool = False) -> Tensor:
        if not x.ndim:
            return x
        count, factors = (
            self._samples.count,
            [Factor(axis, self.lengths[n]) for axis, n in role.padded],
        )
        batch = role.batch if role.batch is not None and x.shape[role.batch] == count else None
        is_moved = any(self.lengths[n].starts for _, n in role.padded)
        if batch is None and is_moved and role.batch is not None:  # as position ids that all share
            x, batch = (
                x.expand([count if a == role.batch else -1 for a in range(x.ndim)]),
                role.batch,
            )
        is_data = batch is not None and not is_mask
        present = self._holes(role, batch, x.ndim) if batch is not None and is_data else None
        layout = Layout((*self.batch_factors(batch), *factors), present, is_mask=is_mask)
        y = rolled(x, layout, 1)
        if factors and is_data and y.is_floating_point():
            kept = beside(layout.included(y.shape, layout.padded()), y)
            y = y.where(kept | (y.abs() < _LARGEST_PADDING), 0)
        y = y.view_as(y) if y is x else y  # one tensor may be given under two names
        self.layouts.append((y, layout))
        return y
