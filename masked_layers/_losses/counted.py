"""Gradients of several terms that do not depend on how the batch is cut, in any loop."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .._core.checks import as_size, check_positive
from .._core.collectives import ProcessGroup, sum_over_ranks, world_size
from .._core.runtime import uncompiled
from .backlog import SKIPPED, Backlog
from .counts import Count, TermCounts, Weights, as_weight, check_late_windows, scales_for, stack
from .graph import Route
from .guard import guarded
from .held import HeldBatches
from .reported import reported
from .tally import Tally

Batch = TypeVar("Batch")


def counted_windows(
    batches: Iterable[Batch],
    size: int,
    count: Count,
    process_group: ProcessGroup = None,
    *,
    divided_by: float = 1,
) -> Iterator["CountedWindow[Batch]"]:
    """Cut batches into accumulation windows whose gradient is that of the uncut batch.

    Iterate over a window for its batches, and backpropagate `window.scale({term: tally})` for
    each. `window.tallies` then holds each term over the window and the ranks. Every rank must run
    the same number of windows. One window of batches is held at a time.

    Args:
        batches: Any iterable, such as a DataLoader. One that refills a buffer is an error.
        size: The batches in a window. The last may have fewer.
        count: Maps a batch to `{term: weight}`, the weights that its tallies will have. A term
            that is left out counts 0. A wrong count raises an error before the optimizer's step,
            or one window later on an accelerator.
        process_group: The ranks that DDP or FSDP averages gradients over. None means all.
        divided_by: What a framework divides each loss by before backward.

    Example:
        >>> w = torch.ones((), requires_grad=True)
        >>> batches = [torch.tensor([8.0]), torch.tensor([2.0, 2.0, 2.0])]
        >>> for window in counted_windows(batches, 2, lambda x: {"error": len(x)}):
        ...     for x in window:
        ...         window.scale({"error": Tally.of(w * x, x > 0)}).backward()
        >>> window.tallies["error"].mean(), w.grad
        (tensor(3.5000), tensor(3.5000))
    """
    size = as_size("size", size)
    check_positive("divided_by", divided_by)
    if not callable(count):
        raise TypeError(f"count must be a function of one batch, got {type(count).__name__}.")
    return _windows(iter(batches), size, _Run(count, process_group, divided_by))


class _Run:
    """What the windows of one call share."""

    def __init__(self, count: Count, group: ProcessGroup, divided_by: float) -> None:
        self.counts, self.divided_by, self._has_warned = TermCounts(count, group), divided_by, False

    def before_backward(self, route: Route) -> None:
        self._has_warned = self._has_warned or route.warn_if_divided(self, self.divided_by)

    def after_backward(self, has_failed: bool) -> None:
        pass


def _windows(batches: Iterator[Batch], size: int, run: _Run) -> Iterator["CountedWindow[Batch]"]:
    while window := CountedWindow([*map(HeldBatches().add, islice(batches, size))], run):
        run.counts.open(window._batches, run.divided_by)
        yield window
        window._leave()
    check_late_windows()


class CountedWindow(Generic[Batch]):
    """The batches of one optimizer step. See `counted_windows`."""

    def __init__(self, batches: list[Batch], run: _Run) -> None:
        self._batches, self._run, self._size = batches, run, len(batches)
        self._handed_out = self._scaled = 0
        self._is_iterating = self._is_over = False
        self._tallies: dict[str, Tally] | None = None
        self._backlog: Backlog | None = Backlog()  # None once a skipped batch is reported

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Batch]:
        self._check_current()
        self._is_iterating = True
        for number in range(self._size):
            self._handed_out = number + 1
            yield self._batches[number]
        self._is_iterating = False
        if self._scaled:  # or else the batches were only listed
            self._close()

    @uncompiled
    def scale(self, tallies: Mapping[str, Tally]) -> Tensor:
        """Returns the batch's own loss, whose backward adds its share of the gradient."""
        return self._scale(tallies, is_a_share=False)

    def _scale(self, tallies: Mapping[str, Tally], is_a_share: bool) -> Tensor:
        """With `is_a_share`, the values of a window's batches add up to its loss."""
        self._check_current()
        if self._tallies is not None:
            raise RuntimeError(
                f"All {self._size} batches of this window are scaled already. Call scale once "
                "for each batch, with all of its terms."
            )
        scaled = self._run.counts.scale(tallies)
        scaled = scaled if is_a_share else reported(scaled, tallies.values())
        self._run.counts.add(tallies)
        if self._backlog is not None:
            self._backlog.add(scaled, tallies)
        self._scaled += 1
        if self._scaled >= self._size and not self._is_iterating:
            self._tallies = self._run.counts.close()
        return guarded(scaled, self._run)

    @property
    def tallies(self) -> dict[str, Tally]:
        """Each term's detached tally over the window and the ranks."""
        if self._tallies is None and (self._is_over or self._handed_out < self._size):
            raise RuntimeError("window.tallies exists once all of the window's batches are scaled.")
        return self._close()

    def _close(self) -> dict[str, Tally]:
        if self._tallies is None:
            self._tallies = self._run.counts.close()
        if self._backlog is not None and self._backlog.has_skipped(is_final=False):
            self._backlog = None
            raise RuntimeError(SKIPPED)
        return self._tallies

    def _check_current(self) -> None:
        if self._is_over:
            raise RuntimeError(
                "This window was left for the next one. Use each window as it is yielded, "
                "without collecting them in a list."
            )

    def _leave(self) -> None:
        if self._tallies is None and self._scaled >= self._size:
            self._tallies = self._run.counts.close()
        elif self._tallies is None and self._scaled:
            warnings.warn(
                f"A window was left after {self._scaled} of its {self._size} batches. Its "
                "gradients are incomplete, so zero them instead of stepping.",
                stacklevel=3,
            )
        if self._tallies is not None and self._backlog and self._backlog.has_skipped(is_final=True):
            warnings.warn(SKIPPED, stacklevel=3)
        self._batches, self._is_over, self._backlog = [], True, None


def window_scales(weights: Weights, process_group: ProcessGroup = None) -> dict[str, Tensor]:
    """The factor for each loss term's total. `counted_windows` also checks the counts.

    Count first, then backpropagate `Σ scales[name] * tally.total` for each micro-batch. Once DDP
    or FSDP has averaged over ranks, the gradient is that of the uncut batch. This is one
    collective, and every rank must call it with the same names.

    Args:
        weights: For each term, its weight over all of this rank's micro-batches in the window.
            For a regulariser added to every micro-batch, that is their number.
        process_group: The ranks that gradients are averaged over. None means all.

    Returns:
        `ranks / weight over all ranks` for each name, or 0 where that weight is 0.

    Example:
        >>> scales = window_scales({"residue": torch.tensor(4), "pair": 0, "penalty": 2})
        >>> {name: scale.item() for name, scale in scales.items()}
        {'residue': 0.25, 'pair': 0.0, 'penalty': 0.5}
    """
    if not isinstance(weights, Mapping) or not weights:
        raise TypeError(f"weights must map each term's name to its weight, got {weights!r}.")
    names = sorted(weights)  # the same order on every rank
    local = stack([as_weight(f"weights[{name!r}]", weights[name]) for name in names])
    scales = scales_for(sum_over_ranks(local, process_group), world_size(process_group))
    if torch.backends.mps.is_available():  # float64 times a loss there would ask for float64
        scales = scales.float()
    return {name: scales[names.index(name)] for name in weights}
