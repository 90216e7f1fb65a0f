"""The study's measurements on the test set."""

from collections.abc import Sequence
from statistics import fmean

import torch

from masked_layers import Tally, masked_cross_entropy

from .data import Item, batches
from .model import Tagger

AVERAGES = ("token", "sequence")
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
LENGTH_GROUPS = 4


@torch.no_grad()
def loss_by_batch_size(model: Tagger, items: Sequence[Item]) -> dict[int, tuple[float, float]]:
    """The global mean and the mean of batch means, for each evaluation batch size."""
    results = {}
    for size in BATCH_SIZES:
        tallies = [model.tally(batch) for batch in batches(items, size)]
        results[size] = sum(tallies).mean().item(), fmean(t.mean().item() for t in tallies)
    return results


@torch.no_grad()
def evaluate(model: Tagger, items: Sequence[Item]) -> dict[str, float]:
    """The loss under each average, and the accuracy over scored positions."""
    tallies = dict.fromkeys((*AVERAGES, "accuracy"), 0)
    for tokens, labels, scored, mask in batches(items, 16):
        logits = model(tokens, mask)
        losses = masked_cross_entropy(logits, labels, scored, reduction="none")
        for average in AVERAGES:
            tallies[average] += Tally.of(losses, scored, average=average)
        tallies["accuracy"] += Tally.of(logits.argmax(-1) == labels, scored)
    return {name: tally.mean().item() for name, tally in tallies.items()}


def by_length(items: Sequence[Item]) -> dict[str, list[Item]]:
    """Equally many sequences in each group from short to long, and then all of them."""
    ordered = sorted(items, key=lambda item: len(item.tokens))
    size = -(-len(ordered) // LENGTH_GROUPS)
    groups = [ordered[start : start + size] for start in range(0, len(ordered), size)]
    return {f"{len(g[0].tokens)}-{len(g[-1].tokens)}": g for g in groups} | {"all": ordered}
