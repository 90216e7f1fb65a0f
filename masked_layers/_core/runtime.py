"""What the surrounding torch machinery allows: reading values, raw memory, gradients.

The library's questions about torch's private state are all asked here.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_COMPILER_KNOWS_CERTAINTY = torch.__version__ >= "2.8"  # it can trace statically_known_true

# Whether a mode such as FlopCounterMode watches each operation. It could not see a kernel's work.
is_watched = torch._C._len_torch_dispatch_stack

# (shape, strides, dtype). Compiled code allocates with it, in half the time of empty_strided.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# torch.compiler.disable, without the second that importing the compiler takes.
uncompiled = torch._disable_dynamo


def is_eager() -> bool:
    """Whether operations run as called, with no compiler, tracer or transform recording them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or ((is_watched() or torch._C._is_torch_function_mode_enabled()) and _is_traced_by_mode())
    )


def _is_traced_by_mode() -> bool:
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None


def is_eager_in_reverse_mode() -> bool:
    """Whether operations run as called, and no forward-mode derivative may be wanted."""
    return is_eager() and forward_ad._current_level < 0


def is_certain(condition: bool) -> bool:
    """Whether a condition on sizes holds for every input that a traced graph may get."""
    if is_eager():
        return condition
    if torch.compiler.is_dynamo_compiling() and not _COMPILER_KNOWS_CERTAINTY:
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not torch.jit.is_tracing() and statically_known_true(condition)


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values, at the price of a wait on an accelerator."""
    return is_eager() and type(tensor) in PLAIN_TYPES and not tensor.is_meta


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the values at no cost."""
    return is_eager() and type(tensor) in PLAIN_TYPES and tensor.is_cpu


def address(tensor: Tensor) -> int:
    """Where the values lie, or 0 unless they lie as they are in the memory of a plain tensor."""
    if type(tensor) in PLAIN_TYPES and not tensor.is_neg():
        try:
            return tensor.data_ptr()
        except RuntimeError:  # the gradients of is_grads_batched=True have no storage
            pass
    return 0


def may_be_differentiated(x: Tensor) -> bool:
    """False only when it is certain that no derivative of any kind is wanted."""
    return not is_eager_in_reverse_mode() or (x.requires_grad and torch.is_grad_enabled())


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A context in which operations on `x`'s device keep their dtypes."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def version_of(tensor: Tensor) -> int:
    """A number that every change in place raises."""
    return tensor._version
