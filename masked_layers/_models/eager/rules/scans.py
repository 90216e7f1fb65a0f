"""Functions that run along an axis and keep it: softmax, running sums, sorting."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import worst_value
from ...._functional.softmax import masked_log_softmax, masked_softmax
from ...sliding.spans import beside
from ..call import Call, axes_of, fill
from ..layout import ApartError, MixingError, UnsureError
from ..registry import rule, taking_sizes

_LOG_OF_ZERO = -1e4  # finite even in float16, so that a gradient of 0 stays 0


def _axis(call: Call, x: Tensor, dim: Any) -> int:
    if not isinstance(dim, int) or not x.ndim:
        raise UnsureError("it is not told its axis")
    if call.layout(x).has_batch_in([dim % x.ndim]):
        raise MixingError("it runs over the samples")
    return dim % x.ndim


@rule("softmax log_softmax F.softmin", lambda f, x: (f(x, 2), f(x, 1)))
@rule("special.softmax special.log_softmax", lambda f, x: f(x, 2))
def softmax(call: Call, x: Tensor, dim: Any = None, dtype: Any = None, **_: Any) -> Any:
    axis, layout = _axis(call, x, dim), call.layout(x)
    if (mask := call.mask(x, [axis])) is None:
        # A model's own mask may leave a padded row all -inf, whose NaN would reach a gradient.
        is_risky = x.requires_grad and layout.batch() is not None
        return call.give(call.run(call.filled(x) if is_risky else x), layout)
    if "log" in call.name:
        y = fill(masked_log_softmax(x, beside(mask, x), axis, dtype=dtype), mask, _LOG_OF_ZERO)
    else:
        y = masked_softmax(-x if "min" in call.name else x, beside(mask, x), axis, dtype=dtype)
    return call.give(y, layout)


@rule("F.gumbel_softmax", lambda f, x: f(x, dim=2).sum(2))
def gumbel_softmax(call: Call, x: Tensor, *_: Any, dim: int = -1, **__: Any) -> Any:
    lowest = torch.finfo(x.dtype).min / 1e3  # which a temperature leaves finite
    return call.give(call.run(call.filled(x, [_axis(call, x, dim)], lowest)), call.layout(x))


@rule("cumsum cumprod logcumsumexp cummax cummin", lambda f, x: f(x, 2))
def running(call: Call, x: Tensor, dim: int, **_: Any) -> Any:
    """The padding comes after a sample, so only holes and merged axes need filling."""
    axis, layout = _axis(call, x, dim), call.layout(x)
    if layout.present is None and all(f.holds.size == x.shape[axis] for f in layout.padded([axis])):
        is_risky = x.requires_grad and layout.batch() is not None and call.name != "cumsum"
        return call.give(call.run(call.filled(x, [axis], 1) if is_risky else x), layout)
    if call.name not in ("cumsum", "cumprod"):
        raise ApartError("it runs over holes, or over a merged axis")
    return call.give(call.run(call.filled(x, [axis], call.name == "cumprod")), layout)


@rule("F.normalize", lambda f, x: (f(x, dim=2), f(x, 1.0)))
def normalize(call: Call, x: Tensor, p: float = 2, dim: Any = 1, **_: Any) -> Any:
    axes = [_axis(call, x, axis) for axis in axes_of(dim, x.ndim)]
    if p <= 0:
        raise ApartError("zeros would count in its norm")
    return call.give(call.run(call.filled(x, axes)), call.layout(x))


@rule("F.glu", lambda f, x: f(x, 1))
def glu(call: Call, x: Tensor, dim: int = -1) -> Any:
    call.mixes(x, [dim % x.ndim])
    return call.give(call.run(), call.layout(x).without([dim % x.ndim], x.ndim))


def _sortable(call: Call, x: Tensor, axis: int, largest: bool) -> Tensor:
    if call.layout(x).lengths(axis, x.shape) and call.layout(x).present is not None:
        raise UnsureError("it sorts an axis that has holes")
    worst = worst_value(x.dtype, largest)
    return call.filled(x, [axis], math.nan if worst == math.inf else worst)


@rule("sort argsort", lambda f, x: (f(x), f(x, dim=2, descending=True), f(x, 1)))
def sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    axis, layout = _axis(call, x, dim), call.layout(x)
    if (key := _sortable(call, x, axis, descending)) is x:
        return call.give(call.run(), layout)
    indices = key.argsort(dim=axis, descending=descending, stable=True)
    if call.name == "argsort":
        return call.give(indices, layout)
    return call.give(torch.return_types.sort((x.gather(axis, indices), indices)), layout)


@rule("topk", lambda f, x: (f(x, 3), f(x, x.shape[2] // 2, largest=False), f(x, 2, 1)))
@taking_sizes
def topk(
    call: Call, x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    axis, layout = _axis(call, x, dim), call.layout(x)
    lengths, held = layout.lengths(axis, x.shape), call.axis_of_size(k)
    if lengths is None:
        return call.give(call.run(), layout.replaced(axis, held))
    if any(0 < length < own for length, own in zip(lengths.each, call.each(k), strict=True)):
        raise UnsureError("it asks for more entries than a sample has")
    order = _sortable(call, x, axis, largest).argsort(dim=axis, descending=largest, stable=True)
    indices = order.narrow(axis, 0, k)
    found = torch.return_types.topk((x.gather(axis, indices), indices))
    return call.give(found, layout.replaced(axis, held))
