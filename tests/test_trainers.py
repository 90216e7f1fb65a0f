"""The recipes of docs/trainers.md, against the real packages and the uncut float64 batch."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from . import training
from .ranks import run_ranks
from .test_docs import EXAMPLE, ROOT

ITEMS, BATCH, STEPS = 28, 2, 3  # so the last window is short, on one rank and on two


def items():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(9, (ITEMS, 7), generator=generator)
    lengths = torch.randint(8, (ITEMS, 1), generator=generator)
    labels = (tokens % 4).masked_fill(torch.arange(7) >= lengths, -100)
    return [{"input_ids": t, "labels": own} for t, own in zip(tokens, labels, strict=True)]


def build():
    model = training.build_model()
    model[3].weight.data *= 20  # so that clipping acts
    return model, training.build_optimizer(model.parameters())


def uncut(size):
    (model, optimizer), losses, norms = build(), [], []
    for batch in DataLoader(items(), BATCH * STEPS * size):
        loss = F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert max(norms) > 1
    return training.flat(model), losses


def load_recipes():
    recipes = {}
    for code, _ in EXAMPLE.findall((ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")):
        exec(code, recipes)
    return recipes


def announce(rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in place.items() if size > 1}, MASTER_ADDR="127.0.0.1")


def every_recipe(rank, size):
    announce(rank, size)
    from accelerate import Accelerator
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    from .test_lightning import StartedRanks

    recipes, results = load_recipes(), {}
    fabric = Fabric(
        accelerator="cpu",
        strategy=DDPStrategy(cluster_environment=StartedRanks()),
        devices=size,
        precision="32-true",
    )
    fabric.launch()
    for name in [name for name in recipes if name.startswith("train_")]:
        (model, optimizer), logged = build(), []
        trainer = (
            fabric if "fabric" in name else Accelerator(cpu=True, gradient_accumulation_steps=STEPS)
        )
        recipes[name](trainer, model, optimizer, DataLoader(items(), BATCH), logged.append)
        results[name] = training.flat(model), [loss.item() for loss in logged]
    return results


@pytest.mark.parametrize("size", [2, 1])
@pytest.mark.slow(cases=1)
@pytest.mark.heavy
def test_every_recipe_matches_the_uncut_run(size, tmp_path):
    wanted, losses = uncut(size)
    for results in run_ranks(every_recipe, size, tmp_path):
        assert len(results) == 3
        for name, (found, logged) in results.items():
            assert training.distance(found, wanted) < 1e-10, name
            assert_close(logged, losses, rtol=1e-10, atol=0)


@pytest.mark.parametrize("name", ["train_with_accelerate", "train_terms_with_accelerate"])
def test_the_accelerate_recipes_refuse_deepspeed(name):
    from accelerate import DistributedType

    accelerator = SimpleNamespace(distributed_type=DistributedType.DEEPSPEED)
    with pytest.raises(RuntimeError, match="DeepSpeed"):
        load_recipes()[name](accelerator, *[None] * 4)
