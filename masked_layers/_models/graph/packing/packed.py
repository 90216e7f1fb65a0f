"""What a packed program calls: moving between a padded batch, packed rows and single samples.

Packed, a tensor has the shape of one sample, with all samples end to end along its first padded
axis. Its other padded axes have size 1, so a row is a token, or a pair of residues.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core.runtime import is_eager
from ...._functional.boxes import place
from .packings import Packing


class Each(list[Any]):
    """One value for each sample."""


def _as_rows(x: Tensor, axes: list[int]) -> Tensor:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)


def _as_a_sample(rows: Tensor, axes: list[int]) -> Tensor:
    for _ in axes[1:]:
        rows = rows.unsqueeze(1)
    return rows.movedim(list(range(len(axes))), axes)


def pack(x: Tensor, axes: list[int], packing: Any) -> Tensor:
    return _as_a_sample(packing.rows.pack(_as_rows(x, [0, *[axis + 1 for axis in axes]])), axes)


def unpack(x: Tensor, axes: list[int], packing: Any) -> Tensor:
    rows = packing.rows.unpack(_as_rows(x, axes)).unflatten(0, packing.shape)
    return rows.movedim(list(range(1, len(axes) + 1)), [axis + 1 for axis in axes])


# For an axis that has only axes of size 1 before it. ONNX Runtime would copy to move those.
def pack_leading(x: Tensor, axes: list[int], packing: Any) -> Tensor:
    return packing.rows.pack(x.flatten(0, axes[0] + 1))[(None,) * axes[0]]


def unpack_leading(x: Tensor, axes: list[int], packing: Any) -> Tensor:
    count, width = packing.shape
    return packing.rows.unpack(x.flatten(0, axes[0])).unflatten(0, (count, *[1] * axes[0], width))


def spread(x: Tensor, axes: list[int], own: Sequence[int], packing: Any) -> Tensor:
    """Rows from data `[N, ...]` that varies along the `own` of `[samples, *axes]` only."""
    every = [0, *[axis + 1 for axis in axes]]
    index = packing.places[own[0]]
    for number in own[1:]:
        index = index * x.shape[every[number]] + packing.places[number]
    return _as_a_sample(_as_rows(x, every).index_select(0, index), axes)


def join(parts: Sequence[Tensor], axes: list[int]) -> Tensor:
    """In the order that their axes have in memory."""
    x, axis = max(parts, key=Tensor.numel), axes[0]
    strides = zip(x.shape, x.stride(), strict=True)
    if len(axes) == 1 and any(n > 1 and step > x.stride(axis) for n, step in strides):
        return torch.cat(list(parts), axis)
    if len(axes) == 1:
        return torch.cat([part.transpose(0, axis) for part in parts]).transpose(0, axis)
    return _as_a_sample(torch.cat([_as_rows(part, axes) for part in parts]), axes)


def split(x: Tensor, axes: list[int], packing: Packing) -> Each:
    if len(axes) == 1:
        return Each(x.split_with_sizes(packing.counts, axes[0]))
    pairs = zip(_as_rows(x, axes).split_with_sizes(packing.counts), packing.shapes, strict=True)
    return Each(
        [rows.unflatten(0, own).movedim(list(range(len(axes))), axes) for rows, own in pairs]
    )


def cut(x: Tensor, count: int | None, sizes: dict[int, Packing]) -> Each:
    """From padded data, or with a `count` from data that the samples share."""
    parts = Each(x.unbind() if count is None else [x] * count)
    for axis, own in sizes.items():
        parts = Each([part.narrow(axis, 0, n) for part, n in zip(parts, own.counts, strict=True)])
    return parts


def stack(parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return place(shape, [(row, *map(slice, x.shape)) for row, x in enumerate(parts)], parts)  # type: ignore[arg-type]


def column(results: Sequence[Any], number: int) -> Each:
    return Each([result[number] for result in results])


def _own(value: Any, row: int) -> Any:
    if isinstance(value, Each):
        return value[row]
    return [_own(part, row) for part in value] if isinstance(value, list) else value


def add_over(x: Tensor, other: Any, **options: Any) -> Tensor:
    """As `torch.add`, in the memory of an `x` that nothing else reads."""
    is_plain = is_eager() and type(x) is Tensor and type(other) is Tensor
    return x.add_(other, **options) if is_plain else x.add(other, **options)


def for_each(function: Callable[..., Any], count: int, args: Any, kwargs: Any) -> Each:
    columns = [
        own
        if isinstance(own, Each)
        else [_own(own, row) for row in range(count)]
        if isinstance(own, list)
        else [own] * count
        for own in args
    ]
    return Each([function(*own, **kwargs) for own in zip(*columns, strict=True)])
