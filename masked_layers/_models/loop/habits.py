"""What a model does besides computing, and what its outputs are, as one sample shows."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import runtime, tracing
from ..._nn.normalization import MaskedBatchNorm
from ..calls.trees import holders_in, tensors_in
from ..trust.places import Place
from ..trust.ranks import CollectiveError
from ..trust.reach import Reach
from ..trust.rehearsal import Rehearsal, is_due_to_a_mode, rehearsal

_TOTALS = ("sum", "mean", "nansum", "dot", "var", "std", "trace", "mm", "linalg_vector_norm")


def has_batch_statistics(modules: Iterable[nn.Module]) -> bool:
    return any(
        isinstance(own, (runtime.BatchNorm, MaskedBatchNorm))
        and (own.training or own.running_mean is None)
        for own in modules
    )


@dataclass
class Habits:
    """Outputs are the tensors of the result, and go by their number."""

    error: Exception | None = None  # if the model takes no sample by itself
    effects: list[Place] = field(default_factory=list)  # what a call changes
    losses: set[int] = field(default_factory=set)  # scalars that a sum, a mean or a loss has made
    scalars: set[int] = field(default_factory=set)  # all other scalars that depend on the sample
    keeps: str | None = None  # a place in which it leaves something of the sample
    has_statistics: bool = False  # of the batch
    has_collectives: bool = False
    is_sharded: bool = False
    takes_modes: bool = True
    returns_objects: bool = False  # such as a cache


class _Origins(tracing.DispatchMode):
    """Which tensors depend on the sample, and whether each is a total with a single entry."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.is_total = WeakIdKeyDictionary(dict.fromkeys(inputs, False))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = runtime.pytree.tree_leaves((args, kwargs))
        known = [x for x in given if isinstance(x, Tensor) and x in self.is_total]
        name = tracing.name_of(op) if isinstance(op, tracing.Operator) else ""
        is_total = name in _TOTALS or "loss" in name or "cross_entropy" in name
        for y in runtime.pytree.tree_leaves(result) if known else ():
            if isinstance(y, Tensor):
                is_passed_on = y.numel() == 1 and any(self.is_total[x] for x in known)
                self.is_total[y] = is_passed_on or (is_total and not y.ndim)
        return result


def survey(run: Callable[[Any], Any], calls: Iterable[Any], reach: Reach) -> Habits:
    """`calls` are the arguments of single samples. The first that the model takes decides."""
    error = None
    for arguments in calls:
        try:
            with (
                rehearsal(reach) as own,
                torch.set_grad_enabled(not own.is_sharded and torch.is_grad_enabled()),
            ):
                habits = _observe(run, arguments, own)
            habits.effects, habits.is_sharded = list(own.effects.values()), own.is_sharded
            return habits
        except CollectiveError as refusal:
            return Habits(refusal, has_collectives=True)
        except Exception as own_error:
            if reach.takes_modes and is_due_to_a_mode(own_error):
                reach.takes_modes = False
                return survey(run, [arguments], reach)
            error = error or own_error.with_traceback(None)
    has_statistics = has_batch_statistics(reach.modules)
    return Habits(error, has_statistics=has_statistics, is_sharded=reach.is_sharded())


def _observe(run: Callable[[Any], Any], arguments: Any, own: Rehearsal) -> Habits:
    origins = _Origins(tensors_in(arguments))
    with origins if own.reach.takes_modes else nullcontext(), own.following():
        result = run(arguments)
    if not own.reach.takes_modes:
        origins.is_total.update(dict.fromkeys(tensors_in(result), True))
    habits = Habits(
        takes_modes=own.reach.takes_modes,
        has_collectives=own.has_collectives,
        returns_objects=bool(holders_in(result)),
    )
    habits.has_statistics = own.has_statistics or has_batch_statistics(own.reach.called)
    for place in own.state.changed():
        if any(x in origins.is_total for x in tensors_in(place.read())):
            habits.keeps = next(iter(own.state.changes([place])), place.name)
    habits.keeps = habits.keeps or next(
        (p.name for p in own.written() if p.tensor in origins.is_total), None
    )
    for number, y in enumerate(tensors_in(result)):
        if not y.ndim and y in origins.is_total:
            (habits.losses if origins.is_total[y] else habits.scalars).add(number)
    return habits
