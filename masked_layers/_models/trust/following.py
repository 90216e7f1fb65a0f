"""Following a model's Python as it runs, by a trace function."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from .machinery import is_machinery
from .reach import Reach

_LOGGING = logging.Logger.handle.__code__


def _caller_of_machinery(frame: FrameType) -> FrameType:
    while frame.f_back is not None and is_machinery(frame.f_globals.get("__name__") or ""):
        frame = frame.f_back
    return frame


@contextmanager
def following(reach: Reach, on_found: Callable[[], None]) -> Iterator[None]:
    """Adds to the reach what this thread's code names, and tells of it before that code runs."""
    footprint = reach.footprint
    importing: list[FrameType] = []  # no import or exec is watched or undone
    # The code of which another call tells nothing new, with its tracer and whether that sees lines.
    # It goes by the id, since hashing a code object reads all of it.
    settled: dict[int, tuple[CodeType, Any, bool]] = {}

    def in_import(_: FrameType, event: str, __: Any) -> None:
        if event == "return":
            importing.clear()

    def on_call(frame: FrameType, _: str, __: Any) -> Any:
        if importing:
            return None
        if known := settled.get(id(frame.f_code)):
            _code, tracer, frame.f_trace_lines = known
            return tracer
        return on_new_call(frame, frame.f_code)

    def on_new_call(frame: FrameType, code: CodeType) -> Any:
        if code.co_name in ("_find_and_load", "<module>"):
            importing.append(frame)
            return in_import
        if code is _LOGGING:
            return footprint.note_output(_caller_of_machinery(frame))
        if is_machinery(frame.f_globals.get("__name__") or ""):
            settled[id(code)] = code, None, False
            return None
        count = footprint.outside.count
        is_opening = reach.enter(frame)
        on_found()
        if footprint.outside.count > count:
            settled.clear()
        tracer = footprint.follow(frame)
        if footprint.outside.is_used_by(code):
            footprint.note_output(frame)
        elif not is_opening:
            settled[id(code)] = code, tracer, frame.f_trace_lines
        return tracer

    before = sys.gettrace()  # a profiler's function could not be put back, if it is C
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
