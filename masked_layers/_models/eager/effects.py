"""What a `forward` does besides returning, so that running it again can be undone or reported."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core.runtime import BatchNorm, forward_hooks_of, structure_of, version_of
from ..shared.state import refill

_LARGEST_COPY = 2**16  # entries. A larger buffer is nearly always a table that nobody writes to.
_OWN = frozenset(vars(nn.Module()))


class Snapshot:
    """The modules' attributes and buffers. It is taken at every pass, so it copies little."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._take()

    def _take(self) -> None:
        self._structure = list(map(structure_of, self._modules))
        self._holders: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, int | None, Tensor | None]] = []
        for module in self._modules:
            own = vars(module)
            self._holders.append((own, own.copy()))
            if buffers := own.get("_buffers"):
                self._holders.append((buffers, buffers.copy()))
            if not (isinstance(module, BatchNorm) and not module.training):
                for value in [*map(own.get, own.keys() - _OWN), *(buffers or {}).values()]:
                    if type(value) in (list, dict, set):
                        self._holders.append((value, value.copy()))  # type: ignore[union-attr]
                    elif type(value) is Tensor:
                        is_small = value.numel() <= _LARGEST_COPY and value.layout == torch.strided
                        version = None if value.is_inference() else version_of(value)
                        self._tensors.append(
                            (value, version, value.detach().clone() if is_small else None)
                        )

    def _adopt_a_set_up(self) -> None:
        """A model that has made its layers or hooks in this call keeps them."""
        if self._structure != list(map(structure_of, self._modules)):
            self._take()

    def changes(self) -> list[Any]:
        """The new values of what has changed."""
        self._adopt_a_set_up()
        found = []
        for holder, saved in self._holders:
            if isinstance(holder, dict):
                found += [
                    value
                    for key, value in holder.items()
                    if key not in saved or saved[key] is not value
                ]
            elif len(holder) != len(saved):
                found.append(holder.copy())
        return found + [x.detach().clone() for x, _ in self._written()]

    def _written(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for x, version, values in self._tensors:
            # A write through .data, or by batch norm, raises no version.
            if values is None and version is not None and version_of(x) != version:
                yield x, None
            elif values is not None and x.shape == values.shape and not is_same(x, values):
                yield x, values

    def restore(self) -> bool:
        """Whether all could be put back."""
        self._adopt_a_set_up()
        for holder, saved in self._holders:
            refill(holder, saved)
        written = list(self._written())
        for x, values in written:
            if values is not None:
                with torch.inference_mode(x.is_inference()):
                    x.data.copy_(values)
        return all(values is not None for _, values in written)


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return a is b or (
        isinstance(a, (int, float, str)) and isinstance(b, (int, float, str)) and a == b
    )


def users_hooks(modules: Iterable[nn.Module]) -> bool:
    """The frameworks' own, such as a weight norm's, and the audit's, may run many times."""
    hooks = [getattr(hook, "func", hook) for module in modules for hook in forward_hooks_of(module)]
    return any(
        not getattr(h, "__module__", "").startswith(("torch.", "transformers.", "masked_layers."))
        for h in hooks
    )


def is_collective(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


class CollectiveError(Exception):
    """The other ranks would not make the same number of calls."""


class WithoutCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(func):
            raise CollectiveError
        return func(*args, **kwargs or {})
