"""Taking a padded batch apart into samples, and changing their padding."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._core.alignment import as_bool
from .region import Region

PaddedAxes = Mapping[str, int | Sequence[int]]


@dataclass
class _Input:
    """A tensor among the model's inputs."""

    name: str
    tensor: Tensor
    batch_axis: int | None
    axes: list[int]  # the padded ones, which cycle through the axes of the mask
    fillers: Tensor | None = None  # other valid content, or None if the padding must stay as it is

    def of_sample(self, sample: int) -> Tensor:
        return (
            self.tensor
            if self.batch_axis is None
            else self.tensor.narrow(self.batch_axis, sample, 1)
        )

    def included(self, region: Region) -> Tensor:
        result = self.tensor.new_ones([1] * self.tensor.ndim, dtype=torch.bool)
        for number, axis in enumerate(self.axes):
            line = region.lines[number % len(region.lines)].included.to(result.device)
            result = result & line.view([-1 if a == axis else 1 for a in range(result.ndim)])
        return result


class Batch:
    """The model's keyword arguments, and what is known of their padding."""

    def __init__(
        self,
        inputs: Mapping[str, Any],
        mask: str | Tensor,
        padded_axes: PaddedAxes,
        fixed: Collection[str],
    ) -> None:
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
        included = as_bool(given.cpu() if isinstance(given, Tensor) else given)
        if included.ndim < 2:
            raise ValueError(
                f"mask must be [batch, length, ...], got shape {list(included.shape)}. "
                "For one sample, give it and the inputs a batch axis."
            )
        self.device = given.device
        self.size = len(included)
        self._lengths = [size for size in included.shape[1:] if size != 1] or [1]
        self.regions = {
            sample: Region(row.reshape(self._lengths))
            for sample, row in enumerate(included)
            if row.any()
        }
        leaves, self._structure = pytree.tree_flatten_with_path(dict(inputs))
        self._leaves: list[Any] = []
        for path, leaf in leaves:
            if isinstance(leaf, Tensor):
                name = path[0].key  # type: ignore[attr-defined]
                leaf = self._describe(name, leaf.detach(), padded_axes.get(name))
                if name not in (*fixed, *mask_name) and not name.endswith("mask"):
                    leaf.fillers = self._find_fillers(leaf)
            self._leaves.append(leaf)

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
        runs = [list(range(start, start + len(lengths))) for start in range(len(shape))]
        runs = [
            run for run in runs if shape[run[0] : run[-1] + 1] == lengths and batch_axis not in run
        ]
        if len(runs) > 1 and lengths != [1]:
            raise ValueError(
                f"Input {name!r} of shape {shape} has several axes of the padded size {lengths}. "
                f"Say which are padded, as in padded_axes={{{name!r}: {runs[0]}}}, or "
                f"{runs[0] + runs[1]} for pairs."
            )
        return _Input(name, tensor, batch_axis, runs[0] if runs else [])

    def _find_fillers(self, source: _Input) -> Tensor | None:
        """Values that are valid for this input, because its included positions hold them."""
        if not source.axes or source.tensor.dtype == torch.bool or source.tensor.is_complex():
            return None
        found, is_a_mask = [], True
        for sample, region in self.regions.items():
            values = source.of_sample(sample)
            included = source.included(region).expand_as(values)
            is_a_mask &= torch.equal(values, included.to(values.dtype))
            if values.is_floating_point():
                finite = values[included & values.isfinite()]
                found += [torch.stack(torch.aminmax(finite))] if len(finite) else []
            elif (values[~included] < 0).any():  # a marker such as the label -100
                return None
            else:
                found.append(values[included].unique())
        if is_a_mask or not found:
            return None
        fillers = torch.cat(found).unique()
        if not fillers.is_floating_point():
            return fillers
        return fillers[[0, -1]] if len(fillers) > 1 else torch.cat([fillers, 2 * fillers + 1])

    def samples(self) -> Iterator["Sample"]:
        """Each sample that has both included positions and padding."""
        for number, region in self.regions.items():
            if region.has_padding:
                yield Sample(number, region, self._leaves, self._structure)


@dataclass
class Sample:
    """One sample as a batch of its own. Each method gives the model's keyword arguments."""

    number: int
    region: Region
    leaves: list[Any]
    structure: pytree.TreeSpec

    def _build(self, change: Callable[[_Input, Tensor], Tensor]) -> dict[str, Any]:
        def build(source: _Input) -> Tensor:
            values = source.of_sample(self.number)
            if source.fillers is not None and values.is_floating_point():
                # NaN padding has a probe of its own.
                values = values.where(source.included(self.region) | values.isfinite(), 0)
            return change(source, values)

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

    def unpadded(self) -> dict[str, Any]:
        def crop(source: _Input, values: Tensor) -> Tensor:
            for number, axis in enumerate(source.axes):
                line = self.region.lines[number % len(self.region.lines)]
                values = values.narrow(axis, line.start, line.span)
            return values

        return self._build(crop)

    def refilled(self) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(self.number)

        def refill(source: _Input, values: Tensor) -> Tensor:
            if (fillers := source.fillers) is None:
                return values
            draw = torch.randint(len(fillers), values.shape, generator=generator, device="cpu")
            draw = draw.to(values.device)
            draw = (draw + (fillers[draw] == values)) % len(fillers)  # never the old value
            return values.where(source.included(self.region), fillers[draw])

        return self._build(refill)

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
