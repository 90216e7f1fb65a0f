"""A module's call as a list of hooks around its `forward`, from torch's private tables."""

import enum
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.hooks import BackwardHook

from .patches import intercepted

_shared = nn.modules.module
TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
SHARED_TABLES = tuple(getattr(_shared, f"_global{name}") for name in TABLES)
_own_tables = operator.attrgetter(*TABLES)
_FRAMEWORKS = ("torch.nn.", "torch.ao.", "torch.distributed.", "transformers.", "peft.")


class Purpose(enum.Enum):
    MODEL = enum.auto()  # a framework's, such as a weight norm's, which computes part of the result
    USER = enum.auto()  # it may only look
    GRADIENT = enum.auto()  # it sets a backward hook up
    WEIGHTS = enum.auto()  # it fetches the module's parameters, or puts them away again


class Passage(NamedTuple):
    """What passes through one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class Hook(NamedTuple):
    module: nn.Module
    function: Any
    purpose: Purpose
    is_before: bool
    takes_keywords: bool = False

    def run(self, passage: Passage, pending: list[Any]) -> Passage:
        """`pending` carries a backward hook from before the call to after it."""
        module, (args, kwargs, result) = self.module, passage
        if self.purpose is Purpose.GRADIENT and self.is_before:
            full, _ = module._get_backward_hooks()
            pending.append(BackwardHook(module, full, module._get_backward_pre_hooks()))
            return passage._replace(args=pending[-1].setup_input_hook(args))
        if self.purpose is Purpose.GRADIENT:
            return passage._replace(result=pending.pop().setup_output_hook(result))
        given = (args, kwargs) if self.takes_keywords else (args,)
        if not self.is_before:
            new = self.function(module, *given, result)
            return passage if new is None else passage._replace(result=new)
        if (new := self.function(module, *given)) is None:
            return passage
        if self.takes_keywords:
            return Passage(*new)
        return passage._replace(args=new if isinstance(new, tuple) else (new,))


def run_watched(hook: Hook, passage: Passage) -> tuple[Passage, bool]:
    """Runs a forward hook, and also returns whether it has replaced a value or written to one."""
    before = _pytree.tree_leaves(tuple(passage))
    tensors = [x for x in before if isinstance(x, Tensor)]
    marks = [x.clone() if x.is_inference() else x._version for x in tensors]
    after = _pytree.tree_leaves(tuple(result := hook.run(passage, [])))
    is_written = any(
        x._version != mark if isinstance(mark, int) else not torch.equal(*map(_bits, (x, mark)))
        for x, mark in zip(tensors, marks, strict=True)
    )
    is_replaced = len(after) != len(before) or any(map(operator.is_not, before, after))
    return result, is_written or is_replaced


def _bits(x: Tensor) -> Tensor:
    return x.contiguous().view(-1).view(torch.uint8)


def _purpose_of(function: Any) -> Purpose:
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    if home.startswith(("torch.distributed.fsdp", "torch.distributed._composable.fsdp")):
        return Purpose.WEIGHTS
    return Purpose.MODEL if home.startswith(_FRAMEWORKS) else Purpose.USER


def _forward_hooks(module: nn.Module, table: str) -> Iterator[Hook]:
    with_keywords = {
        *getattr(module, f"{table}_with_kwargs"),
        *getattr(_shared, f"_global{table}_with_kwargs", ()),
    }
    for key, function in (getattr(_shared, f"_global{table}") | getattr(module, table)).items():
        yield Hook(module, function, _purpose_of(function), "pre" in table, key in with_keywords)


def _offloader(module: nn.Module) -> Any:
    """Returns accelerate's hook if that keeps the module's weights elsewhere between calls."""
    if (hook := vars(module).get("_hf_hook")) is None:
        return None
    parts = getattr(hook, "hooks", [hook])
    return hook if any(getattr(part, "offload", False) for part in parts) else None


def _fetch(offloader: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return offloader.pre_forward(module, *args, **kwargs)


def _put_away(offloader: Any, module: nn.Module, _: Any, result: Any) -> Any:
    return offloader.post_forward(module, result)


def hooks_of(module: nn.Module) -> list[Hook]:
    """Returns all that a call of the module runs besides `inner_forward`, in order."""
    has_none = not any((*SHARED_TABLES, *_own_tables(module), "_hf_hook" in vars(module)))
    if has_none:
        return []
    before, after = (list(_forward_hooks(module, name)) for name in (TABLES[1], TABLES[0]))
    if module._get_backward_hooks()[0] or module._get_backward_pre_hooks():
        before.append(Hook(module, None, Purpose.GRADIENT, True))
        after.append(Hook(module, None, Purpose.GRADIENT, False))
    if (offloader := _offloader(module)) is not None:
        before.append(Hook(module, partial(_fetch, offloader), Purpose.WEIGHTS, True, True))
        after.insert(0, Hook(module, partial(_put_away, offloader), Purpose.WEIGHTS, False))
    return before + after


def inner_forward(module: nn.Module) -> Callable[..., Any]:
    return module.forward if _offloader(module) is None else vars(module)["_old_forward"]


def has_old_backward_hook(module: nn.Module) -> bool:
    """Whether `register_backward_hook` has given it one, which hangs on its last operator."""
    return bool(module._get_backward_hooks()[1])


def fetches_weights(module: nn.Module) -> bool:
    return any(hook.purpose is Purpose.WEIGHTS for hook in hooks_of(module))


class Fetched(NamedTuple):
    """What a module's hooks make of its weights, inputs and outputs. None leaves one as it is."""

    device: torch.device | None = None
    weights: torch.dtype | None = None
    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None


def fetched_as(module: nn.Module) -> Fetched:
    if (offloader := _offloader(module)) is not None:
        parts = getattr(offloader, "hooks", [offloader])
        return Fetched(torch.device(next(p.execution_device for p in parts if p.offload)))
    state = module._get_fsdp_state()  # type: ignore[operator]
    policy = state._mp_policy
    inputs = policy.param_dtype if policy.cast_forward_inputs else None
    return Fetched(state._device, policy.param_dtype, inputs, policy.output_dtype)


def own_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Yields each of a module's own parameters and buffers, with its table and its name."""
    for table in (module._parameters, module._buffers):
        yield from ((table, name, x) for name, x in table.items() if x is not None)


def set_up_lazily(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Gives a lazy module its parameters, as its first call does."""
    module._infer_parameters(module, args, kwargs)  # type: ignore[operator]


def is_lazy(module: nn.Module) -> bool:
    return "_initialize_hook" in vars(module)


def module_calls_by(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Makes this thread's `module(*args)` call `replacement(stock, module, *args)`."""
    return intercepted(nn.Module, "_call_impl", replacement)
