"""Convolutions and pools. The stock operation runs once, on samples placed so that it is right."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._core.alignment import as_bool
from ..._core.checks import as_size, check_flag, check_values
from ..._core.dtypes import cast, work_dtype, worst_value
from ..._core.runtime import is_compiling
from .spans import (
    Span,
    beside,
    between,
    fill,
    find_holes,
    find_spans,
    positions,
    shortest,
    source_of,
    starts_at_zero,
    take,
)
from .windows import Sizes, Window, per_axis, windows_of

Run = Callable[[Tensor], Tensor]


class _Axis(NamedTuple):
    axis: int
    window: Window
    own: Span  # each sample in the placed input
    source: Tensor | None  # where each placed position comes from, if samples had to move
    skipped: int  # outputs before the first that is kept
    outputs: int


class Placement:
    """Where samples must lie for windows over the trailing axes, and what comes out.

    A sample that is padded on the left only stays so. Any other keeps its start over the stride.
    `within` gives the samples' extents, where a hole may lie at an end.
    """

    def __init__(
        self,
        mask: Tensor,
        shape: Sequence[int],
        windows: Sequence[Window],
        mode: str = "constant",
        within: Tensor | None = None,
    ) -> None:
        axes = range(len(shape) - len(windows), len(shape))
        spans = find_spans(mask if within is None else within, shape, axes)
        self.windows = dict(zip(axes, windows, strict=True))
        self.axes: list[_Axis] = []
        self.included, self.holes = (
            mask,
            find_holes(mask, spans) if within is None else within & ~mask,
        )
        exists = [
            self._place(axis, shape[axis], self.windows[axis], span, mode)
            for axis, span in spans.items()
        ]
        self.mask = exists[0] if exists else mask
        for other in exists[1:]:
            self.mask = self.mask & other
        if self.holes is not None:
            self.mask = self.mask & (
                (self.count(self.included) > 0) | (self.count(self.holes) == 0)
            )

    def _place(self, axis: int, size: int, window: Window, span: Span, mode: str) -> Tensor:
        """Plan one axis, and return which outputs along it exist in the unpadded run."""
        (start, length), stride = span, window.stride
        larger: Any = (
            max if torch.compiler.is_dynamo_compiling() else torch.sym_max
        )  # for torch 2.6
        outputs = larger(window.outputs(size), 0)
        is_long_enough = length >= shortest(mode, window.before, window.after)
        own_outputs = torch.where(is_long_enough, window.outputs(length).clamp_min(0), 0)
        spare = outputs - own_outputs
        if window.is_transposed:
            first = start * stride
        else:
            is_left_padded = (start > 0) & (start + length == size)
            first = torch.where(is_left_padded, spare, (start // stride).minimum(spare))

        before, after = (0, 0) if mode == "constant" else (window.before, window.after)
        is_in_step = stride == 1 or window.is_transposed or starts_at_zero(span)
        source, skipped = None, (before + stride - 1) // stride
        if before or after or not is_in_step:
            start = (first + skipped) * stride
            offset = positions(size + (skipped + 1) * stride - 1 + after, axis, start) - start
            source = source_of(offset, span, mode)
            is_own = (offset >= -before) & (offset < length + after)
            self.included = take(self.included, axis, source) & is_own
            self.holes = None if self.holes is None else take(self.holes, axis, source) & is_own
        self.axes.append(_Axis(axis, window, Span(start, length), source, skipped, outputs))
        return between(first, own_outputs, outputs, axis)

    def count(self, flags: Tensor) -> Tensor:
        """How many of the placed `flags` each output's window holds."""
        for axis, window, _, _, skipped, outputs in self.axes:
            flags = window.count_in(flags, axis, skipped, outputs)
        return flags

    def run(self, run: Run, x: Tensor, filler: float, is_clean: bool = False) -> Tensor:
        """The stock operation's outputs. Excluded ones hold anything."""
        for axis, _, _, source, _, _ in self.axes:
            if source is not None:
                x, is_clean = take(x, axis, source), False
        y = run(x if is_clean else fill(x, self.included, filler))
        for axis, _, _, source, skipped, outputs in self.axes:
            if source is not None and is_compiling():  # no shape guard can prove that the cut fits
                y = y.index_select(axis, torch.arange(outputs, device=y.device) + skipped)
            elif source is not None:
                y = y.narrow(axis, skipped, outputs)
        return y


def _lengthened(
    layer: Callable[..., tuple[Tensor, Tensor]],
) -> Callable[..., tuple[Tensor, Tensor]]:
    """torch refuses a batch in which every sample is too short, so add padding and cut it again."""

    def run_on_any_length(
        run: Run,
        x: Tensor,
        mask: Tensor,
        windows: Sequence[Window],
        *options: Any,
        within: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        short: list[int] = []
        for axis, window in enumerate(windows, x.ndim - len(windows)):
            size = x.shape[axis]
            if mask.shape[axis] == size and (size == 0 or window.outputs(size) < 1):
                amounts = [0, 0] * (x.ndim - 1 - axis) + [0, window.reach() + 2 * window.before + 1]
                x, mask, short = F.pad(x, amounts), F.pad(mask, amounts), [*short, axis]
        y, mask = layer(run, x, mask, windows, *options, None if short else within)
        for axis in short:
            y, mask = y.narrow(axis, 0, 0), mask.narrow(axis, 0, 0)
        return y, mask

    return run_on_any_length


@_lengthened
def convolve(
    run: Run,
    x: Tensor,
    mask: Tensor,
    windows: Sequence[Window],
    mode: str,
    is_clean: bool,
    within: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """A convolution, which reads holes as zero. Excluded outputs hold finite garbage.

    `is_clean` says that `x` is 0 where excluded.
    """
    placement = Placement(mask, x.shape, windows, mode, within)
    return placement.run(run, x, 0, is_clean), placement.mask


@_lengthened
def max_pool(
    run: Run, x: Tensor, mask: Tensor, windows: Sequence[Window], within: Tensor | None
) -> tuple[Tensor, Tensor]:
    placement = Placement(mask, x.shape, windows, within=within)
    return fill(placement.run(run, x, worst_value(x.dtype, True)), placement.mask), placement.mask


@_lengthened
def average_pool(
    run: Run,
    x: Tensor,
    mask: Tensor,
    windows: Sequence[Window],
    counts_padding: bool,
    within: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The stock average, with its divisor exchanged for the unpadded run's less the holes."""
    placement = Placement(mask, x.shape, windows, within=within)
    y = placement.run(run, x, 0)
    used = wanted = interior = torch.ones((), dtype=torch.int64, device=mask.device)
    planned = {plan.axis: plan for plan in placement.axes}
    for axis, window in placement.windows.items():
        low = positions(y.shape[axis], axis, mask) * window.stride - window.before
        size = placement.included.shape[axis] if axis in planned else x.shape[axis]
        start, length = planned[axis].own if axis in planned else (0, size)
        margin = window.before if counts_padding else 0
        used = used * _overlap(low, window.kernel, -margin, size + margin)
        wanted = wanted * _overlap(low, window.kernel, start - margin, start + length + margin)
        if axis not in planned:
            interior = interior * _overlap(low, window.kernel, 0, size)
    if placement.holes is not None:
        wanted = wanted - placement.count(placement.holes) * interior
    factor = beside(used.to(work_dtype(y)) / wanted.clamp_min(1), y)
    return fill(cast(y * factor, y.dtype), placement.mask), placement.mask


def _overlap(low: Tensor, kernel: int, start: Any, stop: Any) -> Tensor:
    return (kernel - (start - low).clamp_min(0) - (low + kernel - stop).clamp_min(0)).clamp_min(0)


@overload
def window_mask(
    mask: Tensor,
    kernel_size: Sizes,
    stride: Sizes = ...,
    padding: Sizes | str = ...,
    dilation: Sizes = ...,
    *,
    ceil_mode: bool = ...,
) -> Tensor: ...
@overload
def window_mask(
    mask: None,
    kernel_size: Sizes,
    stride: Sizes = ...,
    padding: Sizes | str = ...,
    dilation: Sizes = ...,
    *,
    ceil_mode: bool = ...,
) -> None: ...
def window_mask(
    mask: Tensor | None,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor | None:
    """The mask after a convolution or a pool, as `MaskedSequential` returns it.

    An output is included if it exists when the sample runs alone, unless its window holds a hole
    and nothing included. Slicing the mask by the stride gives other lengths.

    Args:
        mask: `[N, *]`, with one axis for each of the window's. None gives None.
        kernel_size, stride, padding, dilation, ceil_mode: As in torch's layers: a number, or one
            for each axis. `padding` may be "same" or "valid". A pool's stride must be given.

    Example:
        >>> once = window_mask(lengths_to_mask([40, 21]), 3, stride=2)
        >>> window_mask(once, 3, stride=2).sum(1)
        tensor([9, 4])
    """
    if mask is None:
        return None
    check_values("mask", mask, min_rank=2)
    check_flag("ceil_mode", ceil_mode)
    rank = mask.ndim - 1
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
    for name, sizes in given.items():
        if len(per_axis(sizes, rank)) != rank:
            raise ValueError(
                f"{name} must be a number or {rank} of them for a mask of shape "
                f"{list(mask.shape)}, got {sizes}."
            )
        if not (name == "padding" and sizes in ("same", "valid")):
            for size in per_axis(sizes, rank):
                as_size(name, size, least=0 if name == "padding" else 1)
    if padding == "same" and per_axis(stride, rank) != [1] * rank:
        raise ValueError(f'padding="same" needs a stride of 1, as in torch, got {stride}.')
    windows = windows_of(rank, kernel_size, stride, padding, dilation, ceil_mode)
    if 0 in mask.shape[1:]:
        return as_bool(mask)
    return Placement(as_bool(mask), mask.shape, windows).mask
