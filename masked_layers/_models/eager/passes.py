"""One forward pass of a model on a padded batch, with each of its torch calls followed."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..calls.declaration import call_with
from ..calls.samples import Samples
from ..calls.trees import holders_in, mapped, tensors_in
from .apart import cut
from .inputs import Inputs, rolled
from .layout import Layout
from .sizes import plain, retire, thread
from .skipping import Skipper
from .tracker import Tracker


class Pass:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], samples: Samples, may_skip: bool
    ) -> None:
        self._model, self._forward, self._samples = model, forward, samples
        self._inputs = inputs = Inputs(samples)
        self.tracker = tracker = Tracker(model, inputs.lengths)
        for x, layout in inputs.layouts:
            tracker.note(x, layout)
        tracker.counts = {n: name for name, n in samples.given.items() if type(n) is int and n > 0}
        tracker.skipper = Skipper() if may_skip else None
        self.result: Any = None
        self.layouts: list[Layout] = []  # of the result's tensors

    def run(self, scalars: Any = ()) -> Any:
        """The outputs whose numbers are in `scalars` get an entry for each sample."""
        tracker, samples, earlier = self.tracker, self._samples, len(thread.sizes)
        try:
            result = tracker.run(call_with, self._forward, self._inputs.values, samples.positional)
        finally:
            sizes, thread.sizes[earlier:] = thread.sizes[earlier:], []
            if not tracker.will_repeat:
                retire(sizes, chain(self._model.modules(), holders_in([*samples.objects.values()])))
        self.result = self._restored(result, scalars)
        return self.result

    def _restored(self, result: Any, scalars: Any) -> Any:
        """With each sample on the side that the caller padded it on."""
        tracker, inputs, done = self.tracker, self._inputs, dict[int, Tensor]()
        given = {(holds.each, holds.size): holds for holds in inputs.lengths[::-1]}

        def restore(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return plain(leaf)
            layout = tracker.layout(leaf)
            if len(self.layouts) in scalars and layout.each is not None:
                leaf, layout = layout.each, Layout(tuple(inputs.batch_factors(0)))
            is_unmarked = not layout.batch() and all(factor.axis for factor in layout.factors)
            if is_unmarked and layout.padded() and len(leaf) == tracker.count:  # made with len(x)
                layout = layout._replace(factors=(*layout.factors, *inputs.batch_factors(0)))
            self.layouts.append(layout := layout.placed_as(given))
            if id(leaf) not in done:
                done[id(leaf)] = rolled(leaf, layout, -1)
            return done[id(leaf)]

        return mapped(restore, result)

    def parts(self) -> dict[int, list[Tensor]]:
        """Each sample's part of the result's tensors, with zeros in its holes."""
        columns = []
        for y, layout in zip(tensors_in(self.result), self.layouts, strict=True):
            y = rolled(y, layout, 1)
            if layout.present is not None:
                y = y.where(layout.present.to(y.device), y.new_zeros(()))
            columns.append([cut(y, layout, row) for row in range(self.tracker.count)])
        return {row: [own[row] for own in columns] for row in range(self.tracker.count)}
