"""Where MaskedSequential and the tracker meet: each may be running inside the other."""

from collections.abc import Callable

from torch import Tensor, nn

from ..._core import runtime
from ..._core.alignment import as_bool, with_rank
from ..eager.inputs import Masks, Padding, rolled
from ..eager.layout import Factor, Layout, compressed
from ..eager.passes import Pass
from ..eager.tracker import Tracker, watched_by
from ..in_place import check_eager
from ..shared.settings import Settings
from ..shared.sliding.spans import beside

Masked = tuple[Tensor, Tensor]


@runtime.uncompiled
def run_layer(
    layer: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, mask: Tensor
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
    own = Pass(
        layer, lambda given: run(given["x"]), {"x": x, "mask": mask}, Masks(("mask",)), Settings()
    )
    y = own.result()
    if not isinstance(y, Tensor) or (layout := own.layouts[0]).lost_in is not None:
        return y, None
    batch = layout.batch()
    if len(y) != len(x) or (batch and batch.axis) or layout.padded([0, 1]):
        return y, None
    new = rolled(
        layout.included(y.shape, layout.padded()).expand(len(y), *[-1] * (y.ndim - 1)), layout, -1
    )
    return y, beside(new, y) & with_rank(mask.flatten(1).any(1), y.ndim)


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
        padding, batch = (
            Padding.of("mask", new, "included"),
            layout.batch() or tracker.layout(mask).batch(),
        )
        axes = [axis for axis in range(1, new.ndim) if new.shape[axis] != 1]
        order = getattr(batch and batch.holds, "order", range(len(x)))
        factors = [batch._replace(axis=0)] if batch else padding.samples(0)
        for axis, holds in zip(axes, padding.lengths, strict=True):
            ends = [
                start + n for start, n in zip(holds.starts or [0] * len(x), holds.each, strict=True)
            ]
            each = [dict(zip(order, ends, strict=True)).get(i, 0) for i in range(tracker.count)]
            factors.append(Factor(axis, tracker.first_lengths.resized(each, holds.size)))
        of_mask = Layout(tuple(factors))
        present = compressed(new.cpu() | ~of_mask.included(new.shape, of_mask.padded()))
        tracker.note(new, of_mask._replace(is_mask=True))
        places = range(new.ndim) if is_last else [0, *range(2, new.ndim + 1)]
        tracker.note(y, of_mask._replace(present=present).moved(places, y.ndim))
    return y, new
