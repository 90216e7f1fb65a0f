"""A cache that is joined from single samples'. Its counters must count the batch's columns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..._core.runtime import pytree
from .conventions import is_a_cache
from .trees import attributes_of, is_a_counter, leaves_of, mapped, with_attributes

_JOINED = "_is_joined_by_masked_layers"


def caches_in(result: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(result) if is_a_cache(leaf)]


def mark_as_joined(cache: Any) -> None:
    """An attribute goes with each copy that the user makes."""
    vars(cache)[_JOINED] = True


def is_joined(cache: Any) -> bool:
    """Whether it was made of single samples' caches, and not by the model on their padded batch."""
    return getattr(cache, _JOINED, False)


def _counter_or_old(others: Iterator[Any], old: Any) -> Any:
    return new if is_a_counter(new := next(others)) else old


def take_counters(result: Any, like: Any) -> None:
    """Gives one sample's caches the counters that they have in the result for a longer one."""
    for cache, other in zip(caches_in(result), caches_in(like), strict=False):
        own, wanted = attributes_of(cache), leaves_of(attributes_of(other))
        if len(leaves_of(own)) == len(wanted):
            with_attributes(cache, mapped(partial(_counter_or_old, iter(wanted)), own))
