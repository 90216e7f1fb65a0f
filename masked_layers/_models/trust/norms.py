"""Batch norm for a batch of one sample."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core.runtime import BatchNorm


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


class _SoundNorms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_frozen = func is F.batch_norm and not kwargs.get("training")
        return (batch_norm if is_frozen else func)(*args, **kwargs)


def sound_norms(modules: Iterable[nn.Module]) -> AbstractContextManager[Any]:
    """A mode costs time at every call, so there is none unless these modules need it."""
    is_needed = torch.is_grad_enabled() and any(isinstance(m, BatchNorm) for m in modules)
    return _SoundNorms() if is_needed else nullcontext()
