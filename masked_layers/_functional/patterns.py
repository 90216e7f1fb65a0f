"""Reductions whose axes are named in an einops pattern."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import einops
from torch import Tensor

from .._core.checks import check_choice, check_size, check_tensor, check_values
from .order import masked_amax, masked_amin, masked_median
from .reductions import masked_mean, masked_sum
from .softmax import masked_logsumexp
from .statistics import masked_std, masked_var

_WEIGHTED: dict[str, Callable[..., Tensor]] = {
    "sum": masked_sum,
    "mean": masked_mean,
    "var": masked_var,
    "std": masked_std,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **_WEIGHTED,
    "max": masked_amax,
    "min": masked_amin,
    "median": masked_median,
    "logsumexp": masked_logsumexp,
}


class _Pattern(NamedTuple):
    x: str
    mask: str
    result: str


def _names(part: str) -> list[str]:
    """The axis names in one part of a pattern. einops has no public parser to ask."""
    return [name for name in part.replace("(", " ").replace(")", " ").split() if name != "1"]


def check_pattern(pattern: str, reduction: str, axes_lengths: Mapping[str, int]) -> _Pattern:
    """Check what can be checked without tensors, and split the pattern into its three parts."""
    check_choice("reduction", reduction, tuple(_REDUCTIONS))
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a str, got {type(pattern).__name__}.")
    inputs, _, result = pattern.partition("->")
    if pattern.count("->") != 1 or inputs.count(",") != 1 or "," in result:
        raise ValueError(
            "pattern must read \"x's axes, the mask's axes -> kept axes\", such as "
            f"'b l c, b l -> b c', got {pattern!r}."
        )
    parts = _Pattern(inputs.split(",")[0], inputs.split(",")[1], result)
    known = _names(parts.x)
    for part in parts:
        names = _names(part)
        if part.count("(") != part.count(")"):
            raise ValueError(f"pattern {pattern!r} must close every parenthesis.")
        for name in names:
            if not (name == "..." or name.isidentifier()):
                raise ValueError(
                    f"pattern {pattern!r} must name its axes, got {name!r}. "
                    "Give a length by keyword, as in '(w k)' with k=4."
                )
            if name not in known or len([other for other in names if other == name]) > 1:
                raise ValueError(
                    f"pattern {pattern!r} must use only axes of x, once in each part, "
                    f"but {name!r} is unknown or repeated."
                )
    if len(_names(result)) == len(known):
        raise ValueError(f"pattern {pattern!r} must reduce an axis: leave one out after '->'.")
    for name, length in axes_lengths.items():
        if name not in known:
            raise ValueError(f"{name}={length} must be the length of an axis in {pattern!r}.")
        check_size(name, length)
    return parts


def masked_reduce(
    x: Tensor,
    mask: Tensor,
    pattern: str,
    reduction: str,
    *,
    weights: Tensor | None = None,
    **axes_lengths: int,
) -> Tensor:
    """Reduce over named axes, so that the mask cannot line up with the wrong one.

    Args:
        x: Values.
        mask: Bool or 0/1, over any of `x`'s axes in any order. An axis may have size 1.
        pattern: "x's axes, the mask's axes -> kept axes", in einops notation.
        reduction: "sum", "mean", "var", "std", "max", "min", "median" or "logsumexp": the
            function of that name, with its defaults.
        weights: With the mask's axes. For sum, mean, var and std.
        **axes_lengths: The lengths needed to split an axis.

    Example:
        >>> x, mask = torch.tensor([[1.0, 3.0, 5.0, 99.0]]), torch.tensor([[1, 1, 1, 0]])
        >>> masked_reduce(x, mask, "b (w k), b (w k) -> b w", "mean", k=2)
        tensor([[2., 5.]])
    """
    parts = check_pattern(pattern, reduction, axes_lengths)
    if weights is not None and reduction not in _WEIGHTED:
        raise ValueError(f"weights apply to {list(_WEIGHTED)} only, got reduction {reduction!r}.")
    check_values("x", x)
    x = _rearrange("x", x, parts.x, _names(parts.x), axes_lengths)

    # With the ellipsis spelled out, every axis of x has a name.
    spelled = " ".join([f"ellipsis{i}" for i in range(x.ndim - len(_names(parts.x)) + 1)])
    names = _names(parts.x.replace("...", spelled))
    result_part = parts.result.replace("...", spelled)
    mask_part = parts.mask.replace("...", spelled)
    options = (
        {} if weights is None else {"weights": _line_up("weights", weights, mask_part, names, x)}
    )
    mask = _line_up("mask", mask, mask_part, names, x)

    kept = [name for name in names if name in _names(result_part)]
    axes = [axis for axis, name in enumerate(names) if name not in kept]
    if not axes:  # the ellipsis stands for no axes, so each entry is a slice of its own
        x, axes = x.unsqueeze(0), [0]
    reduced = _REDUCTIONS[reduction](x, mask, axes, **options)
    return einops.rearrange(reduced, f"{' '.join(kept)} -> {result_part}")


def _line_up(name: str, tensor: Tensor, part: str, names: list[str], x: Tensor) -> Tensor:
    """Give a mask or weights the axes of `x`, with size 1 for those that it lacks."""
    check_tensor(name, tensor)
    own = _names(part)
    grouped = _names(" ".join([group.split(")")[0] for group in part.split("(")[1:]]))
    lengths = {axis: x.shape[names.index(axis)] for axis in grouped}
    lined_up = _rearrange(name, tensor, part, [n if n in own else "1" for n in names], lengths)
    for axis, size, wanted in zip(names, lined_up.shape, x.shape, strict=True):
        if not (size == wanted or size == 1):
            raise ValueError(
                f"{name} of shape {list(tensor.shape)}, read as {part.strip()!r}, must match x "
                f"along {axis!r}, got {size} against {wanted}. Check the order of the names."
            )
    return lined_up


def _rearrange(
    name: str, tensor: Tensor, part: str, axes: list[str], lengths: Mapping[str, int]
) -> Tensor:
    try:
        return einops.rearrange(tensor, f"{part} -> {' '.join(axes)}", **lengths)
    except einops.EinopsError as error:
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must fit its part of the pattern, "
            f"{part.strip()!r}. {str(error).splitlines()[-1].strip()}"
        ) from error
