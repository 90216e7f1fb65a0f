"""The three measurements of the study."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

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


class Trajectory(Callback):
    """The parameters after each optimizer step."""

    def __init__(self) -> None:
        self.points: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, model: Tagger, *_: object) -> None:
        if trainer.global_step > len(self.points):
            self.points.append(parameters_to_vector(model.parameters()).detach().cpu())


def distance_from_uncut(
    build_model: Callable[..., Tagger],
    build_trainer: Callable[..., Trainer],
    items: Sequence[Item],
    batch_size: int,
    steps: int,
) -> tuple[str, dict[str, list[float]]]:
    """How far training strays from plain torch on whole batches, when the trainer cuts them.

    It runs in float64, so that rounding hides nothing. A trainer that makes no cut gets four.
    """
    configured = build_trainer()
    ranks, accumulate = configured.world_size, configured.accumulate_grad_batches
    if ranks * accumulate == 1:
        accumulate, batch_size = 4, max(batch_size // 4, 1)
    whole = batch_size * accumulate * ranks
    items = items[: whole * min(steps, len(items) // whole)]

    model, uncut = build_model().double(), []
    optimizer = model.configure_optimizers()
    for batch in batches(items, whole):
        optimizer.zero_grad()
        model.tally(batch).mean().backward()
        if configured.gradient_clip_val:
            clip_grad_norm_(model.parameters(), configured.gradient_clip_val)
        optimizer.step()
        uncut.append(parameters_to_vector(model.parameters()).detach())

    distances = {}
    for name, exact in (("stock Lightning", False), ("ExactLossAveraging", True)):
        trajectory = Trajectory()
        trainer = build_trainer(
            accumulate_grad_batches=accumulate,
            precision="64-true",
            max_epochs=1,
            max_steps=-1,
            limit_train_batches=None,
            use_distributed_sampler=False,  # which would shuffle
            callbacks=[trajectory],
            enable_progress_bar=False,
        )
        trainer.fit(
            build_model(exact=exact), batches(items[trainer.global_rank :: ranks], batch_size)
        )
        pairs = zip(trajectory.points, uncut, strict=True)
        distances[name] = [torch.dist(point, wanted).item() for point, wanted in pairs]
    return f"{accumulate} micro-batches × {ranks} process{'es' * (ranks > 1)}", distances
