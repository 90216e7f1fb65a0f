"""Replacing excluded entries. This is a selection and never a product, as `0 * NaN` is NaN."""

import torch
from torch import Tensor

from . import runtime

# ReLU's backward kernel is `where(gate > threshold, x, 0)` with a floating gate. On the CPU it is
# vectorised and `torch.where` is not, which makes it several times faster.
_gated = torch.ops.aten.threshold_backward.default
_gated_into = torch.ops.aten.threshold_backward.grad_input

MIN_GATED_ENTRIES = 2**11
# Above this size a temporary comes fresh from the system, and its page faults outweigh the gain.
MAX_TEMPORARY_ENTRIES = 2**22


def gated(x: Tensor, gate: Tensor) -> Tensor:
    """`x` where the 0/1 floating `gate` is 1, and 0 elsewhere. It is differentiable."""
    return _gated(x, gate, 0.5)


def gate_into(out: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """`gated`, written to `out`, which may be `x` or `gate`."""
    return _gated_into(x, gate, 0.5, grad_input=out)


def as_gate(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask as floats. The CPU converts uint8 far faster than bool."""
    return (mask.view(torch.uint8) if mask.numel() > MIN_GATED_ENTRIES else mask).type(dtype)


def keep(x: Tensor, mask: Tensor, fill: Tensor | float = 0, *, reuse: bool = False) -> Tensor:
    """`x` where `mask` is true and `fill` elsewhere, in `x`'s dtype.

    `reuse` says that `x` is a temporary of the full shape, which may be overwritten.
    """
    is_number = not isinstance(fill, Tensor)
    if runtime.can_tune(x, mask) and x.numel() > MIN_GATED_ENTRIES:
        is_zero = is_number and fill == 0
        in_place = not runtime.records_grad(x) and runtime.is_unbatched(x)
        gate_is_cheap = mask.numel() <= max(MAX_TEMPORARY_ENTRIES, x.numel() // 4)
        if is_zero and in_place and not reuse and mask.shape == x.shape:
            gate = as_gate(mask, x.dtype)
            return gate_into(gate, x, gate)
        if gate_is_cheap and (is_zero or mask.numel() * 4 <= x.numel()):
            gate = as_gate(mask, x.dtype)
            kept = gate_into(x, x, gate) if reuse and in_place else gated(x, gate)
            return kept if is_zero else kept.add_(torch.where(mask, -0.0, _like(fill, x)))
    return torch.where(mask, x, _like(fill, x))


def _like(fill: Tensor | float, x: Tensor) -> Tensor:
    return fill.to(x.dtype) if isinstance(fill, Tensor) else x.new_full((), fill)
