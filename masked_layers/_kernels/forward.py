"""The kernel for each primitive of the reference, on either back end.

Each function takes `x` and the primitive's options, and returns the kernel, the slices, the dtypes
of the outputs and the numbers that the kernel takes.
"""

import torch
from torch import Tensor

from .._core.dtypes import loss_dtype, work_dtype
from .._core.slices import Slices
from .operands import EXTRA, MASK, OTHER, WEIGHTS, Kernel, X

Call = tuple[Kernel, Slices, tuple[torch.dtype, ...], tuple[float, ...]]

LOSSES = ("squared", "absolute", "huber", "binary")

_UNWEIGHTED = (X, MASK, OTHER)
_SUM = Kernel("sum", is_ordered=True)
_TOTAL_WEIGHT = Kernel("total_weight")
_VARIANCE = Kernel("variance", is_ordered=True)
_NORMALISE = Kernel("normalise", maps=True)
_AFFINE = Kernel("affine", (X, MASK, WEIGHTS, OTHER, EXTRA), maps=True)
_FILL = Kernel("fill", maps=True)
_EXTREME = Kernel("extreme", _UNWEIGHTED)
_LOCATE_EXTREME = Kernel("locate_extreme")
_EDGE = Kernel("edge", _UNWEIGHTED, columns="last", needs_whole_lines=True)
_SOFTMAX = Kernel("softmax", maps=True)
_LOG_SOFTMAX = Kernel("log_softmax", maps=True)
_LOGSUMEXP = Kernel("logsumexp")
_LIKELIHOOD = Kernel("negative_log_likelihood", _UNWEIGHTED, columns="last", needs_whole_lines=True)
_LOSS = Kernel("loss")
_NORM = Kernel("norm")
_PRODUCT = Kernel("product")
_RUNNING_SUM = Kernel("running_sum", maps=True, is_sequential=True)
_HOLD = Kernel("hold", maps=True, is_sequential=True)
_LOCATE_TOP = Kernel("locate_top", lists=True, is_sequential=True)


def _every_axis(x: Tensor) -> Slices:
    return Slices(tuple(range(x.ndim)))


def weighted_sum(x: Tensor, slices: Slices, dtype: torch.dtype, is_mean: bool, eps: float) -> Call:
    return _SUM, slices, (dtype,), (is_mean, eps)


def total_weight(x: Tensor, slices: Slices, dtype: torch.dtype) -> Call:
    return _TOTAL_WEIGHT, slices, (dtype,), ()


def variance(
    x: Tensor, slices: Slices, dtype: torch.dtype, correction: float, is_root: bool
) -> Call:
    return _VARIANCE, slices, (dtype,), (correction, is_root)


def normalise(
    x: Tensor, slices: Slices, correction: float, eps: float, is_scaled: bool, with_statistics: bool
) -> Call:
    dtypes = (x.dtype, *[work_dtype(x)] * 3) if with_statistics else (x.dtype,)
    return _NORMALISE, slices, dtypes, (correction, eps, is_scaled)


def affine(x: Tensor) -> Call:
    return _AFFINE, _every_axis(x), (x.dtype,), ()


def fill(x: Tensor, value: float) -> Call:
    return _FILL, _every_axis(x), (x.dtype,), (float(value),)


def extreme(x: Tensor, slices: Slices, largest: bool) -> Call:
    return _EXTREME, slices, (x.dtype,), (1 if largest else -1,)


def locate_extreme(x: Tensor, slices: Slices, largest: bool) -> Call:
    return _LOCATE_EXTREME, slices, (torch.int64,), (1 if largest else -1,)


def edge(x: Tensor, slices: Slices, is_last: bool) -> Call:
    return _EDGE, slices, (x.dtype,), (is_last,)


def softmax(x: Tensor, slices: Slices, is_log: bool) -> Call:
    return _LOG_SOFTMAX if is_log else _SOFTMAX, slices, (x.dtype,), ()


def logsumexp(x: Tensor, slices: Slices) -> Call:
    return _LOGSUMEXP, slices, (x.dtype,), ()


def negative_log_likelihood(x: Tensor) -> Call:
    return _LIKELIHOOD, Slices((x.ndim - 1,)), (loss_dtype(x),), ()


def pointwise_loss(
    x: Tensor, slices: Slices, dtype: torch.dtype, is_mean: bool, name: str, delta: float
) -> Call:
    return _LOSS, slices, (dtype,), (is_mean, 0, LOSSES.index(name), delta)


def norm(x: Tensor, slices: Slices, is_root: bool) -> Call:
    return _NORM, slices, (x.dtype,), (is_root,)


def product(x: Tensor, slices: Slices, dtype: torch.dtype) -> Call:
    return _PRODUCT, slices, (dtype,), ()


def running_sum(
    x: Tensor, slices: Slices, dtype: torch.dtype, discount: float, reverse: bool
) -> Call:
    return _RUNNING_SUM, slices, (dtype,), (reverse, discount)


def hold(x: Tensor, slices: Slices, reverse: bool) -> Call:
    return _HOLD, slices, (x.dtype,), (reverse,)


def locate_top(x: Tensor, slices: Slices, largest: bool) -> Call:
    return _LOCATE_TOP, slices, (torch.int64,), (1 if largest else -1, slices.segments or 0)
