"""Seeing the loss that a plain loop backpropagates, which no hook of torch's is shown."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._core.runtime import pytree
from .graph import Route, mark_gate

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Owner(Protocol):
    def before_backward(self, route: Route) -> None: ...

    def after_backward(self, has_failed: bool) -> None: ...


def guarded(scaled: Tensor, owner: Owner) -> Tensor:
    """`scaled`, as a tensor that reports to `owner` when it, or a result of it, is used."""
    if scaled.grad_fn is None or type(scaled) is not Tensor:
        return scaled
    mark_gate(scaled, owner)
    scaled.__class__ = _Scaled  # as_subclass would make a view, whose `/=` the graph hides
    return scaled


class _Scaled(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        ours: list[Any] = [
            leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, _Scaled)
        ]
        for tensor in ours:
            tensor.__class__ = Tensor
        try:
            result = _backward(func, args, kwargs) if func in _BACKWARD else func(*args, **kwargs)
        finally:
            for tensor in ours:
                tensor.__class__ = _Scaled
        if type(result) is Tensor and result.grad_fn is not None:
            result.__class__ = _Scaled
        return result


def _backward(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    losses = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
    owners: set[Owner] = set()
    for route in [
        Route.of(loss) for loss in pytree.tree_leaves(losses) if isinstance(loss, Tensor)
    ]:
        route.check_linear()
        for owner in {arrival.owner for arrival in route.arrivals}:
            owner.before_backward(route)
            owners.add(owner)
    has_failed = True
    try:
        result = func(*args, **kwargs)
        has_failed = False
        return result
    finally:
        for owner in owners:
            owner.after_backward(has_failed)
