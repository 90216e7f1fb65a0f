"""What one mask's name leaves to be worked out. These are the only names that decide anything."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

POSITIONS = "position_ids"
LAST_COLUMNS = "logits_to_keep"


def is_a_mask(name: str) -> bool:
    return name.endswith("mask")


def belongs_elsewhere(name: str, mask: str, given: Collection[str], taken: Collection[str]) -> bool:
    """Whether an input goes with another sequence. `taken` are the names that the model takes."""
    own = mask.partition("_")[0]
    others = {"decoder", *(n.partition("_")[0] for n in given if n.endswith("_mask"))}
    others -= {own, "attention", "input", "position", "token"}
    first = name.partition("_")[0]
    has_decoder = "decoder" in others and any(n.startswith("decoder_") for n in (*given, *taken))
    is_shared = first == "decoder" or sum(n.partition("_")[0] == first for n in given) > 1
    return (first in others and is_shared) or (name == "labels" and has_decoder)


def batch_axis(shape: Sequence[int], count: int) -> int | None:
    return next((axis for axis in (0, 1) if tuple(shape[axis : axis + 1]) == (count,)), None)


def first_axes(shape: Sequence[int], widths: Sequence[int], others: Collection[Any]) -> list[int]:
    """Each axis, apart from `others`, at which axes of these widths begin."""
    free = [axis for axis in range(len(shape)) if axis not in others]
    return [axis for axis in free if list(shape[axis : axis + len(widths)]) == list(widths)]


def counts_the_padding(name: str, x: Tensor) -> bool:
    """Whether it holds the positions 0, 1, 2... of the padded row."""
    return name == POSITIONS and bool((x == torch.arange(x.shape[-1], device=x.device)).all())


def spelled(covered: Mapping[str, Mapping[str, Sequence[int]]]) -> str:
    """A declaration to paste."""
    return repr(
        {
            mask: {
                name: axes[0] if len(axes) == 1 else tuple(axes)
                for name, axes in own.items()
                if axes
            }
            for mask, own in covered.items()
        }
    )
