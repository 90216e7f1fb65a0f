"""Noisy backbones and their padded batches."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from masked_layers import pad_sequences

from ..cli import DataError
from . import backbones
from .files import read

GENERATED_CHAINS, HELD_OUT_SHARE, SHORTEST_CROP = 48, 0.25, 8


class Item(NamedTuple):
    noisy: Tensor
    true: Tensor


class Batch(NamedTuple):
    """Atoms `[chains, residues, 4, 3]`, and NaN in both where `present` is false."""

    noisy: Tensor
    true: Tensor
    present: Tensor


def collate(items: Sequence[Item]) -> Batch:
    noisy, true = (pad_sequences(side, value=torch.nan)[0] for side in zip(*items, strict=True))
    return Batch(noisy, true, true.isfinite().all(-1))


class NoisyBackbones(LightningDataModule):
    """Crops to train on, and whole chains that are held out.

    Args:
        files: .npz, PDB or mmCIF files, or folders of them. Without any, chains are generated.
        noise: The standard deviation that is added to each coordinate, in ångström.
        crops: How many there are.
        longest_crop: In residues.
        batch_size: Crops to a micro-batch.
    """

    def __init__(
        self,
        files: list[str] | None = None,
        noise: float = 1.0,
        crops: int = 4000,
        longest_crop: int = 48,
        batch_size: int = 8,
    ) -> None:
        super().__init__()
        self.files, self.noise, self.crops = files, noise, crops
        self.longest_crop, self.batch_size = longest_crop, batch_size
        self.train: list[Item] = []

    def setup(self, stage: str) -> None:
        if self.train:
            return
        if self.longest_crop < SHORTEST_CROP:
            raise DataError(f"longest_crop must be {SHORTEST_CROP} or more: {self.longest_crop}.")
        chains = read(self.files) if self.files else backbones.generate(GENERATED_CHAINS)
        usable = [chain for chain in chains if chain.atoms[:, backbones.CA].isfinite().any()]
        draw, generator = random.Random(0), torch.Generator().manual_seed(0)
        entries = list(dict.fromkeys(chain.entry for chain in usable))
        held_out = set(draw.sample(entries, max(1, round(HELD_OUT_SHARE * len(entries)))))
        train = [chain.atoms for chain in usable if chain.entry not in held_out]
        test = [chain.atoms for chain in usable if chain.entry in held_out]
        self.title = f"{len(chains)} {'' if self.files else 'generated '}chains: "
        self.title += f"{len(chains) - len(usable)} without a C-alpha, " * (
            len(chains) > len(usable)
        )
        self.title += f"{len(test)} held out, and {len(train) or 'generated ones'} to train on"
        train = train or [chain.atoms for chain in backbones.generate(GENERATED_CHAINS)]

        def with_noise(atoms: Tensor) -> Item:
            return Item(atoms + self.noise * torch.randn(atoms.shape, generator=generator), atoms)

        self.test = [with_noise(atoms) for atoms in test]
        for atoms in draw.choices(train, [len(atoms) for atoms in train], k=self.crops):
            length = min(len(atoms), draw.randint(SHORTEST_CROP, self.longest_crop))
            start = draw.randint(0, len(atoms) - length)
            self.train.append(with_noise(atoms[start : start + length]))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=collate)
