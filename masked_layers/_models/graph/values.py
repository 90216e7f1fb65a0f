"""A tensor of the sample, for a whole batch, while the batch's program is being written.

Its data is `[N, *widths]`, or just `[*widths]` if the samples share it. Each sample lies in the
corner at index 0. A width is the largest value that the size can have within the padded batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..._core import tracing
from ..calls.moves import resized
from . import sizes
from .program import Data, Program
from .sizes import Expr, Size
from .trace import Slot, Step, map_arguments

_MODERATE = 1e4


def is_moderate(number: Any) -> bool:
    return not isinstance(number, (int, float)) or abs(number) <= _MODERATE


class Batch:
    """The lengths of the batch, and what follows from them alone."""

    def __init__(
        self, program: Program, is_full: bool, is_portable: bool, is_compiled: bool
    ) -> None:
        self.program, self.is_full, self.is_portable = program, is_full, is_portable
        self.is_traced = is_portable or is_compiled  # so that no code may depend on the lengths
        self.packings: Data = None  # that a compiled program is given
        self.packed_sizes: dict[tuple[Expr, ...], int] = {}  # and their numbers, by their axes
        self.lengths: dict[Expr, Data] = {}  # [N]
        self.host_lengths: dict[Expr, Data] = {}
        self.widths: dict[Expr, Data] = {}
        self.count: Data = None
        self.home_device: Data = None  # that of the inputs
        self._away: torch.device | None = None
        self.served: Data = None  # [N], unless every row is a sample of its own
        self.home: torch.device | None = None  # the device of the capture
        self.hooks: Data = None  # what calls the model's hooks, in this call
        self.shown: dict[Any, Value] = {}  # what each hook has handed on, by its step and tensor
        self.results: list[Data] = []  # of calls that are made for their effect

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Data:
        return self.program.call(function, *args, **kwargs)

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Positions and lengths are made there, as for a table that a model builds on the CPU."""
        outer, self._away = self._away, None if device == self.home else device
        try:
            yield
        finally:
            self._away = outer

    @property
    def device(self) -> Data:
        return self.home_device if self._away is None else self._away

    def largest(self, size: Size) -> Any:
        return size if self.is_full else sizes.largest(size)

    def number(self, value: Any) -> Data:
        """An expression at the padded widths."""
        return sizes.evaluate(value, self.widths, self.program.on_numbers)

    def width(self, size: Size) -> Data:
        return self.number(self.largest(size))

    def each(self, value: Any, rank: int = 0) -> Data:
        """An expression at each sample's lengths, for data of that rank after the batch axis."""
        if not isinstance(value, Expr):
            return value
        lengths = self.lengths
        if self._away is not None:
            known = self.lengths if self.is_portable else self.host_lengths
            lengths = {symbol: own.to(self._away) for symbol, own in known.items()}
        column = sizes.evaluate(value, lengths, self.program.on_tensors)
        return column.reshape(-1, *[1] * rank) if rank else column

    def steps(self, size: Size, after: int = 0) -> Data:
        """The positions along an axis that has `after` more behind it."""
        steps = self.call(torch.arange, self.width(size), device=self.device)
        return steps.reshape(-1, *[1] * after) if after else steps

    def mask(self, shape: Sequence[Size]) -> Data | None:
        mask = None
        for axis, size in enumerate(shape):
            if isinstance(size, Expr) and not self.is_full:
                own = self.steps(size, len(shape) - 1 - axis) < self.each(size, len(shape))
                mask = own if mask is None else mask & own
        return mask

    def fit(self, data: Data, axis: int, have: Size, want: Size) -> Data:
        """From one width to another, where both hold every sample."""
        if have == want:
            return data
        # Export guards on whether a narrowed tensor is whole, unless it never or always is.
        is_safe = not self.is_portable or isinstance(have - want, int)
        if is_safe and sizes.apply("ge", have, want) is True:
            return data.narrow(axis, 0, self.number(want))
        if not self.is_portable:
            return self.call(resized, data, axis, self.number(want))
        steps = self.call(torch.arange, self.number(want), device=self.device)
        return data.index_select(axis, steps.clamp_max(self.number(have - 1)))

    def take(self, data: Data, axis: int, index: Data, rank: int) -> Data:
        """From `data` `[N, ...]` of that rank, each sample's own positions `[N, K]` of an axis."""
        index = index.clamp_min(0).clamp_max(data.shape[axis] - 1)
        shape = [data.shape[a] if a != axis else index.shape[1] for a in range(rank)]
        index = index[(slice(None), *[None if a != axis else slice(None) for a in range(1, rank)])]
        return data.gather(axis, index.expand(shape))


class Value:
    """`padding` is what the padding holds, if that is known and no gradient passes through it.

    A gradient is 0 in the padding. `is_tame` says that the values there are finite and moderate,
    so that a product of the two is 0 as well.
    """

    repeats_itself = False  # whether the padding holds copies of the sample's own entries

    def __init__(
        self,
        batch: Batch,
        slot: Slot,
        data: Data,
        *,
        is_batched: bool,
        is_tame: bool = True,
        padding: float | None = None,
    ) -> None:
        self.batch, self.slot, self._data, self.is_batched = batch, slot, data, is_batched
        self.shape, self.rank, self.padding = slot.shape, len(slot.shape), padding
        self.is_padded = bool(slot.ragged()) and not batch.is_full
        is_inexact = slot.dtype.is_floating_point or slot.dtype.is_complex
        is_tame &= slot.dtype != torch.float16 or padding is not None
        self.is_tame = is_tame or not (self.is_padded and is_inexact)

    @property
    def data(self) -> Data:
        return self._data

    def axis(self, axis: int) -> int:
        """Where one of the sample's axes lies in the data."""
        return axis % max(self.rank, 1) + self.is_batched

    def batched(self) -> Data:
        if self.is_batched:
            return self.data
        return self.data.unsqueeze(0).expand(self.batch.count, *[-1] * self.rank)

    def like(self, data: Data, *, is_batched: bool, is_tame: bool, padding: Any = None) -> "Value":
        return Value(
            self.batch, self.slot, data, is_batched=is_batched, is_tame=is_tame, padding=padding
        )

    def detached(self) -> "Value":
        return self.like(
            self.data.detach(),
            is_batched=self.is_batched,
            is_tame=self.is_tame,
            padding=self.padding,
        )

    def beside(self, other: Slot) -> "Value":
        """torch takes a scalar or an index from the CPU, but not one for each sample."""
        if self.slot.device == other.device or not (self.is_batched or self.slot.ragged()):
            return self
        data, slot = self.data.to(self.batch.device), replace(self.slot, device=other.device)
        return Value(self.batch, slot, data, is_batched=self.is_batched, is_tame=self.is_tame)

    def filled(self, value: float, may_share: bool = False) -> "Value":
        """With `may_share`, shared data is filled only where no sample includes it."""
        if not self.is_padded or self.padding == value:
            return self
        with self.batch.on(self.slot.device):
            mask: Any = self.batch.mask(self.shape)
        is_shared = may_share and not self.is_batched
        mask = mask.any(0) if is_shared else mask
        if self.slot.dtype == torch.bool:  # ONNX Runtime cannot choose between bools
            data = self.data | ~mask if value else self.data & mask
        else:
            data = self.batch.call(torch.where, mask, self.data, value)
        return self.like(
            data,
            is_batched=not is_shared,
            is_tame=is_moderate(value),
            padding=None if is_shared else value,
        )

    def tamed(self, is_needed: bool = True) -> "Value":
        return self if self.is_tame or not is_needed else self.filled(0, may_share=True)

    def fitted(self, axis: int, size: Size) -> "Value":
        """With another expression for a size that a guard says is the same."""
        axis, batch, slot = axis % self.rank, self.batch, self.slot
        if self.shape[axis] == size:
            return self
        widths = batch.largest(self.shape[axis]), batch.largest(size)
        data = batch.fit(self.data, self.axis(axis), *widths)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        slot = Slot(shape, slot.example, slot.dtype, slot.device, slot.source, slot.needs_grad)
        return Value(batch, slot, data, is_batched=self.is_batched, is_tame=self.is_tame)

    def towards(self, shape: Sequence[Size], example: Sequence[int]) -> "Value":
        """Ready to broadcast to that shape, from the right."""
        x = self
        for axis in range(-min(self.rank, len(shape)), 0):
            if self.shape[axis] != 1:
                x = x.fitted(axis, shape[axis] if example[axis] == x.slot.example[axis] else 1)
        return x

    def with_rank(self, rank: int) -> Data:
        """Data that lines up from the right with that of a sample of that rank."""
        if not self.is_batched or rank == self.rank:
            return self.data
        return self.data[(slice(None), *[None] * (rank - self.rank))]


class Call:
    """One step, as its rule sees it."""

    def __init__(self, batch: Batch, step: Step, arguments: dict[str, Any]) -> None:
        self.batch, self.op, self.arguments, self.results = batch, step.op, arguments, step.results
        self.name = tracing.name_of(step.op)
        self.needs_grad = any(slot.needs_grad for slot in step.results)

    @property
    def out(self) -> Slot:
        return self.results[0]

    def widths(self, is_batched: bool) -> list[Data]:
        """The shape of the result's data."""
        widths = list(map(self.batch.width, self.out.shape))
        return [self.batch.count, *widths] if is_batched else widths

    def run(self, /, *leading: Any, **named: Any) -> Data:
        """Make the call on data. Arguments that are not given here are the step's own."""

        def data(value: Any) -> Any:
            if isinstance(value, torch.device) and value == self.batch.home:
                return self.batch.home_device
            return value.data if isinstance(value, Value) else value

        given = self.arguments | dict(zip(self.arguments, leading, strict=False)) | named
        args, kwargs = tracing.unbound(self.op, map_arguments(data, given))
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        is_pure = not (is_random or tracing.written_by(self.op) or self.name == "batch_norm")
        emit = self.batch.call if is_pure else self.batch.program.draw
        return emit(tracing.binding_of(self.op), *args, **kwargs)

    def give(
        self, data: Data, *, is_batched: bool, is_tame: bool, padding: Any = None
    ) -> list[Value]:
        parts = [data] if len(self.results) == 1 else [data[n] for n in range(len(self.results))]
        return [
            Value(self.batch, slot, part, is_batched=is_batched, is_tame=is_tame, padding=padding)
            for slot, part in zip(self.results, parts, strict=True)
        ]
