"""What the surrounding torch machinery allows: reading values, raw memory, gradients.

All use of torch's private names is in this file. Those that only save time have a public stand-in.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _pytree, checkpoint

from .patches import intercepted

PLAIN_TYPES = (Tensor, nn.Parameter)
TORCH_LIBRARY = torch._C.__file__
FREED = (
    "A tensor's storage is smaller than its shape needs. It has been freed or resized, as FSDP "
    "does to parameters between uses."
)

pytree = _pytree
assert_without_waiting = torch._assert_async
assume, TENSOR_ASSERTION = torch._check, torch._check_tensor_all_with.__code__
# A module's tables that no call reads, or that change only with those of its hooks.
BOOKKEEPING = {"_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"}
BOOKKEEPING |= {
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
    "_is_full_backward_hook",
}
BOOKKEEPING |= {"_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"}
BOOKKEEPING |= {"_forward_hooks_always_called"}
BOOKKEEPING |= {"tied_pointers_to_remove", "_compiled_fn"}  # which accelerate's hooks set in a call
OUR_ENTRIES = "_masked_entries"  # in which a layer of a MaskedSequential keeps its graphs
BOOKKEEPING |= {OUR_ENTRIES}
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "forward", "_old_forward")
BatchNorm = nn.modules.batchnorm._BatchNorm
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
load_own_state = nn.Module._load_from_state_dict
InstanceNorm = nn.modules.instancenorm._InstanceNorm

_IS_COMPILER_RECENT = torch.__version__ >= "2.13"  # the oldest on which that was tested
_COMPILER_KNOWS_CERTAINTY = torch.__version__ >= "2.8"  # it can trace statically_known_true


def _if_present(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or otherwise


def _empty_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Compiled code allocates with it, in half the time of empty_strided.
empty_on_cpu = _if_present("_C._dynamo.guards._empty_strided_cpu", _empty_on_cpu)

# The public form takes a second to import the compiler.
uncompiled = _if_present("_disable_dynamo", torch.compiler.disable)

# Whether a mode such as FlopCounterMode watches each operation. It could not see a kernel's work.
is_watched = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_traced = torch._C._get_tracing_state
_has_function_mode = torch._C._is_torch_function_mode_enabled


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its preparations for torch.func, which take as long as a small kernel."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def is_exporting() -> bool:
    """torch 2.6 cannot tell exporting from compiling, except that dynamo need not be at work."""
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return is_compiling() and not torch.compiler.is_dynamo_compiling()


def is_undisturbed() -> bool:
    """Whether operations run as called, in reverse mode, with no mode of any kind looking on."""
    return not (
        is_compiling()
        or _is_transformed()
        or _is_traced()
        or is_watched()
        or _has_function_mode()
        or forward_ad._current_level >= 0
    )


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


def example_size(size: Any) -> int:
    """What a size is in the example that is being traced. Asking does not fix it."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def at_trace_time(function: Callable[..., Any]) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def may_pass_modules_at_trace_time() -> bool:
    return _IS_COMPILER_RECENT or not torch.compiler.is_dynamo_compiling()


def may_take_sizes_from_values() -> bool:
    """torch.func cannot, and an older compiler only if it is told to."""
    return _IS_COMPILER_RECENT and not _is_transformed()


def with_any_size(x: Tensor) -> Tensor:
    """So that the compiler does not first try a graph for the present size of its first axis."""
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values, at the price of a wait on an accelerator."""
    return is_eager() and type(tensor) in PLAIN_TYPES and not tensor.is_meta


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the values at no cost."""
    return is_eager() and type(tensor) in PLAIN_TYPES and tensor.is_cpu


def assert_of_values(tensor: Tensor, holds: Callable[[Tensor], Tensor], message: str) -> None:
    """With no wait. TorchScript's tracer has no rule for an assertion, nor has a DTensor."""
    if is_compiling():
        if not _is_transformed():
            assert_without_waiting(holds(tensor), message)
    elif _is_transformed():  # nor has torch.func, so this takes the values of all its samples
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
            assert_of_values(without_transforms(tensor), holds, message)
    elif type(tensor) in PLAIN_TYPES and not _is_traced():
        assert_without_waiting(holds(tensor), message)


def address(tensor: Tensor) -> int:
    """Where the values lie, or 0 unless they lie as they are in the memory of a plain tensor."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return 0
    try:
        start, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:  # the gradients of is_grads_batched=True have no storage
        return 0
    if not size and tensor.numel():  # torch's own operations would crash on it too
        raise RuntimeError(FREED)
    return start


def may_be_differentiated(x: Tensor) -> bool:
    """False only when it is certain that no derivative of any kind is wanted."""
    return not is_eager_in_reverse_mode() or (x.requires_grad and torch.is_grad_enabled())


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A context in which operations on `x`'s device keep their dtypes."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def scan(step: Callable[..., Any], state: Any, inputs: Sequence[Tensor]) -> tuple[Any, Tensor]:
    """`state, y = step(state, row)` along the first axis. A graph of it serves every length."""
    if is_compiling():
        return _scan(step, state, inputs)
    outputs = []
    for row in zip(*[x.unbind() for x in inputs], strict=True):
        state, y = step(state, row)
        outputs.append(y)
    return state, torch.stack(outputs)


def _scan(step: Callable[..., Any], state: Any, inputs: Sequence[Tensor]) -> Any:
    from torch._higher_order_ops.scan import scan

    return scan(step, state, inputs)


def without_save_hooks() -> AbstractContextManager[Any]:
    """For work that gradient checkpointing must not count, since it will not be repeated."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return nullcontext()
    except RuntimeError:  # since there are some
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def without_the_compiler() -> AbstractContextManager[Any]:
    """Compiled functions run as they are written. There are none before its import."""
    is_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_imported else nullcontext()


def derived_attributes(module: nn.Module) -> set[str]:
    """Those that torch makes anew of the parameters for each call, as a weight norm's hook does."""
    names = {"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set()
    for hook in vars(module).get("_forward_pre_hooks", {}).values():
        if type(hook).__module__.startswith("torch.nn.utils."):
            names.add(getattr(hook, "name", None) or getattr(hook, "_tensor_name", ""))
    return names


def version_of(tensor: Tensor) -> int:
    """A number that every change in place raises."""
    return tensor._version


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    """Those for all modules included."""
    shared = nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    """Of any kind, those for all modules included."""
    shared = nn.modules.module
    has_shared = bool(shared._global_forward_hooks or shared._global_forward_pre_hooks)
    return has_shared or has_forward_hooks(module) or has_backward_hooks(module)


def with_the_same_tensors(module: nn.Module) -> nn.Module:
    """Plain modules that share the tables of parameters and buffers. No compiler takes an RNN."""
    plain = nn.Module()
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(plain)[table] = getattr(module, table)
    for name, child in module.named_children():
        plain.add_module(name, with_the_same_tensors(child))
    return plain


def is_dtensor(tensor: object) -> bool:
    """By its name, since importing the class takes a second."""
    return type(tensor).__name__ == "DTensor"


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def without_transforms(tensor: Tensor) -> Tensor:
    """The plain tensor that `torch.vmap` or `torch.func.grad` has wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def gradients_by(own: Callable[..., Any]) -> AbstractContextManager[None]:
    """This thread's `torch.func.grad` calls `own(function, argnums, has_aux, args, kwargs)`."""
    transforms = torch._functorch.eager_transforms
    return intercepted(transforms, "grad_and_value_impl", lambda _, *args: own(*args))


@contextmanager
def checkpoints_by(around: Callable[[Any], AbstractContextManager[Any]]) -> Iterator[None]:
    """A checkpointed function then just runs, within `around(args if reentrant else None)`."""

    def reentrant(_: Any, kind: type, function: Any, preserves_rng: bool, *args: Any) -> Any:
        with around(args):
            return function(*args)

    def steps(*_: Any, **__: Any) -> Iterator[None]:
        with around(None):
            yield

    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(checkpoint, f"{name}_impl")
    with (
        intercepted(checkpoint.CheckpointFunction, "apply", reentrant),
        intercepted(checkpoint, name, steps),
    ):
        yield


def autograd_functions_by(own: Callable[..., Any]) -> AbstractContextManager[None]:
    """This thread's `kind.apply(*args)` calls `own(stock, kind, *args)`."""
    kind: type = torch.autograd.Function
    if isinstance(vars(kind)["apply"], classmethod):  # which has Python of its own before C's
        kind = torch.autograd.function._SingleLevelFunction
    return intercepted(kind, "apply", own)


def allows_tf32(kind: str) -> bool:
    """Whether CUDA may use TF32 for "matmul", "conv" or "rnn". The old flags may raise now."""
    backend: Any = torch.backends.cuda if kind == "matmul" else torch.backends.cudnn
    if (precision := getattr(getattr(backend, kind, None), "fp32_precision", None)) is not None:
        return bool(precision == "tf32")
    return bool(getattr(backend, "matmul", backend).allow_tf32)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator has no class of its own for that."""
    is_on_the_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return is_on_the_cpu or isinstance(error, (torch.OutOfMemoryError, MemoryError))
