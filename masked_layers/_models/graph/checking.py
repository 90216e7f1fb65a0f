"""Putting one variant of a graph to the check, on samples that are as short as it allows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._core.runtime import is_out_of_memory
from ..calls import holes
from ..calls.samples import Lengths, Samples
from ..trust import batches
from ..trust.check import MORE, Check, Pair, checking
from ..trust.reach import Reach
from ..trust.rehearsal import ModelError
from ..trust.state import State
from .graph import Graph, Ran
from .lowering import Variant
from .reads import UnservedError
from .results import as_the_model
from .sizes import rises
from .trace import RefusalError

_FOR_STATISTICS = 4  # samples. A batch norm makes the same of any two values.
_SHORT = [n + more for n in (6, 12, 24, 48, 96, 200, 400, 800, 1600, 3200) for more in range(4)]


class UncheckedError(Exception):
    """The graph serves none of the samples that the check has tried."""


def _shortened(graph: Graph, lengths: Lengths, least: int = 0) -> Lengths:
    """Returns the shortest lengths of at least `least` at which no axis has become trivial."""
    sizes = {n for step in graph.trace.steps for x in step.results for n in x.ragged_sizes()}
    sizes = {size for size in sizes if rises(size) and not graph.trace.is_from_values(size)}
    for limit in [n for n in _SHORT if least <= n < max(lengths, default=0)]:
        short = tuple(min(length, limit) for length in lengths)
        if graph.serves(short) and all(
            graph.size(size, short) >= min(graph.size(size, lengths), 3) for size in sizes
        ):
            return short
    return lengths


def _short_lengths(graph: Graph, each: Sequence[Lengths]) -> list[Lengths]:
    """The first sample stays the longest, so that the others are padded."""
    others = [_shortened(graph, lengths) for lengths in each[1:]]
    least = max([n for lengths in others for n in lengths], default=0) + 3
    return [_shortened(graph, each[0], least), *others]


class _Trial:
    def __init__(self, model: Any, graph: Graph, variant: Variant, reach: Reach) -> None:
        self._model, self._graph, self._variant, self._reach = model, graph, variant, reach
        self._count = sum(leaf is Tensor for leaf in graph.form.leaves)

    def _by_the_model(self, check: Check, arguments: Any) -> list[Tensor]:
        """What a first run fills stays, since the model may treat its second call otherwise."""
        kept = State([own.place for own in self._graph.kept if own.form is not None])
        tensors = check.by_the_model(self._model, arguments)
        check.rehearsal.reset_tensors()
        kept.restore()
        return tensors

    def _by_the_graph(self, batch: Samples) -> Ran:
        widths = [width + MORE * (not self._variant.is_full) for width in batch.widths]
        run = self._graph.prepare(batch.lengths, widths, self._variant)
        return run(batch.stacked(range(batch.count), widths))

    def _difference(
        self, check: Check, results: list[tuple[Any, Any]], numbers: Any, has_grad: bool = True
    ) -> str | None:
        if any(len(wanted) != self._count for _, wanted in results):
            return "the number of outputs"
        pairs: dict[str, list[Pair]] = {
            f"output {n}": [(found[n], wanted[n]) for found, wanted in results] for n in numbers
        }
        return check.difference(pairs, has_grad)

    def against_single_samples(
        self, batch: Samples, opens_gates: bool, has_grad: bool = True
    ) -> str | None:
        slots, rows = self._graph.trace.outputs[: self._count], range(batch.count)
        numbers = [n for n, x in enumerate(slots) if batch.count == 1 or not x.is_whole]
        if slots and not numbers:
            return None
        with checking(self._reach, batch, opens_gates) as check:
            wanted = [self._by_the_model(check, batch.alone(row)) for row in rows]
            found = self._graph.apart(self._by_the_graph(batch), batch.lengths)
            results = [(own.tensors, other) for own, other in zip(found, wanted, strict=True)]
            return self._difference(check, results, numbers, has_grad)

    def against_the_batch(self, batch: Samples, opens_gates: bool) -> str | None:
        """Samples of one length need no padding, so the model itself says what is right."""
        with checking(self._reach, batch, opens_gates) as check:
            tensors = [x.clone() for x in batch.tensors]  # the model may write to them
            wanted = self._by_the_model(check, batch.arguments(tensors, batch.widths, batch.count))
            found = as_the_model(self._graph, batch, range(batch.count), self._by_the_graph(batch))
            pairs = zip(self._graph.trace.outputs, self._graph.meeting.outputs, strict=True)
            numbers = [
                n
                for n, (slot, output) in zip(range(self._count), pairs, strict=False)
                if slot.is_whole or output.layout is not None
            ]
            return self._difference(check, [(found, wanted)], numbers)

    def fault(self, samples: Samples, rows: list[int], is_sharp: bool) -> str | None:
        graph, meeting = self._graph, self._graph.meeting
        each = [samples.lengths[row] for row in rows]
        each = _short_lengths(graph, each) if is_sharp else each
        least = tuple(map(min, zip(*each, strict=True)))
        is_even = is_sharp and graph.serves(least)  # whole samples may fit their labels only
        even_rows, even = (rows, least) if is_even else ([rows[-1]] * len(rows), each[-1])

        def batch(own_rows: list[int], lengths: list[Lengths]) -> Samples:
            return batches.made_of(samples, own_rows, lengths)

        found, is_whole = (
            None,
            graph.mixes_samples or meeting.has_a_tail or not graph.takes_one_sample,
        )
        has_an_oracle = (
            is_whole and meeting.outputs and graph.takes_batches and not meeting.differs_in_a_batch
        )
        if graph.takes_one_sample and not graph.mixes_samples:
            is_alike = self._variant.is_full or meeting.bare_lengths
            chosen = (even_rows, [even] * len(rows)) if is_alike else (rows, each)
            # One gradient is enough, and the batch's has that of the loss too.
            found = self.against_single_samples(batch(*chosen), is_sharp, not has_an_oracle)
        if found or not is_whole:
            return found
        if has_an_oracle:
            return self.against_the_batch(batch(even_rows, [even] * len(rows)), is_sharp)
        if graph.takes_one_sample and not meeting.guards:
            return self.against_single_samples(batch(rows[:1], each[:1]), is_sharp)
        return None


def _fault(trial: _Trial, samples: Samples, rows: list[int], most: int) -> str | None:
    """Short samples and open gates may be no input for the model, so whole ones come second."""
    for attempt in range(4):
        chosen = batches.witnesses(samples, rows, most)
        chosen *= 2 if len(chosen) == 1 else 1
        try:
            return trial.fault(samples, chosen, is_sharp=not attempt)
        except ModelError:
            if attempt:
                raise
        except UnservedError as error:
            unserved = {chosen[number] for number in error.rows} if attempt else ()
            if not (rows := [row for row in rows if row not in unserved]):
                break
    raise UncheckedError("its graph does not serve the values of these samples")


def fault_of(
    model: Any, graph: Graph, variant: Variant, samples: Samples, rows: Sequence[int], reach: Reach
) -> RefusalError | None:
    """Returns why the graph is wrong, if it is. A `ModelError` is the samples' fault."""
    trial, most = (
        _Trial(model, graph, variant, reach),
        _FOR_STATISTICS if graph.mixes_samples else 2,
    )
    try:
        fault = _fault(trial, holes.closed_up(samples), list(rows), most)
    except RefusalError as refusal:
        return RefusalError(refusal.reason, refusal.line)
    except Exception as error:
        if isinstance(error, (ModelError, UncheckedError, Warning)) or is_out_of_memory(error):
            raise
        return RefusalError(f"its graph raises {type(error).__name__}: {error!s:.200}")
    if fault is None:
        return None
    return RefusalError(
        f"its graph gives another result than it does ({fault} differs), as happens if it writes "
        "a length into a string"
    )
