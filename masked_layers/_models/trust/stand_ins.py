"""Tensors that take the place of a model's own while it is rehearsed. The model keeps its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import hooks, runtime
from .places import Form, is_dense
from .ranks import is_sharded
from .reach import Reach

_NESTING = {list, tuple, dict}


class Weight(NamedTuple):
    """A parameter or a buffer that lies in its table only while a module's call lasts."""

    table: dict[str, Any]
    name: str
    is_absent: bool  # between calls, when it is sharded or on the meta device


def fetched_by(module: nn.Module) -> Iterator[Weight]:
    """Yields the weights that the module's hooks fetch, without those of inner hooks."""
    waiting = [module]
    while waiting:
        part = waiting.pop()
        for table, name, x in hooks.own_tensors(part):
            is_shard = is_sharded(module) and isinstance(x, nn.Parameter)
            yield Weight(table, name, is_shard or x.is_meta)
        waiting += [child for child in part.children() if not hooks.fetches_weights(child)]


def is_plain(x: Any) -> bool:
    return type(x) in runtime.PLAIN_TYPES and is_dense(x)


def _is_all_zero(x: Tensor) -> bool:
    return x.numel() > 0 and not x[(0,) * x.ndim] and not x.any()


def _noise(shape: Any, like: Tensor, generator: torch.Generator) -> Tensor:
    """Returns values of a usual size for a weight: around 0 for a matrix, and else above it."""
    values = torch.rand(shape, generator=generator, device="cpu")
    values = (
        (values - 0.5) * 2 / like.shape[1:].numel() ** 0.5 if like.ndim > 1 else values / 2 + 0.25
    )
    return values


class StandIns:
    def __init__(self, reach: Reach) -> None:
        """Absent weights get one at once, since fetching them would call other ranks."""
        self._reach, self._generator = reach, torch.Generator().manual_seed(0)
        self._by_id: dict[int, tuple[Tensor, Tensor]] = {}  # the originals must stay alive
        self._pools: dict[Any, Tensor] = {}
        self.has_other_values = bool(reach.fetching)  # or else they only take the gradients
        for module in reach.fetching:
            form = hooks.fetched_as(module)
            for table, name, is_absent in fetched_by(module):
                if is_absent:
                    self._by_id[id(table[name])] = table[name], self._absent(table[name], form)

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def _absent(self, x: Tensor, form: hooks.Fetched) -> Tensor:
        """Weights of one form share their memory, or these would be the whole model."""
        dtype = form.weights if form.weights and x.is_floating_point() else x.dtype
        if (key := (x.shape, dtype, form.device)) not in self._pools:
            self._pools[key] = _noise(x.shape, x, self._generator).to(form.device, dtype)
        return self._pools[key].detach().requires_grad_(x.requires_grad)

    def for_a_check(self, opens_gates: bool) -> list[Tensor]:
        """Stands in for all that has a gradient, so that no hook of theirs fires, and returns it.

        With `opens_gates`, a tensor of zeros gets other values, so that what it multiplies shows.
        """
        reach = self._reach
        for x in [place.tensor for place in reach.places if isinstance(place, Form)]:
            if not is_plain(x) or id(x) in reach.cached or id(x) in self._by_id:
                continue  # a graph makes anew what a cache holds
            if opens_gates and x.is_floating_point() and _is_all_zero(x):
                values, self.has_other_values = _noise(x.shape, x, self._generator).to(x), True
                self._by_id[id(x)] = x, values.requires_grad_(x.requires_grad)
            elif x.requires_grad:
                self._by_id[id(x)] = x, x.detach().requires_grad_()
        return [own for _, own in self._by_id.values() if own.requires_grad]

    def originals(self) -> dict[int, Tensor]:
        """Returns each of the model's tensors by the id of its stand-in."""
        return {id(own): x for x, own in self._by_id.values()}

    def tensors(self) -> list[Tensor]:
        return [own for _, own in self._by_id.values()]

    def swapped(self, value: Any) -> Any:
        """Returns a tensor, or the arguments of a torch function, with the stand-ins."""
        if not self._by_id:
            return value
        if (kind := type(value)) is dict:
            return dict(zip(value, self.swapped([*value.values()]), strict=True)) if value else {}
        if kind is not list and kind is not tuple:
            return pair[1] if (pair := self._by_id.get(id(value))) else value
        is_left = self._by_id.keys().isdisjoint(map(id, value))
        if is_left and _NESTING.isdisjoint(map(type, value)):  # as in most calls
            return value
        return kind(map(self.swapped, value))
