"""Whether a model's own masking is enough for a cache that the user fills or steps through.

Such a call has no other masking, so this probe must vouch. It runs a long and a short prompt, and
then a step like the user's, as a padded batch and each by itself.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import pytree
from ..calls.conventions import LAST_COLUMNS, POSITIONS, is_a_cache, own_positions
from ..calls.counters import caches_in
from ..calls.declaration import FIRST_ROW, call_with
from ..calls.samples import Samples
from ..calls.trees import tensors_in
from . import batches
from .check import Pair, checking
from .closeness import cropped
from .coverage import SHIFT, Verdict
from .reach import Reach
from .rehearsal import Rehearsal


class Step(NamedTuple):
    """A call that continues from a cache."""

    given: Mapping[str, Any]
    positional: int
    mask: str  # its name
    width: int  # of the new columns
    pattern: tuple[bool, ...]  # the new columns that the probe's short prompt includes

    @classmethod
    def of(
        cls, given: Mapping[str, Any], positional: int, name: str, mask: Tensor
    ) -> "Step | None":
        inputs = [x for own, x in given.items() if own not in (name, POSITIONS)]
        shapes = [x.shape for x in inputs if isinstance(x, Tensor) and x.ndim > 1]
        if (width := next((own[1] for own in shapes if own[0] == len(mask)), None)) is None:
            return None
        new, pattern = mask[:, -width:], [True] * min(width, 2)
        if width > 1 and not new[:, :-1].all():
            pattern.insert(0, False)
        if width > 1 and not new[:, -1].all():
            pattern.append(False)
        return cls(given, positional, name, width, tuple(pattern))

    def arguments(self, cache: Any, mask: Tensor, count: int) -> dict[str, Any]:
        """Returns those of a step like this one, for the last `count` columns of that mask."""
        values, like = {}, self.given[self.mask]
        for name, x in self.given.items():
            if is_a_cache(x):
                x = cache
            elif name == self.mask:
                x = mask.to(like)
            elif name == POSITIONS and x is not None:
                x = own_positions(mask)[:, -count:].expand(*x.shape[:-2], -1, -1)
            elif name == "cache_position" and x is not None:
                x = torch.arange(mask.shape[1], device=x.device)[-count:]
            elif isinstance(x, Tensor) and x.shape[:2] == (len(like), self.width):
                x = x[:1, -1:].repeat(len(mask), count, *[1] * (x.ndim - 2))
            elif isinstance(x, Tensor) and x.shape[:1] == like.shape[:1]:
                x = x[[0] * len(mask)]
            values[name] = x
        return values


class Trial(NamedTuple):
    """What a probe is to vouch for."""

    prompts: Samples  # of a call that has begun a cache
    is_joined: bool  # whether that cache was made of single samples', and not by the model itself
    is_left: bool
    adds_positions: bool  # to a padded call that has none
    step: Step | None
    takes_last_columns: bool  # whether the model can spare the logits of the others


def _witnesses(trial: Trial, length: int, most: float) -> Samples:
    given = {n: x for n, x in trial.prompts.given.items() if not n.startswith(FIRST_ROW)}
    if trial.takes_last_columns:  # since all logits of a long text may not fit
        given[LAST_COLUMNS] = int(trial.is_left or trial.step is not None)
    samples = Samples(given, trial.prompts.terms)
    rows = (batches.witnesses(samples, samples.alive()) * 2)[:2]
    each = [samples.lengths[row] for row in rows]
    is_text = samples.is_padded_throughout()  # or else a cut might lose an image
    if len(samples.extents) == 1:
        long = max(length - (len(trial.step.pattern) if trial.step else 0), 1)
        each = [(long,), (min(long, 2),)] if is_text else [max(each[0], (long,)), each[1]]
    more = int(max(min(SHIFT, most - length), 0))
    batch = batches.made_of(samples, rows, each, more, trial.is_left, cycles=is_text)
    x, mask = batch.given.get(POSITIONS), batch.given[next(iter(batch.masks))]
    if not (isinstance(x, Tensor) and x.shape[-2:] == getattr(mask, "shape", None)):
        return batch
    return batch.with_values({POSITIONS: own_positions(mask).expand_as(x)})


def _outside_caches(result: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]


class _Runs(NamedTuple):
    model: Callable[..., Any]
    rehearsal: Rehearsal
    batch: Samples
    trial: Trial

    def _call(self, given: dict[str, Any], positional: int, mask: Tensor, count: int) -> Any:
        if self.trial.adds_positions and len(mask) > 1 and given.get(POSITIONS) is None:
            given = given | {POSITIONS: own_positions(mask)[:, -count:]}
        return self.rehearsal.run_model(call_with, self.model, given, positional)

    def of(self, row: int | None) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs for the prompts and for the step, of one row or else of the batch."""
        batch, step, rows = self.batch, self.trial.step, slice(None) if row is None else [row]
        mask = batch.given[next(iter(batch.masks))]
        padded = batch.filled(batch.tensors, batch.given) | batch.others([0, 1])
        given = padded if row is None else batch.alone(row)
        result = self._call(given, batch.positional, torch.as_tensor(mask)[rows], batch.widths[0])
        first, later = [] if step else _outside_caches(result), []
        if self.trial.is_joined:  # and a step may write to them
            first += [x.clone() for x in tensors_in(caches_in(result))]
        if step is not None and (caches := caches_in((result, given))):
            new = mask.new_tensor([[True] * len(step.pattern), step.pattern])
            mask, count = torch.cat([mask, new], 1)[rows], len(step.pattern)
            if row is not None:
                mask, count = mask[mask != 0][None], int(new[row].sum())
            given = step.arguments(caches[0], mask, count)
            later = _outside_caches(self._call(given, step.positional, mask, count))
        self.rehearsal.reset()
        return first, later


def _pairs_of_a_step(found: list[Tensor], wanted: list[Tensor], row: int, step: Step) -> list[Pair]:
    pairs = []
    for y, x in zip(found, wanted, strict=True):
        if y.ndim > 1 and len(y) == 2:
            is_cut = row and y.shape[1] == len(step.pattern)
            own = y[row : row + 1, list(step.pattern)] if is_cut else y[row : row + 1]
            pairs += [(own, x)] if own.shape == x.shape else []
    return pairs


def probe(
    model: Callable[..., Any], reach: Reach, trial: Trial, most: float, length: int
) -> Verdict:
    """Raises a `ModelError` if the model refuses it. No position lies beyond `most`."""
    batch, pairs = _witnesses(trial, length, most), list[Pair]()
    with torch.no_grad(), checking(reach, batch) as check:
        runs = _Runs(model, check.rehearsal, batch, trial)
        found, is_enough = runs.of(None), True
        for row in (0, 1):
            wanted = runs.of(row)
            if not (is_enough := is_enough and [*map(len, found)] == [*map(len, wanted)]):
                break
            pairs += [
                (cropped(y, x, batch, row), x)
                for y, x in zip(found[0], wanted[0], strict=True)
                if x.ndim
            ]
            if trial.step is not None:
                pairs += (later := _pairs_of_a_step(found[1], wanted[1], row, trial.step))
                is_enough = bool(later)
        is_enough = is_enough and check.difference({"an output": pairs}) is None
    state = reach.first_state.without(list(check.rehearsal.effects.values()), [])
    return Verdict(is_enough, length, state)
