"""Operators that only move entries. Their rewrites have made all axes and bounds non-negative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..registry import broadcast, rule, same, with_size
from ..sizes import Expr, Size
from ..values import Batch, Call, Data, Value, is_moderate

Group = tuple[list[Size], list[Size]]


def groups_of(old: Sequence[Size], new: Sequence[Size]) -> list[Group]:
    """The shortest runs of axes that are known to hold the same entries before and after."""
    old, new = ([size for size in shape if size != 1] for shape in (old, new))
    for i in range(1, len(old)):
        for j in range(1, len(new)):
            if math.prod(old[:i]) == math.prod(new[:j]) or math.prod(old[i:]) == math.prod(new[j:]):
                return [(old[:i], new[:j]), *groups_of(old[i:], new[j:])]
    return [(old, new)]


def _sources(batch: Batch, old: list[Size], new: list[Size]) -> Data:
    """For each padded position of the new axes, its place among those of the old."""
    rank, flat = max(len(new), 1), batch.steps(1)
    for axis, size in enumerate(new):
        flat = flat * batch.each(size, rank) + batch.steps(size, rank - 1 - axis)
    places, stride = 0, 1
    for size in reversed(old[1:]):
        own = batch.each(size, rank).clamp_min(1) if isinstance(size, Expr) else size
        places, flat, stride = places + flat % own * stride, flat // own, stride * batch.width(size)
    return (places + flat * stride).flatten(1)


def _reshaped(_: Any, x: Tensor, shape: list[Any]) -> list[Any]:
    same(math.prod(x.shape), math.prod(shape))
    return shape


@rule("reshape", _reshaped, "shape")
def _reshape(call: Call, x: Value, shape: list[Size]) -> list[Value]:
    batch, groups = call.batch, groups_of(x.shape, shape)
    if 0 in x.shape or 0 in shape:
        zero = x.data.flatten()[:0].sum().to(x.slot.dtype)  # which autograd still knows
        return call.give(zero.expand(call.widths(is_batched=False)), is_batched=False, is_tame=True)
    widths = [[math.prod(map(batch.largest, side)) for side in group] for group in groups]
    # A sample stays in its corner if only the outermost axis of a group is padded.
    moves = [any(isinstance(size, Expr) for size in old[1:] + new[1:]) for old, new in groups]
    if batch.is_full or not (any(moves) or any(have != want for have, want in widths)):
        y = x.data.reshape(call.widths(x.is_batched))
        return call.give(y, is_batched=x.is_batched, is_tame=x.is_tame, padding=x.padding)
    is_batched = x.is_batched or any(moves)
    flat = [batch.number(have) for have, _ in widths]
    if is_batched:
        flat.insert(0, batch.count)
    y = (x.batched() if is_batched else x.data).reshape(flat)
    for axis, (group, pair, does_move) in enumerate(zip(groups, widths, moves, strict=True)):
        if does_move:
            y = batch.take(y, axis + 1, _sources(batch, *group), len(flat))
        else:
            y = batch.fit(y, axis + is_batched, *pair)
    return call.give(y.reshape(call.widths(is_batched)), is_batched=is_batched, is_tame=x.is_tame)


@rule("permute", lambda _, x, dims: [x.shape[axis] for axis in dims])
def _permute(call: Call, x: Value, dims: list[int]) -> list[Value]:
    y = x.data.permute([*[0] * x.is_batched, *map(x.axis, dims)])
    return call.give(y, is_batched=x.is_batched, is_tame=x.is_tame, padding=x.padding)


def _expanded(_: Any, x: Tensor, size: list[Any], *__: Any) -> list[Any]:
    broadcast(x.shape, size)
    return size


@rule("expand", _expanded, "size")
def _expand(call: Call, x: Value, size: list[Size], *_: Any) -> list[Value]:
    y = x.towards(size, call.out.example).with_rank(len(size)).expand(call.widths(x.is_batched))
    is_tame = x.is_tame and (x.is_padded or is_moderate(x.slot.formula))
    return call.give(y, is_batched=x.is_batched, is_tame=is_tame)


def _sliced(_: Any, x: Tensor, dim: int, start: Any, end: Any, step: int) -> list[Any]:
    return with_size(x.shape, dim, (end - start + step - 1) // step)


@rule("slice.Tensor", _sliced, "start end")
def _slice(call: Call, x: Value, dim: int, start: Size, end: Size, step: int) -> list[Value]:
    batch, size, axis = call.batch, call.out.shape[dim], x.axis(dim)
    if isinstance(start, Expr) and not batch.is_full:
        index = batch.each(start, 1) + batch.steps(size) * step
        return call.give(
            batch.take(x.batched(), dim + 1, index, x.rank + 1), is_batched=True, is_tame=x.is_tame
        )
    have, y = batch.largest(x.shape[dim]) - start, x.data
    y = y.narrow(axis, batch.number(start), batch.number(have)) if start != 0 else y
    if step > 1 and batch.is_portable:  # export guards on the remainder of a strided slice
        y = y.index_select(axis, (batch.steps(size) * step).clamp_max(batch.number(have - 1)))
    else:
        y = y[(*[slice(None)] * axis, slice(None, None, step))] if step > 1 else y
        y = batch.fit(y, axis, (have + step - 1) // step, batch.largest(size))
    is_whole = not isinstance(size, Expr) and not isinstance(x.shape[dim], Expr)
    return call.give(
        y, is_batched=x.is_batched, is_tame=x.is_tame, padding=x.padding if is_whole else None
    )


@rule("select.int", lambda _, x, dim, index: with_size(x.shape, dim), "index")
def _select(call: Call, x: Value, dim: int, index: Size) -> list[Value]:
    batch = call.batch
    if not isinstance(index, Expr) or batch.is_full:
        return call.give(
            x.data.select(x.axis(dim), batch.number(index)),
            is_batched=x.is_batched,
            is_tame=x.is_tame,
        )
    y = batch.take(x.batched(), dim + 1, batch.each(index, 1), x.rank + 1)
    return call.give(y.squeeze(dim + 1), is_batched=True, is_tame=x.is_tame)


def _joined(_: Any, tensors: list[Tensor], dim: int) -> list[Any]:
    columns = list(zip(*[x.shape for x in tensors], strict=True))
    return [sum(own) if axis == dim else same(*own) for axis, own in enumerate(columns)]


@rule("cat.default", _joined)
def _cat(call: Call, parts: list[Value], dim: int) -> list[Value]:
    batch, shape = call.batch, call.out.shape
    for axis, size in enumerate(shape):
        parts = [x if axis == dim else x.fitted(axis, size) for x in parts]
    has_gaps = not batch.is_full and any(isinstance(x.shape[dim], Expr) for x in parts[:-1])
    is_batched = has_gaps or any(x.is_batched for x in parts)
    y = batch.call(
        torch.cat, [x.batched() if is_batched else x.data for x in parts], dim + is_batched
    )
    if has_gaps:
        index = steps = batch.steps(shape[dim])
        end: Size = 0
        for x in parts[:-1]:
            end += (own := x.shape[dim])
            if isinstance(own, Expr):
                index = index + (steps >= batch.each(end, 1)) * (
                    batch.width(own) - batch.each(own, 1)
                )
        y = batch.take(y, dim + 1, index if index is not steps else index[None], len(shape) + 1)
    else:
        have = sum(batch.largest(x.shape[dim]) for x in parts)
        y = batch.fit(y, dim + is_batched, have, batch.largest(shape[dim]))
    return call.give(y, is_batched=is_batched, is_tame=all(x.is_tame for x in parts))


def _padded(_: Any, x: Tensor, pad: list[int], value: float) -> list[Any]:
    more = [before + after for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return [
        size + own
        for size, own in zip(x.shape, [*[0] * x.ndim, *more[::-1]][len(more) :], strict=True)
    ]


@rule("constant_pad_nd", _padded)
def _pad(call: Call, x: Value, pad: list[int], value: float) -> list[Value]:
    after = dict(zip(range(x.rank - 1, -1, -1), pad[1::2], strict=False))
    if any(after.get(axis) for axis in x.slot.ragged()):
        x = x.filled(value)
    padding = x.padding if x.padding == value else None
    return call.give(
        call.run(x),
        is_batched=x.is_batched,
        is_tame=x.is_tame and is_moderate(value),
        padding=padding,
    )


def _on_last_axis(example: Tensor, x: Tensor, *_: Any) -> list[Any]:
    kept = min(x.ndim, example.ndim)
    return [*x.shape[:kept], *example.shape[kept:]]


@rule("view_as_real view_as_complex", _on_last_axis)
def _complex_view(call: Call, x: Value) -> list[Value]:
    return call.give(call.run(x.data.contiguous()), is_batched=x.is_batched, is_tame=x.is_tame)
