"""A captured graph: which lengths it serves, and running it on a batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import pytree, uncompiled, without_autocast
from ..._core.transfers import send
from ..shared.loop import Lengths, Outputs
from ..shared.samples import Samples, placed, resized
from . import sizes
from .lowering import Lowering, Variant
from .packing.estimate import Estimate
from .packing.lowering import PackedLowering
from .rules.norms import mixes_samples
from .sizes import Expr
from .trace import Trace

Run = Callable[[list[Tensor]], Any]

_MOST_REMEMBERED = 4096


@uncompiled
def _call_uncompiled(run: Callable[[], Any]) -> Any:
    return run()


class Graph:
    def __init__(self, trace: Trace, form: tuple[Any, ...]) -> None:
        trace.prune()
        self.trace, (self.tree, self.is_none) = trace, form
        self.held = [slot.tensor for slot in trace.held()]
        self.mixes_samples = any(map(mixes_samples, trace.steps))
        dtypes = {slot.dtype for step in trace.steps for slot in step.results}
        self.precision = max([torch.finfo(d).eps for d in dtypes if d.is_floating_point], default=0)
        self.serves = functools.lru_cache(_MOST_REMEMBERED)(self._serves)
        self.shapes = functools.lru_cache(_MOST_REMEMBERED)(self._shapes)
        self.variant = functools.lru_cache(64)(self._variant)
        self.program = functools.cache(self._program)
        self.pinned = self._pinned()
        # For each output, its padded axes and the extent whose length each has, if it has one.
        self.axes = [
            [
                (axis + (slot.shape[0] != 1), axis, self._extent_of(slot.shape[axis]))
                for axis in slot.ragged()
            ]
            for slot in trace.outputs
        ]

    @functools.cached_property
    def _estimate(self) -> Estimate:
        return Estimate(self.trace)

    def _variant(self, each: tuple[Lengths, ...], widths: Lengths) -> Variant:
        if each.count(widths) == len(each):
            return Variant(is_full=True)
        return Variant(packs=self._estimate.cheapest(each, widths))

    def _serves(self, lengths: Lengths) -> bool:
        is_alike = tuple(not length for length in lengths) == self.trace.empty
        return is_alike and self.trace.failed_guard(lengths) is None

    def _shapes(self, lengths: Lengths) -> list[list[int]]:
        given = dict(zip(self.trace.lengths, lengths, strict=True))
        return [[sizes.evaluate(size, given) for size in own.shape] for own in self.trace.outputs]

    def _program(self, variant: Variant) -> Callable[..., Any]:
        return (PackedLowering if variant.packs else Lowering)(self.trace, variant).program()

    def nearby(self, number: int, reach: int = 64) -> Iterator[Lengths]:
        """Other lengths than the example's, along one extent or along all."""
        example = tuple(self.trace.lengths.values())
        near = [
            n for step in range(1, reach) for n in (example[number] + step, example[number] - step)
        ]
        for length in [*near, *(example[number] * factor for factor in (2, 3, 4))]:
            shift = length - example[number]
            for lengths in (
                (*example[:number], length, *example[number + 1 :]),
                tuple(n + shift for n in example),
            ):
                if length > 0 and min(lengths) >= 0:
                    yield lengths

    def _pinned(self) -> Expr | None:
        """A guard that leaves an extent one length only."""
        for number, is_empty in enumerate(self.trace.empty):
            if not is_empty and not any(map(self._serves, self.nearby(number))):
                return self.trace.failed_guard(next(self.nearby(number)))
        return None

    def _extent_of(self, size: Any) -> int | None:
        symbols = list(self.trace.lengths)
        if size in symbols or len(size.symbols) > 1:
            return symbols.index(size) if size in symbols else None
        (own,) = size.symbols
        served = filter(self._serves, self.nearby(number := symbols.index(own)))
        each = {self.trace.lengths[own], *(lengths[number] for lengths in served)}
        is_own = all(sizes.evaluate(size, {own: length}) == length for length in each)
        return number if is_own else None

    def unflattened(self, tensors: Sequence[Tensor]) -> Any:
        return pytree.tree_unflatten(self._with_none(tensors), self.tree)

    def _with_none(self, tensors: Sequence[Tensor]) -> list[Any]:
        remaining = iter(tensors)
        return [None if is_none else next(remaining) for is_none in self.is_none]

    def prepare(
        self, each: Sequence[Lengths], widths: Sequence[int], variant: Variant | None = None
    ) -> Run:
        """A function from the samples' tensors to their outputs and masks."""
        program = self.program(variant or self.variant(tuple(each), tuple(widths)))
        count = len(each)
        on_host = torch.tensor(list(zip(*each, strict=True)), dtype=torch.int64, device="cpu")

        def run(tensors: list[Tensor]) -> Any:
            lengths = send(on_host, tensors[0].device)
            with without_autocast(tensors[0]):  # the graph has its casts
                return program(self.held, tensors, lengths, widths, count, None, on_host)[:2]

        return run

    def prepare_batch(self, samples: Samples, is_compiled: bool) -> Callable[[], tuple[Any, Any]]:
        """For all samples of a batch. Packed rows would be compiled anew for all new lengths."""
        widths = [max(extent.lengths) for extent in samples.extents]
        # On the CPU, packing gains more than compiling does.
        if (
            is_compiled
            and samples.device.type == "cpu"
            and self.variant(tuple(samples.lengths), tuple(widths)).packs
        ):
            return functools.partial(_call_uncompiled, self.prepare_batch(samples, False))
        run = self.prepare(samples.lengths, widths, Variant() if is_compiled else None)
        tensors = samples.stacked(range(samples.count), widths)
        finish = Graph._finish_uncompiled if is_compiled else Graph._finish
        return lambda: finish(self, samples, *map(list, run(tensors)))

    def _finish(self, samples: Samples, ys: list[Tensor], masks: list[Tensor]) -> tuple[Any, Any]:
        for number, axes in enumerate(self.axes):
            for axis, own, extent in axes:
                if extent is None:
                    size = max(self.shapes(lengths)[number][own] for lengths in {*samples.lengths})
                    move = functools.partial(resized, axis=axis, size=size)
                else:
                    move = functools.partial(placed, axis=axis, extent=samples.extents[extent])
                ys[number], masks[number] = move(ys[number]), move(masks[number])
        return self.unflattened(ys), self.unflattened(masks)

    _finish_uncompiled = uncompiled(_finish)

    def run_apart(
        self,
        tensors: list[Tensor],
        each: Sequence[Lengths],
        widths: Sequence[int],
        variant: Variant | None = None,
    ) -> list[Outputs]:
        """What the model would return for each sample."""
        pairs = zip(
            self.prepare(each, widths, variant)(tensors)[0], self.trace.outputs, strict=True
        )
        columns = [(y.unsqueeze(1) if slot.shape[:1] == (1,) else y).unbind() for y, slot in pairs]
        results = []
        for row, lengths in enumerate(each):
            boxes = [tuple(map(slice, shape)) for shape in self.shapes(lengths)]
            parts = [column[row][box] for column, box in zip(columns, boxes, strict=True)]
            results.append(Outputs(self._with_none(parts), self.tree))
        return results
