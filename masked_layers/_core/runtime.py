"""What the surrounding torch machinery allows: reading values, tuned paths, gradients.

The library's questions about torch's private state are all asked here.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_eager() -> bool:
    """Whether operations run as called, with no compiler, tracer or transform watching."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values, at the price of a wait on an accelerator."""
    return is_eager() and type(tensor) in _PLAIN_TYPES and not tensor.is_meta


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the values at no cost."""
    return is_eager() and type(tensor) in _PLAIN_TYPES and tensor.is_cpu


def can_tune(x: Tensor, mask: Tensor, weights: Tensor | None = None) -> bool:
    """Whether a tuned path may stand in for the portable one."""
    return (
        is_free_to_read(x)
        and x.is_floating_point()
        and x.numel() > 0
        and type(mask) in _PLAIN_TYPES
        and (weights is None or type(weights) in _PLAIN_TYPES)
        and forward_ad._current_level < 0
    )


def is_unbatched(tensor: Tensor) -> bool:
    """False for the gradients of `is_grads_batched=True`, which cannot be written in place."""
    return not torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is neither batched nor recorded for another one."""
    return not torch.is_grad_enabled() and can_tune(grad, grad) and is_unbatched(grad)


def records_grad(tensor: Tensor | None) -> bool:
    """Whether autograd records what is done to the tensor."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def may_be_differentiated(x: Tensor) -> bool:
    """False only when it is certain that no derivative of any kind is wanted."""
    return not is_eager() or records_grad(x) or forward_ad._current_level >= 0


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A context in which operations on `x`'s device keep their dtypes."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()
