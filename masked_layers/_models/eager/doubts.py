"""Where the tracker cannot vouch for a call, and finding that place in the model."""

import enum
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch import nn

from ..._core.runtime import MODULE_CALL

# These read sizes or values to no effect on a result: they check an argument, or choose a kernel.
# SpecAugment draws for the padded shape, as dropout does.
_HARMLESS = {
    "masked_layers._core.": ("",),
    "torch.nn.utils.rnn": ("pad_packed_sequence",),
    "transformers.": (
        "warn_if_padding",
        "_mask_hidden_states",
        "_ignore_causal_mask",
        "_ignore_bidirectional_mask",
    ),
}
_HARMLESS_BRANCHES = {"transformers.": ("sdpa_attention_forward",)}  # on one query, for is_causal
_READERS = ("pdb", "bdb", "pprint", "logging")


class Basis(enum.Enum):
    """What decides whether the doubted call goes wrong, and so what one check can settle."""

    CODE = enum.auto()
    LENGTHS = enum.auto()
    VALUES = enum.auto()


class Place(NamedTuple):
    path: str  # of the innermost module that is running
    description: str
    line: tuple[str, int]


class Doubt(NamedTuple):
    what: str
    reason: str
    place: Place
    basis: Basis = Basis.CODE
    is_mixing: bool = False  # whether the model means its samples to meet
    is_slight: bool = False  # so that it is only worth a check, and not the loop


@functools.cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "masked_layers")


def frames(entry: FrameType | None) -> Iterator[FrameType]:
    """From here out to `entry`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not entry:
        yield frame
        frame = frame.f_back


def is_harmless(entry: FrameType | None, is_a_branch: bool) -> bool:
    known = [*_HARMLESS.items(), *(_HARMLESS_BRANCHES.items() if is_a_branch else ())]
    return any(
        frame.f_globals.get("__name__", "").startswith(module)
        and frame.f_code.co_name.startswith(names)
        for frame in frames(entry)
        for module, names in known
    )


def is_for_a_reader() -> bool:
    """Whether a string is being made by code that prints, or by a debugger or a logger."""
    own = next(f for f in frames(None) if not is_library(f.f_globals.get("__name__", "")))
    return "print" in own.f_code.co_names or own.f_globals.get("__name__") in _READERS


def line_in_the_model(entry: FrameType | None) -> tuple[str, int]:
    own = (frame for frame in frames(entry) if not is_library(frame.f_globals.get("__name__", "")))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in own), (__file__, 0))


def place_in(model: nn.Module, paths: dict[int, str], entry: FrameType | None) -> Place:
    line = line_in_the_model(entry)
    for frame in frames(entry):
        # Only a module that was called can be run alone, and not one whose method was.
        module = frame.f_locals["self"] if frame.f_code is MODULE_CALL else None
        if path := paths.get(id(module)):
            return Place(path, f"{path} ({type(module).__name__})", line)
    return Place("", f"the forward of {type(model).__name__}", line)
