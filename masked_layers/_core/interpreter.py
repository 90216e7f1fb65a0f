"""Two habits of CPython that can take a third of the time of a capture or a check."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_RARELY = 100_000  # new objects for each young collection
_SLOTS = 2**14


def _on_a_roomy_stack(job: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    """Frames lie in blocks of 16 KiB, and each call across the end of one maps and unmaps the next.

    This function's frame is so large that its block has room for all calls within.
    """
    return job(*args)


_on_a_roomy_stack.__code__ = _on_a_roomy_stack.__code__.replace(co_stacksize=_SLOTS)


def with_room(job: Callable[..., Result], *args: Any) -> Result:
    """Returns `job(*args)`, for a job that calls deeply and makes many objects.

    Young collections become rare meanwhile, since they set off whole ones, which walk all of torch.
    """
    usual = gc.get_threshold()[0]
    is_ours = 0 < usual < _RARELY  # or else the user has seen to it, or an outer call
    try:
        if is_ours:
            gc.set_threshold(_RARELY)
        return _on_a_roomy_stack(job, args)
    finally:
        if is_ours and gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(usual)
