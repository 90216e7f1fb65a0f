"""Capturing a model as a graph, for either front."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ..calls import holes
from ..calls.as_the_model import batch_axis
from ..calls.samples import Lengths, Samples
from ..calls.with_masks import Outputs
from ..trust.reach import Reach
from ..trust.rehearsal import ModelError, rehearsed
from .capture.recording import Example, Recording, record, run_one
from .capture.rehearsing import rehearse
from .graph import Graph
from .meeting.layouts import Layout
from .meeting.tail import Meeting, split
from .rules.norms import mixes_samples
from .trace import RefusalError, Trace

Model = Callable[..., Any]


class Purpose(NamedTuple):
    """What a graph is for."""

    is_portable: bool = False  # for compilers and export, and for any choice of gradients
    owner: nn.Module | None = None  # if the graph stands in for this module's forward
    may_pack: bool = True


def reach_of(model: Model, samples: Samples, purpose: Purpose) -> Reach:
    others = [leaf for entry in samples.entries if entry.mask is None for leaf in entry.leaves]
    reach = Reach(model, purpose.owner, *others, entered=purpose.owner)
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        reach.called[owner] = None
    return reach


def outputs_at(
    model: Model, samples: Samples, row: int, lengths: Lengths, reach: Reach
) -> Outputs | None:
    """Returns a sample's outputs for their shapes, or None if the model refuses these lengths."""
    given = model, samples, samples.cut(row, lengths), lengths
    with suppress(ModelError), torch.no_grad():
        return rehearsed(reach, lambda own: own.run_model(run_one, *given))
    return None


def _recorded(model: Model, example: Example, reach: Reach, owner: nn.Module | None) -> Recording:
    samples, row, copies, _ = example

    def run() -> None:
        count = copies or 1
        run_one(model, samples, samples.cut(row, copies=count), samples.lengths[row], count)

    return record(model, example, reach, rehearse(run, reach, owner))


def capture(model: Model, samples: Samples, row: int, reach: Reach, purpose: Purpose) -> Graph:
    """Raises a `RefusalError` if there is no graph, or a `ModelError` if the sample fails."""
    if purpose.owner is not None:
        return _for_the_batch(model, holes.closed_up(samples), row, reach, purpose.owner)
    held = [own for m in reach.called for own in (*m.parameters(), *m.buffers())]
    if any(map(nn.parameter.is_lazy, held)):
        raise RuntimeError(
            "The model has lazy layers. Call it once on a sample before masked_vmap."
        )
    if reach.fetching or reach.is_sharded():
        raise RefusalError("its layers are sharded, or their weights offloaded")
    trace, form, _ = _recorded(model, Example(samples, row, None, purpose.is_portable), reach, None)
    return Graph(trace, form)


def _bar_to_other_batch_sizes(trace: Trace) -> RefusalError | None:
    for count in (2, 3):
        if (guard := trace.failed_guard(tuple(trace.lengths.values()), count)) is not None:
            return RefusalError(f"its graph holds only where {guard}", trace.guards[guard])
    return None


def _graph_of(found: Recording, copies: int, owner: nn.Module) -> Graph:
    trace, meeting = split(found.trace, owner.training, copies)
    for step in trace.steps:
        if step.is_alone and mixes_samples(step):
            raise RefusalError("a module that runs alone has a batch norm", step.line)
    position = sum(leaf is torch.Tensor for leaf in found.form.leaves)
    for kept in found.kept:
        count = 1 if kept.form is None else sum(leaf is torch.Tensor for leaf in kept.form.leaves)
        slots = zip(trace.outputs[position:][:count], meeting.outputs[position:], strict=False)
        is_by_sample = not all(slot.is_whole or output.is_shared for slot, output in slots)
        if is_by_sample and (kept.form is None or kept.is_read):
            raise RefusalError(f"it carries values of single samples in {kept.place.name}")
        position += count
    return Graph(trace, found.form, meeting, found.kept)


def _for_the_batch(
    model: Model, samples: Samples, row: int, reach: Reach, owner: nn.Module
) -> Graph:
    """One capture at a symbolic batch size of 1 serves, unless the model treats 1 apart."""

    def recorded(copies: int) -> Recording:
        return _recorded(model, Example(samples, row, copies), reach, owner)

    try:
        one = recorded(1)
    except ModelError as error:  # it may need two samples, as a contrastive loss can
        try:
            two = recorded(2)
        except (ModelError, RefusalError):
            raise error from None
        if _bar_to_other_batch_sizes(two.trace) is not None:
            raise error from None
        graph = _graph_of(two, 2, owner)
        graph.takes_one_sample = False
        return graph
    if (refusal := _bar_to_other_batch_sizes(one.trace)) is None:
        return _graph_of(one, 1, owner)
    try:
        two = recorded(2)
    except (ModelError, RefusalError) as error:
        graph = _without_a_tail(one, owner, refusal)
        graph.takes_batches = not isinstance(error, ModelError)
        return graph
    if _bar_to_other_batch_sizes(two.trace) is not None:
        graph = _without_a_tail(one, owner, refusal)
    elif (general := _graph_of(two, 2, owner)).meeting.has_a_tail:
        return general
    else:
        graph = _graph_of(one, 1, owner)
    graph.meeting = _with_the_axes_of(two, graph)
    return graph


def _without_a_tail(one: Recording, owner: nn.Module, refusal: RefusalError) -> Graph:
    """With its batch size fixed, a graph cannot tell a loss from a sample's own number."""
    graph = _graph_of(one, 1, owner)
    pairs = zip(graph.trace.outputs, graph.meeting.outputs, strict=True)
    if graph.meeting.has_a_tail or any(not (x.shape or own.is_shared) for x, own in pairs):
        raise refusal
    return graph


def _with_the_axes_of(two: Recording, graph: Graph) -> Meeting:
    if graph.meeting.has_a_tail or len(two.trace.outputs) != len(graph.trace.outputs):
        raise RefusalError("it returns other outputs for one sample than for several")
    outputs = []
    for slot, twice, output in zip(
        graph.trace.outputs, two.trace.outputs, graph.meeting.outputs, strict=True
    ):
        if (
            len(slot.shape) == len(twice.shape)
            and sum(map(int.__ne__, slot.example, twice.example)) > 1
        ):
            raise RefusalError("an output holds each sample against each other")
        axis = batch_axis(slot.example, twice.example)
        is_known = axis is None or output.is_shared or output.layout is not None
        outputs.append(output if is_known else output._replace(layout=Layout(axis)))  # type: ignore[arg-type]
    return graph.meeting._replace(outputs=outputs)
