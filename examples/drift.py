"""How far training strays from plain torch on whole batches, when the trainer cuts them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.axes import Axes
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.utils.data import DataLoader

from .cli import DataError, StudyCLI

OURS, USUAL = "#0072B2", "#D55E00"
Distances = dict[str, list[float]]


class Trajectory(Callback):
    """The parameters after each optimizer step."""

    def __init__(self) -> None:
        self.points: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, model: LightningModule, *_: object) -> None:
        if trainer.global_step > len(self.points):
            self.points.append(parameters_to_vector(model.parameters()).detach().cpu())


def choose_cut(cli: StudyCLI, items: int) -> tuple[int, int]:
    """The micro-batches to a step, and their size. A trainer that makes no cut gets four."""
    accumulate, ranks = cli.trainer.accumulate_grad_batches, cli.trainer.world_size
    batch_size = cli.datamodule.batch_size
    for name, value in (("drift_steps", cli.config.drift_steps), ("batch_size", batch_size)):
        if value is None or value < 1:
            raise DataError(f"{name} must be at least 1, got {value}.")
    if ranks * accumulate == 1:
        accumulate, batch_size = 4, max(batch_size // 4, 1)
    if items < (whole := batch_size * accumulate * ranks):
        raise DataError(
            f"The training set has {items} sequences, and one step takes {whole}. "
            "Lower batch_size, accumulate_grad_batches or devices."
        )
    return accumulate, batch_size


def distance_from_uncut(
    cli: StudyCLI, items: Sequence[Any], collate: Callable[..., Any]
) -> tuple[str, Distances]:
    """The cut, and the distances after each step. It runs in float64, so rounding hides nothing."""
    configured, (accumulate, batch_size) = cli.trainer, choose_cut(cli, len(items))
    ranks = configured.world_size
    whole = batch_size * accumulate * ranks
    items = items[: whole * min(cli.config.drift_steps, len(items) // whole)]

    model, uncut = cli.build_model().double(), []
    optimizer = model.configure_optimizers()
    clip = clip_grad_value_ if configured.gradient_clip_algorithm == "value" else clip_grad_norm_
    for batch in DataLoader(items, whole, collate_fn=collate):
        optimizer.zero_grad()
        model.uncut_loss(batch).backward()
        if configured.gradient_clip_val:
            clip(model.parameters(), configured.gradient_clip_val)
        optimizer.step()
        uncut.append(parameters_to_vector(model.parameters()).detach())

    distances = {}
    for name, exact in (("stock Lightning", False), ("ExactLossAveraging", True)):
        trajectory = Trajectory()
        trainer = cli.build_trainer(
            accumulate_grad_batches=accumulate,
            precision="64-true",
            max_epochs=1,
            max_steps=-1,
            limit_train_batches=None,
            limit_val_batches=0,
            use_distributed_sampler=False,  # which would shuffle
            callbacks=[trajectory],
            enable_progress_bar=False,
        )
        share = DataLoader(items[trainer.global_rank :: ranks], batch_size, collate_fn=collate)
        trainer.fit(cli.build_model(exact=exact), share)
        pairs = zip(trajectory.points, uncut, strict=True)
        distances[name] = [torch.dist(point, wanted).item() for point, wanted in pairs]
    return f"{accumulate} micro-batches × {ranks} process{'es' * (ranks > 1)}", distances


def plot_distances(axes: Axes, number: int, cut: str, distances: Distances) -> None:
    for (name, values), colour in zip(distances.items(), (USUAL, OURS), strict=True):
        axes.semilogy(range(1, len(values) + 1), values, color=colour, linewidth=2, label=name)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="optimizer step", ylabel="parameter distance from the uncut run (float64)")
    axes.set_title(f"{number}. {cut}:\nonly exact averaging trains the same model")
    axes.legend(frameon=False, loc="center right")
