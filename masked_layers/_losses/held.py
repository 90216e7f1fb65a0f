"""Noticing that reading ahead has overwritten a batch that is still to be used."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from .._core.runtime import PLAIN_TYPES, version_of

_SAMPLED = 256  # entries of an array, for writes that torch does not count
_DEPTH = 4


class HeldBatches:
    """`add` each batch as soon as it is read. It raises an error if the read changed another."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bool, int], tuple[Any, Any]] = {}

    def add(self, batch: Any) -> Any:
        for place, part in dict(_parts(batch, _DEPTH)).items():
            if place not in self._seen:
                self._seen[place] = part, _state(part)
            elif _state(self._seen[place][0]) != self._seen[place][1]:
                raise RuntimeError(
                    f"The loader refills one {type(part).__name__} for each batch, so reading a "
                    "window ahead to count it has overwritten an earlier batch. Have the loader "
                    "yield copies, or average without counting first."
                )
        return batch


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in PLAIN_TYPES and not value.is_nested and "strided" in str(value.layout)
    return hasattr(type(value), "__array_interface__") and hasattr(value, "shape")


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value[:_SAMPLED])
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())


def _parts(value: Any, depth: int) -> Iterator[tuple[tuple[bool, int], Any]]:
    """The arrays and containers of a batch, each with the place that identifies it."""
    if _is_array(value):
        if (value.shape and 0 not in value.shape) or (isinstance(value, Tensor) and not value.ndim):
            is_tensor = isinstance(value, Tensor)
            yield (True, value.data_ptr() if is_tensor else value.ctypes.data), value
    elif depth and (members := _members(value)):
        is_container = isinstance(value, (Mapping, list, tuple))
        # Any other object within a batch, such as a tokenizer, may change for its own reasons.
        if is_container or depth == _DEPTH:
            yield (False, id(value)), value
            for member in members:
                yield from _parts(member, depth - 1)


def _state(part: Any) -> Any:
    if not _is_array(part):
        return [_Same(member) for member in _members(part)]
    version = version_of(part) if isinstance(part, Tensor) and not part.is_inference() else 0
    if isinstance(part, Tensor) and not part.is_cpu:
        return version
    steps = [max(int(size / _SAMPLED ** (1 / part.ndim)), 1) for size in part.shape]
    return version, repr(part[tuple(slice(None, None, step) for step in steps)].tolist())


class _Same:
    """Compares by identity, and keeps its value alive so that the address is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value
