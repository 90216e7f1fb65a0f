"""Whether leaving the padding out pays. Costs are in the time of one multiply-add in a product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Costs(NamedTuple):
    call: float  # of starting a few of torch's operations
    move: float  # of copying one entry
    most_groups: int | None  # so that an accelerator's launches do not grow with the batch


# The CPU's were measured on two cores. An accelerator's are cautious guesses.
_ON_CPU, _ELSEWHERE = Costs(3e6, 12, None), Costs(2e9, 200, 4)


def costs_on(device: torch.device) -> Costs:
    return _ON_CPU if device.type == "cpu" else _ELSEWHERE


def group_by_size(
    sizes: Sequence[tuple[int, int]], pairs_per_call: float, most: int | None
) -> list[list[int]]:
    """The numbers of sequences with similar numbers of queries and keys. Empty ones are left out.

    A group ends where padding one more to its size would waste more than a call costs.
    """
    order = sorted(
        (i for i, size in enumerate(sizes) if min(size)), key=lambda i: -sizes[i][0] * sizes[i][1]
    )
    while True:
        groups: list[list[int]] = []
        rows = columns = useful = 0
        for number in order:
            queries, keys = sizes[number]
            rows, columns, useful = max(rows, queries), max(columns, keys), useful + queries * keys
            if groups and (len(groups[-1]) + 1) * rows * columns - useful <= pairs_per_call:
                groups[-1].append(number)
            else:
                groups.append([number])
                rows, columns, useful = queries, keys, queries * keys
        if most is None or len(groups) <= most:
            return groups
        pairs_per_call = 2 * pairs_per_call + 1
