"""A loss whose value is the one to log, and whose gradient is the one to accumulate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .tally import Tally


class _Reported(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scaled: Tensor, value: Tensor) -> Tensor:
        return value.to(scaled, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def reported(scaled: Tensor, tallies: Iterable[Tally]) -> Tensor:
    """Returns the sum of the tallies' means, with the gradient of `scaled`."""
    means = [tally.detach().mean() for tally in tallies]
    return _Reported.apply(scaled, sum(means[1:], means[0])) if means else scaled
