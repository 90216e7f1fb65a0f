"""Giving the results of a plan the form that each front returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import runtime
from ..calls import with_masks
from ..calls.as_the_model import as_the_batch, batch_axis
from ..calls.documents import Documents
from ..calls.moves import placed, resized
from ..calls.samples import Samples
from ..calls.trees import attached
from ..calls.with_masks import Outputs
from ..trust.norms import sound_norms
from .building import outputs_at
from .capture.recording import run_one
from .graph import Graph, Ran, with_its_rank
from .placing import Placement, merged
from .plans import Part, Plan


def _each(model: Any, samples: Samples, plan: Plan) -> dict[int, Outputs]:
    results: dict[int, Outputs] = {}
    for part in plan.parts:
        ran = plan.ran.get(part.graph) or part.run(samples)
        results.update(zip(part.rows, part.graph.apart(ran, part.lengths(samples)), strict=True))
    with sound_norms(plan.known.reach.modules):
        for row in plan.looped:
            results[row] = run_one(model, samples, samples.cut(row), samples.lengths[row])
    return results


@runtime.uncompiled
def _call_uncompiled(run: Callable[[], Any]) -> Any:
    return run()


def _joined_with_masks(model: Any, samples: Samples, plan: Plan) -> tuple[Any, Any]:
    results, reach = _each(model, samples, plan), plan.known.reach
    probe = functools.partial(outputs_at, model, samples, next(iter(results), 0), reach=reach)
    outputs, masks = with_masks.join(samples, results, probe)
    if not results:
        held = [own for module in reach.called for own in module.parameters(recurse=False)]
        outputs = attached(outputs, [*held, *samples.tensors])
    return outputs, masks


def _in_packed_rows(graph: Graph, documents: Documents, ran: Ran, number: int) -> Tensor:
    """Returns an output that has one entry for each position, as `[rows, *one sample]`."""
    y, axis = ran.outputs[number], graph.by_position[number]
    if not ran.has_rows:
        y = documents.end_to_end(with_its_rank(y, graph.trace.outputs[number]), axis)
    return documents.laid_out(y, axis)


def _placed_with_masks(graph: Graph, samples: Samples, ran: Ran) -> tuple[Any, Any]:
    ys, masks, each = ran.outputs, ran.masks, ran.sizes(samples.lengths)
    for number, axes in enumerate(graph.axes):
        if (documents := samples.terms.documents) and number in graph.by_position:
            y, is_one = (
                _in_packed_rows(graph, documents, ran, number),
                graph.trace.outputs[number].shape[0] == 1,
            )
            ys[number] = y.squeeze(1) if is_one else y
            masks[number] = documents.mask_of(ys[number], axes[0][0])
            continue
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
    is_whole = len(plan.parts) == 1 and len(plan.parts[0].rows) == samples.count
    if not is_whole or plan.parts[0].graph.pinned is not None:
        return functools.partial(_call_uncompiled, lambda: _joined_with_masks(model, samples, plan))
    graph = plan.parts[0].graph
    if graph in plan.ran:
        return functools.partial(_placed_uncompiled, graph, samples, plan.ran[graph])
    if is_compiled and not plan.parts[0].suits_a_compiler():
        return functools.partial(_call_uncompiled, prepare_with_masks(model, samples, plan, False))
    run, tensors = plan.parts[0].prepare(samples, is_compiled)
    finish = _placed_uncompiled if is_compiled else _placed_with_masks
    return lambda: finish(graph, samples, run(tensors))


def as_the_model(graph: Graph, samples: Samples, rows: Sequence[int], ran: Ran) -> list[Tensor]:
    """Returns a graph's outputs with the axes and the widths that the model gives the batch."""
    each = ran.sizes([samples.lengths[row] for row in rows])
    placement, ys = Placement(samples, rows, each, graph.trace, graph.size), []
    columns = zip(ran.outputs, graph.trace.outputs, graph.meeting.outputs, strict=True)
    for number, (y, slot, output) in enumerate(columns):
        if slot.is_whole:
            ys.append(placement.whole(y, output.sample_axes))
        elif output.is_shared:
            ys.append(with_its_rank(y, slot)[0])
        elif (documents := samples.terms.documents) and number in graph.by_position:
            ys.append(merged(_in_packed_rows(graph, documents, ran, number), slot, output.layout))
        elif ran.has_rows and number in graph.by_position:  # in the check, with one length
            parts = y.chunk(len(rows), graph.by_position[number])
            ys.append(merged(torch.stack(parts), slot, output.layout))
        else:
            ys.append(placement.place(with_its_rank(y, slot), slot, output.layout))
    return ys


def joined_as_the_model(
    samples: Samples, parts: Sequence[tuple[Part, Ran]]
) -> tuple[Graph, list[Tensor]]:
    """As `as_the_model`, for several graphs. Also returns that of the longest sample."""
    results: dict[int, Outputs] = {}
    for part, ran in parts:
        results.update(zip(part.rows, part.graph.apart(ran, part.lengths(samples)), strict=True))
    longest = samples.by_size(list(results))[0]
    graph, ys = next(part.graph for part, _ in parts if longest in part.rows), []
    for number, (slot, output) in enumerate(
        zip(graph.trace.outputs, graph.meeting.outputs, strict=True)
    ):
        each = {row: results[row].tensors[number] for row in sorted(results)}
        if output.is_shared:
            ys.append(each[longest])
            continue
        axis = batch_axis(slot.example, None) if output.layout is None else output.layout.axis
        ys.append(as_the_batch(samples, each, axis, graph.shapes(samples.widths)[number]))
    return graph, ys
