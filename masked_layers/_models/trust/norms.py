"""The calls that are a batch norm, and making them for a batch of one sample."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core.runtime import BatchNorm
from ..._functional.normalization import batch_norm_of, normalise_batch
from ..._nn.normalization import MaskedBatchNorm


def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Without torch's check for two values a channel, which the other samples will give."""
    if not training and torch.is_grad_enabled() and type(input) is Tensor and len(input) == 1:
        # On the CPU, torch's backward misreads some layouts of a single sample, but none of two.
        both = torch.cat([input, input.detach()])
        return batch_norm(both, running_mean, running_var, weight, bias, False, momentum, eps)[
            :1
        ].clone()
    return torch.batch_norm(
        input, weight, bias, running_mean, running_var, training, momentum, eps, False
    )


class Norm(NamedTuple):
    """The arguments of a batch norm, as `F.batch_norm` takes them."""

    input: Tensor
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def _of_torch(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Norm:
    return Norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


NORMS: dict[Any, Callable[..., Norm]] = {F.batch_norm: Norm, torch.batch_norm: _of_torch}
BATCH_NORMS = {*NORMS, batch_norm_of}
SOUND = {F.batch_norm: batch_norm}


def uses_the_batch(layer: Any) -> bool:
    return layer.training or layer.running_mean is None


def takes_statistics(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call of one of `BATCH_NORMS` normalises by the batch."""
    if function is batch_norm_of:
        return uses_the_batch(args[0])
    return bool(NORMS[function](*args, **kwargs).training)


def has_batch_statistics(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(m, (BatchNorm, MaskedBatchNorm)) and uses_the_batch(m) for m in modules)


def on_this_rank(layer: Any, x: Tensor, mask: Tensor, _: bool) -> Tensor:
    """Returns the result of `batch_norm_of`, as if there were no other rank."""
    return normalise_batch(layer, x, mask, False)


class _SoundNorms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_frozen = func is F.batch_norm and not kwargs.get("training")
        return (batch_norm if is_frozen else func)(*args, **kwargs)


def sound_norms(modules: Iterable[nn.Module]) -> AbstractContextManager[Any]:
    """A mode costs time at every call, so there is none unless these modules need it."""
    is_needed = torch.is_grad_enabled() and any(isinstance(m, BatchNorm) for m in modules)
    return _SoundNorms() if is_needed else nullcontext()
