"""Reads of what no place holds: a file, the clock, an iterator, or an object of a C extension."""

import time
from collections.abc import Collection, Iterable
from types import CodeType, FrameType, GetSetDescriptorType, MethodDescriptorType
from typing import Any

import torch

_READERS = (open, torch.load, time.time, time.time_ns, time.monotonic, time.perf_counter)
_OF_PATHS = {"read_text", "read_bytes"}
NAMES = {"next", *_OF_PATHS, *(reader.__name__ for reader in _READERS)}  # of any such line
_UNNAMED = {"__call__", "__len__", "__getitem__", "__contains__"}


def _is_compiled(member: Any) -> bool:
    """pybind11, nanobind and Cython have their own kinds of method."""
    kind = type(getattr(member, "fget", member))
    is_bound = kind.__name__.startswith(("instancemethod", "builtin_f", "nb_method", "cython_f"))
    return is_bound or kind in (MethodDescriptorType, GetSetDescriptorType)


def compiled_members(classes: Iterable[type]) -> frozenset[str]:
    """Returns the members of those among the classes that a C extension defines."""
    found: set[str] = set()
    for members in map(vars, classes):
        own = {name for name in members if name[:2] != "__" and _is_compiled(members[name])}
        found |= own | (members.keys() & _UNNAMED) if own else set()
    return frozenset(found)


class Outside:
    def __init__(self) -> None:
        self.iterators: set[str] = set()  # the names under which the model holds one
        self._compiled: dict[str, set[str]] = {}  # the members of such objects, by their names
        self.count = 0  # of such objects

    def note_object(self, name: str, compiled: Collection[str]) -> None:
        if compiled:
            self._compiled.setdefault(name, set()).update(compiled)
            self.count += 1

    def is_used_by(self, code: CodeType) -> bool:
        """Whether the code names an object of a C extension, and may call it."""
        names = code.co_names + code.co_freevars
        if self._compiled.keys().isdisjoint(names):
            return False
        return any(self._compiled.get(name, set()) & {*names, *_UNNAMED} for name in names)

    def is_read_by(self, frame: FrameType, named: set[str], globals: Collection[str]) -> bool:
        """For a line that has these names, of which some are global."""
        if named.isdisjoint(NAMES):
            return False
        values = [frame.f_globals.get(name, frame.f_builtins.get(name)) for name in globals]
        modules = [own for own in values if own is time or own is torch]
        values += [getattr(module, name, None) for module in modules for name in named & NAMES]
        if any(own is next for own in values) and not named.isdisjoint(self.iterators):
            return True
        return bool(named & _OF_PATHS) or any(own is read for own in values for read in _READERS)
