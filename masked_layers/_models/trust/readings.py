"""Ruling out other readings of a call's arguments, by rehearsing the model under each."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..calls.conventions import COVERED
from ..calls.declaration import call_with
from ..calls.reading import UnclearError, say_what_is_padded, say_who_shares
from ..calls.samples import Samples
from ..calls.trees import tensors_in
from . import batches
from .closeness import are_close, cropped
from .reach import Reach
from .rehearsal import ModelError, rehearsed

Model = Callable[..., Any]


def _outputs(
    model: Model, reach: Reach, samples: Samples, arguments: Mapping[str, Any]
) -> list[Tensor]:
    def job(own: Any) -> list[Tensor]:
        own.freezes_norms = True
        return tensors_in(own.run_model(call_with, model, arguments, samples.positional))

    with torch.no_grad():
        return rehearsed(reach, job)


def _agree(found: list[Tensor], wanted: list[Tensor]) -> bool:
    return len(found) == len(wanted) and all(map(are_close, found, wanted, [0] * len(found)))


def in_doubt(samples: Samples) -> list[str]:
    """Returns the inputs that only their size says to be padded, under one mask's name."""
    ((mask, covered),) = samples.terms.masks.items()
    return [name for name in list(covered)[1:] if name not in COVERED.get(mask, {})]


def check_padded_axes(model: Model, reach: Reach, samples: Samples, row: int) -> None:
    """Under one mask's name, a later input may have the mask's length by chance.

    That is ruled out where the model cannot take that axis uncut, or makes the same of it.
    """
    ((mask, covered),) = samples.terms.masks.items()
    wanted, rank = _outputs(model, reach, samples, samples.alone(row)), len(samples.extents)
    for name in in_doubt(samples):
        for start in range(0, len(covered[name]), rank):
            axes = covered[name][:start] + covered[name][start + rank :]
            declared = {mask: {n: own for n, own in (covered | {name: axes}).items() if own}}
            other = Samples(samples.given, samples.terms._replace(masks=declared))
            with suppress(ModelError):
                if not _agree(_outputs(model, reach, other, other.alone(row)), wanted):
                    axis = f"axis {covered[name][start]} of {name}"
                    doubt = f"{axis} has the mask's length, but may not be padded"
                    raise say_what_is_padded(doubt, declared, samples.terms.masks)


def check_who_shares(model: Model, reach: Reach, samples: Samples) -> None:
    """For a model that has failed on cut inputs: whether it takes an undeclared one uncut."""
    row = samples.by_size(samples.alive())[-1]
    for name, x, role in zip(samples.names, samples.tensors, samples.roles, strict=True):
        if role.batch is not None and not role.padded and samples.given[name] is x:
            with suppress(ModelError):
                for copies in (2, 3):
                    _outputs(model, reach, samples, samples.alone(row, copies) | {name: x.clone()})
                raise say_who_shares(
                    name, x.shape, "but the model takes it whole beside other batch sizes"
                )


def lists_by_sample(model: Model, reach: Reach, samples: Samples) -> bool:
    """Returns whether lists of the batch's size have an item for each sample, or are settings.

    The model's own result for all samples, cut to one length, must rule one of the two out.
    """
    rows, alive = range(samples.count), samples.alive()
    least = tuple(map(min, zip(*[samples.lengths[row] for row in alive], strict=True)))
    batch = batches.made_of(samples, rows, [least] * samples.count)
    whole = {name: samples.given[name] for name in samples.lists}
    wanted = _outputs(
        model, reach, batch, batch.arguments(batch.tensors, least, batch.count) | whole
    )
    for is_cut in (False, True):
        with suppress(ModelError):
            for row in (alive[0], alive[-1]):
                found = _outputs(model, reach, batch, batch.alone(row) | ({} if is_cut else whole))
                pairs = [
                    (y, cropped(other, y, batch, row))
                    for y, other in zip(found, wanted, strict=False)
                    if y.ndim
                ]
                if not pairs or not _agree(*map(list, zip(*pairs, strict=True))):
                    break
            else:
                return is_cut
    raise UnclearError(
        f"{samples.lists} may be settings, or hold an item for each sample. Pass a tensor for the "
        "samples' values, and a tuple for settings."
    )


def takes_the_batch(model: Model, reach: Reach, samples: Samples) -> bool:
    """Whether the model runs on the padded batch as it is, so that no bad value is at fault."""
    tensors = [x.detach().clone() for x in samples.tensors]
    with suppress(ModelError):
        _outputs(model, reach, samples, samples.filled(tensors, samples.given))
        return True
    return False
