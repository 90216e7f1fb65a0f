"""One call under mask_model: what is known of its kind, and running it by each route."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._core import runtime, tracing
from .calls import as_the_model, conventions, one_name
from .calls.declaration import call_with
from .calls.samples import Samples
from .calls.trees import tensors_in
from .eager.layout import Layout
from .eager.passes import Pass
from .eager.route import Eager, Objection, Record
from .loop import each as loop
from .loop.habits import Habits, has_batch_statistics, survey
from .trust import batches, ranks
from .trust.check import Check, Trial, witnesses
from .trust.norms import sound_norms
from .trust.reach import Reach
from .trust.rehearsal import rehearsal
from .trust.state import State

_MOST_KINDS = 64
_WIDE = 16  # more padding, so that a small leak shows in coarse arithmetic too


@dataclass
class Kind(Record):
    is_plain: bool | None = None  # whether the model itself is right on a batch without padding
    takes_steps: dict[bool, bool] = field(default_factory=dict)  # from a cache, by the padded side
    readings: list[one_name.Reading | None] = field(default_factory=list)  # another, once sought
    bar: str | None = None  # to the loop, which the loop itself has found


class Memory:
    """Of one way into a model. It only spares checks, so pickles and copies do without it."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        may_skip: bool,
        tell: Callable[[Any, "Held"], None],
    ) -> None:
        """`tell` is called if no route is left."""
        self.tell = tell
        self.model, self.forward, self.eager = model, forward, Eager(model, forward, may_skip)
        self.kinds: dict[Any, Kind] = {}
        self.takes_steps = False  # whether the call that last began a cache may be continued

    @functools.cached_property
    def for_holes(self) -> "Memory":
        """For single samples within the loop."""
        return Memory(self.model, self.forward, False, self.tell)


def _kind_of(model: nn.Module, samples: Samples) -> tuple[Any, ...]:
    flags = [
        own if own is None or isinstance(own, (bool, str)) else type(own) is int and own > 0
        for own in samples.given.values()
    ]
    forms = [(x.dtype, x.ndim, x.requires_grad) for x in samples.tensors]
    modes = model.training, torch.is_grad_enabled(), tracing.autocast_state(samples.device)
    padded = [role.padded for role in samples.roles]
    return (*samples.given, *flags, *forms, *padded, *modes, samples.device)


class Held:
    def __init__(self, memory: Memory, samples: Samples, is_alone: bool = False) -> None:
        self._memory, self._model, self._forward = memory, memory.model, memory.forward
        self.samples, self.is_alone = samples, is_alone
        self._key = _kind_of(memory.model, samples)
        self._objection: Objection | None = None  # to this call only
        self.doubted: list[str] = []  # the paths of the modules
        # Of the run that has given the result.
        self.skipped, self.layouts, self.joined = 0.0, list[Layout](), list[loop.Joined]()

    def _run(self, values: Any) -> Any:
        return call_with(self._forward, values, self.samples.positional)

    @functools.cached_property
    def _reach(self) -> Reach:
        reach = Reach(self._model, self._forward, dict(self.samples.given), entered=self._model)
        if (kind := self._memory.kinds.get(self._key)) is not None:
            reach.takes_modes = kind.habits.takes_modes
        return reach

    @functools.cached_property
    def _is_lazy(self) -> bool:
        """Nothing can undo the first run of such a model, so that run is no rehearsal."""
        return any(map(nn.parameter.is_lazy, (*self._model.parameters(), *self._model.buffers())))

    @functools.cached_property
    def kind(self) -> Kind:
        kinds = self._memory.kinds
        if (kind := kinds.get(self._key)) is None:
            kind = Kind(self._survey())
            if len(kinds) >= _MOST_KINDS:
                kinds.pop(next(iter(kinds)), None)
            kinds[self._key] = kind
        return kind

    def _survey(self) -> Habits:
        samples = conventions.with_all_columns(self.samples)
        order = samples.by_size(samples.alive())
        rows = [*order[-1:], *order[:1]] or [0]  # the cheapest, unless it is too short
        return survey(self._run, map(samples.alone, dict.fromkeys(rows)), self._reach)

    def _is_new_and_lazy(self) -> bool:
        return self._key not in self._memory.kinds and self._is_lazy

    def _plain_fault(self, more: int) -> str | None:
        """How the model itself differs on a batch from what it gives single samples."""
        samples = conventions.with_all_columns(self.samples)
        few = batches.few(samples, witnesses(samples, samples.alive()), more)

        def route(own: Samples) -> Any:
            result = self._run(own.filled(own.tensors, own.given))
            return dict.fromkeys(range(own.count), tensors_in(result))

        trial = Trial(self._forward, route, self.kind.habits.losses)
        try:
            with rehearsal(self._reach) as own, torch.no_grad():
                return Check(trial, few, own).fault_by_itself(range(few.count))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            return self._plain_fault(0) if more else repr(error)  # it may have a largest width

    def may_run_as_it_is(self) -> bool:
        """For a batch without padding, in which the samples could still meet."""
        if self._is_new_and_lazy():
            return True
        if ranks.is_distributed() and self.kind.habits.is_sharded:
            self.objection_to_eager()  # since other ranks are checking theirs
            return True
        if self.samples.count < 2:
            return True
        if (kind := self.kind).is_plain is None:
            habits = kind.habits
            is_meant = habits.has_statistics or habits.has_collectives or habits.error is not None
            if habits.scalars or (self.is_alone and (habits.losses or habits.has_statistics)):
                kind.is_plain = False
            else:
                kind.is_plain = is_meant or not self._plain_fault(0)
        return kind.is_plain

    def other_reading(self) -> one_name.Reading | None:
        """Of one mask's name. A length of 1 would broadcast, and so tells nothing."""
        if self._is_new_and_lazy() or len({*self.samples.names}) < 2:
            return None
        kind, samples = self.kind, conventions.with_all_columns(self.samples)
        if not kind.readings and kind.habits.error is None and not kind.habits.is_sharded:
            rows = [
                n for n, own in enumerate(samples.lengths) if min(own) > 1 and own != samples.widths
            ]
            for row in samples.by_size(rows)[:1]:
                with suppress(RuntimeError, ValueError, IndexError):  # as it is too short
                    kind.readings.append(
                        one_name.other_reading(self._forward, samples, row, self._reach)
                    )
        return next(iter(kind.readings), None)

    def note_a_cache(self) -> None:
        """Later steps get the model's own masking only, which must be enough for this batch."""
        if self._is_new_and_lazy() or (self._model.training and torch.is_grad_enabled()):
            return
        kind, is_moved = self.kind, any(extent.starts for extent in self.samples.extents)
        if kind.habits.returns_objects or self.samples.objects:
            if is_moved not in kind.takes_steps:
                kind.takes_steps[is_moved] = kind.habits.is_sharded or not self._plain_fault(_WIDE)
            self._memory.takes_steps = kind.takes_steps[is_moved]

    def bar_to_graphs(self) -> str | None:
        samples = self.samples
        if samples.objects or samples.lists:
            return f"a graph takes no such argument as {[*samples.objects, *samples.lists]}"
        if conventions.keeps_last_columns(samples.given):
            return f"{conventions.LAST_COLUMNS} counts the columns of the padded batch"
        return "the mask has holes" if samples.holed() else None

    def objection_to_eager(self) -> Objection | None:
        if self._objection is not None or self._is_new_and_lazy():
            return self._objection
        kind, samples = self.kind, self.samples
        if kind.objection is not None and kind.objection.is_open and self.bar_to_the_loop():
            kind.objection = None  # the loop was only the safer way, so now the check decides
        is_due = samples.alive() or kind.habits.is_sharded
        if not (kind.covered or kind.objection) and is_due:
            may_loop = self.bar_to_the_loop() is None
            self._memory.eager.check_first(samples, kind, self._reach, may_loop)
            if kind.objection is not None and kind.habits.error is not None:
                del self._memory.kinds[self._key]  # the fault may lie in this one batch
        return kind.objection

    def bar_to_the_loop(self) -> str | None:
        """Why the loop would not give what the model means."""
        samples, kind = self.samples, self.kind
        habits, objection = kind.habits, self._objection or kind.objection
        modules = list(self._model.modules())
        lists = [name for name in samples.lists if not samples.are_lengths(samples.given[name])]
        bars = {
            f"a sample by itself raises {habits.error!r:.200}": habits.error is not None,
            "its samples meet": objection is not None
            and objection.is_mixing
            and not habits.scalars,
            "it takes statistics of the batch": habits.has_statistics
            or has_batch_statistics(modules),
            "it returns a loss": habits.losses and len(samples.alive()) > 1,
            f"it keeps a tensor of the batch in {habits.keeps}": habits.keeps,
            "it talks to other ranks": habits.has_collectives,
            "its layers are sharded": any(map(ranks.is_sharded, modules[1:])),
            f"it is given {[*samples.objects]}, which it may change": samples.objects,
            f"{lists} may be settings, or hold an item for each sample": lists,
            "it keeps the last columns": conventions.keeps_last_columns(samples.given),
            "all samples are empty": not samples.alive(),
        }
        return kind.bar or next((reason for reason, holds in bars.items() if holds), None)

    def follow(self, is_trusted: bool = True) -> Pass:
        followed = self._memory.eager.new_pass(self.samples, is_trusted)
        is_new = self._is_new_and_lazy()
        with sound_norms(self._model.modules() if followed.tracker.count == 1 else ()):
            followed.run(() if is_new else self.kind.habits.scalars)
        self.skipped = followed.tracker.skipper.share() if followed.tracker.skipper else 0.0
        self.layouts = followed.layouts
        self.doubted = [
            own.place.path for own in followed.tracker.doubts.values() if not own.is_slight
        ]
        return followed

    def run_eager(self) -> tuple[Any] | None:
        """None if the pass has been undone, since something speaks against it after all."""
        effects = [] if self._is_new_and_lazy() else self.kind.habits.effects
        before, samples = State(effects), self.samples
        # The pass fills a cache, but a check needs it as it was.
        given = (
            samples.with_values(samples.others(range(samples.count)))
            if samples.objects
            else samples
        )
        try:
            followed = self.follow()
        except (RuntimeError, IndexError, ValueError) as error:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
            if is_out_of_memory or self._is_lazy or self.bar_to_the_loop() is not None:
                raise
            self._objection = Objection("the padded batch", f"it raises {error!r:.120}")
        else:
            self._objection = self._memory.eager.review(
                followed,
                given,
                self.kind,
                lambda: self.bar_to_the_loop() is None,
                lambda: self._reach,
            )
            if self._objection is None:
                return (followed.result,)
            # Gradient checkpointing around the model needs its second run to be like its first.
            if not runtime.are_saves_hooked():
                self.kind.objection = self._objection
        before.restore()
        return None

    def run_loop(self) -> tuple[Any] | None:
        """None if it has been undone, since the results do not make up the batch's."""
        samples, habits, holed = self.samples, self.kind.habits, self.samples.holed()
        rows, before = samples.alive(), State(habits.effects)

        def run(row: int) -> Any:
            if row not in holed:
                return self._run(samples.alone(row))
            return self._run_with_holes(samples.with_holes(row))

        def finish(joined: loop.Joined) -> torch.Tensor:
            self.joined.append(joined)
            return as_the_model.as_given(*joined, samples.extents)

        effects = () if self.is_alone else habits.effects
        is_guarded = ranks.is_distributed() and not self.is_alone
        try:
            with ranks.WithoutCollectives() if is_guarded else nullcontext():
                results = loop.run_each(run, rows, effects, self._model.modules())
            return (
                as_the_model.join_results(
                    results,
                    samples.count,
                    lambda **options: self._run(samples.alone(rows[0], **options)),
                    any(max(extent.lengths) < extent.width for extent in samples.extents),
                    habits,
                    finish,
                    self.is_alone,
                ),
            )
        except (as_the_model.TogetherError, ranks.CollectiveError) as error:
            self.kind.bar, self.kind.objection = str(error), None
            self._objection = None
            before.restore()
            return None

    def _run_with_holes(self, sample: Samples) -> Any:
        """Only the eager route knows what a hole means."""
        held = Held(self._memory.for_holes, sample)
        held.kind.bar = "the sample has a hole"
        if held.objection_to_eager() is None and (result := held.run_eager()) is not None:
            return result[0]
        return held.run_unsure(held.objection_to_eager())

    def run_unsure(self, objection: Any) -> Any:
        """With no route left. An error of the model's own says more than ours would."""
        is_error = isinstance(objection, Objection) and objection.is_error
        if isinstance(objection, Objection) and not is_error:
            self._memory.tell(objection, self)
        result = self.follow(is_trusted=False).result
        if is_error:
            self._memory.tell(objection, self)
        return result
