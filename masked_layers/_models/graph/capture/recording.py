"""Capturing a model on one sample, and holding the graph against the model itself."""

import gc
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...._core import tracing
from ...._core.runtime import BatchNorm
from ...._core.symbols import symbolic
from ...._nn.normalization import MaskedBatchNorm
from ...shared.declaration import call_with
from ...shared.loop import Lengths, Outputs
from ...shared.samples import SHARED, Samples, batch_first, resized
from ..graph import Graph
from ..lowering import Variant
from ..sizes import Expr, symbol
from ..trace import RefusalError, Source, Trace
from .functions import Functions, symbolic_python
from .libraries import symbolic_einx
from .recorder import Recorder, model_line
from .rehearsal import on_scratch, rehearsal

Model = Callable[..., Any]


def own_modules(model: Any) -> nn.ModuleList:
    owner = getattr(model, "__self__", model)
    return nn.ModuleList([owner] * isinstance(owner, nn.Module))


def check_materialised(modules: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, [*modules.parameters(), *modules.buffers()])):
        raise RuntimeError(
            "The model has lazy layers. Call it once on a sample before masked_vmap."
        )


def run_one(model: Model, samples: Samples, tensors: Sequence[Tensor], lengths: Any) -> Outputs:
    return Outputs.of(call_with(model, samples.arguments(tensors, lengths), samples.positional))


def _symbols(samples: Samples) -> list[Expr]:
    names = {
        number: f"{mask.name}_length" + f"_{place}" * (len(mask.extents) > 1)
        for mask in samples.masks.values()
        for place, number in enumerate(mask.extents)
    }
    return [symbol(names[number]) for number in range(len(samples.extents))]


def _python_draws() -> Any:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and [repr(part) for part in numpy.get_state()[1:3]]


def _counters(modules: nn.Module) -> dict[tuple[int, str], Any]:
    return {
        (id(module), name): value
        for module in modules.modules()
        for name, value in vars(module).items()
        if isinstance(value, (int, float))
    }


def _record(
    model: Model,
    samples: Samples,
    row: int,
    modules: nn.Module,
    for_any_grad: bool,
    namespaces: Any,
) -> Graph:
    own = dict(zip(_symbols(samples), samples.lengths[row], strict=True))
    trace = Trace(own, torch.is_grad_enabled())
    norms = [m for m in modules.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
    tracked: list[Any] = [norm.num_batches_tracked for norm in norms]
    recorder = Recorder(trace, tracked, for_any_grad)
    # The symbols stand for lengths of 1 or more.
    lengths = [name if length else 0 for name, length in own.items()]
    trace.empty = tuple(not length for length in own.values())
    tensors: list[Any] = []
    for x, role in zip(samples.cut(row), samples.roles, strict=True):
        shape = [
            lengths[n] if (n := dict(role.padded).get(a)) is not None else size
            for a, size in enumerate(x.shape)
        ]
        trace.shared |= {len(tensors)} if role is SHARED else set()
        tensors.append(
            recorder.enter(x.detach().requires_grad_(x.requires_grad), shape, Source.SAMPLE)
        )
        trace.inputs.append(tensors[-1].cell.slot)
    draws, counters = _python_draws(), _counters(modules)
    try:
        with (
            tracing.recording(),
            symbolic_python(namespaces),
            symbolic_einx(),
            Functions(recorder),
            recorder,
        ):
            outputs = run_one(model, samples, tensors, [symbolic(recorder, n) for n in lengths])
            trace.outputs = [recorder.traced(x).cell.slot for x in outputs.tensors if x is not None]
    except Exception as error:
        line = model_line(reversed(list(traceback.walk_tb(error.__traceback__))[1:]))
        reason = str(error).strip().partition("\n")[0][:200]
        reason = f"with symbolic lengths it raises {type(error).__name__}: {reason}"
        raise recorder.refusal or RefusalError(reason, line) from error
    finally:
        recorder.is_recording = False
    graph = Graph(trace, outputs.form())
    del outputs, tensors
    if recorder.refusal is not None:
        raise recorder.refusal
    if _python_draws() != draws:
        raise RefusalError("it draws random numbers from Python or NumPy")
    for (_, name), value in _counters(modules).items() - counters.items():
        if (_, name) in counters and type(value) is type(counters[_, name]):
            raise RefusalError(f"it changes its attribute {name!r}, which a graph would not do")
    if recorder.kept() is not None:
        gc.collect()
    if (line := recorder.kept()) is not None:  # type: ignore[assignment]
        raise RefusalError(
            "an attribute or a hook keeps a tensor that a graph would not give it", line
        )
    return graph


def _is_close(a: Tensor, b: Tensor, precision: float) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    finite = b[b.isfinite()].abs()
    scale = float(finite.max()) if finite.numel() else 0
    tolerance = max(precision, torch.finfo(a.dtype).eps) ** 0.5
    return torch.allclose(a, b, 0, tolerance * max(scale, 1e-3), equal_nan=True)


def _check(
    graph: Graph, samples: Samples, row: int, wanted: Outputs, modules: nn.ModuleList
) -> None:
    """On the sample with some padding after it, so that the rules are checked as well."""
    lengths, tensors = samples.lengths[row], []
    widths = [length + 3 for length in lengths]
    for x, role in zip(samples.cut(row), samples.roles, strict=True):
        x = x if role is SHARED else batch_first(x, role, 1)
        for axis, number in role.padded:
            x = resized(x, axis + 1, widths[number])
        tensors.append(x)
    try:
        with rehearsal(modules, samples.device), torch.no_grad():
            (found,) = graph.run_apart(tensors, [lengths], widths, Variant())
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise RefusalError(f"its graph raises {type(error).__name__}: {error!s:.200}") from error
    pairs = [
        (a, b.detach())
        for a, b in zip(found.tensors, wanted.tensors, strict=False)
        if b is not None
    ]
    if found.form() != wanted.form() or not all(
        _is_close(*pair, graph.precision) for pair in pairs
    ):
        raise RefusalError(
            f"its graph gives another result than it does at the lengths {list(lengths)}, as "
            "happens if it asks whether a length is an int, or writes one into a string"
        )


def rehearse(
    model: Model, samples: Samples, row: int, lengths: Lengths | None, modules: nn.ModuleList
) -> Outputs:
    """The model's outputs for one sample, with no trace left. What it calls joins `modules`."""
    with rehearsal(modules, samples.device):
        return run_one(model, samples, samples.cut(row, lengths), lengths or samples.lengths[row])


def outputs_at(
    model: Model, samples: Samples, row: int, lengths: Lengths, modules: nn.ModuleList
) -> Outputs | None:
    """For their shapes, or None if the model does not take these lengths."""
    with suppress(RuntimeError, ValueError, IndexError, AssertionError), torch.no_grad():
        return rehearse(model, samples, row, lengths, modules)
    return None


def capture(
    model: Model,
    samples: Samples,
    rows: Sequence[int],
    modules: nn.ModuleList,
    for_any_grad: bool = False,
) -> Graph:
    """A graph for the first of `rows`, which is checked on the last that it serves as well."""
    wanted = rehearse(model, samples, rows[0], None, modules)
    if any(isinstance(m, MaskedBatchNorm) and m.training for m in modules.modules()):
        raise RefusalError("its MaskedBatchNorm would see one sample. Use torch's batch norm")
    graph, namespaces = None, dict[int, Any]()
    # Where int() has fixed a length, record again with an int that leaves it symbolic.
    while graph is None or graph.trace.converting.keys() - namespaces.keys():
        namespaces |= {} if graph is None else graph.trace.converting
        try:
            with on_scratch(modules, samples.device):
                wider = _record(model, samples, rows[0], modules, for_any_grad, namespaces.values())
            _check(wider, samples, rows[0], wanted, modules)
        except RefusalError:
            if graph is None:
                raise
        else:
            graph = wider
    last = [row for row in rows if graph.serves(samples.lengths[row])][-1]
    if samples.lengths[last] != samples.lengths[rows[0]]:
        _check(graph, samples, last, rehearse(model, samples, last, None, modules), modules)
    return graph
