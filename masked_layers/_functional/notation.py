"""Reading the patterns of `masked_reduce`, each once. einops has no public parser to ask."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

Groups = tuple[tuple[str, ...], ...]  # the names within each axis of a tensor


class Part(NamedTuple):
    text: str
    axes: Groups
    names: tuple[str, ...]


class Layout(NamedTuple):
    """A pattern for an `x` of one rank, with the ellipsis spelled out."""

    x: Part
    mask: Part
    result: Part
    flat: Groups  # x's axes with every group split
    reduced: tuple[int, ...]  # among those
    kept: Part
    mask_index: tuple[Any, ...] | None  # what lines the mask up, if new axes are all it takes


def _part(text: str, axes: list[tuple[str, ...]]) -> Part:
    return Part(text, tuple(axes), tuple([name for group in axes for name in group]))


def _read_part(text: str, pattern: str) -> Part:
    axes: list[tuple[str, ...]] = []
    depth = 0
    for word in text.replace("(", " ( ").replace(")", " ) ").split():
        depth += (word == "(") - (word == ")")
        if not 0 <= depth <= 1:
            break
        if word == "(" or (depth == 0 and word != ")"):
            axes.append(())
        if word == "..." or word.isidentifier():
            axes[-1] = (*axes[-1], word)
        elif word not in ("(", ")", "1"):
            raise ValueError(
                f"pattern {pattern!r} must name its axes, got {word!r}. "
                "Give a length by keyword, as in '(w k)' with k=4."
            )
    if depth:
        raise ValueError(f"pattern {pattern!r} must close every parenthesis, and nest none.")
    # "(...)" merges the ellipsis' axes. The empty name tells it from "...", which keeps them.
    if "(...)" in text.replace(" ", ""):
        axes = [("...", "") if group == ("...",) else group for group in axes]
    return _part(text.strip(), axes)


def _parse(pattern: str) -> tuple[Part, ...]:
    inputs, _, result = pattern.partition("->")
    if pattern.count("->") != 1 or inputs.count(",") != 1 or "," in result:
        raise ValueError(
            "pattern must read \"x's axes, the mask's axes -> kept axes\", such as "
            f"'b l c, b l -> b c', got {pattern!r}."
        )
    parts = tuple([_read_part(text, pattern) for text in (*inputs.split(","), result)])
    for part in parts:
        for name in part.names:
            is_repeated = len([other for other in part.names if other == name]) > 1
            if name and (name not in parts[0].names or is_repeated):
                raise ValueError(
                    f"pattern {pattern!r} must use only axes of x, once in each part, "
                    f"but {name!r} is unknown or repeated."
                )
    if all(name in parts[2].names for name in parts[0].names):
        raise ValueError(f"pattern {pattern!r} must reduce an axis: leave one out after '->'.")
    return parts


def _spell_out(part: Part, ellipsis: list[str]) -> Part:
    axes: list[tuple[str, ...]] = []
    for group in part.axes:
        names = [n for name in group if name for n in (ellipsis if name == "..." else [name])]
        axes += [(name,) for name in names] if group == ("...",) else [tuple(names)]
    return _part(part.text, axes)


def _lay_out(pattern: str, rank: int) -> Layout:
    parts = parse(pattern)
    ellipsis = [f"ellipsis{i}" for i in range(rank - len(parts[0].axes) + 1)]
    x, mask, result = [_spell_out(part, ellipsis) for part in parts]
    flat = [(name,) for name in x.names]
    is_in_order = mask.axes == tuple([group for group in flat if group[0] in mask.names])
    index = tuple([slice(None) if name in mask.names else None for name in x.names])
    return Layout(
        x,
        mask,
        result,
        tuple(flat),
        tuple([axis for axis, name in enumerate(x.names) if name not in result.names]),
        _part(result.text, [group for group in flat if group[0] in result.names]),
        index if is_in_order else None,
    )


_parse_once, _lay_out_once = lru_cache(1024)(_parse), lru_cache(1024)(_lay_out)


def parse(pattern: str) -> tuple[Part, ...]:
    """The checked parts for `x`, the mask and the result. A compiler cannot trace the cache."""
    return (_parse if torch.compiler.is_compiling() else _parse_once)(pattern)


def lay_out(pattern: str, rank: int) -> Layout:
    """The pattern's layout for an `x` of this rank."""
    return (_lay_out if torch.compiler.is_compiling() else _lay_out_once)(pattern, rank)
