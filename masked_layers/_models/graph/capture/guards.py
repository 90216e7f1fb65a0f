"""The numbers of a model that is being captured. A question about one becomes a guard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any

import torch

from ...._core.symbols import SYMBOLIC, symbolic, value_of
from ...._core.tracing import Operator, name_of
from .. import formulas, sizes
from ..sizes import Expr
from ..trace import BATCH, Read, RefusalError, Selection, Step, Trace
from ..traced import Traced
from .frames import (
    is_asserting,
    is_storing,
    is_within_torch,
    may_store,
    model_frame,
    model_line,
    stack,
)
from .python import Conversion

aten = torch.ops.aten


class Guards:
    """The algebra behind the model's `torch.SymInt`s."""

    def __init__(self, trace: Trace, count: int) -> None:
        """`count` is the batch size of the example."""
        super().__init__()
        self.trace, self.is_recording = trace, True
        self.selection: Selection | None = None  # the call that is being taken apart, if it is one
        self.refusal: RefusalError | None = None  # the first, since the model may catch it
        # The functions that look a size up, with their line, and those that also store under one.
        self.lookups, self.caches = dict[CodeType, str](), set[CodeType]()
        self.numbers = trace.lengths | {BATCH: count}  # of the example, by their symbols
        self.has_loose_flags = False  # whether a symbolic truth value may have gone anywhere
        self._sound_sizes: dict[tuple[sizes.Size, int], sizes.Size] = {}
        self._answers: dict[Expr, bool] | None = None  # while other lengths are supposed

    kind_of = staticmethod(sizes.kind_of)
    apply = staticmethod(sizes.apply)

    def spell(self, value: Expr) -> str:
        return repr(value if self.is_recording else self._example(value))

    def settle(self, value: Expr) -> Any:
        number = self._example(value)
        if not self.is_recording:
            return number
        if value.kind is bool:
            condition = value if number else sizes.apply("not", value)
        else:
            condition = sizes.apply("eq", value, number)
            for inner, outer in pairwise(islice(stack(), 6)):
                if inner.f_code.co_name in ("__int__", "__float__", "__index__"):
                    self.note_conversion(outer)
        if self._answers is None:
            self._note_branch(value)
            self.require(condition)
        elif value.kind is bool and not self.trace.is_from_values(value):
            self._answers.setdefault(condition, not is_within_torch())
        else:
            raise self.refuse("a branch on a length needs a plain number")
        return number

    def _note_branch(self, condition: Expr) -> None:
        """A limit on the length is rarely about padding, and each note costs a capture."""
        if condition.kind is not bool or not condition.symbols <= self.trace.lengths.keys():
            return
        frame = model_frame()
        while frame.f_code.co_name.endswith(("comp>", "<genexpr>")) and frame.f_back:
            frame = frame.f_back
        may_pad = sizes.comes_and_goes(condition) or "pad" in frame.f_code.co_names
        if may_pad and not is_within_torch():
            self.trace.branches.append((frame.f_code, frame.f_lineno))

    @contextmanager
    def unless_it_fails(self) -> Iterator[Callable[[], None]]:
        """An error takes back what has been recorded within. So does the function that it gives."""
        trace, known = self.trace, (self.refusal, dict(self._sound_sizes))
        count, guards = len(trace.steps), dict(trace.guards)

        def undo() -> None:
            del trace.steps[count:]
            trace.guards, (self.refusal, self._sound_sizes) = guards, known

        try:
            yield undo
        except Exception:
            undo()
            raise

    @contextmanager
    def supposing(self, numbers: dict[Expr, int], answers: dict[Expr, bool]) -> Iterator[None]:
        """Records as for other lengths, and takes it all back.

        `answers` gets what was found to hold, each with whether the model itself has asked.
        """
        own, self.numbers, self._answers = self.numbers, numbers, answers
        try:
            with self.unless_it_fails() as undo:
                self._sound_sizes = {}
                yield
                undo()
        finally:
            self.numbers, self._answers = own, None

    def note_conversion(self, frame: FrameType) -> None:
        is_built_in = not {"int", "float", "range"}.isdisjoint(frame.f_code.co_names)
        if is_built_in and not frame.f_globals.get("__name__", "").startswith("torch"):
            self.trace.conversions.add(Conversion(frame))

    def may_hash(self, frame: FrameType) -> bool:
        """No plain key equals a size. That is right for a cache, which makes its entry anew."""
        if not self.is_recording:  # the cache is being put back as it was
            return True
        if frame is not model_frame() or not may_store(frame.f_code):
            return False
        self.lookups.setdefault(frame.f_code, model_line())
        if is_storing(frame):
            self.caches.add(frame.f_code)
        return True

    def _example(self, value: Any) -> Any:
        return sizes.evaluate(value, self.numbers)

    def require(self, condition: Any) -> None:
        trace = self.trace
        is_on_values = trace.is_from_values(condition)
        guards = trace.value_guards if is_on_values else trace.guards
        if isinstance(condition, Expr) and condition not in guards:
            guards[condition] = line = model_line()
            if is_on_values and self._is_a_branch(condition):
                reason = "its Python code reads the values of a tensor"
                trace.branch = trace.branch or RefusalError(reason, line)
                if trace.has_drawn:  # a sample that runs again draws again, which favours this way
                    raise self.refuse(f"{reason} after a random draw")

    def _is_a_branch(self, condition: Expr) -> bool:
        """What torch or an assertion asks holds for nearly all samples that have a result."""
        reads = [self.trace.reads[own] for own in condition.symbols if own in self.trace.reads]
        is_pinned = condition.operation == "eq" and len(condition.symbols) == 1
        if any(read.is_truth for read in reads):
            return not is_asserting(bool(reads[0].example))
        return is_pinned or not is_within_torch()

    def refuse(self, reason: str) -> RefusalError:
        self.refusal = self.refusal or RefusalError(reason, model_line())
        return self.refusal

    def _item(self, x: Traced) -> Any:
        formula = x.cell.slot.formula
        if not formulas.is_uniform(formula):
            return self._read(x)
        is_float = x.is_floating_point()
        return symbolic(self, sizes.apply("float", formula) if is_float else formula)

    def _read(self, x: Traced) -> Any:
        """A whole number becomes a symbol, and a truth value a guard on one."""
        trace, slot, number = self.trace, x.cell.slot, x.cell.real.item()
        if not isinstance(number, int) or number < 0:
            raise self.refuse("its Python code reads the values of a tensor")
        is_truth = slot.dtype == torch.bool
        same = (own for own, read in trace.reads.items() if read.step.operands() == [slot])
        if (symbol := next(same, None)) is None:
            symbol = sizes.symbol(f"{'truth' if is_truth else 'number'}_{len(trace.reads) + 1}", 0)
            op, line = aten._local_scalar_dense.default, model_line()
            step = Step(op, {"self": slot}, [], False, line, selection=self.selection)
            trace.steps.append(step)
            trace.reads[symbol], self.numbers[symbol] = (
                Read(step, int(number), is_truth),
                int(number),
            )
        return self.settle(sizes.apply("ge", symbol, 1)) if is_truth else symbolic(self, symbol)

    def _settled(self, value: Any) -> Any:
        return self.settle(value_of(value)) if isinstance(value, SYMBOLIC) else value

    def _checked(self, size: Any, example: int, op: Operator) -> sizes.Size:
        if (size := value_of(size), example) not in self._sound_sizes:
            self._sound_sizes[size, example] = self._sound(size, example, op)
        return self._sound_sizes[size, example]

    def _sound(self, size: Any, example: int, op: Operator) -> sizes.Size:
        if self._example(size) != example:
            raise self.refuse(f"the size of the result of {name_of(op)} is not {size}")
        if sizes.largest(size) is None:
            raise self.refuse(f"it makes an axis of size {size}, which has no known limit")
        for condition in sizes.assumptions(size):
            if isinstance(condition, Expr) and not self.settle(condition):
                raise self.refuse(f"it makes an axis of size {size} from negative factors")
        # A padded axis must not be empty. A size that comes and goes, as -n % 4 does, may be.
        # So may a number that was read, since its padded width is at least 1.
        if isinstance(size, Expr) and sizes.rises(size):
            width = sizes.evaluate(
                size,
                {
                    own: sizes.apply("max", own, 1)
                    for own in size.symbols
                    if own in self.trace.reads
                },
            )
            is_filled = sizes.apply("ge", width, 1)
            if is_filled is not True and not self.settle(is_filled):
                return 0
        return size
