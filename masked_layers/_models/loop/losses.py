"""A batch's losses from its samples' tapes. The loop raises where it cannot know what one means."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import pytree
from ..trust.check import Check
from .refusal import LoopError
from .tape import Formula, Node, Term, value_of


def in_order(ends: Sequence[Node]) -> list[Node]:
    """Returns the nodes that these are made of, each after those that it takes."""
    found: dict[Node, None] = {}
    waiting = [(node, False) for node in reversed(ends)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready or isinstance(node, Term):
            found[node] = None
        elif node not in found:
            waiting.append((node, True))
            waiting += [(own, False) for own in reversed(node.leaves) if isinstance(own, Node)]
    return list(found)


def outline(nodes: Sequence[Node]) -> tuple[Any, ...]:
    """Returns what the tapes of two runs must share, apart from their numbers."""
    numbers = {node: number for number, node in enumerate(nodes)}
    return tuple(
        (node.site, node.weight is None)
        if isinstance(node, Term)
        else (
            node.site,
            node.function,
            *[numbers[x] if isinstance(x, Node) else None for x in node.leaves],
        )
        for node in nodes
    )


def _columns(tapes: Sequence[Sequence[Node]]) -> list[list[Any]]:
    if len(set(map(outline, tapes))) > 1:
        raise LoopError("it computes its loss in another way for one sample than for another")
    return [list(column) for column in zip(*tapes, strict=True)]


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))
    return isinstance(a, Node) or bool(a == b)


def _check_constants(formulas: Sequence[Formula]) -> None:
    first, *others = formulas
    if not all(all(map(_is_same, first.leaves, other.leaves)) for other in others):
        raise LoopError(
            f"its loss uses a number that depends on the samples or their count, at {first.site}"
        )


def of_the_batch(tapes: Sequence[Sequence[Node]], shared: Collection[int]) -> dict[Node, Tensor]:
    """Returns the batch's value for each node of the first tape. `shared` terms count only once."""
    values: dict[Node, Tensor] = {}
    for number, column in enumerate(_columns(tapes)):
        if isinstance(first := column[0], Term):
            values[first] = value_of(column[:1] if number in shared else column)
            continue
        _check_constants(column)
        leaves = [values[x].clone() if isinstance(x, Node) else x for x in first.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, first.spec)
        with torch.set_grad_enabled(first.has_grad):
            values[first] = first.function(*args, **kwargs)
    return values


def shared_terms(check: Check, batch: Sequence[Node], alone: Sequence[Sequence[Node]]) -> set[int]:
    """Holds each term of the model's own batch against those of its samples, whatever its factor.

    Returns the numbers of the terms that have nothing to do with the samples, as a weight decay.
    """
    shared = set()
    for number, (whole, *parts) in enumerate(_columns([batch, *alone])):
        if isinstance(whole, Formula):
            _check_constants([whole, *parts])
            continue
        if whole.is_alone:
            continue
        is_shared = all(part.entries == whole.entries for part in parts)
        shared |= {number} if is_shared else set()
        pair = value_of(parts[:1] if is_shared else parts), value_of([whole])
        is_additive = is_shared or whole.entries == sum(part.entries for part in parts)
        if not is_additive or (
            not check.rehearsal.has_drawn() and check.difference({"it": [pair]})
        ):
            raise LoopError(f"a term of its loss is not made of the samples' own, at {whole.site}")
    return shared
