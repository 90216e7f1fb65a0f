"""One call's tensors under a declaration of masks: which axes are the batch, and which padded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_tensor, check_values
from .containers import entries_of
from .declaration import Declaration, MaskMeans, spelled
from .extents import Extent, included, is_numbers, mask_axes, read_numbers, read_positions
from .trees import tensors_in

_POSITIONS = "position_ids"  # with three axes, transformers has the batch on the second


class Role(NamedTuple):
    """What the axes of one tensor hold. Without a batch axis, all samples share it."""

    batch: int | None
    padded: tuple[tuple[int, int], ...] = ()  # each axis, and the number of its extent


class Mask(NamedTuple):
    name: str
    extents: tuple[int, ...]
    axes: tuple[int, ...]  # where they lie in it, unless it holds one number for each sample
    holes: Tensor | None


class Padding:
    """What the masks of a call say. They are read on the host, which an accelerator waits for."""

    def __init__(
        self,
        given: Mapping[str, Any],
        masks: Declaration,
        means: MaskMeans,
        batch_axes: tuple[int, ...] | None = None,
    ) -> None:
        self._batch_axes = batch_axes
        self.extents: list[Extent] = []
        self.masks: dict[str, Mask] = {}
        self._covering: dict[str, list[tuple[Mask, tuple[int, ...]]]] = {}
        for name, covered in masks.items():
            present = {own: axes for own, axes in covered.items() if given.get(own) is not None}
            if present and given.get(name) is not None:
                self.masks[name] = mask = self._read(name, given, present, means)
                for own, axes in present.items():
                    self._covering.setdefault(own, []).append((mask, axes))
        counts = {
            name: len(self.extents[own.extents[0]].lengths) for name, own in self.masks.items()
        }
        if len(set(counts.values())) > 1:
            raise ValueError(f"The masks must have one batch size, got {counts}.")
        self.count = next(iter(counts.values()), None)

    def _read(
        self, name: str, given: Mapping[str, Any], covered: dict[str, Any], means: MaskMeans
    ) -> Mask:
        for own in covered:
            if not tensors_in(given[own]):
                check_tensor(own, given[own])
            if isinstance(given[own], list) and _differ_in_length(given[own], covered[own]):
                raise TypeError(
                    f"{own} is a list of tensors of several lengths, but must be a padded batch. "
                    "pad_sequences makes one, and its mask."
                )
        axes, holes = [], None
        if is_numbers(means):
            own, (axis, *_) = next(iter(covered.items()))
            x = tensors_in(given[own])[0]
            extents = [read_numbers(name, given[name], means, x.shape[_axis(own, x, axis)])]
        else:
            check_mask(name, mask := given[name])
            axes = mask_axes(mask.shape, max(map(len, covered.values())))
            mask = included(name, mask.detach().cpu(), means)
            if len(axes) < mask.ndim - 1:
                mask = mask.reshape(len(mask), *[mask.shape[axis] for axis in axes])
            extents, holes = read_positions(mask)
        numbers = range(len(self.extents), len(self.extents) + len(extents))
        self.extents += extents
        return Mask(name, tuple(numbers), tuple(axes), holes)

    def check_containers(self, given: Mapping[str, Any]) -> None:
        for name, covering in self._covering.items():
            if not isinstance(given[name], Tensor):
                for mask, axes in covering:
                    self._check_entries(mask, name, given[name], axes)

    def _check_entries(self, mask: Mask, name: str, value: Any, axes: tuple[int, ...]) -> None:
        """One axis for a whole dict would leave the second of a pair feature uncut."""
        entries = entries_of(value)
        widths = {self.extents[number].width for number in mask.extents}
        found = {
            f"{name}.{key}": [axis for axis in range(1, x.ndim) if x.shape[axis] in widths]
            for key, x in (entries or {}).items()
            if isinstance(x, Tensor)
        }
        if any(len(own) > len(axes) for own in found.values()):
            raise ValueError(
                f"masks covers {name} as a whole, but an entry has the length of {mask.name} on a "
                f"further axis. Declare each entry, as in {spelled({mask.name: found})}."
            )

    def covers(self, name: str) -> bool:
        return name in self._covering

    def role(self, name: str, x: Tensor) -> Role:
        """Of a tensor in an argument that a mask covers."""
        padded: dict[int, int] = {}
        for mask, axes in self._covering[name]:
            numbers = mask.extents * len(axes) if len(mask.extents) == 1 else mask.extents
            own = [_axis(name, x, axis) for axis in axes]
            widths = [self.extents[number].width for number in numbers]
            if [x.shape[axis] for axis in own] != widths:
                raise ValueError(
                    f"{mask.name} has the width {widths}, but covers the axes {list(axes)} of "
                    f"{name}, whose shape is {list(x.shape)}. Correct the mask, or the axes in "
                    "masks."
                )
            if len({*own, *padded}) < len(own) + len(padded):
                raise ValueError(f"masks covers an axis of {name} twice: {list(axes)}.")
            padded |= dict(zip(own, numbers, strict=True))
        batch = next((axis for axis in range(x.ndim) if axis not in padded), None)
        if self._batch_axes and len(self._batch_axes) > 1:  # nobody has declared this input
            free = [
                axis
                for axis in (batch, *self._batch_axes)
                if axis is not None and axis < x.ndim and axis not in padded
            ]
            if name == _POSITIONS and x.ndim == 3 and 1 in free:
                free = [1]
            fitting = [axis for axis in free if x.shape[axis] == self.count]
            batch = next(iter(fitting or [axis for axis in free[:1] if x.shape[axis] == 1]), None)
        if batch is not None and x.shape[batch] not in (1, self.count):
            raise ValueError(
                f"{mask.name} has {self.count} samples, but {name} of shape {list(x.shape)} has "
                f"{x.shape[batch]} along its first axis that is not padded."
            )
        return Role(batch, tuple(sorted(padded.items())))


def _differ_in_length(values: list[Any], axes: tuple[int, ...]) -> bool:
    shapes = [x.shape for x in values if isinstance(x, Tensor)]
    sizes = {
        tuple(own[axis] if -len(own) <= axis < len(own) else None for axis in axes)
        for own in shapes
    }
    return len({*shapes}) > 1 and (len(sizes) > 1 or len({own[:1] for own in shapes}) > 1)


def check_mask(name: str, mask: Any) -> None:
    """One over positions."""
    is_numbers = isinstance(mask, (list, tuple)) and all(type(own) in (int, float) for own in mask)
    if is_numbers or (isinstance(mask, Tensor) and mask.ndim == 1 and mask.dtype != torch.bool):
        raise ValueError(
            f"{name} must be a mask [N, length], but has one number for each sample. For lengths, "
            'pass mask_means="lengths", or make a mask with lengths_to_mask.'
        )
    check_values(name, mask, min_rank=2)


def _axis(name: str, x: Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"masks covers axis {axis} of {name}, whose shape is {list(x.shape)}.")
    return axis % x.ndim


def including_everything(
    like: Any, axes: Any, lengths: Any, means: MaskMeans, copies: int = 1
) -> Any:
    """The mask of a batch of one sample with no padding. `lengths` are those of its own axes."""
    if not isinstance(like, Tensor):
        return type(like)([lengths[0] if means == "lengths" else 1.0] * copies)
    sizes = dict(zip(axes, lengths, strict=False))
    value = {"padding": 0, "lengths": lengths[0]}.get(means, 1)
    shape = [copies, *[sizes.get(axis, 1) for axis in range(1, like.ndim)]]
    return torch.full(shape, value, dtype=like.dtype, device=like.device)
