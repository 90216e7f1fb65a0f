"""Convolutions, pools and interpolation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._functional.order import masked_amax
from ...sliding import placement, resizing
from ...sliding.spans import beside, find_spans
from ...sliding.windows import Window, per_axis, transposed, windows_of
from ..call import Call, fill, trailing
from ..layout import ApartError, Layout, Lengths, MixingError, UnsureError, compressed
from ..registry import rule, taking_sizes
from ..skipping import convolve_by_length


def _each_rank(pattern: str) -> str:
    return " ".join(pattern.format(rank) for rank in (1, 2, 3))


def _rank(function: Any) -> int:
    return int(next(letter for letter in function.__name__ if letter.isdigit()))


def _spatial(f: Any, x: Tensor) -> Tensor:
    """With as many axes after the channels as the function takes."""
    return x[(..., *[None] * (_rank(f) - 1))].expand(*x.shape, *[3] * (_rank(f) - 1))


def _kernel(x: Tensor, rank: int = 1) -> Tensor:
    return torch.arange(16.0 * 3**rank).sin().view(4, 4, *[3] * rank).to(x)


def _padded_axes(call: Call, x: Tensor, axes: Sequence[int]) -> dict[int, Lengths]:
    layout = call.layout(x)
    if layout.has_batch_in(axes) and layout.padded():
        raise MixingError("its window runs over the samples as well", loses=True)
    return {axis: own for axis in axes if (own := layout.lengths(axis, x.shape)) is not None}


def _after(
    layout: Layout, held: dict[int, Lengths], windows: Sequence[Window], y: Tensor
) -> Layout:
    for axis, window in zip(trailing(y, len(windows)), windows, strict=True):
        if (old := held.get(axis)) is not None:
            each = [window.outputs(length) if length else 0 for length in old.each]
            steps = {"scale" if window.is_transposed else "stride": window.stride}
            layout = layout.replaced(axis, old.resized(each, y.shape[axis], **steps))
    return layout._replace(present=None)


def _extents(layout: Layout, x: Tensor, axes: Sequence[int]) -> Tensor:
    return layout._replace(present=None).included(x.shape, layout.padded(axes))


def _check_no_hole_at_an_end(layout: Layout, x: Tensor, axes: Sequence[int]) -> None:
    if layout.present is not None:
        masks = _extents(layout, x, axes), layout.included(x.shape, layout.padded(axes))
        whole, own = (find_spans(mask, x.shape, axes) for mask in masks)
        if any(((own[a].length != whole[a].length) & (own[a].length > 0)).any() for a in whole):
            raise UnsureError("a sample has a hole at its end")


def _with_holes(layout: Layout, y: Tensor, mask: Tensor) -> Layout:
    return layout._replace(present=compressed(mask | ~layout.included(y.shape, layout.padded())))


def _slide(
    call: Call, x: Tensor, windows: Sequence[Window], layer: Callable[..., Any], *options: Any
) -> Any:
    axes, layout = trailing(x, len(windows)), call.layout(x)
    held = _padded_axes(call, x, axes)
    if not held:
        return call.give(call.run(x), layout.without(axes, x.ndim))
    call.check_backward_follows()
    given = layout.included(x.shape, layout.padded(axes))
    within = None if layout.present is None else _extents(layout, x, axes)
    y, mask = layer(call.run, x, given, windows, *options, within=within)
    if layout.is_mask:  # the model derives a mask of its own, perhaps an inverted one
        y = y.where(beside(mask, y), masked_amax(x, beside(~given, y), None))
    elif layer is placement.convolve:
        y = fill(y, mask)
    result = _after(layout, held, windows, y)
    return call.give(y, result if layout.present is None else _with_holes(result, y, mask))


def _convolve(call: Call, x: Tensor, weight: Tensor, windows: Sequence[Window]) -> Any:
    if call.layout(weight).factors:
        raise ApartError("its weight is a batch, or has a padded axis", loses=True)
    channels, axes = x.ndim - len(windows) - 1, trailing(x, len(windows))
    call.mixes(x, [channels])
    layout = call.layout(x)
    if layout.padded([channels]):  # gaps in single channels read as zero, as holes do
        layout = layout.without([channels], x.ndim)
        x = call.give(call.filled(x, [channels]).view_as(x), layout)
    held = _padded_axes(call, x, axes)
    if not held or layout.present is not None or layout.is_mask:
        return _slide(call, x, windows, placement.convolve, "constant", False)
    if (y := convolve_by_length(call, x, weight, windows)) is not None:
        return call.give(y, _after(layout, held, windows, y))
    if all(w[:2] == (1, 1) and not (w.before or w.after) for w in windows):
        return call.give(call.run(x), layout)
    if any(window.outputs(x.shape[axis]) < 1 for axis, window in zip(axes, windows, strict=True)):
        return _slide(call, x, windows, placement.convolve, "constant", False)
    # Without padding of its own, no window of a sample reaches beyond the sample.
    reads_beyond = any(window.after or window.is_transposed for window in windows)
    y = call.run(call.filled(x, axes) if reads_beyond else x)
    call.give(y, _after(layout, held, windows, y))
    return call.give(call.filled(y, axes), call.layout(y))


@rule(
    _each_rank("conv{}d"),
    lambda f, x: f(_spatial(f, x), _kernel(x, _rank(f)), None, 2, 1),
)
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    return _convolve(
        call, x, weight, windows_of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    )


@rule(
    _each_rank("conv_transpose{}d"),
    lambda f, x: f(_spatial(f, x), _kernel(x, _rank(f)), None, 2, 1),
)
def transposed_convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    windows = windows_of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    return _convolve(call, x, weight, transposed(windows, output_padding))


@rule(
    "torch.convolution",
    lambda f, x: f(x, _kernel(x), None, [1], [1], [1], False, [0], 1),
)
def any_convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if transposed:
        return transposed_convolution(
            call, x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return convolution(call, x, weight, bias, stride, padding, dilation)


def _pool(
    call: Call, x: Tensor, windows: Sequence[Window], is_max: bool, layer: Any, *options: Any
) -> Any:
    """A window of the whole padded length, as in `max_pool1d(x, x.size(2))`, is a global pool."""
    sizes, layout = [], call.layout(x)
    for axis, window in zip(trailing(x, len(windows)), windows, strict=True):
        is_whole = window.kernel == x.shape[axis] == window.reach() and not window.before
        lengths = layout.lengths(axis, x.shape)
        if call.varies(window.kernel):
            is_whole = is_whole and lengths is not None and call.each(window.kernel) == lengths.each
        sizes.append(1 if is_whole else None)
    if all(size or window[:2] == (1, 1) for size, window in zip(sizes, windows, strict=True)):
        return _adapt(call, x, sizes, is_max)
    if any(call.varies(number) for window in windows for number in window):
        raise ApartError("its window is made of a padded size", loses=True)
    return _slide(call, x, windows, layer, *options)


def _pooling(f: Any, x: Tensor) -> Any:
    x = _spatial(f, x)
    return f(x, 3, 2, 1, ceil_mode=True), f(x, x.shape[2:])


@rule(_each_rank("max_pool{}d"), _pooling)
@taking_sizes
def max_pool(
    call: Call,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    windows = windows_of(_rank(call.function), kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(call, x, windows, True, placement.max_pool)


@rule(_each_rank("avg_pool{}d"), _pooling)
@taking_sizes
def average_pool(
    call: Call,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    windows = windows_of(_rank(call.function), kernel_size, stride, padding, 1, ceil_mode)
    if not divisor_override:
        return _pool(call, x, windows, False, placement.average_pool, count_include_pad)
    if any(call.varies(number) for number in (divisor_override, *(w.kernel for w in windows))):
        raise ApartError("its window is made of a padded size", loses=True)
    return _slide(call, x, windows, placement.convolve, "constant", False)


@rule(_each_rank("lp_pool{}d"), lambda f, x: f(_spatial(f, x), 2, 3, 2))
def power_pool(
    call: Call,
    x: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Any:
    if ceil_mode:
        raise ApartError("its last window may overhang", loses=True)
    windows = windows_of(_rank(call.function), kernel_size, stride, 0)
    return _slide(call, x, windows, placement.convolve, "constant", False)


def _adapt(call: Call, x: Tensor, sizes: Sequence[int | None], is_max: bool) -> Any:
    layout = call.layout(x)
    axes = [axis for axis, size in zip(trailing(x, len(sizes)), sizes, strict=True) if size]
    if any(size not in (None, 1) for size in sizes):
        _padded_axes(call, x, axes)
        _check_no_hole_at_an_end(layout, x, axes)
    result = layout._replace(present=None).without(axes, x.ndim)
    if (mask := call.mask(x, axes)) is None:
        return call.give(call.run(), layout.without(axes, x.ndim))
    y, mask = resizing.adaptive_pool(x, mask, sizes, is_max)
    is_holed = layout.present is not None and result.padded()
    return call.give(y, _with_holes(result, y, mask) if is_holed else result)


@rule(
    _each_rank("adaptive_avg_pool{0}d adaptive_max_pool{0}d").replace(
        "adaptive_max", "F.adaptive_max"
    ),
    lambda f, x: f(_spatial(f, x), 3),
)
def adaptive_pool(call: Call, x: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    return _adapt(call, x, per_axis(output_size, _rank(call.function)), "max" in call.name)


@rule(_each_rank("F.max_pool{}d_with_indices"), lambda f, x: f(_spatial(f, x), 2))
@rule(
    _each_rank("F.adaptive_max_pool{}d_with_indices"),
    lambda f, x: f(_spatial(f, x), 2),
)
def pool_with_indices(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    raise ApartError("its indices count the padding", loses=True)


@rule(
    "F.fractional_max_pool2d F.fractional_max_pool2d_with_indices",
    lambda f, x: f(x[..., None], (2, 1), (2, 1), _random_samples=x.new_full((len(x), 4, 2), 0.5)),
)
@rule(
    "F.fractional_max_pool3d F.fractional_max_pool3d_with_indices",
    lambda f, x: f(_spatial(f, x), 2, 1, _random_samples=x.new_full((len(x), 4, 3), 0.5)),
)
def fractional_pool(call: Call, *_: Any, **__: Any) -> Any:
    raise ApartError("its windows depend on the length", loses=True)


def _resizing(f: Any, x: Tensor) -> Any:
    to_a_size = f(x[..., ::2], size=x.shape[2], mode="linear", align_corners=True)
    return f(x, scale_factor=2, mode="linear"), to_a_size + x, f(x, size=5), f(x, scale_factor=0.7)


@rule("F.interpolate", _resizing)
def interpolate(
    call: Call,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Any:
    axes, layout = range(2, x.ndim), call.layout(x)
    if not (held := _padded_axes(call, x, axes)):
        return call.give(call.run(), layout.without(axes, x.ndim))
    factors = resizing.upsampling_factors(len(axes), scale_factor, mode, align_corners or antialias)
    if not factors:
        raise ApartError("it interpolates to a size, or by a fraction", loses=True)
    call.check_backward_follows()
    _check_no_hole_at_an_end(layout, x, axes)
    y, mask = resizing.upsample(call.run, x, layout.included(x.shape, layout.padded(axes)), factors)
    result = layout._replace(present=None)
    for axis, old in held.items():
        factor = factors[axis - 2]
        result = result.replaced(
            axis, old.resized([n * factor for n in old.each], y.shape[axis], scale=factor)
        )
    y = y.where(beside(mask, y), call.run()) if layout.is_mask else fill(y, mask)
    return call.give(y, result if layout.present is None else _with_holes(result, y, mask))


@rule("Tensor.unfold", lambda f, x: (f(x, 2, 3, 2).mean(2), f(x, 1, 2, 1)), moves=True)
def unfold(call: Call, x: Tensor, dimension: int, size: int, step: int) -> Any:
    axis, y = dimension % x.ndim, call.run()
    layout, old = (
        call.layout(x).moved(range(x.ndim), y.ndim),
        _padded_axes(call, x, [axis]).get(axis),
    )
    each = [(length - size) // step + 1 for length in old.each] if old else []
    return call.give(
        y, layout.replaced(axis, old and old.resized(each, y.shape[axis], stride=step))
    )
