"""Along which axis the samples lie in each tensor of a trace, and which steps keep them apart."""

import math
from typing import Any, NamedTuple

import torch

from ...._core.tracing import name_of
from ..formulas import index, is_uniform
from ..registry import axes_of
from ..rules import pointwise
from ..rules.products import spelled_out
from ..sizes import Expr, Size, apply
from ..trace import BATCH, Marker, Selection, Slot, Step, Trace, leaves
from .totals import adds_up, grows

# They act along no axis that their result has the samples on.
_ANYWHERE = {"permute", "expand", "full", "rand", "randn", "randint", "dropout", "bernoulli"}
_ANYWHERE |= {"view_as_real", "view_as_complex", "embedding", "linear", "matmul", "layer_norm"}
_ANYWHERE |= {"rms_norm", "cdist", "_cdist_forward", "constant_pad_nd", "searchsorted"}
# They treat the entries of their first axis apart.
_ON_ROWS = ("convolution", "max_pool", "avg_pool", "upsample", "_upsample", "group_norm")
_ON_ROWS += ("batch_norm", "scaled_dot_product_attention", "grid_sampler")  # type: ignore[assignment]
_SEQUENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu", "ctc_loss"}


class Layout(NamedTuple):
    """Along `axis`, entries are ordered as `[outer, samples, the rest]`."""

    axis: int
    outer: Size | None = 1  # None if all along the axis are alike, so that any order fits


def _quotient(a: Size, b: Size) -> Size | None:
    quotient = apply("floordiv", a, b) if 0 not in (a, b) else 0
    return quotient if quotient * b == a else None


class Layouts:
    def __init__(self, trace: Trace) -> None:
        self.counts = {BATCH}  # and the numbers of entries that a mask over the batch has picked
        self._known: dict[Slot, Layout | None] = {}
        self.apart: set[Step] = set()  # the steps whose result for a batch is the samples' in turn
        symbols = {read.step: symbol for symbol, read in trace.reads.items()}
        for step in trace.steps:
            if step in symbols and step.selection and self.is_over_the_batch(step.selection):
                self.counts.add(symbols[step])
            found = self._after(step) if step.results and not isinstance(step.op, Marker) else None
            if found is not None:
                self.apart.add(step)
                self._known[step.results[0]] = found
            elif isinstance(step.op, Marker) and step.results and step.operands():
                self._known[step.results[0]] = self.of(step.operands()[0])

    def axes(self, slot: Slot) -> list[int]:
        """Returns those whose size depends on the batch."""
        return [axis for axis, size in enumerate(slot.shape) if grows(size, self.counts)]

    def of(self, slot: Slot) -> Layout | None:
        """None unless it holds the samples along one axis. They are taken to be its outermost."""
        if slot not in self._known:
            axes = self.axes(slot)
            is_one = len(axes) == 1 and adds_up(slot.shape[axes[0]], self.counts)
            self._known[slot] = Layout(axes[0]) if is_one else None
        return self._known[slot]

    def is_over_the_batch(self, selection: Selection) -> bool:
        masks = [selection.tensor] if selection.name == "nonzero" else selection.indices
        is_mask = selection.name == "nonzero"
        return any(x and (is_mask or x.dtype == torch.bool) and self.of(x) for x in masks)

    def numbers_rows(self, x: Slot, of: Slot) -> bool:
        """Whether `x` is an `arange` over the axis along which `of` has the samples."""
        own, other = self.of(x), self.of(of)
        if own is None or other is None or x.shape[own.axis] != of.shape[other.axis]:
            return False
        return bool(x.formula == index(own.axis) and other.outer in (1, None))

    def reduces_the_batch(self, step: Step) -> bool:
        given = [self.of(x) for x in step.operands() if self.axes(x)]
        return bool(given) and None not in given and not self.axes(step.results[0])

    def labels(self, step: Step) -> tuple[set[str], str]:
        """Returns an einsum's letters for the axes of the samples, and those of its result."""
        operands = step.operands()
        ranks = [len(x.shape) for x in operands]
        terms, result, _ = spelled_out(step.arguments["equation"], ranks)
        return {
            term[a] for term, x in zip(terms, operands, strict=True) for a in self.axes(x)
        }, result

    def _after(self, step: Step) -> Layout | None:
        out, name = step.results[0], name_of(step.op)
        given = [x for x in step.operands() if self.axes(x)]
        own: list[Any] = [self.of(x) for x in (out, *given)]
        if None in own or step.rule is None:
            return None
        axis, outers = own[0].axis, {layout.outer for layout in own[1:]} - {None}
        if name == "reshape":
            return self._reshaped(given[0], own[1], out, axis)
        if name in ("cat", "slice") and step.arguments["dim"] == axis:
            return self._in_blocks(step, given, axis, outers)
        sizes = {x.shape[layout.axis] for x, layout in zip((out, *given), own, strict=True)}
        if name == "ctc_loss":  # its labels may be those that a mask has picked, end to end
            sizes = {size for size in sizes if not grows(size, self.counts - {BATCH})}
        if len(outers) > 1 or len(sizes) > 1 or self._acts_along(step, given, axis):
            return None
        return Layout(axis, next(iter(outers), None))

    def _acts_along(self, step: Step, given: list[Slot], axis: int) -> bool:
        name, arguments = name_of(step.op), step.arguments
        numbers = [value for key, value in arguments.items() if key not in ("size", "shape")]
        if any(grows(number, self.counts) for number in leaves(numbers)):
            return True
        if pointwise.is_pointwise(step.op) or name in _ANYWHERE or name in _SEQUENCES:
            return False
        if not given:
            return True
        first, along = step.operands()[0], [self.axes(x)[0] for x in given]
        if name == "einsum":
            labels, result = self.labels(step)
            return labels != {result[axis]}
        if name == "index":
            return first in given and along[0] < len(arguments["indices"])
        if name.startswith(_ON_ROWS):
            return any(along) or axis != 0 or ("conv" in name and given != [first])
        if name.startswith(("linalg_", "cholesky")) and "dim" not in arguments:
            return any(a >= len(x.shape) - 2 for x, a in zip(given, along, strict=True))
        if (key := "dims" if "dims" in arguments else "dim") not in arguments:
            return True
        return first in given and along[0] in axes_of(arguments[key], len(first.shape))

    def _reshaped(self, x: Slot, old: Layout, out: Slot, axis: int) -> Layout | None:
        if is_uniform(x.formula):
            return Layout(axis, None)
        before = math.prod(x.shape[: old.axis]) * (old.outer or 1)
        if (outer := _quotient(before, math.prod(out.shape[:axis]))) is None:
            return None
        if outer != 1 and not adds_up(_quotient(out.shape[axis], outer), self.counts):
            return None
        is_same = outer == 1 and out.shape[axis] == x.shape[old.axis]
        return Layout(axis, old.outer if is_same and old.outer is None else outer)

    def _in_blocks(self, step: Step, given: list[Slot], axis: int, outers: Any) -> Layout | None:
        """Batches may be joined along their first axis, and cut apart again."""
        outer = next(iter(outers), 1)
        if len(outers) > 1 or isinstance(outer, Expr) or given != step.operands():
            return None
        block = _quotient(given[0].shape[axis], outer)
        bounds = [step.arguments[key] for key in ("start", "end") if key in step.arguments]
        ends = [step.results[0].shape[axis], *bounds]
        blocks = [None if block is None else _quotient(end, block) for end in ends]
        is_even = len({x.shape[axis] for x in given}) == 1 and step.arguments.get("step", 1) == 1
        return Layout(axis, blocks[0]) if is_even and all(type(n) is int for n in blocks) else None
