"""The eager route: when its passes are checked, and what speaks against it for a kind of call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..calls.conventions import with_all_columns
from ..calls.samples import Samples
from ..calls.trees import tensors_in
from ..loop.habits import Habits, has_batch_statistics
from ..trust import batches
from ..trust.check import FOR_STATISTICS, MORE, Check, Parts, Trial, witnesses
from ..trust.reach import Reach
from ..trust.rehearsal import rehearsal
from .doubts import Basis, Doubt, Place
from .passes import Pass


class Objection(NamedTuple):
    """Why the eager route does not serve."""

    what: str
    reason: str
    place: Place | None = None
    is_mixing: bool = False  # whether the model means its samples to meet, which the loop would end
    is_error: bool = False  # whether the pass raises
    is_open: bool = False  # whether it is a doubt that no check has borne out

    @classmethod
    def of(cls, doubt: Doubt) -> "Objection":
        return cls(doubt.what, doubt.reason, doubt.place, doubt.is_mixing)

    def __str__(self) -> str:
        line = (
            f", at {self.place.line[0]}:{self.place.line[1]}"
            if self.place and self.place.line[1]
            else ""
        )
        return f"{self.what}: {self.reason}{line}"


@dataclass
class Record:
    """What is known of one kind of call."""

    habits: Habits
    covered: set[Any] = field(default_factory=set)  # the marks of the passes that were checked
    objection: Objection | None = None


def _marks(followed: Pass, samples: Samples) -> set[Any]:
    """All that sets one pass apart from another, as far as a check could tell."""
    tracker, alive = followed.tracker, samples.alive()
    traits = {
        "single": samples.count == 1,
        "several": len(alive) > 1,
        "unequal": len({samples.lengths[row] for row in alive}) > 1,
        "padded": samples.lengths.count(samples.widths) < samples.count,
        "empty": len(alive) < samples.count,
        "moved": any(extent.starts for extent in samples.extents),
        "holes": any(mask.holes is not None for mask in samples.masks.values()),
    }
    marks = {name for name, is_so in traits.items() if is_so} | tracker.marks
    for doubt in tracker.doubts.values():
        if doubt.basis is Basis.LENGTHS:
            marks |= {(doubt.place.line, own) for own in (*samples.lengths, samples.widths)}
    return marks


def _grave(followed: Pass) -> Doubt | None:
    """The first doubt that is worth the loop. One check could not settle it for all batches."""
    doubts = [doubt for doubt in followed.tracker.doubts.values() if not doubt.is_slight]
    return None if any(doubt.is_mixing for doubt in doubts) else next(iter(doubts), None)


@contextmanager
def _in_eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class Eager:
    def __init__(self, model: nn.Module, forward: Callable[..., Any], may_skip: bool) -> None:
        self._model, self._forward, self._may_skip = model, forward, may_skip

    def new_pass(self, samples: Samples, may_skip: bool = True) -> Pass:
        return Pass(self._model, self._forward, samples, self._may_skip and may_skip)

    def oracle(self, samples: Samples) -> dict[int, Parts]:
        """For a graph, which cannot see the samples meet. No rows, unless they do."""
        (followed := self.new_pass(samples, may_skip=False)).run()
        tracker = followed.tracker
        if any(doubt.is_mixing for doubt in tracker.doubts.values()):
            raise RuntimeError("its samples meet")
        is_pooled = tracker.has_statistics or any(own.is_pooled for own in followed.layouts)
        is_scalar = any(not y.ndim for y in tensors_in(followed.result))
        return followed.parts() if is_pooled or is_scalar else {}

    def check_first(self, samples: Samples, record: Record, reach: Reach, may_loop: bool) -> None:
        """Before the first pass of a kind, on a few samples that stand for the batch."""
        alive, holed = samples.alive(), samples.holed()
        most = FOR_STATISTICS if record.habits.has_statistics else 2
        rows = witnesses(samples, [row for row in alive if row not in holed], most) + holed[:1]
        empty = [row for row in range(samples.count) if row not in alive][:1]
        if record.habits.is_sharded:  # all ranks must make the same runs, whatever their batches
            rows, more = ((rows or empty) * 2)[:2], MORE if samples.is_full() else 0
            few = batches.few(samples, rows, more)
        else:
            few = batches.few(samples, rows + empty)
        record.objection = self._check(few, range(len(rows)), record, reach, may_loop)

    def review(
        self,
        followed: Pass,
        samples: Samples,
        record: Record,
        may_loop: Callable[[], bool],
        reach: Callable[[], Reach],
    ) -> Objection | None:
        """After a pass. It costs nothing unless the pass has done something new."""
        doubts, new = followed.tracker.doubts.values(), _marks(followed, samples) - record.covered
        if (doubt := _grave(followed)) is not None and may_loop():
            return Objection.of(doubt)._replace(is_open=True)
        by_values = any(own.basis is Basis.VALUES for own in doubts)
        if not (new or by_values) or not (alive := samples.alive()):
            return None
        if record.habits.is_sharded:  # the other ranks would not join a check
            unchecked = (own for own in doubts if own.place.line not in record.covered)
            return next((Objection.of(own) for own in unchecked if not own.is_slight), None)
        lengths = {mark[1] for mark in new if isinstance(mark, tuple)}
        rows = [row for row in alive if by_values or samples.lengths[row] in lengths]
        rows = list(dict.fromkeys([*witnesses(samples, alive), *samples.holed()[:1], *rows]))
        record.objection = self._check(samples, rows, record, reach(), may_loop())
        if record.objection is None:
            record.covered |= new
        return record.objection

    def _check(
        self, samples: Samples, rows: Sequence[int], record: Record, reach: Reach, may_loop: bool
    ) -> Objection | None:
        passes: list[tuple[Pass, Samples]] = []
        habits, what = record.habits, f"the forward of {type(self._model).__name__}"

        def route(own: Samples) -> dict[int, Parts]:
            passes.append((followed := self.new_pass(own), own))
            followed.run(habits.scalars)
            return followed.parts()

        def fault(has_statistics: bool) -> tuple[str | None, bool]:
            trial = Trial(self._forward, route, habits.losses, has_statistics)
            with rehearsal(reach) as own:
                found = (check := Check(trial, with_all_columns(samples), own)).fault(rows)
                if not check.is_complete and _grave(passes[0][0]):
                    found = found or "the model does not take a sample by itself"
                return found, own.has_drawn()

        try:
            found, has_drawn = fault(habits.has_statistics or habits.has_collectives)
            first = passes[0][0]
            is_pooling = first.tracker.has_statistics  # other than by one of torch's batch norms
            is_open = (found and has_drawn) or (is_pooling and (found or habits.has_statistics))
            if is_open and not habits.is_sharded:
                # What only training does is meant: chance, or a batch norm written by hand.
                with _in_eval_mode(reach.modules):
                    found = fault(has_batch_statistics(reach.called))[0]
                if found is None and is_pooling:
                    habits.has_statistics = True
                    found = None if has_drawn else fault(True)[0]
        except Exception as error:
            if isinstance(error, Warning):  # which the user has made an error
                raise
            doubt = next(iter(passes[0][0].tracker.doubts.values()), None) if passes else None
            reason = f"it raises {error!r:.120} on the padded batch"
            return Objection(what, reason, is_error=True) if doubt is None else Objection.of(doubt)
        if (doubt := _grave(first)) is not None and may_loop:
            return Objection.of(doubt)._replace(is_open=found is None)
        if any(not first.layouts[n].batch() for n in habits.scalars) and samples.count > 1:
            found = found or "it returns one scalar for the batch, which is no loss"
        if found is None:
            record.covered |= _marks(*passes[0])
            return None
        doubts = first.tracker.doubts.values()
        doubt = max(doubts, key=lambda own: (own.is_mixing, not own.is_slight), default=None)
        return Objection(what, found) if doubt is None else Objection.of(doubt)
