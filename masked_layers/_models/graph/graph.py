"""A captured graph: which lengths it serves, and running it on a batch."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import is_eager, without_autocast
from ..._core.transfers import send
from ..calls.samples import Lengths, Samples
from ..calls.with_masks import Form, Outputs
from . import sizes
from .hooks import VISIT, HookCalls
from .kept import Kept, left_before
from .lowering import Lowering, Variant
from .meeting.tail import Meeting
from .packing import varlen
from .packing.choices import RowChoices
from .packing.choosing import ChoosingLowering
from .packing.estimate import Estimate
from .packing.lowering import PackedLowering
from .packing.packings import for_a_compiler
from .registry import BY_SAMPLE
from .rules.norms import mixes_samples
from .rules.opaque import OPAQUE
from .shortcuts import absorb
from .sizes import Expr
from .trace import Marker, Slot, Trace


class Ran(NamedTuple):
    """What a graph has given some samples."""

    outputs: list[Tensor]
    masks: list[Tensor]
    numbers: list[Tensor]  # that were read, each `[N]`
    has_rows: bool = False  # whether the outputs by position hold the samples end to end

    def sizes(self, each: Sequence[Lengths]) -> Sequence[Lengths]:
        """Each sample's lengths, and then its numbers."""
        if not self.numbers:
            return each
        return [(*a, *b) for a, b in zip(each, torch.stack(self.numbers, 1).tolist(), strict=True)]


_MOST_REMEMBERED = 4096
_MOST_PADDED = 3  # positions for each token of packed documents, so that memory follows the tokens


class Graph:
    def __init__(
        self, trace: Trace, form: Form, meeting: Meeting | None = None, kept: Sequence[Kept] = ()
    ) -> None:
        """A graph for masked_vmap has no `meeting`, and keeps nothing."""
        trace.prune()
        self.trace, self.form, self.kept = trace, form, kept
        self.meeting = meeting or Meeting([])
        self.held = [slot.tensor for slot in trace.held()]
        # Where those lie among the held tensors that each call must look up anew.
        numbers = {id(x): number for number, x in enumerate(self.held)}
        self._renewed = [numbers.get(id(x)) for x in left_before(kept)]
        self.mixes_samples = self.meeting.flows_back or any(map(mixes_samples, trace.steps))
        markers = [step.op for step in trace.steps if isinstance(step.op, Marker)]
        self.calls_hooks, self.needs_the_host = (
            VISIT in markers,
            any(m.needs_the_host for m in markers),
        )
        self.takes_one_sample = self.takes_batches = True  # whether the model itself does
        is_opaque = any(step.rule is OPAQUE for step in trace.steps)
        self.loops = is_opaque or any(
            step.rule is not None and step.rule is BY_SAMPLE.get(step.op) for step in trace.steps
        )
        self.may_refuse = is_opaque or bool(trace.reads)  # some samples, once it runs
        self.serves = functools.lru_cache(_MOST_REMEMBERED)(self._serves)
        self.size = functools.lru_cache(_MOST_REMEMBERED)(self._size)
        self.shapes = functools.lru_cache(_MOST_REMEMBERED)(self._shapes)
        self.variant = functools.lru_cache(64)(self._variant)
        self._packed_sizes: dict[Variant, Collection[tuple[Expr, ...]]] = {}
        self.program = functools.cache(self._program)
        self.pinned = self._pinned()
        axes = enumerate(map(trace.axis_of_positions, trace.outputs))
        self.by_position = {number: axis for number, axis in axes if axis is not None}
        # For each output, its padded axes and the extent whose length each has, if it has one.
        self.axes = [
            [
                (axis + (slot.shape[0] != 1), axis, self._extent_of(slot.shape[axis]))
                for axis in slot.ragged()
            ]
            for slot in trace.outputs
        ]

    @functools.cached_property
    def _choices(self) -> RowChoices:
        return RowChoices(self.trace)

    @functools.cached_property
    def _estimate(self) -> Estimate:
        return Estimate(self.trace, self._choices)

    def _variant(self, each: tuple[Lengths, ...], widths: Lengths) -> Variant:
        has_other_sizes = not all(read.is_truth for read in self.trace.reads.values())
        if each.count(widths) == len(each) and not has_other_sizes:
            return Variant(is_full=True)
        return self._packing(self._estimate.cheapest(each, widths))

    def _packing(self, packs: str | None) -> Variant:
        if packs and any(map(varlen.takes, self.trace.steps)):
            return Variant(packs="rows", uses_varlen=True)
        return Variant(packs=packs)

    def _with_chosen_rows(self, variant: Variant, samples: Samples, rows: Sequence[int]) -> Variant:
        each, estimate = [samples.lengths[row] for row in rows], self._estimate
        skips = estimate.pays_to_skip_unread(each)
        shares = len(rows) > 1 and estimate.pays_to_share(each, 1 - 1 / len(rows))
        shares = shares and estimate.pays_to_share(
            each, self._choices.share_repeated(samples, rows)
        )
        if not (skips or shares):
            return variant
        return variant._replace(
            packs=variant.packs or "chosen", skips_unread=skips, shares_prefixes=shares
        )

    def pays_to_pack_when_traced(self) -> bool:
        return self._estimate.pays_when_traced()

    def variant_for(self, samples: Samples, rows: Sequence[int], is_compiled: bool) -> Variant:
        each = tuple([samples.lengths[row] for row in rows])
        variant = self.variant(each, tuple(map(max, zip(*each, strict=True))))
        if samples.terms.documents:
            if len(each) * max(each)[0] > _MOST_PADDED * sum(own[0] for own in each):
                variant = self._packing("samples")
            variant = variant._replace(gives_rows=bool(variant.packs))
        if not (is_compiled and self.suits_a_compiler()):
            return self._with_chosen_rows(variant, samples, rows)
        if not self.pays_to_pack_when_traced():
            # A call for each sample would be compiled anew for all lengths, and gains more here.
            return variant if variant.packs and samples.device.type == "cpu" else Variant()
        return Variant(packs="rows", is_compiled=True) if variant.packs else Variant()

    def share_skipped(self, each: Sequence[Lengths], widths: Lengths, variant: Variant) -> float:
        """Of the arithmetic for these samples at these widths."""
        return self._estimate.share_skipped(each, widths, variant)

    def _serves(self, lengths: Lengths) -> bool:
        is_alike = tuple(not length for length in lengths) == self.trace.empty
        return is_alike and self.trace.failed_guard(lengths) is None

    def _size(self, size: Expr, lengths: Lengths) -> int:
        return int(sizes.evaluate(size, self.trace.given(lengths)))

    def suits_a_compiler(self) -> bool:
        return not (self.loops or self.trace.reads or self.needs_the_host)

    def _shapes(self, lengths: Lengths) -> list[list[int]]:
        given = self.trace.given(lengths)
        return [[sizes.evaluate(size, given) for size in own.shape] for own in self.trace.outputs]

    def _program(self, variant: Variant) -> Callable[..., Any]:
        lowering: Lowering
        if variant.skips_unread or variant.shares_prefixes:
            lowering = ChoosingLowering(self.trace, variant, self._choices)
        else:
            lowering = (PackedLowering if variant.packs else Lowering)(self.trace, variant)
        self._packed_sizes[variant] = lowering.batch.packed_sizes
        return lowering.program()

    def _packings(
        self, variant: Variant, each: Sequence[Lengths], widths: Sequence[int]
    ) -> list[Any]:
        """For a compiled program."""
        found, device = [], self.trace.inputs[0].device
        for axes in self._packed_sizes[variant]:
            counts = [
                [sizes.evaluate(size, self.trace.given(own)) for own in each] for size in axes
            ]
            largest = [
                sizes.evaluate(sizes.largest(size), self.trace.given(tuple(widths)))
                for size in axes
            ]
            found.append(for_a_compiler(counts, largest, device))
        return found

    def absorbing(self, other: "Graph") -> "Graph | None":
        """Returns this graph for length 1 too, if the other, captured there, does the same."""
        is_alike = self.form.is_like(other.form) and not (self.kept or self.needs_the_host)
        if not is_alike or other.needs_the_host or not (trace := absorb(self.trace, other.trace)):
            return None
        wider = copy.copy(self)  # with the same programs
        wider.trace, wider.serves = trace, functools.lru_cache(_MOST_REMEMBERED)(wider._serves)
        return wider

    def statistics(self) -> list[Tensor]:
        """The buffers that a run moves."""
        steps = [step for step in self.trace.effects if not isinstance(step.op, Marker)]
        slots = [slot for step in steps for slot in step.operands()]
        return [x for slot in slots if (x := slot.tensor) is not None and not x.requires_grad]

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
        if self.trace.is_from_values(size):
            return None
        if size in symbols or len(size.symbols) > 1:
            return symbols.index(size) if size in symbols else None
        (own,) = size.symbols
        served = filter(self._serves, self.nearby(number := symbols.index(own)))
        each = {self.trace.lengths[own], *(lengths[number] for lengths in served)}
        is_own = all(sizes.evaluate(size, {own: length}) == length for length in each)
        return number if is_own else None

    def _held_now(self) -> list[Any]:
        """A buffer that the call writes into is copied, since autograd may save it."""
        held = list(self.held) if self.kept else self.held
        for number, x in zip(self._renewed, left_before(self.kept), strict=True):
            if number is not None:
                held[number] = x.clone()
        return held

    def prepare(
        self,
        each: Sequence[Lengths],
        widths: Sequence[int],
        variant: Variant,
        hooks: HookCalls | None = None,
    ) -> Callable[[list[Tensor]], Ran]:
        """Returns a function of the samples' tensors. That may raise an `UnservedError`."""
        program, held = self.program(variant), self._held_now()
        count, packings = len(each), self._packings(variant, each, widths)
        on_host = torch.tensor(list(zip(*each, strict=True)), dtype=torch.int64, device="cpu")

        def run(tensors: list[Tensor]) -> Ran:
            lengths = send(on_host, tensors[0].device)
            with without_autocast(tensors[0]):  # the graph has its casts
                ys, masks, numbers, *_ = program(
                    held, tensors, lengths, widths, count, None, on_host, packings, hooks
                )
            return Ran(_apart_in_memory(ys, tensors), list(masks), numbers, variant.gives_rows)

        return run

    def apart(self, ran: Ran, each: Sequence[Lengths]) -> list[Outputs]:
        """Returns what the model would give each sample, and for each the whole batch's outputs."""
        columns = [
            [y] * len(each) if slot.is_whole else with_its_rank(y, slot).unbind()
            for y, slot in zip(ran.outputs, self.trace.outputs, strict=True)
        ]
        for number, axis in self.by_position.items() if ran.has_rows else ():
            size = self.trace.outputs[number].shape[axis]
            columns[number] = ran.outputs[number].split(
                [self.size(size, own) for own in each], axis
            )
        results = []
        for row, lengths in enumerate(ran.sizes(each)):
            boxes = [
                () if slot.is_whole else tuple(map(slice, shape))
                for slot, shape in zip(self.trace.outputs, self.shapes(lengths), strict=True)
            ]
            parts = [column[row][box] for column, box in zip(columns, boxes, strict=True)]
            results.append(Outputs(parts, self.form))
        return results


def with_its_rank(y: Tensor, slot: Slot) -> Tensor:
    """A program leaves out the first axis of a batch of one. This puts it back."""
    return y.unsqueeze(1) if slot.shape[:1] == (1,) else y


def _apart_in_memory(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A program computes nothing twice, so two tensors of the model's may have become one."""
    if not is_eager():
        return [y.clone() for y in outputs]
    seen, apart = {id(x.untyped_storage()) for x in inputs}, []
    for y in outputs:
        apart.append(y.clone() if id(y.untyped_storage()) in seen else y)
        seen.add(id(y.untyped_storage()))
    return apart
