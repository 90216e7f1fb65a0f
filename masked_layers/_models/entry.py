"""A call with a mask that has entered a masked model, from its arguments to its result."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from .calls import conventions
from .calls.containers import opened
from .calls.declaration import Arguments, Declaration, MaskMeans, call_with, names_in, spelled
from .calls.extents import included, is_numbers
from .calls.one_name import BATCH_AXES, OneName, Reading
from .calls.samples import Samples, Terms
from .calls.trees import holders_in, tensors_in
from .eager.route import Objection
from .held import Held, Memory
from .routes import Choice, choose, explainer
from .settings import Settings
from .trust import ranks

if TYPE_CHECKING:
    from .graph.cache import Graphs

_log = logging.getLogger("masked_layers")


class Compilable(NamedTuple):
    """In place of a result: the work that is left, which the compiler may take."""

    run: Callable[[], Any]


class Entry:
    """One way into a model. `masks` is a declaration, or one mask's name."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        masks: Declaration | str,
        means: MaskMeans,
        settings: Settings,
        alone: Collection[nn.Module] = (),
    ) -> None:
        """`alone` are the modules that run on one sample at a time, which may include `model`."""
        self._model, self._forward, self._masks, self._means = model, forward, masks, means
        self._settings, self._alone, self._is_alone = settings, alone, model in alone
        self.names = (masks,) if isinstance(masks, str) else tuple(masks)
        self.arguments = Arguments(forward, self.names)
        self._one_name = OneName(self.names[0], means, self.arguments.named)
        self._memory = Memory(model, forward, settings.skip_padding, self._tell)
        # Under one name, the mask may be meant for what a forward passes its **kwargs on to.
        is_passed_on = self.arguments.has_keywords and isinstance(masks, str)
        self._left_out = [] if is_passed_on else self.arguments.added

    @functools.cached_property
    def _graphs(self) -> "Graphs":
        from .graph.cache import Graphs  # with its tables, which most programs never need
        from .graph.capture.recording import Purpose

        return Graphs(Purpose(owner=self._model, oracle=self._memory.eager.oracle))

    def without_masking(self, given: Mapping[str, Any], positional: int) -> Any:
        values = {name: value for name, value in given.items() if name not in self._left_out}
        return call_with(self._forward, values, positional)

    def run(self, given: Mapping[str, Any], positional: int, is_compiled: bool = False) -> Any:
        held = self.hold(given, positional)
        if held is None:
            return self._run_uncovered(given, positional)
        return self.run_held(
            held, functools.partial(self.without_masking, given, positional), is_compiled
        )

    def run_held(self, held: Held, as_it_is: Callable[[], Any], is_compiled: bool = False) -> Any:
        samples = held.samples
        if ranks.is_distributed() and self._shards_what_runs_alone():
            raise RuntimeError(ranks.NO_LOOP)
        if not samples.is_full() and samples.alive():
            if isinstance(self._masks, str) and (other := held.other_reading()) is not None:
                self._tell_ambiguous(other, samples.terms.masks)
            held.note_a_cache()
        result, prefers_graphs = None, self._settings.skip_padding
        while result is None:  # a route that has been undone is not chosen again
            choice = choose(
                self._forward, samples, lambda: self._graphs, held, prefers_graphs, is_compiled
            )
            is_plain = choice.route == "plain" or not samples.count
            if is_plain:
                result = (Compilable(as_it_is) if is_compiled else as_it_is(),)
            else:
                result = self._run_by(choice, held, is_compiled)
        self._report(choice._replace(route=choice.route or "eager"), held)
        if choice.route == "eager":  # a check has passed, but a larger batch may fail it
            self._settings.unsure_in |= dict.fromkeys(held.doubted)
        return result[0]

    def _shards_what_runs_alone(self) -> bool:
        """A module that is sharded as a whole gathers once, before its `forward` begins."""
        inner = [part for own in self._alone for part in list(own.modules())[1:]]
        return any(map(ranks.is_sharded, inner))

    def _report(self, choice: Choice, held: Held | None = None) -> None:
        _log.info("%s takes the %s route (%s)", type(self._model).__name__, *choice[:2])
        samples, skipped = (held.samples, held.skipped) if held else (None, 0.0)
        self._settings.explain = explainer(choice, samples, vars(self).get("_graphs"), skipped)

    def _run_by(self, choice: Choice, held: Held, is_compiled: bool) -> tuple[Any] | None:
        if choice.route == "graph" and choice.plan is not None:
            from .graph.results import prepare_as_the_model, run_as_the_model

            if is_compiled and (run := prepare_as_the_model(held.samples, choice.plan)):
                return (Compilable(run),)
            return (run_as_the_model(self._forward, held.samples, choice.plan),)
        if choice.route == "eager":
            return held.run_eager()
        if choice.route == "loop" and held.samples.alive():
            return held.run_loop()
        return (held.run_unsure(choice.reason),)

    def hold(self, given: Mapping[str, Any], positional: int) -> Held | None:
        """None if the masks cover nothing in this call."""
        if conventions.has_a_filled_cache(given):
            return None
        dotted = conventions.dotted_names(given)
        if isinstance(self._masks, str):
            declared = self._worked_out(given)
        else:
            values = opened(given, [*names_in(self._masks), *dotted])
            declared = conventions.completed(self._masks, values, self.arguments.named)
        values = opened(given, names_in(declared))
        if not any(
            values.get(mask) is not None and values.get(name) is not None
            for mask, covered in declared.items()
            for name in covered
        ):
            return None
        axes = BATCH_AXES if isinstance(self._masks, str) else (0,)
        try:
            samples = Samples(
                values, Terms(declared, self._means, positional, self._left_out, axes)
            )
        except ValueError:
            if holders_in([*given.values()]):  # the mask covers what the cache holds as well
                return None
            raise
        return Held(self._memory, conventions.with_own_positions(samples), self._is_alone)

    def _worked_out(self, given: Mapping[str, Any]) -> Declaration:
        ordered = {name: given[name] for name in self.arguments.positional if name in given}
        mask = opened(given, self.names)[self.names[0]]
        reading = self._one_name.read(ordered | dict(given), mask)
        if reading.doubt is not None and not self._includes_all(mask):
            self._tell_ambiguous(reading)
        return reading.declared

    def _tell_ambiguous(self, reading: Reading, other: Declaration | None = None) -> None:
        calls = [f"mask_model(model, {spelled(own)})" for own in (reading.declared, other) if own]
        self._settings.is_ambiguous = True
        self._settings.unsure(
            reading.doubt,
            f"mask_model cannot vouch for the inputs: {reading.doubt}. Say what is padded, as in "
            f"{' or '.join(calls)}.",
        )

    def _includes_all(self, mask: Any) -> bool:
        is_positions = isinstance(mask, Tensor) and not is_numbers(self._means)
        return is_positions and bool(included(self.names[0], mask, self._means).all())

    def _run_uncovered(self, given: Mapping[str, Any], positional: int) -> Any:
        """The model's own masking is all there is."""
        name, mask = type(self._model).__name__, opened(given, self.names).get(self.names[0])
        if holders_in([*given.values()]):
            reason = "it continues from a cache"
            is_placed = self._means == "included" and conventions.has_own_positions(mask, given)
            if not (self._includes_all(mask) or (is_placed and self._memory.takes_steps)):
                self._settings.unsure(
                    "cache",
                    f"mask_model cannot vouch for a step of {name} that continues from a cache: "
                    "the model needs more than its attention mask, or is not given each sample's "
                    "positions. Pass use_cache=False.",
                )
        elif not isinstance(self._masks, str):
            reason = f"{spelled(self._masks)} names none of {[*given]}"
            self._settings.unsure("uncovered", f"mask_model masks nothing, since {reason}.")
        elif self._includes_all(mask):
            reason = "nothing is padded"
        else:
            shapes = {n: [*x.shape] for n, own in given.items() for x in tensors_in(own)[:1]}
            raise ValueError(
                f"{self.names[0]} of shape {shapes.get(self.names[0], [len(mask)])} must be [N, *] "  # type: ignore[arg-type]
                f"for the padded axes of an input, but none has them: {shapes}. pad_sequences "
                "makes a batch and its mask of a list of tensors."
            )
        self._report(Choice("plain", reason))
        return self.without_masking(given, positional)

    def _tell(self, objection: Objection, held: Held) -> None:
        """No route is left."""
        path, where = (
            (objection.place.path, objection.place.line) if objection.place else ("", None)
        )
        self._settings.unsure_in[path] = None
        message = f"mask_model cannot vouch for {objection}. It cannot take the samples one by one "
        message += f"instead, since {held.bar_to_the_loop()}. {self._advice(path, held)}"
        self._settings.unsure((path, where), message.strip(), where)

    def _advice(self, path: str, held: Held) -> str:
        samples, declared = held.samples, held.samples.terms.masks
        if held.kind.habits.error is None and not self._is_alone:
            option = f"alone=[{path!r}]" if path else "alone=True"
            return f"To run that on each sample without its padding, pass {option} to mask_model."
        undeclared = {
            name: axes
            for name, x, role in zip(samples.names, samples.tensors, samples.roles, strict=True)
            if not role.padded
            if (
                axes := [
                    a for a, n in enumerate(x.shape) if n in samples.widths and a != role.batch
                ]
            )
        }
        if isinstance(self._masks, str):
            self._settings.is_ambiguous = True
            call = f"mask_model(model, {spelled(declared)})"
            return f"If it has misread what is padded, correct this: {call}."
        if undeclared:
            whole: dict[str, Any] = {
                **declared,
                self.names[0]: {**declared[self.names[0]], **undeclared},
            }
            call = f"mask_model(model, {spelled(whole)})"
            return f"{[*undeclared]} may be padded too. If so, call {call}."
        return ""
