"""Running one call within a followed pass on each sample, with its padding cut off."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls.as_the_model import join_at
from ..calls.trees import leaves_of, mapped
from ..loop.each import Joined, run_each
from ..sliding.spans import beside
from .call import Follower
from .layout import Factor, Layout, Lengths, Samples, UnsureError
from .sizes import BatchSize, Varying, carried, each_of, plain


def cut(
    x: Tensor,
    layout: Layout,
    sample: int,
    rows: Sequence[int] | None = None,
    is_cropped: bool = True,
) -> Tensor:
    """A sample's own tensor. It lies in `rows`, or else wherever the layout has it."""
    for axis, holds, inner in sorted(layout.factors, key=lambda factor: -factor.inner):
        x = x.unflatten(axis, (-1, holds.size, inner))
        if isinstance(holds, Samples):
            own = rows or [row for row, n in enumerate(holds.order) if n == sample]
            index = torch.tensor(own, dtype=torch.int64, device="cpu")
            x = x.index_select(axis + 1, beside(index, x))
        elif is_cropped:
            x = x.narrow(axis + 1, 0, holds.each[sample])
        x = x.flatten(axis, axis + 2)
    return x.contiguous() if layout.factors else x


class Apart:
    """The arguments of one call, for one sample at a time."""

    def __init__(self, tracker: Follower, arguments: Any) -> None:
        self._tracker, self._arguments = tracker, arguments
        layouts = [tracker.layout(leaf) for leaf in leaves_of(arguments)]
        self.lengths: list[Any] = [f.holds for layout in layouts for f in layout.padded()]
        batches = {f.holds for own in layouts for f in own.factors if isinstance(f.holds, Samples)}
        if len(batches) > 1 or any(layout.is_lost for layout in layouts):
            raise UnsureError("it is not known where the samples lie in its inputs", loses=True)
        self.batch: Samples | None = batches.pop() if batches else None
        self.order = self.batch.order if self.batch else tuple(range(tracker.count))
        self.rows = [
            row
            for row, sample in enumerate(self.order)
            if all(h.each[sample] for h in self.lengths)
        ]

    def arguments(self, row: int, copies: int = 1, is_cropped: bool = True) -> Any:
        tracker, sample = self._tracker, self.order[row]

        def own(value: Any) -> Any:
            if isinstance(value := carried(value), BatchSize):
                return copies
            if isinstance(value, Varying) and is_cropped:
                if value.spans_batch:
                    raise UnsureError("it is given a product of the batch size and a padded size")
                return each_of(value, tracker.token, tracker.count)[sample]
            if not isinstance(value, Tensor):
                return plain(value)
            layout = tracker.layout(value)
            if layout.each is not None:
                return layout.each[sample]
            return cut(value, layout, sample, [row] * copies, is_cropped)

        # Or one sample would find in a cache what the sample before it has left there.
        return mapped(own, self._arguments, copies=True)

    def noted(self, joined: Joined) -> Tensor:
        """The joined results, whose layout the tracker then knows."""
        y, factors = joined.tensor, list[Factor]()
        inner = y.shape[joined.axis] // len(self.order)
        for axis, lengths in joined.lengths.items():
            by_sample = {self.order[row]: lengths[row] for row in self.rows}
            each = [by_sample.get(sample, 0) for sample in range(self._tracker.count)]
            size = inner if axis == joined.axis else y.shape[axis]
            factors.append(Factor(axis, self._lengths_like(each, size, len(factors))))
        if len(self.order) > 1:
            factors.append(Factor(joined.axis, Samples(self.order), inner))
        self._tracker.note(y, Layout(tuple(factors)))
        return y

    def _lengths_like(self, each: list[int], size: int, number: int) -> Lengths:
        """A new padded axis is padded on the side of the input's that comes at the same place."""
        known = [*self.lengths, self._tracker.first_lengths]
        like = next((old for old in known if (old.each, old.size) == (tuple(each), size)), None)
        return like or known[number % len(known)].resized(each, size)


def answers_apart(
    tracker: Follower, function: Callable[..., Any], args: Any, kwargs: Any
) -> set[Any]:
    """What a function that returns a Python value says of each sample."""
    apart = Apart(tracker, (args, kwargs))
    return {function(*own, **named) for own, named in map(apart.arguments, apart.rows)}


def call_apart(tracker: Follower, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One torch function. It runs on the padded batch too, for the shape that the model expects."""
    apart = Apart(tracker, (args, kwargs))
    if not apart.rows or (apart.batch is None and tracker.count > 1):
        raise UnsureError("its result has no batch axis")
    with torch.no_grad():
        whole = function(*args, **kwargs)

    def run(row: int) -> list[Any]:
        own, named = apart.arguments(row)
        return leaves_of(function(*own, **named))

    results = list(run_each(run, apart.rows).values())
    if any(len(own) != len(leaves_of(whole)) for own in results):
        raise UnsureError("the number of its results depends on the length")
    columns, count = iter(zip(*results, strict=True)), len(apart.order)

    def join(like: Any) -> Tensor:
        parts = next(columns)
        if not isinstance(like, Tensor) or any(part.ndim != like.ndim for part in parts):
            raise UnsureError("its result is no batch")
        axes = [
            a for a, size in enumerate(like.shape) if all(size == count * p.shape[a] for p in parts)
        ]
        single = [a for a in axes if parts[0].shape[a] == 1]
        axes = single or ([0] if 0 in axes else [])
        if not axes or (len(axes) > 1 and count > 1):
            raise UnsureError("its result has no plain batch axis")
        widths = [parts[0].shape[a] if a == axes[0] else size for a, size in enumerate(like.shape)]
        y = apart.noted(join_at(dict(zip(apart.rows, parts, strict=True)), count, axes[0], widths))
        is_view = (
            args
            and isinstance(args[0], Tensor)
            and like.untyped_storage() is args[0].untyped_storage()
        )
        return tracker.memory.copied(y, args[0]) if is_view else y

    return mapped(join, whole)
