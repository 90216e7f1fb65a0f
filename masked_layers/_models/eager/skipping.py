"""Leaving the padding out of the arithmetic, where the lengths say that this saves time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._functional.attention import rows_of_sequences
from ..._functional.costs import costs_on
from ..._functional.rows import Rows
from ..._functional.span_attention import attend_batch, plan_batch
from ..sliding.cropped import convolve_each
from ..sliding.windows import Window
from .call import Call
from .layout import Layout

Run = Callable[[Tensor], Tensor]


class Skipper:
    """What one pass has skipped, and its plans, for which every layer asks again."""

    def __init__(self) -> None:
        self._work = self._saved = 0.0
        self._plans: dict[object, Any] = {}

    def count(self, call: Call, work: float, saved: float) -> None:
        """In multiply-adds."""
        self._work, self._saved, call.is_special = self._work + work, self._saved + saved, True
        if saved:
            call.marks.add(f"skips in {call.name}")

    def share(self) -> float:
        return self._saved / self._work if self._work else 0.0

    def plan(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._plans:
            self._plans[key] = make()
        return self._plans[key]


def _may_skip(call: Call, x: Tensor, layout: Layout) -> bool:
    if call.skipper is None or layout.present is not None or not x.numel():
        return False
    return layout.batch() is not None or call.count == 1


def on_included_rows(call: Call, x: Tensor, layout: Layout, weight: Tensor, run: Run) -> Tensor:
    """A product of each row of `x` with a matrix. `layout` is the result's."""
    if (rows := _rows_worth_packing(call, x, layout, weight.numel())) is None:
        return run(x)
    left_out, kept = len(rows.excluded), len(rows.included)
    call.skipper.count(call, (left_out + kept) * weight.numel(), left_out * weight.numel())
    return rows.unpack(run(rows.pack(x.reshape(-1, x.shape[-1])))).view(*x.shape[:-1], -1)


def _rows_worth_packing(call: Call, x: Tensor, layout: Layout, weights: int) -> Rows | None:
    if not (layout.padded() and _may_skip(call, x, layout)):
        return None
    costs, count = costs_on(x.device), x.numel() // x.shape[-1]
    if count * weights < 4 * costs.call:
        return None
    shape = (*x.shape[:-1], 1)
    rows = call.skipper.plan(
        (layout.factors, shape),
        lambda: Rows.of(layout.included(shape, layout.padded()).expand(shape), x.device),
    )
    moves = count * weights // x.shape[-1] + len(rows.included) * x.shape[-1]
    pays = len(rows.excluded) * weights >= costs.call + costs.move * moves
    return rows if pays else None


def attend_by_length(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    options: Any,
) -> Tensor | None:
    inputs = (query, key, value)
    layouts = [call.layout(x) for x in inputs]
    for x, layout in zip(inputs, layouts, strict=True):
        is_plain = all(f.axis in (0, 2) and f.holds.size == x.shape[f.axis] for f in layout.factors)
        if x.ndim != 4 or not is_plain or layout.padded([0]) or not _may_skip(call, x, layout):
            return None
    (count, heads, length, features), keys = query.shape, key.shape[2]
    costs, width = costs_on(query.device), heads * features
    dense = width * count * (2 * length * keys + costs.move * (length + 2 * keys))
    if dense < 16 * costs.call:
        return None

    def make() -> Any:
        shapes = [(count, 1, size, 1) for size in (length, keys)]
        masks = [
            own.included(s, own.padded()).expand(s)[:, 0, :, 0]
            for own, s in zip(layouts, shapes, strict=False)
        ]
        own, theirs = map(rows_of_sequences, masks)
        return plan_batch(own, theirs, query, key, bias)

    is_learned = None if bias is None else bias.requires_grad
    plan = call.skipper.plan((layouts[0].factors, layouts[1].factors, width, is_learned), make)
    if plan is None or plan.cost >= dense:
        return None
    call.skipper.count(call, dense, dense - plan.cost)
    return attend_batch(plan, *inputs, bias, is_causal, dropout_p=dropout_p, **options)


def convolve_by_length(
    call: Call, x: Tensor, weight: Tensor, windows: Sequence[Window]
) -> Tensor | None:
    layout, batch = call.layout(x), call.layout(x).batch()
    if (
        windows[0].is_transposed
        or x.ndim != len(windows) + 2
        or not _may_skip(call, x, layout)
        or (batch and batch.axis)
    ):
        return None
    held = [layout.lengths(axis, x.shape) for axis in range(2, x.ndim)]
    columns = [
        layout.spread(own.each, x.shape).flatten().expand(len(x)).tolist()
        if own
        else [size] * len(x)
        for own, size in zip(held, x.shape[2:], strict=True)
    ]
    bias = call.args[2] if len(call.args) > 2 else call.kwargs.get("bias")
    groups = x.shape[1] // weight.shape[1]
    y = convolve_each(x, list(zip(*columns, strict=True)), weight, bias, windows, groups)
    if y is not None:
        work = y.numel() * weight[0].numel()
        own = sum(map(math.prod, zip(*columns, strict=True))) / x[:, 0].numel()
        call.skipper.count(call, work, work * (1 - own))
    return y
