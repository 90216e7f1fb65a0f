"""The meaning of masked_vmap: each sample by itself, and the results padded into a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import pytree
from .samples import Samples, placed, resized
from .sliding.spans import positions

Lengths = tuple[int, ...]


class Outputs(NamedTuple):
    """What a model returns for one sample."""

    tensors: list[Any]  # or None
    tree: Any

    @classmethod
    def of(cls, result: Any) -> "Outputs":
        paths, tree = pytree.tree_flatten_with_path(result)
        for path, leaf in paths:
            if not (leaf is None or isinstance(leaf, Tensor)):
                raise TypeError(
                    f"masked_vmap joins tensors only, but the model's output{pytree.keystr(path)} "
                    f"is a {type(leaf).__name__}. Wrap the model in a function that returns the "
                    "tensors that you need. For a cache, pass use_cache=False."
                )
        return cls([leaf for _, leaf in paths], tree)

    def form(self) -> tuple[Any, ...]:
        return self.tree, [x is None for x in self.tensors]


Probe = Callable[[Lengths], Outputs | None]  # the outputs at other lengths, if the model takes them


def _with_rank(shape: Sequence[int], like: Sequence[int]) -> list[int]:
    """Undo a `squeeze` of a length of 1."""
    sizes = list(shape)
    if len(sizes) == len(like):
        return sizes
    return [sizes.pop(0) if sizes[:1] == [size] else 1 for size in like]


def _unclear(samples: Samples, seen: list[tuple[Lengths, Outputs]]) -> list[int]:
    """The extents whose length some output axis has, perhaps by chance."""
    columns = list(zip(*[lengths for lengths, _ in seen], strict=True))
    sizes = {size for x in seen[0][1].tensors if x is not None for size in x.shape}
    unclear = []
    for number, (own, extent) in enumerate(zip(columns, samples.extents, strict=True)):
        is_alike = len(set(own)) == 1 or columns.count(own) > 1
        is_padded = min(extent.lengths) < extent.width
        if is_alike and (max(own) == 1 or (is_padded and own[0] in sizes)):
            unclear.append(number)
    return unclear


def join(samples: Samples, results: dict[int, Outputs], probe: Probe) -> tuple[Any, Any]:
    """The outputs and their masks. Samples that have no result are empty."""
    seen = [(samples.lengths[row], outputs) for row, outputs in results.items()]
    if not seen:
        lengths = tuple(max(extent.width, 2) for extent in samples.extents)
        if (outputs := probe(lengths)) is None:
            raise ValueError(
                f"All samples are empty, and the model does not take the lengths {list(lengths)}, "
                "so the shapes of its outputs are unknown. Leave such a batch out."
            )
        seen = [(lengths, outputs)]
    if any(outputs.form() != seen[0][1].form() for _, outputs in seen):
        raise ValueError(
            "masked_vmap cannot join outputs whose structure differs between the samples. Make the "
            "model return the same number of tensors at every length."
        )
    others = []
    for number in _unclear(samples, seen) if results else range(len(samples.extents)):
        varied = list(seen[0][0])
        varied[number] += 1 if varied[number] < 3 or not results else -1
        if (outputs := probe(tuple(varied))) is not None and outputs.form() == seen[0][1].form():
            others.append((tuple(varied), outputs))
    columns: list[tuple[Any, Any]] = []
    for number, x in enumerate(seen[0][1].tensors):
        if x is None:
            columns.append((None, None))
            continue
        shapes = [(lengths, own.tensors[number].shape) for lengths, own in seen + others]
        parts = {row: own.tensors[number] for row, own in results.items()}
        columns.append(_join_one(samples, parts, shapes, x))
    tree = seen[0][1].tree
    return tuple(pytree.tree_unflatten([own[side] for own in columns], tree) for side in (0, 1))


def _join_one(
    samples: Samples, parts: dict[int, Tensor], seen: list[tuple[Lengths, Any]], like: Tensor
) -> tuple[Tensor, Tensor]:
    longest = max((shape for _, shape in seen), key=len)
    shapes = [_with_rank(shape, longest) for _, shape in seen]
    if all(shape[:1] == [1] for shape in shapes):
        shapes = [shape[1:] for shape in shapes]
    own = dict(zip(parts, shapes, strict=False))
    columns = list(zip(*shapes, strict=True))
    lengths = list(zip(*[lengths for lengths, _ in seen], strict=True))
    is_ragged = [len(set(sizes)) > 1 or sizes in lengths for sizes in columns]
    widths = [
        max([shape[axis] for shape in own.values()], default=0 if is_ragged[axis] else sizes[0])
        for axis, sizes in enumerate(columns)
    ]
    rows = []
    for row in range(samples.count):
        x = parts[row].reshape(own[row]) if row in parts else like.new_zeros(widths)
        for axis, width in enumerate(widths):
            x = resized(x, axis, width)
        rows.append(x)
    y = torch.stack(rows) if rows else like.new_zeros(0, *widths)
    mask = torch.zeros(samples.count, *[1] * len(widths), dtype=torch.bool, device="cpu")
    mask[list(parts)] = True
    for axis in [axis for axis in range(len(widths)) if is_ragged[axis]]:
        each = [own[row][axis] if row in own else 0 for row in range(samples.count)]
        ends = torch.tensor(each, device="cpu").reshape(-1, *[1] * len(widths))
        mask = mask & (positions(widths[axis], axis + 1, mask) < ends)
        if columns[axis] in lengths:
            extent = samples.extents[lengths.index(columns[axis])]
            y, mask = placed(y, axis + 1, extent), placed(mask, axis + 1, extent)
    return y, mask.to(y.device)
