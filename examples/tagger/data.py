"""Labelled sequences and their padded batches."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from masked_layers import lengths_to_mask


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
    padded = [pad_sequence(list(field), batch_first=True) for field in zip(*items, strict=True)]
    return Batch(*padded, lengths_to_mask([len(item.tokens) for item in items]))


def batches(items: Sequence[Item], size: int, shuffle: bool = False) -> DataLoader:
    return DataLoader(items, batch_size=size, shuffle=shuffle, collate_fn=collate)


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
        return batches(self.train, self.batch_size, shuffle=True)
