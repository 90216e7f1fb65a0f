"""A small refiner that turns and shifts with its input."""

from typing import NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

import masked_layers as ml
from masked_layers import structure, tensor_utils
from masked_layers.lightning import ExactLossAveraging

from .backbones import CA
from .data import Batch

REACH = 4  # residues on either side
WINDOW = (2 * REACH + 1) * 4
NEAREST_BIN, FARTHEST_BIN, BINS = 4.0, 18.0, 16


class Masks(NamedTuple):
    frames: Tensor
    residues: Tensor
    pairs: Tensor

    @classmethod
    def of(cls, present: Tensor) -> "Masks":
        residues = present[..., CA]
        return cls(present[..., :3].all(-1), residues, ml.pair_mask(residues).triu(1))


def count(batch: Batch) -> dict[str, Tensor]:
    """Each term's denominator: chains, pairs and residues."""
    masks = Masks.of(batch.present)
    chains = masks.frames.any(1).sum()
    return {"fape": chains, "distogram": masks.pairs.sum(), "confidence": masks.residues.sum()}


def windows(per_atom: Tensor) -> Tensor:
    """The atoms around each residue: `[chains, residues, 4, C]` to `[..., WINDOW, C]`."""
    padded = F.pad(per_atom, (0, 0, 0, 0, REACH, REACH))
    return padded.unfold(1, 2 * REACH + 1, 1).movedim(-1, 2).flatten(2, 3)


class Step(nn.Module):
    """Moves each atom along the lines to those around it, by amounts read from the distances."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(5 * WINDOW, width)
        self.mix = ml.MaskedSequential(nn.GELU(), nn.Conv1d(width, width, 3, padding=1), nn.GELU())
        self.attend = nn.Linear(width, 3 * width)
        self.pull = nn.Linear(width, 4 * WINDOW)
        nn.init.zeros_(self.pull.weight)

    def forward(self, atoms: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        around, is_there = windows(atoms), windows(present[..., None])[..., 0]
        distances = structure.distances(atoms, present, around, is_there)
        features = torch.cat([(distances.flatten(2) - 7) / 3, ~is_there], -1)
        hidden = self.mix(self.read(features).mT, present.any(-1))[0].mT
        inputs = self.attend(hidden)[:, None].chunk(3, -1)  # one head
        places = torch.arange(hidden.shape[1]).to(hidden)
        bias = (
            -(places[:, None] - places).abs() / REACH
        )  # so that crops and whole chains look alike
        hidden = hidden + ml.masked_attention(*inputs, present.any(-1), bias=bias)[:, 0]
        pulls = self.pull(hidden).unflatten(-1, (4, WINDOW)) * is_there[:, :, None] / WINDOW
        moves = pulls @ around - pulls.sum(-1, keepdim=True) * atoms
        return ml.fill_padding(atoms + moves, present), hidden


class Refiner(LightningModule):
    """Removes noise from a backbone, and says how sure it is of each residue.

    Args:
        width: Channels of each step.
        steps: How often the atoms move.
        learning_rate: Adam's.
        exact: Whether to use ExactLossAveraging, or to leave averaging to Lightning.
    """

    def __init__(
        self, width: int = 64, steps: int = 3, learning_rate: float = 3e-3, exact: bool = True
    ) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.steps = nn.ModuleList(Step(width) for _ in range(steps))
        self.head = nn.Linear(width, 2)
        self.averaging = ExactLossAveraging(count=count) if exact else None

    def forward(self, noisy: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The atoms, and for each residue the logit of its lDDT and the sharpness of its place."""
        atoms = ml.fill_padding(noisy.to(self.dtype), present)
        for step in self.steps:
            atoms, hidden = step(atoms, present)
        confidence, sharpness = self.head(hidden).unbind(-1)
        return atoms, confidence, F.softplus(sharpness)

    def terms(self, batch: Batch) -> dict[str, ml.Tally]:
        atoms, confidence, sharpness = self(batch.noisy, batch.present)
        true, masks = batch.true.to(self.dtype), Masks.of(batch.present)

        frames = [
            structure.frames_from_points(*x.unbind(2)[:3], masks.frames) for x in (atoms, true)
        ]
        points = [x.flatten(1, 2) for x in (atoms, true)]
        fape = structure.fape(*frames, masks.frames, *points, batch.present.flatten(1))

        found, wanted = atoms[:, :, CA], true[:, :, CA]
        centres = torch.arange(BINS).to(found) - 0.5 + NEAREST_BIN  # the bins are 1 Å wide
        distances = structure.distances(found, masks.residues).clamp(max=FARTHEST_BIN + 2)
        precision = (sharpness[:, :, None] * sharpness[:, None])[..., None]
        logits = -precision * (distances[..., None] - centres).square()
        bins = tensor_utils.pts_to_distogram(wanted, NEAREST_BIN, FARTHEST_BIN, BINS)

        lddt = structure.lddt(found.detach(), wanted, masks.residues, per_point=True)
        calibration = ml.masked_binary_cross_entropy_with_logits(
            confidence, lddt, masks.residues, reduction="tally"
        )
        return {
            "fape": ml.Tally.of(fape, masks.frames.any(1)),
            "distogram": 0.3
            * ml.masked_cross_entropy(logits, bins, masks.pairs, reduction="tally"),
            "confidence": 0.1 * calibration,
        }

    def uncut_loss(self, batch: Batch) -> Tensor:
        return sum(tally.mean() for tally in self.terms(batch).values())

    def training_step(self, batch: Batch) -> Tensor:
        return self.averaging.scale(self.terms(batch)) if self.averaging else self.uncut_loss(batch)

    def configure_callbacks(self) -> list[Callback]:
        return [self.averaging] if self.averaging else []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)
