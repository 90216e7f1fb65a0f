"""Operators whose result has a size that depends on values. Each reads that size, and no more."""

from typing import Any

import torch
from torch import Tensor

from ..registry import is_one, rewrite, same
from ..trace import Source
from ..traced import slot_of
from .moving import steps


def _is_constant(x: Tensor) -> bool:
    return slot_of(x).source == Source.CONSTANT


def _true_places(is_true: Tensor) -> Tensor:
    """Of a line of bools. The others write to one more position, which is cut off again."""
    if slot_of(is_true).formula is True:
        return steps(is_true.shape[0], is_true)
    count: Any = is_true.sum().item()
    targets = torch.where(is_true, is_true.cumsum(0), 0)
    return targets.new_zeros(count + 1).scatter(0, targets, steps(is_true.shape[0], is_true))[1:]


@rewrite("nonzero.default")
def _nonzero(x: Tensor) -> Any:
    if _is_constant(x) or not x.ndim:
        return NotImplemented
    places, columns = _true_places(x.bool().reshape(-1)), []
    for size in reversed(x.shape[1:]):
        columns.append(places % size)
        places = places // size
    return torch.stack([places, *reversed(columns)], 1)


@rewrite("masked_select.default")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@rewrite("repeat_interleave.Tensor")
def _owners(repeats: Tensor, total: Any) -> Any:
    """For each position of the result, how many runs have ended before it."""
    if _is_constant(repeats):
        return NotImplemented
    found: Any = repeats.sum().item()
    total = found if total is None else same(found, total)
    counts = steps(total + 1, repeats).index_select(0, repeats)  # which raises for a negative one
    ended = counts.new_zeros(total + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts))
    return ended.cumsum(0)[:total].to(repeats.dtype)


@rewrite("repeat_interleave.self_Tensor")
def _repeat_interleave(x: Tensor, repeats: Tensor, dim: int | None, total: Any) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    repeats = repeats.reshape(-1)
    if is_one(repeats.shape[0]):
        repeats = repeats.expand(x.shape[dim])
    same(repeats.shape[0], x.shape[dim])
    return x.index_select(dim, torch.repeat_interleave(repeats, output_size=total))


@rewrite("bincount.default")
def _bincount(x: Tensor, weights: Tensor | None, least: Any) -> Any:
    if _is_constant(x) or weights is not None:
        return NotImplemented
    x = x.long()
    size = torch.sym_max(torch.cat([x.new_zeros(1), x + 1]).amax().item(), least)
    return x.new_zeros(size).scatter_add(0, x, torch.ones_like(x))


def _runs(line: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal entries, each entry's run, and the runs' lengths."""
    places = steps(line.shape[0], line)
    is_first = (places == 0) | (line != line.index_select(0, (places - 1).clamp_min(0)))
    values, runs = line.index_select(0, _true_places(is_first)), is_first.cumsum(0) - 1
    return values, runs, runs.new_zeros(values.shape).scatter_add(0, runs, torch.ones_like(runs))


def _as_asked(x: Tensor, found: tuple[Tensor, ...], has_inverse: bool, has_counts: bool) -> Any:
    values, inverse, counts = found
    nothing = inverse.new_zeros(0)
    return (
        values,
        inverse.reshape(x.shape) if has_inverse else nothing,
        counts if has_counts else nothing,
    )


@rewrite("unique_consecutive.default")
def _unique_consecutive(x: Tensor, has_inverse: bool, has_counts: bool, dim: int | None) -> Any:
    if _is_constant(x) or dim is not None:
        return NotImplemented
    return _as_asked(x, _runs(x.detach().reshape(-1)), has_inverse, has_counts)


@rewrite("_unique2.default")
def _unique(x: Tensor, _: bool, has_inverse: bool, has_counts: bool) -> Any:
    if _is_constant(x):
        return NotImplemented
    line, order = x.detach().reshape(-1).sort()
    values, runs, counts = _runs(line)
    return _as_asked(x, (values, runs.scatter(0, order, runs), counts), has_inverse, has_counts)
