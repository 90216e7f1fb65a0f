"""The steps between a tensor for each sample and one for the whole batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..packing import packed
from ..packing.values import Unpadded, each_of, packing_of
from ..sizes import Expr
from ..trace import Marker
from ..values import Call, Value

# How the samples' results of a reduction make the batch's. A mean's are sums.
COMBINED = {"sum": "sum", "nansum": "sum", "mean": "sum", "matmul": "sum", "einsum": "sum"}
COMBINED |= {name: name for name in ("amax", "amin", "any", "all", "prod", "logsumexp")}
COMBINED |= {"linalg_vector_norm": "norm"}


def _combine(call: Call, x: Value, how: str, order: Any, count: Any) -> list[Value]:
    batch, parts = call.batch, x.batched()
    if how == "norm":
        y = batch.call(torch.linalg.vector_norm, parts, order, 0)
    else:
        y = getattr(parts, how)(0)
    if count is not None:
        y = y / (batch.each(count).sum() if isinstance(count, Expr) else batch.count * count)
    return call.give(y.to(call.out.dtype), is_batched=False, is_tame=True)


def _join(parts: Sequence[Tensor], axis: int, outer: int) -> Tensor:
    if outer == 1:
        return torch.cat(list(parts), axis)
    return torch.cat([x.unflatten(axis, (outer, -1)) for x in parts], axis + 1).flatten(
        axis, axis + 1
    )


def _gather(call: Call, x: Value, axis: int | None, outer: Any, *_: Any) -> list[Value]:
    """Without an `axis`, the samples have been found to agree, and the first stands for all."""
    if x.slot.ragged():
        parts = each_of(x)
        y = parts[0] if axis is None else call.batch.call(_join, parts, axis, outer)
    elif axis is None:
        y = x.batched()[0]
    else:
        y = (
            x.batched()
            .unflatten(axis + 1, (outer, -1))
            .movedim(0, axis + 1)
            .flatten(axis, axis + 2)
        )
    return call.give(y, is_batched=False, is_tame=True)


def _cut(y: Tensor, axis: int, outer: int, counts: Sequence[int]) -> packed.Each:
    parts = y.unflatten(axis, (outer, -1)).split([n // outer for n in counts], axis + 1)
    return packed.Each([x.flatten(axis, axis + 1) for x in parts])


def _split(call: Call, x: Value, axis: int, outer: Any) -> list[Value]:
    batch, size = call.batch, call.out.shape[axis]
    counts = packing_of(batch, size).counts if isinstance(size, Expr) else None
    if counts is None:
        counts = batch.call(_repeated, size, batch.count)
    parts = batch.call(_cut, x.data, axis, outer, counts)
    if call.out.ragged():
        return [Unpadded(batch, call.out, each=parts)]
    return call.give(batch.call(torch.stack, parts), is_batched=True, is_tame=True)


def _repeated(size: int, count: int) -> list[int]:
    return [size] * count


COMBINE = Marker("combine", _combine, needs_the_host=False)
GATHER, SPLIT = Marker("gather", _gather), Marker("split", _split)
