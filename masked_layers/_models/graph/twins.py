"""Whether two captures have recorded the same calls, as those for training and evaluation may."""

from typing import Any

from ..trust.places import is_equal
from .graph import Graph
from .shortcuts import bytes_of
from .trace import Boxed, Slot, Source, Step


class _Pairing:
    """The slots of an older trace, by those of a newer one that hold the same values."""

    def __init__(self, has_grad: bool) -> None:
        self._has_grad, self._older = has_grad, dict[Slot, Slot]()

    def _is_alike(self, new: Slot, old: Slot) -> bool:
        forms = [(x.shape, x.dtype, x.device, x.source, x.is_whole) for x in (new, old)]
        return forms[0] == forms[1] and (new.needs_grad == old.needs_grad or not self._has_grad)

    def pairs(self, new: list[Slot], old: list[Slot]) -> bool:
        self._older.update(zip(new, old, strict=False))
        return len(new) == len(old) and all(map(self._is_alike, new, old))

    def is_same(self, new: Any, old: Any) -> bool:
        if type(new) is not type(old):
            return False
        if isinstance(new, Boxed):
            return is_equal(new.value, old.value)
        if isinstance(new, list):
            return len(new) == len(old) and all(map(self.is_same, new, old))
        if not isinstance(new, Slot):
            return bool(new == old) and repr(new) == repr(old)  # which tells -0.0 from 0.0
        if new.tensor is None:
            return self._older.get(new) is old
        if new.source == Source.CONSTANT:
            return self._is_alike(new, old) and bytes_of(new.tensor) == bytes_of(old.tensor)
        return self._is_alike(new, old) and new.tensor is old.tensor

    def is_same_step(self, new: Step, old: Step) -> bool:
        return (
            (new.op, new.region, [*new.arguments]) == (old.op, old.region, [*old.arguments])
            and (new.has_grad == old.has_grad or not self._has_grad)
            and all(map(self.is_same, new.arguments.values(), old.arguments.values()))
            and self.pairs(new.results, old.results)
        )


def _outline(graph: Graph) -> Any:
    trace = graph.trace
    calls = graph.meeting, graph.takes_one_sample, graph.takes_batches
    sizes = [*trace.lengths], trace.empty, {*trace.guards}, trace.counters
    return calls, sizes, trace.shared, len(trace.steps)


def does_the_same(old: Graph, new: Graph) -> bool:
    """Whether `old` can take the place of `new`. One with gradients also runs without them."""
    if any(graph.kept or graph.trace.reads or graph.trace.effects for graph in (old, new)):
        return False
    pairing = _Pairing(new.trace.has_grad)
    return (
        old.trace.has_grad >= new.trace.has_grad
        and _outline(new) == _outline(old)
        and new.form.is_like(old.form)
        and pairing.pairs(new.trace.inputs, old.trace.inputs)
        and all(map(pairing.is_same_step, new.trace.steps, old.trace.steps))
        and pairing.is_same(new.trace.outputs, old.trace.outputs)
    )
