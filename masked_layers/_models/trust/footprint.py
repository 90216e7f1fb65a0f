"""Which places this thread may have written, so that a rehearsal undoes no other thread's write.

Python does not say who has changed a value. It does say which lines a thread runs, and a line's
code names what it stores to. This errs toward counting a change as the thread's own.
"""

import dis
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from . import outside
from .places import Attributes, Contents, Form, Named, Place

_CONTAINERS = (dict, list, set, deque)
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_CHANGERS = """append appendleft extend extendleft insert pop popleft popitem remove discard clear
    update setdefault add sort reverse rotate move_to_end subtract difference_update
    intersection_update heappush heappop heappushpop heapreplace shuffle insort setitem delitem iadd
    __setitem__ __delitem__ __iadd__"""
_CHANGING = set(_CHANGERS.split())
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
_TABLES = {"__dict__", "vars", "globals"}


@dataclass
class _Line:
    stored: set[str] = field(default_factory=set)  # attributes, globals and cells
    named: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)  # among the named
    changes_a_container: bool = False

    def note(self, operation: str, arguments: tuple[Any, ...]) -> None:
        names = {own for own in arguments if type(own) is str}
        (self.stored if operation in _STORES else self.named).update(names)
        if operation == "LOAD_GLOBAL":
            self.globals |= names
        if "requires_grad_" in names:
            self.stored.add("requires_grad")
        self.changes_a_container |= not names.isdisjoint(_CHANGING)

    def stores_by_any_name(self) -> bool:
        return bool(self.named & _SETTERS or (self.named & _TABLES and self.changes_a_container))

    def writes_to_a_file(self) -> bool:
        return bool(self.named & {"write", "writelines"})


@functools.lru_cache(4096)
def _writing_lines(code: CodeType) -> dict[int, _Line]:
    lines, starts, number = defaultdict[int, _Line](_Line), dict(dis.findlinestarts(code)), 0
    for instruction in dis.get_instructions(code):
        line = lines[number := starts.get(instruction.offset) or number]
        name, value = instruction.opname, instruction.argval
        is_in_place = name == "BINARY_OP" and instruction.argrepr.endswith("=")
        line.changes_a_container |= is_in_place or name in _ITEM_STORES or name[:8] == "INPLACE_"
        if type(value) is str or type(value) is tuple:
            line.note(name, value if type(value) is tuple else (value,))
    return {
        number: line
        for number, line in lines.items()
        if line.stored
        or line.changes_a_container
        or line.stores_by_any_name()
        or line.writes_to_a_file()
        or line.named & outside.NAMES
    }


class Footprint:
    def __init__(self, objects_named: Callable[[str], Iterable[Any]]) -> None:
        self._objects_named = objects_named
        self._stored: set[str] = set()
        self._touched: set[int] = set()  # the ids of containers. They must not be kept alive.
        self._touched_names: set[str] = set()
        self.output: str | None = None  # the last line that has printed, or used a file or the like
        self.outside = outside.Outside()

    def follow(self, frame: FrameType) -> Callable[..., Any]:
        """Returns the trace function for a frame that is about to run."""
        lines = _writing_lines(frame.f_code)
        frame.f_trace_lines = bool(lines)
        self._stored.add(frame.f_code.co_name)  # as a cached property stores its result
        return functools.partial(self._note, lines)

    def _note(self, lines: dict[int, _Line], frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and isinstance(result, _CONTAINERS):
            self._touched.add(id(result))
        if event != "line" or (line := lines.get(frame.f_lineno)) is None:
            return
        self._stored |= line.stored
        if line.writes_to_a_file() or self.outside.is_read_by(frame, line.named, line.globals):
            self.note_output(frame)
        if line.changes_a_container:
            values = frame.f_locals
            self._touched_names |= line.named
            self._touched |= {id(values[name]) for name in line.named if name in values}
        if line.stores_by_any_name():
            self._stored |= line.named
            for value in frame.f_locals.values():
                keys = value if isinstance(value, dict) else [value]
                self._stored |= {key for key in keys if type(key) is str}

    def note_output(self, frame: FrameType) -> None:
        self.output = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def touched_containers(self, places: Iterable[Place]) -> set[int]:
        """Returns the ids of those that a line may have changed, and of those within them."""
        ids = self._touched | {id(x) for n in self._touched_names for x in self._objects_named(n)}
        waiting = [
            p.container for p in places if isinstance(p, Contents) and id(p.container) in ids
        ]
        waiting += [
            x for n in self._touched_names for x in self._objects_named(n) if type(x) is tuple
        ]
        while waiting:
            container = waiting.pop()
            for item in [*(dict.values(container) if isinstance(container, dict) else container)]:
                if isinstance(item, (*_CONTAINERS, tuple)) and id(item) not in ids:
                    ids.add(id(item))
                    waiting.append(item)
        return ids

    def own_changes(
        self, place: Place, saved: Any, touched: Collection[int]
    ) -> list[tuple[Place, Any]]:
        """Returns the parts of a changed place that this thread may have written, as they were."""
        if isinstance(place, Attributes):
            is_open = id(place.table) in touched
            return [
                (entry, old)
                for entry, old in place.changed_entries(saved)
                if is_open or entry.key in self._stored
            ]
        if isinstance(place, Contents):
            is_own = id(place.container) in touched
        elif isinstance(place, Form):
            is_own = "requires_grad" in self._stored
        else:
            is_own = not isinstance(place, Named) or place.name.rpartition(".")[2] in self._stored
        return [(place, saved)] if is_own else []
