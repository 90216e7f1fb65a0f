"""Which entries become packed rows: as the host knows it, and as a tracer does."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.runtime import assume, with_any_size
from ...._core.transfers import send
from ...._functional.rows import Rows


def _included(counts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
    """`[N, *widths]`, for each axis's sizes `[N]`."""
    mask: Any = None
    for axis, (own, width) in enumerate(zip(counts, widths, strict=True)):
        line = torch.arange(width, device=own.device) < own.reshape(-1, *[1] * (axis + 1))
        mask = line if mask is None else mask.unsqueeze(-1) & line
    return mask


class _AllRows:
    """As `Rows`, where there is no padding."""

    def pack(self, x: Tensor) -> Tensor:
        return x

    unpack = pack


class Packing:
    """The samples' sizes along some axes, which the host knows."""

    def __init__(
        self, sizes: tuple[tuple[int, ...], ...], widths: tuple[int, ...], device: torch.device
    ) -> None:
        self.shapes = list(zip(*sizes, strict=True))
        self.counts = list(map(math.prod, self.shapes))
        self.total, self.shape = sum(self.counts), (len(self.counts), *widths)
        self._sizes, self._device = sizes, device

    def mask(self) -> Tensor:
        return _included(torch.tensor(self._sizes, device="cpu").unbind(), self.shape[1:])

    @functools.cached_property
    def rows(self) -> "Rows | _AllRows":
        if self.total == math.prod(self.shape):
            return _AllRows()
        with torch.inference_mode(False):  # a later call may need them for its backward
            return Rows.of(self.mask(), self._device)

    @functools.cached_property
    def places(self) -> list[Tensor]:
        """Each row's sample, and its position along each axis."""
        with torch.inference_mode(False):
            return list(send(self.mask().nonzero().mT.contiguous(), self._device))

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
