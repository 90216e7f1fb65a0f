"""The records of one model: finding the one that holds for a call, and dropping outdated ones."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import runtime, tracing
from ..calls.samples import Samples
from ..trust.norms import has_batch_statistics
from ..trust.state import State
from .known import Known
from .trace import RefusalError

MOST_FORMS = 16
_MOST_RECAPTURES = 3  # for one cause, unless it then rests
_REST = 32  # calls, after which a capture has paid for itself


def form_of(model: Any, samples: Samples) -> Any:
    """Returns all that a graph depends on, apart from the lengths and the model's state."""
    modes = torch.is_grad_enabled(), tracing.autocast_state(samples.device)
    is_training = getattr(getattr(model, "__self__", model), "training", None)
    return samples.form, *modes, torch.get_default_dtype(), is_training


class _Restless(NamedTuple):
    """Something that keeps changing, as it was at the last call."""

    form: Any
    state: State
    calls: int  # since it last changed


class Records:
    def __init__(self, is_insistent: bool = False) -> None:
        """An insistent one allows a new record however often the model changes."""
        self._is_insistent = is_insistent
        self._known: list[Known] = []  # the latest first
        self._calls, self._recaptures = Counter[int](), Counter[str]()
        self._restless: _Restless | None = None
        self.cause: str | None = None  # of the latest record
        self.keeps_changing: str | None = None  # a cause of one record after another

    def __iter__(self) -> Iterator[Known]:
        return iter(self._known)

    def count_graphs(self) -> int:
        return len({graph for known in self for graph in known.graphs})

    def find(self, form: Any) -> Known | None:
        self.keeps_changing = None
        for known in self._known:
            if known.form == form and known.state.is_unchanged():
                self._calls[id(known.reach)] += 1
                if self._known[0] is not known:
                    self.keep(known)
                return known
        return None

    def keep(self, known: Known) -> None:
        """The record takes the place of the one that it was made of."""
        self._known = [known, *[old for old in self._known if old.reach is not known.reach]][
            :MOST_FORMS
        ]

    def forget(self) -> None:
        self._known = []

    def bar_to_a_new_one(self, form: Any) -> Known | None:
        """Notes why a new record is needed. If no capture would pay, returns one that bars it."""
        before = next((old for old in self._known if _kind(old.form) == _kind(form)), None)
        cause = "a new form of call" if self._known else "the first call"
        if before is not None:
            changed = next(iter(before.state.changes()), None) or _changed_argument(
                before.form, form
            )
            cause = f"a change of {changed}"
            if self._calls[id(before.reach)] >= _REST:
                self._recaptures[cause] = 0
            if self._recaptures[cause] >= _MOST_RECAPTURES and not self._has_rested(before, form):
                self.keeps_changing = changed
                if not self._is_insistent and not _needs_a_graph(before):
                    reason = f"{changed} keeps changing, and each change would need a new graph"
                    bar = [RefusalError(reason), *before.refusals.values()][-1]
                    return Known(form, before.reach, before.state, bar=bar)
            self._recaptures[cause] += 1
        self._known = [old for old in self._known if not _holds_replaced(old)]
        self._calls = Counter({id(old.reach): self._calls[id(old.reach)] for old in self._known})
        self.cause, self._restless = cause, None
        return None

    def _has_rested(self, before: Known, form: Any) -> bool:
        last, calls = self._restless, 0
        if last is not None and last.form == form and not last.state.changes():
            calls = last.calls + 1
        self._restless = _Restless(form, State(before.state.changed()), calls)
        return calls >= _REST


def _needs_a_graph(known: Known) -> bool:
    """Whether the loop may be unable to take its place."""
    if any(graph.meeting.outputs for graph in known.graphs):
        return any(graph.meeting.needs_a_graph for graph in known.graphs)
    return bool(known.graphs) and has_batch_statistics(known.reach.called)


def _kind(form: Any) -> Any:
    """Returns a form without the values of the arguments that are no tensors."""
    (entries, *tensors), *modes = form
    return [(entry.name, entry.tree, len(entry.leaves)) for entry in entries], tensors, modes


def _changed_argument(old: Any, new: Any) -> str:
    pairs = zip(old[0][0], new[0][0], strict=True)
    return next((f"the argument {a.name}" for a, b in pairs if a != b), "the model")


def _holds_replaced(known: Known) -> bool:
    """A flag may be turned back, but no graph must keep a replaced weight alive."""
    old = runtime.pytree.tree_leaves(list(known.state.changes().values()))
    return any(isinstance(own, (Tensor, nn.Module)) for own in old)
