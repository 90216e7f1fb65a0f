"""Running a model without leaving a trace on it."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


def _accelerators(model: nn.Module, device: torch.device) -> set[torch.device]:
    devices = {device, *(tensor.device for tensor in (*model.parameters(), *model.buffers()))}
    return {device for device in devices if device.type not in ("cpu", "meta")}


class Randomness:
    """The global random generators that a model might draw from."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._devices = list(_accelerators(model, device))
        self._numpy = sys.modules.get("numpy.random")  # only if somebody has imported it

    def save(self) -> dict[Any, Any]:
        state: dict[Any, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if self._numpy:
            state["numpy"] = self._numpy.get_state()
        return state | {d: torch.get_device_module(d).get_rng_state(d) for d in self._devices}

    def restore(self, state: dict[Any, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if self._numpy:
            self._numpy.set_state(state["numpy"])
        for device in self._devices:
            torch.get_device_module(device).set_rng_state(state[device], device)

    def has_moved_since(self, state: dict[Any, Any]) -> bool:
        now = self.save()
        if self._numpy:
            (_, key, *rest), (_, old_key, *old_rest) = now["numpy"], state["numpy"]
            if rest != old_rest or (key != old_key).any():
                return True
        generators = ["torch", *self._devices]
        return now["python"] != state["python"] or any(
            not torch.equal(now[name], state[name]) for name in generators
        )


@contextmanager
def scratch_state(model: nn.Module) -> Iterator[None]:
    """Let the model run on copies of its buffers and containers, then put every attribute back."""
    copies: dict[int, torch.Tensor] = {}  # tied tensors stay tied
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # its state lives outside of Python
                undo.callback(setattr, module, "training", module.training)
                for buffer in module.buffers(recurse=False):
                    undo.callback(buffer.data.copy_, buffer.clone())
                continue
            attributes = vars(module)
            undo.callback(attributes.update, dict(attributes))
            undo.callback(attributes.clear)
            for name, value in attributes.items():
                if isinstance(value, (dict, list, set)):
                    attributes[name] = copy.copy(value)
                elif isinstance(value, torch.Tensor) and not value.requires_grad:
                    attributes[name] = copies.setdefault(id(value), value.clone())
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                undo.callback(module.weight.data.copy_, module.weight.detach().clone())
        yield


@contextmanager
def isolated(model: nn.Module, randomness: Randomness) -> Iterator[None]:
    """The surroundings of a whole audit: eager, on scratch state, with the random state kept."""
    with ExitStack() as undo:
        undo.callback(randomness.restore, randomness.save())
        # The fast path of torch's transformer hides its activations in nested tensors.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(scratch_state(model))
        yield
