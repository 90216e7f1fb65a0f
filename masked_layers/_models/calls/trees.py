"""The tensors and numbers in a model's arguments and results, also in objects such as a cache."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.runtime import pytree
from ..._core.symbols import SYMBOLIC

_LEAVES = (Tensor, int, float, *SYMBOLIC)
_DEPTH = 3  # of objects within objects. An encoder-decoder's cache holds caches, which hold layers.


def is_a_counter(leaf: Any) -> bool:
    """Whether it is one whole number."""
    if isinstance(leaf, Tensor):
        return not (leaf.ndim or leaf.is_floating_point())
    return isinstance(leaf, int)


def holds_state(value: Any) -> bool:
    is_object = hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    return is_object and not (callable(value) or isinstance(value, (*_LEAVES, str)))


def attributes_of(holder: Any) -> dict[str, Any]:
    if hasattr(holder, "__dict__"):
        return vars(holder)
    return {own.name: getattr(holder, own.name) for own in dataclasses.fields(holder)}


def with_attributes(holder: Any, attributes: dict[str, Any]) -> Any:
    """Also for a frozen dataclass."""
    if hasattr(holder, "__dict__"):
        vars(holder).update(attributes)
    else:
        for name, value in attributes.items():
            object.__setattr__(holder, name, value)
    return holder


def mapped(
    function: Callable[[Any], Any], value: Any, depth: int = _DEPTH, copies: bool = False
) -> Any:
    """Apply `function` to each tensor and number.

    An object is copied if something in it changes, and with `copies` in any case.
    """
    return pytree.tree_map(partial(_visited, function, depth, copies), value)


def _visited(function: Callable[[Any], Any], depth: int, copies: bool, leaf: Any) -> Any:
    if isinstance(leaf, _LEAVES):
        return function(leaf)
    if isinstance(leaf, slice):
        return slice(*mapped(function, (leaf.start, leaf.stop, leaf.step), depth, copies))
    if depth and holds_state(leaf):
        inside = mapped(function, before := attributes_of(leaf), depth - 1, copies)
        new, old = pytree.tree_leaves(inside), pytree.tree_leaves(before)
        if copies or len(new) != len(old) or any(map(operator.is_not, new, old)):
            twin = copy.copy(leaf)
            return leaf if twin is leaf else with_attributes(twin, inside)
    return leaf


def holders_in(value: Any, depth: int = _DEPTH) -> list[Any]:
    """The objects such as a key-value cache, and those within them."""
    found = [leaf for leaf in pytree.tree_leaves(value) if holds_state(leaf)] if depth else []
    return found + [inner for own in found for inner in holders_in(attributes_of(own), depth - 1)]


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def tensors_in(value: Any) -> list[Tensor]:
    leaves = [value] if isinstance(value, Tensor) else leaves_of(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class Tree(NamedTuple):
    """A value without its leaves. An object that holds tensors is taken apart as well."""

    spec: Any
    holders: tuple[tuple[type, "Tree"] | None, ...]  # for each of the spec's own leaves

    def filled(self, leaves: Iterable[Any]) -> Any:
        remaining: Iterator[Any] = iter(leaves)
        parts = [
            next(remaining)
            if own is None
            else with_attributes(object.__new__(own[0]), own[1].filled(remaining))
            for own in self.holders
        ]
        return pytree.tree_unflatten(parts, self.spec)


def flatten(value: Any, depth: int = _DEPTH) -> tuple[list[Any], Tree]:
    parts, spec = pytree.tree_flatten(value)
    leaves, holders = list[Any](), list[Any]()
    for part in parts:
        if depth and holds_state(part) and tensors_in(part):
            inside, tree = flatten(attributes_of(part), depth - 1)
            leaves += inside
            holders.append((type(part), tree))
        else:
            leaves.append(part)
            holders.append(None)
    return leaves, Tree(spec, tuple(holders))


def attached(outputs: Any, sources: Iterable[Tensor]) -> Any:
    """Returns outputs that give zero gradients to all sources, as DDP expects of every rank."""
    zero = sum(x.flatten()[:0].sum().real for x in sources if x.requires_grad)

    def attach(y: Any) -> Any:
        is_smooth = isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())
        return y + zero if is_smooth else y

    return mapped(attach, outputs)
