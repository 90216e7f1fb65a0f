"""The kinds of place in which a model can keep something, and reading and writing each."""

import random
import sys
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import BOOKKEEPING

ABSENT = object()
SCALARS = (bool, int, float, complex, str, bytes, type(None))
_INERT = {
    "__slotnames__",
    "__dataclass_fields__",
    "__annotations__",
    "__module__",
    "__doc__",
    *BOOKKEEPING,
}
form_of = attrgetter("shape", "dtype", "device", "requires_grad")


def is_same(a: Any, b: Any) -> bool:
    """Numbers, strings and tuples of them go by value, and all else by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, (*SCALARS, torch.device)) and a == b


def is_equal(a: Any, b: Any) -> bool:
    """As `is_same`, but containers, tensors and arrays go by what they hold."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return is_equal(list(a.items()), list(b.items()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(is_equal, a, b))
    if a is not b and hasattr(a, "shape") and hasattr(a, "all"):
        if isinstance(a, Tensor) and torch.equal(a, b):  # which is quick, but not for NaN
            return True
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return is_same(a, b)


class Place:
    """One value that a model's Python can read or write."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        compare: Callable[[Any, Any], bool] = is_same,
    ) -> None:
        self.name, self.get, self._write, self.compare = name, read, write, compare

    def read(self) -> Any:
        try:
            return self.get()
        except (AttributeError, ValueError, LookupError):  # an empty slot, cell or variable
            return ABSENT

    def write(self, saved: Any) -> None:
        if saved is not ABSENT:
            self._write(saved)

    def changes(self, saved: Any) -> dict[str, Any]:
        """What it held, by name, where it now holds something else."""
        return {} if self.compare(self.read(), saved) else {self.name: saved}

    def identity(self) -> Any:
        """Returns a key that is equal for two objects that stand for one place."""
        return id(self)


class Named(Place):
    """A closure's cell or a slot, which code can write only by its name."""


class Entry(Place):
    """One attribute, global or item. A class's table is written through its `owner`."""

    def __init__(self, name: str, table: Any, key: Any, owner: Any = None) -> None:
        self.name, self.table, self.key, self.compare = name, table, key, is_same
        self._class = owner if isinstance(owner, type) else None

    def read(self) -> Any:
        return self.table.get(self.key, ABSENT)

    def write(self, saved: Any) -> None:
        if self._class is not None and saved is ABSENT:
            delattr(self._class, self.key)
        elif self._class is not None:
            setattr(self._class, self.key, saved)
        elif saved is ABSENT:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = saved

    def identity(self) -> Any:
        return id(self._class or self.table), self.key


class Attributes(Place):
    """Of an object, a class or a Python module: those that have one of `names`, or else all."""

    def __init__(self, name: str, owner: Any, table: Any, names: Collection[str] | None) -> None:
        self.name, self.names, self.left_out = name, names, set[str]()
        self.owner, self.table = owner, table

    def watches(self, key: str) -> bool:
        is_named = self.names is None or key in self.names
        return is_named and key not in self.left_out and key not in _INERT

    def read(self) -> dict[str, Any]:
        return self.table.copy()

    def _changed(self, saved: dict[str, Any]) -> list[str]:
        now = self.read()
        if (
            len(now) == len(saved)
            and all(map(is_, now.values(), saved.values()))
            and [*now] == [*saved]
        ):
            return []
        keys = [k for k in saved | now if now.get(k, ABSENT) is not saved.get(k, ABSENT)]
        return [k for k in keys if not is_same(now.get(k, ABSENT), saved.get(k, ABSENT))]

    def changed_entries(self, saved: dict[str, Any]) -> list[tuple[Entry, Any]]:
        """Returns each with its old value. That includes those that are left out."""
        return [
            (Entry(f"{self.name}.{key}", self.table, key, self.owner), saved.get(key, ABSENT))
            for key in self._changed(saved)
            if self.watches(key) or key in self.left_out
        ]

    def write(self, saved: dict[str, Any]) -> None:
        for entry, old in self.changed_entries(saved):
            entry.write(old)

    def changes(self, saved: dict[str, Any]) -> dict[str, Any]:
        changed = filter(self.watches, self._changed(saved))
        return {f"{self.name}.{key}": saved.get(key) for key in changed}


class Contents(Place):
    """Of a dict, a list, a set or a deque."""

    def __init__(self, name: str, container: Any) -> None:
        self.name, self.container = name, container
        self.views = [container]
        if isinstance(container, dict):
            self.views = [dict.keys(container), dict.values(container)]
            if type(container).__iter__ is not dict.__iter__:  # it may have an order of its own
                self.views.append(container)

    def read(self) -> tuple[Any, ...]:
        if not len(self.views[0]):  # as most tables of a module are
            return ()
        if isinstance(self.container, dict):
            return tuple([(key, dict.get(self.container, key)) for key in [*self.container]])
        return tuple(self.container)

    def write(self, saved: tuple[Any, ...]) -> None:
        container = self.container
        container.clear()
        if isinstance(container, dict):
            for key, value in saved:
                container[key] = value
        else:
            (container.extend if isinstance(container, (list, deque)) else container.update)(saved)

    def changes(self, saved: tuple[Any, ...]) -> dict[str, Any]:
        if not (saved or len(self.views[0])) or is_same(now := self.read(), saved):
            return {}
        gone = [old for old, new in zip(saved, now, strict=False) if not is_same(old, new)]
        return {self.name: (*gone, *saved[len(now) :])}

    def identity(self) -> Any:
        return id(self.container)


class Form(Place):
    """All of a tensor but its values, which a graph reads anew at each call."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor, self.compare = name, tensor, tuple.__eq__

    def read(self) -> tuple[Any, ...]:
        return form_of(self.tensor)

    def write(self, saved: tuple[Any, ...]) -> None:
        if self.tensor.is_leaf:
            with suppress(RuntimeError):  # of a tensor that was made under inference_mode
                self.tensor.requires_grad_(saved[-1])


class Values(Place):
    """A tensor's values, and the memory that they lie in. They are copied, so these are few."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor

    def read(self) -> tuple[Tensor, Tensor]:
        return self.tensor.data, self.tensor.detach().clone()

    def write(self, saved: tuple[Tensor, Tensor]) -> None:
        memory, values = saved
        with torch.inference_mode(self.tensor.is_inference()):
            if not self.tensor.is_set_to(memory):
                self.tensor.data = memory
            memory.copy_(values)

    def changes(self, saved: tuple[Tensor, Tensor]) -> dict[str, Any]:
        # A write through .data, or by batch norm, raises no version, so only the values can tell.
        is_kept = self.tensor.is_set_to(saved[0]) and is_equal(*saved)
        return {} if is_kept else {self.name: saved}

    def identity(self) -> Any:
        return id(self.tensor), "values"


class Stream(Place):
    """The state of a random generator."""


def stream_of(name: str, source: Any) -> Stream | None:
    numpy = sys.modules.get("numpy.random")  # only if somebody has imported it
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return Stream(name, source.getstate, source.setstate, tuple.__eq__)
    if isinstance(source, torch.Generator) or (numpy and isinstance(source, numpy.RandomState)):
        return Stream(name, source.get_state, source.set_state, is_equal)
    if numpy and isinstance(source, numpy.Generator):
        place = (source.bit_generator, "state")
        return Stream(name, partial(getattr, *place), partial(setattr, *place), is_equal)
    return None


def is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_special
