"""Calling a module hook by hook, so that a rehearsal or the loop can decide what each does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._core import hooks
from ..._core.alignment import including_all
from ..._core.hooks import Hook, Passage
from ..._core.runtime import BatchNorm, pytree
from ..._functional.normalization import batch_norm_of

Pass = Callable[[Hook, Passage], Passage]


def _forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch's own batch norm would call other ranks, or read its counter."""
    forward = type(module).forward
    is_counting = forward is BatchNorm.forward and module.momentum is None
    if not (module.training and (is_counting or forward is nn.SyncBatchNorm.forward)):
        return hooks.inner_forward(module)(*args, **kwargs)
    (x,) = (*args, *kwargs.values())
    return batch_norm_of(module, x, including_all(x), isinstance(module, nn.SyncBatchNorm))


def call_module(module: nn.Module, args: Any, kwargs: Any, run_hook: Pass) -> Any:
    """Returns the module's result. Some batch norms become one call that a function mode sees."""
    if not (around := hooks.hooks_of(module)):
        return _forward(module, args, kwargs)
    passage = Passage(args, kwargs)
    for hook in around:
        passage = run_hook(hook, passage) if hook.is_before else passage
    passage = passage._replace(result=_forward(module, passage.args, passage.kwargs))
    for hook in around:
        passage = passage if hook.is_before else run_hook(hook, passage)
    return passage.result


def with_fetched_dtypes(hook: Hook, passage: Passage) -> Passage:
    """Does to the values what a hook that fetches weights would do, and nothing for any other."""
    if hook.purpose is not hooks.Purpose.WEIGHTS:
        return passage
    form = hooks.fetched_as(hook.module)

    def cast(x: Tensor) -> Tensor:
        dtype = form.inputs if hook.is_before else form.outputs
        return x.to(dtype) if dtype and x.is_floating_point() else x

    if hook.is_before:
        return Passage(*pytree.tree_map_only(Tensor, cast, (passage.args, passage.kwargs)))
    return passage._replace(result=pytree.tree_map_only(Tensor, cast, passage.result))
