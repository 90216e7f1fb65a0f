"""Holes under masked_vmap. They reach a model that takes the mask, with zeros in its inputs."""

from typing import Any

import torch
from torch import Tensor

from ..._core.transfers import send
from .extents import included
from .moves import kept
from .samples import Samples
from .trees import flatten

_SPAN = "span of "  # which no argument can be called


def _line(holes: Tensor, batch: int, axis: int, x: Tensor) -> Tensor:
    """True outside of the holes `[N, L]`, in a form that broadcasts to `x`."""
    lines = (~holes)[(..., *[None] * (x.ndim - 2))].movedim((0, 1), (batch, axis))
    return send(lines, x.device)


def _span(samples: Samples, name: str, holes: Tensor) -> Tensor:
    """True from each sample's first included position to its last, on the CPU."""
    own = included(name, samples.given[name].cpu(), samples.terms.means)
    return own.reshape(holes.shape) | holes


def check_holes(samples: Samples, may_pass: bool) -> None:
    for name, mask in samples.masks.items():
        is_passed = may_pass and name not in samples.terms.added and len(mask.extents) == 1
        if mask.holes is not None and not is_passed:
            raise ValueError(
                f"{name} has a hole in sample {samples.holed()[0]}: an excluded position between "
                "included ones. masked_vmap hands a hole on only in a mask [N, length] that the "
                "model takes, and not in capture. Close the hole with repad, or use mask_model."
            )


def with_masks_as_inputs(samples: Samples) -> Samples:
    """Each mask that has holes is cut like an input, by a new mask that has none."""
    tensors, declared = list(samples.tensors), dict(samples.terms.masks)
    spans = {}
    for name, mask in samples.masks.items():
        if mask.holes is None:
            continue
        for number, role in enumerate(samples.roles):
            for axis in [axis for axis, extent in role.padded if extent in mask.extents]:
                x = tensors[number]
                if role.batch is not None and x.shape[role.batch] == samples.count:
                    tensors[number] = kept(x, _line(mask.holes, role.batch, axis, x))
        span = _span(samples, name, mask.holes)
        spans[_SPAN + name] = span if samples.terms.means == "included" else ~span
        declared[_SPAN + name] = declared.pop(name) | {name: mask.axes}
    given = dict(samples.given) | samples.filled(tensors, samples.given) | spans
    added = [*samples.terms.added, *spans]
    return Samples(given, samples.terms._replace(masks=declared, added=added))


def has_hidden_holes(samples: Samples) -> bool:
    return any(name.startswith(_SPAN) for name in samples.masks)


def without_holes(samples: Samples, outputs: Any, masks: Any) -> tuple[Any, Any]:
    """An output's axis that has the samples' own positions has their holes too."""
    (ys, tree), (owns, _) = flatten(outputs), flatten(masks)
    for name, mask in samples.masks.items():
        if mask.holes is None:
            continue
        span = _span(samples, name, mask.holes)
        for number, own in enumerate(list(owns)):
            on_host = own.cpu() if isinstance(own, Tensor) else torch.empty(0)
            for axis in range(1, on_host.ndim):
                lines = on_host.movedim(axis, 1).unsqueeze(-1).flatten(2).any(2)
                if torch.equal(lines, span):
                    line = _line(mask.holes, 0, axis, own)
                    ys[number], owns[number] = kept(ys[number], line), owns[number] & line
    return tree.filled(ys), tree.filled(owns)
