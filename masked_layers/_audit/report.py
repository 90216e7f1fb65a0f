"""What an audit found, and how it reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from .advice import suggest_fix
from .trace import Call

_PROBES = {
    "amount": "its output changes with the amount of padding",
    "content": "its output changes with what the padding holds",
    "batch": "its output in the batch is not that of the sample alone",
    "nan": "NaN in the padding reaches its output",
    "gradient": "gradients pass through it to padded inputs",
    "parameters": "through it, the padding changes a parameter's gradient",
    "training": "in train mode it depends on the padding",
    "segments": "through it, one packed document sees another",
}


@dataclass(frozen=True)
class Leak:
    """One module that lets padding through."""

    module: str
    module_type: str
    probe: str
    error: float
    sample: int
    fix: str

    def __str__(self) -> str:
        return (
            f"{self.module or '<the model itself>'} ({self.module_type}): {_PROBES[self.probe]}\n"
            f"    probe {self.probe!r}, relative error {self.error:.2g} on sample {self.sample}\n"
            f"    Likely fix: {self.fix}"
        )


@dataclass
class PaddingReport:
    """The result of `audit_padding`. `str(report)` is the summary for people.

    Attributes:
        ok: Whether something was checked and nothing leaks. It is also the report's truth value.
        leaks: Each has `module` (the path in `named_modules()`, "" for the model itself),
            `module_type`, `probe`, `error` (relative to the valid values), `sample` and `fix`.
            The probes are "amount", "content", "batch", "gradient", "parameters", "training"
            and "segments".
        nan_leaks: The weaker finding: modules that only NaN padding disturbs. `ok` ignores them.
        checked: The probes that ran.
        skipped: What could not be checked, and why.

    Example:
        >>> PaddingReport().ok  # nothing was checked
        False
    """

    leaks: list[Leak] = field(default_factory=list)
    nan_leaks: list[Leak] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    _remedy: str = field(default="", init=False, repr=False)  # the report's last line

    @property
    def ok(self) -> bool:
        return bool(self.checked) and not self.leaks

    def _unchecked_amounts(self) -> bool:
        """Most leaks show only when a sample runs without its padding, in its own mode."""
        return any(own.startswith(("amount", "each sample", "training of")) for own in self.skipped)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.leaks:
            lines = ["Padding leaks in:", *(f"  {leak}" for leak in self.leaks)]
        elif self.checked and self._unchecked_amounts():
            lines = [
                f"The audit is incomplete. These probes found no leak: {', '.join(self.checked)}."
            ]
        elif self.checked:
            lines = [f"No padding leak found. Probes: {', '.join(self.checked)}."]
        else:
            lines = ["Nothing could be checked."]
        if self.nan_leaks:
            lines += ["Weaker finding, with NaN padding only:"]
            lines += [f"  {leak}" for leak in self.nan_leaks]
        lines += [f"Not checked: {reason}" for reason in self.skipped]
        return "\n".join(lines + [self._remedy] * bool(self._remedy))


def merged(reports: dict[str, PaddingReport]) -> PaddingReport:
    """Of one audit for each mask."""
    if len(reports) == 1:
        return next(iter(reports.values()))
    whole = PaddingReport()
    for mask, report in reports.items():
        for own, found in ((whole.leaks, report.leaks), (whole.nan_leaks, report.nan_leaks)):
            own += [leak for leak in found if all(leak.module != old.module for old in own)]
        whole.checked = [name for name in _PROBES if name in whole.checked + report.checked]
        whole.skipped += [f"{reason.removesuffix('.')}, for {mask}." for reason in report.skipped]
    return whole


class Findings:
    """Collects a report, with each module and each skipped probe named once."""

    def __init__(self) -> None:
        self.report = PaddingReport()
        self._skipped: set[str] = set()
        self._has_wrong_length = False

    def note(
        self,
        sample: int,
        probe: str,
        found: Iterable[tuple[Call, float | None]],
        parameter: str = "",
    ) -> None:
        self.report.checked = [name for name in _PROBES if name in (*self.report.checked, probe)]
        leaks = self.report.nan_leaks if probe == "nan" else self.report.leaks
        # Whatever is given a wrong mask seems to leak.
        for call, error in [] if self._has_wrong_length else found:
            if error and all(leak.module != call.path for leak in leaks):
                self._has_wrong_length |= call.has_wrong_length
                fix = suggest_fix(call.module, probe, call.has_wrong_length)
                fix += f" The gradient is that of {parameter}." * bool(parameter)
                leaks.append(Leak(call.path, type(call.module).__name__, probe, error, sample, fix))

    def note_failure(self, call: Call, error: Exception) -> None:
        """A model that takes each sample alone must take the batch too."""
        first_line = str(error).partition("\n")[0]
        fix = f"It raises on the whole batch ({type(error).__name__}: {first_line})."
        self.note(0, "batch", [])
        self.report.leaks.append(
            Leak(call.path, type(call.module).__name__, "batch", math.inf, 0, fix)
        )

    def skip(self, probe: str, reason: str, error: Exception | None = None) -> None:
        if probe not in self._skipped:
            self._skipped.add(probe)
            cause = (
                f" ({type(error).__name__}: {str(error).partition(chr(10))[0]})" if error else ""
            )
            self.report.skipped.append(f"{probe}, since {reason}{cause}.")

    def has_skipped(self, probe: str) -> bool:
        return probe in self._skipped

    def give_up(self, reason: str) -> None:
        self.report.skipped.append(f"{reason}.")
