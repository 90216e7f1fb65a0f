"""One call of a masked model: followed call by call if that is possible, and else run apart."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor, nn

from .._core.runtime import BatchNorm, has_hooks, is_eager_in_reverse_mode
from .._nn.normalization import MaskedBatchNorm
from .apart import Apart, can_run, holds_state, leaves_of, mapped, module_apart
from .deferring import Deferred, PlaceholderError
from .inputs import Inputs, Padding, rolled
from .layout import Layout
from .tracker import Restart, Settings, Tracker

Run = Callable[[dict[str, Any]], Any]

_LARGE_IMAGE, _MOSTLY_INCLUDED = 96 * 96, 0.85


class Pass:
    def __init__(
        self,
        model: nn.Module,
        run: Run,
        given: dict[str, Any],
        padding: Padding,
        settings: Settings,
    ) -> None:
        self._model, self._run, self._given = model, run, given
        self._padding, self._settings, self._lengths = padding, settings, padding.lengths
        self._rejected: set[tuple[str, int]] = set()
        self.layouts: list[Layout] = []  # of the result's tensors

    def _start(self, *rejected: tuple[str, int]) -> tuple[Inputs, Tracker]:
        self._padding.lengths = self._lengths
        inputs = Inputs(self._given, self._padding, self._rejected | {*rejected})
        tracker = Tracker(self._model, self._settings, self._padding.lengths[0])
        for x, layout in inputs.layouts:
            tracker.note(x, layout)
        tracker.doubtable = inputs.guesses
        return inputs, tracker

    def result(self, is_alone: bool = False) -> Any:
        inputs, tracker = self._start()
        if not inputs.has_padded_data:
            return self._without_padded_input(tracker)
        if self._padding.present is None and all(
            factor.holds.is_full()  # type: ignore[union-attr]
            for _, own in inputs.layouts
            for factor in own.padded()
        ):
            return self._run(self._given)
        if is_alone and tracker.alive:
            return self._apart()[0]
        may_run_apart = self._may_run_apart()
        settings, kind = self._settings, (*self._given, self._model.training)
        may_skip = settings.skip_padding and not settings.unsure_in
        if (
            may_skip
            and may_run_apart
            and settings.are_separate.get(kind)
            and self._is_quicker_apart(inputs)
        ):
            return self._apart()[0]
        may_defer = kind not in settings.cannot_defer
        while True:
            tracker.may_run_apart, tracker.may_skip = may_run_apart, may_skip
            tracker.may_restart = self._may_restart()
            is_deferring = may_defer and may_skip and tracker.may_restart
            tracker.deferred = Deferred(is_deferring and self._may_defer(inputs))
            try:
                result = self._followed(inputs, tracker)
                if not may_defer:
                    settings.cannot_defer.add(kind)
                if may_skip and tracker.count > 1:
                    settings.are_separate[kind] = not tracker.mixes_samples
                return result
            except PlaceholderError:
                may_defer, (inputs, tracker) = False, self._start()
                continue
            except Restart as restart:
                wrong, is_unsure = restart.wrong_guess, restart.without_skipping
            if is_unsure:
                may_skip = False
            elif wrong is not None:
                self._rejected.add((wrong.name, wrong.axis))
            else:
                may_run_apart = False
                with suppress(Exception):  # as a model does that takes one length only
                    result, has_loss = self._apart()
                    if not has_loss:
                        return result
                self._settings.has_loss.add(tuple(self._given))
            inputs, tracker = self._start()

    def _without_padded_input(self, tracker: Tracker) -> Any:
        if any(holds_state(value) for value in self._given.values()):
            tracker.unsure("the mask", "it covers more than the inputs, as it does with a cache")
            return self._run(self._given)
        shapes = {name: list(x.shape) for name, x in self._given.items() if isinstance(x, Tensor)}
        raise ValueError(
            f"{self._padding.name} of shape {self._padding.shape} must be [N, *] for the padded "
            f"axes of an input, but none has them: {shapes}."
        )

    def _may_run_apart(self) -> bool:
        """Whether that would give what following the samples gives."""
        return tuple(self._given) not in self._settings.has_loss and self._may_restart()

    def _is_quicker_apart(self, inputs: Inputs) -> bool:
        """On a CPU, large images gain nothing from a batch, and each layer pays for the padding."""
        sizes = [math.prod(own) for own in zip(*(h.each for h in self._lengths), strict=True)]
        share = sum(sizes) / (len(sizes) * math.prod(holds.size for holds in self._lengths))
        is_large = sum(sizes) >= _LARGE_IMAGE * len(sizes) and self._padding.present is None
        is_plain = all(x.is_cpu for x, _ in inputs.layouts) and not inputs.guesses
        return len(self._lengths) > 1 and is_large and is_plain and share < _MOSTLY_INCLUDED

    def _may_restart(self) -> bool:
        """Whether a pass that is given up leaves nothing behind."""
        modules = self._model.modules()
        return not (
            any(m.training and isinstance(m, (BatchNorm, MaskedBatchNorm)) for m in modules)
            or any(holds_state(value) for value in self._given.values())
        )

    def _may_defer(self, inputs: Inputs) -> bool:
        """Hooks keep tensors, and on an accelerator the check of the result would be a wait."""
        is_on_cpu = all(x.is_cpu for x, _ in inputs.layouts)
        has_any = any(map(has_hooks, islice(self._model.modules(), 1, None)))
        return is_on_cpu and not has_any and is_eager_in_reverse_mode()

    def _followed(self, inputs: Inputs, tracker: Tracker) -> Any:
        try:
            result = tracker.run(self._run, inputs.values)
        except Exception:
            if tracker.deferred.was_used:  # an error of the model's own will come again
                raise PlaceholderError from None
            raise
        finally:
            tracker.deferred.stop()
        tracker.deferred.check_result(x for x in leaves_of(result) if isinstance(x, Tensor))
        tracker.settle_unseen()
        tracker.has_skipped = False  # it has skipped no axis that is a guess
        for guess in inputs.guesses:
            if guess.is_used and not guess.is_confirmed:
                tracker.unsure(f"the input {guess.name!r}", _ambiguity(guess.axis))
        return self._restored(result, tracker)

    def _restored(self, result: Any, tracker: Tracker) -> Any:
        """With each sample on the side that the caller padded it on."""
        done: dict[int, Tensor] = {}

        def restore(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            layout = tracker.layout(leaf)
            is_unmarked = not layout.batch() and all(factor.axis for factor in layout.factors)
            if is_unmarked and layout.padded() and len(leaf) == tracker.count:  # made with len(x)
                layout = layout._replace(factors=(*layout.factors, *self._padding.samples(0)))
            self.layouts.append(layout)
            return done.setdefault(id(leaf), rolled(leaf, layout, -1))

        self.layouts = []
        restored = mapped(restore, result)
        return restored if any(holds.starts for holds in self._lengths) else result

    def _apart(self) -> tuple[Any, bool]:
        inputs, tracker = self._settled()
        apart, name = Apart(tracker, inputs.values), self._padding.name
        lists = {
            key: value
            for key, value in inputs.values.items()
            if isinstance(value, (list, tuple))
            and (key == name or list(value) == [*self._lengths[0].each])
        }

        def run(own: dict[str, Any]) -> Any:
            if lists or self._padding.present is not None:
                return self._run_one(own, lists, inputs)
            return self._run(own)

        result, has_loss = module_apart(self._model, run, apart)
        return self._restored(result, tracker), has_loss

    def _run_one(self, own: dict[str, Any], lists: dict[str, Any], inputs: Inputs) -> Any:
        """With its own length in a Python list, and with its holes masked."""
        name, factor = next(
            (name, layout.padded()[0])
            for name, value in inputs.values.items()
            for x, layout in inputs.layouts
            if x is value and layout.padded()
        )
        rows = len(own[name]) if factor.axis else own[name].shape[1]
        own = own | {
            key: type(old)([own[name].shape[factor.axis]] * rows) for key, old in lists.items()
        }
        if self._padding.present is None:
            return self._run(own)
        padding = Padding(self._padding.name, own[self._padding.name], self._padding.means)
        if padding.is_absent():
            return self._run(own)
        return Pass(self._model, self._run, own, padding, self._settings).result()

    def _settled(self) -> tuple[Inputs, Tracker]:
        """Of several axes that could be padded, take those without which the model still runs."""
        inputs, tracker = self._start()
        if not inputs.guesses:
            return inputs, tracker
        guessed = [(guess.name, guess.axis) for guess in inputs.guesses]
        trials = [[], *([one] for one in guessed)]
        trials += [
            [other for other in guessed if other != one]
            for one in guessed[: 9 * (len(guessed) > 2)]
        ]
        working = []
        for rejected in trials:
            inputs, tracker = self._start(*rejected)
            if inputs.has_padded_data and can_run(
                self._model, self._run, Apart(tracker, inputs.values)
            ):
                working.append((inputs, tracker))
        if len(working) > 1:
            working[0][1].unsure(f"the input {guessed[0][0]!r}", _ambiguity(guessed[0][1]))
        return working[0] if working else self._start()


def _ambiguity(axis: int) -> str:
    return (
        f"its axis {axis} has the mask's length, but may not be padded. A mask with size 1 along "
        "the other axes, such as mask[:, :, None], or padding to another length settles that"
    )
