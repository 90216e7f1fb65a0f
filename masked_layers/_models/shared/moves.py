"""Moving the samples of a batch along a padded axis."""

import torch
from torch import Tensor

from ..._core.transfers import send
from .extents import Extent
from .sliding.spans import positions, take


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
