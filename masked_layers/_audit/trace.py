"""One forward pass, seen as a tree of module calls."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.runtime import pytree
from .._models.calls.containers import closed
from .._models.forwards import is_masked
from .._models.sequential.container import masked_by_rule
from .._models.trust.rehearsal import is_rehearsing
from .isolation import Isolation


def find_tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    """The dense tensors in nested tuples, lists, mappings and dataclasses, by where they are."""
    if isinstance(value, Tensor):
        return {path: value} if value.layout == torch.strided and not value.is_nested else {}
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(part.name, getattr(value, part.name, None)) for part in dataclasses.fields(value)]
    elif isinstance(value, (SimpleNamespace, torch.distributions.Distribution)):
        items = vars(value).items()
    return {
        where: tensor
        for key, item in items
        for where, tensor in find_tensors(item, f"{path}/{key}").items()
    }


class Key(NamedTuple):
    """Names one tensor of a forward pass."""

    path: str
    number: int  # earlier calls of the same module
    role: str  # "input", "output" or "buffer"
    place: str  # in the nested value


@dataclasses.dataclass
class Call:
    """One call of a module. Its errors are relative, and 0 within rounding."""

    path: str
    module: nn.Module
    number: int
    children: list["Call"] = dataclasses.field(default_factory=list)
    errors: dict[Key, float] = dataclasses.field(default_factory=dict)
    outputs: dict[Key, Tensor] = dataclasses.field(default_factory=dict)  # the model's only
    has_wrong_length: bool = False

    def key(self, role: str, place: str) -> Key:
        return Key(self.path, self.number, role, place)

    def error(self, role: str) -> float | None:
        """The worst error, or None if nothing could be compared."""
        return max((error for key, error in self.errors.items() if key.role == role), default=None)

    def walk(self) -> Iterator["Call"]:
        """This call and all inside it, in the order that they return."""
        for child in self.children:
            yield from child.walk()
        yield self


class Observer:
    """Is shown the tensors of each call as it happens, before any in-place change to them."""

    looks_into_masked_models = False  # whose graphs would be captured anew for its hooks

    def __init__(self) -> None:
        self.running: list[Call] = []  # after an exception, the calls that it interrupted
        self.is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a backward pass, in which activation checkpointing calls modules again."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        """A call begins."""

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        """A call has returned."""


def trace(state: Isolation, inputs: Mapping[str, Any], observer: Observer) -> Call:
    """Run `model(**inputs)` on scratch state and copies of the inputs."""
    numbers: Counter[str] = Counter()
    model, running = state.model, observer.running

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not (observer.is_paused or is_rehearsing()):
            call = Call(path, module, numbers[path])
            numbers[path] += 1
            running[-1].children.append(call)
            running.append(call)
            observer.enter(call, find_tensors((args, kwargs)))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if not (observer.is_paused or is_rehearsing()):
            while running[-1].module is not module:  # the model caught a child's exception
                running.pop()
            observer.leave(running[-1], find_tensors(output))
            running.pop()

    inputs = pytree.tree_map_only(Tensor, torch.clone, dict(inputs))
    root = Call("", model, 0)
    unhooked = {model, *masked_by_rule(model)}  # a hook would change how these are run
    for module in () if observer.looks_into_masked_models else model.modules():
        if is_masked(module):
            unhooked.update(part for part in module.modules() if part is not module)
    with state.scratch(), ExitStack() as hooks:
        for path, module in model.named_modules():
            if module not in unhooked and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(enter, path)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        running.append(root)
        observer.enter(root, find_tensors(inputs))
        outputs = find_tensors(model(**closed(inputs)))
        observer.leave(root, outputs)
        root.outputs = {root.key("output", p): t.detach().clone() for p, t in outputs.items()}
    return root
