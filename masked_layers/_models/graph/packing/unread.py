"""Which steps make rows that no result reads. It is a pass backwards from the outputs."""

from collections import defaultdict

from ...._core.tracing import name_of
from ...trust.chance import is_random
from ..rules.norms import mixes_samples
from ..sizes import Expr, evaluate
from ..trace import Marker, Slot, Source, Step, Trace, leaves
from .rowwise import WANTING_ROWS, is_rowwise, skips

_FAR = 2**20  # a length


def takes_any_rows(trace: Trace, step: Step) -> bool:
    """Whether it gives each row of one padded axis what it would give that row among any others."""
    if step.rule is None or len(step.results[0].ragged()) != 1 or step in trace.effects:
        return False
    is_told_a_size = any(isinstance(own, Expr) for own in leaves(step.arguments.values()))
    if is_told_a_size and name_of(step.op) not in ("reshape", "expand", "slice"):
        return False
    size, *others = {own for x in (*step.operands(), *step.results) for own in x.ragged_sizes()}
    return (
        not (others or trace.is_from_values(size)) and is_rowwise(step) and not mixes_samples(step)
    )


def index_of(step: Step) -> Slot | None:
    """Returns the tensor that says which rows of its `self` a step reads."""
    name, arguments = name_of(step.op), step.arguments
    (axis,) = arguments["self"].ragged()
    if name == "where":
        rows = arguments["condition"]
        is_one_for_each = rows.ragged() and all(n == 1 or isinstance(n, Expr) for n in rows.shape)
        return rows if is_one_for_each and rows.source == Source.SAMPLE else None
    if name == "index":
        return next(iter(arguments["indices"][axis:]), None)
    return arguments["index"] if name == "index_select" and arguments["dim"] == axis else None


class Unread:
    """A pick is a step that reads only some rows of its `self`, as a loss does by its labels."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._maker = {slot: step for step in trace.steps for slot in step.results}
        self.picks: defaultdict[Expr, list[Step]] = defaultdict(list)
        reached = self._reached()
        paying = {
            p for step, picks in reached.items() if name_of(step.op) in WANTING_ROWS for p in picks
        }
        # Those that reach only picks, with the size of their rows.
        self.steps = {
            s: s.results[0].ragged_sizes()[0] for s, own in reached.items() if own <= paying
        }
        for pick in filter(paying.__contains__, trace.steps):
            self.picks[pick.arguments["self"].ragged_sizes()[0]].append(pick)
        self.early: set[Step] = set()  # what the picks' indices are made of
        for index in filter(None, map(index_of, paying)):
            self.early.update(self._makers_of(index) or ())

    def _makers_of(self, slot: Slot) -> set[Step] | None:
        """Returns None unless they are cheap, and may run before all other steps."""
        found, waiting = set[Step](), [slot]
        while waiting:
            if (step := self._maker.get(waiting.pop())) is None or step in found:
                continue
            sizes = [*leaves(step.arguments.values()), *step.results[0].shape]
            is_costly = any(x.dtype.is_floating_point and not x.is_fixed() for x in step.results)
            is_bound = isinstance(step.op, Marker) or is_random(step.op) or step.region is not None
            if is_costly or is_bound or any(map(self._trace.is_from_values, sizes)):
                return None
            found.add(step)
            waiting += step.operands()
        return found

    def _is_a_pick(self, step: Step) -> bool:
        x, name, trace = step.arguments.get("self"), name_of(step.op), self._trace
        if not (isinstance(x, Slot) and step.rule and len(x.ragged()) == 1):
            return False
        if step.operands().count(x) > 1 or any(y.is_whole for y in step.results):
            return False
        if name in ("select", "slice"):
            size = step.results[0].shape[x.ragged()[0]] if name == "slice" else 1
            if any(map(trace.is_from_values, leaves(step.arguments.values()))):
                return False
            is_few = evaluate(size, trace.given((_FAR,) * len(trace.lengths))) < _FAR // 2
            return step.arguments["dim"] == x.ragged()[0] and is_few
        if name == "where" and not takes_any_rows(trace, step):
            return False
        return (index := index_of(step)) is not None and self._makers_of(index) is not None

    def _reached(self) -> dict[Step, frozenset[Step]]:
        """Returns the steps that are read through picks only, with those picks."""
        trace, reached = self._trace, dict[Step, frozenset[Step]]()
        whole, picked = set(trace.outputs), defaultdict[Slot, frozenset[Step]](frozenset)
        for step in reversed(trace.steps):
            operands = set(step.operands())
            if (
                step.results
                and whole.isdisjoint(step.results)
                and skips(step)
                and takes_any_rows(trace, step)
            ):
                reached[step] = frozenset().union(*[picked[y] for y in step.results])
                for x in operands:
                    picked[x] |= reached[step]
                continue
            if step.results and self._is_a_pick(step):
                picked[step.arguments["self"]] |= {step}
                operands.remove(step.arguments["self"])
            whole |= operands
        return reached
