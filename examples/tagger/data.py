"""Labelled sequences and their padded batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from masked_layers import LengthBatchSampler, pad_sequences


class Item(NamedTuple):
    """One sequence. Its labels count only where `scored` is true."""

    tokens: Tensor
    labels: Tensor
    scored: Tensor


class Batch(NamedTuple):
    """Padded items. `mask` is true at real positions, scored or not."""

    tokens: Tensor
    labels: Tensor
    scored: Tensor
    mask: Tensor


def collate(items: Sequence[Item]) -> Batch:
    padded, masks = zip(*map(pad_sequences, zip(*items, strict=True)), strict=True)
    return Batch(*padded, masks[0])


def batches(items: Sequence[Item], size: int) -> DataLoader:
    return DataLoader(items, batch_size=size, collate_fn=collate)


class TaggingData(LightningDataModule):
    """A training set and a test set, in memory."""

    title: str
    vocabulary: int
    classes: int
    train: list[Item]
    test: list[Item]

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        return self._by_length(self.train, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._by_length(self.test, shuffle=False)

    def _by_length(self, items: Sequence[Item], shuffle: bool) -> DataLoader:
        """A batch has room for `batch_size` sequences of the mean length, and for the longest."""
        lengths = [len(item.tokens) for item in items]
        budget = max(self.batch_size * sum(lengths) // len(lengths), *lengths)
        sampler = LengthBatchSampler(lengths, budget, shuffle=shuffle, seed=torch.initial_seed())
        return DataLoader(items, batch_sampler=sampler, collate_fn=collate)
