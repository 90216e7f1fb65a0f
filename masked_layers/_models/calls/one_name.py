"""Working a declaration out from one mask's name, before the model runs.

An input is padded along each axis that has the mask's length, apart from its batch axis. An axis
that had that same size beside a mask of another length is not padded.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .containers import entries_of
from .conventions import COVERED, belongs_elsewhere
from .declaration import Declaration, MaskMeans
from .extents import is_numbers, read_numbers
from .images import ByPrompt
from .inputs import check_mask
from .trees import tensors_in

BATCH_AXES = (0, 1)


class Reading(NamedTuple):
    declared: Declaration
    doubt: str | None  # why it may be wrong


def batch_axis(shape: Sequence[int], count: int) -> int | None:
    return next((axis for axis in BATCH_AXES if tuple(shape[axis : axis + 1]) == (count,)), None)


def first_axes(shape: Sequence[int], widths: Sequence[int], others: Collection[Any]) -> list[int]:
    """Each axis, apart from `others`, at which axes of these widths begin."""
    free = [axis for axis in range(len(shape)) if axis not in others]
    return [axis for axis in free if list(shape[axis : axis + len(widths)]) == list(widths)]


def _inputs(given: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """By dotted names. The tensors of a list go as its first does."""
    found = {}
    for key, value in given.items():
        if isinstance(value, Tensor):
            found[prefix + key] = value
        elif isinstance(value, ByPrompt):
            continue
        elif (entries := entries_of(value)) is not None:
            found |= _inputs(entries, f"{prefix}{key}.")
        elif isinstance(value, (list, tuple)) and (tensors := tensors_in(value)):
            found[prefix + key] = tensors[0]
    return {name: x for name, x in found.items() if not x.is_nested}


class OneName:
    def __init__(self, name: str, means: MaskMeans, taken: Collection[str]) -> None:
        self._name, self._means, self._taken = name, means, taken
        self._fixed: set[tuple[str, int, int]] = set()  # an input, an axis and its size

    def read(self, given: Mapping[str, Any], mask: Any) -> Reading:
        """`given` is in the order of the model's arguments, since the first input is the mask's."""
        inputs = {name: x for name, x in _inputs(given).items() if name != self._name}
        count, widths = self._form_of(mask, inputs)
        covered: dict[str, tuple[int, ...]] = {}
        doubts, fixed = [], set()
        for name, x in inputs.items():
            batch = batch_axis(x.shape, count)
            if batch is None and is_numbers(self._means):
                continue
            starts = self._starts(name, x, batch, widths, mask)
            if self._means == "lengths" and not (starts or covered):  # no sample has the full width
                starts = [a for a in range(x.ndim) if a != batch and x.shape[a] > widths[0]]
                starts = self._not_fixed(name, x, starts)
                widths = [x.shape[starts[0]]] if starts else widths
            if belongs_elsewhere(name, self._name, given, self._taken):
                continue
            if self._means == "fractions" and not covered:
                starts = starts[:1]
                if x.ndim > 2:
                    doubts.append(f"fractions do not say which axis of {name} is padded")
            elif len(starts) > 1 and not covered and batch is not None:
                doubts.append(f"the axes {starts} of {name} could each be the padded one")
                starts = [axis for axis in starts if x.shape[axis] == widths[0]]
            if not is_numbers(self._means) and _are_fractions_of(mask, x):
                doubts.append(
                    f'{name} looks like the lengths again, as mask_means="fractions" takes them'
                )
            if starts:
                covered[name] = tuple([a + n for a in starts for n in range(len(widths))])
            fixed |= {(name, a, size) for a, size in enumerate(x.shape) if size not in widths}
        if covered and not doubts and len(self._fixed) < 4096:
            self._fixed |= {own for own in fixed if own[1] not in covered.get(own[0], ())}
        return Reading({self._name: covered}, next(iter(doubts), None))

    def _form_of(self, mask: Any, inputs: Mapping[str, Tensor]) -> tuple[int, list[int]]:
        """The batch size, and the widths. A mask broadcasts along its axes of size 1."""
        if not is_numbers(self._means):
            check_mask(self._name, mask)
            return len(mask), [size for size in mask.shape[1:] if size != 1] or [1]
        width = None
        if self._means == "fractions":  # of axis 1 of the first input, as in SpeechBrain
            width = next((x.shape[1] for x in inputs.values() if x.ndim > 1), None)
        if self._means == "fractions" and width is None:
            raise ValueError("Fractions need an input [N, length, ...], but the call has none.")
        extent = read_numbers(self._name, mask, self._means, width)
        return len(extent.lengths), [extent.width]

    def _not_fixed(self, name: str, x: Tensor, axes: list[int]) -> list[int]:
        return [axis for axis in axes if (name, axis, x.shape[axis]) not in self._fixed]

    def _starts(
        self, name: str, x: Tensor, batch: int | None, widths: list[int], mask: Any
    ) -> list[int]:
        starts = first_axes(x.shape, widths, {batch})
        if (axis := COVERED.get(self._name, {}).get(name)) is not None:
            return [own for own in starts if x.ndim and own == axis % x.ndim]
        rank = 2 if is_numbers(self._means) else mask.ndim
        if len(starts) > 1 and rank > 2 and rank in (x.ndim, x.ndim - 1):  # as [N, C, *]
            first = next((axis for axis in range(1, rank) if mask.shape[axis] != 1), 1)
            starts = [own for own in starts if own == first + x.ndim - rank] or starts
        starts = [a for a in starts if not any(a < b < a + len(widths) for b in starts)]
        return self._not_fixed(name, x, starts)


def _are_fractions_of(mask: Tensor, x: Tensor) -> bool:
    if not (x.shape == mask.shape[:1] and mask.ndim == 2 and x.is_floating_point() and x.is_cpu):
        return False
    lengths = mask.cpu().bool().sum(1)
    is_padded = bool(lengths.min() < mask.shape[1])
    return is_padded and torch.equal((x.detach() * mask.shape[1]).round().long(), lengths)
