"""Noticing a change to a model that outdates its graph."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ..._core.tracing import global_hooks
from ..shared.state import held_by

_form = attrgetter("shape", "dtype", "device", "requires_grad")
_UNUSED = ("_state_dict", "_load_state_dict", "_non_persistent")


class Watch:
    """Every attribute of every module, by identity, and the form of each tensor among them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = held_by(root := nn.ModuleList(modules))[1:]
        own = [vars(root), *vars(root).values()]
        own += [
            value
            for m in root.modules()
            for key, value in vars(m).items()
            if key.startswith(_UNUSED)
        ]
        ignored = {*map(id, own)}
        holders = [x for x in found if isinstance(x, (dict, list)) and id(x) not in ignored]
        holders += global_hooks()
        self._empty = [x for x in holders if not x]
        self._views = [dict.values(x) if isinstance(x, dict) else x for x in holders if x]
        self._views.append([self])  # so that a shorter or longer run of values does not match
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [x for x in found if isinstance(x, Tensor) and not x.is_nested]
        self._forms = list(map(_form, self._tensors))

    def is_unchanged(self) -> bool:
        if any(self._empty) or list(map(_form, self._tensors)) != self._forms:
            return False
        if all(map(is_, chain.from_iterable(self._views), self._values)):
            return True
        return all(map(_is_same, chain.from_iterable(self._views), self._values))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, (int, float, str)) and a == b)
