"""Loading the compiled kernels for this processor."""

import ctypes
import importlib
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch

from ..._core import runtime

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # best first
INTERFACE = 2  # kInterface in native/module.cpp


@dataclass(frozen=True, eq=False)
class Library:
    module: ModuleType
    instruction_set: str
    has_threads: bool
    kernels: dict[str, tuple[str, ...]]  # each one's options. A kernel's number is its place here.
    offsets: dict[str, int]  # of the plan's fields, in bytes
    constants: dict[str, int]


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, best first. Like torch, it obeys `ATEN_CPU_CAPABILITY`."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return INSTRUCTION_SETS[INSTRUCTION_SETS.index(best) if best in INSTRUCTION_SETS else -1 :]


def built() -> list[str]:
    return [name for name in INSTRUCTION_SETS if find_spec(f"{__package__}.{name}")]


@cache
def load(instruction_set: str) -> Library:
    """Import one build, and hand it torch's pool of threads."""
    module = importlib.import_module(f"{__package__}.{instruction_set}")
    if getattr(module, "interface", None) != INTERFACE:
        raise ImportError("it was built from another version: install masked_layers again")
    linked = ctypes.CDLL(runtime.TORCH_LIBRARY)  # a look-up searches what torch links to
    entries = [getattr(linked, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    has_threads = all(entries)
    if has_threads:
        module.use_pool(*[ctypes.cast(entry, ctypes.c_void_p).value for entry in entries if entry])
    kernels = {name: tuple(text.replace(",", " ").split()) for name, text in module.kernels()}
    offsets, constants = dict(module.offsets()), dict(module.constants())
    return Library(module, instruction_set, has_threads, kernels, offsets, constants)


def load_best() -> tuple[Library | None, list[str]]:
    """The best build that runs here, and why no better one does."""
    present = built()
    runnable = [name for name in present if name in instruction_sets()]  # others could crash
    if present and not runnable:
        return None, [f"{present[-1]} was built, but this processor lacks those instructions"]
    failures: list[str] = []
    for name in runnable:
        try:
            return load(name), failures
        except ImportError as error:
            failures.append(f"{name} does not load ({error})")
    return None, failures if present else ["they were not built"]


loaded, failures = load_best()
