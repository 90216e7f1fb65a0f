"""One call of a batched model: its tensors, and the call that each sample would be."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_tensor
from ..._core.runtime import pytree
from ..._core.transfers import send
from .declaration import Declaration, MaskMeans
from .extents import Extent
from .inputs import Padding, Role, including_everything
from .sliding.spans import positions, take

_SETTINGS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)
SHARED = Role(None)


class Entry(NamedTuple):
    """One argument, apart from the values of its tensors."""

    name: str
    tree: Any  # its nesting, if it has any
    leaves: tuple[Any, ...]  # a `Role` for each tensor, and anything else as it is
    mask: tuple[int, ...] | None = None  # its extents. `tree` and `leaves` then give its form.


def flattened(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value) if isinstance(value, (list, tuple, dict)) else ([value], None)


class Samples:
    def __init__(
        self,
        given: Mapping[str, Any],
        positional: int,
        masks: Declaration,
        means: MaskMeans,
        added: Sequence[str],
    ) -> None:
        padding = self._read(given, masks, means)
        self.masks, self.extents, self._means, self.given = (
            padding.masks,
            padding.extents,
            means,
            given,
        )
        self.count = padding.count if padding.count is not None else _count(given, masks)
        self.positional = sum(name not in added for name in list(given)[:positional])
        self._declared = {name: axes for own in masks.values() for name, axes in own.items()}
        self.tensors: list[Tensor] = []
        self.roles: list[Role] = []
        self.entries = tuple(
            [
                self._entry(name, value, padding)
                for name, value in given.items()
                if name not in added
            ]
        )
        self.lengths = list(zip(*[extent.lengths for extent in self.extents], strict=True))
        self.lengths = self.lengths or [()] * self.count
        self.device = self.tensors[0].device
        # What a graph depends on, apart from the lengths and the model.
        self.form = (self.entries, self.positional, *map(_form, self.tensors, self.roles))

    @staticmethod
    def _read(given: Mapping[str, Any], masks: Declaration, means: MaskMeans) -> Padding:
        for name, covered in masks.items():
            present = [own for own in covered if given.get(own) is not None]
            if present and name not in given:
                raise TypeError(
                    f"The call has {present[0]}, but not its mask {name}. Pass {name}=None if "
                    "nothing is padded."
                )
            if given.get(name) is not None and not present:
                raise TypeError(
                    f"masks says that {name} covers {list(covered)}, but the call has only "
                    f"{list(given)}. Correct the names in masks."
                )
        padding = Padding(given, masks, means)
        for name, mask in padding.masks.items():
            if mask.holes is not None:
                raise ValueError(
                    f"{name} has a hole in sample "
                    f"{int(mask.holes.flatten(1).any(1).byte().argmax())}: an excluded "
                    "position between included ones. masked_vmap cuts padding off the ends only. "
                    "Close the hole with repad, or use mask_model."
                )
        return padding

    def _entry(self, name: str, value: Any, padding: Padding) -> Entry:
        if name in padding.masks:
            kind = (value.dtype, value.ndim) if isinstance(value, Tensor) else type(value)
            return Entry(name, kind, padding.masks[name].axes, padding.masks[name].extents)
        leaves, tree = flattened(value)
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[number] = self._role(name, leaf, padding)
                self.tensors.append(leaf)
                self.roles.append(leaves[number])
            elif isinstance(leaf, _SETTINGS) or callable(leaf):
                leaves[number] = (type(leaf), leaf)  # since 1, 1.0 and True are equal
            else:
                raise TypeError(
                    f"masked_vmap cannot cut {name}, which holds a {type(leaf).__name__}, into "
                    "samples. Pass tensors, or give it to the model inside a function of your own."
                )
        return Entry(name, tree, tuple(leaves))

    def _role(self, name: str, x: Tensor, padding: Padding) -> Role:
        if x.is_nested or x.layout != torch.strided:
            check_tensor(name, x)
        if padding.covers(name):
            return padding.role(name, x)
        axis = _batch_axis(x, self._declared.get(name, ()))
        if axis is None or (x.shape[axis] == 1 and self.count != 1):
            return SHARED
        if x.shape[axis] != self.count:
            raise ValueError(
                f"{name} of shape {list(x.shape)} must have the {self.count} samples along its "
                f"first axis, or size 1 there to be shared. To share it, pass {name}[None]."
            )
        return Role(axis)

    def alive(self) -> list[int]:
        """The samples that include something."""
        is_filled = [
            [all(own[number] for number in mask.extents) for own in self.lengths]
            for mask in self.masks.values()
        ]
        return [
            row for row in range(self.count) if not is_filled or any(own[row] for own in is_filled)
        ]

    def by_size(self, rows: Sequence[int]) -> list[int]:
        """The longest first, and last those with an empty input."""
        return sorted(rows, key=lambda row: (0 in self.lengths[row], -sum(self.lengths[row])))

    def cut(self, row: int, lengths: Sequence[int] | None = None) -> list[Tensor]:
        """Copies of one sample's tensors. With other `lengths`, its last position is repeated."""
        parts = []
        for x, role in zip(self.tensors, self.roles, strict=True):
            if role.batch is not None and x.shape[role.batch] > 1:
                x = x.narrow(role.batch, row, 1)
            for axis, number in role.padded:
                extent = self.extents[number]
                x = x.narrow(axis, extent.starts[row] if extent.starts else 0, extent.lengths[row])
                if lengths is not None and not x.shape[axis]:
                    x = x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])
                if lengths is not None:
                    places = torch.arange(lengths[number], device=x.device)
                    x = x.index_select(axis, places.clamp_max(x.shape[axis] - 1))
            parts.append(x.clone(memory_format=torch.contiguous_format))
        return parts

    def stacked(self, rows: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
        """The tensors of these samples, which start at position 0 of axes of these widths."""
        parts, is_all = [], len(rows) == self.count
        for x, role in zip(self.tensors, self.roles, strict=True):
            if role is not SHARED:
                x = batch_first(x, role, self.count)
                x = x if is_all else x[list(rows)]
            for axis, number in role.padded:
                if starts := self.extents[number].starts:
                    own = send(torch.tensor([starts[row] for row in rows], device="cpu"), x.device)
                    x = shifted(x, axis + 1, own, widths[number])
                elif widths[number] != x.shape[axis + 1]:
                    x = x.narrow(axis + 1, 0, widths[number])
            parts.append(x)
        return parts

    def full_mask(self, name: str, lengths: Sequence[Any]) -> Any:
        """The mask of one sample that has no padding."""
        mask, like = self.masks[name], self.given[name]
        own = [lengths[number] for number in mask.extents]
        return including_everything(like, mask.axes, own, self._means)

    def arguments(self, tensors: Sequence[Tensor], lengths: Sequence[Any]) -> dict[str, Any]:
        """The model's arguments for one sample."""
        values, remaining = {}, iter(tensors)
        for name, tree, leaves, mask in self.entries:
            if mask is not None:
                values[name] = self.full_mask(name, lengths)
            else:
                parts = [next(remaining) if isinstance(n, Role) else n[1] for n in leaves]
                values[name] = parts[0] if tree is None else pytree.tree_unflatten(parts, tree)
        return values


def _batch_axis(x: Tensor, padded: Sequence[int]) -> int | None:
    return next((a for a in range(x.ndim) if a not in padded and a - x.ndim not in padded), None)


def _count(given: Mapping[str, Any], masks: Declaration) -> int:
    """The batch size, where every mask is None."""
    for covered in masks.values():
        for name, axes in covered.items():
            for x in flattened(given.get(name))[0]:
                if isinstance(x, Tensor) and (axis := _batch_axis(x, axes)) is not None:
                    return x.shape[axis]
    raise TypeError(f"The call must have a tensor that masks names, {masks}, got {list(given)}.")


def _form(x: Tensor, role: Role) -> tuple[Any, ...]:
    shape: list[Any] = list(x.shape)
    for axis in [role.batch] * (role.batch is not None) + [axis for axis, _ in role.padded]:
        shape[axis] = None  # type: ignore[index]
    return x.dtype, x.device, x.requires_grad, *shape


def batch_first(x: Tensor, role: Role, count: int) -> Tensor:
    """`[N, *]`, where the rest has the axes of one sample."""
    x = x.unsqueeze(0) if role.batch is None else x.unsqueeze(0).transpose(0, role.batch + 1)
    return x.expand(count, *x.shape[1:])


def kept(x: Tensor, mask: Tensor) -> Tensor:
    """With zeros elsewhere. ONNX Runtime cannot choose between bools."""
    return x & mask if x.dtype == torch.bool else x.where(mask, x.new_zeros(()))


def shifted(x: Tensor, axis: int, offsets: Tensor, width: int) -> Tensor:
    """Position `i` of each sample gets what lay at `i` plus its offset, or else 0."""
    places = positions(width, axis, x) + offsets.reshape(-1, *[1] * (x.ndim - 1))
    is_inside = (places >= 0) & (places < x.shape[axis])
    return kept(take(x, axis, places * is_inside), is_inside)


def placed(x: Tensor, axis: int, extent: Extent) -> Tensor:
    """From position 0 to where the samples of an input lay."""
    if not extent.starts or not x.shape[axis]:
        return resized(x, axis, extent.width)
    return shifted(
        x, axis, -send(torch.tensor(extent.starts, device="cpu"), x.device), extent.width
    )


def resized(x: Tensor, axis: int, size: int) -> Tensor:
    """Cut, or padded with zeros."""
    if (more := size - x.shape[axis]) <= 0:
        return x.narrow(axis, 0, size) if more else x
    return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [0, more])
