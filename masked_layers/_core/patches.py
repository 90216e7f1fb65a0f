"""Replacing a function of another library for one thread, and for a while.

Other threads get the stock function meanwhile. So does code that has kept a reference to the
stand-in, such as a module that was imported in that time.
"""

import ctypes
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import getattr_static
from types import ClassMethodDescriptorType, MethodType
from typing import Any

Key = tuple[int, str]


class _Replacements(threading.local):
    def __init__(self) -> None:
        self.by_key: dict[Key, Callable[..., Any] | None] = {}


class ForkSafeLock:
    """A reentrant lock that a forked process finds free, whoever held it in the parent."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def held(self) -> Any:
        return self._lock


_thread, _patching, _users = _Replacements(), ForkSafeLock(), Counter[Key]()


class _StandIn:
    def __init__(self, stock: Any, key: Key, is_inherited: bool) -> None:
        """The function of a class method takes the class first."""
        self.stock, self._key, self.is_inherited = stock, key, is_inherited
        self.__wrapped__ = stock.__func__ if isinstance(stock, classmethod) else stock
        self.takes_the_class: bool = isinstance(
            stock, (classmethod, ClassMethodDescriptorType)
        ) or (type(stock) is _StandIn and stock.takes_the_class)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (replacement := _thread.by_key.get(self._key)) is None:
            return self.__wrapped__(*args, **kwargs)
        return replacement(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if self.takes_the_class:
            return MethodType(self, owner)
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)


@contextmanager
def intercepted(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes this thread's `owner.name(*args)` call `replacement(stock, *args)`.

    `owner` is a Python module, its table of globals, or a class.
    """
    is_class = isinstance(owner, type)
    table = owner if isinstance(owner, dict) else vars(owner)
    key = id(owner if is_class else table), name

    def put(value: Any) -> None:
        setattr(owner, name, value) if is_class else table.update({name: value})

    with _patching.held():
        _users[key] += 1
        if not (type(table.get(name)) is _StandIn and table[name]._key == key):
            stock = getattr_static(owner, name) if is_class else table[name]
            put(_StandIn(stock, key, is_inherited=name not in table))
    outer, _thread.by_key[key] = _thread.by_key.get(key), replacement
    try:
        yield
    finally:
        _thread.by_key[key] = outer
        with _patching.held():
            _users[key] -= 1
            if not _users[key] and type(table.get(name)) is _StandIn:
                stand_in = table[name]
                delattr(owner, name) if stand_in.is_inherited else put(stand_in.stock)


if sys.version_info >= (3, 11):
    _this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _suspend_tracing, _resume_tracing = (
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
        for verb in ("Enter", "Leave")
    )


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it unseen by this thread's trace function, which halves Python's speed."""
    if sys.version_info < (3, 11):
        return function(*args)
    thread = _this_thread()
    try:
        _suspend_tracing(thread)
        return function(*args)
    finally:
        _resume_tracing(thread)
