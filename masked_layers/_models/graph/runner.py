"""Choosing a graph for each sample of a call, and the loop for those that have none."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import runtime, tracing
from ..._nn.normalization import MaskedBatchNorm
from ..shared.loop import Lengths, Outputs, join
from ..shared.samples import Samples
from .capture.recording import capture, check_materialised, outputs_at, own_modules, run_one
from .graph import Graph
from .trace import RefusalError
from .watch import Watch

MOST_GRAPHS = 8  # for one form of call and one state of the model
MOST_FORMS = 16
_MOST_FAILURES = 3  # of captures for one form. A model that changes itself would be tried forever.
_log = logging.getLogger("masked_layers")


@dataclass
class _Known:
    """What has been captured for one form of call, while the model was in one state."""

    key: Any
    modules: nn.ModuleList
    watch: Watch | None = None
    graphs: list[Graph] = field(default_factory=list)
    refusals: list[RefusalError] = field(default_factory=list)
    refused: set[Lengths] = field(default_factory=set)


class Runner:
    def __init__(self, fullgraph: bool) -> None:
        self._fullgraph, self._warned = fullgraph, set[str]()
        self._known: list[_Known] = []

    def _find(self, model: Any, samples: Samples) -> _Known:
        key: Any = (samples.form, torch.is_grad_enabled(), tracing.autocast_state(samples.device))
        key += (torch.get_default_dtype(), getattr(model, "training", None))
        outdated = []
        for known in self._known:
            if known.key == key and known.watch is not None:
                if known.watch.is_unchanged():
                    break
                outdated.append(known)
        else:
            known = _Known(key, own_modules(model))
            failures = [old for old in outdated if old.refusals and not old.graphs]
            if len(failures) >= _MOST_FAILURES:
                known = failures[0]
        if not self._known or self._known[0] is not known:
            self._known = [known, *[old for old in self._known if old is not known]][:MOST_FORMS]
        return known

    def _capture(self, model: Any, known: _Known, samples: Samples, rows: list[int]) -> None:
        check_materialised(known.modules)
        lengths = samples.lengths[rows[0]]
        try:
            graph = capture(model, samples, rows, known.modules)
            # Beside another graph, one for a single length is a special case, as for length 1.
            if graph.pinned is not None and not known.graphs and min(lengths) > 1:
                reason = f"its graph would hold only where {graph.pinned}"
                raise RefusalError(reason, graph.trace.guards[graph.pinned])
            known.graphs.append(graph)
            _log.info("masked_vmap captured a graph at the lengths %s", list(lengths))
        except RefusalError as refusal:
            known.refusals.append(RefusalError(refusal.reason, refusal.line))
            known.refused.add(lengths)
        known.watch = Watch(known.modules)

    def _why_not(self, known: _Known, lengths: Lengths) -> RefusalError | None:
        """None if a capture is worth trying."""
        if not runtime.is_eager():
            return RefusalError("no graph can be captured under torch.func or a tracer")
        is_hopeless = not known.graphs and any(min(old, default=2) > 1 for old in known.refused)
        if known.refusals and (
            is_hopeless or lengths in known.refused or len(known.refusals) >= _MOST_FAILURES
        ):
            return known.refusals[-1]
        if len(known.graphs) >= MOST_GRAPHS:
            trace = known.graphs[0].trace
            guard = trace.failed_guard(lengths)
            reason = (
                f"it needs more than {MOST_GRAPHS} graphs, of which one holds only where {guard}"
            )
            return RefusalError(reason, trace.guards.get(guard, ""))  # type: ignore[arg-type]
        return None

    def plan(self, model: Any, samples: Samples) -> tuple[dict[Graph | None, list[int]], _Known]:
        """The samples of each graph, and under None those of the loop."""
        known, rows = self._find(model, samples), samples.alive()
        plan: dict[Graph | None, list[int]] = {}
        refusal, tried = None, 0
        while rows:
            for graph in known.graphs[tried:]:
                served = [row for row in rows if graph.serves(samples.lengths[row])]
                rows = [] if len(served) == len(rows) else sorted({*rows} - {*served})
                plan |= {graph: served} if served else {}
            if not (rows := samples.by_size(rows)):
                break
            tried = len(known.graphs)
            if (reason := self._why_not(known, samples.lengths[rows[0]])) is None:
                self._capture(model, known, samples, rows)
            else:
                refusal = refusal or reason
                plan.setdefault(None, []).append(rows.pop(0))
        if refusal is not None or len(plan) > 1:
            self._allow(plan, known, samples, refusal)
        return plan, known

    def _allow(
        self, plan: Any, known: _Known, samples: Samples, refusal: RefusalError | None
    ) -> None:
        has_norm = any(
            isinstance(m, (runtime.BatchNorm, MaskedBatchNorm))
            and (m.training or m.running_mean is None)
            for m in known.modules.modules()
        )
        is_mixing = any(graph.mixes_samples for graph in plan if graph) or (
            has_norm and None in plan
        )
        if is_mixing and sum(map(len, plan.values())) > 1:
            trace = next((graph.trace for graph in plan if graph), None)
            guard = trace and next(filter(None, map(trace.failed_guard, samples.lengths)), None)
            cause = refusal or (
                trace
                and guard
                and RefusalError(f"one graph holds only where {guard}", trace.guards[guard])
            )
            raise RuntimeError(
                "Batch norm in training needs all samples in one graph, but masked_vmap has none "
                f"for this batch: {cause or 'some inputs are empty'}. Put the norms in eval "
                "mode, or use mask_model."
            )
        if refusal is not None and self._fullgraph:
            raise RuntimeError(
                f"masked_vmap cannot capture the model: {refusal}. Without fullgraph=True it runs "
                "on each sample in turn."
            )
        if refusal is not None and (place := refusal.line or refusal.reason) not in self._warned:
            self._warned.add(place)
            warnings.warn(
                f"masked_vmap runs the model on each sample in turn, which is right but slower: "
                f"{refusal}.",
                stacklevel=2,
            )

    def prepare(
        self, model: Any, samples: Samples, is_compiled: bool
    ) -> Callable[[], tuple[Any, Any]]:
        plan, known = self.plan(model, samples)
        graph, rows = next(iter(plan.items()), (None, []))
        if graph is not None and graph.pinned is None and len(rows) == samples.count:
            return graph.prepare_batch(samples, is_compiled)
        return lambda: _run_parts(model, samples, plan, known.modules)


@runtime.uncompiled
def _run_parts(model: Any, samples: Samples, plan: Any, modules: nn.ModuleList) -> tuple[Any, Any]:
    results: dict[int, Outputs] = {}
    for graph, rows in plan.items():
        rows, each = sorted(rows), [samples.lengths[row] for row in sorted(rows)]
        if graph is None:
            for row, lengths in zip(rows, each, strict=True):
                results[row] = run_one(model, samples, samples.cut(row), lengths)
        else:
            widths = [max(column) for column in zip(*each, strict=True)]
            results.update(
                zip(rows, graph.run_apart(samples.stacked(rows, widths), each, widths), strict=True)
            )

    probe = partial(outputs_at, model, samples, next(iter(results), 0), modules=modules)
    outputs, masks = join(samples, results, probe)
    return outputs if results else _attached(
        outputs, [*modules.parameters(), *samples.tensors]
    ), masks


def _attached(outputs: Any, sources: list[Tensor]) -> Any:
    """Zeros that give zero gradients, as DDP expects of every rank."""
    zero = sum(x.flatten()[:0].sum().real for x in sources if x.requires_grad)

    def attach(y: Tensor) -> Tensor:
        return y + zero if y.is_floating_point() or y.is_complex() else y

    return runtime.pytree.tree_map_only(Tensor, attach, outputs)
