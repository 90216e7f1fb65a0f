"""Small batches made of a call's samples, for the check."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import without_save_hooks
from ..calls.extents import is_numbers
from ..calls.samples import Lengths, Samples


def witnesses(samples: Samples, rows: Sequence[int], most: int = 2) -> list[int]:
    """Returns the longest and the shortest of these samples, and others from between them."""
    order = samples.by_size(rows)
    ends = [order[0], order[-1]] if order else []
    return list(dict.fromkeys([*ends, *order]))[:most]


def _mask(
    samples: Samples, name: str, each: Sequence[Lengths], widths: Lengths, is_left: bool
) -> Any:
    given, means, mask = samples.given[name], samples.terms.means, samples.masks[name]
    if is_numbers(means):
        (number,) = mask.extents
        values = [n[number] if means == "lengths" else n[number] / widths[number] for n in each]
        return given.new_tensor(values) if isinstance(given, Tensor) else type(given)(values)
    included = samples.full_mask(name, widths, len(each)).bool().fill_(True)
    for axis, number in zip(mask.axes, mask.extents, strict=True):
        for row, lengths in enumerate(each):
            start = 0 if is_left else lengths[number]
            included[row].narrow(axis - 1, start, widths[number] - lengths[number]).fill_(False)
    if means == "included":
        return included.to(given.dtype)
    is_additive = given.is_floating_point() and given.min() < 0
    return torch.where(included, 0, given.min() if is_additive else 1).to(given.dtype)


def made_of(
    samples: Samples,
    rows: Sequence[int],
    each: Sequence[Lengths],
    more: int = 0,
    is_left: bool = False,
    cycles: bool = False,
) -> Samples:
    """Returns these samples at these lengths, with `more` padding along each axis.

    Its tensors are copies, at which a gradient ends.
    """
    widths = tuple(max(own) + more for own in zip(*each, strict=True))
    with torch.no_grad(), without_save_hooks():
        columns = zip(*[samples.cut(row, widths, cycles=cycles) for row in rows], strict=True)
        tensors = []
        for parts, role, like in zip(
            map(list, columns), samples.roles, samples.tensors, strict=True
        ):
            for axis, number in role.padded if is_left and role.batch is not None else ():
                shifts = [widths[number] - lengths[number] for lengths in each]
                parts = [x.roll(shift, axis) for x, shift in zip(parts, shifts, strict=True)]
            x = parts[0] if role.batch is None else torch.cat(parts, role.batch)
            tensors.append(x.requires_grad_(like.requires_grad))
    masks = {name: _mask(samples, name, each, widths, is_left) for name in samples.masks}
    return samples.with_values(
        samples.filled(tensors, masks) | masks | samples.others(rows), are_others=True
    )
