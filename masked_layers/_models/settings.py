"""A masked model's options, and what it tells its user."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from .explanation import Ledger

IfUnsure = Literal["warn", "raise", "ignore"]


class _Passed(threading.local):
    """The compiler can read this, and guards on it. It could not read a context variable."""

    def __init__(self) -> None:
        self.modules: tuple[Any, ...] = ()


_passed = _Passed()


@contextmanager
def passing_through(*modules: Any) -> Iterator[None]:
    """These masked modules run as they are, since `generate` has seen to their padding."""
    outer, _passed.modules = _passed.modules, (*_passed.modules, *modules)
    try:
        yield
    finally:
        _passed.modules = outer


def is_passed(module: Any) -> bool:
    return any(own is module for own in _passed.modules)


class UnsureError(Exception):
    """No route is right for a call. `if_unsure` says what the user gets."""


@dataclass
class Settings:
    """All ways into one model share them. Pickles name this class, and hold the options only."""

    if_unsure: IfUnsure = "raise"
    skip_padding: bool = True
    loss_only: bool = False
    has_seen_a_mask: bool = False
    warned: set[object] = field(default_factory=set)  # the places, over all forward passes
    was_unsure: bool = False  # in any call so far, for the audit
    is_ambiguous: bool = False  # whether one name has left open what is padded
    ledger: Ledger = field(default_factory=Ledger)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("if_unsure", "skip_padding", "loss_only")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each release has stored other fields."""
        options = {name: state[name] for name in Settings().__getstate__().keys() & state.keys()}
        vars(self).update(vars(Settings(**options)))

    def tell(self, key: object, message: str) -> None:
        """Warns once."""
        if key not in self.warned and self.if_unsure != "ignore":
            self.warned.add(key)
            warnings.warn(message, stacklevel=2)

    def unsure(self, message: str) -> None:
        """Raises or warns, since the model's own result may be wrong."""
        self.was_unsure = True
        if self.if_unsure == "raise":
            raise RuntimeError(message) from None
        self.tell(message.partition(":")[0], message)
