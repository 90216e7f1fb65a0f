"""Writing a Python function of plain torch calls, in which nothing is computed twice."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._core.dtypes import widest_float
from ..._core.symbols import OPERATIONS
from .regions import checkpoint_regions

Data = Any  # stands for a tensor or a number of the running program

_ON_TENSORS: dict[str, Any] = {"not": torch.logical_not, "pos": torch.positive}
_ON_TENSORS |= {"lshift": torch.bitwise_left_shift, "rshift": torch.bitwise_right_shift}
_ON_NUMBERS = {"min": torch.sym_min, "max": torch.sym_max, "float": torch.sym_float}
_ON_NUMBERS |= {"sqrt": torch.sym_sqrt}
_ON_FLOATS = {"float", "truediv", "sqrt", "log2", "sin", "cos", "tan", "tanh"}


def _as_float(x: Tensor) -> Tensor:
    return x.to(widest_float(x.device))


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Program(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self._constants: list[Any] = []
        self._known: dict[str, fx.Proxy] = {}
        self.region: int | None = None  # the checkpointed function that calls now belong to

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["region"] = self.region if node.op.startswith("call") else None
        return node

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        key = repr((kind, target, self.create_arg(args), self.create_arg(kwargs)))
        if key not in self._known:
            self._known[key] = super().create_proxy(kind, target, args, kwargs, *rest, **more)
        return self._known[key]

    def argument(self, name: str) -> Data:
        return self.create_proxy("placeholder", name, (), {})

    def constant(self, value: Any) -> Data:
        """An object that source code cannot spell."""
        self._constants.append(value)
        return self.create_proxy("get_attr", "constants", (), {})[len(self._constants) - 1]

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Data:
        return self.create_proxy("call_function", function, args, kwargs)

    def draw(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Data:
        """A call that gives another result each time."""
        return super().create_proxy("call_function", function, args, kwargs)

    def call_object(self, function: Callable[..., Any], *args: Any) -> Data:
        """Calls what source code cannot spell. It may give another result each time."""
        return self.draw(_call, self.constant(function), *args)

    def on_numbers(self, operation: str, *values: Any) -> Data:
        """A step of an expression in the widths."""
        function: Any = _ON_NUMBERS.get(operation, OPERATIONS[operation])
        return self.call(function, *values)

    def on_tensors(self, operation: str, *values: Any) -> Data:
        """A step of an expression in the lengths `[N]`. Floats are as wide as Python's."""
        if operation in _ON_FLOATS or any(isinstance(value, float) for value in values):
            values = tuple(
                self.call(_as_float, own) if isinstance(own, fx.Proxy) else own for own in values
            )
        first, *rest = sorted(values, key=lambda value: not isinstance(value, fx.Proxy))
        if operation in ("min", "max"):
            return getattr(first, "clamp_max" if operation == "min" else "clamp_min")(*rest)
        if operation in ("floor", "ceil", "trunc", "round"):
            return first.round(decimals=rest[0]) if rest else getattr(first, operation)().long()
        if operation in ("float", "is_integer"):
            return first if operation == "float" else first == first.floor()
        function = getattr(operator, f"__{operation}__", None) or getattr(torch, operation)
        return self.call(_ON_TENSORS.get(operation, function), *values)

    def finish(self, results: Sequence[Any], checkpoints: bool = False) -> Callable[..., Any]:
        self.graph.output(self.create_arg(tuple(results)))
        for node in reversed(self.graph.nodes):
            if node.op.startswith("call") and not node.users:
                self.graph.erase_node(node)
        if checkpoints:
            checkpoint_regions(self.graph, self._constants)
        return fx.GraphModule({"constants": self._constants}, self.graph).forward
