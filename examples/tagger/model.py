"""A small convolutional tagger whose result does not depend on padding."""

from typing import Literal

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from masked_layers import MaskedMean, Tally, fill_padding, masked_cross_entropy
from masked_layers.lightning import ExactLossAveraging, MaskedMeanMetric

from .data import Batch


class Tagger(LightningModule):
    """Tags each position from its neighbours and from the mean of its sequence.

    Args:
        vocabulary: The number of token ids.
        classes: The number of labels.
        width: Channels of each convolution.
        kernel: Their odd window size.
        layers: Their number.
        learning_rate: Adam's.
        average: Whether each scored position counts once in the loss, or each sequence.
        exact: Whether to use ExactLossAveraging, or to leave averaging to Lightning.
    """

    def __init__(
        self,
        vocabulary: int,
        classes: int,
        width: int = 48,
        kernel: int = 5,
        layers: int = 3,
        learning_rate: float = 3e-3,
        average: Literal["token", "sequence"] = "token",
        exact: bool = True,
    ) -> None:
        super().__init__()
        self.learning_rate, self.average = learning_rate, average
        self.embed = nn.Embedding(vocabulary, width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, kernel, padding="same") for _ in range(layers)
        )
        self.pool = MaskedMean(dim=1, keepdim=True)
        self.context = nn.Linear(width, width)
        self.head = nn.Linear(width, classes)
        self.averaging = ExactLossAveraging() if exact else None
        self.train_loss, self.validation_loss = MaskedMeanMetric(), MaskedMeanMetric()

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for convolution in self.convolutions:
            # A window reaches past the end, where it must find the zeros of an unpadded run.
            hidden = hidden + convolution(fill_padding(hidden, mask).mT).mT.relu()
        return self.head(hidden + self.context(self.pool(hidden, mask[..., None])))

    def tally(self, batch: Batch) -> Tally:
        logits = self(batch.tokens, batch.mask)
        return masked_cross_entropy(
            logits, batch.labels, batch.scored, average=self.average, reduction="tally"
        )

    def uncut_loss(self, batch: Batch) -> Tensor:
        return self.tally(batch).mean()

    def training_step(self, batch: Batch) -> Tensor:
        tally = self.tally(batch)
        self.train_loss(tally)
        self.log("loss", self.train_loss, prog_bar=True, batch_size=len(batch.tokens))
        return self.averaging.scale(tally) if self.averaging else tally.mean()

    def validation_step(self, batch: Batch) -> None:
        self.validation_loss.update(self.tally(batch))
        self.log("validation_loss", self.validation_loss, batch_size=len(batch.tokens))

    def configure_callbacks(self) -> list[Callback]:
        return [self.averaging] if self.averaging else []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)
