"""Whole numbers that a model reads from its tensors, such as how many neighbours there are.

Each is one more symbol, with a value for each sample. It is known only once the program has come
that far, so the conditions on it are tested there, and an accelerator waits for it.
"""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

from torch import Tensor

from ..._core.runtime import assume
from . import sizes
from .program import Data
from .sizes import Expr
from .trace import RefusalError, Trace
from .values import Batch, Value


class UnservedError(RefusalError):
    """The values of these samples fail a condition of their graph."""

    def __init__(self, reason: str, line: str, rows: Sequence[int]) -> None:
        super().__init__(reason, line)
        self.rows = rows


def _require(is_met: Tensor, condition: str, line: str) -> None:
    if not is_met.all():
        reason = f"its graph holds only where the values of a tensor give {condition}"
        raise UnservedError(reason, line, (~is_met).nonzero().flatten().tolist())


def _width(each: Tensor, least: int) -> int:
    width: Any = each.max().clamp_min(least).item()
    assume(width >= least)
    return width


def _conditions(trace: Trace, symbol: Expr) -> dict[Expr, str]:
    """Those that can be tested once this number has been read."""
    order = list(trace.reads)
    later = order[order.index(symbol) + 1 :]
    return {
        guard: line
        for guard, line in trace.value_guards.items()
        if symbol in guard.symbols and guard.symbols.isdisjoint(later)
    }


def _least(trace: Trace, symbol: Expr) -> int:
    """A width that export can prove things of. It treats the sizes 0 and 1 apart."""
    limits = [own for own in _conditions(trace, symbol) if own.symbols == {symbol}]
    served = (
        n for n in islice(count(2), 4096) if all(sizes.evaluate(own, {symbol: n}) for own in limits)
    )
    return next(served, 2)


def read(batch: Batch, trace: Trace, symbol: Expr, x: Value) -> Data:
    """Make the symbol known to the steps that follow, and return its values `[N]`."""
    each = x.batched().reshape(-1).long()
    on_host = each if batch.is_portable else each.cpu()
    batch.host_lengths[symbol], batch.lengths[symbol] = on_host, each.clamp_min(0)
    known = batch.lengths if batch.is_portable else batch.host_lengths
    conditions = [(on_host >= 0, f"{symbol} >= 0", trace.reads[symbol].step.line)]
    for guard, line in _conditions(trace, symbol).items():
        conditions.append(
            (sizes.evaluate(guard, known, batch.program.on_tensors), str(guard), line)
        )
    for is_met, condition, line in conditions:
        if batch.is_portable:
            batch.served = batch.served & is_met
        else:
            batch.results.append(batch.call(_require, is_met, condition, line))
    least = _least(trace, symbol) if batch.is_portable else 1
    batch.widths[symbol] = batch.call(_width, on_host, least)
    return on_host
