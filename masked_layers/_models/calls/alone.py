"""Whether the code that now runs lies in a submodule that mask_model was told to run alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


def is_alone() -> bool:
    return getattr(_thread, "is_alone", False)


@contextmanager
def running_alone() -> Iterator[None]:
    outer, _thread.is_alone = is_alone(), True
    try:
        yield
    finally:
        _thread.is_alone = outer
