"""Sums over processes. Without an initialised process group there is one process."""

from typing import Any, Optional

import torch
from torch import Tensor
from torch import distributed as dist

from .transfers import send

# A string, because builds of torch without distributed support lack the class.
ProcessGroup = Optional["dist.ProcessGroup"]


def world_size(group: ProcessGroup) -> int:
    """The number of processes in `group`, which must contain this one."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(
            f"process_group must contain this process, but rank {dist.get_rank()} is not in it."
        )
    return size


def sum_over_ranks(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of `tensor` over all ranks, in one collective. It is differentiable."""
    if world_size(group) == 1:
        return tensor
    if not torch.compiler.is_dynamo_compiling():  # torch 2.6 cannot trace the group's backends
        tensor = send(tensor, collective_device(tensor.device, group))
    return _SumOverRanks.apply(tensor, group)


def collective_device(own: torch.device, group: ProcessGroup) -> torch.device:
    """Where a tensor must be to meet those of the other ranks. NCCL takes none on the CPU."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    for kind, backend in backends.items():
        if backend != backends.get("cpu") and kind != "cpu":
            module = torch.get_device_module(kind)
            # Given both, the ranks must choose alike, also one whose tensor is an idle CPU zero.
            if own.type != kind and ("cpu" not in backends or module.is_initialized()):
                return torch.device(kind, module.current_device())
    return own if own.type in backends else torch.device("cpu")


def gather_objects(own: Any, group: ProcessGroup) -> list[Any]:
    """Each rank's object. An accelerator waits."""
    gathered = [None] * world_size(group)
    dist.all_gather_object(gathered, own, group)
    return gathered


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None
