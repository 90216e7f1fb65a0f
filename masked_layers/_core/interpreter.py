"""Sparing Python's garbage collector the many objects that a capture or a check makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 100_000  # new objects for each young collection


@contextmanager
def collected_rarely() -> Iterator[None]:
    """Frequent young collections set off whole ones, each of which walks all of torch's objects."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _RARELY:  # the user has seen to it, or another thread
        yield
        return
    gc.set_threshold(_RARELY, *older)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(usual, *gc.get_threshold()[1:])
