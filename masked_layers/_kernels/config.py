"""Switching the kernels, and reporting on them."""

import platform
import sys
from importlib.util import find_spec

import torch

from .._core.checks import check_flag
from .cpu import library
from .dispatch import enabled
from .triton import launch


class use_kernels:
    """Turn kernels on or off for the whole process, for good or within a `with` block.

    Where no kernel runs, the same results come from plain torch, up to rounding.

    Args:
        cpu: The C++ kernels, which are on if they were built. None keeps the setting.
        triton: The kernels for CUDA, which are off at first: they have never run on a GPU.
            None keeps the setting.

    Example:
        >>> with use_kernels(cpu=False):
        ...     masked_mean(torch.tensor([2.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(3.)
    """

    def __init__(self, *, cpu: bool | None = None, triton: bool | None = None) -> None:
        changes = {name: on for name, on in (("cpu", cpu), ("triton", triton)) if on is not None}
        for name, on in changes.items():
            check_flag(name, on)
        self._before = {name: enabled[name] for name in changes}
        enabled.update(changes)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        enabled.update(self._before)


def show_config() -> None:
    """Print the versions, the kernels in use, and why any are not.

    Example:
        >>> show_config()  # doctest: +ELLIPSIS
        masked_layers ..., torch ..., Python ...
        CPU kernels: ...
        Triton kernels: ...
    """
    version = sys.modules[__name__.partition(".")[0]].__version__
    print(
        f"masked_layers {version}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(f"CPU kernels: {_describe_cpu()}")
    print(f"Triton kernels: {_describe_triton()}")
    print("Other devices, compiled code, torch.func and integer values: plain torch")


def _describe_cpu() -> str:
    failures = "; ".join(library.failures)
    if library.loaded is None:
        return (
            f"off, so plain torch runs ({failures}). Install the library again on this machine, "
            "where they need GCC or Clang. `pip install -v` shows the compiler's messages."
        )
    if not enabled["cpu"]:
        return "off, by use_kernels(cpu=False), so plain torch runs"
    threads = f"{torch.get_num_threads()} thread(s)"
    if not library.loaded.has_threads:
        threads = "1 thread, since this torch has no OpenMP pool to share"
    return f"on, {library.loaded.instruction_set}, {threads}" + f" ({failures})" * bool(failures)


def _describe_triton() -> str:
    if not enabled["triton"]:
        return "off, so CUDA runs plain torch. use_kernels(triton=True) turns them on."
    if launch.failures:
        return f"off, so CUDA runs plain torch ({launch.failures[0]})"
    if find_spec("triton") is None:
        return "off, so CUDA runs plain torch (Triton is not installed)"
    where = "in the interpreter, also for the CPU" if launch.is_interpreted() else "for CUDA"
    return f"on, {where}"
