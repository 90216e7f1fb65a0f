"""The masked form of each torch function that mixes positions, with torch's own signature."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.dtypes import cast
from .._functional import normalization, order, reductions, statistics
from . import resizing, sliding
from .flow import reduced, without_channels
from .recurrent import recur_by_function
from .spans import beside, fill
from .tags import BATCH, MOVED, Extents, Mark, Origin, Tag, UnknownMaskError
from .windows import Window, per_axis, transposed, windows_of

Result = tuple[Any, Tag]  # the tag is that of the first output


class Site(NamedTuple):
    """One call of a function whose first argument is `x`."""

    function: Callable[..., Any]
    run: Callable[[Tensor], Any]  # the call, with another first argument
    x: Tensor
    tag: Tag
    extents: Extents
    commit: Callable[[], None]  # says that the call will not run as it is

    def padded(self, axes: Sequence[int]) -> list[Mark]:
        """The marks on the axes that the function mixes. None must be lost there."""
        shape, tag = self.x.shape, self.tag
        is_known = {mark.axis for mark in tag.marks if mark.size == shape[mark.axis]}
        if tag.hidden and any(shape[axis] > 1 and axis not in is_known for axis in axes):
            raise UnknownMaskError(
                "a reshape or another operation has left no axis whose mask is known"
            )
        return tag.padded(axes)

    def mask(self, marks: Sequence[Mark]) -> Tensor:
        mask = self.tag.mask(self.x.shape, marks)
        self.commit()
        return mask

    def as_it_is(self, mixed: Sequence[int] = ()) -> Result:
        tag = self.tag
        for axis in mixed:
            tag = without_channels(tag, axis)
        return self.run(self.x), tag

    def resized(
        self, y: Tensor, mask: Tensor, marks: Sequence[Mark], is_padded: bool = True
    ) -> Result:
        """`y` with the tag that its new mask gives."""
        batch, axes = self.tag.batch(), sorted({mark.axis for mark in marks})
        assert batch is not None
        tag = self.tag._replace(marks=tuple(m for m in self.tag.marks if m.axis not in axes))
        if is_padded:
            mask = mask.expand(
                [y.shape[a] if a in (batch.axis, *axes) else -1 for a in range(y.ndim)]
            )
            mask = mask.movedim((batch.axis, *axes), tuple(range(len(axes) + 1)))
            mask = mask.unsqueeze(-1).flatten(len(axes) + 1).any(-1)
            if len(mask) != batch.size:
                mask = mask.unflatten(0, (-1, batch.size, batch.inner)).any(2).any(0)
            extent = self.extents.of(mask.reshape(batch.size, *mask.shape[1:]))
            new = [Mark(axis, y.shape[axis], extent, number) for number, axis in enumerate(axes)]
            tag = tag._replace(marks=(*tag.marks, *new))
        return y, tag._replace(origin=Origin.DATA) if tag.origin == Origin.MASKED else tag

    def window_marks(self, axes: Sequence[int]) -> list[Mark]:
        marks, batch = self.padded(axes), self.tag.batch()
        if marks and batch is not None and batch.axis in axes:
            raise UnknownMaskError("its window runs over the samples as well")
        if any(mark.size != self.x.shape[mark.axis] for mark in marks):
            raise UnknownMaskError(
                "its window runs over a padded axis that was merged with another"
            )
        return marks


def _trailing(x: Tensor, rank: int) -> range:
    return range(x.ndim - rank, x.ndim)


def _slide(
    site: Site, windows: Sequence[Window], layer: Callable[..., Any], *options: Any
) -> Result:
    if not (marks := site.window_marks(_trailing(site.x, len(windows)))):
        return site.as_it_is()
    given = site.mask(marks)
    y, mask = layer(site.run, site.x, given, windows, *options)
    if site.tag.origin == Origin.MASK:  # the model derives a mask of its own, perhaps inverted
        y = y.where(beside(mask, y), order.masked_amax(site.x, beside(~given, y), None))
    elif layer is sliding.convolve:
        y = fill(y, mask)
    return site.resized(y, mask, marks)


def _convolution(
    site: Site,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Result:
    return _convolve(site, windows_of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation))


def _transposed_convolution(
    site: Site,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Result:
    windows = windows_of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    return _convolve(site, transposed(windows, output_padding))


def _convolve(site: Site, windows: Sequence[Window]) -> Result:
    site = site._replace(tag=without_channels(site.tag, site.x.ndim - len(windows) - 1))
    is_pointwise = all(
        window[:2] == (1, 1) and not (window.before or window.after) for window in windows
    )
    return (
        site.as_it_is()
        if is_pointwise
        else _slide(site, windows, sliding.convolve, "constant", False)
    )


def _pool(site: Site, windows: Sequence[Window], is_max: bool, layer: Any, *options: Any) -> Result:
    """A window of the whole padded length, as in `max_pool1d(x, x.size(2))`, is a global pool."""
    axes = _trailing(site.x, len(windows))
    sizes = [
        1 if w.kernel == site.x.shape[a] and w.reach() == w.kernel and not w.before else None
        for a, w in zip(axes, windows, strict=True)
    ]
    is_global = all(size or w[:2] == (1, 1) for size, w in zip(sizes, windows, strict=True))
    return (
        _adaptive(is_max, len(sizes), site, sizes)
        if is_global
        else _slide(site, windows, layer, *options)
    )


def _max_pool(
    rank: int,
    site: Site,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Result:
    windows = windows_of(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(site, windows, True, sliding.max_pool)


def _average_pool(
    rank: int,
    site: Site,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    windows = windows_of(rank, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override:
        return _slide(site, windows, sliding.convolve, "constant", False)
    return _pool(site, windows, False, sliding.average_pool, count_include_pad)


def _power_pool(
    rank: int,
    site: Site,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Result:
    if ceil_mode:
        return _refuse(site)
    return _slide(
        site, windows_of(rank, kernel_size, stride, 0), sliding.convolve, "constant", False
    )


def _adaptive(
    is_max: bool, rank: int, site: Site, output_size: Any, return_indices: bool = False
) -> Result:
    x, sizes = site.x, per_axis(output_size, rank)
    changed = {
        a: size for a, size in zip(_trailing(x, rank), sizes, strict=True) if size is not None
    }
    marks = (
        site.padded(list(changed))
        if {*changed.values()} == {1}
        else site.window_marks(list(changed))
    )
    if not marks:
        return site.as_it_is()
    y, mask = resizing.adaptive_pool(x, site.mask(marks), sizes, is_max)
    has_holes = not torch.equal(
        mask, mask.flatten(1).any(1).view(-1, *[1] * (x.ndim - 1)).expand_as(mask)
    )
    return site.resized(y, mask, marks, is_padded=has_holes)


def _pad(
    site: Site, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Result:
    x = site.x
    axes = [x.ndim - 1 - i for i in range(len(pad) // 2) if pad[2 * i] or pad[2 * i + 1]]
    try:
        marks = site.window_marks(axes)
        mask = site.tag.mask(x.shape, marks) if marks else None
    except UnknownMaskError:
        if mode != "constant":
            raise
        # Attention pads to rearrange, which is harmless. A layer that needs the mask will ask.
        y = site.run(x)
        others = [mark for mark in site.tag.marks if mark.axis not in axes]
        moved = [Mark(a, y.shape[a], MOVED) for a in {m.axis for m in site.tag.padded(axes)}]
        return y, site.tag._replace(marks=(*others, *moved))
    if mask is None:
        return site.as_it_is([mark.axis for mark in site.tag.marks if mark.axis in axes])
    y, mask = resizing.pad(x, mask, [int(amount) for amount in pad], mode, value)
    if site.tag.origin == Origin.MASK:
        y = site.run(x)
    else:
        site.commit()
    return site.resized(y, mask, marks)


def _unfold(site: Site, *_: Any, **__: Any) -> Result | None:
    """The windows of a convolution by hand. Where they then lie is not followed."""
    if site.function is not F.unfold or not (marks := site.window_marks(_trailing(site.x, 2))):
        return None
    batch = tuple(mark for mark in site.tag.marks if mark.what == BATCH)
    return site.run(fill(site.x, site.mask(marks))), Tag(batch, (Mark(0, 0, MOVED),))


def _interpolate(
    site: Site,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Result:
    x = site.x
    if not (marks := site.window_marks(range(2, x.ndim))):
        return site.as_it_is()
    factors = resizing.upsampling_factors(
        x.ndim - 2, scale_factor, mode, align_corners or antialias
    )
    if site.tag.origin == Origin.MASK:
        return site.run(x), Tag(origin=Origin.MASK)
    if not factors:
        raise UnknownMaskError(
            "it interpolates to a size, and not by a whole scale_factor without align_corners, so "
            "each sample's new length is unknown"
        )
    y, mask = resizing.upsample(site.run, x, site.mask(marks), factors)
    return site.resized(fill(y, mask), mask, marks)


def _normalise(
    site: Site, mixed: Sequence[int], layer: Callable[[Tensor, Tensor], Tensor]
) -> Result:
    site = site._replace(tag=without_channels(site.tag, 1))
    if not site.padded(mixed):
        return site.as_it_is()
    mask = site.mask(site.tag.padded(range(site.x.ndim)))
    return layer(site.x, beside(mask, site.x)), site.tag


def _batch_norm(
    site: Site,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *_: Any,
) -> Result:
    if not training:  # it mixes nothing
        return site.as_it_is([1])

    def layer(x: Tensor, mask: Tensor) -> Tensor:
        y, statistics = normalization.batch_norm(x, mask, (weight, bias), eps)
        if running_mean is not None:
            normalization.track((running_mean, running_var), statistics, momentum)
        return y

    return _normalise(site, [0, *range(2, site.x.ndim)], layer)


def _instance_norm(
    site: Site,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    if not use_input_stats:
        return site.as_it_is([1])
    running = None if running_mean is None else (running_mean, running_var)
    layer = partial(
        normalization.instance_norm,
        affine=(weight, bias),
        eps=eps,
        running=running,
        momentum=momentum,
    )
    return _normalise(site, range(2, site.x.ndim), layer)


def _group_norm(
    site: Site, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Result:
    layer = partial(normalization.group_norm, groups=num_groups, affine=(weight, bias), eps=eps)
    return _normalise(site, range(2, site.x.ndim), layer)


def _layer_norm(
    site: Site,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Result | None:
    axes = tuple(_trailing(site.x, len(normalized_shape)))
    if not (marks := [mark for mark in site.tag.padded(axes) if not mark.is_guess]):
        return None
    mask = beside(site.mask(marks), site.x)
    y = statistics.masked_standardize(site.x, mask, axes, correction=0, eps=eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, site.tag


def _recur(site: Site, state: Any, *options: Any) -> Result | None:
    x = site.x
    if x.ndim != 3:  # packed already
        return None
    batch_first = options[-1]
    site = site._replace(tag=without_channels(site.tag, 2))
    if not site.padded([int(batch_first)]):
        return site.as_it_is()
    mask = site.mask(site.tag.padded([0, 1])).expand(*x.shape[:2], 1).squeeze(2)
    if not batch_first:
        x, mask = x.transpose(0, 1), mask.T
    y, *states = recur_by_function(site.function, x, mask, state, *options[:-1])
    return (y if batch_first else y.transpose(0, 1), *states), site.tag


def _reduce(
    masked: Callable[..., Tensor],
    site: Site,
    dim: Any = None,
    keepdim: bool = False,
    **options: Any,
) -> Result | None:
    """A pool by another name, unless the model has just applied its mask itself."""
    x, dtype = site.x, options.pop("dtype", None)
    dim, keepdim = options.pop("axis", dim), options.pop("keepdims", keepdim)
    if dim is None or isinstance(dim, (bool, Tensor)) or "out" in options or "other" in options:
        return None
    axes = [axis % max(x.ndim, 1) for axis in per_axis(dim, 1)]
    marks = site.tag.padded(axes)
    if site.tag.origin != Origin.DATA or not x.is_floating_point() or not marks:
        return None
    if any(mark.is_guess or isinstance(mark.what, str) for mark in marks) or not site.tag.batch():
        return None
    mask = beside(site.mask(marks), x)
    y = masked(cast(x, dtype or x.dtype), mask, axes, keepdim, **options)
    return y, reduced(site.tag, x, y if isinstance(y, Tensor) else y[0], axes)


def _spread(
    masked: Callable[..., Tensor],
    site: Site,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    **options: Any,
) -> Result | None:
    correction = options.pop("correction", None)
    options["correction"] = int(unbiased) if correction is None else correction
    return _reduce(masked, site, dim, keepdim, **options)


def _extreme(largest: bool, x: Tensor, mask: Tensor, axes: list[int], keepdim: bool) -> Any:
    filled = fill(x, mask, -torch.inf if largest else torch.inf)
    found = (filled.max if largest else filled.min)(axes[0], keepdim)
    return type(found)((fill(found.values, mask.any(axes[0], keepdim)), found.indices))


def _refuse(site: Site, *_: Any, **__: Any) -> Result:
    if site.padded(range(2, site.x.ndim)):
        raise UnknownMaskError(f"{site.function.__name__} has no masked form with these options")
    return site.run(site.x), Tag(tuple(m for m in site.tag.marks if m.what == BATCH))


# The layers, whose input must be known. Anything else is masked only if its input is.
LAYERS: dict[str, Callable[..., Result | None]] = {
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "batch_norm_stats": _refuse,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recur),
}
for _rank in (1, 2, 3):
    LAYERS |= {
        f"conv{_rank}d": _convolution,
        f"conv_transpose{_rank}d": _transposed_convolution,
        f"max_pool{_rank}d": partial(_max_pool, _rank),
        f"avg_pool{_rank}d": partial(_average_pool, _rank),
        f"lp_pool{_rank}d": partial(_power_pool, _rank),
        f"adaptive_avg_pool{_rank}d": partial(_adaptive, False, _rank),
        f"adaptive_max_pool{_rank}d": partial(_adaptive, True, _rank),
        f"max_pool{_rank}d_with_indices": _refuse,
        f"adaptive_max_pool{_rank}d_with_indices": _refuse,
        f"fractional_max_pool{_rank}d": _refuse,
        f"fractional_max_pool{_rank}d_with_indices": _refuse,
    }
MASKED_FORMS: dict[str, Callable[..., Result | None]] = LAYERS | {
    "pad": _pad,
    "unfold": _unfold,
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "sum": partial(_reduce, reductions.masked_sum),
    "mean": partial(_reduce, partial(reductions.masked_mean, eps=0)),
    "amax": partial(_reduce, order.masked_amax),
    "amin": partial(_reduce, order.masked_amin),
    "max": partial(_reduce, partial(_extreme, True)),
    "min": partial(_reduce, partial(_extreme, False)),
    "var": partial(_spread, statistics.masked_var),
    "std": partial(_spread, statistics.masked_std),
}
# torch's own forms of these take the weight and bias before the running statistics, unlike F's.
REORDERED: dict[Any, Callable[..., Tensor]] = {
    torch.batch_norm: F.batch_norm,
    torch.instance_norm: F.instance_norm,
}
