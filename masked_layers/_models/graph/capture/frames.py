"""What the model's Python is doing at the moment at which it asks the recorder something."""

import dis
import functools
import sys
import traceback
from collections.abc import Iterable
from itertools import pairwise, takewhile
from types import CodeType, FrameType

from ...._core.runtime import TENSOR_ASSERTION

_LIBRARIES = ("torch", "masked_layers", "einops")


def stack() -> Iterable[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_the_models(frame: FrameType) -> bool:
    return _is_a_models_module(frame.f_globals.get("__name__", ""))


@functools.cache
def _is_a_models_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def model_frame() -> FrameType:
    return next(frame for frame in stack() if _is_the_models(frame))


def model_line() -> str:
    """The innermost of the model's own lines, or else of torch's layers."""
    frame = _innermost(stack())
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of(error: BaseException) -> str:
    """As `model_line`, at the moment at which the error was raised."""
    numbers = dict(reversed(list(traceback.walk_tb(error.__traceback__))[1:]))
    frame = _innermost(numbers)
    return "" if frame is None else f"{frame.f_code.co_filename}:{numbers[frame]}"


def _innermost(frames: Iterable[FrameType]) -> FrameType | None:
    found = None
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        if module == "masked_layers._models.graph.capture.recording":
            break
        if _is_a_models_module(module):
            return frame
        if found is None and module.startswith("torch.nn.modules."):
            found = frame
    return found


def is_within_torch() -> bool:
    """Whether a function of torch's is asking, and not the model itself."""
    inner = takewhile(lambda frame: not _is_the_models(frame), stack())
    return any(
        frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__") for frame in inner
    )


def may_store(code: CodeType) -> bool:
    return any(own.opname == "STORE_SUBSCR" for own in dis.get_instructions(code))


def compares_identities(code: CodeType) -> bool:
    """Whether it uses `is` on anything but None."""
    steps = pairwise(dis.get_instructions(code))
    return any(
        b.opname == "IS_OP" and (a.opname, a.argval) != ("LOAD_CONST", None) for a, b in steps
    )


def is_storing(frame: FrameType) -> bool:
    """As in `table[key] = value`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR"


def is_asserting(truth: bool) -> bool:
    """Whether the other answer to the present question would lead straight to an error."""
    if any(frame.f_code is TENSOR_ASSERTION for frame in stack()):
        return True
    frame = model_frame()
    code = [own for own in dis.get_instructions(frame.f_code) if own.opname != "TO_BOOL"]
    jump = next((own for own in code if own.offset >= frame.f_lasti), None)
    if jump is None or not jump.opname.endswith(("_IF_TRUE", "_IF_FALSE")):
        return False
    start = jump.offset + 1 if jump.opname.endswith("TRUE") == truth else jump.argval
    turns = (
        own.opname
        for own in code
        if own.offset >= start and any(word in own.opname for word in ("JUMP", "RETURN", "RAISE"))
    )
    return next(turns, "") == "RAISE_VARARGS"
