"""Joining, splitting, padding, reversing and rolling, each at a sample's own ends."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...sliding.spans import Span, beside, positions, shortest, source_of
from ..call import Call, axes_of, fill, listed, take
from ..layout import ApartError, Layout, MixingError, Samples, compressed
from ..registry import repeatable, rule, taking_sizes
from ..sizes import plain
from .indexing import cut, pick


@rule("cat concat concatenate", lambda f, x: f([x[..., :1], x, x.mean(2, True), x], 2), moves=True)
@repeatable
def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    y = call.run()
    parts, axis = [x for x in tensors if x.ndim == y.ndim and x.shape[dim]], dim % y.ndim
    labelled = [
        (x, [f"part{number}" if a == axis else a for a in range(x.ndim)])
        for number, x in enumerate(parts)
    ]
    layout = call.meet(labelled, range(y.ndim))._replace(present=None)
    layouts = [call.layout(x) for x in parts]
    if len(parts) == 1:
        return call.give(y, layouts[0])
    if any(own.has_batch_in([axis]) for own in layouts):
        return call.give(y, layout.replaced(axis, _all_samples(parts, layouts, axis)))
    held = [own.lengths(axis, x.shape) for own, x in zip(layouts, parts, strict=True)]
    if not any(held):
        return call.give(y, layout)
    columns = [
        h.each if h else (x.shape[axis],) * call.count for h, x in zip(held, parts, strict=True)
    ]
    totals = [sum(row) for row in zip(*columns, strict=True)]
    layout = layout.replaced(axis, next(filter(None, held)).resized(totals, y.shape[axis]))
    if any(lengths and not lengths.is_full() for lengths in held[:-1]):
        # Each sample's parts move up to each other, and its padding goes behind them.
        flags = [
            positions(x.shape[axis], axis, y.new_empty([0] * y.ndim, device="cpu"))
            >= layout.spread(column, y.shape)
            for x, column in zip(parts, columns, strict=True)
        ]
        shape = [max(sizes) for sizes in zip(*(own.shape for own in flags), strict=True)]
        shape[axis] = -1
        is_padding = torch.cat([own.expand(shape) for own in flags], axis)
        call.check_backward_follows()
        y = take(y, axis, is_padding.byte().argsort(dim=axis, stable=True))
    return call.give(y, layout)


def _all_samples(parts: list[Tensor], layouts: list[Layout], axis: int) -> Samples:
    order: list[int] = []
    for x, layout in zip(parts, layouts, strict=True):
        held = [factor.holds for factor in layout.factors if factor.axis == axis]
        if len(held) != 1 or not isinstance(held[0], Samples) or held[0].size != x.shape[axis]:
            raise MixingError("it joins the batch with something else", loses=True)
        order += held[0].order
    return Samples(tuple(order))


@rule("stack", lambda f, x: f([x, x.sin()], 1).mean(3))
@repeatable
def stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    y = call.run()
    labels = [axis for axis in range(y.ndim) if axis != dim % y.ndim]
    return call.give(y, call.meet([(x, labels) for x in tensors], range(y.ndim)))


@rule("split", lambda f, x: (*f(x, 2, 1), *f(x, [1, x.shape[2] - 1], 2)), moves=True)
@rule("split_with_sizes", lambda f, x: f(x, [x.shape[2] - 2, 2], 2), moves=True)
@taking_sizes
def split(call: Call, x: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes = split_size_or_sections
    if not isinstance(sizes, (list, tuple)):
        if call.varies(sizes):
            raise ApartError("it splits by a padded size")
        return chunk(call, x, sizes, dim)
    call.run()  # for its errors
    ends = [0, *accumulate(sizes, partial(call.compute, operator.add))]
    if call.layout(x).padded([dim % x.ndim]) and not call.varies(ends[-1]):
        return chunk(call, x, 0, dim)
    return tuple(cut(call, x, dim % x.ndim, slice(*pair)) for pair in pairwise(ends))


@rule("chunk tensor_split", lambda f, x: f(x, 2, 1), moves=True)
def chunk(call: Call, x: Tensor, chunks: Any, dim: int = 0) -> Any:
    layout, axis, parts = call.layout(x), dim % x.ndim, call.run()
    if layout.padded([axis]):
        raise ApartError("it cuts a padded axis into chunks", loses=True)
    if not layout.has_batch_in([axis]):
        return call.give(parts, layout)
    ends = [0, *accumulate(part.shape[axis] for part in parts)]
    return tuple(cut(call, x, axis, slice(*pair)) for pair in pairwise(ends))


@rule("unbind", lambda f, x: f(x, 1), moves=True)
def unbind(call: Call, x: Tensor, dim: int = 0) -> Any:
    layout, axis = call.layout(x), dim % x.ndim
    if any(factor.axis == axis for factor in layout.factors):
        return tuple(pick(call, x, axis, index) for index in range(x.shape[axis]))
    places = [None if a == axis else a - (a > axis) for a in range(x.ndim)]
    return call.give(call.run(), layout.moved(places, x.ndim - 1))


def _reordered(call: Call, x: Tensor, axis: int, source: Any) -> Tensor:
    """`source(position, length)` says where an entry comes from. The padding stays in place."""
    layout = call.layout(x)
    lengths = layout.lengths(axis, x.shape)
    assert lengths is not None
    own = layout.spread(lengths.each, x.shape)
    steps = positions(x.shape[axis], axis, own)
    call.check_backward_follows()
    index = torch.where(steps < own, source(steps, own.clamp_min(1)), steps)
    return call.give(take(x, axis, index), layout)


def _flipped(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        layout = call.layout(x)
        if layout.padded([axis]):
            x = _reordered(call, x, axis, lambda steps, own: own - 1 - steps)
        elif layout.has_batch_in([axis]):
            raise MixingError("it reverses the order of the samples", loses=True)
        else:
            x = call.give(x.flip(axis), layout)
    return x


@rule("flip", lambda f, x: f(x, (1, 2)), moves=True)
def flip(call: Call, x: Tensor, *axes: Any, dims: Any = None) -> Any:
    chosen = listed(axes or [dims])
    return (
        _flipped(call, x, axes_of(chosen, x.ndim))
        if chosen
        else call.give(call.run(), call.layout(x))
    )


@rule("flipud Tensor.__reversed__", lambda f, x: f(x.permute(2, 0, 1)).permute(1, 2, 0), moves=True)
@rule("fliplr", lambda f, x: f(x.mT), moves=True)
def flip_an_axis(call: Call, x: Tensor) -> Any:
    return _flipped(call, x, [int(call.name == "fliplr")])


@rule("roll", lambda f, x: f(x, (1, x.shape[2] // 3), (1, 2)), moves=True)
@taking_sizes
def roll(call: Call, x: Tensor, shifts: Any, dims: Any = None) -> Any:
    if dims is None or dims == ():
        raise MixingError("it rolls the flattened batch", loses=True)
    for shift, axis in zip(listed([shifts]), axes_of(dims, x.ndim), strict=True):
        layout = call.layout(x)
        if layout.padded([axis]):
            by = layout.spread(call.each(shift), x.shape)
            x = _reordered(call, x, axis, lambda steps, own, by=by: (steps - by) % own)
        elif layout.has_batch_in([axis]) or call.varies(shift):
            raise MixingError("it rolls the samples, or by a padded size", loses=True)
        else:
            x = call.give(x.roll(shift, axis), layout)
    return x


def _paddings(f: Any, x: Tensor) -> Any:
    to_a_multiple = f(x, (0, -x.shape[2] % 4), value=1.0)
    others = [f(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")]
    return to_a_multiple.unflatten(2, (-1, 4)).sum(3), f(x, (-1, 2, 1, 0)), *others


@rule("F.pad", _paddings)
@taking_sizes
def pad(
    call: Call, x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Any:
    if call.varies(value):
        raise ApartError("it pads with a size")
    for number in range(len(pad) // 2):
        axis, pair = x.ndim - 1 - number, pad[2 * number : 2 * number + 2]
        if any(call.varies(amount) or amount for amount in pair):
            x = _pad_axis(call, x, axis, pair, mode, value or 0)
    return x if x is not call.args[0] else call.give(call.run(), call.layout(x))


def _pad_axis(
    call: Call, x: Tensor, axis: int, pair: Sequence[Any], mode: str, value: float
) -> Tensor:
    layout = call.layout(x)
    if layout.has_batch_in([axis]):
        raise MixingError("it pads the batch axis", loses=True)
    lengths, amounts = layout.lengths(axis, x.shape), [int(plain(amount)) for amount in pair]
    sizes = lengths.each if lengths else (x.shape[axis],) * call.count
    befores, afters = (call.each(amount) for amount in pair)
    is_varying, size = any(map(call.varies, pair)), x.shape[axis] + sum(amounts)
    if lengths is None and not is_varying:
        sizes = befores = afters = ()
    new = [
        n + before + after if n >= shortest(mode, before, after) else 0
        for n, before, after in zip(sizes, befores, afters, strict=True)
    ]
    held = call.new_lengths(new, size, lengths) if new else None
    own, before, after = (
        layout.spread(column or [whole], x.shape)
        for column, whole in zip((sizes, befores, afters), (x.shape[axis], *amounts), strict=True)
    )
    offset, start = positions(size, axis, own) - before, torch.zeros_like(own)
    if mode == "circular":  # torch crops first in this mode
        start = (-before).clamp_min(0)
        own, offset = own - start + after.clamp_max(0), offset - start
    is_old = (offset >= 0) & (offset < own)
    source = source_of(offset, Span(start, own), mode).clamp(0, max(x.shape[axis] - 1, 0))
    call.check_backward_follows()
    if mode == "constant" and not call.varies(pair[0]):
        y = F.pad(x, [0, 0] * (x.ndim - 1 - axis) + amounts, value=value)
    else:
        y = take(x, axis, source)
    if mode == "constant" and held is not None:
        # The old padding stays where nothing is added, so that a padded mask is still a mask.
        y = fill(y, is_old | (offset >= own + after), value)
    present = layout.present
    if present is not None:
        present = take(
            present.expand(*present.shape[:axis], x.shape[axis], *present.shape[axis + 1 :]),
            axis,
            source,
        )
        present = compressed(present | ~is_old if mode == "constant" else present)
    if layout.is_mask and held is not None and mode != "constant":
        y = y.where(beside(offset < own + after, y), x.narrow(axis, -1, 1))
    return call.give(y, layout.replaced(axis, held)._replace(present=present))


@rule("tril triu Tensor.tril_ Tensor.triu_", lambda f, x: f(x.mT @ x, 1))
def triangle(call: Call, x: Tensor, diagonal: int = 0) -> Any:
    layout = call.layout(x)
    for axis in (x.ndim - 2, x.ndim - 1):
        layout.lengths(axis, x.shape)
    if layout.has_batch_in((x.ndim - 2, x.ndim - 1)):
        raise MixingError("it runs over the samples")
    return call.give(call.run(), layout)


@rule("diagonal", lambda f, x: f(x.mT @ x, 0, 1, 2), moves=True)
def diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    layout, y, axes = call.layout(x), call.run(), axes_of((dim1, dim2), x.ndim)
    if layout.has_batch_in(axes):
        raise MixingError("it runs over the samples", loses=True)
    held = [layout.lengths(axis, x.shape) for axis in axes]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    layout = layout.moved([kept.index(a) if a in kept else None for a in range(x.ndim)], y.ndim)
    if any(held):
        rows, columns = (
            h.each if h else (x.shape[a],) * call.count for h, a in zip(held, axes, strict=True)
        )
        each = [
            min(r + min(offset, 0), c - max(offset, 0)) for r, c in zip(rows, columns, strict=True)
        ]
        layout = layout.replaced(y.ndim - 1, call.new_lengths(each, y.shape[-1], held[0]))
    return call.give(y, layout)


@rule("diag_embed", lambda f, x: f(x).sum(3))
def diag_embed(call: Call, x: Tensor) -> Any:
    layout = call.layout(x)
    if layout.has_batch_in([x.ndim - 1]):
        raise MixingError("it runs over the samples", loses=True)
    grown = layout.moved(range(x.ndim), x.ndim + 1)
    return call.give(call.run(), grown.replaced(x.ndim, layout.lengths(x.ndim - 1, x.shape)))


@rule("diff", lambda f, x: f(x, 2, prepend=x[..., :1]))
def diff(
    call: Call, x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    run, axis = call.follow, dim % x.ndim
    x = run(torch.cat, ([part for part in (prepend, x, append) if part is not None], dim), {})
    for _ in range(n):
        later, earlier = (
            run(Tensor.__getitem__, (x, (*[slice(None)] * axis, part)), {})
            for part in (slice(1, None), slice(None, -1))
        )
        x = run(torch.ne if x.dtype == torch.bool else torch.sub, (later, earlier), {})
    return x
