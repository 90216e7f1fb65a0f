"""Skipping the padding of prompts on the CPU, where `generate` runs without a graph.

The padding repeats one token, and in most models its rows stay equal through all layers. Equal rows
have equal products, so this rests on no knowledge of the model or its mask.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._core import runtime, tracing

_LEAST_SAVED = 2**21  # multiply-adds, for which it pays to gather the rows
_LEAST_SHARE = 0.1  # of the rows, for which it pays to compare them


def pays(rows: int, repeats: int, entries: int) -> bool:
    """For a weight with that many entries."""
    return repeats >= _LEAST_SHARE * rows and repeats * entries >= _LEAST_SAVED


def _new_rows(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Returns whether each row differs from the one before it, if enough of them do not."""
    is_plain = all(x is None or type(x) in runtime.PLAIN_TYPES for x in (input, weight, bias))
    if not is_plain or input.is_nested or input.ndim < 3 or input.shape[-2] < 8:
        return None
    if not input.is_cpu or weight.ndim != 2 or not input.numel() or torch.is_grad_enabled():
        return None
    rows = input.flatten(0, -2)
    if not pays(len(rows), int((rows[1:, 0] == rows[:-1, 0]).sum()), weight.numel()):
        return None
    return F.pad((rows[1:] - rows[:-1]).abs().sum(1) != 0, (1, 0), value=True)


def _linear(is_new: Tensor | None, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if is_new is None:
        return F.linear(input, weight, bias)
    y = F.linear(input.flatten(0, -2).index_select(0, is_new.nonzero()[:, 0]), weight, bias)
    return y.index_select(0, is_new.cumsum(0) - 1).unflatten(0, input.shape[:-1])


def linear(*args: Any, **kwargs: Any) -> Tensor:
    """As `F.linear`, but a row that equals the one before it gets a copy of that one's result."""
    return _linear(_new_rows(*args, **kwargs), *args, **kwargs)


class WithoutRepeats(TorchFunctionMode):
    """Within it, this thread's `F.linear` is `linear`."""

    def __init__(self) -> None:
        super().__init__()
        self._work = self._skipped = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or not runtime.is_eager() or len(args) < 2:
            return func(*args, **kwargs or {})
        is_new = _new_rows(*args, **kwargs or {})
        y = _linear(is_new, *args, **kwargs or {})
        self._work += (work := y.numel() * args[1].shape[-1])
        self._skipped += 0 if is_new is None else work * float((~is_new).float().mean())
        return y

    def share_skipped(self) -> float:
        return self._skipped / max(self._work, 1)

    def is_innermost(self) -> bool:
        return tracing.innermost_function_mode() is self
