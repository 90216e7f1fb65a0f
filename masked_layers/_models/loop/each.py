"""The loop: each sample by itself, and the results padded into a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..calls.moves import resized
from ..calls.trees import mapped
from ..trust.norms import sound_norms
from ..trust.places import Place, Stream
from ..trust.state import State

Result = TypeVar("Result")


def run_each(
    run: Callable[[int], Result],
    rows: Iterable[int],
    effects: Sequence[Place] = (),
    modules: Iterable[nn.Module] = (),
) -> dict[int, Result]:
    """Each sample finds `effects` as the call has found them, and the last one's changes stay."""
    before, results = (
        State([own for own in effects if not isinstance(own, Stream)]),
        dict[int, Result](),
    )
    with sound_norms(modules):
        for row in rows:
            if results:
                before.restore()
            results[row] = run(row)
    return results


def with_rank(shape: Sequence[int], like: Sequence[int]) -> list[int]:
    """Undo a `squeeze` of a length of 1."""
    sizes = list(shape)
    if len(sizes) == len(like):
        return sizes
    return [sizes.pop(0) if sizes[:1] == [size] else 1 for size in like]


class Joined(NamedTuple):
    """Each sample lies at position 0 of the padded axes, with zeros after it."""

    tensor: Tensor
    axis: int  # of the samples
    lengths: dict[int, list[int]]  # for each axis that is padded, by row


def join(
    parts: Mapping[int, Tensor], count: int, axis: int, shape: Sequence[int], like: Tensor
) -> Joined:
    """`shape` is that of one padded sample. Rows that have no part are empty."""
    rows = []
    for row in range(count):
        x = parts[row] if row in parts else like.new_zeros(shape)
        for own, size in enumerate(shape):
            x = resized(x, own, size)
        rows.append(x)
    lengths = {
        own: [parts[row].shape[own] if row in parts else 0 for row in range(count)]
        for own, size in enumerate(shape)
        if any(part.shape[own] != size for part in parts.values())
    }
    y = torch.cat(rows, axis) if rows else like.new_zeros(shape).narrow(axis, 0, 0)
    return Joined(y, axis, lengths)


def attached(outputs: Any, sources: Iterable[Tensor]) -> Any:
    """Zeros that give zero gradients, as DDP expects of every rank."""
    zero = sum(x.flatten()[:0].sum().real for x in sources if x.requires_grad)

    def attach(y: Any) -> Any:
        is_smooth = isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())
        return y + zero if is_smooth else y

    return mapped(attach, outputs)
