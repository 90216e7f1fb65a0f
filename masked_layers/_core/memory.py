"""Large results on the CPU, whose page faults would take longer than writing them does."""

import ctypes
import functools
import math
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from . import runtime

_LARGE = 2**25  # bytes. From here on, glibc takes fresh pages for every allocation.


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """As `x.index_select(0, rows)` without a gradient. On Linux, a large result gets huge pages."""
    is_plain = runtime.is_undisturbed() and x.is_cpu and runtime.address(x)
    shape = (rows.shape[0], *x.shape[1:])
    if sys.platform != "linux" or not is_plain or math.prod(shape) * x.element_size() < _LARGE:
        return x.index_select(0, rows)
    result = x.new_empty(shape)
    skipped = -result.data_ptr() % mmap.PAGESIZE
    start, size = result.data_ptr() + skipped, result.nbytes - skipped - mmap.PAGESIZE
    _madvise()(start, size, mmap.MADV_HUGEPAGE)
    return torch.index_select(x, 0, rows, out=result)
