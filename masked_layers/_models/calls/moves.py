"""Moving the samples of a batch along a padded axis."""

import torch
from torch import Tensor

from ..._core.transfers import send
from .extents import Extent


def kept(x: Tensor, mask: Tensor) -> Tensor:
    """With zeros elsewhere. ONNX Runtime cannot choose between bools."""
    return x & mask if x.dtype == torch.bool else x.where(mask, x.new_zeros(()))


def moved(x: Tensor, axis: int, offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Position `i` of each sample gets what lay at `i` plus its offset. Also where anything lay."""
    places, size = torch.arange(width, device=x.device) + offsets[:, None], x.shape[axis]
    is_inside = (places >= 0) & (places < size)
    rows = places * is_inside + torch.arange(x.shape[0], device=x.device)[:, None] * size
    y = x.movedim(axis, 1).flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return y.movedim(1, axis), is_inside.reshape(*rows.shape, *[1] * (x.ndim - 2)).movedim(1, axis)


def shifted(x: Tensor, axis: int, offsets: Tensor, width: int) -> Tensor:
    """As `moved`, with zeros where nothing lay."""
    return kept(*moved(x, axis, offsets, width))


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
