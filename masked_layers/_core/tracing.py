"""torch's private names for recording a model's ATen calls. The rest are in `runtime.py`."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .patches import intercepted

Operator = torch._ops.OpOverload
below_autograd = torch._C._AutoDispatchBelowAutograd  # where composite operators stay whole
_mode_at = torch._C._get_dispatch_stack_at
innermost_function_mode = torch.overrides._get_current_function_mode
paused = _disable_current_modes
without_torch_function = torch._C._disabled_torch_function_impl


@contextmanager
def unwatched() -> Iterator[None]:
    """With no mode of either kind."""
    with paused(), torch._C.DisableTorchFunction():
        yield


def is_watching(mode: TorchDispatchMode) -> bool:
    return mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def call_past(kind: type, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Makes the call unseen by a dispatch mode of this kind, if that is the only mode."""
    if torch._C._len_torch_dispatch_stack() != 1 or type(_mode_at(0)) is not kind:
        return function(*args, **kwargs)
    with torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True  # such as torch.cond, which are no `Operator`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # or the first use would import the compiler
        return False


def schema_of(op: Operator) -> Any:
    return op._schema


def name_of(op: Operator) -> str:
    return op.overloadpacket.__name__


def overloads(name: str) -> list[Operator]:
    """Of an ATen operator, as "sum" or "sum.default". None if this torch lacks it."""
    packet_name, _, wanted = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    names = [] if packet is None else packet.overloads()
    return [getattr(packet, own) for own in names if wanted in ("", own)]


@functools.cache
def _defaults(op: Operator) -> tuple[dict[str, Any], int]:
    """Returns each argument's default, and how many go by position. Reading a schema is slow."""
    declared = op._schema.arguments
    return {a.name: a.default_value for a in declared}, sum(not a.kwarg_only for a in declared)


def bound(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name, in the schema's order."""
    defaults, _ = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def unbound(op: Operator, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `bound`, without the keywords that have their default."""
    defaults, count = _defaults(op)
    names = list(defaults)
    keywords = {n: arguments[n] for n in names[count:] if arguments[n] is not defaults[n]}
    return [arguments[name] for name in names[:count]], keywords


@functools.cache
def written_by(op: Operator) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def changed_by(op: Operator) -> list[str]:
    """With the running statistics, which the schemas of batch norm do not declare as written."""
    names = [argument.name for argument in op._schema.arguments]
    is_norm = "running_mean" in names and "backward" not in name_of(op)
    return ["running_mean", "running_var"] if is_norm else written_by(op)


@functools.cache
def out_of_place(op: Operator) -> Operator | None:
    """The operator that returns what `op` writes into its first argument, or into `out`."""

    def form(own: Operator) -> list[str]:
        return [str(a.type) for a in own._schema.arguments if not a.is_out]

    name = name_of(op)
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    return next((o for o in overloads(name) if form(o) == form(op) and not written_by(o)), None)


@functools.cache
def binding_of(op: Operator) -> Callable[..., Any]:
    """torch's Python function of that name, which starts in a third of the operator's time."""
    name = name_of(op)
    if any(own.name == "alpha" and not own.kwarg_only for own in op._schema.arguments):
        return op  # by position, `torch.add` would take the number before it for alpha
    for space in (torch._C._VariableFunctions, torch._C._nn) if op.namespace == "aten" else ():
        if hasattr(space, name):
            return getattr(space, name)
    return op


@functools.cache
def is_composite(op: Operator) -> bool:
    """Whether torch defines it by other operators only."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def run_composite(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own definitions of other operators by the core ones."""
    from torch._decomp import _core_aten_decompositions_post_autograd

    return _core_aten_decompositions_post_autograd()


def hollow(kind: type[Tensor], shape: Sequence[Any], like: Tensor) -> Any:
    """A tensor of a subclass with no memory, whose mode is asked for its strides."""
    return Tensor._make_wrapper_subclass(
        kind,
        shape,
        strides=[0] * len(shape),
        dtype=like.dtype,
        device=like.device,
        dispatch_sizes_strides_policy="strides",
        storage_size=0,
    )


def reshape_hollow(x: Tensor, like: Tensor) -> None:
    """Give `x` the shape of another, as `unsqueeze_` does."""
    with paused(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        x.data = hollow(type(x), like.shape, like)


def indexing_under_vmap() -> Any:
    """A context in which `table[place]` does not read the place, as flex attention has it."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def is_in_autograd_function() -> bool:
    """Only the forward of a `torch.autograd.Function` turns both modes of derivatives off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_state(device: torch.device) -> torch.dtype | None:
    is_on = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def with_autograd() -> Iterator[None]:
    """Within `recording`, which turns it off."""
    keys = torch._C.DispatchKey
    with ExitStack() as undo:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            undo.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


@contextmanager
def recording(libraries: Collection[str] | None) -> Iterator[None]:
    """A dispatch mode sees composite operators whole, and `libraries` take their paths for export.

    Those are names of packages, or None for all code.
    """

    def is_compiling(stock: Callable[[], bool]) -> bool:
        package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        return libraries is None or package in libraries or stock()

    views = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with (
        below_autograd(),
        torch._C._ExcludeDispatchKeyGuard(views),
        intercepted(torch.compiler, "is_compiling", is_compiling),
    ):
        yield
