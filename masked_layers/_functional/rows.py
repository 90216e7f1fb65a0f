"""Running a network on the included rows only."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.memory import select_rows
from .._core.transfers import send


class Rows(NamedTuple):
    """Which rows of a matrix are included."""

    included: Tensor
    excluded: Tensor
    sources: Tensor  # for each row, its place among the included ones

    @classmethod
    def of(cls, mask: Tensor, device: torch.device) -> "Rows":
        """This reads the mask, so an accelerator waits unless the mask is on the CPU."""
        flat = mask.cpu().flatten()
        parts = flat.nonzero()[:, 0], (~flat).nonzero()[:, 0], (flat.cumsum(0) - 1).clamp_min(0)
        return cls(*[send(part, device) for part in parts])

    def pack(self, x: Tensor) -> Tensor:
        return _Pack.apply(x, self)

    def unpack(self, packed: Tensor) -> Tensor:
        """With zeros in the excluded rows."""
        return _Unpack.apply(packed, self)


# Each is the other's gradient. Both copy whole rows, where torch's own gradients go entry by entry.
class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return x.index_select(0, rows.included)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.rows.unpack(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.rows.pack(tangent)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        if not len(packed):
            return packed.new_zeros(len(rows.sources), *packed.shape[1:])
        return select_rows(packed.contiguous(), rows.sources).index_fill_(0, rows.excluded, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.rows.pack(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.rows.unpack(tangent)


def map_rows(function: Callable[..., Tensor], mask: Tensor, *tensors: Tensor) -> Tensor:
    """Apply `function` to the included rows only, and give the others 0.

    `mask` has the tensors' leading shape. This reads its values, so an accelerator waits.
    """
    included = mask.flatten().nonzero().squeeze(1)
    if included.shape[0] == mask.numel():
        return function(*tensors)
    packed = function(*(t.flatten(0, mask.ndim - 1).index_select(0, included) for t in tensors))
    result = packed.new_zeros((mask.numel(), *packed.shape[1:])).index_put_((included,), packed)
    return result.view(mask.shape + result.shape[1:])
