"""Calls that fill a key-value cache or continue from one, with only the model's masking."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .calls import conventions
from .calls.declaration import spelled
from .calls.reading import Reader
from .calls.samples import Samples
from .calls.trees import holders_in, tensors_in
from .settings import UnsureError
from .trust import own_masking
from .trust.reach import Reach


class Caches:
    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        reach: Callable[[], Reach],
        reader: Reader,
    ) -> None:
        self._model, self._forward, self._reach, self._reader = model, forward, reach, reader
        self._prompts: Samples | None = (
            None  # of the call that last began a cache, if it had padding
        )
        self._verdicts: dict[Any, bool] = {}

    def _is_masking_enough(self, samples: Samples) -> bool:
        is_left = any(extent.starts for extent in samples.extents)
        if (form := (*samples.given, is_left, self._model.training)) not in self._verdicts:
            few = own_masking.witnesses_of(samples)
            self._verdicts[form] = own_masking.is_enough(self._forward, self._reach(), few)
        return self._verdicts[form]

    def _refusal(self, call: str) -> UnsureError:
        return UnsureError(
            f"mask_model cannot vouch for {call}: {type(self._model).__name__} needs more than its "
            "attention mask, or is not given each sample's positions. Pass use_cache=False."
        )

    def check_a_plain_call(self, samples: Samples) -> None:
        if conventions.has_a_cache(samples.given):
            is_padded = not samples.is_full() and bool(samples.alive())
            if is_padded and not self._is_masking_enough(samples):
                raise self._refusal("a call that fills a cache")
            self._prompts = None

    def note(self, samples: Samples, result: Any) -> None:
        """Keeps the samples of a call that has returned a cache, in case somebody continues."""
        is_training = self._model.training and torch.is_grad_enabled()
        if not is_training and isinstance(result, (tuple, Mapping)):
            values = result.values() if isinstance(result, Mapping) else result
            if any(map(conventions.is_a_cache, values)):
                self._prompts = None if samples.is_full() else samples.detached()

    def why_uncovered(self, given: Mapping[str, Any]) -> str:
        """For a call of which the masks cover nothing. Raises unless the model may run as it is."""
        reader = self._reader
        mask = reader.mask_in(given)
        if holders_in([*given.values()]):
            if not reader.includes_all(mask):
                is_placed = reader.means == "included" and conventions.has_own_positions(
                    mask, given
                )
                if not (is_placed and self._takes_steps()):
                    raise self._refusal("a step that continues from a cache")
            return "it continues from a cache"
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

    def _takes_steps(self) -> bool:
        if self._prompts is not None:
            return self._is_masking_enough(self._prompts)
        return bool(self._verdicts) and all(self._verdicts.values())
