"""Other batches of a call's samples, for the check: fewer of them, or with other padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import without_save_hooks
from ..calls.extents import Extent, is_numbers
from ..calls.inputs import Role
from ..calls.samples import Samples
from ..sliding.spans import positions


def _selected(x: Tensor, role: Role, rows: Sequence[int], count: int) -> Tensor:
    if role.batch is None or x.shape[role.batch] != count:
        return x
    return x.index_select(role.batch, torch.tensor(rows, device=x.device))


def _wider(x: Tensor, axis: int, extent: Extent, more: int, value: Any = None) -> Tensor:
    """On the side that is padded already, with `value` or else with what lies at that end."""
    end = x.narrow(axis, 0 if extent.is_left() else -1, 1).repeat_interleave(more, axis)
    end = end if value is None else torch.full_like(end, value)
    return torch.cat([end, x] if extent.is_left() else [x, end], axis)


def _mask_of(samples: Samples, name: str, rows: Sequence[int], more: int) -> Any:
    given, means, role = samples.given[name], samples.terms.means, samples.mask_role(name)
    if is_numbers(means):
        extent = samples.extents[samples.masks[name].extents[0]]
        each: list[Any] = [extent.lengths[row] for row in rows]
        each = each if means == "lengths" else [n / (extent.width + more) for n in each]
        return given.new_tensor(each) if isinstance(given, Tensor) else type(given)(each)
    mask, excluded = _selected(given.detach(), role, rows, samples.count), 0
    if means == "padding":  # which may be additive
        excluded = given.min().item() if given.is_floating_point() and given.min() < 0 else 1
    for axis, number in role.padded if more else ():
        mask = _wider(mask, axis, samples.extents[number], more, excluded)
    return mask


def some(samples: Samples, rows: Sequence[int], more: int = 0) -> Samples:
    """These samples, with `more` padding along each axis. Gradients flow back to `samples`."""
    tensors = []
    for x, role in zip(samples.tensors, samples.roles, strict=True):
        x = _selected(x, role, rows, samples.count)
        for axis, number in role.padded if more else ():
            x = _wider(x, axis, samples.extents[number], more)
        tensors.append(x.clone())  # the model may write to it
    masks = {name: _mask_of(samples, name, rows, more) for name in samples.masks}
    return samples.with_values(samples.filled(tensors, masks) | masks | samples.others(rows))


def few(samples: Samples, rows: Sequence[int], more: int = 0) -> Samples:
    """As `some`, but apart from the autograd graph of the call."""
    with without_save_hooks():
        return detached(some(detached(samples), rows, more))


def _with_tensors(samples: Samples, tensors: Sequence[Tensor]) -> Samples:
    return samples.with_values(samples.filled(tensors, samples.given))


def detached(samples: Samples) -> Samples:
    """With tensors at which a gradient ends."""
    tensors = [x.detach().requires_grad_(x.requires_grad) for x in samples.tensors]
    return _with_tensors(samples, tensors)


def _included(samples: Samples, x: Tensor, role: Role) -> Tensor:
    """With the holes."""
    kept = torch.ones([1] * x.ndim, dtype=torch.bool, device="cpu")
    column = [-1 if axis == role.batch else 1 for axis in range(x.ndim)]
    for axis, number in role.padded:
        extent = samples.extents[number]
        starts = torch.tensor(extent.starts or [0] * samples.count, device="cpu").view(column)
        steps = positions(extent.width, axis, kept) - starts
        kept = (
            kept & (steps >= 0) & (steps < torch.tensor(extent.lengths, device="cpu").view(column))
        )
    for mask in samples.masks.values():
        axes = [axis for axis, number in role.padded if number in mask.extents]
        if mask.holes is not None and len(axes) == len(mask.extents):
            holes = mask.holes[(..., *[None] * (x.ndim - mask.holes.ndim))]
            kept = kept & ~holes.movedim(tuple(range(len(axes) + 1)), (role.batch, *axes))  # type: ignore[arg-type]
    return kept.to(x.device)


def refilled(samples: Samples) -> Samples:
    """With other floats in the padding. They lie between 0 and 1, as a loss may demand."""
    tensors = []
    for x, role in zip(samples.tensors, samples.roles, strict=True):
        is_batch = role.batch is not None and x.shape[role.batch] == samples.count
        if is_batch and role.padded and x.is_floating_point():
            noise = torch.arange(x.numel(), device=x.device).float().sin() * 0.4 + 0.5
            x = x.where(_included(samples, x, role), noise.view(x.shape).to(x.dtype))
        tensors.append(x)
    return _with_tensors(samples, tensors)
