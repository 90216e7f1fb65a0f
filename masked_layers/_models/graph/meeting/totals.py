"""What a size means for a whole batch, whose samples have different lengths.

The batch size is the number of samples. A multiple of it, such as the batch size times the length,
is the sum over the samples. A bare length means something only if all samples have the same.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import sizes
from ..program import Data
from ..reads import UnservedError
from ..sizes import Expr
from ..trace import BATCH
from ..values import Batch

BARE_LENGTH = "its loss uses a padded length by itself, which differs between the samples"


def grows(value: Any, counts: Collection[Expr]) -> bool:
    """Whether it depends on `counts`: the batch size, and the numbers that count over the batch."""
    return isinstance(value, Expr) and not value.symbols.isdisjoint(counts)


def adds_up(value: Any, counts: Collection[Expr]) -> bool:
    """Whether the batch's value is the sum of the samples'."""
    if not grows(value, counts):
        return False
    if value.operation == "sum":
        return all(adds_up(atom, counts) for atom in value.args[::2])
    if value.operation == "product":
        growing = [factor for factor in value.args if grows(factor, counts)]
        return len(growing) == 1 and adds_up(growing[0], counts)
    return bool(value.operation == "symbol")


def bare_parts(value: Any, counts: Collection[Expr]) -> list[Expr]:
    """Returns the parts of an expression that all samples must agree on."""
    if not isinstance(value, Expr) or adds_up(value, counts):
        return []
    if not grows(value, counts):
        return [value]
    return [part for own in value.args for part in bare_parts(own, counts)]


def for_one(value: Any) -> Any:
    """Returns a size, or any other argument, for a batch of one sample."""
    return sizes.evaluate(value, {BATCH: 1})


@dataclass(frozen=True)
class Total:
    """An argument of a step that runs once for the batch."""

    value: Expr
    counts: frozenset[Expr]
    line: str

    def lowered(self, batch: Batch) -> Data:
        if self.value == BATCH:
            return batch.count
        symbols = sorted(self.value.symbols - {BATCH}, key=repr)
        columns = [batch.host_lengths[symbol] for symbol in symbols]
        return batch.call(_evaluate, batch.program.constant((self, symbols)), batch.count, columns)

    def at(self, value: Any, each: Sequence[dict[Expr, int]]) -> Any:
        if not isinstance(value, Expr):
            return value
        if adds_up(value, self.counts):
            return sum(sizes.evaluate(value, own) for own in each)
        if not grows(value, self.counts):
            if len(found := {sizes.evaluate(value, own) for own in each}) > 1:
                raise UnservedError(BARE_LENGTH, self.line, range(len(each)))
            return found.pop()
        parts = [self.at(own, each) for own in value.args]
        if value.operation == "sum":
            return sum(a * b for a, b in zip(parts[::2], parts[1::2], strict=True))
        if value.operation == "product":
            return math.prod(parts)
        return sizes.apply(value.operation, *parts)


def _evaluate(given: tuple[Total, list[Expr]], count: int, columns: Sequence[Tensor]) -> Any:
    total, symbols = given
    rows = zip(*[column.tolist() for column in columns], strict=True) if columns else [()] * count
    return total.at(
        total.value, [dict(zip(symbols, row, strict=True)) | {BATCH: 1} for row in rows]
    )
