"""The one table from torch's callables to their rules. A call that is not in it is unsure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Follow = Callable[..., Any]  # (call, *the callable's own arguments) -> its result
Example = Callable[[Any, Tensor], Any]  # (the callable, x of shape [N, 4, L]) -> tensors

_NAMESPACES = {
    "torch": torch,
    "Tensor": Tensor,
    "F": F,
    "linalg": torch.linalg,
    "special": torch.special,
    "fft": torch.fft,
}


class Rule(NamedTuple):
    name: str
    follow: Follow
    # The tests run it on a padded batch, against each sample alone.
    example: Example
    # It only moves the entries of its first argument, so it moves their holes too.
    moves: bool


RULES: dict[Any, Rule] = {}
TAKING_SIZES: set[Follow] = set()
REPEATABLE: set[Follow] = set()


def taking_sizes(follow: Follow) -> Follow:
    """Says that a rule deals with arguments that are padded sizes. Other rules never see one."""
    TAKING_SIZES.add(follow)
    return follow


def repeatable(follow: Follow) -> Follow:
    """Says that a rule goes by shapes and layouts alone, so that its answer may be kept."""
    REPEATABLE.add(follow)
    return follow


def rule(names: str, example: Example, *, moves: bool = False) -> Callable[[Follow], Follow]:
    """Register a rule. A name with no namespace stands for all that torch, Tensor and F have."""

    def register(follow: Follow) -> Follow:
        for full in names.split():
            prefix, _, name = full.rpartition(".")
            for space in (
                [prefix] if prefix else ["Tensor"] if name[0] == "_" else ["F", "torch", "Tensor"]
            ):
                found = getattr(_NAMESPACES[space], name, None)
                if space == "Tensor" and found is not None and not callable(found):
                    found = found.__get__  # which is how a mode sees a property
                if callable(found) and not isinstance(found, type):
                    RULES[found] = Rule(f"{space}.{name}", follow, example, moves)
        return follow

    return register
