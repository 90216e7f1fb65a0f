"""The lengths for which probes have vouched for a model's own masking."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .state import State

SHIFT = 3  # columns of padding beside a probe's long prompt, which move it within any block
_MOST_FORMS = 16


class Verdict(NamedTuple):
    is_enough: bool
    length: int  # of the probe's long prompt with its new tokens
    state: State  # of all that the model's Python has read


def still_known(verdicts: dict[Any, list[Verdict]], form: Any) -> list[Verdict]:
    """Returns those that hold for this form of call, as the list to which a new one is added."""
    known = verdicts[form] = [own for own in verdicts.pop(form, []) if own.state.is_unchanged()]
    for old in list(verdicts)[:-_MOST_FORMS]:
        verdicts.pop(old, None)
    return known


def covered(
    known: list[Verdict],
    probe: Callable[[int], Verdict | None],
    length: int,
    most: float,
    ahead: int = 0,
) -> int:
    """Returns a length of at least this one at which the masking is enough, or else 0.

    No probe is longer than `most`. One that the model refuses gives None, and is not remembered.
    """
    passed = max([own.length for own in known if own.is_enough and own.length], default=0)
    failed = min([own.length for own in known if not own.is_enough and own.length], default=None)
    if length <= passed or (failed is not None and length >= failed):
        return passed if length <= passed else 0
    # Doubling and halving keep the probes few, also if each call is longer than the last.
    further = max(2 * passed, length + ahead) if failed is None else (length + failed) // 2
    for wanted in dict.fromkeys([max(length, int(min(further, most))), length]):
        if (verdict := probe(wanted)) is not None:
            known.append(verdict)
            if verdict.is_enough:
                return wanted
    return 0
