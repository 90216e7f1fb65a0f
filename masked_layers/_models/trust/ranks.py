"""Models whose forward talks to other ranks, which would not repeat an extra run."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

NO_LOOP = (
    "The model's layers are sharded, so each call of one waits for all ranks. It cannot run on one "
    "sample at a time, since the ranks' batches may differ in size. Use mask_model without alone=, "
    "or shard only the module that wraps it."
)


def is_sharded(module: nn.Module) -> bool:
    """Whether each call of it gathers its parameters. By name, since the import takes a second."""
    names = {kind.__name__ for kind in type(module).__mro__}
    return bool(names & {"FSDPModule", "FullyShardedDataParallel"})


def bar_to_masking(modules: Iterable[nn.Module]) -> str | None:
    """Names a way of sharding inner layers whose calls to other ranks we cannot keep in step."""
    for module in modules:
        if "FullyShardedDataParallel" in {kind.__name__ for kind in type(module).__mro__}:
            return "FullyShardedDataParallel"
        if any(hasattr(x, "ds_id") for x in module.parameters(recurse=False)):
            return "DeepSpeed's ZeRO-3"
    return None


def is_collective(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


class _Done:
    def wait(self, *_: Any) -> bool:
        return True


def as_the_only_rank(function: Any, args: Any, kwargs: Any) -> Any:
    """A collective that sends nothing. What it gathers is this rank's part, for every rank."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    values: list[Any] = [*given.values(), None, None]
    (first, second), name = values[:2], function.__name__
    if name == "all_gather":
        for part in first:
            part.data.copy_(second)
    elif name in ("all_gather_into_tensor", "all_gather_single"):
        first.data.view(-1, second.numel()).copy_(second.detach().flatten())
    return _Done() if given.get("async_op") else None


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
