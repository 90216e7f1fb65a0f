"""Joining what the samples have returned and kept into what the model would give the batch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.as_the_model import as_the_batch, batch_axis
from ..calls.samples import Samples
from ..calls.trees import leaves_of, mapped, tensors_in
from .habits import Seen
from .losses import in_order
from .refusal import LoopError
from .tape import Node, Tape


class Outcome(NamedTuple):
    """Of one sample's run."""

    result: Any
    kept: list[Tensor]
    tape: Tape

    def tensors(self) -> list[Tensor]:
        return [*tensors_in(self.result), *self.kept]


def is_a_loss(seen: Seen) -> bool:
    is_single = seen.shape.numel() == 1 and (not seen.shape or seen.twice == seen.shape)
    return (
        seen.origin is not None
        and seen.origin.is_total
        and is_single
        and not (seen.twice and not seen.shape)
    )


def tape_of_losses(outcome: Outcome, outputs: Sequence[Seen]) -> tuple[list[Node], list[Node]]:
    """Returns the node of each loss, and all nodes that those are made of."""
    pairs = zip(outcome.tensors(), outputs, strict=False)
    ends: list[Any] = [outcome.tape.node_of(y) for y, seen in pairs if is_a_loss(seen)]
    if None in ends:
        raise LoopError("its loss is no function of sums over the batch")
    return ends, in_order(ends)


def _joined(
    samples: Samples, parts: Mapping[int, Tensor], seen: Seen, widths: Any, is_asked: bool
) -> Tensor:
    first = next(iter(parts.values()))
    is_fixed = seen.twice == seen.shape and seen.origin is None
    if is_fixed and all(x.shape == first.shape and torch.equal(first, x) for x in parts.values()):
        return first
    if len(parts) > 1 and not is_asked:
        if seen.origin and seen.origin.meeting:
            raise LoopError(f"it reduces over the batch axis, at {seen.origin.meeting}")
        if (
            len(seen.twice or ()) == len(seen.shape)
            and sum(map(operator.ne, seen.twice or (), seen.shape)) > 1
        ):
            raise LoopError("an output holds each sample against each other")
    axis = batch_axis(seen.shape, seen.twice)
    is_row = axis is not None and (seen.shape[axis], *(seen.twice or ())[axis:][:1]) == (1, 2)
    if is_row and any(x.ndim == len(seen.shape) and x.shape[axis] != 1 for x in parts.values()):  # type: ignore[index]
        raise LoopError("it gives one sample a result for several, as with a state that it keeps")
    return as_the_batch(samples, parts, axis, widths)


def join_tensors(
    samples: Samples,
    outcomes: Mapping[int, Outcome],
    outputs: Sequence[Seen],
    losses: Sequence[Tensor],
    widths: Sequence[Any],
    is_asked: bool,
) -> list[Tensor]:
    """`widths` are the outputs' shapes at the padded width, where those are known."""
    columns = zip(*[outcome.tensors() for outcome in outcomes.values()], strict=True)
    remaining = iter(losses)
    return [
        next(remaining)
        if is_a_loss(seen)
        else _joined(samples, dict(zip(outcomes, parts, strict=True)), seen, own, is_asked)
        for parts, seen, own in zip(columns, outputs, widths, strict=True)
    ]


def with_tensors(results: Sequence[Any], take: Callable[[], Tensor]) -> Any:
    """Returns the first result with the batch's tensors. Numbers that differ become a list."""
    columns = iter(zip(*map(leaves_of, results), strict=True))

    def joined(_: Any) -> Any:
        parts = next(columns)
        if isinstance(parts[0], Tensor):
            return take()
        return parts[0] if len(set(parts)) == 1 else list(parts)

    return mapped(joined, results[0])
