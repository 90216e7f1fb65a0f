"""A masked model's options, what it remembers of its passes, and its warnings."""

import warnings
from dataclasses import dataclass, field, fields
from typing import Any, Literal

IfUnsure = Literal["warn", "raise", "ignore"]


@dataclass
class Settings:
    """What is remembered spares a pass that would be given up. It changes no result."""

    if_unsure: IfUnsure = "warn"
    skip_padding: bool = False
    warned: set[object] = field(default_factory=set)  # the places, over all forward passes
    unsure_in: dict[str, None] = field(default_factory=dict)  # the modules' paths, in order
    has_seen_a_mask: bool = False
    is_ambiguous: bool = False  # whether one name has left open what is padded
    needs_more_than_attention: bool | None = None  # than the model's own masks for it
    # These go by the kind of call: the arguments' names, and the mode.
    apart: dict[object, str] = field(default_factory=dict)  # with the reason
    together: set[object] = field(default_factory=set)  # since it has a loss, or a collective
    cannot_defer: set[object] = field(default_factory=set)
    are_separate: dict[object, bool] = field(default_factory=dict)  # whether samples never meet

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each release has stored other fields."""
        known = {own.name for own in fields(self)}
        vars(self).update(vars(Settings()) | {name: state[name] for name in known & {*state}})

    def tell(self, key: object, message: str, where: tuple[str, int] | None = None) -> None:
        """Warn once."""
        if key not in self.warned and (self.if_unsure != "ignore" or where is not None):
            self.warned.add(key)
            warnings.warn_explicit(message, UserWarning, *where or (__file__, 0))
