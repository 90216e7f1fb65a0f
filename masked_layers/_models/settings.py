"""A masked model's options, and what it tells its user."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

IfUnsure = Literal["warn", "raise", "ignore"]


@dataclass
class Settings:
    """All ways into one model share them. Pickles name this class, and hold the options only."""

    if_unsure: IfUnsure = "raise"
    skip_padding: bool = False
    has_seen_a_mask: bool = False
    warned: set[object] = field(default_factory=set)  # the places, over all forward passes
    unsure_in: dict[str, None] = field(default_factory=dict)  # modules' paths, for the audit
    is_ambiguous: bool = False  # whether one name has left open what is padded
    explain: Callable[[], Any] | None = None  # the last call

    def __getstate__(self) -> dict[str, Any]:
        return {"if_unsure": self.if_unsure, "skip_padding": self.skip_padding}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each release has stored other fields."""
        options = {name: state[name] for name in Settings().__getstate__().keys() & state.keys()}
        vars(self).update(vars(Settings(**options)))

    def tell(self, key: object, message: str, where: tuple[str, int] | None = None) -> None:
        """Warn once."""
        if key not in self.warned and self.if_unsure != "ignore":
            self.warned.add(key)
            warnings.warn_explicit(message, UserWarning, *where or (__file__, 0))

    def unsure(self, key: object, message: str, where: tuple[str, int] | None = None) -> None:
        """The result may be wrong."""
        if self.if_unsure == "raise":
            raise RuntimeError(message)
        self.tell(key, message, where)
