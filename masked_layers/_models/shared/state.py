"""Running a model without leaving a trace on it."""

import copy
import dataclasses
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.runtime import PLAIN_TYPES


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def held_by(model: nn.Module) -> list[Any]:
    """What the modules' attributes lead to, through containers and the model's own classes."""
    packages = {_package(module) for module in model.modules()} - {"torch"}
    found: dict[int, Any] = {}
    waiting: list[Any] = [model]
    while waiting:
        if id(value := waiting.pop()) in found or isinstance(value, (str, int, float, type)):
            continue
        found[id(value)] = value
        if isinstance(value, torch.jit.ScriptModule):  # its state lives outside of Python
            waiting += [*value.parameters(), *value.buffers(), *value.children()]
        elif isinstance(value, dict):
            waiting += dict.values(value)
        elif isinstance(value, (list, tuple, set, deque)):
            waiting += value
        elif hasattr(value, "__dict__") and (
            isinstance(value, (nn.Module, SimpleNamespace))
            or dataclasses.is_dataclass(value)
            or _package(value) in packages
        ):
            waiting.append(vars(value))
    return list(found.values())


class Randomness:
    """The random generators that a model might draw from: the global ones, and its own."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        numpy = sys.modules.get("numpy.random")  # only if somebody has imported it
        self._accessors: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = []
        for source in (torch.default_generator, random, *[numpy] * bool(numpy), *held_by(model)):
            if source is random or isinstance(source, random.Random):
                self._accessors.append((source.getstate, source.setstate))
            elif isinstance(source, torch.Generator) or (
                numpy and (source is numpy or isinstance(source, numpy.RandomState))
            ):
                self._accessors.append((source.get_state, source.set_state))
            elif numpy and isinstance(source, numpy.Generator):
                place = (source.bit_generator, "state")
                self._accessors.append((partial(getattr, *place), partial(setattr, *place)))
        for own in {device, *(tensor.device for tensor in (*model.parameters(), *model.buffers()))}:
            if own.type not in ("cpu", "meta"):
                module = torch.get_device_module(own)
                pair = partial(module.get_rng_state, own), partial(module.set_rng_state, device=own)
                self._accessors.append(pair)

    def save(self) -> list[Any]:
        return [get() for get, _ in self._accessors]

    def restore(self, states: list[Any]) -> None:
        for (_, put), state in zip(self._accessors, states, strict=True):
            put(state)

    def has_moved_since(self, states: list[Any]) -> bool:
        return not _is_same(self.save(), states)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return _is_same(list(a.values()), list(b.values()))
    if isinstance(a, (list, tuple)):
        return all(map(_is_same, a, b))
    return bool((a == b).all() if hasattr(a, "all") else a == b)


def refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        if list(container) == list(saved) and all(container[k] is v for k, v in saved.items()):
            return  # some dicts are frozen
        container.clear()
        for key, value in saved.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    # A write through .data raises no version, so only the values can tell.
    if not (torch.equal(memory, values) or torch.allclose(memory, values, 0, 0, equal_nan=True)):
        memory.copy_(values)


class State:
    """A model's state. It keeps one copy of each tensor for as long as it lives."""

    def __init__(
        self, model: nn.Module, device: torch.device, with_parameters: bool = True
    ) -> None:
        self.model, self.randomness = model, Randomness(model, device)
        self._kinds = PLAIN_TYPES if with_parameters else (Tensor,)
        self._copies: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Put back whatever the block changes in the model, apart from its generators."""
        numpy = sys.modules.get("numpy")
        with ExitStack() as undo:
            for value in held_by(self.model):
                if isinstance(value, dict):
                    undo.callback(refill, value, dict(value))
                elif isinstance(value, (list, set, deque)):
                    undo.callback(refill, value, copy.copy(value))
                elif isinstance(value, torch.jit.ScriptModule):
                    undo.callback(setattr, value, "training", value.training)
                elif numpy and isinstance(value, numpy.ndarray) and value.flags.writeable:
                    undo.callback(numpy.copyto, value, value.copy())
                elif type(value) in self._kinds and _is_dense(value):
                    if id(value) not in self._copies:
                        self._copies[id(value)] = value, value.data, value.detach().clone()
                    undo.callback(_put_back, *self._copies[id(value)])
            yield

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The surroundings of an audit: eager, on scratch state, with the random state kept."""
        with ExitStack() as undo:
            undo.callback(self.randomness.restore, self.randomness.save())
            # The fast path of torch's transformer hides its activations in nested tensors.
            undo.callback(
                torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
            )
            torch.backends.mha.set_fastpath_enabled(False)
            # cuDNN's RNNs have no backward in eval mode, which the gradient probes need.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.no_grad())
            undo.enter_context(self.scratch())
            # A write to a buffer itself would spoil a graph that is waiting for its backward.
            copies: dict[int, Tensor] = {}  # tied tensors stay tied
            for module in self._python_modules():
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    module._buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
            yield

    @contextmanager
    def with_nan_parameters(self) -> Iterator[None]:
        with self.scratch():
            for module in self._python_modules():
                for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
                    if own.is_floating_point():
                        module._parameters[name] = nn.Parameter(torch.full_like(own, torch.nan))
            yield

    def _python_modules(self) -> list[nn.Module]:
        return [m for m in self.model.modules() if not isinstance(m, torch.jit.ScriptModule)]


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_special
