"""Calls that fill a key-value cache or continue from one, with only the model's masking."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._core import tracing
from .._core.interpreter import with_room
from .calls import conventions
from .calls.conventions import POSITIONS, own_positions
from .calls.counters import caches_in, is_joined, mark_as_joined
from .calls.declaration import spelled
from .calls.reading import Reader
from .calls.samples import Samples
from .calls.trees import mapped, tensors_in
from .explanation import Ledger
from .settings import UnsureError, passing_through
from .trust import coverage, own_masking
from .trust.coverage import Verdict
from .trust.own_masking import Step, Trial
from .trust.reach import Reach
from .trust.rehearsal import ModelError

Given = Mapping[str, Any]

_AHEAD = 64  # steps that a first probe covers


def _sides(mask: Tensor) -> list[bool]:
    """Returns the values of `is_left` to probe. A hole acts as padding on the right does."""
    is_padded = {True: not mask[:, 0].all(), False: (mask[:, 1:] < mask[:, :-1]).any()}
    return [side for side in is_padded if is_padded[side]]


def _without_memory(leaf: Any) -> Any:
    """Returns a copy of a part of an empty cache. A static one is large, and holds only zeros."""
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.new_zeros(()).expand_as(leaf) if leaf.ndim > 1 else leaf.clone()


def _has_a_joined_cache(given: Given) -> bool:
    return any(map(is_joined, caches_in([*given.values()])))


class Caches:
    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        reach: Callable[[], Reach],
        reader: Reader,
        ledger: Ledger,
    ) -> None:
        self._model, self._forward, self._reach, self._reader = model, forward, reach, reader
        self._ledger, self._verdicts = ledger, dict[Any, list[Verdict]]()
        self._prompts: Samples | None = None  # of the call that last began a cache

    def _probe(self, trial: Trial, most: float, length: int) -> Verdict | None:
        try:
            with self._ledger.timing("checks"), passing_through(*self._model.modules()):
                given = self._forward, self._reach(), trial, most, length
                return with_room(own_masking.probe, *given)
        except ModelError:
            return None

    def _is_enough(self, trial: Trial, length: int) -> bool:
        prompts, step = trial.prompts, trial.step
        modes = self._model.training, tracing.autocast_state(prompts.device)
        kinds = [type(own) for own in prompts.objects.values()]
        form = *prompts.given, *kinds, *trial[1:4], step and (*step.given, step.pattern), modes
        limits = [conventions.room_in(own) for own in prompts.objects.values()]
        limits.append(conventions.position_limit(self._model))
        most = min([n for n in limits if n and n >= length], default=math.inf)
        known, probe = coverage.still_known(self._verdicts, form), partial(self._probe, trial, most)
        return bool(coverage.covered(known, probe, length, most, _AHEAD if step else 0))

    def _vouched(self, given: Given, sides: list[bool], step: Step | None) -> Given | None:
        """Returns the arguments, with each sample's own positions if the model needs those."""
        prompts, reader, mask = self._prompts, self._reader, self._reader.mask_in(given)
        assert prompts is not None
        length, is_ours = mask.shape[1] if step else max(prompts.widths), _has_a_joined_cache(given)
        takes_last = conventions.LAST_COLUMNS in (*reader.arguments.named, *prompts.given)
        may_place = POSITIONS in reader.arguments.named or reader.arguments.has_keywords
        may_place &= reader.knows_packed_rows and not conventions.has_a_source(given)
        for places in (True, False) if may_place and mask.ndim == 2 else (False,):
            trials = [Trial(prompts, is_ours, side, places, step, takes_last) for side in sides]
            if all(self._is_enough(trial, length) for trial in trials):
                if not places or given.get(POSITIONS) is not None:
                    return given
                return {**given, POSITIONS: own_positions(mask)[:, -step.width if step else 0 :]}
        return None

    def _refusal(self, call: str) -> UnsureError:
        return UnsureError(
            f"mask_model cannot vouch for {call}: {type(self._model).__name__} needs more than its "
            "attention mask, or is not given each sample's positions. Pad on the left and begin "
            "with an empty cache of your own, call generate, or pass use_cache=False."
        )

    def for_a_plain_call(self, given: Given, samples: Samples) -> Given:
        """Returns the arguments. Raises unless the model may run as it is."""
        caches = {name: x for name, x in samples.given.items() if conventions.is_a_cache(x)}
        if not (samples.alive() and (caches or self._reader.knows_packed_rows)):
            return given
        empty = mapped(_without_memory, caches, copies=True)
        self._prompts = samples.detached().with_values(empty)
        if not caches or samples.is_full():
            return given
        given = {**given, **{n: samples.given[n] for n in given.keys() & {POSITIONS}}}
        is_left = any(extent.starts for extent in samples.extents)
        sides = [True, False] if samples.holed() else [is_left]
        if (vouched := self._vouched(given, sides, None)) is None:
            raise self._refusal("a call that fills a cache")
        return vouched

    def note(self, samples: Samples, result: Any) -> Any:
        """Keeps the samples of a call that has returned a cache, in case somebody continues."""
        for cache in caches_in(result):
            self._prompts = samples.detached()
            if not samples.is_full() and hasattr(cache, "__dict__"):
                mark_as_joined(cache)
        return result

    def takes_joined_cache(self, given: Given) -> bool:
        """Whether the model would have made the cache that `generate` is given in the same way."""
        if not _has_a_joined_cache(given):
            return True
        sides = _sides(self._reader.mask_in(given).cpu() != 0)
        return self._prompts is not None and self._vouched(given, sides, None) is not None

    def for_a_step(self, given: Given, positional: int) -> Given:
        """As `for_a_plain_call`, for one that continues from a cache."""
        reader, mask = self._reader, self._reader.mask_in(given)
        if isinstance(mask, Tensor) and mask.ndim > 2 and mask.is_floating_point():
            raise UnsureError(conventions.PREPARED_MASK)
        if reader.includes_all(mask := mask.cpu() if isinstance(mask, Tensor) else mask):
            return given
        is_readable = reader.means == "included" and isinstance(mask, Tensor) and mask.ndim == 2
        if self._prompts is not None and is_readable and conventions.has_own_positions(mask, given):
            mask, has_a_source = mask != 0, conventions.has_a_source(given)
            step = None if has_a_source else Step.of(given, positional, reader.names[0], mask)
            if (step or has_a_source) and (vouched := self._vouched(given, _sides(mask), step)):
                return vouched
        raise self._refusal("a step that continues from a cache")

    def why_uncovered(self, given: Given) -> str:
        """For a call without a cache of which the masks cover nothing. It may raise."""
        reader, mask = self._reader, self._reader.mask_in(given)
        if not isinstance(reader.masks, str):
            raise UnsureError(
                f"mask_model masks nothing, since {spelled(reader.masks)} names none of {[*given]}."
            )
        if reader.includes_all(mask):
            return "nothing is padded"
        shapes = {name: [*x.shape] for name, own in given.items() for x in tensors_in(own)[:1]}
        raise ValueError(
            f"{reader.names[0]} of shape {shapes.get(reader.names[0], [len(mask)])} must be [N, *] "
            f"for the padded axes of an input, but none has them: {shapes}. pad_sequences makes a "
            "batch and its mask of a list of tensors."
        )
