"""Pools, resampling and spectra, each at the sample's own ends."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._core.dtypes import worst_value
from ...sliding.windows import Window, per_axis
from ..registry import is_one, is_ragged, rewrite
from ..rules.windows import pool_windows
from ..traced import slot_of
from .making import scalar
from .moving import steps, unfold

aten = torch.ops.aten


def _overhang(window: Window) -> int:
    """How far the last window may reach beyond the input."""
    return (
        min(window.after + window.stride - 1, window.reach() - 1)
        if window.ceil_mode
        else window.after
    )


def _padded(x: Tensor, windows: Sequence[Window], value: float) -> Tensor:
    return F.pad(x, [n for w in reversed(windows) for n in (w.before, _overhang(w))], value=value)


def _is_inside(x: Tensor, windows: Sequence[Window]) -> bool:
    """Whether no window reaches beyond the end of a padded axis."""
    return not any(is_ragged(n) and _overhang(w) for w, n in zip(windows, x.shape[2:], strict=True))


def _are_huge(x: Tensor, windows: Sequence[Window]) -> bool:
    """Whether padding would multiply the input, as for a global pool with `ceil_mode`."""
    sizes = zip(windows, slot_of(x).example[2:], strict=True)
    return any(_overhang(w) > 2 * size for w, size in sizes) and all(
        w.dilation == 1 for w in windows
    )


def _within(x: Tensor, windows: Sequence[Window]) -> list[tuple[Tensor, Tensor]]:
    """For `_pool_by`, with no window wider than the input."""
    places = []
    for w, size in zip(windows, x.shape[2:], strict=True):
        low = steps(w.outputs(size), x, 1) * w.stride - w.before
        own = low.clamp_min(0) + steps(torch.sym_min(size, w.kernel), x)
        places.append((own, (own < low + w.kernel) & (own < size)))
    return places


def _max_pool(rank: int, x: Tensor, *options: Any) -> Any:
    pool, windows = getattr(F, f"max_pool{rank}d"), pool_windows(rank, "max", options)
    if x.ndim == rank + 1:
        return pool(x[None], *options)[0]
    if _is_inside(x, windows):
        return NotImplemented
    if _are_huge(x, windows):
        return _pool_by(x, _within(x, windows), True)[0]
    return pool(_padded(x, windows, worst_value(x.dtype, True)), *options[:2], 0, options[3])


def _average_pool(rank: int, x: Tensor, *options: Any) -> Any:
    pool, windows = getattr(F, f"avg_pool{rank}d"), pool_windows(rank, "avg", options)
    if x.ndim == rank + 1:
        return pool(x[None], *options)[0]
    if _is_inside(x, windows):
        return NotImplemented
    counts_padding, divisor = (*options[4:], None)[:2]
    work = torch.promote_types(x.dtype, torch.float32)
    count: Any = 1
    if _are_huge(x, windows):
        y, volume = _pool_by(x, places := _within(x, windows), False), scalar(1, x.device, work)
        for axis, (_, is_inside) in enumerate(places, 2):
            volume = volume * is_inside.sum(1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    else:
        y = pool(_padded(x, windows, 0), *options[:2])
        if divisor is None and counts_padding and not options[3]:
            return y
        volume = scalar(math.prod(w.kernel for w in windows), x.device, work)
    for axis, window in enumerate(windows, 2):
        margin = window.before if counts_padding else 0
        low = steps(y.shape[axis], x, x.ndim - 1 - axis) * window.stride - window.before
        count = count * (
            (low + window.kernel).clamp_max(x.shape[axis] + margin) - low.clamp_min(-margin)
        )
    return (y * (volume / (count if divisor is None else divisor))).to(x.dtype)


def _pool_by(x: Tensor, places: Sequence[tuple[Tensor, Tensor]], is_max: bool) -> Any:
    """Along each trailing axis, by `[outputs, window]` positions and whether they count."""
    first, indices, stride, dtype = x.ndim - len(places), None, 1, x.dtype
    for axis, (own, is_inside) in reversed(list(enumerate(places, first))):
        size, after = x.shape[axis], [1] * (x.ndim - 1 - axis)
        own = own.clamp(0, size - 1)
        where: Any = (*[slice(None)] * axis, own)
        is_inside = is_inside.reshape([*is_inside.shape, *after])
        if not is_max:
            work = torch.promote_types(dtype, torch.float32)
            x = x[where].where(is_inside, 0).sum(axis + 1, dtype=work) / is_inside.sum(1)
            continue
        found = own.reshape([*own.shape, *after]) * stride + (
            0 if indices is None else indices[where]
        )
        windows = x[where].masked_fill(~is_inside, worst_value(x.dtype, True))
        x, best = windows.max(axis + 1)
        indices = found.expand(windows.shape).gather(axis + 1, best.unsqueeze(axis + 1))
        indices, stride = indices.squeeze(axis + 1), stride * size
    return (x, indices) if is_max else x.to(dtype)


def _max_pool_with_indices(rank: int, x: Tensor, *options: Any) -> Any:
    places = []
    for w, size in zip(pool_windows(rank, "max", options), x.shape[-rank:], strict=True):
        own = steps(w.outputs(size), x, 1) * w.stride - w.before + steps(w.kernel, x) * w.dilation
        places.append((own, (own >= 0) & (own < size)))
    return _pool_by(x, places, True)


def _adaptive_pool(rank: int, is_max: bool, x: Tensor, counts: Sequence[Any]) -> Any:
    counts, places = per_axis(counts, rank), []
    if all(map(is_one, counts)) and not is_max:
        return x.mean(list(range(-rank, 0)), True)
    for count, size in zip(counts, x.shape[-rank:], strict=True):
        number = steps(count, x, 1)
        own = number * size // count + steps(size if is_one(count) else size // count + 2, x)
        places.append((own, own * count < (number + 1) * size))
    return _pool_by(x, places, is_max)


for _rank in (1, 2, 3):
    rewrite(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rewrite(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    rewrite(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rewrite(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, _rank, True))
    rewrite(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(
        partial(_adaptive_pool, _rank, False)
    )


def _cubic(distance: Tensor) -> Tensor:
    near = (1.25 * distance - 2.25) * distance * distance + 1
    return near.where(distance <= 1, ((3.75 - 0.75 * distance) * distance - 6) * distance + 3)


def _resample(x: Tensor, axis: int, count: Any, factor: Any, mode: str, is_aligned: bool) -> Tensor:
    """In the precision of torch's kernels, on which the choice of a nearest position depends."""
    size, work = x.shape[axis], torch.promote_types(x.dtype, torch.float32)
    work = torch.float32 if mode.startswith("nearest") else work
    places = steps(count, x).to(work)
    if is_aligned:
        places = places * (scalar(size - 1, x.device, work) / torch.sym_max(count - 1, 1))
    else:
        scale = scalar(size, x.device, work) / count if factor is None else 1 / factor
        places = places * scale if mode == "nearest" else (places + 0.5) * scale
        places = places if mode.startswith("nearest") else places - 0.5
    if mode.startswith("nearest"):
        return x.index_select(axis, places.long().clamp_max(size - 1))
    places = places.clamp_min(0) if mode == "linear" else places
    y: Any = 0
    low = places.floor()
    for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        distance = (places - low - offset).abs()
        weights = 1 - distance if mode == "linear" else _cubic(distance)
        taken = x.index_select(axis, (low.long() + offset).clamp(0, size - 1))
        y = y + taken * weights.reshape(count, *[1] * (x.ndim - 1 - axis))
    return y.to(x.dtype)


def _interpolate(mode: str, x: Tensor, counts: Any, *options: Any) -> Any:
    *is_aligned, factors = options
    if not is_ragged(*x.shape[1:], *(counts or ())):
        return NotImplemented
    for axis, size in reversed(list(enumerate(x.shape[2:]))):
        factor = None if factors is None else factors[axis]
        count = counts[axis] if factor is None else math.floor(size * factor)
        if factor is not None and not float(factor).is_integer() and count == size:
            raise NotImplementedError("it resamples by a factor that leaves a size as it is")
        x = _resample(x, axis + 2, count, factor, mode, any(is_aligned))
    return x


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    rewrite(f"upsample_nearest{_rank}d.vec")(partial(_interpolate, "nearest"))
    rewrite(f"_upsample_nearest_exact{_rank}d.vec")(partial(_interpolate, "nearest-exact"))
    rewrite(f"upsample_{_prefix}linear{_rank}d.vec")(partial(_interpolate, "linear"))
rewrite("upsample_bicubic2d.vec")(partial(_interpolate, "cubic"))


@rewrite("stft.default")
def _stft(x: Tensor, size: int, hop: Any, length: Any, window: Any, *options: Any) -> Tensor:
    is_normalised, is_onesided, is_complex = options[:3]
    length = length or size
    window = x.new_ones(length) if window is None else window
    window = F.pad(window, ((size - length) // 2, (size - length + 1) // 2))
    frames = unfold(x, -1, size, hop or size // 4) * window
    transform = torch.fft.fft if is_onesided is False or frames.is_complex() else torch.fft.rfft
    y = transform(frames, norm="ortho" if is_normalised else None).mT
    return y if is_complex or frames.is_complex() else torch.view_as_real(y)
