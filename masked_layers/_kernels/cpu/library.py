"""Loading the compiled kernels for this processor."""

import ctypes
import importlib
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch


class Library(NamedTuple):
    module: ModuleType
    instruction_set: str
    has_threads: bool


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first. Like torch, it obeys `ATEN_CPU_CAPABILITY`."""
    names, best = ["avx512", "avx2", "portable"], torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best) :] if best in names else ["portable"]


@cache
def load(instruction_set: str) -> Library:
    """Import one build, and hand it torch's pool of threads."""
    module = importlib.import_module(f"{__package__}.{instruction_set}")
    linked = ctypes.CDLL(torch._C.__file__)  # a look-up searches what torch links to
    entries = [getattr(linked, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    has_threads = all(entries)
    if has_threads:
        module.use_pool(*[ctypes.cast(entry, ctypes.c_void_p).value for entry in entries if entry])
    return Library(module, instruction_set, has_threads)


def _load_best() -> tuple[Library | None, list[str]]:
    failures: list[str] = []
    for name in instruction_sets():
        try:
            return load(name), failures
        except ModuleNotFoundError:
            failures.append(f"{name} was not built")
        except ImportError as error:
            failures.append(f"{name} does not load ({error})")
    return None, failures


loaded, failures = _load_best()
