"""Python's own readers of a padded size, which take its plain number without asking for it.

`range(n)`, `math.log(n)` and a shape's `numel()` read an int subclass directly, so `sizes.py` never
hears of them. This finds such calls in the bytecode of the model's running functions.
"""

import dis
import math
from collections.abc import Sequence
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .sizes import Varying

_READERS = {"range": range} | {
    name: getattr(math, name) for name in ("log", "log2", "log10", "isqrt", "gcd", "lcm")
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")


class Reading(NamedTuple):
    """One call of a reader in a function's code."""

    owner: str | None  # the global name of which it is an attribute, as "math"
    name: str
    arguments: list[dis.Instruction]
    variables: list[str]  # the local ones in its arguments

    def is_real(self, frame: FrameType) -> bool:
        """`torch.log` has such a name too."""
        if self.owner is not None:
            return frame.f_globals.get(self.owner) is math
        found = frame.f_globals.get(self.name, frame.f_builtins.get(self.name))
        return self.name == "numel" or found is _READERS[self.name]


# By id, since hashing a function's code is slow. Holding the code keeps its id from being reused.
_known: dict[int, tuple[CodeType, list[Reading]]] = {}
_MOST_KNOWN = 4096


def _arguments(following: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """The instructions up to the call of the function that was loaded before them."""
    depth = 0
    for count, step in enumerate(following, 1):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 0 and step.opname.startswith(("CALL", "PRECALL")):
            return list(following[:count])
    return []


def _variables(arguments: Sequence[dis.Instruction]) -> list[str]:
    """Those that are passed or computed with, as `n` is and `self` is not in `n // self.step`."""
    names: list[str] = []
    for step, after in pairwise(arguments):
        if step.opname.startswith(_VARIABLES):
            names += step.argval if isinstance(step.argval, tuple) else [step.argval]
            if after.opname in _ATTRIBUTES and after.argval != "bit_length":
                names.pop()
    return names


def _of_a_shape(before: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """The instructions of `.shape[...]`, if that is what they end with."""
    for count, step in enumerate(reversed(before), 1):
        if step.opname in _ATTRIBUTES or step.opname.startswith(("CALL", "STORE", "LOAD_FAST")):
            return list(before[-count:]) if step.argval == "shape" else []
    return []


def _readings(code: CodeType) -> list[Reading]:
    if {*_READERS, "numel"}.isdisjoint(code.co_names):
        return []
    steps, found = list(dis.get_instructions(code)), []
    for number, step in enumerate(steps):
        if step.argval == "numel" and (shape := _of_a_shape(steps[:number])):
            found.append(Reading(None, "numel", [*shape, step], []))
        is_attribute = step.opname in _ATTRIBUTES and steps[number - 1].opname == "LOAD_GLOBAL"
        if not (is_attribute or step.opname == "LOAD_GLOBAL") or step.argval not in _READERS:
            continue
        if arguments := _arguments(steps[number + 1 :]):
            owner = steps[number - 1].argval if is_attribute else None
            found.append(Reading(owner, step.argval, arguments, _variables(arguments)))
    return found


def _taken(size: Any, reading: Reading, frame: FrameType) -> Sequence[Any]:
    """What the running instruction of the arguments hands on: a size, or some of a shape."""
    if not isinstance(size, tuple):
        return [size]
    index, *rest = [step for step in reading.arguments if step.offset > frame.f_lasti]
    is_indexed = type(index.argval) is int and index.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return [size[index.argval]] if is_indexed and rest[0].opname.startswith("BINARY") else size


def _is_given_a_size(reading: Reading, frame: FrameType, size: Any, token: object) -> bool:
    if frame.f_lasti < reading.arguments[0].offset or not reading.is_real(frame):
        return False
    values = [frame.f_locals.get(name) for name in reading.variables]
    if frame.f_lasti < reading.arguments[-1].offset:
        values += _taken(size, reading, frame)
    return any(isinstance(value, Varying) and value.token is token for value in values)


def reader_of_a_size(
    frame: FrameType | None, entry: FrameType | None, size: Any, token: object
) -> str | None:
    """The name of a reader that a frame up to `entry` has given a padded size, if there is one.

    `size` is what the present torch call returns. This runs at every call, so it is kept lean.
    """
    while frame is not entry and frame is not None:
        try:
            readings = _known[id(frame.f_code)][1]
        except KeyError:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            readings = _readings(frame.f_code)
            _known[id(frame.f_code)] = (frame.f_code, readings)
        for reading in readings:
            if _is_given_a_size(reading, frame, size, token):
                return reading.name
        frame = frame.f_back
    return None
