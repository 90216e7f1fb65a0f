"""Runs that leave nothing behind and draw no random number, so that two can be compared."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...._core import tracing
from ...shared.state import State
from ..trace import leaves
from .functions import batch_norm

_one_at_a_time = threading.RLock()  # since a rehearsal puts back what any thread has changed


def _expected(name: str, arguments: dict[str, Any], y: Tensor) -> Any:
    """What stands for a draw. Dropout then keeps each entry as it is."""
    if name == "bernoulli":
        return arguments.get("p", arguments["self"])
    if name == "randperm":
        return torch.arange(len(y), device=y.device)
    if name == "uniform":
        return arguments["from"] + 0.75 * (arguments["to"] - arguments["from"])
    if name.startswith("randint"):
        low = arguments.get("low", 0)
        return low + int(0.75 * (arguments.get("high", 0) - low))
    return arguments.get("mean", 0) + 0.75 * arguments.get("std", 1)


class _WithoutChance(tracing.DispatchMode):
    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo, self._saved = undo, dict[int, Tensor]()

    def protect(self, module: nn.Module) -> None:
        """Undo any write to its parameters."""
        plain = [own for own in module.parameters() if type(own) is nn.Parameter]
        self._saved |= {id(own.untyped_storage()): own for own in plain}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, tracing.name_of(op).removesuffix("_")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if not (is_random or tracing.schema_of(op).is_mutable):
            return op(*args, **kwargs)
        if tracing.is_composite(op):  # under inference_mode
            with self:
                return tracing.run_composite(op, *args, **kwargs)
        arguments = tracing.bound(op, args, kwargs)
        for x in leaves(arguments[written] for written in tracing.written_by(op)):
            if (
                x is not None
                and (own := self._saved.pop(id(x.untyped_storage()), None)) is not None
            ):
                self._undo.callback(own.data.copy_, own.detach().clone())
        rates = {own: 0.0 for own in ("dropout_p", "dropout") if own in arguments}
        args, kwargs = tracing.unbound(
            op, arguments | rates | ({"p": 0.0} if "dropout" in name else {})
        )
        y = op(*args, **kwargs)
        if name.startswith(("rand", "bernoulli", "uniform", "normal")):
            y.copy_(torch.as_tensor(_expected(name, arguments, y), dtype=torch.float64))
        return y


class _WithOneSample(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


@contextmanager
def on_scratch(modules: nn.Module, device: torch.device) -> Iterator[None]:
    """Parameters are too large to copy, and are not put back."""
    state = State(modules, device, with_parameters=False)
    with _one_at_a_time, ExitStack() as undo:
        undo.callback(state.randomness.restore, state.randomness.save())
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)  # its nested tensors depend on the values
        undo.enter_context(state.scratch())
        yield


@contextmanager
def rehearsal(modules: nn.ModuleList, device: torch.device) -> Iterator[None]:
    """A function may call modules that nobody has named. They are added to `modules`."""
    known, thread = set(modules.modules()), threading.get_ident()

    def adopt(module: nn.Module, _: Any) -> None:
        if module not in known and threading.get_ident() == thread:
            known.update(module.modules())
            found.append(module)
            with tracing.paused():
                undo.enter_context(on_scratch(module, device))
                mode.protect(module)

    found: list[nn.Module] = []
    try:
        with on_scratch(modules, device), ExitStack() as undo:
            (mode := _WithoutChance(undo)).protect(modules)
            with nn.modules.module.register_module_forward_pre_hook(adopt), mode, _WithOneSample():
                yield
    finally:
        modules.extend(found)
