"""Reading and writing at indices. An index in the padding is made 0, and writes nowhere."""

from typing import Any

import torch
from torch import Tensor

from ...._core.runtime import assert_without_waiting, is_free_to_read
from ..registry import as_first, broadcast, is_ragged, rule, with_size
from ..sizes import Expr, Size
from ..values import Call, Data, Value


def raise_unless(are_inside: Tensor) -> None:
    message = "An index is out of bounds for its sample, which would raise without its padding too."
    if not is_free_to_read(are_inside):
        assert_without_waiting(are_inside.all(), message)
    elif not are_inside.all():
        raise IndexError(message)


def _check_bounds(call: Call, index: Value, size: Size, may_wrap: bool = False) -> None:
    """The padded axis would take an index that the sample's own does not."""
    batch = call.batch
    if isinstance(size, Expr) and not batch.is_full:
        own, places = batch.each(size, index.rank), index.filled(0).batched()
        are_inside = (places < own) & (places >= (-own if may_wrap else 0))
        batch.results.append(batch.call(raise_unless, are_inside | (own == 0)))


@rule("index_select.default", lambda _, x, dim, index: with_size(x.shape, dim, *index.shape))
def _index_select(call: Call, x: Value, dim: int, index: Value) -> list[Value]:
    _check_bounds(call, index, x.shape[dim])
    index = index.filled(0, may_share=True)
    if not index.is_batched:
        return call.give(
            x.data.index_select(x.axis(dim), index.data), is_batched=x.is_batched, is_tame=x.is_tame
        )
    y = call.batch.take(x.batched(), dim + 1, index.data.long(), x.rank + 1)
    return call.give(y, is_batched=True, is_tame=x.is_tame)


def _embedded(
    _: Any, weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, *__: Any
) -> Any:
    return NotImplemented if by_frequency else [*ids.shape, weight.shape[1]]


@rule("embedding", _embedded)
def _embedding(call: Call, weight: Value, ids: Value, *_: Any) -> list[Value]:
    if call.arguments["sparse"] and ids.is_padded:  # whose gradient lists each row that was read
        first = ids.batched()[(slice(None), *[slice(1)] * ids.rank)]
        own = call.batch.call(torch.where, call.batch.mask(ids.shape), ids.data, first)
        return call.give(call.run(weight, own), is_batched=True, is_tame=True)
    ids = ids.filled(0, may_share=True)
    return call.give(call.run(weight, ids), is_batched=ids.is_batched, is_tame=True)


def _within(call: Call, x: Value, index: Value, but: int | None) -> Data:
    """`x` as wide as the index at least, as it is for each sample."""
    data, largest = x.batched(), call.batch.largest
    for axis, (own, other) in enumerate(zip(x.shape, index.shape, strict=True)):
        if axis != but:
            data = call.batch.fit(data, axis + 1, largest(own), largest(other))
    return data


@rule("gather.default", lambda _, x, dim, index, *__: index.shape)
def _gather(call: Call, x: Value, dim: int, index: Value, *_: Any) -> list[Value]:
    _check_bounds(call, index, x.shape[dim])
    y = _within(call, x, index, dim).gather(dim + 1, index.filled(0, may_share=True).batched())
    return call.give(y, is_batched=True, is_tame=x.is_tame)


def _indexed(_: Any, x: Tensor, indices: list[Tensor]) -> list[Any]:
    return [*broadcast(*[index.shape for index in indices]), *x.shape[len(indices) :]]


@rule("index.Tensor", _indexed)
def _index(call: Call, x: Value, indices: list[Value]) -> list[Value]:
    """The rewrite has moved the indexed axes to the front."""
    batch, rank = call.batch, len(call.out.shape) - x.rank + len(indices)
    shape, example = call.out.shape[:rank], call.out.example[:rank]
    places, is_batched = [], x.is_batched
    for index, size in zip(indices, x.shape, strict=False):
        _check_bounds(call, index, size, may_wrap=True)
        index = index.towards(shape, example).filled(0, may_share=True)
        places.append(index.with_rank(rank))
        is_batched |= index.is_batched
        if isinstance(size, Expr) and not batch.is_full:  # a negative one counts from the own end
            own = places[-1] + (places[-1] < 0) * batch.each(size, rank)
            places[-1], is_batched = own.clamp_min(0), True
    if x.is_batched:
        rows = batch.call(torch.arange, batch.count, device=batch.device)
        places.insert(0, rows.reshape(-1, *[1] * rank))
    return call.give(x.data[tuple(places)], is_batched=is_batched, is_tame=x.is_tame)


@rule("scatter.src scatter_add.default scatter_reduce.two", as_first)
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Value, *_: Any) -> list[Value]:
    batch, is_plain = call.batch, call.name != "scatter_reduce"
    _check_bounds(call, index, x.shape[dim])
    if call.needs_grad and not is_plain:
        x, source = x.filled(1), source.filled(1)
    data, places = x.batched(), index.batched()
    if index.is_padded:  # the padding writes to one more position, which is cut off again
        width = batch.width(x.shape[dim])
        data = batch.call(torch.cat, [data, data.narrow(dim + 1, 0, 1)], dim + 1)
        places = batch.call(torch.where, batch.mask(index.shape), index.data, width)
    y = call.run(data, dim + 1, places, _within(call, source, index, None))
    y = y.narrow(dim + 1, 0, width) if index.is_padded else y
    return call.give(y, is_batched=True, is_tame=is_plain and x.is_tame and source.is_tame)


def _searched(_: Any, table: Tensor, x: Tensor, *rest: Any) -> Any:
    return (
        NotImplemented
        if is_ragged(*table.shape) or table.ndim > 1 or rest[-1] is not None
        else x.shape
    )


@rule("searchsorted.Tensor", _searched)
def _search(call: Call, table: Value, x: Value, *_: Any) -> list[Value]:
    if not table.is_batched:
        return call.give(
            call.run(table, x.data.contiguous()), is_batched=x.is_batched, is_tame=True
        )
    y = call.run(table.data.contiguous(), x.batched().reshape(call.batch.count, -1).contiguous())
    return call.give(y.reshape(call.widths(is_batched=True)), is_batched=True, is_tame=True)
