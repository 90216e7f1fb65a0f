"""A batch in which nothing is included. The model still runs, so that all ranks stay in step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .samples import Samples
from .trees import mapped


def results_for(samples: Samples, run: Callable[[Samples], Any], model: nn.Module) -> Any:
    """Returns zeros in the form of the model's result, which give zero gradients."""
    nothing = torch.zeros((), dtype=torch.bool, device=samples.device)
    tensors = [
        x.where(nothing, torch.ones_like(x)) if role.padded else x
        for x, role in zip(samples.tensors, samples.roles, strict=True)
    ]
    masks = {name: samples.full_mask(name, samples.widths, samples.count) for name in samples.masks}
    norms = [
        module for module in model.modules() if hasattr(module, "running_mean") and module.training
    ]
    if (
        any(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
        and torch.distributed.is_initialized()
    ):
        raise RuntimeError(
            "All samples are empty, which SyncBatchNorm cannot tell the other ranks."
        )
    statistics = [(x, x.clone()) for norm in norms for x in norm.buffers(recurse=False)]
    try:
        result = run(samples.with_values(samples.filled(tensors, masks) | masks))
    finally:
        for x, before in statistics:
            x.data.copy_(before)

    def zeros(y: Any) -> Any:
        return y.where(nothing.to(y.device), y.new_zeros(())) if isinstance(y, Tensor) else y

    return mapped(zeros, result)
