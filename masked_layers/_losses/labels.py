"""The conventions of transformers' models: which logits a label goes with, and expert routing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORED = -100


class Targets(NamedTuple):
    scored: Tensor  # the label for each position's logits
    for_the_model: Tensor  # its `labels`, without those that it would score against the padding
    are_the_models: Tensor  # which of `scored` its own loss then counts

    def own_part(self, logits: Tensor) -> Tensor:
        """A learned prompt comes before the positions that have labels."""
        if logits.ndim != self.scored.ndim + 1 or logits.shape[1] < self.scored.shape[-1:][0] * (
            logits.ndim > 2
        ):
            raise ValueError(
                f"ExactLossMixin needs logits with the classes last, for labels of shape "
                f"{list(self.for_the_model.shape)}, got {list(logits.shape)}."
            )
        return logits[:, -self.scored.shape[1] :] if logits.ndim == 3 else logits


def targets_of(
    labels: Tensor, mask: Tensor | None, is_causal: bool, has_prompt: bool, shifted: Tensor | None
) -> Targets:
    """In a causal model, a label goes with the included position before it."""
    if shifted is not None:
        return Targets(shifted, labels, shifted != IGNORED)
    is_mask = mask is not None and mask.shape == labels.shape
    included = mask.bool() if is_mask else torch.ones_like(labels, dtype=torch.bool)  # type: ignore[union-attr]
    own = labels.where(included, IGNORED)
    if not is_causal:
        # An encoder-decoder makes its decoder's input of the labels.
        return Targets(own, own, own != IGNORED)
    included, own = F.pad(included, (1, 0), value=has_prompt), F.pad(own, (1, 0), value=IGNORED)
    steps = torch.arange(own.shape[1], device=own.device)
    before = steps.where(included, -1).cummax(1).values[:, :-1]
    # The last column has no label, so it takes those that have no position before them.
    places = before.where((before >= 0) & included[:, 1:], steps[-1])
    scored = torch.full_like(own, IGNORED).scatter(1, places, own[:, 1:])
    scored[:, -1] = IGNORED
    adjacent = own[:, 1:].where(included[:, :-1], IGNORED)
    first = 0 if has_prompt else 1
    return Targets(scored[:, first:], adjacent, F.pad(adjacent != IGNORED, (0, 1))[:, first:])


def routing(
    router_logits: Sequence[Tensor], mask: Tensor | None, count: int, chosen: int
) -> Tensor:
    """`[N, 3, experts]`: over each sample's tokens, the sums of the load, the probability and 1.

    The first two are means over the layers.
    """
    probabilities = torch.stack(list(router_logits)).unflatten(1, (count, -1))
    probabilities = probabilities.softmax(
        -1, torch.promote_types(probabilities.dtype, torch.float32)
    )
    load = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(chosen).indices, 1)
    parts = torch.stack([load.mean(0), probabilities.mean(0), torch.ones_like(load[0])], 2)
    return (parts if mask is None else parts.where(mask.bool()[..., None, None], 0)).sum(1)
