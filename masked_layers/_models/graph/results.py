"""Running a plan, and giving its results the form that each front returns."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._core import runtime
from ..calls import as_the_model, with_masks
from ..calls.moves import placed, resized
from ..calls.samples import Samples
from ..calls.with_masks import Outputs
from ..loop import each as loop
from .cache import Part, Plan
from .capture.recording import outputs_at, run_one
from .graph import Graph, Ran


def _suits_the_compiler(part: Part) -> bool:
    graph, variant, _ = part
    return not (graph.loops or graph.trace.reads) and (variant.is_compiled or not variant.packs)


def _ran(samples: Samples, plan: Plan, part: Part) -> Ran:
    return plan.ran.get(part.graph) or part.run(samples)


def _is_whole(plan: Plan, samples: Samples) -> bool:
    return len(plan.parts) == 1 and len(plan.parts[0].rows) == samples.count


def _each(model: Any, samples: Samples, plan: Plan) -> dict[int, Outputs]:
    results: dict[int, Outputs] = {}
    for part in plan.parts:
        found = part.graph.apart(_ran(samples, plan, part), part.lengths(samples))
        results.update(zip(part.rows, found, strict=True))

    def run(row: int) -> Outputs:
        return run_one(model, samples, samples.cut(row), samples.lengths[row])

    return results | loop.run_each(run, plan.looped, modules=plan.reach.modules)


@runtime.uncompiled
def _call_uncompiled(run: Callable[[], Any]) -> Any:
    return run()


def _joined_with_masks(model: Any, samples: Samples, plan: Plan) -> tuple[Any, Any]:
    results = _each(model, samples, plan)
    probe = functools.partial(outputs_at, model, samples, next(iter(results), 0), reach=plan.reach)
    outputs, masks = with_masks.join(samples, results, probe)
    if not results:
        held = [own for module in plan.reach.called for own in module.parameters(recurse=False)]
        outputs = loop.attached(outputs, [*held, *samples.tensors])
    return outputs, masks


def _placed_with_masks(graph: Graph, samples: Samples, ran: Ran) -> tuple[Any, Any]:
    ys, masks, each = ran.outputs, ran.masks, ran.sizes(samples.lengths)
    for number, axes in enumerate(graph.axes):
        for axis, own, extent in axes:
            if extent is None:
                size = max(graph.shapes(lengths)[number][own] for lengths in {*each})
                move = functools.partial(resized, axis=axis, size=size)
            else:
                move = functools.partial(placed, axis=axis, extent=samples.extents[extent])
            ys[number], masks[number] = move(ys[number]), move(masks[number])
    return graph.form.filled(ys), graph.form.of_masks().filled(masks)


_placed_uncompiled = runtime.uncompiled(_placed_with_masks)


def prepare_with_masks(
    model: Any, samples: Samples, plan: Plan, is_compiled: bool
) -> Callable[[], tuple[Any, Any]]:
    """For masked_vmap. The compiler sees what the returned function does, and not this."""
    if not _is_whole(plan, samples) or plan.parts[0].graph.pinned is not None:
        return functools.partial(_call_uncompiled, lambda: _joined_with_masks(model, samples, plan))
    graph = plan.parts[0].graph
    if graph in plan.ran:
        return functools.partial(_placed_uncompiled, graph, samples, plan.ran[graph])
    if is_compiled and not _suits_the_compiler(plan.parts[0]):
        return functools.partial(_call_uncompiled, prepare_with_masks(model, samples, plan, False))
    run, tensors = plan.parts[0].prepare(samples, is_compiled)
    finish = _placed_uncompiled if is_compiled else _placed_with_masks
    return lambda: finish(graph, samples, run(tensors))


def prepare_as_the_model(samples: Samples, plan: Plan) -> Callable[[], Any] | None:
    """For the compiler, which sees what the returned function does. None if it could not."""
    part, *others = plan.parts
    if others or not _suits_the_compiler(part):
        return None
    run, tensors = part.prepare(samples, is_compiled=True)
    finish = runtime.uncompiled(lambda ran: _one_as_the_model(samples, part, ran))
    return lambda: finish(run(tensors))


def run_as_the_model(model: Any, samples: Samples, plan: Plan) -> Any:
    """For mask_model: with the axes and the widths that the model itself gives the batch."""
    if len(plan.parts) == 1:
        return _one_as_the_model(samples, plan.parts[0], _ran(samples, plan, plan.parts[0]))
    results = dict(sorted(_each(model, samples, plan).items()))
    graph = max(plan.parts, key=lambda part: max(map(samples.lengths.__getitem__, part.rows))).graph
    ys = []
    for number, (slot, axis) in enumerate(zip(graph.trace.outputs, graph.batch_axes, strict=True)):
        parts = {row: own.tensors[number] for row, own in results.items()}
        if axis is None and slot.is_fixed():
            ys.append(next(iter(parts.values())))
        else:
            joined = as_the_model.join_at(
                parts, samples.count, axis, graph.shapes(samples.widths)[number]
            )
            ys.append(as_the_model.as_given(*joined, samples.extents))
    return graph.form.filled(ys)


def _one_as_the_model(samples: Samples, part: Part, ran: Ran) -> Any:
    graph, rows, each = part.graph, part.rows, ran.sizes(part.lengths(samples))
    ys = graph.pooled(ran, part.lengths(samples))
    is_moved = any(extent.starts for extent in samples.extents)
    for number, (y, slot, axis) in enumerate(
        zip(ys, graph.trace.outputs, graph.batch_axes, strict=False)
    ):
        if number in graph.losses:
            continue
        y = y.unsqueeze(1) if slot.shape[:1] == (1,) else y
        if axis is None and slot.is_fixed():
            ys[number] = y[0]
            continue
        for own in slot.ragged():
            longest = max(graph.shapes(lengths)[number][own] for lengths in {*each})
            y = resized(y, own + 1, max(graph.shapes(samples.widths)[number][own], longest))
        if len(rows) < samples.count:
            y = y.new_zeros(samples.count, *y.shape[1:]).index_put((torch.tensor(rows),), y)
        if is_moved and slot.ragged():
            sizes = {row: graph.shapes(own)[number] for row, own in zip(rows, each, strict=True)}
            lengths = {
                own + 1: [sizes[row][own] if row in sizes else 0 for row in range(samples.count)]
                for own in slot.ragged()
            }
            y = as_the_model.as_given(y, 0, lengths, samples.extents)
        ys[number] = y if axis is None else y.movedim(0, axis).flatten(axis, axis + 1)
    return graph.form.filled(ys)
