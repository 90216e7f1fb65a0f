"""Trying mask_model on a leaking model, so that the audit only advises what it has seen work."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._models.calls.declaration import MaskMeans, spelled
from .._models.in_place import mask_model
from .isolation import Isolation
from .report import PaddingReport

Alone = list[str] | Literal[True]

_MOST_ROUNDS = 4  # of adding modules to alone=, since a leak hides those after it
# After this many seconds, and this many times the audit's own, only alone=True is still tried.
_SECONDS, _AUDITS = 10, 5


@dataclass
class Trials:
    state: Isolation
    before: PaddingReport
    audit: Callable[[], PaddingReport]
    ways: list[Any]  # to say what is padded: a name, and a declaration if that is ambiguous
    added: str | None  # the mask's name, if the model was not given it
    mask_means: MaskMeans
    seconds: float  # that the audit took

    def _culprits(self, alone: Alone) -> list[str] | None:
        """The modules that still leak or are unsure, or None if the model cannot be checked."""
        with self.state.scratch(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This call of mask_model replaces")
            try:
                model = mask_model(
                    self.state.model,
                    self.ways[0],
                    mask_means=self.mask_means,
                    alone=alone,
                    if_unsure="ignore",
                )
                after = self.audit()
            except Exception:
                return None
            settings = model.forward.settings  # type: ignore[attr-defined]
        if settings.is_ambiguous and len(self.ways) > 1:
            self.ways = self.ways[1:]
            return self._culprits(alone)
        is_checked = after.checked and len(after.skipped) <= len(self.before.skipped)
        found = [*settings.unsure_in] or [leak.module for leak in after.leaks]
        return found if found or is_checked else None

    def _search(self) -> Alone | None:
        deadline = time.monotonic() + max(_SECONDS, _AUDITS * self.seconds)
        alone: list[str] = []
        for _ in range(_MOST_ROUNDS):
            culprits = self._culprits(alone)
            if culprits == []:
                for path in list(alone) if len(alone) > 1 else ():
                    fewer = [other for other in alone if other != path]
                    if time.monotonic() < deadline and self._culprits(fewer) == []:
                        alone = fewer
                return alone
            if (
                not culprits
                or "" in culprits
                or {*culprits} <= {*alone}
                or time.monotonic() > deadline
            ):
                break
            alone = list(dict.fromkeys([*alone, *culprits]))
        return True if self._culprits(True) == [] else None

    def advise(self) -> None:
        """End the report with the call that mends the model, and put it first in each fix."""
        if (alone := self._search()) is None:
            self.before._remedy = "The audit has tried mask_model, and it does not mend this model."
            return
        way = self.ways[0]
        options = (
            []
            if way == self.added == "mask"
            else [repr(way) if isinstance(way, str) else spelled(way)]
        )
        options += [f"mask_means={self.mask_means!r}"] * (self.mask_means != "included")
        options += [f"alone={alone!r}"] * bool(alone)
        call = f"mask_model({', '.join(['model', *options])})"
        then = f", and pass {self.added}=" if self.added else ""
        advice = f"Call {call}{then}. The audit has tried that: the model then passes."
        self.before.leaks = [
            replace(leak, fix=f"{advice}\n    By hand: {leak.fix}") for leak in self.before.leaks
        ]
        self.before._remedy = (
            f"This line mends the model{then.replace(', and', ', if you')}:\n{call}"
        )
