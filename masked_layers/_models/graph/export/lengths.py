"""Whether one graph serves every length that its model takes, from a shortest one on."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from ...calls.samples import Lengths
from .. import sizes
from ..graph import Graph
from ..sizes import Expr
from ..trace import RefusalError

_TRIED = sorted(
    {*range(1, 600), *(2**power + more for power in range(9, 27) for more in range(-2, 6))}
)
_LONGEST_RUN = 2**14  # beyond this the model is not run to see whether a limit is its own


def in_the_way(graph: Graph, lengths: Lengths) -> RefusalError:
    guard = graph.trace.failed_guard(lengths)
    if guard is None:
        return RefusalError(f"one of the inputs is empty at the lengths {list(lengths)}")
    reason = f"its graph holds only where {guard}, and not at the lengths {list(lengths)}"
    return RefusalError(reason, graph.trace.guards[guard])


def is_threshold(guard: Expr) -> bool:
    """Whether it changes at one length only."""
    if guard.operation != "ge" or len(guard.symbols) > 1:
        return False
    return sizes.rises(guard.args[0] - guard.args[1]) or sizes.rises(guard.args[1] - guard.args[0])


def _edge(serves: Callable[[int], bool], inside: int, outside: int) -> int:
    while abs(inside - outside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if serves(middle) else (inside, middle)
    return inside


def _has_short_axis(graph: Graph, lengths: Lengths) -> bool:
    """Much code has a shortcut for an axis of size 1."""
    given = graph.trace.given(lengths)
    slots = [*graph.trace.inputs, *(slot for step in graph.trace.steps for slot in step.results)]
    found = {size for slot in slots for size in slot.shape if isinstance(size, Expr)}
    found = {size for size in found if not graph.trace.is_from_values(size)}
    return any(sizes.rises(size) and sizes.evaluate(size, given) <= 1 for size in found)


def _range_of(
    graph: Graph, number: int, takes: Callable[[Lengths], bool]
) -> tuple[int, int | None]:
    example = tuple(graph.trace.lengths.values())

    def at(length: int) -> Lengths:
        return (*example[:number], length, *example[number + 1 :])

    own = example[number]
    near = sorted(range(max(own - 64, 1), own + 64), key=lambda length: abs(length - own))
    # Such a condition is the model's own if it refuses the lengths in between, as a reshape does.
    recurring = {g for g in graph.trace.guards if len(g.symbols) == 1 and not is_threshold(g)}
    between = [n for n in near if graph.trace.failed_guard(at(n)) in recurring]
    if any(takes(at(length)) for length in between[:2]):
        recurring = set()
    rest = replace(graph.trace, guards={g: "" for g in graph.trace.guards if g not in recurring})

    def serves(length: int) -> bool:
        return rest.failed_guard(at(length)) is None

    failed = [n for n in sorted({*_TRIED, *near}) if not serves(n)]
    below, above = [n for n in failed if n < own], [n for n in failed if n > own]
    shortest, longest = _edge(serves, own, below[-1]) if below else 1, None
    if above:
        longest = _edge(serves, own, above[0])
        is_limit = not any(
            serves(n) for n in [*_TRIED, *range(longest, longest + 64)] if n > longest
        )
        if not is_limit or (longest < _LONGEST_RUN and takes(at(longest + 1))):
            raise in_the_way(graph, at(longest + 1))
    if below and not _has_short_axis(graph, at(shortest - 1)) and takes(at(shortest - 1)):
        raise in_the_way(graph, at(shortest - 1))
    return shortest, longest


def lengths_served(graph: Graph, takes: Callable[[Lengths], bool]) -> list[tuple[int, int | None]]:
    """The shortest and the longest length of each extent. `takes` runs the model itself."""
    ranges = [_range_of(graph, number, takes) for number in range(len(graph.trace.lengths))]
    tried = [
        [n for n in (low, low + 1, 2 * low + 5, 3 * low + 97) if n <= (high or n)]
        for low, high in ranges
    ]
    for lengths in itertools.product(*tried) if len(ranges) > 1 else ():
        if not graph.serves(lengths) and not _has_short_axis(graph, lengths):
            raise in_the_way(graph, lengths)
    return ranges
