"""Naming a torch call by the line of the model that has made it."""

import sys
from types import CodeType
from typing import NamedTuple

_PASSED_OVER = ("torch.", "masked_layers._models.", "masked_layers._core.")


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_is_passed_over: dict[str, bool] = {}


def current_site() -> Site:
    """Returns the innermost line outside of torch, or else that of torch's outermost layer."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        code: CodeType = frame.f_code
        if (is_inner := _is_passed_over.get(code.co_filename)) is None:
            module = frame.f_globals.get("__name__", "")
            is_inner = _is_passed_over[code.co_filename] = module.startswith(_PASSED_OVER)
        if not is_inner or code.co_name == "call_with":
            break
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)
