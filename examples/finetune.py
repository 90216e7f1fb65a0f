"""Fine-tune a language model with batches by length, skipped padding and exact averaging.

Run it as `python -m examples.finetune`, or with `--pretrained distilbert/distilgpt2`.
"""

import copy
import logging
import time
import warnings
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from jsonargparse import auto_cli
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import masked_layers as ml
from masked_layers.lightning import ExactLossAveraging, MaskedMeanMetric

from .cli import DataError, run

LONGEST, PLAIN_BATCH, ACCUMULATE = 256, 8, 2
Batch = tuple[Tensor, Tensor]


class Tuner(LightningModule):
    """Next-token prediction, exact over any cut of the batch."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.model = ml.mask_model(model, "attention_mask")
        self.learning_rate = learning_rate
        self.averaging, self.loss = ExactLossAveraging(), MaskedMeanMetric()

    def tally(self, ids: Tensor, mask: Tensor) -> ml.Tally:
        logits = self.model(ids, attention_mask=mask, use_cache=False).logits
        return ml.masked_cross_entropy(logits[:, :-1], ids[:, 1:], mask[:, 1:], reduction="tally")

    def training_step(self, batch: Batch) -> Tensor:
        return self.averaging.scale(self.tally(*batch))

    def validation_step(self, batch: Batch) -> None:
        self.loss.update(self.tally(*batch))
        self.log("loss", self.loss)

    def configure_callbacks(self) -> Callback:
        return self.averaging

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


class PlainTuner(LightningModule):
    """The same job as it is usually written, with the model's own loss."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, batch: Batch) -> Tensor:
        ids, mask = batch
        labels = ids.where(mask, -100)
        return self.model(ids, attention_mask=mask, labels=labels, use_cache=False).loss

    configure_optimizers = Tuner.configure_optimizers


class FirstGradient(Callback):
    """The gradient of the first optimizer step."""

    def on_before_optimizer_step(
        self, trainer: Trainer, model: LightningModule, *_: object
    ) -> None:
        self.found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


class Result(NamedTuple):
    padding: float
    seconds: float
    distance: float


def load(pretrained: str | None, width: int) -> tuple[nn.Module, list[Tensor]]:
    """A model without dropout, so that gradients can be compared, and Python's documentation."""
    found = (part.strip() for name in sorted(topics) for part in topics[name].split("\n\n"))
    texts = [text for text in dict.fromkeys(found) if len(text) >= 20]
    if pretrained is None:
        config = transformers.LlamaConfig(
            vocab_size=256,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
        model, ids = transformers.LlamaForCausalLM(config), [list(text.encode()) for text in texts]
    else:
        try:
            load_model = transformers.AutoModelForCausalLM.from_pretrained
            model = load_model(pretrained, dtype=torch.float32)
            ids = transformers.AutoTokenizer.from_pretrained(pretrained)(texts).input_ids
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot load {pretrained} as a causal model: {error}") from error
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    items = [torch.tensor(ids[i][:LONGEST]) for i in torch.randperm(len(ids)) if len(ids[i]) > 1]
    return model.train(), items


def by_length(items: Sequence[Tensor]) -> DataLoader:
    """A batch holds about as many tokens as a plain one."""
    lengths = [len(item) for item in items]
    budget = max(PLAIN_BATCH * sum(lengths) // len(lengths), *lengths)
    sampler = ml.LengthBatchSampler(lengths, budget)
    return DataLoader(items, batch_sampler=sampler, collate_fn=ml.pad_sequences)


def trainer(**options: object) -> Trainer:
    return Trainer(
        accelerator="cpu",
        accumulate_grad_batches=ACCUMULATE,
        use_distributed_sampler=False,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )


def distance_from_uncut(tuner: LightningModule, stock: nn.Module, loader: DataLoader) -> float:
    """The first step's relative error, against plain torch on each unpadded sample."""
    first = FirstGradient()
    trainer(max_steps=1, callbacks=[first]).fit(tuner, loader)
    window = list(loader)[:ACCUMULATE]
    samples = [row[own] for ids, mask in window for row, own in zip(ids, mask, strict=True)]
    tokens, model = sum(len(ids) - 1 for ids in samples), copy.deepcopy(stock)
    for ids in samples:
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        (F.cross_entropy(logits, ids[1:], reduction="sum") / tokens).backward()
    wanted = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return (torch.dist(first.found, wanted) / wanted.norm()).item()


def main(
    pretrained: str | None = None, samples: int = 400, width: int = 256, learning_rate: float = 3e-4
) -> dict[str, Result]:
    """Train for one epoch in the usual way and in ours, and compare.

    Args:
        pretrained: The name or folder of a causal model. Without one, a small Llama is random.
        samples: The paragraphs to train on. An eighth as many are held out.
        width: The random model's, a multiple of 8.
        learning_rate: AdamW's.
    """
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*many workers|.*LeafSpec|.*have no `val_dataloader`")
    if width < 8 or width % 8:
        raise DataError(f"width must be a positive multiple of 8, got {width}.")
    seed_everything(0, verbose=False)
    stock, items = load(pretrained, width)
    if not 8 <= samples <= len(items) * 8 // 9:
        raise DataError(f"samples must be from 8 to {len(items) * 8 // 9}, got {samples}.")
    train, held_out = items[:samples], by_length(items[-(samples // 8) :])
    plain = DataLoader(train, PLAIN_BATCH, collate_fn=ml.pad_sequences)
    ways = {"plain": (PlainTuner, plain), "masked_layers": (Tuner, by_length(train))}
    results, losses = {}, []
    for name, (kind, loader) in ways.items():
        distance = distance_from_uncut(kind(copy.deepcopy(stock), learning_rate), stock, loader)
        tuner, start = kind(copy.deepcopy(stock), learning_rate), time.perf_counter()
        trainer().fit(tuner, loader)
        seconds, masks = time.perf_counter() - start, [mask.flatten() for _, mask in loader]
        results[name] = Result(1 - torch.cat(masks).float().mean().item(), seconds, distance)
        print(
            f"{name}: {results[name].padding:.0%} padding, {seconds:.1f} s for an epoch, and a "
            f"gradient at a relative distance of {distance:.1e} from the uncut batch's"
        )
    for model in (Tuner(stock, learning_rate), tuner):
        losses.append(trainer().validate(model, held_out, verbose=False)[0]["loss"])
    print(f"Speed-up: {results['plain'].seconds / seconds:.2f}")
    print(f"Held-out loss: {losses[0]:.3f} before, and {losses[1]:.3f} after")
    return results


if __name__ == "__main__":
    run(lambda: auto_cli(main))
