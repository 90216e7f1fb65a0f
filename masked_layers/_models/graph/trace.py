"""What a capture leaves: the ATen calls of one sample, with sizes as expressions in its lengths."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .sizes import Expr, Size, evaluate, symbol

BATCH = symbol("batch_size")  # in a capture for mask_model, which sees where the samples meet


class RefusalError(Exception):
    """Why a model has no graph."""

    is_final = False  # whether the loop would be wrong too

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

    def __str__(self) -> str:
        return f"{self.reason}, at {self.line}" if self.line else self.reason


class Source(enum.IntEnum):
    """The most that a tensor's values depend on."""

    CONSTANT = enum.auto()
    MODEL = enum.auto()
    LENGTHS = enum.auto()
    SAMPLE = enum.auto()  # its values, or chance


@dataclass(eq=False)
class Slot:
    """One tensor of the sample. It never changes."""

    shape: tuple[Size, ...]
    example: tuple[int, ...]  # its shape at the lengths of the capture
    dtype: torch.dtype
    device: torch.device
    source: Source
    needs_grad: bool = False
    formula: Any = None  # each entry as an expression in its indices, if that is known
    is_uniform_draw: bool = False  # from [0, 1)
    tensor: Tensor | None = None  # a parameter, a buffer or a constant
    is_whole: bool = False  # whether it is one tensor for the batch, of a shape that is not noted
    present: Any = None  # while it is captured: the cell of a mask that is false in its holes

    def ragged(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if type(size) is Expr]

    def ragged_sizes(self) -> list[Expr]:
        return [size for size in self.shape if isinstance(size, Expr)]

    def is_fixed(self) -> bool:
        """Whether it is the same for every sample."""
        return self.source <= Source.MODEL


class Marker:
    """Stands in a step for what is no ATen operator, such as a hook."""

    tags = ()

    def __init__(self, name: str, lower: Callable[..., Any], needs_the_host: bool = True) -> None:
        """`lower` is called as a rule's `batch` is. A compiler cannot take what needs the host."""
        self.__name__, self.overloadpacket = name, self
        self.lower, self.needs_the_host = lower, needs_the_host

    def __repr__(self) -> str:
        return self.__name__


@dataclass(eq=False)
class Boxed:
    """An argument of a marker that must not be searched for tensors, though it may be a list."""

    value: Any


@dataclass(eq=False)
class Selection:
    """A call that picks entries by masks or indices. Its steps may stay within each sample."""

    name: str
    tensor: Slot
    indices: list[Slot | None]


@dataclass(eq=False)
class Step:
    op: Any  # an `Operator` or a `Marker`
    arguments: dict[str, Any]  # with slots for tensors, and expressions for sizes
    results: list[Slot]
    has_grad: bool
    line: str
    region: int | None = None  # the number of the checkpointed function that it lies in
    rule: Any = None  # without one, none of its sizes depends on the lengths
    names_axes: bool = False  # whether the model's call has said which axes to reduce
    selection: Selection | None = None  # that it is part of
    is_alone: bool = False  # whether it lies in a module that mask_model was told to run alone

    def operands(self) -> list[Slot]:
        return [leaf for leaf in leaves(self.arguments.values()) if type(leaf) is Slot]


class Read(NamedTuple):
    """A whole number that the model's Python has taken from a tensor."""

    step: Step
    example: int
    is_truth: bool  # and so no size


@dataclass
class Trace:
    lengths: dict[Expr, int]  # each symbol, and its value in the capture
    has_grad: bool
    inputs: list[Slot] = field(default_factory=list)
    empty: tuple[bool, ...] = ()  # which lengths were 0, and so have no symbol
    shared: set[int] = field(default_factory=set)  # the inputs that have no batch axis
    steps: list[Step] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    effects: list[Step] = field(default_factory=list)  # such as a batch norm's on its buffers
    guards: dict[Expr, str] = field(default_factory=dict)  # conditions, and the model's line
    conversions: set[Any] = field(default_factory=set)  # the lines that made a size a plain number
    branches: list[Any] = field(default_factory=list)  # the lines that may pad only if needed
    reads: dict[Expr, Read] = field(default_factory=dict)  # by their symbols, in order
    value_guards: dict[Expr, str] = field(default_factory=dict)  # the conditions on those
    branch: RefusalError | None = None  # the first of those that only picks one of several ways
    # The numbers in a cache that it returns, by their place among the result's leaves.
    counters: dict[int, Expr] = field(default_factory=dict)
    has_drawn: bool = False  # whether any step draws random numbers

    def given(self, numbers: tuple[int, ...]) -> dict[Expr, int]:
        """For a sample's lengths, and then what is read from it. What is not known is 1."""
        symbols = [*self.lengths, *self.reads]
        return dict.fromkeys(symbols, 1) | dict(zip(symbols, numbers, strict=False))

    def is_from_values(self, size: Any) -> bool:
        return isinstance(size, Expr) and any(own in self.reads for own in size.symbols)

    def axis_of_positions(self, slot: Slot) -> int | None:
        """Returns a tensor's one padded axis, if that is as long as the sample."""
        sizes = [] if slot.is_whole else slot.ragged_sizes()
        return slot.ragged()[0] if len(sizes) == 1 and sizes[0] in self.lengths else None

    def failed_guard(self, lengths: tuple[int, ...], count: int = 1) -> Expr | None:
        """They are in order, so that none divides by a size that an earlier one rules out."""
        given = dict(zip(self.lengths, lengths, strict=True)) | {BATCH: count}
        for guard in self.guards:
            try:
                if not evaluate(guard, given):
                    return guard
            except (ArithmeticError, ValueError):
                return guard
        return None

    def prune(self) -> None:
        """Drop the steps that reach no output."""
        needed, kept = set(self.outputs), []
        always = {*self.effects, *(read.step for read in self.reads.values())}
        for step in reversed(self.steps):
            if step in always or needed.intersection(step.results):
                needed.update(step.operands())
                kept.append(step)
        self.steps = kept[::-1]

    def held(self) -> list[Slot]:
        """The parameters, buffers and constants."""
        used = [*(slot for step in self.steps for slot in step.operands()), *self.outputs]
        return list(dict.fromkeys(slot for slot in used if slot.tensor is not None))


def leaves(values: Any) -> list[Any]:
    """Of an operator's arguments or results, which nest one list deep."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += value
        else:
            found.append(value)
    return found


def map_arguments(function: Callable[[Any], Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: [*map(function, value)] if isinstance(value, (list, tuple)) else function(value)
        for name, value in arguments.items()
    }
