"""The dtypes that results are computed and returned in."""

import math

import torch
from torch import Tensor

WITHOUT_FLOAT64 = ("mps",)


def widest_float(device: torch.device | None) -> torch.dtype:
    """float64, except on Apple GPUs, which lack it."""
    kind = (device or torch.get_default_device()).type
    return torch.float32 if kind in WITHOUT_FLOAT64 else torch.float64


def is_float64_cheap(device: torch.device) -> bool:
    """Whether a whole input may be converted. Most GPUs are many times slower in float64."""
    return device.type == "cpu"


def float_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a mean of `x`."""
    dtype = x.dtype
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def sum_dtype(x: Tensor, weights: Tensor | None) -> torch.dtype:
    """The dtype of a sum of `x`: int64 if every term is an integer."""
    if x.is_floating_point() or (weights is not None and weights.is_floating_point()):
        return float_dtype(x)
    return torch.int64


def loss_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a loss on `x`: at least float32."""
    return torch.float64 if float_dtype(x) == torch.float64 else torch.float32


def work_dtype(x: Tensor, weights: Tensor | None = None) -> torch.dtype:
    """The dtype to accumulate in. Integers get float64, since float32 rounds them from 2^24."""
    if not x.is_floating_point():
        return widest_float(x.device)
    if x.dtype == torch.float64 or (weights is not None and weights.dtype == torch.float64):
        return torch.float64
    return torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the call's overhead when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def worst_value(dtype: torch.dtype, largest: bool) -> float:
    """The value that no other loses to in a search for the largest, or the smallest."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    if dtype == torch.bool:
        return not largest
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max
