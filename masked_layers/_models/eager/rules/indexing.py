"""Indices and slices. One that counts from the end means each sample's own end."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...calls.conventions import LAST_COLUMNS
from ...sliding.spans import beside, positions
from ..call import Call, axes_of, from_right, take
from ..layout import (
    PLAIN,
    ApartError,
    Layout,
    Lengths,
    MixingError,
    Samples,
    UnsureError,
    compressed,
)
from ..registry import repeatable, rule, taking_sizes
from ..sizes import plain
from .pointwise import check_writable

_ALL = slice(None)


def shifted(
    call: Call, x: Tensor, axis: int, starts: Sequence[int], step: int, size: int
) -> Tensor:
    """`size` positions along an axis, from each sample's own start."""
    call.check_backward_follows()
    first = call.layout(x).spread(starts, x.shape)
    index = first + positions(size, axis, first) * step
    return call.memory.copied(take(x, axis, index.clamp(0, x.shape[axis] - 1)), x)


def _own_sizes(call: Call, x: Tensor, axis: int) -> tuple[Lengths | None, Sequence[int]]:
    lengths = call.layout(x).lengths(axis, x.shape)
    return lengths, lengths.each if lengths else [x.shape[axis]] * call.count


def _select_samples(call: Call, x: Tensor, axis: int, chosen: Any) -> Layout:
    layout = call.layout(x)
    (batch, *others) = [factor for factor in layout.factors if factor.axis == axis]
    if others or batch.holds.size != x.shape[axis] or not isinstance(batch.holds, Samples):
        raise MixingError("it indexes an axis in which the batch is merged", loses=True)
    order = torch.tensor(batch.holds.order, device="cpu")[chosen]
    if order.ndim != 1:
        raise MixingError("it takes one sample out of the batch", loses=True)
    return layout.replaced(axis, Samples(tuple(order.tolist())))


def _last_columns(name: str, lengths: Lengths, count: int) -> tuple[list[range], Lengths] | None:
    """The caller has counted from the end of the batch, where the model counts from a sample's."""
    starts = lengths.starts or [0] * len(lengths.each)
    if all(
        not n or start + n == lengths.size for start, n in zip(starts, lengths.each, strict=True)
    ):
        return None
    if name != LAST_COLUMNS:
        raise MixingError(f"{name} may count from the end of the batch, or of each sample")
    firsts = [lengths.size - count - start for start in starts]
    own = [range(max(first, 0), n) for first, n in zip(firsts, lengths.each, strict=True)]
    return own, Lengths(tuple(map(len, own)), count, tuple(max(-first, 0) for first in firsts))


def cut(call: Call, x: Tensor, axis: int, part: slice) -> Tensor:
    """`x` sliced along one axis."""
    layout, bounds = call.layout(x), (part.start, part.stop, part.step)
    whole = slice(*[b if b is None else int(plain(b)) for b in bounds])
    y = x[(*[_ALL] * axis, whole)]
    is_varying = any(call.varies(bound) for bound in bounds)
    if not is_varying and (y.shape == x.shape and not (whole.start or (whole.stop or 1) < 0)):
        return call.give(y, layout)
    if layout.has_batch_in([axis]):
        if is_varying:
            raise MixingError("it slices the batch by a padded size", loses=True)
        return call.give(y, _select_samples(call, x, axis, whole))
    lengths, sizes = _own_sizes(call, x, axis)
    if lengths is None and not is_varying:
        held = call.axis_of_size(part.stop) if not part.start and whole.step is None else None
        return call.give(y, layout.replaced(axis, held))
    if call.varies(part.step):
        raise ApartError("it slices with a padded size as the step")
    columns = [call.each(bound) for bound in bounds]
    own = [range(n)[slice(*given)] for n, *given in zip(sizes, *columns, strict=True)]
    common = range(x.shape[axis])[whole]
    size, counts = len(common), [len(steps) for steps in own]
    like = lengths or next((b.source for b in bounds if getattr(b, "source", None)), None)
    new = call.new_lengths(counts, size, like, common.step)
    if lengths is not None and not is_varying and (name := call.counts.get(-(whole.start or 0))):
        own, new = _last_columns(name, lengths, size) or (own, new)
    if any(steps and steps.start != common.start for steps in own):
        y = shifted(call, x, axis, [steps.start for steps in own], common.step, size)
    elif any(
        len(range(n)[whole.start :: common.step]) > len(steps)
        for n, steps in zip(sizes, own, strict=True)
    ):
        call.memory.cut(y)
    counts = list(new.each)
    is_fixed = all(counts[sample] == size for sample in call.alive)
    layout = layout.replaced(axis, None if is_fixed and layout.present is None else new)
    return call.give(y, layout)


def _own_positions(call: Call, x: Tensor, axis: int, index: Any) -> list[int] | None:
    """Where each sample has that entry, or None if that is where the padded batch has it."""
    _, sizes = _own_sizes(call, x, axis)
    found = [i + n if i < 0 else i for i, n in zip(call.each(index), sizes, strict=True)]
    if any(n and not 0 <= i < n for i, n in zip(found, sizes, strict=True)):
        raise UnsureError("it reads a position beyond a sample's end, as a loop over time does")
    common = int(plain(index)) % x.shape[axis]
    return None if all(found[i] == common for i in call.alive) else found


def pick(call: Call, x: Tensor, axis: int, index: Any) -> Tensor:
    """`x.select(axis, index)`."""
    layout, y = call.layout(x), x.select(axis, int(plain(index)))
    places = [None if a == axis else a - (a > axis) for a in range(x.ndim)]
    moved = layout._replace(present=None).moved(places, x.ndim - 1)
    if layout.has_batch_in([axis]):  # one sample, whose lengths then hold for the whole tensor
        (sample,) = _select_samples(call, x, axis, [int(index)]).batch().holds.order  # type: ignore[union-attr]
        own = [
            f._replace(holds=Lengths((f.holds.each[sample],) * call.count, f.holds.size))  # type: ignore[union-attr]
            for f in moved.padded()
        ]
        return call.give(y, Layout(tuple(own)))
    if (layout.padded([axis]) or call.varies(index)) and (
        found := _own_positions(call, x, axis, index)
    ):
        y = shifted(call, x, axis, found, 1, 1).squeeze(axis)
    return call.give(y, moved)


def _listed(call: Call, part: list[Any]) -> Tensor:
    if any(map(call.varies, part)):
        raise ApartError("it lists positions that are made of a padded size")
    return torch.tensor(part, dtype=None if part else torch.int64, device="cpu")


def _spell_out(call: Call, x: Tensor, index: Any) -> list[Any]:
    """A part for each axis of `x` and each new one, but a bool tensor covers several."""
    parts = list(index) if isinstance(index, tuple) else [index]
    parts = [_listed(call, part) if isinstance(part, list) else part for part in parts]
    if not all(p is None or p is ... or isinstance(p, (int, slice, Tensor)) for p in parts) or any(
        isinstance(part, bool) for part in parts
    ):
        raise UnsureError("its rule does not cover this kind of index", loses=True)
    used = sum(_covered(part) for part in parts)
    place = next((number for number, part in enumerate(parts) if part is ...), len(parts))
    parts[place : place + 1] = [_ALL] * (x.ndim - used)
    return parts


def _covered(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _is_advanced(part: Any) -> bool:
    return isinstance(part, Tensor) and (part.ndim > 0 or part.dtype == torch.bool)


def _basic(call: Call, x: Tensor, parts: list[Any]) -> tuple[Tensor, list[Any]]:
    """Apply all but the tensors among the parts, which are returned among full slices."""
    axis, rest = 0, []
    for part in parts:
        if part is None:
            layout = call.layout(x)
            moved = layout.moved([a + (a >= axis) for a in range(x.ndim)], x.ndim + 1)
            x = call.give(x.unsqueeze(axis), moved)
        elif isinstance(part, slice):
            x = x if part == _ALL else cut(call, x, axis, part)
        elif not _is_advanced(part):
            x = pick(call, x, axis, part)
            continue
        rest.append(part if _is_advanced(part) else _ALL)
        axis += _covered(part) or 1
    return x, rest


def _from_own_end(
    call: Call, x: Tensor, axis: int, index: Tensor, layout: Layout, rank: int
) -> Tensor:
    """An index into a padded axis. `layout` is that of the indices once they are broadcast."""
    lengths = call.layout(x).lengths(axis, x.shape)
    if lengths is None or not index.numel():
        return index
    if call.layout(index).padded() and not layout.batch():
        if index.min() < 0:  # for which an accelerator waits
            raise ApartError("its index counts from the end of a padded axis")
        return index
    if not call.layout(index).factors:
        if index.max() >= min(length for length in (*lengths.each, lengths.size) if length):
            raise UnsureError("it reads a position beyond a sample's end")
        if index.min() >= 0:
            return index
    shape = [1] * (max([f.axis for f in layout.factors], default=0) + 1)
    for factor in layout.factors:
        shape[factor.axis] *= factor.holds.size
    own = layout.spread(lengths.each, shape + [1] * (rank - len(shape)))
    return torch.where(index < 0, index + beside(own, index), index)


def _advanced(call: Call, x: Tensor, parts: list[Any]) -> tuple[list[Any], Layout]:
    """The parts to index with, and the result's layout, for tensors of positions."""
    layout = call.layout(x)
    axes = [axis for axis, part in enumerate(parts) if isinstance(part, Tensor)]
    indices = [parts[axis] for axis in axes]
    rank = max(index.ndim for index in indices)
    met = call.meet([(index, from_right(index)) for index in indices], range(-rank, 0))
    for axis in [axis for axis in axes if layout.has_batch_in([axis])]:
        index = parts[axis]
        if index.numel() != max(index.shape):
            raise MixingError("it indexes the batch with several axes", loses=True)
        chosen = _select_samples(call, x, axis, index.flatten().cpu()).batch()
        assert chosen is not None
        along = rank - index.ndim + index.shape.index(index.numel())
        if len(axes) > 1 and (own := met.batch()) and own.holds != chosen.holds:
            raise MixingError("it pairs samples with each other's positions", loses=True)
        met = met.replaced(along, chosen.holds)
    parts = [
        _from_own_end(call, x, axis, part, met, rank)
        if axis in axes and layout.padded([axis])
        else part
        for axis, part in enumerate(parts)
    ]
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    places = [
        None if axis in axes else kept.index(axis) + rank * (kept.index(axis) >= first)
        for axis in range(x.ndim)
    ]
    result_rank = len(kept) + rank
    others = layout._replace(present=None).moved(places, result_rank)
    met = met.moved(range(first, first + rank), result_rank)
    return parts, Layout(others.factors + met.factors, met.present, is_pooled=others.is_pooled)


def _included(call: Call, x: Tensor, parts: list[Any]) -> tuple[int, Tensor]:
    """The axis at which the one bool index starts, and that index without the padding."""
    start = next(axis for axis, part in enumerate(parts) if isinstance(part, Tensor))
    flags = parts[start]
    if sum(isinstance(part, Tensor) for part in parts) > 1:
        raise UnsureError("its rule does not cover a bool index beside others", loses=True)
    labels = range(start, start + flags.ndim)
    layout = call.meet([(x, range(x.ndim)), (flags, labels)], labels)
    if layout.padded() and (layout.batch() or len(layout.padded()[0].holds.each) == 1):  # type: ignore[union-attr]
        flags = flags & beside(layout.included(flags.shape, layout.padded()), flags)
    elif layout.padded():
        raise ApartError("it selects along a padded axis, alike for all samples", loses=True)
    return start, flags


def _is_bool(parts: list[Any]) -> bool:
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


def _examples(f: Any, x: Tensor) -> Any:
    rows, last = torch.arange(x.shape[0]), (x[:, 0] * 0 + 1).sum(1).long() - 1
    ends = f(x, (..., -1)), f(x, (..., slice(-3, None))), f(x, (..., x.shape[2] // 2))
    return *ends, x[:, 1:, None, 1:-1:2], x[rows, :, last], x[rows, :, -last], x[:, [0, 2]]


@rule("Tensor.__getitem__", _examples)
@taking_sizes
@repeatable
def get_item(call: Call, x: Tensor, index: Any) -> Any:
    parts = _spell_out(call, x, index)
    y, rest = _basic(call, x, parts)
    layout = call.layout(y)
    if not any(isinstance(part, Tensor) for part in rest):
        if (own := call.layout(x)).present is not None:
            flags = call.give(own.present.expand(x.shape), Layout(own.factors))
            present = _basic(call, flags, parts)[0] if layout.padded() else None
            layout = layout._replace(present=None if present is None else compressed(present))
        y = call.give(y[...] if y is x else y, layout._replace(each=None if parts else own.each))
        is_plain = not (call.memory.is_cut(y) or any(isinstance(part, Tensor) for part in parts))
        call.ran = y if is_plain and not call.memory.is_copy(y) else None  # as torch would give it
        return y
    if not _is_bool(rest):
        rest, result = _advanced(call, y, rest)
        if call.layout(x).present is not None and result.padded():
            raise UnsureError("it indexes a tensor that has holes with a tensor")
        return call.give(y[tuple(rest)], result)
    start, flags = _included(call, y, rest)
    covered = range(start, start + flags.ndim)
    if (
        not any(factor.axis in covered for factor in layout.factors)
        and not call.layout(rest[start]).factors
    ):
        places = [
            None if a in covered else a - (flags.ndim - 1) * (a > start) for a in range(y.ndim)
        ]
        return call.give(y[tuple(rest)], layout.moved(places, y.ndim - flags.ndim + 1))
    if len(layout.padded(covered)) < len(layout.padded()):
        raise MixingError("it selects samples by their values", loses=True)
    # The included entries of all samples, packed: no padding is left.
    return call.give(y[(_ALL,) * start + (flags,)], Layout(is_pooled=True))


def _assigning(f: Any, x: Tensor) -> Tensor:
    y, table = x.clone(), x.new_zeros(x.shape[0], 4, 40)
    f(y, (..., -1), x[..., 0])
    y[:, :2], y[x > 1], y[..., 1:3] = x[:, 2:], 0.0, 5.0
    y[torch.arange(x.shape[0]), 0, (x[:, 0] * 0 + 1).sum(1).long() - 2] = 7.0
    table[..., : x.shape[2]] = y
    return table


@rule("Tensor.__setitem__", _assigning)
@taking_sizes
def set_item(call: Call, x: Tensor, index: Any, value: Any) -> None:
    parts, own = _spell_out(call, x, index), call.layout(x)
    if call.varies(value):
        raise ApartError("it writes a size, or a scalar of the whole batch, into a tensor")
    check_writable(call, own)
    y, rest = _basic(call, x, parts)
    given = [(value, from_right(value))] if isinstance(value, Tensor) else []
    if any(isinstance(part, Tensor) for part in rest):
        return _set_advanced(call, x, y, rest, value)
    layout = call.meet([(y, from_right(y)), *given], from_right(y))
    if own.batch() is None and (batch := layout.batch()) is not None:
        kept = [
            axis
            for axis, part in enumerate(p for p in parts if p is not None)
            if isinstance(part, slice)
        ]
        if any(part is None for part in parts) or y.shape[batch.axis] != x.shape[kept[batch.axis]]:
            raise MixingError("it writes samples into a part of a tensor that had none")
        own = own._replace(factors=(*own.factors, batch._replace(axis=kept[batch.axis])))
    if len(layout.padded()) > len(call.layout(y).padded()):
        raise ApartError("it writes a padded axis into one whose size no shape gave it")
    is_cut = any(
        isinstance(p, slice) and any(call.varies(b) or (b or 0) < 0 for b in (p.start, p.stop))
        for p in parts
    )
    if not (call.memory.is_copy(y) or (is_cut and layout.padded())):
        call.run()
    else:  # each sample has other entries to write, so list them
        call.check_backward_follows()
        numbers = call.give(
            torch.arange(x.numel(), device="cpu").view(x.shape), Layout(own.factors)
        )
        chosen = _basic(call, numbers, parts)[0]
        where = layout._replace(present=None).included(y.shape, layout.padded()).expand(y.shape)
        values = torch.as_tensor(value, dtype=x.dtype, device=x.device).expand(y.shape).flatten()
        sources = beside(where.flatten().nonzero().squeeze(1), x)
        targets = torch.unravel_index(chosen[where], x.shape)
        x.index_put_(tuple(beside(t, x) for t in targets), values.index_select(0, sources))
    call.give(x, own._replace(is_mask=False, each=None))


def _set_advanced(call: Call, x: Tensor, y: Tensor, rest: list[Any], value: Any) -> None:
    if call.memory.is_copy(y):
        raise ApartError("it writes to a part of a tensor that lies elsewhere in each sample")
    if _is_bool(rest):
        start, flags = _included(call, y, rest)
        marked = call.layout(rest[start])
        if call.layout(value).padded():
            raise UnsureError("it writes padded values to selected entries")
        if call.layout(value).is_pooled and value.ndim:  # they were selected without the padding
            y[(_ALL,) * start + (flags,)] = value
        else:
            call.run()
        if not call.layout(x).factors and x.ndim == y.ndim:
            call.give(x, marked.moved(range(start, start + flags.ndim), x.ndim))
        return
    rest, layout = _advanced(call, y, rest)
    indices = [part for part in rest if isinstance(part, Tensor)]
    is_spread = len(call.layout(value).padded()) > len(layout.padded())
    if is_spread or any(call.layout(index).padded() for index in indices):
        raise ApartError("it writes to positions that a padded tensor lists")
    y[tuple(rest)] = value


@rule("select", lambda f, x: f(x, 2, -2), moves=True)
@taking_sizes
def select(call: Call, x: Tensor, dim: int, index: Any) -> Any:
    return pick(call, x, dim % x.ndim, index)


@rule("narrow", lambda f, x: (f(x, 2, -3, 2), f(x, 2, 1, x.shape[2] - 2)), moves=True)
@taking_sizes
def narrow(call: Call, x: Tensor, dim: int, start: Any, length: Any) -> Any:
    call.run()  # for its errors
    stop = call.compute(operator.add, start, length)
    return cut(
        call, x, dim % x.ndim, slice(start, None if plain(stop) == 0 > plain(start) else stop)
    )


@rule("index_select", lambda f, x: f(x, 2, torch.arange(x.shape[2] - 1) + 1))
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Any:
    call.run()
    return get_item(
        call, x, (*[_ALL] * (dim % x.ndim), index.reshape(1) if not index.ndim else index)
    )


@rule("gather", lambda f, x: f(x, 2, x.argmax(2, True)))
def gather(call: Call, x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    (axis,), layout = axes_of(dim, x.ndim), call.layout(x)
    if layout.has_batch_in([axis]):
        raise MixingError("it gathers along the batch", loses=True)
    if layout.lengths(axis, x.shape) and not call.layout(index).factors:
        _from_own_end(call, x, axis, index, PLAIN, index.ndim)
    # An axis of the index may be shorter than x's, and then reads its start.
    is_met = [a != axis and x.shape[a] in (index.shape[a], 1) for a in range(x.ndim)]
    if any(
        not is_met[f.axis] and f.axis != axis
        for f in layout.factors
        if call.name == "gather" and isinstance(f.holds, Samples)
    ):
        raise MixingError("it gathers from some of the samples", loses=True)
    is_met = [met or (call.name != "gather" and a != axis) for a, met in enumerate(is_met)]
    labels = [a if met else f"x{a}" for a, met in enumerate(is_met)]
    return call.give(call.run(), call.meet([(x, labels), (index, range(x.ndim))], range(x.ndim)))


@rule("take_along_dim", lambda f, x: f(x, x.argmin(2, True), 2))
def take_along_dim(call: Call, x: Tensor, indices: Tensor, dim: int) -> Any:
    return gather(call, x, dim, indices)


def _scattering(f: Any, x: Tensor) -> Tensor:
    return f(x.new_zeros(x.shape[0], 4, 2), 2, (x > 0).long(), x)


@rule("scatter_add Tensor.scatter_add_", _scattering)
@rule("scatter Tensor.scatter_", lambda f, x: f(x * 1, 1, x.argmax(1, True), 9.0))
def scatter(call: Call, x: Tensor, dim: int, index: Tensor, src: Any = None, **options: Any) -> Any:
    (axis,), sources = axes_of(dim, x.ndim), [index, src] if isinstance(src, Tensor) else [index]
    if any(t.shape[a] != x.shape[a] for t in sources for a in range(x.ndim) if a != axis):
        raise UnsureError("it writes to a part of the other axes")
    if any(call.layout(t).has_batch_in([axis]) for t in (x, *sources)) or "reduce" in options:
        raise MixingError("it scatters along the batch, or with a reduction")
    labels = ["from" if a == axis else a for a in range(x.ndim)]
    met = [(x, range(x.ndim)), *((t, labels) for t in sources)]
    layout = call.meet(met, range(x.ndim))
    along = call.meet(met, labels)
    check_writable(call, layout)
    if not along.padded([axis]):
        return call.give(call.run(), layout)
    if "add" not in call.name or src.shape != index.shape:
        raise ApartError("the padding's indices would overwrite entries")
    mask = beside(along.included(index.shape, along.padded()), x)
    return call.give(call.function(x, dim, index.where(mask, 0), src.where(mask, 0)), layout)


@rule("masked_select", lambda f, x: x + len(f(x, x > 99)))
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Any:
    x, mask = call.follow(torch.broadcast_tensors, (x, mask), {})
    return get_item(call, x, mask)


@rule("F.embedding", lambda f, x: f((x > 0).long(), torch.eye(2).to(x)).sum(2))
def embedding(call: Call, x: Tensor, weight: Tensor, *options: Any, **named: Any) -> Any:
    if named.get("scale_grad_by_freq", options[3:4] == (True,)) and call.layout(x).padded():
        # Each sample counts its own ids, as it would alone.
        raise ApartError("it scales gradients by how often an id occurs")
    if call.layout(weight).batch():
        raise UnsureError("its table is a batch")
    return call.give(call.run(), call.layout(x).moved(range(x.ndim), x.ndim + 1))
