"""One forward pass, seen as a tree of module calls."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .state import scratch_state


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
    return {
        where: tensor
        for key, item in items
        for where, tensor in find_tensors(item, f"{path}/{key}").items()
    }


@dataclasses.dataclass
class Call:
    """One call of a module. The errors are relative, 0 within rounding, and None if unknown."""

    path: str
    module: nn.Module
    number: int  # earlier calls of the same module
    children: list["Call"] = dataclasses.field(default_factory=list)
    input_error: float | None = None
    output_error: float | None = None
    buffer_error: float | None = None

    def walk(self) -> Iterator["Call"]:
        """This call and all inside it, in the order that they return."""
        for child in self.children:
            yield from child.walk()
        yield self


class Observer:
    """Is shown the tensors of each call as it happens, before any in-place change to them."""

    def __init__(self) -> None:
        self.running: list[Call] = []  # after an exception, the calls that it interrupted
        self.is_paused = False

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        """A call begins."""

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        """A call has returned."""


def trace(model: nn.Module, inputs: Mapping[str, Any], observer: Observer) -> Call:
    """Run `model(**inputs)` on scratch state and copies of the inputs."""
    numbers: Counter[str] = Counter()
    running = observer.running

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not observer.is_paused:
            call = Call(path, module, numbers[path])
            numbers[path] += 1
            running[-1].children.append(call)
            running.append(call)
            observer.enter(call, find_tensors((args, kwargs)))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if not observer.is_paused:
            while running[-1].module is not module:  # the model caught a child's exception
                running.pop()
            observer.leave(running[-1], find_tensors(output))
            running.pop()

    inputs = tree_map_only(Tensor, torch.clone, dict(inputs))
    root = Call("", model, 0)
    with scratch_state(model), ExitStack() as hooks:
        for path, module in model.named_modules():
            if module is not model and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(enter, path)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        running.append(root)
        observer.enter(root, find_tensors(inputs))
        observer.leave(root, find_tensors(model(**inputs)))
    return root
