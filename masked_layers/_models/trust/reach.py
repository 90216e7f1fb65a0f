"""Finding the places that a model's Python can read or write.

Code reaches an attribute by its name. So the places are the globals that the running code names,
and all that they and the model lead to, through containers, closures and attributes of those names.
"""

import dataclasses
import functools
import gc
import os
import sys
import threading
import types
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import hooks, runtime
from .footprint import Footprint
from .machinery import LAYERS, is_machinery, is_machinerys_class
from .outside import compiled_members
from .places import SCALARS, Attributes, Contents, Form, Named, Place, is_equal, stream_of
from .ranks import is_sharded
from .state import State

# With one of these, code may reach an attribute whose name it works out.
_BY_ANY_NAME = {"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict"}
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
_WRAPPERS: tuple[type, ...] = (
    types.MethodType,
    types.BuiltinMethodType,
    staticmethod,
    classmethod,
    property,
)
_WRAPPERS += (partial, functools.partialmethod, functools.cached_property)
_SEARCHED = (nn.Module, types.SimpleNamespace, Namespace)  # whoever wrote their class
_LOOKED_UP = (types.ModuleType, dict, list, set, deque, tuple)  # by their names
CACHED = type(functools.cache(int))


@functools.lru_cache(1024)
def _compiled_members(kind: type) -> frozenset[str]:
    """NumPy's arrays and generators are places, and its other objects never change."""
    own = [base for base in kind.__mro__ if not is_machinerys_class(base)]
    return compiled_members([base for base in own if not base.__module__.startswith("numpy")])


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(own for own in code.co_consts if isinstance(own, str))}


def _refill(local: threading.local, items: Any) -> None:
    vars(local).clear()
    vars(local).update(items)


def _which_learn(module: nn.Module) -> tuple[bool, ...]:
    return tuple(x.requires_grad for x in module.parameters())


class Reach:
    """The places that have been found so far. Their list only grows."""

    def __init__(
        self,
        *roots: Any,
        opened: Collection[str] = (),
        known: Iterable[Place] = (),
        entered: Any = None,
    ) -> None:
        """Objects of the packages in `opened` are searched whole, whatever code has run.

        `entered` is a module whose hooks have run already, since the runs begin at its `forward`.
        """
        self._entered = entered
        self.takes_modes = True  # torch cannot make some tensor subclasses under a dispatch mode
        self.footprint = Footprint(lambda name: self._under.get(name, ()))
        self.fetching: list[nn.Module] = []  # whose hooks fetch their weights for each call
        self.places = list(known)
        self.modules: list[nn.Module] = []
        self.cached: set[int] = set()  # the ids of what an lru_cache holds
        self.called: dict[nn.Module, None] = {}  # in order
        self._opened, self._names = opened, {*runtime.MODULE_TABLES, *hooks.TABLES}
        self._seen: dict[int, Any] = {}
        self._attributes: dict[int, Attributes] = {}  # by the id of their owner
        self._unnamed: defaultdict[str, list[Attributes]] = defaultdict(list)
        self._under: defaultdict[str, list[Any]] = defaultdict(list)  # the objects under a name
        self._opening: set[str] = set()  # the names of objects that are read by any name
        self._codes: dict[int, tuple[types.CodeType, dict[str, Any], bool]] = {}
        self._waiting: list[tuple[str, Any]] = []
        self._python_modules: dict[int, Any] = {}
        self._watch_hooks(hooks.SHARED_TABLES)
        self.add(*roots)
        self.first_state = State(self.places)  # as each place was before any code could read it
        # The ids of the user's hooks that change a value. With None, all run as part of the model.
        self.acting_hooks: Collection[int] | None = None
        self.sorts_hooks = False  # whether a rehearsal is to find out which do

    def runs_hook(self, hook: hooks.Hook) -> bool:
        """Whether a rehearsal calls it. No weight is fetched, and no backward hook is set up."""
        if hook.purpose is hooks.Purpose.USER:
            return self.acting_hooks is None or id(hook.function) in self.acting_hooks
        return hook.purpose is hooks.Purpose.MODEL

    def add(self, *roots: Any) -> None:
        self._waiting += [(type(root).__name__, root) for root in roots]
        self._search()

    def add_again(self, root: Any) -> None:
        self._seen.pop(id(root), None)
        self.add(root)

    def has_named(self, name: str) -> bool:
        return name in self._names

    def own_code(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """Returns the model's own code that has run, each with its globals."""
        return [
            (code, namespace)
            for code, namespace, _ in self._codes.values()
            if not namespace.get("__name__", "").startswith(LAYERS)
        ]

    def globals(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Returns those that the model's code names, each as its table, its name and its value."""
        return [
            (place.table, name, value)
            for place in self.places
            if isinstance(place, Attributes) and place.owner is None
            for name, value in list(place.table.items())
            if place.watches(name)
        ]

    def functions(self) -> list[types.FunctionType]:
        return [own for own in self._seen.values() if type(own) is types.FunctionType]

    def is_sharded(self) -> bool:
        """Whether a run gathers parameters from other ranks."""
        return any(is_sharded(module) for module in self.modules if module is not self._entered)

    def enter(self, frame: types.FrameType) -> bool:
        """Adds what the code names. Returns whether another call of it may reach more."""
        code = frame.f_code
        if id(code) not in self._codes:
            names, module = _names_in(code), frame.f_globals.get("__name__") or ""
            is_opening = not module.startswith(LAYERS) and bool(names & _BY_ANY_NAME)
            self._codes[id(code)] = code, frame.f_globals, is_opening
            self._read_code(frame.f_globals, names, is_opening)
        if is_opening := self._codes[id(code)][2]:
            for value in frame.f_locals.values():
                self._open(value)
        self._search()
        return is_opening

    def _read_code(self, namespace: dict[str, Any], names: set[str], is_opening: bool) -> None:
        self._python_modules.clear()
        for name in names - self._names:
            self._names.add(name)
            owners = [own for own in self._unnamed.pop(name, ()) if own.watches(name)]
            self._waiting += [(name, own.table.get(name)) for own in owners]
        self._read_globals(namespace, namespace.keys() if "globals" in names else names)
        if names & {"environ", "getenv"}:
            self._waiting.append(("os.environ", vars(os.environ)["_data"]))
        self._search()
        for name in names:
            for value in self._under.get(name, ()):
                if isinstance(value, types.ModuleType):
                    self._read_module(value, names)
        self._search()
        for name in names - self._opening if is_opening else ():
            self._opening.add(name)
            for value in self._under.get(name, ()):
                self._open(value)

    def _read_module(self, module: types.ModuleType, names: set[str]) -> None:
        """A Python module is large, so only the code that reaches it says what counts."""
        if id(module) in self._python_modules:
            return
        self._python_modules[id(module)] = module
        table = vars(module)
        if module.__name__ == "random" or not is_machinery(module.__name__):
            self._read_globals(table, names)
            for name in names & table.keys():
                if isinstance(table[name], types.ModuleType):
                    self._read_module(table[name], names)

    def _read_globals(self, table: dict[str, Any], names: Collection[str]) -> None:
        if id(table) not in self._attributes:
            self._attributes[id(table)] = Attributes(table.get("__name__", ""), None, table, set())
            self.places.append(self._attributes[id(table)])
        names = [name for name in names if not name.startswith("__")]  # such as the compiler's
        watched: Any = self._attributes[id(table)].names
        self._waiting += [(name, table[name]) for name in {*names} - watched if name in table]
        watched.update(names)

    def _open(self, owner: Any) -> None:
        """Watch all of an object's attributes."""
        place = self._attributes.get(id(owner))
        if place is not None and place.names is self._names:
            place.names = None
            self._waiting += [
                (key, value) for key, value in place.table.items() if place.watches(key)
            ]

    def _search(self) -> None:
        while self._waiting:
            name, value = self._waiting.pop()
            if isinstance(value, SCALARS):
                continue
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)
            if isinstance(value, _LOOKED_UP) or id(value) in self._attributes:
                self._under[name].append(value)
            if hasattr(type(value), "__next__"):
                self.footprint.outside.iterators.add(name)
            if name in self._opening:
                self._open(value)

    def _keep(self, place: Place) -> None:
        self.places.append(place)
        self._waiting.append((place.name, place.read()))

    def _visit(self, name: str, value: Any) -> None:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, Tensor):
            if not (nn.parameter.is_lazy(value) or value.is_nested):
                self.places.append(Form(name, value))
                self._visit_attributes(name, value)  # where a quantised weight keeps its scale
        elif (stream := stream_of(name, value)) is not None:
            self.places.append(stream)
        elif numpy and issubclass(kind, numpy.ndarray):
            self.places.append(Place(name, value.copy, partial(numpy.copyto, value), is_equal))
        elif issubclass(kind, (dict, list, set, deque, tuple, frozenset)):
            self._visit_container(name, value)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if base is not value:
                    self._waiting.append((base.__name__, base))
            if not (is_machinerys_class(value) or value.__module__.startswith(LAYERS)):
                self._visit_attributes(value.__name__, value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, (*_WRAPPERS, CACHED)) or kind.__name__.startswith("cython_function"):
            self._waiting += [(name, getattr(value, part, None)) for part in _WRAPPED]
            for held in gc.get_referents(value) if kind is CACHED else ():
                results = held.values() if isinstance(held, dict) else [held]
                self._waiting += [(name, result) for result in results]
                self.cached.update(map(id, results))
        elif kind is ContextVar:
            self._keep(Place(value.name, value.get, value.set))
        elif issubclass(kind, threading.local):  # each thread has another table
            self._keep(Place(name, lambda: (*vars(value).items(),), partial(_refill, value)))
        elif issubclass(kind, weakref.ref):
            self._waiting.append((name, value()))
        elif not issubclass(kind, types.ModuleType):
            self._visit_object(name, value)

    def _visit_container(self, name: str, container: Any) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self.places.append(Contents(name, container))
        if isinstance(container, dict):
            pairs = list(dict.items(container))
            self._waiting += [(key if isinstance(key, str) else name, own) for key, own in pairs]
        else:
            self._waiting += [(name, own) for own in container]
        if not is_machinery(type(container).__module__):
            self._visit_object(name, container)

    def _visit_function(self, function: types.FunctionType) -> None:
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            place = (cell, "cell_contents")
            if not is_machinery(function.__globals__.get("__name__") or ""):
                self._keep(Named(name, partial(getattr, *place), partial(setattr, *place)))
            else:  # a decorator's, such as no_grad's, around a function of the model
                held = gc.get_referents(cell)
                self._waiting += [(name, own) for own in held if callable(own)]
        if not is_machinery(function.__globals__.get("__name__") or ""):
            defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
            self._waiting.append((function.__name__, defaults))
            self._visit_attributes(function.__name__, function)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, weakref.ProxyTypes):
            self._waiting.append((name, value.__repr__.__self__))
            return
        if issubclass(kind, nn.Module) and hooks.is_lazy(value):  # whose first call is for good
            self._waiting += [(name, child) for child in value.children()]
            return
        if issubclass(kind, nn.Module):
            self._visit_module(value)
        if issubclass(kind, torch.jit.ScriptModule):  # its state lives outside of Python
            self._waiting.append((name, (*value.parameters(), *value.buffers(), *value.children())))
            place = (value, "training")
            self._keep(Place("training", partial(getattr, *place), partial(setattr, *place)))
            return
        if is_machinerys_class(kind) and not issubclass(kind, _SEARCHED):
            if kind.__module__ == "collections":  # such as a ChainMap
                self._waiting += [(name, own) for own in getattr(value, "__dict__", {}).values()]
            elif kind.__module__.startswith("masked_layers."):  # which may stand in for a forward
                self._waiting += [(name, getattr(value, "inner", None))]
            return
        self._waiting.append((kind.__name__, kind))
        self.footprint.outside.note_object(name, _compiled_members(kind))  # type: ignore[arg-type]
        if kind.__dictoffset__:
            self._visit_attributes(kind.__name__, value)
            if self._is_read_unseen(kind):
                self._open(value)
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    read, write = partial(slot.__get__, value), partial(slot.__set__, value)
                    self._keep(Named(f"{kind.__name__}.{slot.__name__}", read, write))

    def _visit_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        if isinstance(module, torch.jit.ScriptModule):
            return
        tables = [vars(module)[name] for name in hooks.TABLES]
        if module is self._entered:
            self._seen |= {id(table): table for table in tables}
            return
        self._watch_hooks(tables)
        if hooks.fetches_weights(module) and not self._opened:
            self.fetching.append(module)
            for part in module.modules():  # whose tables get other tensors at each call
                self._seen |= {id(table): table for table, _, _ in hooks.own_tensors(part)}
            learning = partial(_which_learn, module)
            self.places.append(Place("requires_grad", learning, lambda _: None, tuple.__eq__))

    def _watch_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        """What a hook leads to counts only once it runs, since one that looks on may not."""
        for table in () if self._opened else tables:
            self._seen[id(table)] = table
            self.places.append(Contents("the hooks", table))

    def _is_read_unseen(self, kind: type) -> bool:
        """Whether code that is not followed reads the attributes of such an object."""
        for base in kind.__mro__:
            is_layer = issubclass(base, nn.Module) and is_machinery(base.__module__)
            if is_layer or base.__module__.partition(".")[0] in ("collections", *self._opened):
                return True
        return bool(self._opened) and dataclasses.is_dataclass(kind)

    def _visit_attributes(self, name: str, owner: Any) -> None:
        self._attributes[id(owner)] = place = Attributes(name, owner, vars(owner), self._names)
        self.places.append(place)
        if isinstance(owner, nn.Module):
            place.left_out = runtime.derived_attributes(owner)
        for key, value in list(place.table.items()):
            if place.watches(key):
                self._waiting.append((key, value))
            elif not isinstance(value, SCALARS):
                self._unnamed[key].append(place)
