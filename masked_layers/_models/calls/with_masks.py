"""The loop's results as masked_vmap returns them: batch first, and each with its mask."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sliding.spans import positions
from ..trust.places import is_same
from . import as_the_model
from .holes import has_hidden_holes
from .moves import placed
from .samples import Lengths, Samples
from .trees import Tree, flatten


class Form(NamedTuple):
    """A result without its tensors."""

    tree: Tree
    leaves: tuple[Any, ...]  # `Tensor` for each tensor, and anything else as it is

    def filled(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return self.tree.filled([next(remaining) if own is Tensor else own for own in self.leaves])

    def of_masks(self) -> "Form":
        return Form(self.tree, tuple([own if own is Tensor else None for own in self.leaves]))

    def is_like(self, other: "Form") -> bool:
        return self.tree == other.tree and is_same(self.leaves, other.leaves)


class Outputs(NamedTuple):
    """What a model returns for one sample."""

    tensors: list[Any]
    form: Form

    @classmethod
    def of(cls, result: Any) -> "Outputs":
        leaves, tree = flatten(result)
        others = tuple([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        return cls([leaf for leaf in leaves if isinstance(leaf, Tensor)], Form(tree, others))


Probe = Callable[[Lengths], Outputs | None]  # the outputs at other lengths, if the model takes them


def _unclear(samples: Samples, seen: list[tuple[Lengths, Outputs]]) -> list[int]:
    """The extents whose length some output axis has, perhaps by chance."""
    columns = list(zip(*[lengths for lengths, _ in seen], strict=True))
    sizes = {size for x in seen[0][1].tensors for size in x.shape}
    unclear = []
    for number, (own, extent) in enumerate(zip(columns, samples.extents, strict=True)):
        is_alike = len(set(own)) == 1 or columns.count(own) > 1
        is_padded = min(extent.lengths) < extent.width or has_hidden_holes(samples)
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
    if any(not outputs.form.is_like(seen[0][1].form) for _, outputs in seen):
        raise ValueError(
            "masked_vmap cannot join outputs whose structure differs between the samples. Make the "
            "model return the same number of tensors at every length, and the same other values."
        )
    others = []
    for number in _unclear(samples, seen) if results else range(len(samples.extents)):
        varied = list(seen[0][0])
        varied[number] += 1 if varied[number] < 3 or not results else -1
        if (outputs := probe(tuple(varied))) is not None and outputs.form.is_like(seen[0][1].form):
            others.append((tuple(varied), outputs))
    columns: list[tuple[Any, Any]] = []
    for number, x in enumerate(seen[0][1].tensors):
        shapes = [(lengths, own.tensors[number].shape) for lengths, own in seen + others]
        parts = {row: own.tensors[number] for row, own in results.items()}
        columns.append(_join_one(samples, parts, shapes, x))
    form = seen[0][1].form
    return form.filled(y for y, _ in columns), form.of_masks().filled(mask for _, mask in columns)


def _join_one(
    samples: Samples, parts: dict[int, Tensor], seen: list[tuple[Lengths, Any]], like: Tensor
) -> tuple[Tensor, Tensor]:
    longest = max((shape for _, shape in seen), key=len)
    shapes = [as_the_model.with_rank(shape, longest) for _, shape in seen]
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
    varying = [axis for axis, is_so in enumerate(is_ragged) if is_so]
    if (
        (documents := samples.terms.documents)
        and len(varying) == 1
        and columns[varying[0]] in lengths
    ):
        whole = torch.cat([parts[row].reshape(own[row]) for row in sorted(parts)], varying[0])
        y = documents.laid_out(whole, varying[0])
        return y, documents.mask_of(y, varying[0] + 1)
    parts = {row: x.reshape(1, *own[row]) for row, x in parts.items()}
    y = as_the_model.join(parts, samples.count, 0, [1, *widths], like).tensor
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
