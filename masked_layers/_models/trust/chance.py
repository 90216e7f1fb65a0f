"""Operators that draw random numbers, with a fixed value in place of each draw."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._core import tracing

_QUANTILE = 0.75  # a layer that is dropped with any lower probability then runs
_RATES = ("dropout_p", "dropout")
_FILLED = {"bernoulli", "uniform", "normal", "exponential", "random", "cauchy", "log_normal"}
_FILLED |= {"geometric", "poisson", "_standard_gamma"}


@functools.lru_cache(1024)
def is_random(op: tracing.Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _expected(name: str, arguments: dict[str, Any]) -> Any:
    """What stands for a draw. Dropout then keeps each entry as it is."""
    if name == "bernoulli":
        return arguments.get("p", arguments["self"])
    if name in ("poisson", "_standard_gamma"):
        return arguments["self"]
    if name == "uniform":
        return arguments["from"] + _QUANTILE * (arguments["to"] - arguments["from"])
    if name.startswith("randint") or name == "random":
        low = arguments.get("low", arguments.get("from", 0))
        return low + int(_QUANTILE * ((arguments.get("high", arguments.get("to")) or low) - low))
    return arguments.get("mean", 0) + _QUANTILE * arguments.get("std", 1)


def _empty_result(op: tracing.Operator, arguments: dict[str, Any]) -> Tensor:
    """The meta device gives its form, and has no generator to draw from."""
    if written := tracing.written_by(op):
        return arguments[written[0]]
    tensors = [own for own in arguments.values() if isinstance(own, Tensor)]
    device = arguments.get("device") or (tensors[0].device if tensors else "cpu")
    on_meta = {
        k: own.to("meta") if isinstance(own, Tensor) else own for k, own in arguments.items()
    }
    others = {"device": "meta", "generator": torch.Generator()}
    on_meta |= {name: own for name, own in others.items() if name in arguments}
    args, kwargs = tracing.unbound(op, on_meta)
    return torch.empty_like(op(*args, **kwargs), device=device)


def without_chance(op: tracing.Operator, arguments: dict[str, Any]) -> Any:
    """The result of a random operator. No generator that anyone else has is touched."""
    name = tracing.name_of(op).removesuffix("_")
    if name == "native_dropout":
        return arguments["input"].clone(), torch.ones_like(arguments["input"], dtype=torch.bool)
    if name == "multinomial" and not tracing.written_by(op):
        weights, count = arguments["self"], arguments["num_samples"]
        if arguments["replacement"]:
            return weights.argmax(-1, keepdim=True).repeat_interleave(count, -1)
        return weights.topk(count).indices
    if name == "randperm":
        y = _empty_result(op, arguments)
        return y.copy_(torch.arange(len(y), device=y.device))
    if name in _FILLED or name.startswith("rand"):
        y, value = _empty_result(op, arguments), _expected(name, arguments)
        return y.copy_(value) if isinstance(value, Tensor) else y.fill_(value)
    changed: dict[str, Any] = {own: 0.0 for own in _RATES if own in arguments}
    if "dropout" in name and arguments["p"] and arguments["train"]:
        x = next(iter(arguments.values()))
        return x if tracing.written_by(op) else x.clone()
    if "generator" in arguments:
        device = next(own.device for own in arguments.values() if isinstance(own, Tensor))
        changed["generator"] = torch.Generator(device).manual_seed(0)
    args, kwargs = tracing.unbound(op, arguments | changed)
    return op(*args, **kwargs)
