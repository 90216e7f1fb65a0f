"""The loop's results in the form that the model gives a batch: its axes, widths and scalars."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..loop.each import Joined, join, with_rank
from ..loop.habits import Habits
from ..trust.reach import Reach
from ..trust.rehearsal import rehearsal
from .extents import Extent
from .moves import placed
from .trees import leaves_of, mapped, tensors_in

Shapes = list[torch.Size | None]


class TogetherError(Exception):
    """The model's result for a batch is not its results for the samples, side by side."""


def shapes_from(run: Callable[[], Any], count: int, habits: Habits) -> Shapes:
    """Of the tensors that a run returns, which leaves no trace. Each is None if it fails."""
    reach = Reach(known=habits.effects)
    reach.takes_modes = habits.takes_modes
    with suppress(Exception), torch.no_grad(), rehearsal(reach):
        shapes: Shapes = [y.shape for y in tensors_in(run())]
        if len(shapes) == count:
            return shapes
    return [None] * count


def are_batch_first(shapes: Sequence[Any]) -> bool:
    """For the outputs of one sample: whether no other axis could be the batch."""
    return all(own[:1] == (1,) and own[1:2] != (1,) for own in shapes)


def doubled_shapes(shapes: Sequence[Any], run_twice: Callable[[], Any], habits: Habits) -> Shapes:
    """Two copies of a sample show which axis is the batch."""
    if are_batch_first([own for number, own in enumerate(shapes) if number not in habits.losses]):
        return [None] * len(shapes)
    return shapes_from(run_twice, len(shapes), habits)


def batch_axis(own: Sequence[int], twice: Sequence[int] | None) -> int | None:
    if twice is not None and len(twice) != len(own):
        return None
    grown = [axis for axis, size in enumerate(twice or ()) if size != own[axis]]
    return next(iter(grown or [axis for axis, size in enumerate(own) if size == 1]), None)


def join_at(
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


def join_results(
    results: Mapping[int, Any],
    count: int,
    probe: Callable[..., Any],
    is_wider: bool,
    habits: Habits,
    finish: Callable[[Joined], Tensor],
    is_asked: bool,
) -> Any:
    """Only where the user has asked for the loop is a loss the mean of the samples' own.

    `probe` runs the first sample in `copies`, or if not `is_cropped` at the batch's width.
    """
    leaves = [leaves_of(result) for result in results.values()]
    if len({len(own) for own in leaves}) > 1:
        raise ValueError(
            "mask_model cannot join what the model returns for each sample, since the number of "
            "tensors differs. Run a module alone that returns a fixed number."
        )
    shapes = [y.shape for y in leaves[0] if isinstance(y, Tensor)]
    doubled = doubled_shapes(shapes, lambda: probe(copies=2), habits)
    padded: Shapes = [None] * len(shapes)
    if is_wider:
        padded = shapes_from(lambda: probe(is_cropped=False), len(shapes), habits)
    joined, forms = [], enumerate(zip(doubled, padded, strict=True))
    for parts in zip(*leaves, strict=True):
        if not isinstance(own := parts[0], Tensor):
            joined.append(own if len(set(parts)) == 1 else list(parts))
            continue
        number, (twice, widths) = next(forms)
        if number in habits.losses and not twice:
            stacked = torch.stack(parts)
            joined.append(stacked.mean() if own.is_floating_point() else stacked.sum())
        elif (
            twice == own.shape
            and number not in habits.scalars
            and all(torch.equal(own, part) for part in parts)
        ):
            joined.append(own)  # it has nothing to do with the batch
        elif not is_asked and sum(map(operator.ne, twice or (), own.shape)) > 1:
            raise TogetherError("an output holds each sample against each other")
        else:
            axis = batch_axis(own.shape, twice)
            axis = 0 if axis is None and count == 1 and own.ndim else axis
            by_row = dict(zip(results, parts, strict=True))
            joined.append(finish(join_at(by_row, count, axis, widths or ())))
    remaining = iter(joined)
    return mapped(lambda _: next(remaining), next(iter(results.values())))


def as_given(
    y: Tensor, batch: int, lengths: Mapping[int, Sequence[int]], extents: Sequence[Extent]
) -> Tensor:
    """With each sample on the side that the caller has padded it on."""
    if not any(extent.starts for extent in extents):
        return y
    y = y.unflatten(batch, (len(extents[0].lengths), -1)).movedim(batch, 0)
    for number, (axis, each) in enumerate(lengths.items()):
        width = y.shape[axis + 1]
        own = [e for e in extents if (e.lengths, e.width) == (tuple(each), width)]
        like = own[0] if own else extents[number % len(extents)]
        starts = [like.start_of(row, size, width) for row, size in enumerate(each)]
        y = placed(y, axis + 1, Extent(tuple(each), width, tuple(starts) if any(starts) else ()))
    return y.movedim(0, batch).flatten(batch, batch + 1)
