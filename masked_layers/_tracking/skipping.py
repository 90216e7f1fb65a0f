"""Leaving the padding out of the arithmetic, where the lengths say that this saves time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functional.attention import rows_of_sequences
from .._functional.costs import costs_on
from .._functional.grouped_attention import as_rows, attend_rows, from_rows, plan_attention
from .._functional.rows import Rows
from .._sliding.cropped import convolve_each
from .._sliding.windows import Window
from .call import Call
from .layout import Layout

Run = Callable[[Tensor], Tensor]
_ACTIVATIONS = ("gelu", "silu", "mish")  # those that cost more than copying the rows


def _may_skip(call: Call, x: Tensor, layout: Layout) -> bool:
    """An axis that is only guessed to be padded may hold values."""
    is_sure = all(getattr(factor.holds, "guess", None) is None for factor in layout.factors)
    is_whole = layout.batch() is not None or call.tracker.count == 1
    return (
        call.tracker.may_skip and is_sure and is_whole and layout.present is None and x.numel() > 0
    )


def _once(call: Call, key: Any, make: Callable[[], Any]) -> Any:
    """Every layer of a model asks for the same plan."""
    if key not in call.tracker.plans:
        call.tracker.plans[key] = make()
    return call.tracker.plans[key]


def on_included_rows(call: Call, x: Tensor, layout: Layout, weight: Tensor, run: Run) -> Tensor:
    """A product of each row of `x` with a matrix. `layout` is the result's."""
    if not (layout.padded() and _may_skip(call, x, layout)):
        return run(x)
    costs, count, weights = costs_on(x.device), x.numel() // x.shape[-1], weight.numel()
    if count * weights < 4 * costs.call:
        return run(x)
    shape = (*x.shape[:-1], 1)
    rows = _once(
        call,
        (layout.factors, shape),
        lambda: Rows.of(layout.included(shape, layout.padded()).expand(shape), x.device),
    )
    moves = count * weights // x.shape[-1] + len(rows.included) * x.shape[-1]
    if len(rows.excluded) * weights < costs.call + costs.move * moves:
        return run(x)
    call.tracker.has_skipped = True
    known = _known_rows(call, x)
    packed = known.packed if known and known.rows is rows else rows.pack(x.reshape(count, -1))
    return _unpacked(call, rows, run(packed), x)


def activate_included_rows(call: Call, x: Any) -> Tensor | None:
    """An activation that directly follows such a product, or None."""
    if (known := _known_rows(call, x)) is None or call.name not in _ACTIVATIONS:
        return None
    if any(call.args[1:]) or call.kwargs.get("inplace") or "out" in call.kwargs:
        return None
    return _unpacked(call, known.rows, call.function(known.packed, **call.kwargs), x)


class Packed(NamedTuple):
    """A result's included rows. Only the very next call uses them, so nothing has changed it."""

    number: int
    whole: Tensor
    rows: Rows
    packed: Tensor


def _known_rows(call: Call, x: Any) -> Packed | None:
    known = call.tracker.plans.get(Packed)
    if known is None or known.number + 1 != call.tracker.calls:
        return None
    return known if known.whole is x and not x.requires_grad else None


def _unpacked(call: Call, rows: Rows, packed: Tensor, like: Tensor) -> Tensor:
    y = rows.unpack(packed).view(*like.shape[:-1], -1)
    if not torch.is_grad_enabled():  # or a gradient would go round y, and round its hooks
        call.tracker.plans[Packed] = Packed(call.tracker.calls, y, rows, packed)
    return y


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
        return plan_attention(own, theirs, count * length, width, query.device, bias is not None)

    plan = _once(call, (layouts[0].factors, layouts[1].factors, width, bias is None), make)
    if not plan.groups or plan.cost >= dense:
        return None
    call.tracker.has_skipped = True
    bias = None if bias is None else bias[(None,) * (4 - bias.ndim)].expand(count, -1, -1, -1)
    q, k, v = map(as_rows, inputs)
    y = attend_rows(plan, q, k, v, bias, is_causal, dropout_p=dropout_p, **options)
    return from_rows(y, count)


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
    y = convolve_each(
        call.run, x, list(zip(*columns, strict=True)), windows, len(weight), math.prod(weight.shape)
    )
    call.tracker.has_skipped |= y is not None
    return y
