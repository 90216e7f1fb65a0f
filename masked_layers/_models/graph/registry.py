"""The two tables by which an ATen operator enters a graph.

A rewrite says, in torch calls on one sample, what an operator is. A rule batches one of the few
operators that are left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._core.symbols import value_of
from ..._core.tracing import Operator, overloads, written_by

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    # (the example's result, *the arguments) -> the result's symbolic shape. Whatever it compares
    # becomes a guard. With NotImplemented the operator is taken apart instead.
    shape: Callable[..., Any]
    batch: Callable[..., Any]  # (call, *the arguments) -> the batch's values
    sized: tuple[str, ...]  # the arguments that may depend on the lengths


class Shapes(list[Any]):
    """One shape for each result. A plain shape stands for all of them."""


RULES: dict[Operator, Rule] = {}
BY_SAMPLE: dict[Operator, Rule] = {}  # for calls that no other rule takes
REWRITES: dict[Operator, Callable[..., Any]] = {}


def operators(names: str) -> list[Operator]:
    return [op for name in names.split() for op in overloads(name) if not written_by(op)]


def rule(names: str, shape: Callable[..., Any], sized: str = "") -> Callable[[Function], Function]:
    def register(batch: Function) -> Function:
        RULES.update(dict.fromkeys(operators(names), Rule(shape, batch, tuple(sized.split()))))
        return batch

    return register


def rewrite(names: str) -> Callable[[Function], Function]:
    """The function takes all of the schema's arguments by position, or returns NotImplemented."""

    def register(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(operators(names), function))
        return function

    return register


def is_ragged(*sizes: Any) -> bool:
    """Whether any depends on the lengths. Asking makes no guard."""
    return any(isinstance(size, torch.SymInt) for size in sizes)


def is_one(size: Any) -> bool:
    """At every length."""
    return not is_ragged(size) and size == 1


def is_identical(a: Any, b: Any) -> bool:
    """Whether two sizes are one expression. Asking makes no guard."""
    return value_of(a) == value_of(b)


def is_equal(a: Any, b: Any) -> bool:
    """As `a == b`, but quick in the usual case."""
    return is_identical(a, b) or a == b


def same(*sizes: Any) -> Any:
    """Sizes that torch needs to be equal."""
    if not all(is_equal(size, sizes[0]) for size in sizes[1:]):
        raise ValueError(f"The sizes {sizes} must be equal.")
    return min(sizes, key=is_ragged)


def broadcast(*shapes: Any) -> list[Any]:
    sizes = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        own = [shape[axis] for shape in shapes if len(shape) >= -axis and not is_one(shape[axis])]
        sizes.append(own[0] if own else 1)
        for size in own[1:]:
            if is_equal(size, sizes[-1]):
                sizes[-1] = same(sizes[-1], size)
            elif sizes[-1] == 1:
                sizes[-1] = size
            else:
                same(size, 1)
    return sizes


def as_first(_: Any, x: Tensor, *__: Any) -> Any:
    return x.shape


def axes_of(dim: Any, rank: int) -> list[int]:
    """None and an empty list mean all axes."""
    listed = list(dim) if isinstance(dim, (list, tuple)) else [] if dim is None else [dim]
    return [axis % rank for axis in listed] if listed and rank else list(range(rank))


def with_size(shape: Any, axis: int, *sizes: Any) -> list[Any]:
    """With these sizes in place of one axis."""
    axis %= max(len(shape), 1)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]
