"""Recording the ATen calls that a model makes on one sample.

Each tensor that the model holds has symbolic sizes, and the real values of an example behind it.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._core import tracing
from ...._core.patches import untraced
from ...._core.symbols import SYMBOLIC, symbolic, value_of
from ...._core.tracing import Operator, name_of
from ...calls.alone import is_alone
from ...trust.chance import is_random, without_chance
from .. import formulas, rewrites, rules, sizes
from ..registry import BY_SAMPLE, REWRITES, Rule, Shapes
from ..sizes import Expr
from ..trace import BATCH, Marker, Selection, Slot, Source, Step, Trace, leaves, map_arguments
from ..traced import Cell, Traced, is_alias, real_of, slot_of
from . import writes
from .flex import flex_attention
from .frames import model_line
from .guards import Guards
from .opaque import record_opaque

aten = torch.ops.aten
_FROM_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
ON_MEMORY = {
    "is_contiguous",
    "sym_is_contiguous",
    "is_strides_like_format",
    "is_non_overlapping_and_dense",
    "stride",
    "sym_stride",
}


def _has_sized_scalar(arguments: dict[str, Any]) -> bool:
    return any(isinstance(arguments.get(name), SYMBOLIC) for name in rules.pointwise.SCALARS)


def _selection(name: str, arguments: dict[str, Any]) -> Selection | None:
    if name in ("index", "index_put"):
        indices = arguments["indices"]
    elif name in ("nonzero", "masked_select", "masked_scatter"):
        indices = [arguments.get("mask")]
    else:
        return None
    return Selection(
        name, slot_of(arguments["self"]), [x if x is None else slot_of(x) for x in indices]
    )


def _at_batch_size(x: Any, count: int, lengths: dict[Expr, int]) -> Any:
    """Returns an example with its samples repeated."""
    if not isinstance(x, Traced):
        return x
    real = x.cell.real
    for axis in x.cell.slot.ragged():
        size = sizes.evaluate(x.cell.slot.shape[axis], lengths | {BATCH: count})
        real = real.index_select(axis, torch.arange(size, device=real.device) % real.shape[axis])
    return real


class Recorder(Guards, tracing.DispatchMode):
    def __init__(
        self,
        trace: Trace,
        count: int,
        counters: Sequence[Tensor],
        is_for_any_grad: bool,
        keeps_examples: bool,
    ) -> None:
        """A model that takes a gradient needs the examples of all its earlier tensors."""
        super().__init__(trace, count)
        self.written: dict[int, tuple[Tensor, Traced]] = {}  # the buffers that it may write to
        self.holes: Callable[..., Any] | None = None  # takes each call that meets a hole
        self._names_axes = False
        self._is_for_any_grad = is_for_any_grad
        self._counters = {id(counter) for counter in counters}
        self._held: dict[int, Traced] = {}
        self._made: list[tuple[weakref.ref[Traced], str]] = []
        self._depth = 0
        self._region: int | None = None
        self.is_differentiating = False
        self._keeps_examples, self.examples = keeps_examples, dict[Slot, Tensor]()

    def wrap(self, cell: Cell) -> Traced:
        if self._keeps_examples:
            self.examples.setdefault(cell.slot, cell.real)
        x = Traced(cell, [symbolic(self, size) for size in cell.slot.shape])
        if cell.slot.source == Source.SAMPLE:
            self._made.append((weakref.ref(x), model_line()))
        return x

    @contextmanager
    def checkpointed(self, inputs: Sequence[Any] | None) -> Iterator[None]:
        """Around a checkpointed function. `inputs` are those of a reentrant one."""
        outer, tensors = self._region, [x for x in inputs or () if isinstance(x, Tensor)]
        self._region = len(self.trace.steps) if outer is None else outer
        is_cut_off = inputs is not None and not any(
            self.traced(x).cell.slot.needs_grad for x in tensors
        )
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_cut_off):
                yield
        finally:
            self._region = outer

    @staticmethod
    def differs_when_repeated(step: Step) -> bool:
        return (is_random(step.op) and rules.pointwise.draws(step)) or rules.norms.mixes_samples(
            step
        )

    def kept(self) -> str | None:
        """The line that made a tensor of the sample's that somebody still holds."""
        return next((line for made, line in self._made if made() is not None), None)

    def enter(self, real: Tensor, shape: Sequence[Any], source: Source) -> Traced:
        """A tensor that no step has made."""
        may_learn = self._is_for_any_grad and real.is_floating_point()
        may_learn &= source == Source.SAMPLE or isinstance(real, torch.nn.Parameter)
        needs_grad = self.trace.has_grad and (real.requires_grad or may_learn)
        slot = Slot(tuple(shape), tuple(real.shape), real.dtype, real.device, source, needs_grad)
        if source == Source.CONSTANT:
            slot.tensor = real.clone()
            slot.formula = real.item() if real.numel() == 1 and not real.is_complex() else None
        elif source == Source.MODEL:
            slot.tensor = real
        return self.wrap(Cell(slot, real, is_held=source == Source.MODEL))

    def hold(self, real: Tensor, x: Traced) -> None:
        """From now on `x` stands for this tensor of the model's."""
        self._held[id(real)] = x

    def has_used(self, real: Tensor) -> bool:
        return id(real) in self._held

    def allow_writes(self, buffer: Tensor) -> None:
        """Writes then go to a copy, whose last value the graph is to store."""
        x = self.enter(buffer.detach().clone(), buffer.shape, Source.MODEL)
        x.cell.slot.tensor, x.cell.is_held = buffer, False
        self.written[id(buffer)] = buffer, x
        self.hold(buffer, x)

    def mark(self, op: Marker, arguments: dict[str, Any], results: list[Slot]) -> Step:
        """Records a step that is no ATen call. One without results is made for its effect."""
        recorded = map_arguments(self._for_step, arguments)
        step = Step(op, recorded, results, torch.is_grad_enabled(), model_line(), self._region)
        self.trace.steps.append(step)
        self.trace.effects += [] if results else [step]
        return step

    def traced(self, value: Any) -> Any:
        """With its slot brought up to date."""
        if isinstance(value, Traced):
            writes.refresh(self, value.cell)
        elif isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise self.refuse("it uses a sparse, nested or quantized tensor")
            if id(value) not in self._held:
                self._held[id(value)] = self.enter(value, value.shape, Source.MODEL)
            return self._held[id(value)]
        return value

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(op, Operator) and op.name() == "flex_attention":
            return self._taken_apart(op, {}, flex_attention, args, kwargs or {})
        if not isinstance(op, Operator):
            raise self.refuse(f"there is no rule for {op}")
        if self._depth or op.namespace != "aten":
            return self._take(op, args, kwargs)
        return untraced(self._take, op, args, kwargs)

    def _take(self, op: Operator, args: Sequence[Any], kwargs: Any) -> Any:
        name = name_of(op)
        if name in ON_MEMORY:
            return self._on_memory(name, *args)
        if name == "lift_fresh":  # as torch.tensor() makes
            is_new = not isinstance(args[0], Traced)
            return self.enter(args[0], args[0].shape, Source.CONSTANT) if is_new else args[0]
        if tracing.written_by(op) and args and id(args[0]) in self._counters and name == "add_":
            arguments = map_arguments(self._for_step, tracing.bound(op, args, kwargs or {}))
            self.trace.steps.append(step := Step(op, arguments, [], False, ""))
            self.trace.effects.append(step)
            return args[0]
        if name == "detach" and self.is_differentiating and not self._depth:
            cell = self.traced(args[0]).cell  # autograd saves a result so, and keeps its gradient
            return self.wrap(Cell(cell.slot, cell.real))
        arguments = map_arguments(self.traced, tracing.bound(op, args, kwargs or {}))
        if not self._depth:
            self._names_axes = arguments.get("dim") not in (None, [], ())
        outer, self.selection = self.selection, self.selection or _selection(name, arguments)
        self._depth += 1
        try:
            return self._dispatch(op, arguments)
        finally:
            self._depth -= 1
            self.selection = outer

    def _on_memory(self, name: str, x: Traced, form: Any = torch.contiguous_format) -> Any:
        """The example answers. Only `as_strided` lets the answer into a result."""
        real = x.cell.real
        if name.endswith("is_contiguous"):
            return real.is_contiguous(memory_format=form)
        if not name.endswith("stride"):
            return name == "is_non_overlapping_and_dense" and x.memory_order() is not None
        if (order := x.memory_order()) is None or name == "stride":
            return real.stride()
        strides, size = [0] * x.ndim, 1
        for axis in reversed(order):
            strides[axis], size = size, size * x.shape[axis]
        return strides

    def _dispatch(self, op: Operator, arguments: dict[str, Any]) -> Any:
        """A call takes the first of these ways that fits.

        A write becomes a call that makes a new tensor, so that nothing later meets one. A rewrite
        comes before a rule, since it puts the arguments in the form that the rule takes. torch's
        own definitions come after both, since they lose fused kernels.
        """
        tensors = [x for x in leaves(arguments.values()) if isinstance(x, Traced)]
        if tracing.is_in_autograd_function() and any(x.cell.slot.needs_grad for x in tensors):
            raise self.refuse("it uses an autograd function, whose backward a graph would lose")
        if arguments.get("generator") is not None:
            raise self.refuse("it draws from a generator of its own, one sample after another")
        if tracing.written_by(op):
            with self:
                return writes.in_place(self, op, arguments)
        has_holes = self.holes is not None and any(x.cell.slot.present for x in tensors)
        if has_holes and (result := self.holes(op, arguments, None)) is not NotImplemented:  # type: ignore[misc]
            return result
        if op in REWRITES:
            result = self._taken_apart(op, arguments, REWRITES[op], arguments.values(), {})
            if result is not NotImplemented:
                return result
        if op is aten._local_scalar_dense.default and tensors[0].cell.slot.source > Source.CONSTANT:
            return self._item(tensors[0])
        rule = rules.rule_for(op)
        if rule is rules.pointwise.POINTWISE and _has_sized_scalar(arguments):
            dtype = self.run_example(op, arguments).dtype
            with self:
                return rewrites.making.with_scalar_tensors(op, arguments).to(dtype)
        if rule and (result := self._record(op, arguments, rule)) is not NotImplemented:
            return result
        return self._without_a_rule(op, arguments, tensors, rule is not None)

    def _without_a_rule(
        self, op: Operator, arguments: dict[str, Any], tensors: list[Traced], has_declined: bool
    ) -> Any:
        """On each sample, by torch's definition of it, or as it is if it meets no padded axis."""
        args, kwargs = tracing.unbound(op, arguments)
        is_ragged = any(x.cell.slot.ragged() for x in tensors) or any(
            isinstance(value, SYMBOLIC) for value in leaves(arguments.values())
        )
        if (
            is_ragged
            and op in BY_SAMPLE
            and (result := self._record(op, arguments, BY_SAMPLE[op])) is not NotImplemented
        ):
            return result
        source = max([x.cell.slot.source for x in tensors], default=Source.CONSTANT)
        if tracing.is_composite(op) and not (has_declined and source <= Source.MODEL):
            return self._taken_apart(op, arguments, tracing.run_composite, (op, *args), kwargs)
        if op in tracing.decompositions() and (is_ragged or is_random(op) or source > Source.MODEL):
            result = self._taken_apart(op, arguments, tracing.decompositions()[op], args, kwargs)
            if result is not NotImplemented:
                return result
        if _FROM_VALUES.intersection(op.tags) and (is_ragged or source > Source.CONSTANT):
            raise self.refuse(f"the result of {name_of(op)} has a size that depends on the values")
        is_padded = any(
            own.symbols != {BATCH} for x in tensors for own in slot_of(x).ragged_sizes()
        )
        is_padded |= any(
            value_of(value).symbols != {BATCH}
            for value in leaves(arguments.values())
            if isinstance(value, SYMBOLIC) and isinstance(value_of(value), Expr)
        )
        is_unknown = is_padded or op.namespace not in ("aten", "prims")
        if is_random(op) or (is_unknown and (op.is_view or "c10d" in op.namespace)):
            raise self.refuse(f"there is no rule for {op} with these arguments")
        if is_unknown:
            return record_opaque(self, op, str(op), args, kwargs)
        return self._record(op, arguments, None)

    def _shapes_by_batch_size(self, op: Operator, arguments: dict[str, Any]) -> list[Any]:
        """For an operator that meets no padded axis. Only a batch of one relies on the answer."""
        found, count = [], self.numbers[BATCH]
        for own in (count, count + 1):
            given = map_arguments(
                partial(_at_batch_size, count=own, lengths=self.numbers), arguments
            )
            found.append(
                [y.shape for y in leaves([self.run_example(op, given)]) if isinstance(y, Tensor)]
            )
        more = symbolic(self, BATCH - count)
        return [
            [a if a == b else a + (b - a) * more for a, b in zip(*pair, strict=True)]
            for pair in zip(*found, strict=True)
        ]

    def _taken_apart(self, op: Operator, arguments: Any, parts: Any, args: Any, kwargs: Any) -> Any:
        try:
            with self:
                result = parts(*args, **kwargs)
        except NotImplementedError as error:
            raise self.refuse(str(error)) from error
        except RuntimeError as error:  # such as C++ that takes plain sizes only
            raise self.refuse(f"there is no rule for {op} with these arguments") from error
        is_seen = self._depth == 1 or getattr(op, "is_view", False)  # by the model, or by a write
        return writes.as_in_torch(self, op, arguments, result) if is_seen else result

    def _for_step(self, value: Any) -> Any:
        return self.traced(value).cell.slot if isinstance(value, Tensor) else value_of(value)

    def example_of(self, value: Any) -> Any:
        return self._example(value_of(real_of(value)))

    def run_example(self, op: Operator, arguments: dict[str, Any]) -> Any:
        given = map_arguments(self.example_of, arguments)
        if "running_mean" in given:  # which it would move
            given |= {n: x.clone() for n in tracing.changed_by(op) if (x := given[n]) is not None}
        args, kwargs = tracing.unbound(op, given)
        with torch.no_grad():
            if is_random(op):
                return without_chance(op, given)
            return op(*args, **kwargs)

    def _record(self, op: Operator, arguments: dict[str, Any], rule: Rule | None) -> Any:
        tensors = [x for x in leaves(arguments.values()) if isinstance(x, Traced)]
        if self.holes is not None and any(x.cell.slot.present for x in tensors):
            return self.holes(op, arguments, partial(self._record_step, op, rule=rule))
        return self._record_step(op, arguments, rule)

    def _record_step(self, op: Operator, arguments: dict[str, Any], rule: Rule | None) -> Any:
        sized = {name: arguments[name] for name in arguments if rule and name in rule.sized}
        plain = map_arguments(self._settled, {k: v for k, v in arguments.items() if k not in sized})
        arguments = arguments | plain
        result = self.run_example(op, arguments)
        reals = [y for y in leaves([result]) if isinstance(y, Tensor)]
        shapes: Any = [y.shape for y in reals]
        if rule is not None:
            with self:
                shapes = rule.shape(result, *arguments.values())
            if shapes is NotImplemented:
                return shapes
            shapes = shapes if isinstance(shapes, Shapes) else [shapes] * len(reals)
        elif any(isinstance(x, Traced) and slot_of(x).ragged() for x in leaves(arguments.values())):
            shapes = self._shapes_by_batch_size(op, arguments)
        if not reals:
            return result
        first = next(iter(arguments.values()), None)
        if result is real_of(first) and [*map(value_of, shapes[0])] == [*first.cell.slot.shape]:  # type: ignore[union-attr]
            return first
        step = self.step(op, arguments, reals, shapes)
        step.rule = rule
        cells = [Cell(slot, y) for slot, y in zip(step.results, reals, strict=True)]
        if isinstance(first, Traced) and is_alias(reals[0], first.cell.real):
            for cell in cells:
                writes.link(cell, op, arguments)
        wrapped = [self.wrap(cell) for cell in cells]
        return wrapped[0] if isinstance(result, Tensor) else type(result)(wrapped)

    def step(self, op: Any, arguments: dict[str, Any], reals: list[Tensor], shapes: Any) -> Step:
        recorded = map_arguments(self._for_step, arguments)
        step = Step(op, recorded, [], torch.is_grad_enabled(), model_line(), self._region)
        step.names_axes, step.selection, step.is_alone = (
            self._names_axes,
            self.selection,
            is_alone(),
        )
        source = max([slot.source for slot in step.operands()], default=Source.CONSTANT)
        if any(isinstance(value, Expr) for value in leaves(recorded.values())):
            source = max(source, Source.LENGTHS)
        if is_random(op) and rules.pointwise.draws(step):
            source, self.trace.has_drawn = Source.SAMPLE, True
        needs_grad = step.has_grad and any(slot.needs_grad for slot in step.operands())
        needs_grad &= op is not aten.detach.default
        for y, shape in zip(reals, shapes, strict=True):
            own = tuple(self._checked(size, n, op) for size, n in zip(shape, y.shape, strict=True))
            is_smooth = y.is_floating_point() or y.is_complex()
            slot = Slot(own, tuple(y.shape), y.dtype, y.device, source, needs_grad and is_smooth)
            slot.tensor = y.clone() if source == Source.CONSTANT else None
            step.results.append(slot)
        if len(reals) == 1:
            step.results[0].is_uniform_draw = op is aten.rand.default
            step.results[0].formula = formulas.formula_of(step, reals[0])
        if source > Source.CONSTANT:
            self.trace.steps.append(step)
        if rules.norms.updates_statistics(step):
            self.trace.effects.append(step)
        return step
