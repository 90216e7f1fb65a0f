"""Noticing that a batch was counted, but never backpropagated."""

import weakref
from collections.abc import Mapping

from torch import Tensor

from .._core.runtime import is_free_to_read
from .tally import Tally

SKIPPED = (
    "A batch of this window was scaled but never backpropagated. It was counted beforehand, so "
    "the other batches' gradients are too small. To drop a batch whose loss is NaN, break out of "
    "the window and zero the gradients, or use GradientAverager, which counts during backward."
)


class Backlog:
    """The scaled losses of one window that still wait for their backward pass."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[weakref.ref, Tensor, list[Tensor]]] = {}
        self._added = 0

    def add(self, scaled: Tensor, tallies: Mapping[str, Tally]) -> None:
        number, self._added = self._added, self._added + 1

        def arrive(_: Tensor) -> None:
            self._waiting.pop(number, None)

        weights = [tally.weight for tally in tallies.values()]
        self._waiting[number] = weakref.ref(arrive), scaled.detach(), weights
        if scaled.requires_grad:
            scaled.register_hook(arrive)  # which lives as long as the graph

    def has_skipped(self, is_final: bool) -> bool:
        """Until the window is left, a finite loss whose graph is alive may still have its turn."""
        return len(self._waiting) < self._added and any(
            (is_final or hook() is None or (is_free_to_read(loss) and not loss.isfinite()))
            and any(weights)
            for hook, loss, weights in self._waiting.values()
        )
