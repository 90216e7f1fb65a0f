"""Where MaskedSequential and the tracker meet: each may be running inside the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import runtime
from ..._core.alignment import as_bool, with_rank
from ..calls.as_the_model import as_given
from ..calls.extents import read_positions
from ..eager.inputs import batch_factors, rolled
from ..eager.layout import Factor, Layout, compressed
from ..eager.tracker import Tracker, watched_by
from ..entry import Entry
from ..forwards import check_eager
from ..held import Held
from ..settings import Settings
from ..sliding.spans import beside, positions

Masked = tuple[Tensor, Tensor]


class _Entries(dict[Any, Entry]):
    """What the checks have found for a layer, which keeps it. Pickles and copies get none of it."""

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, ()


def _entry_for(layer: nn.Module, run: Callable[[Tensor], Tensor], key: Any) -> Entry:
    if not isinstance(entries := vars(layer).get("_masked_entries"), _Entries):
        entries = vars(layer)["_masked_entries"] = _Entries()
    if key not in entries:
        entries[key] = Entry(
            layer, lambda x: run(x), {"mask": {"x": key[0]}}, "included", Settings()
        )
    return entries[key]


def _mask_of(y: Tensor, held: Held) -> Tensor | None:
    """None unless the output is `[N, C, *]` too."""
    if held.joined:
        _, batch, lengths = held.joined[0]
        new = torch.ones(len(y), *[1] * (y.ndim - 1), dtype=torch.bool, device="cpu")
        for axis, each in lengths.items():
            ends = with_rank(torch.tensor(each, device="cpu"), y.ndim)
            new = new & (positions(y.shape[axis], axis, new) < ends)
        return (
            None
            if batch or {0, 1} & {*lengths}
            else as_given(new, 0, lengths, held.samples.extents)
        )
    if not held.layouts:  # a graph has run, or the layer as it is
        return None
    layout = held.layouts[0]
    if layout.is_lost or layout.has_batch_in(range(1, y.ndim)) or layout.padded([0, 1]):
        return None
    new = layout.included(y.shape, layout.padded()).expand(len(y), *[-1] * (y.ndim - 1))
    return rolled(new, layout, -1)


@runtime.uncompiled
def run_layer(
    layer: nn.Module, run: Callable[[Tensor], Tensor], is_last: bool, x: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The output of a layer that takes no mask, and its mask if that is known and has changed.

    Masks have their tensor's rank.
    """
    check_eager(layer, mask)
    if mask.all() or all(size == 1 for size in mask.shape[1:]):
        y = run(x)
        if not isinstance(y, Tensor):
            return y, None
        new = with_rank(mask.flatten(1).any(1), y.ndim)
        if y.ndim == mask.ndim:  # it keeps the axes that it had, as it does with padding
            new = new.expand(
                -1, *[n if m > 1 else 1 for n, m in zip(y.shape, mask.shape, strict=True)][1:]
            )
        return y, new
    axes = tuple([axis for axis in range(2, mask.ndim) if mask.shape[axis] != 1])
    given = {"x": x, "mask": mask.reshape(len(mask), *[mask.shape[axis] for axis in axes])}
    entry = _entry_for(layer, run, (axes, is_last))
    held = entry.hold(given, 1)
    assert held is not None
    y = entry.run_held(held, lambda: run(x))
    if not isinstance(y, Tensor) or len(y) != len(x) or (own := _mask_of(y, held)) is None:
        return y, None
    return y, beside(own, y) & with_rank(mask.flatten(1).any(1), y.ndim)


def run_by_own_mask(
    tracker: Tracker, forward: Callable[..., Masked], x: Tensor, mask: Tensor | None, is_last: bool
) -> Masked:
    """Let a layer that takes a mask run unwatched, and go on with the mask that it returns."""
    with watched_by(None):
        layout = tracker.layout(x)
        channels = x.ndim - 1 if is_last else 1
        if layout.batch() and layout.padded() and not layout.padded([0, channels]):
            own = beside(layout.included(x.shape, layout.padded()).any(channels), x)
            mask = own if mask is None else with_rank(as_bool(mask), own.ndim) & own
        y, new = forward(x, mask)
        batch = layout.batch() or tracker.layout(mask).batch()
        axes = [axis for axis in range(1, new.ndim) if new.shape[axis] != 1]
        extents, _ = read_positions(new.cpu().reshape(len(new), *[new.shape[a] for a in axes]))
        order = getattr(batch and batch.holds, "order", range(len(x)))
        factors = [batch._replace(axis=0)] if batch else batch_factors(0, len(x))
        for axis, holds in zip(axes, extents, strict=True):
            ends = [
                start + n
                for start, n in zip(holds.starts or [0] * len(x), holds.lengths, strict=True)
            ]
            each = [dict(zip(order, ends, strict=True)).get(i, 0) for i in range(tracker.count)]
            factors.append(Factor(axis, tracker.first_lengths.resized(each, holds.width)))
        of_mask = Layout(tuple(factors))
        present = compressed(new.cpu() | ~of_mask.included(new.shape, of_mask.padded()))
        tracker.note(new, of_mask._replace(is_mask=True))
        places = range(new.ndim) if is_last else [0, *range(2, new.ndim + 1)]
        tracker.note(y, of_mask._replace(present=present).moved(places, y.ndim))
    return y, new
