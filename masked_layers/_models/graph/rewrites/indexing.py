"""Reading and writing at indices, as index, gather and scatter."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import broadcast, is_one, is_ragged, rewrite, same, with_size
from ..traced import is_fixed, slot_of
from .making import scalar
from .moving import steps

aten = torch.ops.aten


def _with_numbers(indices: list[Any]) -> list[Any]:
    """A mask stands for the indices of its true entries."""
    found: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
        elif slot_of(index).formula is True:
            grids = torch.meshgrid(*[steps(size, index) for size in index.shape], indexing="ij")
            found += [grid.reshape(-1) for grid in grids]
        else:
            found += index.nonzero().unbind(1)
    return found


def _to_front(x: Tensor, indices: list[Any]) -> tuple[Tensor, list[Tensor], list[int], int]:
    """Also where the indexed axes were, and where torch puts the axes of the indices."""
    indices = _with_numbers(indices)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return x.movedim(axes, list(range(len(axes)))), [indices[a] for a in axes], axes, place


@rewrite("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: list[Any]) -> Any:
    if all(index is not None and index.dtype == torch.int64 for index in indices):
        return NotImplemented
    x, indices, axes, place = _to_front(x, indices)
    y = aten.index.Tensor(x, [index.long() for index in indices])
    rank = y.ndim - x.ndim + len(axes)
    return y.movedim(list(range(rank)), list(range(place, place + rank)))


rewrite("_unsafe_index.Tensor")(aten.index.Tensor)


@rewrite("index_put.default _unsafe_index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (first, mask), values = given[0], values.to(x.device)
    after = x.ndim - first - mask.ndim
    is_alike = values.ndim <= after or is_one(values.shape[-after - 1])  # for all true entries
    if len(given) == 1 and mask.dtype == torch.bool and is_alike:
        same(*[math.prod(shape) for shape in (mask.shape, x.shape[first : first + mask.ndim])])
        if values.ndim > after:
            values = values.reshape(with_size(values.shape, -after - 1, *[1] * mask.ndim))
        mask = mask.reshape([*mask.shape, *[1] * after])
        return torch.where(mask, x + values if accumulate else values, x)
    y, indices, axes, place = _to_front(x, indices)
    flat: Any = 0
    for index, size in zip(indices, y.shape, strict=False):
        flat = flat * size + steps(size, x)[index.long()]  # which raises if it lies beyond
    rest, rank = y.shape[len(axes) :], flat.ndim
    values = values.reshape(values.shape[max(values.ndim - rank - len(rest), 0) :])
    values = values.expand([*rest[:place], *flat.shape, *rest[place:]])
    values = values.movedim(list(range(place, place + rank)), list(range(rank)))
    values = values.reshape(flat.numel(), *rest)
    places = flat.reshape(-1, *[1] * len(rest)).expand(values.shape)
    rows = y.flatten(0, len(axes) - 1)
    rows = rows.scatter_add(0, places, values) if accumulate else rows.scatter(0, places, values)
    return rows.reshape(y.shape).movedim(list(range(len(axes))), axes)


@rewrite("index_select.default")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.ndim:
        return x.clone()
    is_normal = dim >= 0 and index.ndim == 1
    return NotImplemented if is_normal else x.index_select(dim % x.ndim, index.reshape(-1))


def _at_indices(name: str) -> None:
    op = getattr(getattr(aten, name.split(".")[0]), name.split(".")[1])

    @rewrite(name)
    def normalised(x: Tensor, dim: int, index: Tensor, *rest: Any) -> Any:
        if max(x.ndim, 1) != max(index.ndim, 1):  # torch lets an empty index have any rank
            return x.reshape(-1)[:0].reshape(index.shape) if "gather" in name else x.clone()
        if dim >= 0 and x.ndim and index.ndim and index.dtype == torch.int64:
            return NotImplemented
        args = [torch.atleast_1d(own) if isinstance(own, Tensor) else own for own in rest]
        kwargs = {"include_self": args.pop()} if "reduce" in name else {}
        args = [] if "gather" in name else args
        y = op(
            torch.atleast_1d(x),
            dim % max(x.ndim, 1),
            torch.atleast_1d(index).long(),
            *args,
            **kwargs,
        )
        return y.reshape(index.shape if "gather" in name else x.shape)


for _name in ("gather.default", "scatter.src", "scatter_add.default", "scatter_reduce.two"):
    _at_indices(_name)


@rewrite("scatter.value")
def _scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.scatter(dim, index, scalar(value, x.device, x.dtype).expand(index.shape))


@rewrite("index_fill.int_Tensor index_fill.int_Scalar")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """An index that is repeated counts once, in the gradient of `value` too."""
    own = torch.atleast_1d(x)
    is_filled = own.new_zeros(own.shape[dim], dtype=torch.int64)
    is_filled = is_filled.index_put((index.reshape(-1),), is_filled.new_ones(())) > 0
    is_filled = is_filled.reshape(-1, *[1] * (own.ndim - 1 - dim % own.ndim))
    return torch.where(is_filled, scalar(value, x.device, x.dtype), own).reshape(x.shape)


@rewrite("take_along_dim.default")
def _take_along(x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return x.reshape(-1)[index.reshape(-1)]
    shape = broadcast(with_size(x.shape, dim, 1), with_size(index.shape, dim, 1))
    x, index = (own.expand(with_size(shape, dim, own.shape[dim])) for own in (x, index))
    return x.gather(dim, index % x.shape[dim])


@rewrite("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


@rewrite("embedding")
def _embedding(weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, *_: Any) -> Any:
    if is_fixed(weight) or by_frequency:
        return NotImplemented
    y = weight[ids]
    return y if padding < 0 else torch.where((ids == padding).unsqueeze(-1), y.detach(), y)


@rewrite("bucketize.Tensor")
def _bucketize(x: Tensor, edges: Tensor, is_narrow: bool, right: bool) -> Tensor:
    return torch.searchsorted(edges, x, out_int32=is_narrow, right=right)


@rewrite("searchsorted.Tensor")
def _searchsorted(
    table: Tensor, x: Tensor, is_narrow: bool, right: bool, side: Any, order: Any
) -> Any:
    if order is None and table.ndim == 1 and not is_ragged(*table.shape):
        return NotImplemented
    table, x = table.unsqueeze(-2) if table.ndim > 1 else table, x.unsqueeze(-1)
    is_before = ~(table > x) if right or side == "right" else ~(table >= x)
    return is_before.sum(-1, dtype=torch.int32 if is_narrow else torch.int64)
