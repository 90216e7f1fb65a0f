"""Reading and writing at indices. An index in the padding is made 0, and writes nowhere."""

from typing import Any

import torch
from torch import Tensor

from ..registry import as_first, broadcast, is_ragged, rule, with_size
from ..sizes import Expr
from ..values import Call, Data, Value


@rule("index_select.default", lambda _, x, dim, index: with_size(x.shape, dim, *index.shape))
def _index_select(call: Call, x: Value, dim: int, index: Value) -> list[Value]:
    index = index.filled(0, may_share=True)
    if not index.is_batched:
        return call.give(x.data.index_select(x.axis(dim), index.data), x.is_batched, x.is_tame)
    y = call.batch.take(x.batched(), dim + 1, index.data.long(), x.rank + 1)
    return call.give(y, True, x.is_tame)


def _embedded(
    _: Any, weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, *__: Any
) -> Any:
    return NotImplemented if by_frequency else [*ids.shape, weight.shape[1]]


@rule("embedding", _embedded)
def _embedding(call: Call, weight: Value, ids: Value, *_: Any) -> list[Value]:
    ids = ids.filled(0, may_share=True)
    return call.give(call.run(weight, ids), ids.is_batched, True)


def _within(call: Call, x: Value, index: Value, but: int | None) -> Data:
    """`x` as wide as the index at least, as it is for each sample."""
    data, largest = x.batched(), call.batch.largest
    for axis, (own, other) in enumerate(zip(x.shape, index.shape, strict=True)):
        if axis != but:
            data = call.batch.fit(data, axis + 1, largest(own), largest(other))
    return data


@rule("gather.default", lambda _, x, dim, index, *__: index.shape)
def _gather(call: Call, x: Value, dim: int, index: Value, *_: Any) -> list[Value]:
    y = _within(call, x, index, dim).gather(dim + 1, index.filled(0, True).batched())
    return call.give(y, True, x.is_tame)


def _indexed(_: Any, x: Tensor, indices: list[Tensor]) -> list[Any]:
    return [*broadcast(*[index.shape for index in indices]), *x.shape[len(indices) :]]


@rule("index.Tensor", _indexed)
def _index(call: Call, x: Value, indices: list[Value]) -> list[Value]:
    """The rewrite has moved the indexed axes to the front."""
    batch, rank = call.batch, len(call.out.shape) - x.rank + len(indices)
    shape, example = call.out.shape[:rank], call.out.example[:rank]
    places, is_batched = [], x.is_batched
    for index, size in zip(indices, x.shape, strict=False):
        index = index.towards(shape, example).filled(0, may_share=True)
        places.append(index.with_rank(rank))
        is_batched |= index.is_batched
        if isinstance(size, Expr) and not batch.is_full:  # a negative one counts from the own end
            own = places[-1] + (places[-1] < 0) * batch.each(size, rank)
            places[-1], is_batched = own.clamp_min(0), True
    if x.is_batched:
        rows = batch.call(torch.arange, batch.count, device=batch.device)
        places.insert(0, rows.reshape(-1, *[1] * rank))
    return call.give(x.data[tuple(places)], is_batched, x.is_tame)


@rule("scatter.src scatter_add.default scatter_reduce.two", as_first)
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Value, *_: Any) -> list[Value]:
    batch, is_plain = call.batch, call.name != "scatter_reduce"
    if call.needs_grad and not is_plain:
        x, source = x.filled(1), source.filled(1)
    data, places = x.batched(), index.batched()
    if index.is_padded:  # the padding writes to one more position, which is cut off again
        width = batch.width(x.shape[dim])
        data = batch.call(torch.cat, [data, data.narrow(dim + 1, 0, 1)], dim + 1)
        places = batch.call(torch.where, batch.mask(index.shape), index.data, width)
    y = call.run(data, dim + 1, places, _within(call, source, index, None))
    y = y.narrow(dim + 1, 0, width) if index.is_padded else y
    return call.give(y, True, is_plain and x.is_tame and source.is_tame)


def _searched(_: Any, table: Tensor, x: Tensor, *rest: Any) -> Any:
    return (
        NotImplemented
        if is_ragged(*table.shape) or table.ndim > 1 or rest[-1] is not None
        else x.shape
    )


@rule("searchsorted.Tensor", _searched)
def _search(call: Call, table: Value, x: Value, *_: Any) -> list[Value]:
    if not table.is_batched:
        return call.give(call.run(table, x.data.contiguous()), x.is_batched, True)
    y = call.run(table.data.contiguous(), x.batched().reshape(call.batch.count, -1).contiguous())
    return call.give(y.reshape(call.widths(True)), True, True)
