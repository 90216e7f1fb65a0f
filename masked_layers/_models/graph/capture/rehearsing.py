"""Running a model before its capture, to find what it reads and what it does besides computing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._core import hooks, runtime
from ...._nn.normalization import MaskedBatchNorm
from ...calls.with_masks import Outputs
from ...trust.norms import has_batch_statistics
from ...trust.places import Place
from ...trust.reach import Reach
from ...trust.rehearsal import Rehearsal, rehearsed
from ...trust.state import State
from ..trace import RefusalError


class Writes(NamedTuple):
    """What each call of a model renews."""

    places: list[Place]  # in which it keeps tensors
    buffers: list[Tensor]  # that it writes into
    is_plain: bool = True  # whether a step can hide no write, batch norm or call of other ranks


def _renewed(own: Rehearsal, run: Callable[[], Any], may_keep: bool) -> list[Place]:
    """A cache is filled by the first run, and a graph can do without one. So a second one tells."""
    footprint = own.reach.footprint
    footprint.output = None
    own.run_model(run)
    if not (footprint.output or own.changes_since(own.state)):
        return []
    once, footprint.output = State(own.reach.places), None
    own.run_model(run)
    if footprint.output:
        reason = "it prints, logs, stops, or reads a file, a clock, an iterator or a C object"
        raise RefusalError(f"{reason}, which a graph would not do", footprint.output)
    changes = [pair for pair in own.changes_since(once) if not own.is_incidental(pair[0])]
    for place, old in changes:
        new = Outputs.of(place.read())
        if not (may_keep and new.tensors and new.form.is_like(Outputs.of(old).form)):
            raise RefusalError(f"it changes {place.name}, which a graph would not do")
    return [place for place, _ in changes]


def rehearse(run: Callable[[], Any], reach: Reach, owner: nn.Module | None) -> Writes:
    """Refuses a model that does what a graph would not. Its own error comes as a `ModelError`."""

    def job(own: Rehearsal) -> tuple[Rehearsal, Writes]:
        return own, Writes(_renewed(own, run, owner is not None), [p.tensor for p in own.written()])

    own, writes = rehearsed(reach, job)
    inner = [module for module in reach.called if module is not owner]
    is_plain = not (
        writes.places or writes.buffers or own.has_collectives or has_batch_statistics(inner)
    )
    if not reach.takes_modes:
        raise RefusalError("it makes a tensor of a subclass, or calls a higher-order operator")
    has_backward_hooks = (
        runtime.has_backward_hooks if owner is None else hooks.has_old_backward_hook
    )
    if torch.is_grad_enabled() and any(map(has_backward_hooks, inner)):
        raise RefusalError("it has a backward hook, which a graph would not call")
    if owner is not None:
        statistics = {
            id(x)
            for m in inner
            if isinstance(m, (runtime.BatchNorm, MaskedBatchNorm))
            for x in m.buffers(False)
        }
        buffers = [x for x in writes.buffers if not (x.requires_grad or id(x) in statistics)]
        return writes._replace(buffers=buffers, is_plain=is_plain)
    if own.has_collectives:
        raise RefusalError("it talks to other ranks")
    if any(isinstance(m, MaskedBatchNorm) and m.training for m in inner):
        raise RefusalError("its MaskedBatchNorm would see one sample. Use torch's batch norm")
    return Writes([], [], is_plain)
