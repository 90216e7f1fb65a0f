"""The surroundings of an audit, which leaves no trace on the model."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._core.runtime import PLAIN_TYPES
from .._models.trust.places import Form, Place, Stream, Values, is_dense, is_equal
from .._models.trust.reach import Reach
from .._models.trust.state import State


def _places_in(model: nn.Module, *others: object) -> list[Place]:
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return Reach(model, *others, opened={*packages, "torch", "types", "argparse"}).places


def _streams_of(model: nn.Module, device: torch.device) -> list[Place]:
    """The random generators that a model might draw from: the global ones, and its own."""
    numpy = sys.modules.get("numpy.random")  # only if somebody has imported it
    shared = torch.default_generator, random.random, numpy and numpy.rand
    streams: list[Place] = [own for own in _places_in(model, shared) if isinstance(own, Stream)]
    for own in {device, *(tensor.device for tensor in (*model.parameters(), *model.buffers()))}:
        if own.type not in ("cpu", "meta"):
            module = torch.get_device_module(own)
            pair = partial(module.get_rng_state, own), partial(module.set_rng_state, device=own)
            streams.append(Stream(str(own), *pair, is_equal))
    return streams


class Isolation:
    """It keeps one copy of each of the model's tensors for as long as it lives."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.streams = model, _streams_of(model, device)
        self._copies: dict[int, State] = {}

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Put back whatever the block changes in the model, apart from its generators."""
        places = [own for own in _places_in(self.model) if not isinstance(own, Stream)]
        with ExitStack() as undo:
            undo.callback(State(places).restore)
            for place in [own for own in places if isinstance(own, Form)]:
                if type(x := place.tensor) in PLAIN_TYPES and is_dense(x):
                    if id(x) not in self._copies:
                        self._copies[id(x)] = State([Values(place.name, x)])
                    undo.callback(self._copies[id(x)].restore)
            yield

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The surroundings of an audit: eager, on scratch state, with the random state kept."""
        with ExitStack() as undo:
            undo.callback(State(self.streams).restore)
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
