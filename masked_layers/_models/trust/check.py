"""Holding a route's result against the model on single samples.

No table of rules is complete, so no route is trusted before it has passed this.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.declaration import call_with
from ..calls.samples import Samples
from ..calls.trees import tensors_in
from . import batches
from .closeness import are_close, gradients_differ
from .places import Form
from .rehearsal import Rehearsal

Parts = list[Tensor]  # of the outputs, those that belong to one sample
Route = Callable[[Samples], dict[int, Parts]]  # by row. Axes that it cannot place stay whole.
Pair = tuple[Tensor, Tensor]  # what was found, and what was wanted

MORE = 3  # positions of padding
FOR_STATISTICS = 4  # samples. A batch norm makes the same of any two values.


class Trial(NamedTuple):
    """What is checked, and what it may take from the whole batch."""

    model: Callable[..., Any]
    route: Route
    losses: Collection[int] = ()  # the outputs, by their number
    has_statistics: bool = False  # as batch norm in training has, so that all outputs may
    oracle: Route | None = None  # another route that must agree. It may give no rows.
    is_a_sequence: bool = False  # whether a sample finds the model as the one before has left it


def witnesses(samples: Samples, rows: Sequence[int], most: int = 2) -> list[int]:
    """The longest and the shortest of these samples, and others from between them."""
    order = samples.by_size(rows)
    ends = [order[0], order[-1]] if order else []
    return list(dict.fromkeys([*ends, *order]))[:most]


def _cropped(y: Tensor, like: Tensor, samples: Samples, row: int) -> Tensor:
    """Where a route does not know its axes, a sample must lie where a user would look for it."""
    if y.ndim != like.ndim:  # a batch of one, or a length of 1, may have been squeezed away
        y = y[row] if y.numel() != like.numel() and y.shape[:1] == (samples.count,) else y
        return y.reshape(like.shape) if y.numel() == like.numel() else y
    larger = [axis for axis in range(y.ndim) if y.shape[axis] > like.shape[axis]]
    multiples = [axis for axis in larger if y.shape[axis] == samples.count * like.shape[axis]]
    if not multiples and samples.count > 1:
        return y
    batch = min(multiples, key=lambda axis: like.shape[axis] > 1) if samples.count > 1 else None
    for axis in larger:
        size, width = like.shape[axis], y.shape[axis]
        own = [e for e in samples.extents if (e.lengths[row], e.width) == (size, width)]
        start = (own or samples.extents)[0].start_of(row, size, width)
        y = y.narrow(axis, row * size if axis == batch else start, size)
    return y


class Check:
    """One trial of one batch, within a rehearsal."""

    def __init__(self, trial: Trial, samples: Samples, rehearsal: Rehearsal) -> None:
        self._trial, self._rehearsal = trial, rehearsal
        self._samples = batches.detached(samples)
        self._alone: dict[int, Parts] = {}
        self.is_complete = True  # whether the model has taken each sample by itself

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._trial.is_a_sequence:
            self._rehearsal.reset()
        with self._rehearsal.following():
            return function(*args)

    def _run_alone(self, row: int) -> None:
        samples = self._samples
        try:
            result = self._run(call_with, self._trial.model, samples.alone(row), samples.positional)
        except (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError):
            self.is_complete = False  # it may be too short for a kernel, and so have no result
            return
        self._alone[row] = tensors_in(result)

    def _parts(
        self, samples: Samples, rows: Sequence[int], route: Route | None = None
    ) -> dict[int, Parts]:
        """By the samples' numbers in the checked batch, which `rows` gives."""
        found = {}
        for place, parts in self._run(route or self._trial.route, samples).items():
            likes = self._alone.get(rows[place], parts)
            pairs = zip(parts, likes, strict=False)
            cropped = [_cropped(y, like, samples, place) for y, like in pairs]
            found[rows[place]] = cropped if len(parts) == len(likes) else parts
        return found

    def fault(self, rows: Sequence[int]) -> str | None:
        """How the route differs from the model on these samples of the batch, if it does."""
        trial, samples, every = self._trial, self._samples, range(self._samples.count)
        holed, is_sharded = samples.holed(), self._rehearsal.is_sharded
        found: list[tuple[str, list[tuple[Parts, Parts]], Collection[int]]] = []
        for row in rows:
            self._run_alone(row)
        self._alone = {row: parts for row, parts in self._alone.items() if row not in holed}
        batched = self._parts(batches.some(samples, every), every)
        if not trial.has_statistics:
            pairs = [(batched[row], parts) for row, parts in self._alone.items()]
            found.append(("what it gets by itself", pairs, trial.losses))
        if trial.oracle is not None:
            other = self._parts(batches.some(samples, every), every, trial.oracle)
            pairs = [(batched[row], other[row]) for row in {*rows} & other.keys()]
            found.append(("what it gets when the calls are followed", pairs, ()))
        # All ranks of a sharded model must make the same number of runs.
        if trial.has_statistics or trial.losses or is_sharded:
            for row in rows[-1:] if is_sharded else self._alone:
                pairs = self._with_and_without_padding(row)
                found.append(("what it gets without its padding", pairs, ()))
        if trial.has_statistics or trial.losses or is_sharded or len(self._alone) < len({*rows}):
            moved = self._in_other_padding(every[::-1])
            pairs = [(moved[row], batched[row]) for row in {*rows}]
            found.append(("what it gets in another row and other padding", pairs, ()))
        for wanted, pairs, left_out in found:
            if what := self._difference(pairs, left_out):
                return f"for a sample of the batch, {what} differs from {wanted}"
        return None

    def fault_by_itself(self, rows: Sequence[int]) -> str | None:
        """For a route that only serves this batch's padding. Losses are left out."""
        for row in rows:
            self._run_alone(row)
        every = range(self._samples.count)
        batched = self._parts(batches.some(self._samples, every), every)
        pairs = [(batched[row], parts) for row, parts in self._alone.items()]
        return self._difference(pairs, self._trial.losses)

    def _with_and_without_padding(self, row: int) -> list[tuple[Parts, Parts]]:
        """A batch of copies of one sample needs no padding, so the model itself says what is right.

        A batch of one has no batch axis to follow, so it stands for no larger one.
        """
        samples, rows = self._samples, [row] * min(self._samples.count, 2)
        twins = batches.some(samples, rows, MORE)
        padded, arguments = self._parts(twins, rows), samples.alone(row, len(rows))
        if len(rows) == 1:
            return [(padded[row], self._alone[row])] if row in self._alone else []
        whole = tensors_in(self._run(call_with, self._trial.model, arguments, samples.positional))
        if row not in self._alone:  # a sharded model's sample with a hole
            return []
        pairs = zip(whole, self._alone[row], strict=False)
        return [(padded[row], [_cropped(y, like, twins, 1) for y, like in pairs])]

    def _in_other_padding(self, rows: Sequence[int]) -> dict[int, Parts]:
        samples = self._samples
        more = MORE if samples.lengths.count(samples.widths) < samples.count else 0
        try:
            return self._parts(batches.refilled(batches.some(samples, rows, more)), rows)
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it has a largest width
            return self._parts(batches.refilled(batches.some(samples, rows)), rows)

    def _difference(self, both: list[tuple[Parts, Parts]], left_out: Collection[int]) -> str | None:
        pairs: list[Pair] = []
        for found, wanted in both:
            if len(found) != len(wanted):
                return "the number of outputs"
            for number, pair in enumerate(zip(found, wanted, strict=True)):
                if number not in left_out:
                    if not are_close(*pair, self._rehearsal.precision):
                        return f"output {number}"
                    pairs.append(pair)
        if self._rehearsal.is_sharded or not torch.is_grad_enabled():
            return None
        reach = self._rehearsal.reach
        held = [own.tensor for own in reach.places if isinstance(own, Form)]
        held = [x for x in held if id(x) not in reach.cached]  # a graph makes those anew
        sources = [x for x in (*self._samples.tensors, *held) if x.requires_grad and x.is_leaf]
        with self._rehearsal.following():
            differs = gradients_differ(pairs, sources, self._rehearsal.precision)
        return "a gradient" if differs else None
