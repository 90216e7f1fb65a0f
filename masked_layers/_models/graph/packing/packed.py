"""What a packed program calls: moving between a padded batch, packed rows and single samples.

Packed, a tensor has the shape of one sample, with all samples end to end along its first padded
axis. Its other padded axes have size 1, so a row is a token, or a pair of residues.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.runtime import assume, with_any_size
from ...._core.transfers import send
from ...._functional.boxes import place
from ...._functional.rows import Rows


class Each(list[Any]):
    """One value for each sample."""


def _included(counts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
    """`[N, *widths]`, for each axis's sizes `[N]`."""
    mask: Any = None
    for axis, (own, width) in enumerate(zip(counts, widths, strict=True)):
        line = torch.arange(width, device=own.device) < own.reshape(-1, *[1] * (axis + 1))
        mask = line if mask is None else mask.unsqueeze(-1) & line
    return mask


class Packing:
    """The samples' sizes along some axes, which the host knows."""

    def __init__(
        self, sizes: tuple[tuple[int, ...], ...], widths: tuple[int, ...], device: torch.device
    ) -> None:
        self.shapes = list(zip(*sizes, strict=True))
        self.counts = Each(map(math.prod, self.shapes))
        self.total, self.shape = sum(self.counts), (len(self.counts), *widths)
        self._sizes, self._device = sizes, device

    def _mask(self) -> Tensor:
        return _included(torch.tensor(self._sizes, device="cpu").unbind(), self.shape[1:])

    @functools.cached_property
    def rows(self) -> Rows:
        with torch.inference_mode(False):  # a later call may need them for its backward
            return Rows.of(self._mask(), self._device)

    @functools.cached_property
    def places(self) -> list[Tensor]:
        """Each row's sample, and its position along each axis."""
        with torch.inference_mode(False):
            return list(send(self._mask().nonzero().mT.contiguous(), self._device))

    @functools.cached_property
    def starts(self) -> Tensor:
        """Of each sample's rows, and the end of the last."""
        with torch.inference_mode(False):
            starts = torch.tensor([0, *self.counts], device="cpu").cumsum(0, dtype=torch.int32)
            return send(starts, self._device)


_packing = functools.lru_cache(64)(Packing)


def packing(sizes: Sequence[Tensor], widths: Sequence[int], device: torch.device) -> Packing:
    return _packing(tuple([tuple(own.tolist()) for own in sizes]), tuple(widths), device)


class TracedPacking(NamedTuple):
    """As `Packing`, but all in tensors, so that one compiled graph serves all lengths."""

    rows: "_TracedRows"
    places: list[Tensor]
    mask: Tensor

    @property
    def total(self) -> int:
        return self.rows.included.shape[0]

    @property
    def shape(self) -> Sequence[int]:
        return self.mask.shape


class _TracedRows(NamedTuple):
    """Unpacked, the padding repeats the row before it, which spares a fill."""

    included: Tensor
    sources: Tensor
    is_included: Tensor

    def pack(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x.index_select(0, self.included)
        return _Gather.apply(x, self.included, self.sources, self.is_included)

    def unpack(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x.index_select(0, self.sources)
        return _Gather.apply(x, self.sources, self.included, None)


class _Gather(torch.autograd.Function):
    """Its gradient is a gather too, since that is 0 in the padding. torch's own would add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, is_read: Tensor | None) -> Tensor:
        ctx.save_for_backward(back, is_read)
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        back, is_read = ctx.saved_tensors
        grad = grad.index_select(0, back)
        if is_read is not None:
            grad = grad.where(is_read.reshape(-1, *[1] * (grad.ndim - 1)), 0)
        return grad, None, None, None


def traced_packing(sizes: Sequence[Tensor], widths: Sequence[int]) -> TracedPacking:
    """No size may be 0. The number of rows depends on values, so an accelerator waits."""
    mask = _included(sizes, widths)
    flat, found = mask.flatten(), mask.nonzero()
    assume(found.shape[0] >= 1)
    places = [found[:, axis].contiguous() for axis in range(mask.ndim)]
    included = places[0]
    for own, width in zip(places[1:], widths, strict=True):
        included = included * width + own
    return TracedPacking(_TracedRows(included, flat.cumsum(0) - 1, flat), places, mask)


def for_a_compiler(
    sizes: list[list[int]], widths: list[int], device: torch.device
) -> TracedPacking:
    """Made on the host, so that nothing waits."""

    def sent(x: Tensor) -> Tensor:
        return with_any_size(send(x, device))

    on_host = traced_packing(torch.tensor(sizes, device="cpu").unbind(), widths)
    rows = _TracedRows(*map(sent, on_host.rows))
    return TracedPacking(rows, list(map(sent, on_host.places)), send(on_host.mask, device))


def _as_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)


def _as_a_sample(rows: Tensor, axes: Sequence[int]) -> Tensor:
    for _ in axes[1:]:
        rows = rows.unsqueeze(1)
    return rows.movedim(list(range(len(axes))), axes)


def pack(x: Tensor, axes: Sequence[int], packing: Any) -> Tensor:
    return _as_a_sample(packing.rows.pack(_as_rows(x, [0, *[axis + 1 for axis in axes]])), axes)


def unpack(x: Tensor, axes: Sequence[int], packing: Any) -> Tensor:
    rows = packing.rows.unpack(_as_rows(x, axes)).unflatten(0, packing.shape)
    return rows.movedim(list(range(1, len(axes) + 1)), [axis + 1 for axis in axes])


# For an axis that has only axes of size 1 before it. ONNX Runtime would copy to move those.
def pack_leading(x: Tensor, axes: Sequence[int], packing: Any) -> Tensor:
    return packing.rows.pack(x.flatten(0, axes[0] + 1))[(None,) * axes[0]]


def unpack_leading(x: Tensor, axes: Sequence[int], packing: Any) -> Tensor:
    count, width = packing.shape
    return packing.rows.unpack(x.flatten(0, axes[0])).unflatten(0, (count, *[1] * axes[0], width))


def spread(x: Tensor, axes: Sequence[int], own: Sequence[int], packing: Any) -> Tensor:
    """Rows from data `[N, ...]` that varies along the `own` of `[samples, *axes]` only."""
    every = [0, *[axis + 1 for axis in axes]]
    index = packing.places[own[0]]
    for number in own[1:]:
        index = index * x.shape[every[number]] + packing.places[number]
    return _as_a_sample(_as_rows(x, every).index_select(0, index), axes)


def join(parts: Sequence[Tensor], axes: Sequence[int]) -> Tensor:
    """In the order that their axes have in memory."""
    x, axis = max(parts, key=Tensor.numel), axes[0]
    strides = zip(x.shape, x.stride(), strict=True)
    if len(axes) == 1 and any(n > 1 and step > x.stride(axis) for n, step in strides):
        return torch.cat(list(parts), axis)
    if len(axes) == 1:
        return torch.cat([part.transpose(0, axis) for part in parts]).transpose(0, axis)
    return _as_a_sample(torch.cat([_as_rows(part, axes) for part in parts]), axes)


def split(x: Tensor, axes: Sequence[int], packing: Packing) -> Each:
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
