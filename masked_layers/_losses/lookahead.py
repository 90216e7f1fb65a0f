"""Seeing the rest of an accumulation window in Lightning's loader, which has no public way.

Everything that this library assumes of Lightning's private loops is in this file.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .held import HeldBatches

_END = object()


def is_skipping_backward(trainer: Any) -> bool:
    """Whether this is the epoch in which SWA only updates batch norm."""
    return getattr(trainer.fit_loop, "_skip_backward", False)


class _Peekable(Iterator[Any]):
    def __init__(self, source: Iterator[Any], loader: Any) -> None:
        self._source, self._loader = source, loader
        self.ahead: deque[tuple[Any, Any]] = deque()  # each item, and the loader's state before it

    def __next__(self) -> Any:
        item = self.ahead.popleft()[0] if self.ahead else next(self._source)
        if item is _END:
            raise StopIteration
        return item

    def peek(self, count: int, held: HeldBatches) -> list[Any]:
        while len(self.ahead) < count and not (self.ahead and self.ahead[-1][0] is _END):
            state = copy.deepcopy(self._loader._state_dicts())
            item: Any = next(self._source, _END)
            if item is not _END:
                held.add(item[0])
            self.ahead.append((item, state))
        return [item for item, _ in self.ahead if item is not _END]


def look_ahead(trainer: Any, on_window: Callable[[list[Any]], None]) -> None:
    """Have `on_window` called with a window's batches, as the loader gave them, before it runs."""
    fetcher = getattr(trainer.fit_loop, "_data_fetcher", None)
    if getattr(fetcher, "looks_ahead", False):
        return
    if hasattr(fetcher, "_batch_idx"):
        raise RuntimeError("count= needs batches from Lightning, not a `dataloader_iter` step.")
    if not (
        all(hasattr(fetcher, name) for name in ("iterator", "batches", "done", "combined_loader"))
        and hasattr(fetcher.combined_loader, "_state_dicts")  # type: ignore[union-attr]
    ):
        raise RuntimeError(
            "ExactLossAveraging(count=...) cannot look ahead, since this version of Lightning has "
            "changed its data fetcher. Use counted_windows in a loop of your own, or Lightning 2.6."
        )
    fetch, is_first = type(fetcher).__next__, True  # type: ignore[union-attr]

    def fetch_and_look(self: Any) -> Any:
        nonlocal is_first
        item = fetch(self)
        index, size = trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.accumulate_grad_batches
        if (is_first or index % size == 0) and not is_skipping_backward(trainer):
            is_first = False  # a resumed run may begin within a window
            wanted = int(min(size - index % size, trainer.num_training_batches - index))
            items = [item, *self.batches]
            if not self.done:
                if not isinstance(self.iterator, _Peekable):
                    self.iterator = _Peekable(self.iterator, self.combined_loader)
                held = HeldBatches()
                for batch, _, _ in items:
                    held.add(batch)
                items += self.iterator.peek(wanted - len(items), held)
            on_window([batch for batch, _, _ in items[:wanted] if batch is not None])
        return item

    # A hook would come too late for the first batch, which is then converted and moved.
    members = {"__next__": fetch_and_look, "looks_ahead": True}
    fetcher.__class__ = type(type(fetcher).__name__, (type(fetcher),), members)


def rewind_in_checkpoint(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Store a resumable loader as it was before it was read ahead."""
    iterator = getattr(getattr(trainer.fit_loop, "_data_fetcher", None), "iterator", None)
    stored = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    if isinstance(iterator, _Peekable) and iterator.ahead and "combined_loader" in stored:
        stored["combined_loader"] = iterator.ahead[0][1]
