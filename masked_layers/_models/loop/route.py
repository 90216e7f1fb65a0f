"""The loop under mask_model: each sample runs the model's own code, and the results are joined."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import runtime, tracing
from ..calls.alone import running_alone
from ..calls.counters import take_counters
from ..calls.declaration import call_with
from ..calls.samples import Samples
from ..calls.trees import leaves_of, mapped, tensors_in
from ..trust import batches
from ..trust.check import Check, checking
from ..trust.norms import has_batch_statistics
from ..trust.places import Values
from ..trust.reach import Reach
from ..trust.rehearsal import ModelError, rehearsed
from ..trust.state import State
from . import losses
from .habits import Habits, newly_kept, survey, tensors_held
from .joining import Outcome, is_a_loss, join_tensors, tape_of_losses, with_tensors
from .meetings import Taping, meeting
from .refusal import LoopError
from .tape import Node, Tape
from .turns import Meet, in_turn, side_by_side

_MOST_FORMS = 64


def _form_of(model: nn.Module, samples: Samples) -> tuple[Any, ...]:
    """It is coarser than a graph's, since the loop notices for itself where the model goes."""
    flags = [
        value if value is None or isinstance(value, (bool, str)) else type(value)
        for value in samples.given.values()
    ]
    forms = [(x.dtype, x.ndim, x.requires_grad) for x in samples.tensors]
    modes = model.training, torch.is_grad_enabled(), tracing.autocast_state(samples.device)
    return (*samples.given, *flags, *forms, *samples.roles, *modes, samples.device)


class Loop:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], alone: Collection[nn.Module]
    ) -> None:
        self._model, self._forward, self._alone = model, forward, alone
        self._is_alone, self._known = model in alone, dict[Any, Habits]()

    def _call(self, positional: int, arguments: Mapping[str, Any]) -> Any:
        with running_alone() if self._is_alone else nullcontext():
            return call_with(self._forward, arguments, positional)

    def _survey(self, samples: Samples, row: int, old: Habits | None = None) -> Habits:
        reach = Reach(self._model, self._forward, entered=self._model)
        reach.add(
            *[leaf for entry in samples.entries if entry.mask is None for leaf in entry.leaves]
        )
        habits = survey(partial(self._call, samples.positional), samples, row, reach)
        # A module that runs alone counts each sample as a batch.
        inside = {id(x) for module in self._alone for x in module.buffers()}
        effects = [
            p for p in habits.effects if not (isinstance(p, Values) and id(p.tensor) in inside)
        ]
        if old is not None:
            effects = [*{place.identity(): place for place in (*old.effects, *effects)}.values()]
        return replace(habits, effects=effects, sites={*habits.sites, *(old.sites if old else ())})

    def _keep(self, form: Any, habits: Habits) -> Habits:
        self._known = dict([*self._known.items(), (form, habits)][-_MOST_FORMS:])
        return habits

    def habits(self, samples: Samples) -> Habits:
        form = _form_of(self._model, samples)
        if (known := self._known.get(form)) is not None:
            return known
        return self._keep(form, self._survey(samples, samples.by_size(samples.alive())[-1]))

    def _run_each(self, samples: Samples, habits: Habits) -> dict[int, Outcome]:
        rows, reach = samples.alive(), habits.reach
        if habits.bar is not None and len(rows) > 1 and not self._is_alone:
            raise LoopError(habits.bar)
        effects = () if self._is_alone else habits.effects
        before = tensors_held(effects)
        meets = habits.has_statistics or has_batch_statistics(reach.modules) or reach.fetching
        is_threaded = bool(meets) and not self._is_alone

        def job(arguments: Mapping[str, Any], meet: Meet) -> Outcome:
            with meeting(tape := Tape(), meet, habits.own_norms, len(rows) > 1, is_threaded):
                result = self._call(samples.positional, arguments)
            return Outcome(result, newly_kept(effects, before), tape)

        jobs = {row: partial(job, samples.alone(row)) for row in rows}
        if not is_threaded:
            return in_turn(jobs, effects)
        with runtime.without_the_compiler():  # in which a batch norm would meet nobody
            return side_by_side(jobs, effects, samples.device)

    def run(self, samples: Samples) -> Any:
        """Raises a `LoopError` where the samples cannot run apart. The model is then as before."""
        habits = self.habits(samples)
        start = State([*habits.reach.places, *habits.effects])
        statistics = [
            x for m in habits.reach.modules if has_batch_statistics([m]) for x in m.buffers()
        ]
        moved = State([Values("", x) for x in statistics])

        def undo() -> None:
            start.restore_only(habits.effects)
            moved.restore()

        try:
            outcomes = self._run_each(samples, habits)
            if (newer := self._revised(samples, habits, outcomes, start)) is not None:
                is_stale = len(newer.effects) > len(habits.effects) or newer.bar != habits.bar
                is_stale |= (newer.has_statistics, newer.own_norms) != (
                    habits.has_statistics,
                    habits.own_norms,
                )
                habits = newer
                if is_stale and not (self._is_alone or habits.reach.fetching):
                    undo()
                    outcomes = self._run_each(samples, habits)
            return self._join(samples, habits, outcomes)
        except LoopError:
            undo()
            raise

    def _revised(
        self, samples: Samples, habits: Habits, outcomes: Mapping[int, Outcome], start: State
    ) -> Habits | None:
        """Returns new habits if a sample has reached a new line, or changed a new place."""
        changes = start.changes().keys() - habits.changes
        changes -= {place.name for place in habits.effects}
        new = [
            row for row, outcome in outcomes.items() if not outcome.tape.sites <= {*habits.sites}
        ]
        counts = {len(outcome.tensors()) for outcome in outcomes.values()}
        if not (changes or new or (counts != {len(habits.outputs)} and not self._is_alone)):
            return None
        after = State(habits.effects)
        start.restore_only(habits.effects)
        try:
            newer = self._survey(samples, [*new, *outcomes][0], habits)
        finally:
            after.restore()
        sites = {*newer.sites}.union(*[outcome.tape.sites for outcome in outcomes.values()])
        newer = replace(newer, sites=sites, changes={*habits.changes, *changes})
        return self._keep(_form_of(self._model, samples), newer)

    def _join(self, samples: Samples, habits: Habits, outcomes: Mapping[int, Outcome]) -> Any:
        first, last = (list(outcomes.values())[end] for end in (0, -1))
        widest = self._at_the_widths(samples, habits, outcomes)
        for outcome in outcomes.values():
            take_counters(outcome.result, widest)
        outputs = habits.outputs[: len(first.tensors())]
        counts = {(len(own.tensors()), len(leaves_of(own.result))) for own in outcomes.values()}
        if len(counts) > 1 or len(outputs) != len(first.tensors()):
            raise LoopError("it returns or keeps more tensors for one sample than for another")
        pooled = self._losses(samples, replace(habits, outputs=outputs), outcomes)
        widths = ([y.shape for y in tensors_in(widest)] + [None] * len(outputs))[: len(outputs)]
        tensors = iter(join_tensors(samples, outcomes, outputs, pooled, widths, self._is_alone))
        result = with_tensors([outcome.result for outcome in outcomes.values()], tensors.__next__)
        kept = dict(zip(map(id, last.kept), tensors, strict=True))
        for place in habits.effects if kept else ():
            if not isinstance(place, Values) and any(
                id(x) in kept for x in tensors_in(place.read())
            ):
                place.write(mapped(lambda x: kept.get(id(x), x), place.read()))
        return result

    def _at_the_widths(
        self, samples: Samples, habits: Habits, outcomes: Mapping[int, Outcome]
    ) -> Any:
        """Returns the result for a sample of the padded widths, or None if that is unknown."""
        if all(max(extent.lengths) == extent.width for extent in samples.extents):
            full = (own for row, own in outcomes.items() if samples.lengths[row] == samples.widths)
            return next((own.result for own in full), None)
        arguments = samples.alone(samples.alive()[0], is_cropped=False)
        with suppress(ModelError), torch.no_grad():
            return rehearsed(
                habits.reach, lambda own: own.run_model(self._call, samples.positional, arguments)
            )
        return None

    def _losses(
        self, samples: Samples, habits: Habits, outcomes: Mapping[int, Outcome]
    ) -> list[Tensor]:
        numbers = [number for number, seen in enumerate(habits.outputs) if is_a_loss(seen)]
        if len(outcomes) == 1 or self._is_alone or not numbers:
            columns = [[own.tensors()[number] for own in outcomes.values()] for number in numbers]
            return [torch.stack(c).mean(0) if c[0].is_floating_point() else sum(c) for c in columns]  # type: ignore[misc]
        ends, tapes = zip(
            *[tape_of_losses(own, habits.outputs) for own in outcomes.values()], strict=True
        )
        if (shared := habits.shared_terms.get(key := losses.outline(tapes[0]))) is None:
            shared = self._check_losses(samples, habits, key)
            known = {**habits.shared_terms, key: shared}
            self._keep(_form_of(self._model, samples), replace(habits, shared_terms=known))
        values = losses.of_the_batch(tapes, shared)
        return [values[node] for node in ends[0]]

    def _check_losses(self, samples: Samples, habits: Habits, outline: Any) -> set[int]:
        """Samples of one length need no padding, so the model itself says what their loss is."""
        rows = batches.witnesses(samples, samples.alive())
        least = tuple(map(min, zip(*[samples.lengths[row] for row in rows], strict=True)))
        # A cut sample may not fit its labels, and open gates may be no input for the model.
        for chosen, lengths in ((rows, least), (rows[-1:] * 2, samples.lengths[rows[-1]])):
            batch = batches.made_of(samples, chosen, [lengths] * 2)
            with (
                suppress(ModelError),
                torch.no_grad(),
                checking(habits.reach, batch, chosen is rows) as check,
            ):
                check.rehearsal.freezes_norms = True
                whole = batch.arguments(
                    [x.clone() for x in batch.tensors], lengths, 2
                ) | batch.others([0, 1])
                tapes = [
                    self._taped(check, batch, habits, own)
                    for own in (whole, batch.alone(0), batch.alone(1))
                ]
                if losses.outline(tapes[1]) == outline:
                    return losses.shared_terms(check, tapes[0], tapes[1:])
        raise LoopError("its loss cannot be held against its own on samples of one length")

    def _taped(
        self, check: Check, batch: Samples, habits: Habits, arguments: Any
    ) -> Sequence[Node]:
        before = tensors_held(habits.effects)
        with Taping(tape := Tape()):
            result = check.rehearsal.run_model(self._call, batch.positional, arguments)
        outcome = Outcome(result, newly_kept(habits.effects, before), tape)
        check.rehearsal.reset()
        return tape_of_losses(outcome, habits.outputs)[1]
