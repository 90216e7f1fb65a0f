"""Views, joins and padding, as reshape, permute, expand, slice, select, cat and index_select."""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ...._core.symbols import value_of
from .. import sizes
from ..registry import axes_of, is_identical, is_one, is_ragged, rewrite, same, with_size

aten = torch.ops.aten


def steps(size: Any, like: Tensor, after: int = 0) -> Tensor:
    """The positions along an axis that has `after` more behind it."""
    return torch.arange(size, device=like.device).reshape(size, *[1] * after)


def _is_unknown(size: Any) -> bool:
    return not is_ragged(size) and size == -1


@rewrite("reshape")
def _reshape(x: Tensor, shape: list[Any]) -> Any:
    if not any(map(_is_unknown, shape)):
        return NotImplemented
    rest = math.prod(x.shape) // math.prod(size for size in shape if not _is_unknown(size))
    return x.reshape([rest if _is_unknown(size) else size for size in shape])


rewrite("view.default _unsafe_view _reshape_alias")(lambda x, shape, *_: x.reshape(shape))
rewrite("view_as reshape_as")(lambda x, other: x.reshape(other.shape))
rewrite("alias")(lambda x: x.reshape(x.shape))
rewrite("unflatten.int")(lambda x, dim, own: x.reshape(with_size(x.shape, dim, *own)))
rewrite("expand_as")(lambda x, other: x.expand(other.shape))
rewrite("t")(lambda x: x.permute(*range(x.ndim)[::-1]) if x.ndim > 1 else x)


@rewrite("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:]) if x.ndim else x.reshape(1)


@rewrite("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    axes = [] if dim == [] else axes_of(dim, x.ndim)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


@rewrite("flatten.using_ints")
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, last = (axis % max(x.ndim, 1) for axis in (first, last))
    return x.reshape([*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]])


@rewrite("permute")
def _permute(x: Tensor, dims: list[int]) -> Any:
    return x.permute([a % x.ndim for a in dims]) if min(dims, default=0) < 0 else NotImplemented


@rewrite("transpose.int")
def _transpose(x: Tensor, one: int, other: int) -> Tensor:
    if not x.ndim:
        return x
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return x.permute(order)


@rewrite("expand")
def _expand(x: Tensor, size: list[Any], *_: Any) -> Any:
    if not any(map(_is_unknown, size)):
        return NotImplemented
    return x.expand([x.shape[a] if _is_unknown(n) else n for a, n in enumerate(size, -len(size))])


def _bound(given: Any, size: Any) -> Any:
    """Python's reading of a slice's bound. A constant beyond a short sample needs no guard."""
    if is_ragged(size) and not is_ragged(given):
        if given >= 2**62:
            return size
        reach = abs(given)
        is_filled = reach == 1 and size >= 1
        within = reach if is_filled else torch.sym_min(reach, size)
        return size - within if given < 0 else within
    if given < 0:
        return given + size if given + size >= 0 else 0
    return given if given <= size else size


@rewrite("slice.Tensor")
def _slice(x: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    size, first = x.shape[dim], start if start is not None else 0
    last = size if end is None else end
    # What is cut off an end has to be there, or each later size would carry a maximum.
    if is_ragged(size) and not is_ragged(last) and last < 0:
        last = last + size if last + size >= 0 else 0
    last = _bound(last, size) if not _is_within(last, size) else last
    first = _bound(first, size) if is_ragged(first) or first < 0 else first
    first = first if first <= last else last
    if dim >= 0 and is_identical(first, start) and is_identical(last, end):
        return NotImplemented
    return aten.slice.Tensor(x, dim % x.ndim, first, last, step)


def _is_within(bound: Any, size: Any) -> bool:
    bound, size = value_of(bound), value_of(size)
    return sizes.apply("and", sizes.apply("ge", bound, 0), sizes.apply("le", bound, size)) is True


@rewrite("select.int")
def _select(x: Tensor, dim: int, index: Any) -> Any:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(f"The index {index} is out of range for the size {x.shape[dim]}.")
    if dim >= 0 and index >= 0:
        return NotImplemented
    return x.select(dim % x.ndim, index + x.shape[dim] if index < 0 else index)


@rewrite("narrow.default")
def _narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start = start + x.shape[dim] if start < 0 else start
    if not 0 <= length <= x.shape[dim] - start:
        raise IndexError(f"The length {length} is out of range for the size {x.shape[dim]}.")
    return aten.slice.Tensor(x, dim, start, start + length)


@rewrite("split_with_sizes unsafe_split_with_sizes split.sizes")
def _split_into(x: Tensor, each: list[Any], dim: int) -> list[Tensor]:
    same(sum(each), x.shape[dim])
    return [x.narrow(dim, a, b - a) for a, b in pairwise([0, *accumulate(each)])]


@rewrite("split.Tensor unsafe_split.Tensor")
def _split(x: Tensor, size: Any, dim: int) -> list[Tensor]:
    count = 1
    while count * size < x.shape[dim]:
        count += 1
    return _split_into(x, [*[size] * (count - 1), x.shape[dim] - size * (count - 1)], dim)


rewrite("chunk unsafe_chunk")(lambda x, n, dim: _split(x, (x.shape[dim] + n - 1) // n, dim))
rewrite("unbind.int")(lambda x, dim: [x.select(dim, index) for index in range(x.shape[dim])])
rewrite("stack.default")(lambda parts, dim: torch.cat([x.unsqueeze(dim) for x in parts], dim))


@rewrite("cat.default")
def _cat(parts: list[Tensor], dim: int) -> Any:
    def is_empty(x: Tensor) -> bool:
        size = x.shape[0] if x.ndim == 1 else x.shape[dim]
        return not is_ragged(size) and size == 0

    kept = [x for x in parts if not is_empty(x)] or [max(parts, key=Tensor.dim)]
    dtype = parts[0].dtype
    for x in parts:
        dtype = torch.promote_types(dtype, x.dtype)
    if len(kept) == 1:
        return kept[0].to(dtype).clone()
    if dim >= 0 and len(kept) == len(parts) and all(x.dtype == dtype for x in parts):
        return NotImplemented
    return torch.cat([x.to(dtype) for x in kept], dim % kept[0].ndim)


@rewrite("flip")
def _flip(x: Tensor, dims: list[int]) -> Any:
    if not dims or not x.ndim:
        return x.clone()
    if not is_ragged(*[x.shape[axis] for axis in dims]):
        return NotImplemented
    for axis in dims:
        x = x.index_select(axis, x.shape[axis] - 1 - steps(x.shape[axis], x))
    return x


@rewrite("roll")
def _roll(x: Tensor, shifts: list[Any], dims: list[int]) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        x = x.index_select(axis, (steps(x.shape[axis], x) - shift) % x.shape[axis])
    return x


@rewrite("repeat")
def _repeat(x: Tensor, counts: list[Any]) -> Tensor:
    x = x.reshape([*[1] * (len(counts) - x.ndim), *x.shape])
    for axis, (count, size) in enumerate(zip(counts, x.shape, strict=True)):
        if not is_one(count):
            wide = x.unsqueeze(axis).expand(with_size(x.shape, axis, count, size))
            x = wide.flatten(axis, axis + 1)
    return x.clone(memory_format=torch.contiguous_format)


@rewrite("constant_pad_nd")
def _pad_with(x: Tensor, pad: list[Any], value: Any) -> Any:
    if not is_ragged(*pad) and min(pad, default=0) >= 0:
        return NotImplemented
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        sides = [
            x.new_full(with_size(x.shape, axis, n if n >= 0 else 0), value) for n in (before, after)
        ]
        x = torch.cat([sides[0], x, sides[1]], axis)
        start, cut = (0 if n >= 0 else -n for n in (before, after))
        x = x.narrow(axis, start, x.shape[axis] - start - cut)
    return x


def _pad_from_within(mode: str, x: Tensor, pad: list[Any]) -> Tensor:
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        size = x.shape[axis]
        if mode == "reflect" and not (before < size and after < size):
            raise ValueError(f"The padding {pad} must be less than the size {size}.")
        places = steps(size + before + after, x) - before
        if mode == "reflect":
            places = size - 1 - (size - 1 - places.abs()).abs()
        x = x.index_select(axis, places.clamp(0, size - 1))
    return x


for _mode, _name in (("reflect", "reflection"), ("replicate", "replication")):
    for _rank in (1, 2, 3):
        rewrite(f"{_name}_pad{_rank}d")(lambda x, pad, mode=_mode: _pad_from_within(mode, x, pad))


@rewrite("_pad_circular")
def _pad_circular(x: Tensor, pad: list[Any]) -> Tensor:
    x = torch.constant_pad_nd(x, [0 if n >= 0 else n for n in pad])
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        before, after, size = *(n if n >= 0 else 0 for n in (before, after)), x.shape[axis]
        x = x.index_select(axis, (steps(size + before + after, x) - before) % size)
    return x


@rewrite("pad")
def _pad(x: Tensor, pad: list[Any], mode: str, value: Any) -> Tensor:
    if mode == "constant":
        is_whole = not (x.is_floating_point() or x.is_complex())  # torch hands on a float
        return torch.constant_pad_nd(x, pad, int(value or 0) if is_whole else value or 0)
    return _pad_circular(x, pad) if mode == "circular" else _pad_from_within(mode, x, pad)


@rewrite("unfold")
def unfold(x: Tensor, dim: int, size: Any, step: Any) -> Tensor:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim, count = dim % x.ndim, (x.shape[dim] - size) // step + 1
    places = (steps(count, x, 1) * step + steps(size, x)).reshape(-1)
    return x.index_select(dim, places).unflatten(dim, (count, size)).movedim(dim + 1, -1)


@rewrite("diagonal.default")
def _diagonal(x: Tensor, offset: int, one: int, other: int) -> Tensor:
    x, down, right = x.movedim((one, other), (0, 1)), max(-offset, 0), max(offset, 0)
    count = torch.sym_min(x.shape[0] - down, x.shape[1] - right)
    places = steps(count if count >= 0 else 0, x)
    return x[places + down, places + right].movedim(0, -1)


@rewrite("as_strided")
def _as_strided(x: Any, size: list[Any], strides: list[Any], offset: Any) -> Any:
    order, start = x.memory_order(), offset if offset is not None else 0
    last = start + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
    if order is None or x.cell.real.storage_offset() or not last < math.prod(x.shape):
        raise NotImplementedError("as_strided reaches beyond the entries of its tensor")
    places = x.new_full(size, start, dtype=torch.int64)
    for axis, stride in enumerate(strides):
        places = places + steps(size[axis], x, len(size) - 1 - axis) * stride
    return x.permute(order).reshape(-1)[places]


def _triangle(x: Tensor, diagonal: Any, is_lower: bool) -> Tensor:
    rows, columns = steps(x.shape[-2], x, 1) + diagonal, steps(x.shape[-1], x)
    kept = columns <= rows if is_lower else columns >= rows
    return x & kept if x.dtype == torch.bool else torch.where(kept, x, x.new_zeros(()))


rewrite("tril")(lambda x, diagonal: _triangle(x, diagonal, True))
rewrite("triu")(lambda x, diagonal: _triangle(x, diagonal, False))


@rewrite("slice_scatter")
def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    dim, size = dim % x.ndim, x.shape[dim]
    first, count = (
        _bound(start or 0, size) if not is_ragged(start) else _bound(start, size),
        source.shape[dim],
    )
    if not is_ragged(count) and count == 0:
        return x.clone()
    if not is_ragged(size, first, count) and is_one(step):
        return torch.cat(
            [x.narrow(dim, 0, first), source, x.narrow(dim, first + count, size - first - count)],
            dim,
        )
    offsets = steps(size, x) - first
    is_new = (offsets >= 0) & (offsets < count * step) & (offsets % step == 0)
    if not is_one(count):
        source = source.index_select(dim, (offsets // step).clamp_max(count - 1).clamp_min(0))
    return torch.where(is_new.reshape(size, *[1] * (x.ndim - 1 - dim)), source, x)


@rewrite("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return _slice_scatter(x, source.unsqueeze(dim % x.ndim), dim, index, index + 1, 1)


@rewrite("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    y = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return y.flatten(-2).flatten(-3, -2)


@rewrite("pixel_unshuffle")
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    y = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
    return y.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


@rewrite("meshgrid.default meshgrid.indexing")
def _meshgrid(lines: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    shape, count = [x.numel() for x in lines], len(lines)
    grids = [x.reshape(-1, *[1] * (count - 1 - a)).expand(shape) for a, x in enumerate(lines)]
    return [x.transpose(0, 1) if indexing == "xy" and count > 1 else x for x in grids]
