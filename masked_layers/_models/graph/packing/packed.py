"""What a packed program calls: moving between a padded batch, packed rows and single samples.

Packed, a tensor has the shape of one sample, with all samples end to end along its padded axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._functional.boxes import place
from ...._functional.rows import Rows


class Each(list[Any]):
    """One value for each sample."""


class Packing:
    """The samples' sizes along one axis."""

    def __init__(self, counts: tuple[int, ...], width: int, device: torch.device) -> None:
        self.counts, self.total, self._width, self._device = (
            Each(counts),
            sum(counts),
            width,
            device,
        )

    @functools.cached_property
    def rows(self) -> Rows:
        with torch.inference_mode(False):  # a later call may need them for its backward
            steps, counts = (
                torch.arange(self._width, device="cpu"),
                torch.tensor(self.counts, device="cpu"),
            )
            return Rows.of(steps < counts[:, None], self._device)

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each row's sample, and its position there."""
        with torch.inference_mode(False):
            return self.rows.included // self._width, self.rows.included % self._width


_packing = functools.lru_cache(64)(Packing)


def packing(counts: Tensor, width: int, device: torch.device) -> Packing:
    return _packing(tuple(counts.tolist()), width, device)


def pack(x: Tensor, axis: int, packing: Packing) -> Tensor:
    return packing.rows.pack(x.movedim(axis + 1, 1).flatten(0, 1)).movedim(0, axis)


def unpack(x: Tensor, axis: int, packing: Packing) -> Tensor:
    rows = packing.rows.unpack(x.movedim(axis, 0))
    return rows.unflatten(0, (len(packing.counts), -1)).movedim(1, axis + 1)


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """In the order that their axes have in memory."""
    x = max(parts, key=Tensor.numel)
    if any(n > 1 and step > x.stride(axis) for n, step in zip(x.shape, x.stride(), strict=True)):
        return torch.cat(list(parts), axis)
    return torch.cat([part.transpose(0, axis) for part in parts]).transpose(0, axis)


def split(x: Tensor, axis: int, packing: Packing) -> Each:
    return Each(x.split_with_sizes(packing.counts, axis))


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
