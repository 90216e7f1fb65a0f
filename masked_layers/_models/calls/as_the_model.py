"""Results of single samples in the form that the model gives a batch: its axes and widths."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .extents import Extent
from .moves import placed, resized
from .samples import Samples


def with_rank(shape: Sequence[int], like: Sequence[int]) -> list[int]:
    """Undoes a `squeeze` of a length of 1."""
    sizes = list(shape)
    if len(sizes) == len(like):
        return sizes
    return [sizes.pop(0) if sizes[:1] == [size] else 1 for size in like]


class Joined(NamedTuple):
    """Each sample lies at position 0 of the padded axes, with zeros after it."""

    tensor: Tensor
    axis: int  # of the samples
    lengths: dict[int, list[int]]  # for each axis that is padded, by row


def join(
    parts: Mapping[int, Tensor], count: int, axis: int, shape: Sequence[int], like: Tensor
) -> Joined:
    """`shape` is that of one padded sample. Rows that have no part are empty."""
    rows = []
    for row in range(count):
        x = parts[row] if row in parts else like.new_zeros(shape)
        for number, size in enumerate(shape):
            x = resized(x, number, size)
        rows.append(x)
    lengths = {
        number: [parts[row].shape[number] if row in parts else 0 for row in range(count)]
        for number, size in enumerate(shape)
        if any(part.shape[number] != size for part in parts.values())
    }
    y = torch.cat(rows, axis) if rows else like.new_zeros(shape).narrow(axis, 0, 0)
    return Joined(y, axis, lengths)


def batch_axis(shape: Sequence[int], twice: Sequence[int] | None) -> int | None:
    """Returns where the samples lie, from the shapes for one sample and for two copies of it."""
    twice = twice if twice is not None and len(twice) == len(shape) else None  # after a squeeze
    grown = [axis for axis, size in enumerate(twice or ()) if size != shape[axis]]
    return next(iter(grown or [axis for axis, size in enumerate(shape) if size == 1]), None)


def _join_at(
    parts: Mapping[int, Tensor], count: int, axis: int | None, widths: Sequence[int]
) -> Joined:
    """Without an `axis` for the samples, a first one is added. `widths` may be unknown."""
    like = max(parts.values(), key=lambda part: part.ndim)
    parts = {row: x.reshape(with_rank(x.shape, like.shape)) for row, x in parts.items()}
    if axis is None:
        parts, axis, widths = {row: x[None] for row, x in parts.items()}, 0, [1, *widths]
    shape = [max(own) for own in zip(*(part.shape for part in parts.values()), strict=True)]
    if len(widths) == len(shape):
        shape = list(map(max, shape, widths))
    return join(parts, count, axis, shape, like)


def extent_like(
    each: Sequence[int], width: int, number: int, extents: Sequence[Extent], scale: Any = 1
) -> Extent:
    """Returns where samples of these sizes lie in an output's `number`-th padded axis.

    The axis has `scale` positions for each of the input's.
    """
    same = [extent for extent in extents if (extent.lengths, extent.width) == (tuple(each), width)]
    like = same[0] if same else extents[number % len(extents)]
    starts = [like.start_of(row, size, width, scale) for row, size in enumerate(each)]
    return Extent(tuple(each), width, tuple(starts) if any(starts) else ())


def _as_given(
    y: Tensor, batch: int, lengths: Mapping[int, Sequence[int]], extents: Sequence[Extent]
) -> Tensor:
    """Moves each sample to the side that the caller has padded it on."""
    if not any(extent.starts for extent in extents):
        return y
    y = y.unflatten(batch, (len(extents[0].lengths), -1)).movedim(batch, 0)
    for number, (axis, each) in enumerate(lengths.items()):
        y = placed(y, axis + 1, extent_like(each, y.shape[axis + 1], number, extents))
    return y.movedim(0, batch).flatten(batch, batch + 1)


def as_the_batch(
    samples: Samples, parts: Mapping[int, Tensor], axis: int | None, widths: Sequence[int] | None
) -> Tensor:
    """Joins each row's output along `axis`. `widths` is its shape at the padded width, if known."""
    if (documents := samples.terms.documents) is not None:
        like = max(parts.values(), key=lambda part: part.ndim).shape
        each = [parts[row].reshape(with_rank(parts[row].shape, like)) for row in sorted(parts)]
        if (along := documents.axis_of([x.shape for x in each], widths)) is not None:
            y = documents.laid_out(torch.cat(each, along), along)
            return y if axis is None else y.movedim(0, axis).flatten(axis, axis + 1)
    return _as_given(*_join_at(parts, samples.count, axis, widths or ()), samples.extents)
