"""Capturing a model on one sample."""

import gc
import operator
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._core import runtime, tracing
from ...._core.symbols import SYMBOLIC, symbolic, value_of
from ...._nn.normalization import MaskedBatchNorm
from ...calls.as_the_model import batch_axis, doubled_shapes
from ...calls.declaration import call_with
from ...calls.samples import SHARED, Lengths, Samples
from ...calls.with_masks import Outputs
from ...loop.habits import Habits, survey
from ...trust.check import Route
from ...trust.reach import Reach
from ...trust.rehearsal import is_due_to_a_mode, on_scratch, rehearsal
from ...trust.state import State
from ..graph import Graph
from ..sizes import Expr, symbol
from ..trace import RefusalError, Source, Trace
from .draws import DRAWS, draws_held_back
from .frames import model_line
from .functions import Functions
from .gradients import gradient_and_value
from .libraries import EXPORTING, symbolic_einx
from .python import Conversion, symbolic_python
from .recorder import Recorder

Model = Callable[..., Any]


class Purpose(NamedTuple):
    """What a graph is for."""

    is_portable: bool = False  # for compilers and export, and for any choice of gradients
    owner: nn.Module | None = None  # if the graph stands in for this module's forward
    oracle: Route | None = None  # that says what the whole batch gets, such as a loss


def reach_of(model: Model, samples: Samples, purpose: Purpose) -> Reach:
    others = [leaf for entry in samples.entries if entry.mask is None for leaf in entry.leaves]
    reach = Reach(model, purpose.owner, *others, entered=purpose.owner)
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        reach.called[owner] = None
    return reach


def run_one(model: Model, samples: Samples, tensors: Sequence[Tensor], lengths: Any) -> Outputs:
    return Outputs.of(call_with(model, samples.arguments(tensors, lengths), samples.positional))


def _symbols(samples: Samples) -> list[Expr]:
    names = {
        number: f"{mask.name}_length" + f"_{place}" * (len(mask.extents) > 1)
        for mask in samples.masks.values()
        for place, number in enumerate(mask.extents)
    }
    return [symbol(names[number]) for number in range(len(samples.extents))]


def _enter(recorder: Recorder, samples: Samples, row: int, lengths: list[Any]) -> list[Any]:
    trace, tensors = recorder.trace, list[Any]()
    for x, role in zip(samples.cut(row), samples.roles, strict=True):
        shape = [
            lengths[n] if (n := dict(role.padded).get(a)) is not None else size
            for a, size in enumerate(x.shape)
        ]
        if role is SHARED:
            trace.shared.add(len(tensors))
        tensors.append(
            recorder.enter(x.detach().requires_grad_(x.requires_grad), shape, Source.SAMPLE)
        )
        trace.inputs.append(tensors[-1].cell.slot)
    return tensors


def _record(
    model: Model,
    samples: Samples,
    row: int,
    reach: Reach,
    purpose: Purpose,
    conversions: Collection[Conversion],
) -> tuple[Trace, Any]:
    own = dict(zip(_symbols(samples), samples.lengths[row], strict=True))
    trace = Trace(own, torch.is_grad_enabled())
    norms = [m for m in reach.modules if isinstance(m, runtime.BatchNorm) and m.track_running_stats]
    counters: list[Any] = [norm.num_batches_tracked for norm in norms]
    recorder = Recorder(trace, counters, purpose.is_portable, reach.has_named("grad"))
    # The symbols stand for lengths of 1 or more.
    lengths = [name if length else 0 for name, length in own.items()]
    trace.empty = tuple(not length for length in own.values())
    tensors = _enter(recorder, samples, row, lengths)
    try:
        with (
            tracing.recording(None if purpose.is_portable else EXPORTING),
            runtime.checkpoints_by(recorder.checkpointed),
            symbolic_python(conversions, reach),
            symbolic_einx(),
            draws_held_back(recorder.refuse),
            runtime.gradients_by(gradient_and_value),
            Functions(recorder),
            recorder,
        ):
            outputs = run_one(model, samples, tensors, [symbolic(recorder, n) for n in lengths])
            trace.outputs = [recorder.traced(x).cell.slot for x in outputs.tensors]
    except Exception as error:
        line = model_line(reversed(list(traceback.walk_tb(error.__traceback__))[1:]))
        reason = str(error).strip().partition("\n")[0][:200]
        reason = f"with symbolic lengths it raises {type(error).__name__}: {reason}"
        raise recorder.refusal or RefusalError(reason, line) from error
    finally:
        recorder.is_recording = False
    form = outputs.form
    del outputs, tensors
    if recorder.refusal is not None:
        raise recorder.refusal
    for code in recorder.lookups.keys() - recorder.caches:
        raise RefusalError("it looks a length up in a table", recorder.lookups[code])
    if any(isinstance(leaf, SYMBOLIC) for leaf in form.leaves):
        raise RefusalError("it returns a Python number that depends on the length")
    if recorder.kept() is not None:
        gc.collect()
    if (line := recorder.kept()) is not None:  # type: ignore[assignment]
        raise RefusalError(
            "an attribute or a hook keeps a tensor that a graph would not give it", line
        )
    return trace, form


def _check_modules(reach: Reach, purpose: Purpose) -> None:
    """Before anything runs."""
    held = [own for m in reach.called for own in (*m.parameters(), *m.buffers())]
    if any(map(nn.parameter.is_lazy, held)):
        if purpose.owner is not None:
            raise RefusalError("it has lazy layers")
        raise RuntimeError(
            "The model has lazy layers. Call it once on a sample before masked_vmap."
        )
    if reach.is_sharded():
        raise RefusalError("its layers are sharded")


def _rehearse(model: Model, samples: Samples, row: int, reach: Reach, purpose: Purpose) -> None:
    """Find what the model reads, and refuse one that does what a graph would not."""

    def run() -> None:
        with own.following():
            run_one(model, samples, samples.cut(row), samples.lengths[row])

    with rehearsal(reach) as own:
        run()
        if own.state.changes():
            once = State(reach.places)
            run()  # a cache is filled by now, and a graph can do without one
            if name := next(iter(once.changes()), None):
                raise RefusalError(f"it changes {name}, which a graph would not do")
    if own.has_collectives:
        raise RefusalError("it talks to other ranks")
    if any(isinstance(m, MaskedBatchNorm) and m.training for m in reach.called):
        raise RefusalError("its MaskedBatchNorm would see one sample. Use torch's batch norm")
    inner = [module for module in reach.called if module is not purpose.owner]
    if torch.is_grad_enabled() and any(map(runtime.has_backward_hooks, inner)):
        raise RefusalError("it has a backward hook, which a graph would not call")
    if purpose.owner is not None and any(map(runtime.has_users_hooks, inner)):
        raise RefusalError("it has a forward hook, which a graph would not call")


def outputs_at(
    model: Model, samples: Samples, row: int, lengths: Lengths, reach: Reach
) -> Outputs | None:
    """For their shapes, or None if the model does not take these lengths."""
    errors = suppress(RuntimeError, ValueError, IndexError, AssertionError)
    with errors, torch.no_grad(), rehearsal(reach) as own, own.following():
        return run_one(model, samples, samples.cut(row, lengths), lengths)
    return None


def capture(model: Model, samples: Samples, row: int, reach: Reach, purpose: Purpose) -> Graph:
    """It has yet to pass the check."""
    _check_modules(reach, purpose)
    try:
        _rehearse(model, samples, row, reach, purpose)
    except (RefusalError, Warning):
        raise
    except Exception as error:
        if is_due_to_a_mode(error):
            reach.takes_modes = False
            raise RefusalError(
                "it makes a tensor of a subclass, or calls a higher-order operator"
            ) from None
        if purpose.owner is None:
            raise
        raise RefusalError(f"a sample by itself raises {error!r:.200}") from None
    conversions = set[Conversion]()
    with on_scratch(reach) as own:
        trace, form = _record(model, samples, row, reach, purpose, conversions)
        if own.has_drawn():
            raise RefusalError(DRAWS)
        after = State(reach.places if trace.reads else ())
    for name, value in after.changes().items():
        numbers = map(value_of, runtime.pytree.tree_leaves(value))
        if any(isinstance(own, int) or trace.is_from_values(own) for own in numbers):
            raise RefusalError(f"it changes {name}, which a graph would not do")
    # Where int() has fixed a length, record again with an int that leaves it symbolic.
    while trace.conversions - conversions:
        conversions |= trace.conversions
        with suppress(RefusalError), on_scratch(reach):
            trace, form = _record(model, samples, row, reach, purpose, conversions)
    if purpose.owner is None:
        return Graph(trace, form)
    return _as_the_model(model, samples, row, reach, trace, form)


def _as_the_model(
    model: Model, samples: Samples, row: int, reach: Reach, trace: Trace, form: Any
) -> Graph:
    """A graph that also knows which outputs are losses, and where the others have their samples."""

    def run(arguments: dict[str, Any]) -> Any:
        return call_with(model, arguments, samples.positional)

    shapes = [torch.Size(slot.example) for slot in trace.outputs]
    habits = Habits() if all(shapes) else survey(run, [samples.alone(row)], reach)
    with on_scratch(reach):
        doubled = doubled_shapes(shapes, lambda: run(samples.alone(row, copies=2)), habits)
    axes = []
    for slot, own, twice in zip(trace.outputs, shapes, doubled, strict=True):
        if twice is not None and sum(map(operator.ne, own, twice)) > 1:
            raise RefusalError("an output holds each sample against each other")
        if twice == own and own and not slot.is_fixed():
            raise RefusalError("an output depends on the samples, but has no axis for them")
        axes.append(None if twice == own else batch_axis(own, twice))
        if axes[-1] is not None and trace.is_from_values(slot.shape[axes[-1]]):
            raise RefusalError("an output lists the entries of all samples along one axis")
    graph = Graph(trace, form, habits.losses)
    graph.batch_axes = axes
    return graph
