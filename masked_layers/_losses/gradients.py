"""Noticing that a window's gradients were thrown away, or never arrived."""

import weakref
from typing import Any

from torch import Tensor

from .._core.runtime import PLAIN_TYPES, version_of


def _stamp(grad: Tensor | None) -> tuple[Any, int] | None:
    return None if grad is None else (weakref.ref(grad), version_of(grad))


def _is_unchanged(grad: Tensor | None, stamp: tuple[Any, int] | None) -> bool:
    if grad is None or stamp is None:
        return grad is None
    # FSDP adds into a sharded gradient without counting a version.
    return type(grad) in PLAIN_TYPES and stamp[0]() is grad and stamp[1] == version_of(grad)


class GradientWatch:
    """Follows the gradients of some parameters through one window, without reading values."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._at_start = [_stamp(parameter.grad) for parameter in parameters]
        self._witness: tuple[Tensor, int] | None = None  # a parameter, and its gradient's version

    def look(self, has_failed: bool = False) -> None:
        """Note the state after a backward pass. One that failed may have left nothing."""
        holder = next((p for p in self._parameters if p.grad is not None), None)
        if holder is not None and holder.grad is not None:
            self._witness = (holder, version_of(holder.grad))
        elif has_failed:
            self._witness = (self._parameters[0], -1)

    def were_cleared(self) -> bool:
        """Whether `zero_grad` has run since `look`. Values are read only if one has changed."""
        if self._witness is None:
            return False
        holder, version = self._witness
        if holder.grad is not None and version_of(holder.grad) == version:
            return False
        grads = (p.grad for p in self._parameters if p.grad is not None)
        return not any(grad.is_sparse or grad.any() for grad in grads)

    def have_arrived(self) -> bool:
        """Whether any gradient was written since the window began."""
        pairs = zip(self._parameters, self._at_start, strict=True)
        return not all(_is_unchanged(parameter.grad, stamp) for parameter, stamp in pairs)
