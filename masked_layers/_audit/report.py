"""What an audit found, and how it reads."""

from dataclasses import dataclass, field

from torch import nn

_PROBES = {
    "amount": "its output changes with the amount of padding",
    "content": "its output changes with what the padding holds",
    "training": "in train mode it depends on the padding",
    "gradient": "gradients pass through it to padded inputs",
    "nan": "NaN in the padding reaches its output",
}

# Keyed by a part of the name of the module's class or of a torch.nn base class.
_FIXES = {
    "BatchNorm": "Use MaskedBatchNorm, which loads the same state dict.",
    "GroupNorm": "Use MaskedGroupNorm, which loads the same state dict.",
    "InstanceNorm": "Use MaskedInstanceNorm, which loads the same state dict.",
    "LayerNorm": "It normalises over positions. Use masked_standardize or MaskedGroupNorm.",
    "Conv": "Its window reaches the padding. Zero its input with fill_padding, and pad with zeros.",
    "Pool": "Use masked_pool, or masked_reduce for windows.",
    "RNN": "Pack its input with nn.utils.rnn.pack_padded_sequence.",
    "Attention": "Pass it the padding mask, or use masked_softmax on its scores.",
    "Transformer": "Pass it the padding mask. torch's own layers want ~mask.",
    "Softmax": "Use masked_softmax.",
}
_OWN_CODE = (
    "Look in its own forward for a reduction, softmax, index or position number that ignores "
    "the mask. See masked_pool, masked_mean and masked_softmax."
)
_NAN_FIX = "Select instead of multiplying by the mask: clean the inputs with fill_padding."


def suggest_fix(module: nn.Module, probe: str) -> str:
    """The likeliest fix for a leak in `module`."""
    if probe == "nan":
        return _NAN_FIX
    bases = [base for base in type(module).__mro__ if base.__module__.startswith("torch.nn.")]
    names = " ".join(base.__name__ for base in bases)
    if "Attention" in type(module).__name__:
        names += " Attention"
    return next((fix for kind, fix in _FIXES.items() if kind in names), _OWN_CODE)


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
            `module_type`, `probe`, `error` (relative to the largest valid value), `sample` and
            `fix`. The probes are "amount", "content", "training" and "gradient".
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

    @property
    def ok(self) -> bool:
        return bool(self.checked) and not self.leaks

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.leaks:
            lines = ["Padding leaks in:", *(f"  {leak}" for leak in self.leaks)]
        elif self.checked:
            lines = [f"No padding leak found. Probes: {', '.join(self.checked)}."]
        else:
            lines = ["Nothing could be checked."]
        if self.nan_leaks:
            lines += ["Weaker finding, with NaN padding only:"]
            lines += [f"  {leak}" for leak in self.nan_leaks]
        return "\n".join(lines + [f"Not checked: {reason}" for reason in self.skipped])
