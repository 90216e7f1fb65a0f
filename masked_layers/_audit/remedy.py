"""Trying mask_model on a leaking model, so that the audit only advises what it has seen work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from .._samples.state import State
from .._tracking.inputs import MaskMeans
from .._tracking.model import mask_model
from .report import PaddingReport

Alone = list[str] | Literal[True]

_MOST_ROUNDS = 4  # of adding modules to alone=, since a leak hides those after it


@dataclass
class Trials:
    state: State
    before: PaddingReport
    audit: Callable[[], PaddingReport]
    name: str  # of the mask's argument
    is_added: bool
    mask_means: MaskMeans

    def _culprits(self, alone: Alone) -> list[str] | None:
        """The modules that still leak or are unsure, or None if the model cannot be checked."""
        with self.state.scratch():
            try:
                model = mask_model(
                    self.state.model,
                    self.name,
                    mask_means=self.mask_means,
                    alone=alone,
                    if_unsure="ignore",
                )
                after = self.audit()
            except Exception:
                return None
            unsure = model.forward.settings.unsure_in  # type: ignore[attr-defined]
        is_checked = after.checked and len(after.skipped) <= len(self.before.skipped)
        found = [*unsure] or [leak.module for leak in after.leaks]
        return found if found or is_checked else None

    def _search(self) -> Alone | None:
        alone: list[str] = []
        for _ in range(_MOST_ROUNDS):
            culprits = self._culprits(alone)
            if culprits == []:
                for path in list(alone) if len(alone) > 1 else ():
                    fewer = [other for other in alone if other != path]
                    alone = fewer if self._culprits(fewer) == [] else alone
                return alone
            if culprits is None or "" in culprits or {*culprits} <= {*alone}:
                break
            alone = list(dict.fromkeys([*alone, *culprits]))
        return True if self._culprits(True) == [] else None

    def advise(self) -> None:
        """End the report with the call that mends the model, and put it first in each fix."""
        if (alone := self._search()) is None:
            self.before._remedy = "The audit has tried mask_model, and it does not mend this model."
            return
        options = [] if self.is_added and self.name == "mask" else [repr(self.name)]
        options += [f"mask_means={self.mask_means!r}"] * (self.mask_means != "included")
        options += [f"alone={alone!r}"] * bool(alone)
        call = f"mask_model({', '.join(['model', *options])})"
        then = f", and pass {self.name}=" * self.is_added
        advice = f"Call {call}{then}. The audit has tried that: the model then passes."
        self.before.leaks = [
            replace(leak, fix=f"{advice}\n    By hand: {leak.fix}") for leak in self.before.leaks
        ]
        self.before._remedy = (
            f"This line mends the model{then.replace(', and', ', if you')}:\n{call}"
        )
