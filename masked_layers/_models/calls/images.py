"""The images of a vision-language model, which lie end to end in the order of their tokens.

A model raises unless a prompt has one token for each feature of its images. So a cut in the wrong
place cannot pass.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

PIXELS, _GRID, _SIZES = "pixel_values", "image_grid_thw", "image_sizes"
_FEATURES = {"image_hidden_states", "image_outputs", "rope_deltas"}


class ByPrompt(list[Tensor]):
    """An input that has a part for each prompt, of any size along its first axis."""


def _counts(is_image: Tensor, given: Mapping[str, Any]) -> list[int] | None:
    """Returns each prompt's number of images."""
    tokens, grid = is_image.sum(1).tolist(), given.get(_GRID)
    if grid is None and given.get(_SIZES) is not None:  # each image has its own number of tokens
        runs = (is_image[:, 0] + (is_image[:, 1:] & ~is_image[:, :-1]).sum(1)).tolist()
        if sum(runs) == len(given[PIXELS]):
            return runs
    if grid is None and given[PIXELS].ndim != 4:  # which has a row of images for each prompt
        return None
    sizes = [1] * len(given[PIXELS]) if grid is None else grid.prod(1).tolist()
    # A number of tokens stands for the same share of all images' patches.
    borders = {n * sum(tokens): count for count, n in enumerate(accumulate(sizes, initial=0))}
    ends = [borders.get(n * sum(sizes)) for n in accumulate(tokens, initial=0)]
    if None in ends or not sum(tokens):
        return None
    return [end - start for start, end in pairwise(ends)]  # type: ignore[operator]


def by_prompt(model: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the arguments with the images cut up, unless their first axis is the batch's."""
    ids, pixels = given.get("input_ids"), given.get(PIXELS)
    if not (isinstance(ids, Tensor) and isinstance(pixels, Tensor) and ids.ndim == 2):
        return given
    token = getattr(getattr(model, "config", None), "image_token_id", None)
    counts = None if token is None or len(ids) < 2 else _counts(ids.cpu() == token, given)
    if counts is None or (len(pixels) == len(ids) and {*counts} == {1}):
        return given
    parts = {
        name: ByPrompt(x.split(counts))
        for name, x in given.items()
        if name.startswith(("pixel_", "image_")) and isinstance(x, Tensor) and "video" not in name
        if x.shape[:1] == (sum(counts),)
    }
    if _GRID in parts:
        parts[PIXELS] = ByPrompt(pixels.split([int(own.prod(1).sum()) for own in parts[_GRID]]))
    return {**given, **parts}


def joined(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments as the model takes them. Prompts without an image get none of them."""
    parts = {name: torch.cat(own) for name, own in given.items() if isinstance(own, ByPrompt)}
    return {name: x for name, x in {**given, **parts}.items() if name not in parts or len(x)}


def without_features(result: Any) -> Any:
    """Leaves out the outputs that only a prompt with an image has."""
    if not isinstance(result, Mapping) or _FEATURES.isdisjoint(result):
        return result
    return type(result)(**{name: x for name, x in result.items() if name not in _FEATURES})
