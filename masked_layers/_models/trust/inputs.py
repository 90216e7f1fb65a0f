"""Doubts about how a call's inputs are read. Each is settled once for a form of call."""

from collections.abc import Callable
from typing import Any

from ..calls.conventions import advice_for
from ..calls.declaration import spelled
from ..calls.images import ByPrompt
from ..calls.reading import UnclearError
from ..calls.samples import Samples
from . import readings
from .reach import Reach
from .rehearsal import ModelError

_MOST_FORMS = 256


def _form_of(samples: Samples) -> Any:
    return *samples.given, *samples.roles, *samples.lists


class InputChecks:
    def __init__(
        self, model: Callable[..., Any], reach: Callable[[], Reach], is_worked_out: bool
    ) -> None:
        """`is_worked_out` says that the declaration comes from one mask's name."""
        self._model, self._reach, self._is_worked_out = model, reach, is_worked_out
        self._settled: dict[Any, Any] = {}

    def _once(self, question: str, samples: Samples, settle: Callable[..., Any], *args: Any) -> Any:
        """An error is not remembered, since it may belong to this batch."""
        if (key := (question, _form_of(samples))) not in self._settled:
            answer = settle(self._model, self._reach(), samples, *args)
            self._settled = dict([*self._settled.items(), (key, answer)][-_MOST_FORMS:])
            return answer
        return self._settled[key]

    def settled(self, samples: Samples) -> Samples:
        """Returns the samples as they are meant, or raises an `UnclearError`."""
        lists = [samples.given[name] for name in samples.lists]
        has_lists = not all(isinstance(own, ByPrompt) or samples.are_lengths(own) for own in lists)
        if has_lists and not self._once("lists", samples, readings.lists_by_sample):
            samples = Samples(samples.given, samples.terms._replace(has_lists=False))
        if self._is_worked_out and len({*samples.names}) > 1 and readings.in_doubt(samples):
            # A length of 1 would broadcast, and so tells nothing.
            rows = [
                n for n, own in enumerate(samples.lengths) if min(own) > 1 and own != samples.widths
            ]
            if rows:
                self._once("axes", samples, readings.check_padded_axes, samples.by_size(rows)[0])
        return samples

    def check_who_shares(self, samples: Samples) -> None:
        if samples.count > 1:
            self._once("shared", samples, readings.check_who_shares)

    def explain(self, samples: Samples, error: ModelError) -> None:
        """Raises an `UnclearError` if a sample may have failed because an input was misread."""
        if samples.count > 1:
            readings.check_who_shares(self._model, self._reach(), samples)
        declared = samples.terms.masks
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
        known = advice_for(samples.given)
        if not (known or undeclared or self._is_worked_out) or not readings.takes_the_batch(
            self._model, self._reach(), samples
        ):
            return
        if known:
            raise UnclearError(f"a sample by itself raises {error} {known}") from error.cause
        first = next(iter(declared))
        whole: Any = {**declared, first: {**declared[first], **undeclared}}
        advice = (
            f"{[*undeclared]} may be padded too. If so, call"
            if undeclared
            else "If it has misread what is padded, correct"
        )
        if undeclared or len({*samples.names}) > 1:
            raise UnclearError(
                f"a sample by itself raises {error}. {advice} mask_model(model, {spelled(whole)})."
            ) from error.cause
