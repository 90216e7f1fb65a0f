"""Recording a model on one sample, or on copies of one."""

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core import runtime, tracing
from ...._core.symbols import SYMBOLIC, symbolic, value_of
from ...._nn.normalization import MaskedBatchNorm
from ...calls import holes
from ...calls.counters import caches_in
from ...calls.declaration import call_with
from ...calls.samples import SHARED, Samples
from ...calls.trees import is_a_counter, leaves_of
from ...calls.with_masks import Form, Outputs
from ...trust.places import Place, Values, is_same
from ...trust.reach import Reach
from ...trust.rehearsal import Rehearsal, on_scratch
from ..kept import Kept
from ..sizes import Expr, symbol
from ..trace import BATCH, RefusalError, Source, Trace
from .branches.paths import Branches
from .draws import DRAWS, draws_held_back
from .flex import dense_block_masks
from .frames import compares_identities, line_of
from .functions import Functions
from .gradients import gradient_and_value
from .holes import Holes
from .hooks import record_visit
from .libraries import EXPORTING, symbolic_einx
from .opaque import functions_as_steps
from .python import Conversion, symbolic_python
from .recorder import Recorder
from .rehearsing import Writes

Model = Callable[..., Any]


class Example(NamedTuple):
    """What a model is recorded on."""

    samples: Samples
    row: int
    copies: int | None  # of that sample, with a symbolic batch size. None is a plain batch of one.
    is_portable: bool = False  # for compilers and export, and for any choice of gradients


class Recording(NamedTuple):
    trace: Trace
    form: Form
    kept: list[Kept]  # whose tensors follow the result's among the outputs


def run_one(
    model: Model, samples: Samples, tensors: Sequence[Tensor], lengths: Any, count: Any = 1
) -> Outputs:
    arguments = samples.arguments(tensors, lengths, count)
    return Outputs.of(call_with(model, arguments, samples.positional))


def _symbols(samples: Samples) -> list[Expr]:
    names = {
        number: f"{mask.name}_length" + f"_{place}" * (len(mask.extents) > 1)
        for mask in samples.masks.values()
        for place, number in enumerate(mask.extents)
    }
    return [symbol(names[number]) for number in range(len(samples.extents))]


def _lengths(trace: Trace) -> list[Any]:
    """The symbols stand for lengths of 1 or more."""
    return [name if length else 0 for name, length in trace.lengths.items()]


def _enter(recorder: Recorder, example: Example) -> list[Any]:
    trace, tensors, (samples, row, copies, _) = recorder.trace, list[Any](), example
    for x, role in zip(samples.cut(row, copies=copies or 1), samples.roles, strict=True):
        sizes = {axis: _lengths(trace)[number] for axis, number in role.padded}
        sizes |= {role.batch: BATCH} if copies and role.batch is not None else {}
        shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
        if role is SHARED:
            trace.shared.add(len(tensors))
        real = x.detach().requires_grad_(x.requires_grad)
        tensors.append(recorder.enter(real, shape, Source.SAMPLE))
        trace.inputs.append(tensors[-1].cell.slot)
    return tensors


def _follow_holes(recorder: Recorder, samples: Samples, tensors: list[Any]) -> None:
    followed, found = holes.followed_in(samples), list[Any]()
    for number, (x, role) in enumerate(zip(tensors, samples.roles, strict=True)):
        lines = [
            own
            for source, extents in followed.items()
            for own in holes.outside_holes(tensors[source], extents, role, x.ndim)
        ]
        if lines and number not in followed:
            found.append((x, reduce(torch.logical_and, lines).expand(x.shape)))
    for x, present in found:
        x.cell.slot.present = present.cell
    recorder.holes = Holes(recorder) if followed else None


def _kept(recorder: Recorder, before: list[tuple[Place, Any]]) -> tuple[list[Kept], list[Any]]:
    """Returns where the model has left tensors, and those."""
    kept, tensors = list[Kept](), list[Any]()
    for place, value in before:
        if is_same(place.read(), value):
            continue
        new, old = Outputs.of(place.read()), Outputs.of(value)
        if any(isinstance(leaf, SYMBOLIC) for leaf in new.form.leaves):
            raise recorder.refuse(f"it keeps a length in {place.name}")
        kept.append(Kept(place, new.form, any(map(recorder.has_used, old.tensors))))
        tensors += new.tensors
    for buffer, x in recorder.written.values():
        kept.append(Kept(Values("a buffer", buffer), None))
        tensors.append(x)
    return kept, tensors


def _without_counters(recorder: Recorder, outputs: Outputs) -> Form:
    """Notes the formulas of the numbers in a cache, which a call works out for its widths."""
    form, tensors, leaves = outputs.form, iter(outputs.tensors), list(outputs.form.leaves)
    caches = caches_in(form.filled(outputs.tensors))
    inside = {id(leaf) for cache in caches for leaf in leaves_of(cache)}
    for number, leaf in enumerate(form.leaves):
        x = next(tensors) if leaf is Tensor else leaf
        if id(x) in inside and isinstance(x, SYMBOLIC):
            formula, leaves[number] = value_of(x), None
        elif id(x) in inside and leaf is Tensor and is_a_counter(x):
            formula = recorder.traced(x).cell.slot.formula
        else:
            continue
        if isinstance(formula, Expr) and not recorder.trace.is_from_values(formula):
            recorder.trace.counters[number] = formula
    return form._replace(leaves=tuple(leaves))


def _run(
    recorder: Recorder, model: Model, example: Example, own: Rehearsal, writes: Writes, tensors: Any
) -> Any:
    samples, trace = example.samples, recorder.trace
    _follow_holes(recorder, samples, tensors)
    sizes = [symbolic(recorder, n) for n in _lengths(trace)]
    count = symbolic(recorder, BATCH) if example.copies else 1
    before = [(place, place.read()) for place in writes.places]
    with own.following(partial(record_visit, recorder, own.stand_ins)):
        outputs = run_one(model, samples, tensors, sizes, count)
    kept, more = _kept(recorder, before)
    ys = list(map(recorder.traced, (*outputs.tensors, *more)))
    if isinstance(following := recorder.holes, Holes):
        recorder.holes = None
        ys = list(map(following.filled, ys))
    trace.outputs = [y.cell.slot for y in ys]
    return _without_counters(recorder, outputs), kept


def _record(
    model: Model,
    example: Example,
    own: Rehearsal,
    writes: Writes,
    conversions: Collection[Conversion],
    branches: Branches,
) -> tuple[Recording, Recorder]:
    samples, reach = example.samples, own.reach
    lengths = dict(zip(_symbols(samples), samples.lengths[example.row], strict=True))
    trace = Trace(lengths, torch.is_grad_enabled(), empty=tuple(not n for n in lengths.values()))
    norms = [m for m in reach.modules if isinstance(m, (runtime.BatchNorm, MaskedBatchNorm))]
    counters: list[Any] = [norm.num_batches_tracked for norm in norms if norm.track_running_stats]
    recorder = Recorder(
        trace, example.copies or 1, counters, example.is_portable, reach.has_named("grad")
    )
    tensors = _enter(recorder, example)
    for buffer in writes.buffers:
        recorder.allow_writes(buffer)
    as_steps = functions_as_steps(recorder, own.stand_ins.swapped, reach)
    try:
        with (
            tracing.recording(None if example.is_portable else EXPORTING),
            runtime.checkpoints_by(recorder.checkpointed),
            symbolic_python(conversions, reach),
            branches.merged_by(recorder, reach),
            symbolic_einx(),
            dense_block_masks(reach),
            draws_held_back(recorder.refuse),
            runtime.gradients_by(gradient_and_value),
            as_steps if writes.is_plain else nullcontext(),
            Functions(recorder, own.stand_ins),
            recorder,
        ):
            form, kept = _run(recorder, model, example, own, writes, tensors)
    except Exception as error:
        if any(map(runtime.is_out_of_memory, (error, error.__cause__ or error))):
            raise
        reason = str(error).strip().partition("\n")[0][:200]
        reason = f"with symbolic lengths it raises {type(error).__name__}: {reason}"
        raise recorder.refusal or RefusalError(reason, line_of(error)) from error
    finally:
        recorder.is_recording = False
    if recorder.refusal is not None:
        raise recorder.refusal
    if recorder.has_loose_flags and any(compares_identities(code) for code, _ in reach.own_code()):
        raise RefusalError("it may ask whether a symbolic truth value is True")
    for code in recorder.lookups.keys() - recorder.caches:
        raise RefusalError("it looks a length up in a table", recorder.lookups[code])
    if any(isinstance(leaf, SYMBOLIC) for leaf in leaves_of(form.leaves)):
        raise RefusalError("it returns a Python number that depends on the length")
    for step in trace.steps:
        for slot in (*step.operands(), *step.results):
            slot.present = None
    return Recording(trace, form, kept), recorder


def _check_leftovers(found: Recording, recorder: Recorder, own: Rehearsal) -> None:
    """A first run may fill a cache, but not with what depends on the sample."""
    trace, kept = found.trace, {entry.place.identity() for entry in found.kept}
    for place, old in own.changes_since(own.state):
        if place.identity() in kept:
            place.write(old)
        elif trace.reads:
            numbers = map(value_of, runtime.pytree.tree_leaves(place.read()))
            if any(isinstance(n, int) or trace.is_from_values(n) for n in numbers):
                raise RefusalError(f"it changes {place.name}, which a graph would not do")
    if own.has_drawn():
        raise RefusalError(DRAWS)
    recorder.written.clear()
    for generation in range(3):  # a whole collection is slow, and most garbage here is young
        if recorder.kept() is not None:
            gc.collect(generation)
    if (line := recorder.kept()) is not None:
        reason = "an attribute or a hook keeps a tensor that a graph would not give it"
        raise RefusalError(reason, line)


def record(model: Model, example: Example, reach: Reach, writes: Writes) -> Recording:
    def attempt() -> Recording:
        with on_scratch(reach) as own:
            found, recorder = _record(model, example, own, writes, conversions, branches)
            _check_leftovers(found, recorder, own)
        return found

    conversions, branches = set[Conversion](), Branches()
    found = attempt()
    while True:
        # Where int() has fixed a length, record again with an int that leaves it symbolic.
        if found.trace.conversions - conversions:
            conversions |= found.trace.conversions
        elif not branches.note(found.trace.branches):
            return found
        with suppress(RefusalError):
            found = attempt()
