"""Sums over processes. Without an initialised process group there is one process."""

from typing import Any, Optional

import torch
from torch import Tensor
from torch import distributed as dist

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
    return _SumOverRanks.apply(tensor, group) if world_size(group) > 1 else tensor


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
