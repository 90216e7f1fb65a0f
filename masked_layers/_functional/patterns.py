"""Reductions whose axes are named in an einops pattern."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Literal, ParamSpec

import einops
from torch import Tensor

from .._core.checks import as_size, check_choice, check_tensor, check_values
from .notation import Layout, Part, lay_out, parse
from .order import masked_amax, masked_amin, masked_median
from .reductions import masked_mean, masked_sum
from .softmax import masked_logsumexp
from .statistics import masked_std, masked_var

Reduction = Literal["sum", "mean", "var", "std", "max", "min", "median", "logsumexp"]
Arguments = ParamSpec("Arguments")

_AXIS = "axis "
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


def check_pattern(pattern: str, reduction: str, axes_lengths: Mapping[str, int]) -> dict[str, int]:
    """Check what can be checked without tensors, and return the lengths as Python ints."""
    check_choice("reduction", reduction, _REDUCTIONS)
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a str, got {type(pattern).__name__}.")
    known = parse(pattern)[0].names
    for name, length in axes_lengths.items():
        if name not in known:
            raise ValueError(f"{name}={length} must be the length of an axis in {pattern!r}.")
    return {name: as_size(name, length) for name, length in axes_lengths.items()}


def _with_any_axis_name(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Let `x=2` be an axis' length once `x` has been given by position, as it is in einops."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        for name in ("x", "mask", "pattern", "reduction")[: len(args) if kwargs else 0]:
            if name in kwargs:
                kwargs[_AXIS + name] = kwargs.pop(name)
        return function(*args, **kwargs)

    return call


@_with_any_axis_name
def masked_reduce(
    x: Tensor,
    mask: Tensor | None,
    pattern: str,
    reduction: Reduction,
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
    named = {name.removeprefix(_AXIS): length for name, length in axes_lengths.items()}
    lengths = check_pattern(pattern, reduction, named)
    return reduce_by_pattern(x, mask, pattern, reduction, weights, lengths)


def reduce_by_pattern(
    x: Tensor,
    mask: Tensor | None,
    pattern: str,
    reduction: str,
    weights: Tensor | None,
    lengths: Mapping[str, int],
) -> Tensor:
    """`masked_reduce` with a checked pattern."""
    if weights is not None and reduction not in _WEIGHTED:
        raise ValueError(f"weights apply to {list(_WEIGHTED)} only, got reduction {reduction!r}.")
    check_values("x", x)
    layout = lay_out(pattern, x.ndim)
    if layout.x.axes != layout.flat or x.ndim != len(layout.flat):
        x = _rearrange("x", x, layout.x, layout.flat, lengths)
    options = {} if weights is None else {"weights": _line_up("weights", weights, layout, x)}
    mask, axes = None if mask is None else _line_up("mask", mask, layout, x), layout.reduced
    if not axes:  # the ellipsis stands for no axes, so each entry is a slice of its own
        x, axes = x.unsqueeze(0), (0,)
    reduced = _REDUCTIONS[reduction](x, mask, axes[0] if len(axes) == 1 else axes, **options)
    if layout.kept.axes == layout.result.axes:
        return reduced
    return _rearrange("the result", reduced, layout.kept, layout.result.axes, {})


def _line_up(name: str, tensor: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """Give a mask or weights the axes of `x`, with size 1 for those that it lacks."""
    check_tensor(name, tensor)
    part, names = layout.mask, layout.x.names
    if layout.mask_index is not None and tensor.ndim == len(part.axes):
        lined_up = tensor[layout.mask_index]
    else:
        # An axis of size 1 broadcasts along every member of its group.
        sizes = tensor.shape if tensor.ndim == len(part.axes) else [0] * len(part.axes)
        lengths = {
            member: 1 if size == 1 else x.shape[names.index(member)]
            for group, size in zip(part.axes, sizes, strict=True)
            for member in (group if len(group) > 1 else ())
        }
        wanted = tuple((axis,) if axis in part.names else () for axis in names)
        lined_up = _rearrange(name, tensor, part, wanted, lengths)
    for axis, size, length in zip(names, lined_up.shape, x.shape, strict=True):
        if not (size == length or size == 1):
            raise ValueError(
                f"{name} of shape {list(tensor.shape)}, read as {part.text!r}, must match x "
                f"along {axis!r}, got {size} against {length}. Check the order of the names."
            )
    return lined_up


def _rearrange(
    name: str,
    tensor: Tensor,
    part: Part,
    wanted: tuple[tuple[str, ...], ...],
    lengths: Mapping[str, int],
) -> Tensor:
    # The prefix keeps an axis named "tensor" or "pattern" from clashing with einops' arguments.
    def spell(axes: tuple[tuple[str, ...], ...]) -> str:
        return " ".join(["(" + " ".join([f"a_{n}" for n in group]) + ")" for group in axes])

    known = {f"a_{axis}": length for axis, length in lengths.items()}
    try:
        return einops.rearrange(tensor, f"{spell(part.axes)} -> {spell(wanted)}", **known)
    except einops.EinopsError as error:
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must fit its part of the pattern, "
            f"{part.text!r}. {str(error).splitlines()[-1].strip()}"
        ) from error
