"""Tensors that would be views in a sample by itself, but are no such views in the batch.

`x[:, -1]` lies elsewhere in each sample, so it is a copy, which no write reaches. `x[:, :-1]` is a
view, but its padding covers entries that `x` includes.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _memory_of(x: Tensor) -> Any:
    return x.untyped_storage() if x.layout == torch.strided and not x.is_nested else x


class Memory:
    def __init__(self) -> None:
        self.sources: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self._cut: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()

    def copied(self, copy: Tensor, source: Tensor) -> Tensor:
        own = _memory_of(source)
        self.sources[_memory_of(copy)] = self.sources.get(own) or weakref.ref(own)
        return copy

    def cut(self, view: Tensor) -> None:
        self._cut.add(_memory_of(view))

    def is_copy(self, x: Tensor) -> bool:
        return bool(self.sources) and _memory_of(x) in self.sources

    def is_cut(self, x: Tensor) -> bool:
        return bool(self._cut) and _memory_of(x) in self._cut

    def fault(self, read: Iterable[Any], written: Tensor | None) -> str | None:
        """Why a call would not do what it does in a sample by itself."""
        if self._stale and any(
            isinstance(x, Tensor) and _memory_of(x) in self._stale for x in read
        ):
            return "it reads a part of a tensor that has been written to since"
        if written is not None and (own := _memory_of(written)) in self.sources:
            return "it writes to a part of a tensor that lies elsewhere in each sample"
        if written is not None:
            self._stale |= [copy for copy, source in self.sources.items() if source() is own]
        return None
