"""Documents that lie end to end in the rows of a batch. Each becomes a sample of its own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import check_integers
from ..._core.runtime import pytree
from ..._core.transfers import send
from ..._functional.rows import Rows
from .declaration import Declaration
from .inputs import Padding, Role, check_mask


def numbers_in(name: str, mask: Any) -> Tensor:
    """Returns a different number for each run of a mask's numbers, and 0 in the padding."""
    check_mask(name, mask)
    ids = mask.detach().cpu()
    check_integers(name, ids := ids.long() if ids.dtype == torch.bool else ids)
    if ids.ndim != 2 or (ids < 0).any():
        raise ValueError(
            f'With mask_means="documents", {name} must be [N, length], with 0 for padding and one '
            f"positive number for each document, got {ids.tolist()!r:.60}."
        )
    return numbered(ids != ids.roll(1, 1), ids != 0)


def numbered(is_first: Tensor, is_included: Tensor) -> Tensor:
    return (is_first.cumsum(1) + 1) * is_included


class Documents:
    """`numbers` is `[N, L]` on the host. Within a row they never fall, apart from 0 for padding."""

    def __init__(self, numbers: Tensor) -> None:
        self.shape, (rows, columns) = numbers.shape, numbers.nonzero().unbind(1)
        keys = rows * (int(numbers.max()) + 1) + numbers[rows, columns]
        counts = keys.unique_consecutive(return_counts=True)[1]
        lasts = counts.cumsum(0) - 1
        self._rows, self._starts = rows[lasts], columns[lasts - counts + 1]
        self._lengths = columns[lasts] - self._starts + 1
        self.lengths: list[int] = self._lengths.tolist()
        # With some padding, an output's shape tells its positions from an axis that is as long.
        steps = torch.arange(max(self.lengths) + (len({*self.lengths}) == 1), device="cpu")
        self._columns = self._starts[:, None] + steps.minimum(self._lengths[:, None] - 1)
        self._spans = steps < self._lengths[:, None]
        self._mask = self._spans & (numbers[self._rows[:, None], self._columns] != 0)

    def _apart(self, name: str, x: Tensor, role: Role) -> Tensor:
        if role.batch is None:
            raise ValueError(f"{name} of shape {list(x.shape)} needs an axis for the packed rows.")
        axes, count = [role.batch, *[axis for axis, _ in role.padded]], len(role.padded)
        index = [(self._rows * (x.shape[role.batch] > 1)).view(-1, *[1] * count)]
        for n in range(count):
            index.append(self._columns.view(len(self._rows), *[1] * n, -1, *[1] * (count - n - 1)))
        first = list(range(len(axes)))
        return x.movedim(axes, first)[tuple(send(i, x.device) for i in index)].movedim(first, axes)

    def as_a_batch(
        self, given: Mapping[str, Any], masks: Declaration, batch_axes: tuple[int, ...] | None
    ) -> dict[str, Any]:
        """Returns the arguments with one padded document in each row. The first mask is theirs."""
        name = next(iter(masks))
        whole = {**given, name: torch.ones(self.shape, dtype=torch.bool, device="cpu")}
        padding = Padding(whole, {name: masks[name]}, "included", batch_axes)

        def apart(argument: str, x: Tensor) -> Tensor:
            if padding.covers(argument):
                return self._apart(argument, x, padding.role(argument, x))
            is_by_row = x.shape[:1] == self.shape[:1] and len(x) > 1
            return x[send(self._rows, x.device)] if is_by_row else x

        mask = send(self._mask, given[name].device).to(given[name].dtype)
        return {
            key: mask
            if key == name
            else pytree.tree_map_only(Tensor, functools.partial(apart, key), value)
            for key, value in given.items()
        }

    def end_to_end(self, y: Tensor, axis: int) -> Tensor:
        """For `[documents, *one sample]`, which is padded along that axis of a sample."""
        rows = Rows.of(self._spans[:, : y.shape[axis + 1]], y.device)
        return rows.pack(y.movedim(axis + 1, 1).flatten(0, 1)).movedim(0, axis)

    def laid_out(self, y: Tensor, axis: int) -> Tensor:
        """Returns `[N, *one sample]` for one sample that holds all documents along `axis`."""
        y = y.movedim(axis, 0)
        if len(y) < self.shape.numel():
            y = Rows.of(self._spanned, y.device).unpack(y)
        return y.unflatten(0, self.shape).movedim(1, axis + 1)

    @functools.cached_property
    def _spanned(self) -> Tensor:
        mask = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        mask[self._rows[:, None], self._columns] = True
        return mask

    def mask_of(self, y: Tensor, axis: int) -> Tensor:
        """Returns the mask for a tensor of the packed rows, with their columns on `axis`."""
        return send(self._spanned, y.device)[(..., *[None] * (y.ndim - 2))].movedim(1, axis)

    def axis_of(self, shapes: Sequence[Sequence[int]], padded: Sequence[int] | None) -> int | None:
        """Returns the one axis that has each document's length, if the others are fixed.

        `padded` is the shape at the padded width, if that is known.
        """
        if len({*map(len, shapes)}) > 1:
            return None
        columns = [list(sizes) for sizes in zip(*shapes, strict=True)]
        varying = [
            axis
            for axis, sizes in enumerate(columns)
            if len({*sizes, *(padded or ())[axis : axis + 1]}) > 1
            or (padded is None and sizes == self.lengths)
        ]
        return varying[0] if len(varying) == 1 and columns[varying[0]] == self.lengths else None
