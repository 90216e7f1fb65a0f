"""Holes: excluded positions between included ones. A sample keeps them, with zeros in its inputs.

A mask that has holes becomes one more input, which is cut by a new mask over each sample's span.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.transfers import send
from .conventions import IGNORED, LABELS
from .declaration import HOLES
from .extents import included
from .inputs import Role
from .moves import kept
from .samples import Samples
from .trees import flatten

_SPAN = "span of "  # which no argument can be called


def _aligned(lines: Tensor, batch: int, axes: Sequence[int], rank: int) -> Tensor:
    """Returns `lines` `[N, *]` in a form that broadcasts to a tensor with those axes."""
    lines = lines[(..., *[None] * (rank - lines.ndim))]
    return lines.movedim(tuple(range(len(axes) + 1)), (batch, *axes))


def outside_holes(lines: Tensor, extents: Sequence[int], role: Role, rank: int) -> Iterator[Tensor]:
    """Yields a mask `[N, *]` over these extents, lined up wherever an input has them."""
    axes = [axis for axis, extent in role.padded if extent in extents]
    for start in range(0, len(axes) if role.batch is not None else 0, len(extents)):
        yield _aligned(lines, role.batch, axes[start : start + len(extents)], rank)  # type: ignore[arg-type]


def _span(samples: Samples, name: str, holes: Tensor) -> Tensor:
    """True from each sample's first included position to its last, on the CPU."""
    own = included(name, samples.given[name].cpu(), samples.terms.means)
    return own.reshape(holes.shape) | holes


def unpassed_hole(samples: Samples) -> str | None:
    """Returns a mask with holes that the model cannot see to itself."""
    holed = [mask for mask in samples.masks.values() if mask.holes is not None]
    unpassed = (m.name for m in holed if m.name in samples.terms.added or len(m.extents) > 1)
    return next(unpassed, None)


def check_holes(samples: Samples, may_pass: bool) -> None:
    holed = next((name for name, mask in samples.masks.items() if mask.holes is not None), None)
    if name := unpassed_hole(samples) if may_pass else holed:
        raise ValueError(
            f"{name} has a hole in sample {samples.holed()[0]}: an excluded position between "
            "included ones. masked_vmap hands a hole on only in a mask [N, length] that the "
            "model takes, and not in capture. Close the hole with repad, or use mask_model."
        )


def with_masks_as_inputs(samples: Samples, follows: bool = False) -> Samples:
    """With `follows`, the holes are also an input that a graph follows through the model."""
    tensors, declared, terms = list(samples.tensors), dict(samples.terms.masks), samples.terms
    spans, followed = {}, {}
    for name, mask in samples.masks.items():
        if mask.holes is None:
            continue
        lines = send(~mask.holes, samples.device)
        for number, (role, argument) in enumerate(zip(samples.roles, samples.names, strict=True)):
            for own in outside_holes(lines, mask.extents, role, tensors[number].ndim):
                x = tensors[number]
                is_label = argument in LABELS and not x.is_floating_point()
                tensors[number] = x.where(own, IGNORED) if is_label else kept(x, own)
        span = _span(samples, name, mask.holes)
        spans[_SPAN + name] = span if terms.means == "included" else ~span
        covered = declared[_SPAN + name] = dict(declared.pop(name))
        if name not in terms.added:
            covered[name] = mask.axes
        if follows:
            followed[HOLES + name], covered[HOLES + name] = lines, tuple(range(1, lines.ndim))
    given = dict(samples.given) | samples.filled(tensors, samples.given) | followed | spans
    return Samples(given, terms._replace(masks=declared, added=[*terms.added, *spans]))


def has_hidden_holes(samples: Samples) -> bool:
    return any(name.startswith(_SPAN) for name in samples.masks)


def followed_in(samples: Samples) -> dict[int, tuple[int, ...]]:
    """Returns the number of each tensor that tells of holes, with the extents that it covers."""
    return {
        number: samples.masks[_SPAN + name.removeprefix(HOLES)].extents
        for number, name in enumerate(samples.names)
        if name.startswith(HOLES)
    }


def closed_up(samples: Samples) -> Samples:
    """Returns samples whose followed holes count as included. Only then is the model an oracle."""
    values = {}
    for name in [samples.names[number] for number in followed_in(samples)]:
        values[name] = torch.ones_like(samples.given[name])
        if (mask := name.removeprefix(HOLES)) in samples.names:
            values[mask] = torch.full_like(samples.given[mask], samples.terms.means == "included")
    return samples.with_values(values) if values else samples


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
                    line = send(_aligned(~mask.holes, 0, [axis], own.ndim), own.device)
                    ys[number], owns[number] = kept(ys[number], line), owns[number] & line
    return tree.filled(ys), tree.filled(owns)
