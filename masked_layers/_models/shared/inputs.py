"""One call's tensors under a declaration of masks: which axes are the batch, and which padded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_tensor, check_values
from ..._core.runtime import pytree
from .declaration import Declaration, MaskMeans
from .extents import Extent, included, is_numbers, mask_axes, read_numbers, read_positions


class Role(NamedTuple):
    """What the axes of one tensor hold. Without a batch axis, all samples share it."""

    batch: int | None
    padded: tuple[tuple[int, int], ...] = ()  # each axis, and the number of its extent


class Mask(NamedTuple):
    name: str
    extents: tuple[int, ...]
    axes: tuple[int, ...]  # where they lie in it, unless it holds one number for each sample
    holes: Tensor | None


def tensors_in(value: Any) -> list[Tensor]:
    leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class Padding:
    """What the masks of a call say. They are read on the host, which an accelerator waits for."""

    def __init__(self, given: Mapping[str, Any], masks: Declaration, means: MaskMeans) -> None:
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
        axes, holes = [], None
        if is_numbers(means):
            own, (axis, *_) = next(iter(covered.items()))
            x = tensors_in(given[own])[0]
            extents = [read_numbers(name, given[name], means, x.shape[_axis(own, x, axis)])]
        else:
            check_values(name, mask := given[name], min_rank=2)
            axes = mask_axes(mask.shape, max(map(len, covered.values())))
            mask = included(name, mask.detach().cpu(), means)
            if len(axes) < mask.ndim - 1:
                mask = mask.reshape(len(mask), *[mask.shape[axis] for axis in axes])
            extents, holes = read_positions(mask)
        numbers = range(len(self.extents), len(self.extents) + len(extents))
        self.extents += extents
        return Mask(name, tuple(numbers), tuple(axes), holes)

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
        if batch is not None and x.shape[batch] not in (1, self.count):
            raise ValueError(
                f"{mask.name} has {self.count} samples, but {name} of shape {list(x.shape)} has "
                f"{x.shape[batch]} along its first axis that is not padded."
            )
        return Role(batch, tuple(sorted(padded.items())))


def _axis(name: str, x: Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"masks covers axis {axis} of {name}, whose shape is {list(x.shape)}.")
    return axis % x.ndim


def including_everything(like: Any, axes: Any, lengths: Any, means: MaskMeans) -> Any:
    """The mask of a batch of one sample with no padding. `lengths` are those of its own axes."""
    if not isinstance(like, Tensor):
        return type(like)([lengths[0] if means == "lengths" else 1.0])
    sizes = dict(zip(axes, lengths, strict=False))
    value = {"padding": 0, "lengths": lengths[0]}.get(means, 1)
    shape = [sizes.get(axis, 1) for axis in range(like.ndim)]
    return torch.full(shape, value, dtype=like.dtype, device=like.device)
