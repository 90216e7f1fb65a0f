"""One call of a masked model: followed call by call if that is possible, and else run apart."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.runtime import BatchNorm, are_saves_hooked, has_hooks, is_eager_in_reverse_mode
from ..._nn.normalization import MaskedBatchNorm
from ..shared import inference
from ..shared.extents import is_numbers
from ..shared.settings import Settings
from .apart import (
    Apart,
    TogetherError,
    can_run,
    holders_in,
    holds_state,
    leaves_of,
    mapped,
    module_apart,
)
from .deferring import Deferred, PlaceholderError
from .effects import CollectiveError, Snapshot, WithoutCollectives, is_same, users_hooks
from .inputs import Inputs, Masks, rolled
from .layout import Layout
from .sizes import plain, retire, thread
from .skipping import Skipper
from .tracker import Restart, Tracker

Run = Callable[[dict[str, Any]], Any]

_LARGE_IMAGE, _MOSTLY_INCLUDED = 96 * 96, 0.85
_log = logging.getLogger("masked_layers")


class Pass:
    def __init__(
        self, model: nn.Module, run: Run, given: dict[str, Any], masks: Masks, settings: Settings
    ) -> None:
        self._model, self._run, self._given, self._masks = model, run, given, masks
        self._settings, self._kind = settings, (*given, model.training)
        self._rejected: set[tuple[str, int]] = set()
        self._has_cache = any(map(holds_state, given.values()))
        self._modules: list[nn.Module] = []
        self.layouts: list[Layout] = []  # of the result's tensors

    def _start(self, *rejected: tuple[str, int]) -> tuple[Inputs, Tracker]:
        inputs = Inputs(self._given, self._masks, self._rejected | {*rejected})
        return inputs, self._tracker_for(inputs)

    def _tracker_for(self, inputs: Inputs) -> Tracker:
        held = [holds for padding in inputs.paddings for holds in padding.lengths]
        tracker = Tracker(self._model, self._settings, held)
        for x, layout in inputs.layouts:
            tracker.note(x, layout)
        tracker.doubtable = inputs.guesses
        tracker.counts = {n: name for name, n in self._given.items() if type(n) is int and n > 0}
        return tracker

    def _log(self, route: str) -> None:
        _log.info("mask_model runs %s %s", type(self._model).__name__, route)

    def result(self, is_alone: bool = False, is_one_sample: bool = False) -> Any:
        try:
            inputs = Inputs(self._given, self._masks)
        except ValueError:
            if not self._has_cache or self._masks.covered is None:
                raise
            return self._with_a_cache()
        if inputs.paddings and (not inputs.layouts or (inputs.covered and inputs.is_absent())):
            self._log("as it is, since nothing is padded")
            return self._run(self._given)
        if not inputs.covered:
            return self._with_a_cache() if self._has_cache else self._without_padded_input(inputs)
        self._modules, tracker = list(self._model.modules()), self._tracker_for(inputs)
        for name, doubt in inputs.doubts.items():
            tracker.ambiguous(name, doubt, inputs.declaration())
        if is_alone and tracker.alive:
            self._log("on each sample apart, as alone= says")
            return self._apart(is_asked=True)
        settings, kind = self._settings, self._kind
        may_run_apart = not is_one_sample and self._may_run_apart() and bool(tracker.alive)
        may_skip = settings.skip_padding and not settings.unsure_in
        # Gradient checkpointing around the model needs its second run to be like its first.
        reason = settings.apart.get(kind) if settings.apart and not are_saves_hooked() else None
        if may_skip and settings.are_separate.get(kind) and self._is_quicker_apart(inputs):
            reason = "that is quicker for large images"
        if may_run_apart and reason:
            with suppress(TogetherError):
                return self._apart_because(reason)
            may_run_apart = False
        return self._followed_if_possible(inputs, tracker, may_run_apart, may_skip)

    def _followed_if_possible(
        self, inputs: Inputs, tracker: Tracker, may_run_apart: bool, may_skip: bool
    ) -> Any:
        settings, kind = self._settings, self._kind
        may_defer, may_hash = kind not in settings.cannot_defer, self._has_cache
        before = None if self._has_cache else Snapshot(self._modules)
        while True:
            tracker.may_run_apart, tracker.may_hash = may_run_apart, may_hash
            tracker.may_restart = before is not None
            is_deferring = may_defer and may_skip and tracker.may_restart
            tracker.deferred = Deferred(is_deferring and self._may_defer(inputs))
            tracker.skipper = Skipper(tracker.deferred) if may_skip else None
            try:
                result = self._followed(inputs, tracker)
                if not may_defer:
                    settings.cannot_defer.add(kind)
                if may_skip and tracker.count > 1:
                    settings.are_separate[kind] = not tracker.mixes_samples
                self._log("on the batch, and follows each call")
                return result
            except PlaceholderError:
                restart, may_defer = None, False
            except Restart as given_up:
                restart = given_up
            self._undo(before)
            if restart is not None and restart.without_skipping:
                may_skip = False
            elif restart is not None and restart.wrong_guess is not None:
                self._rejected.add((restart.wrong_guess.name, restart.wrong_guess.axis))
            elif restart is not None:
                with suppress(TogetherError):
                    if may_run_apart:
                        result = self._apart_because(restart.reason)
                        settings.apart[kind] = restart.reason
                        return result
                may_run_apart, may_hash = False, True
            inputs, tracker = self._start()

    def _undo(self, before: Snapshot | None) -> None:
        if before is not None and not before.restore():
            self._tell_repeated("a write to a large buffer")
        if users_hooks(self._modules[1:]):
            self._tell_repeated("the hooks of its submodules")

    def _tell_repeated(self, what: str) -> None:
        self._settings.tell(
            what,
            f"mask_model has run the forward of {type(self._model).__name__} more than once in a "
            f"call, which repeats {what}. The masked_layers logger says why, at level INFO. Name "
            "the module that needs it in alone=, so that the rest runs once.",
        )

    def _with_a_cache(self) -> Any:
        """The model's own masking is all there is, which earlier passes may have vouched for."""
        name, settings = self._masks.names[0], self._settings
        if settings.needs_more_than_attention is not False or not self._has_own_positions(name):
            message = (
                f"mask_model cannot vouch for a step of {type(self._model).__name__} that "
                "continues from a cache: the model needs more than its attention mask, or is not "
                "given each sample's positions. Pass use_cache=False."
            )
            if settings.if_unsure == "raise":
                raise RuntimeError(message)
            settings.tell("cache", message)
        self._log("as it is, since it continues from a cache")
        return self._run(self._given)

    def _has_own_positions(self, name: str) -> bool:
        mask, positions = self._given.get(name), self._given.get(inference.POSITIONS)
        if not (isinstance(mask, Tensor) and isinstance(positions, Tensor) and mask.ndim == 2):
            return False
        is_new = mask[:, -positions.shape[-1] :].bool()
        own = mask.long().cumsum(1)[:, -positions.shape[-1] :] - 1
        return self._masks.means == "included" and bool(((positions == own) | ~is_new).all())

    def _without_padded_input(self, inputs: Inputs) -> Any:
        shapes = {name: list(x.shape) for name, x in self._given.items() if isinstance(x, Tensor)}
        if self._masks.covered is None:
            raise ValueError(
                f"{inputs.paddings[0].name} of shape {inputs.paddings[0].shape} must be [N, *] for "
                f"the padded axes of an input, but none has them: {shapes}."
            )
        message = (
            f"mask_model masks nothing, since {self._masks.covered} names none of {[*self._given]}."
        )
        self._settings.tell("uncovered", message)
        return self._run(self._given)

    def _may_run_apart(self) -> bool:
        """Whether that would give what following the samples gives."""
        return not (
            self._has_cache
            or self._kind in self._settings.together
            or isinstance(n := self._given.get(inference.LAST_COLUMNS, 0), Tensor)
            or n
            or any(
                m.training and isinstance(m, (BatchNorm, MaskedBatchNorm)) for m in self._modules
            )
        )

    def _is_quicker_apart(self, inputs: Inputs) -> bool:
        """On a CPU, large images gain nothing from a batch, and each layer pays for the padding."""
        padding = inputs.paddings[0]
        sizes = [math.prod(own) for own in zip(*(h.each for h in padding.lengths), strict=True)]
        share = sum(sizes) / (len(sizes) * math.prod(holds.size for holds in padding.lengths))
        is_large = sum(sizes) >= _LARGE_IMAGE * len(sizes) and padding.present is None
        is_plain = all(x.is_cpu for x, _ in inputs.layouts) and not inputs.guesses
        is_plain = is_plain and not users_hooks(self._modules[1:])
        return len(padding.lengths) > 1 and is_large and is_plain and share < _MOSTLY_INCLUDED

    def _may_defer(self, inputs: Inputs) -> bool:
        """Hooks keep tensors, and on an accelerator the check of the result would be a wait."""
        is_on_cpu = all(x.is_cpu for x, _ in inputs.layouts)
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        return (
            is_on_cpu
            and is_alone
            and not any(map(has_hooks, self._modules[1:]))
            and is_eager_in_reverse_mode()
        )

    def _followed(self, inputs: Inputs, tracker: Tracker) -> Any:
        earlier = len(thread.sizes)
        try:
            result = tracker.run(self._run, inputs.values)
        except Exception as error:
            if tracker.deferred.was_used:  # an error of the model's own will come again
                raise PlaceholderError from None
            if tracker.may_restart and (
                tracker.has_refused_a_hash or (tracker.has_failed and tracker.may_run_apart)
            ):
                raise Restart(reason=f"it raises {error!r:.80} on the padded batch") from None
            raise
        finally:
            tracker.deferred.stop()
            sizes, thread.sizes[earlier:] = thread.sizes[earlier:], []
            if not tracker.will_repeat:
                retire(sizes, chain(self._modules, holders_in([*self._given.values()])))
        tracker.deferred.check_result(x for x in leaves_of(result) if isinstance(x, Tensor))
        tracker.may_restart = False  # it has skipped no axis that is a guess
        for guess in inputs.guesses:
            if guess.is_used and not guess.is_confirmed:
                tracker.ambiguous(guess.name, _ambiguity(guess.axis), inputs.declaration(guess))
        needed = self._settings.needs_more_than_attention
        self._settings.needs_more_than_attention = (
            needed or tracker.has_mended or not tracker.is_sure
        )
        return self._restored(result, inputs, tracker)

    def _restored(self, result: Any, inputs: Inputs, tracker: Tracker) -> Any:
        """With each sample on the side that the caller padded it on."""
        done: dict[int, Tensor] = {}
        given = {(h.each, h.size): h for padding in inputs.paddings[::-1] for h in padding.lengths}

        def restore(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return plain(leaf)
            layout = tracker.layout(leaf)
            is_unmarked = not layout.batch() and all(factor.axis for factor in layout.factors)
            if is_unmarked and layout.padded() and len(leaf) == tracker.count:  # made with len(x)
                layout = layout._replace(factors=(*layout.factors, *inputs.paddings[0].samples(0)))
            self.layouts.append(layout := layout.placed_as(given))
            return done.setdefault(id(leaf), rolled(leaf, layout, -1))

        self.layouts = []
        return mapped(restore, result)

    def _apart_because(self, reason: str) -> Any:
        self._log(f"on each sample apart, since {reason}")
        before = Snapshot(self._modules)
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        try:
            with WithoutCollectives() if is_distributed else nullcontext():
                return self._apart(before)
        except Warning:  # which the user has made an error
            raise
        except Exception as error:  # as a model raises that takes one length only
            if isinstance(error, (TogetherError, CollectiveError)):
                self._settings.together.add(self._kind)
            self._undo(before)
            raise TogetherError from error

    def _apart(self, before: Snapshot | None = None, is_asked: bool = False) -> Any:
        """With a snapshot, each sample finds the model as it was, and the last's changes stay."""
        (inputs, tracker), changes = self._settled(), list[Any]()

        def run(own: dict[str, Any], is_for_shapes: bool = False) -> Any:
            if before is None or is_for_shapes:
                return self._run_one(own, inputs)
            self._undo(before) if changes else None
            result = self._run_one(own, inputs)
            changes.append(before.changes())
            return result

        result = module_apart(self._model, run, Apart(tracker, inputs.values), is_asked)
        if not all(is_same(own, changes[0]) for own in changes):
            self._tell_repeated("its changes to attributes and buffers, of which the last stay")
        return self._restored(result, inputs, tracker)

    def _run_one(self, own: dict[str, Any], inputs: Inputs) -> Any:
        """With its own length in a Python list, and with its holes masked."""
        name, (axis, *_) = next(iter(inputs.covered.items()))
        lengths = list(inputs.paddings[0].lengths[0].each)
        for key, old in inputs.values.items() if isinstance(own[name], Tensor) else ():
            if isinstance(old, (list, tuple)) and (
                key in self._masks.names or [n for n in old if type(n) is int] == lengths
            ):
                value = 1.0 if self._masks.means == "fractions" else own[name].shape[axis]
                own = own | {key: type(old)([value] * own[name].shape[0 if axis else 1])}
        if is_numbers(self._masks.means) or all(p.present is None for p in inputs.paddings):
            return self._run(own)
        return Pass(self._model, self._run, own, self._masks, self._settings).result(
            is_one_sample=True
        )

    def _settled(self) -> tuple[Inputs, Tracker]:
        """Of several axes that could be padded, take those without which the model still runs."""
        inputs, tracker = self._start()
        guessed = [(guess.name, guess.axis) for guess in inputs.guesses]
        trials = [[], *([one] for one in guessed)]
        trials += [
            [other for other in guessed if other != one]
            for one in guessed[: 9 * (len(guessed) > 2)]
        ]
        working = []
        for rejected in trials if guessed else ():
            own = self._start(*rejected)
            if own[0].covered and can_run(self._model, self._run, Apart(own[1], own[0].values)):
                working.append(own)
        if len(working) > 1:
            name, axis = guessed[0]
            working[0][1].ambiguous(name, _ambiguity(axis), working[0][0].declaration())
        return working[0] if working else (inputs, tracker)


def _ambiguity(axis: int) -> str:
    return f"its axis {axis} has the mask's length, but may not be padded"
