"""Trying mask_model on a leaking model, so that the audit only advises what it has seen work."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._models.calls.declaration import MaskMeans, spelled
from .._models.in_place import mask_model
from .isolation import Isolation
from .report import PaddingReport


@dataclass
class Trials:
    state: Isolation
    before: PaddingReport
    audit: Callable[[], PaddingReport]
    ways: list[Any]  # to say what is padded: a name, and a declaration if that is ambiguous
    added: str | None  # the mask's name, if the model was not given it
    mask_means: MaskMeans

    def _mends(self, alone: bool) -> bool:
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
                return False
            settings = model.forward.settings  # type: ignore[attr-defined]
        if settings.is_ambiguous and len(self.ways) > 1:
            self.ways = self.ways[1:]
            return self._mends(alone)
        is_checked = after.checked and len(after.skipped) <= len(self.before.skipped)
        return bool(is_checked) and not (settings.was_unsure or after.leaks)

    def advise(self) -> None:
        """End the report with the call that mends the model, and put it first in each fix."""
        if (alone := next(filter(self._mends, (False, True)), None)) is None:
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
