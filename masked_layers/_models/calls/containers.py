"""Dotted names, which reach into an argument that is a dict, a dataclass or a named tuple."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from .trees import with_attributes


def entries_of(value: Any) -> dict[str, Any] | None:
    """None unless a dotted name can reach into it."""
    if isinstance(value, Mapping):
        return dict(value.items()) if all(isinstance(key, str) for key in value) else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {own.name: getattr(value, own.name) for own in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _refilled(container: Any, entries: dict[str, Any]) -> Any:
    if isinstance(container, tuple):
        return container._replace(**entries)  # type: ignore[attr-defined]
    twin = copy.copy(container)
    if not isinstance(container, Mapping):
        return with_attributes(twin, entries)
    for key, value in entries.items():
        twin[key] = value
    return twin


@dataclasses.dataclass(frozen=True)
class Shell:
    """Stands for a container whose entries have become arguments of their own."""

    kind: type
    keys: tuple[str, ...]
    emptied: Any = dataclasses.field(compare=False)


def opened(given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """With the entries of each container that these names reach into, after the other values."""
    values, waiting = dict(given), list(given)
    paths = {name[:end] for name in names for end, own in enumerate(name) if own == "."}
    while paths and waiting:
        if (name := waiting.pop(0)) in paths and values[name] is not None:
            if (entries := entries_of(values[name])) is None:
                raise TypeError(
                    f"A dotted name in masks reaches into {name}, which must then be a dict, a "
                    f"dataclass or a named tuple, got {type(values[name]).__name__}."
                )
            emptied = _refilled(values[name], dict.fromkeys(entries))
            values[name] = Shell(type(emptied), tuple(entries), emptied)
            values |= {f"{name}.{key}": value for key, value in entries.items()}
            waiting += [f"{name}.{key}" for key in entries]
    return values


def closed(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inverse of `opened`."""
    shells = [name for name, value in values.items() if type(value) is Shell]
    whole = dict(values) if shells else values
    for name in reversed(shells):
        entries = {key: whole.pop(f"{name}.{key}") for key in values[name].keys}  # type: ignore[attr-defined]
        whole[name] = _refilled(values[name].emptied, entries)  # type: ignore[index]
    return whole
