"""One call of a batched model: its tensors, and the call that each sample would be."""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_tensor
from ..._core.runtime import pytree
from ..._core.transfers import send
from .containers import Shell
from .declaration import Declaration, MaskMeans
from .documents import Documents
from .images import ByPrompt
from .inputs import Padding, Role, including_everything
from .moves import resized, shifted
from .trees import is_a_counter, mapped, tensors_in

Lengths = tuple[int, ...]
SHARED = Role(None)
_SETTINGS = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    torch.dtype,
    torch.device,
    enum.Enum,
    Shell,
)


class Terms(NamedTuple):
    """How a call is to be read."""

    masks: Declaration
    means: MaskMeans
    positional: int  # how many of its values are passed by position
    added: Sequence[str]  # the masks that the model is not given
    # Where an input's samples are looked for. If none of these axes fits, all samples share it.
    # With None, they must lie along its first axis that is not padded.
    batch_axes: tuple[int, ...] | None = None
    has_lists: bool = True  # whether a list of the batch's size then has an item for each sample
    documents: Documents | None = None  # if the caller has packed the samples, and wants them so


class Argument(NamedTuple):
    """One argument, apart from the values of its tensors."""

    name: str
    tree: Any  # its nesting, if it has any
    leaves: tuple[Any, ...]  # a `Role` for each tensor, and anything else as it is
    mask: tuple[int, ...] | None = None  # its extents. `tree` and `leaves` then give its form.


def flattened(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value) if isinstance(value, (list, tuple, dict)) else ([value], None)


class Samples:
    def __init__(
        self, given: Mapping[str, Any], terms: Terms, like: "Samples | None" = None
    ) -> None:
        """A batch that is made of another takes its reading, whatever sizes now happen to agree."""
        self.given, self.terms = given, terms
        self._like = {entry.name: entry.leaves for entry in like.entries} if like else None
        self._by_sample = like.lists if like else None
        padding = Padding(given, terms.masks, terms.means, terms.batch_axes)
        if like is None:
            padding.check_containers(given)
        self.masks, self.extents = padding.masks, padding.extents
        self.count = padding.count if padding.count is not None else _count(given, terms.masks)
        self.positional = sum(name not in terms.added for name in list(given)[: terms.positional])
        self.lengths = list(zip(*[extent.lengths for extent in self.extents], strict=True))
        self.lengths = self.lengths or [()] * self.count
        self.widths = tuple([extent.width for extent in self.extents])
        self.tensors: list[Tensor] = []
        self.roles: list[Role] = []
        self.names: list[str] = []  # of each tensor's argument
        self.objects: dict[str, Any] = {}  # such as a cache, by their argument
        self.lists: list[str] = []  # the arguments that have an item for each sample
        self.entries: tuple[Argument, ...] = tuple(
            [
                self._entry(name, own, padding)
                for name, own in given.items()
                if name not in terms.added
            ]
        )

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @functools.cached_property
    def form(self) -> tuple[Any, ...]:
        """What a graph depends on, apart from the lengths and the model."""
        return (self.entries, self.positional, *map(_form, self.tensors, self.roles))

    def _entry(self, name: str, value: Any, padding: Padding) -> Argument:
        if name in padding.masks:
            kind = (value.dtype, value.ndim) if isinstance(value, Tensor) else type(value)
            return Argument(name, kind, padding.masks[name].axes, padding.masks[name].extents)
        leaves, tree = flattened(value)
        if (
            tree is not None
            and not padding.covers(name)
            and self._is_by_sample(name, value, leaves)
        ):
            self.lists.append(name)
            return Argument(name, None, ((type(value), value),))
        for number, leaf in enumerate(leaves):
            role = None
            if isinstance(leaf, Tensor):
                role = self._like[name][number] if self._like else self._role(name, leaf, padding)
            if isinstance(role, Role):
                leaves[number] = role
                self.tensors.append(leaf)
                self.roles.append(role)
                self.names.append(name)
                continue
            leaves[number] = (type(leaf), leaf)  # since 1, 1.0 and True are equal
            if not (isinstance(leaf, _SETTINGS) or callable(leaf)):
                self.objects[name] = leaf
        return Argument(name, tree, tuple(leaves))

    def _is_by_sample(self, name: str, value: Any, leaves: list[Any]) -> bool:
        if self._by_sample is not None:
            return name in self._by_sample
        if isinstance(value, ByPrompt):
            return True
        if self.terms.batch_axes is None or isinstance(value, dict) or len(value) != self.count:
            return False
        are_batches = all(isinstance(x, Tensor) and x.shape[:1] == (self.count,) for x in leaves)
        is_list = isinstance(value, list) and self.count > 1 and not are_batches
        is_list &= self.terms.has_lists
        return is_list or self.are_lengths(value)

    def are_lengths(self, values: Sequence[Any]) -> bool:
        is_whole = all(type(value) is int for value in values)
        return is_whole and any(tuple(values) == extent.lengths for extent in self.extents)

    def _role(self, name: str, x: Tensor, padding: Padding) -> Role | None:
        if x.is_nested or x.layout != torch.strided:
            if self.terms.batch_axes is not None:
                return None
            check_tensor(name, x)
        if padding.covers(name):
            return padding.role(name, x)
        declared = [axis for own in self.terms.masks.values() for axis in own.get(name, ())]
        axis = _batch_axis(x, declared)
        if self.terms.batch_axes is not None:
            fitting = (a for a in self.terms.batch_axes if x.shape[a : a + 1] == (self.count,))
            axis = next(fitting, None)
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

    def holed(self) -> list[int]:
        """The samples that have an excluded position between included ones."""
        found = [m.holes.flatten(1).any(1) for m in self.masks.values() if m.holes is not None]
        return torch.stack(found).any(0).nonzero().flatten().tolist() if found else []

    def is_full(self) -> bool:
        has_holes = any(mask.holes is not None for mask in self.masks.values())
        return self.lengths.count(self.widths) == self.count and not has_holes

    def is_padded_throughout(self) -> bool:
        """Whether each input has a padded axis, so that a sample can be cut to any length."""
        return all(role.padded for role in self.roles) and not self.lists

    def by_size(self, rows: Sequence[int]) -> list[int]:
        """The longest first, and last those with an empty input."""
        return sorted(rows, key=lambda row: (0 in self.lengths[row], -sum(self.lengths[row])))

    def own_part(self, x: Tensor, role: Role, row: int, is_cropped: bool = True) -> Tensor:
        if not self.count:  # any sample will do, for the shapes of the outputs
            sizes = {role.batch: 1} | dict.fromkeys(dict(role.padded), 0)
            return x.new_zeros([sizes.get(axis, size) for axis, size in enumerate(x.shape)])
        if role.batch is not None and x.shape[role.batch] > 1:
            x = x.narrow(role.batch, row, 1)
        for axis, number in role.padded if is_cropped else ():
            extent = self.extents[number]
            x = x.narrow(axis, extent.starts[row] if extent.starts else 0, extent.lengths[row])
        return x

    def cut(
        self, row: int, lengths: Sequence[int] | None = None, copies: int = 1, cycles: bool = False
    ) -> list[Tensor]:
        """Returns copies of one sample's tensors.

        To greater `lengths` its last position repeats, or with `cycles` all of it does.
        """
        parts = []
        for x, role in zip(self.tensors, self.roles, strict=True):
            x = self.own_part(x, role, row)
            for axis, number in role.padded if lengths is not None else ():
                if not x.shape[axis]:
                    x = x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])
                places = torch.arange(lengths[number], device=x.device)  # type: ignore[index]
                size = x.shape[axis]
                x = x.index_select(axis, places % size if cycles else places.clamp_max(size - 1))
            if copies > 1 and role.batch is not None:
                x = x.repeat_interleave(copies, role.batch)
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
                    x = resized(x, axis + 1, widths[number])
            parts.append(x)
        return parts

    def mask_role(self, name: str) -> Role:
        mask = self.masks[name]
        return Role(0, tuple(zip(mask.axes, mask.extents, strict=False)))

    def full_mask(self, name: str, lengths: Sequence[Any], copies: int = 1) -> Any:
        """The mask of one sample that has no padding."""
        mask, like = self.masks[name], self.given[name]
        own = [lengths[number] for number in mask.extents]
        return including_everything(like, mask.axes, own, self.terms.means, copies)

    def filled(self, tensors: Sequence[Tensor], masks: Mapping[str, Any]) -> dict[str, Any]:
        """The model's arguments, with these tensors and masks."""
        values, remaining = {}, iter(tensors)
        for name, tree, leaves, mask in self.entries:
            if mask is not None:
                values[name] = masks[name]
            else:
                parts = [next(remaining) if isinstance(n, Role) else n[1] for n in leaves]
                values[name] = parts[0] if tree is None else pytree.tree_unflatten(parts, tree)
        return values

    def arguments(
        self, tensors: Sequence[Tensor], lengths: Sequence[Any], count: Any = 1
    ) -> dict[str, Any]:
        """Returns the model's arguments for these tensors, which have no padding."""
        taken = [name for name in self.masks if name not in self.terms.added]
        return self.filled(tensors, {name: self.full_mask(name, lengths, count) for name in taken})

    def alone(self, row: int, copies: int = 1, is_cropped: bool = True) -> dict[str, Any]:
        """Returns the arguments for a batch of copies of one sample, which may keep its width."""
        lengths = self.lengths[row] if is_cropped else self.widths
        tensors = self.cut(row, None if is_cropped else lengths, copies)
        return self.arguments(tensors, lengths, copies) | self.others([row] * copies)

    def others(self, rows: Sequence[int]) -> dict[str, Any]:
        """The lists and the objects, for these samples. A cache is copied, since a run fills it."""

        def own(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf.shape[:1] == (self.count,):
                return leaf[list(rows)]
            return leaf.clone() if is_a_counter(leaf) else leaf

        values = {
            name: mapped(own, self.given[name], copies=True)
            for name, value in self.objects.items()
            if name not in self.names and (tensors_in(value) or hasattr(value, "get_seq_length"))
        }
        lists = {name: self.given[name] for name in self.lists}
        return values | {name: type(x)([x[row] for row in rows]) for name, x in lists.items()}

    def detached(self) -> "Samples":
        if not any(x.requires_grad for x in self.tensors):
            return self
        return self.with_values(self.filled([x.detach() for x in self.tensors], self.given))

    def with_values(self, values: Mapping[str, Any], are_others: bool = False) -> "Samples":
        """With `are_others`, these are not the caller's samples any more."""
        given = {name: values.get(name, own) for name, own in self.given.items()}
        return Samples(
            given, self.terms._replace(documents=None) if are_others else self.terms, self
        )


def of_documents(given: Mapping[str, Any], terms: Terms, numbers: Tensor) -> Samples:
    """Returns the documents that have these numbers as samples."""
    terms = terms._replace(means="included")
    if not numbers.any():
        return Samples(given, terms)
    documents = Documents(numbers)
    batch = documents.as_a_batch(given, terms.masks, terms.batch_axes)
    return Samples(batch, terms._replace(documents=documents))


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
    if role.batch is not None:
        shape[role.batch] = None
    for axis, _ in role.padded:
        shape[axis] = None
    return x.dtype, x.device, x.requires_grad, *shape


def batch_first(x: Tensor, role: Role, count: int) -> Tensor:
    """`[N, *]`, where the rest has the axes of one sample."""
    x = x.unsqueeze(0) if role.batch is None else x.unsqueeze(0).transpose(0, role.batch + 1)
    return x.expand(count, *x.shape[1:])
