"""Taking a padded batch apart into samples, and changing their padding."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.runtime import pytree
from .._functional.masks import lengths_to_mask
from .._models.calls import extents
from .._models.calls.conventions import POSITIONS, belongs_elsewhere, counts_the_padding
from .._models.calls.declaration import MaskMeans
from .._models.calls.one_name import first_axes
from .region import Region
from .trace import Key

PaddedAxes = Mapping[str, int | Sequence[int]]


@dataclass
class _Input:
    """A tensor among the model's inputs."""

    name: str
    tensor: Tensor
    batch_axis: int | None
    axes: list[int]  # the padded ones, which cycle through the axes of the mask
    fillers: Tensor | None = None  # other valid content, or None if the padding must stay as it is
    without_padding: int | None = None  # its value then, if it measures the padding
    container: type | None = None  # if it was a list or tuple of lengths

    def of_sample(self, sample: int) -> Tensor:
        return (
            self.tensor
            if self.batch_axis is None
            else self.tensor.narrow(self.batch_axis, sample, 1)
        )

    def included(self, region: Region) -> Tensor:
        return region.spread(self.axes, self.tensor.ndim).to(self.tensor.device)

    def as_given(self, values: Tensor) -> Any:
        return values if self.container is None else self.container(values.tolist())


class Batch:
    """The model's keyword arguments, and what is known of their padding."""

    def __init__(
        self,
        inputs: Mapping[str, Any],
        mask: str | Tensor,
        padded_axes: PaddedAxes,
        fixed: Collection[str],
        mask_means: MaskMeans = "included",
        taken: Collection[str] = (),
    ) -> None:
        """`taken` are the names of the model's arguments."""
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"inputs must be a dict of the model's keyword arguments, got "
                f"{type(inputs).__name__}. For forward(x), pass {{'x': x}}."
            )
        mask_name = [mask] if isinstance(mask, str) else []
        for name in (*mask_name, *padded_axes, *fixed):
            if name not in inputs:
                raise ValueError(f"{name!r} must be one of the inputs, which are {list(inputs)}.")
        # On the CPU, so that its values are checked wherever the model is.
        given = inputs[mask] if isinstance(mask, str) else mask
        included = _included(given, mask_means, inputs, padded_axes)
        if included.ndim < 2:
            raise ValueError(
                f"mask must be [batch, length, ...], got shape {list(included.shape)}. "
                "For one sample, give it and the inputs a batch axis."
            )
        self.device, self.shape = getattr(given, "device", included.device), included.shape
        self.size = len(included)
        self._lengths = [size for size in included.shape[1:] if size != 1] or [1]
        self.regions = {
            sample: Region(row.reshape(self._lengths))
            for sample, row in enumerate(included)
            if row.any()
        }
        self._included = included.reshape(self.size, *self._lengths)
        self._counts = self._included.unsqueeze(-1).flatten(2).any(2).sum(1)  # along the first axis
        leaves, self._structure = pytree.tree_flatten_with_path(dict(inputs), self._is_lengths)
        self._leaves: list[Any] = []
        self.passed_over: list[str] = []  # inputs of the mask's length that go with another
        for path, leaf in leaves:
            if isinstance(leaf, Tensor) or self._is_lengths(leaf):
                name = path[0].key  # type: ignore[attr-defined]
                container = None if isinstance(leaf, Tensor) else type(leaf)
                told, tensor = padded_axes.get(name), torch.as_tensor(leaf).detach()
                leaf = self._describe(name, tensor, told)
                if (
                    told is None
                    and leaf.axes
                    and mask_name
                    and belongs_elsewhere(name, mask_name[0], inputs, taken)
                ):
                    leaf.axes = []
                    self.passed_over.append(name)
                leaf.container, leaf.without_padding = container, self._without_padding(leaf.tensor)
                if name not in (*fixed, *mask_name) and not name.endswith("mask"):
                    leaf.fillers = self._find_fillers(leaf)
            self._leaves.append(leaf)

    def covered(self, mask: str) -> dict[str, list[int]]:
        """The padded axes of each input."""
        inputs = [leaf for leaf in self._leaves if isinstance(leaf, _Input) and leaf.name != mask]
        return {leaf.name: leaf.axes for leaf in inputs}

    def _is_lengths(self, value: Any) -> bool:
        """Whether it is a Python list of lengths, of which each sample must get its own."""
        if type(value) not in (list, tuple) or not all(type(v) in (int, float) for v in value):
            return False
        is_relative = self._without_padding(torch.tensor(value)) is not None
        return is_relative or list(value) == self._counts.tolist()

    def _without_padding(self, tensor: Tensor) -> int | None:
        """1 for lengths as fractions of the padded one, and 0 for amounts of padding."""
        if tensor.shape not in ((self.size,), (self.size, 1)) or tensor.is_complex():
            return None
        values, length = tensor.cpu().flatten().double(), self._lengths[0]
        if torch.equal(values, self._counts.double()):
            return None
        if tensor.is_floating_point():
            slack = max(0.5 / length, 0.005)  # such as 0.33 for a third
            return 1 if ((values - self._counts / length).abs() <= slack).all() else None
        is_amount = tensor.dtype != torch.bool and (values == length - self._counts).all()
        return 0 if is_amount else None

    def _describe(self, name: str, tensor: Tensor, told: int | Sequence[int] | None) -> _Input:
        shape, lengths = list(tensor.shape), self._lengths
        if told is not None:
            listed = [told] if isinstance(told, int) else list(told)
            if not all(
                -len(shape) <= axis < len(shape) and shape[axis] == lengths[number % len(lengths)]
                for number, axis in enumerate(listed)
            ):
                raise ValueError(
                    f"padded_axes[{name!r}] must name axes of the mask's size {lengths}, "
                    f"got {told} for shape {shape}."
                )
            axes = [axis % len(shape) for axis in listed]
            free = [axis for axis in range(len(shape)) if axis not in axes][:1]
            return _Input(
                name, tensor, next((a for a in free if shape[a] == self.size), None), axes
            )

        batch_axis = 0 if shape[:1] == [self.size] else None
        if batch_axis is None and shape[:2] == [*lengths, self.size]:
            batch_axis = 1
        runs = [list(range(a, a + len(lengths))) for a in first_axes(shape, lengths, [batch_axis])]
        if len(runs) > 1 and lengths != [1]:
            raise ValueError(
                f"Input {name!r} of shape {shape} has several axes of the padded size {lengths}. "
                f"Say which are padded, as in padded_axes={{{name!r}: {runs[0]}}}, or "
                f"{runs[0] + runs[1]} for pairs."
            )
        if not runs and batch_axis == 0 and shape[1:2] == lengths[:1]:  # times, beside [B, L, C]
            runs = [[1]]
        return _Input(name, tensor, batch_axis, runs[0] if runs else [])

    def _find_fillers(self, source: _Input) -> Tensor | None:
        """Values that are valid for this input, because its included positions hold them."""
        if not source.axes or source.tensor.dtype == torch.bool or source.tensor.is_complex():
            return None
        if counts_the_padding(source.name, source.tensor):
            return None
        found, is_the_mask = [], True
        for sample, region in self.regions.items():
            values = source.of_sample(sample)
            included = source.included(region).expand_as(values)
            is_the_mask &= torch.equal(values, included.to(values.dtype))
            if values.is_floating_point():
                finite = values[included & values.isfinite()]
                found += [torch.stack(torch.aminmax(finite))] if len(finite) else []
            elif (values[~included] < 0).any():  # a marker such as the label -100
                return None
            else:
                found.append(values[included].unique())
        if is_the_mask or not found:
            return None
        fillers = torch.cat(found).unique()
        if not fillers.is_floating_point():
            return fillers
        return fillers[[0, -1]] if len(fillers) > 1 else torch.cat([fillers, 2 * fillers + 1])

    def samples(self) -> list["Sample"]:
        """Each sample that has included positions."""
        return [Sample(*item, self._leaves, self._structure) for item in self.regions.items()]

    def whole(self, is_refilled: bool) -> dict[str, Any]:
        """The model's keyword arguments for all samples together."""

        def build(source: _Input) -> Any:
            values = source.tensor
            if source.fillers is not None and source.batch_axis is not None:
                regions = [self.regions.get(sample) for sample in range(self.size)]
                rows = [_finite(source, *item) for item in enumerate(regions)]
                for sample, region in self.regions.items() if is_refilled else ():
                    rows[sample] = _redraw(source, rows[sample], sample, region, True)
                values = torch.cat(rows, source.batch_axis)
            return source.as_given(values)

        leaves = [build(leaf) if isinstance(leaf, _Input) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def rows(
        self, sample: int, shapes: Mapping[Key, torch.Size], key: Key, tensor: Tensor
    ) -> Iterator[Tensor]:
        """What may be a sample's part of an activation. `shapes` are those of that sample alone."""
        if (alone := shapes.get(key)) is None:
            return
        if tensor.ndim == len(alone) + 1 and len(tensor) == self.size:  # squeezed when alone
            yield tensor[sample]
        if tensor.ndim != len(alone):
            return
        axes = [a for a, size in enumerate(alone) if size and tensor.shape[a] == size * self.size]
        plain = [axis for axis in axes if alone[axis] == 1]
        if len(plain) > 1:  # each sample against each other
            yield tensor[
                tuple(
                    slice(sample, sample + 1) if a in plain else slice(None)
                    for a in range(tensor.ndim)
                )
            ]
        for axis in plain or axes:  # perhaps merged with heads or positions, in either order
            yield tensor.unflatten(axis, (self.size, -1)).select(axis, sample)
            if not plain:
                yield tensor.unflatten(axis, (-1, self.size)).select(axis + 1, sample)
        counts = self._included.flatten(1).sum(1)
        if not plain and alone[:1] == (counts[sample],) and len(tensor) == counts.sum():
            yield tensor.split(counts.tolist())[sample]  # x[mask]
            owners = self._included.flatten(1).T.nonzero()[:, 1]
            yield tensor[owners == sample]  # packed for an RNN


def _included(given: Any, means: MaskMeans, inputs: Mapping[str, Any], told: PaddedAxes) -> Tensor:
    if not extents.is_numbers(means):
        check_tensor("mask", given)
        return extents.included("mask", given.detach().cpu(), means)
    sizes = [
        inputs[name].shape[axes if isinstance(axes, int) else axes[0]]
        for name, axes in told.items()
        if axes != ()
    ]
    if means == "fractions":  # of axis 1 of the first input, as in SpeechBrain
        sizes = sizes or [x.shape[1] for x in inputs.values() if getattr(x, "ndim", 0) > 1]
        return lengths_to_mask(
            extents.read_numbers("mask", given, means, sizes[0]).lengths, sizes[0]
        )
    lengths = torch.as_tensor(given).cpu()
    longest = int(lengths.max())
    found = {
        size
        for x in inputs.values()
        if isinstance(x, Tensor)
        for size in x.shape[1:]
        if size >= longest
    }
    sizes = sizes or ([longest] if longest in found else sorted(found))
    if len(set(sizes)) != 1:
        raise ValueError(
            f"With lengths up to {longest}, the padded size could be any of {sizes}. Name the "
            "padded axis, as in padded_axes={'x': 1}."
        )
    return lengths_to_mask(lengths, sizes[0])


def _finite(source: _Input, sample: int, region: Region | None) -> Tensor:
    """A sample's values without NaN in the padding, which has a probe of its own."""
    values = source.of_sample(sample)
    if source.fillers is None or not values.is_floating_point():
        return values
    return values.where(values.isfinite() | (source.included(region) if region else False), 0)


def _redraw(source: _Input, values: Tensor, seed: int, region: Region, is_padding: bool) -> Tensor:
    """Other valid values, in the padding or else at the included positions."""
    if (fillers := source.fillers) is None:
        return values
    generator = torch.Generator().manual_seed(seed)
    draw = torch.randint(len(fillers), values.shape, generator=generator, device="cpu")
    draw = draw.to(values.device)
    draw = (draw + (fillers[draw] == values)) % len(fillers)  # never the old value
    return values.where(source.included(region) == is_padding, fillers[draw])


@dataclass
class Sample:
    """One sample as a batch of its own. Each method gives the model's keyword arguments."""

    number: int
    region: Region
    leaves: list[Any]
    structure: Any  # of the leaves, as pytree gives it

    def _build(self, change: Callable[[_Input, Tensor], Tensor]) -> dict[str, Any]:
        def build(source: _Input) -> Any:
            return source.as_given(change(source, _finite(source, self.number, self.region)))

        leaves = [build(leaf) if isinstance(leaf, _Input) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def _varied(self) -> list[_Input]:
        return [
            leaf for leaf in self.leaves if isinstance(leaf, _Input) and leaf.fillers is not None
        ]

    @property
    def has_content(self) -> bool:
        return bool(self._varied())

    @property
    def has_floats(self) -> bool:
        return any(source.tensor.is_floating_point() for source in self._varied())

    def padded(self) -> dict[str, Any]:
        return self._build(lambda _, values: values)

    def croppings(self) -> list["Sample"]:
        """Itself if it can be cropped, then with one axis alone: another may be the channels."""
        axes, mask = self.region.cropped, self.region.mask
        singly = [Region(mask, kept={*axes} - {axis}) for axis in axes if len(axes) > 1]
        return [self] * bool(axes) + [replace(self, region=region) for region in singly]

    def _crop(self, source: _Input, values: Tensor) -> Tensor:
        if source.without_padding is not None and 0 in self.region.cropped:
            return torch.full_like(values, source.without_padding)
        if source.axes and counts_the_padding(source.name, values):
            values = values - self.region.lines[0].start
        for number, axis in enumerate(source.axes):
            line = self.region.lines[number % len(self.region.lines)]
            values = values.narrow(axis, line.start, line.span)
        return values

    def unpadded(self) -> dict[str, Any]:
        return self._build(self._crop)

    def refilled(self) -> dict[str, Any]:
        return self._build(
            lambda source, values: _redraw(source, values, self.number, self.region, True)
        )

    def altered(self, is_cropped: bool) -> dict[str, Any]:
        """With other values at the included positions."""

        def alter(source: _Input, values: Tensor) -> Tensor:
            if source.name != POSITIONS:
                values = _redraw(source, values, self.number, self.region, False)
            return self._crop(source, values) if is_cropped else values

        return self._build(alter)

    def with_nan(self) -> dict[str, Any]:
        def poison(source: _Input, values: Tensor) -> Tensor:
            if source.fillers is None or not values.is_floating_point():
                return values
            return values.where(source.included(self.region), torch.nan)

        return self._build(poison)

    def with_gradients(self) -> dict[str, Any]:
        def track(source: _Input, values: Tensor) -> Tensor:
            return values.clone().requires_grad_(
                source.fillers is not None and values.is_floating_point()
            )

        return self._build(track)
