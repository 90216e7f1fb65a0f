"""The recipes of docs/trainers.md, against the real packages and the uncut float64 batch."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from . import training
from .ranks import run_ranks
from .test_docs import EXAMPLE, ROOT

ITEMS, BATCH, STEPS = 28, 2, 3  # so the last window is short, on one rank and on two
KINDS = ("LlamaForCausalLM", "BertForMaskedLM", "BertForTokenClassification")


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


def real_model(kind):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.5, "num_labels": 9}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**sizes)).double()
    return model, training.build_optimizer(model.parameters())


def real_items():
    """Their count is odd, so two ranks repeat one in evaluation."""
    marked = [item | {"attention_mask": item["labels"] >= 0} for item in items()]
    return [item for item in marked if item["attention_mask"].any()][:23]


def loss_alone(model, samples, smoothing):
    """Plain torch on each sample without its padding."""
    logits, labels = [], []
    for item in samples:
        own, shift = item["attention_mask"], int("Causal" in type(model).__name__)
        logits.append(model(item["input_ids"][own][None]).logits[0, : own.sum() - shift])
        labels.append(item["labels"][own][shift:])
    return F.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=smoothing)


def real_uncut(kind, size, smoothing):
    (model, optimizer), losses = real_model(kind), []
    for samples in DataLoader(real_items()[:20], BATCH * STEPS * size, collate_fn=list):
        loss = loss_alone(model, samples, smoothing)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, [*losses, *[loss_alone(model, real_items(), smoothing).item()] * 2]


def with_trainer(trainer_class, kind, smoothing, folder):
    import transformers

    model, optimizer = real_model(kind)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=STEPS,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        label_smoothing_factor=smoothing,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = trainer_class(
        model, arguments, default_collate, real_items()[:20], optimizers=(optimizer, None)
    )
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    predicted = trainer.predict(real_items())
    losses += [trainer.evaluate(real_items())["eval_loss"], predicted.metrics["test_loss"]]
    return training.flat(model), losses, torch.from_numpy(predicted.predictions)


def load_recipes():
    recipes = {}
    for code, _ in EXAMPLE.findall((ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")):
        exec(code, recipes)
    return recipes


def every_recipe(rank, size, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in place.items() if size > 1}, MASTER_ADDR="127.0.0.1")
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
    exact, stock = recipes["ExactTrainer"], recipes["transformers"].Trainer
    real = {
        kind: (with_trainer(exact, kind, 0.1, folder), with_trainer(stock, kind, 0, folder)[0])
        for kind in KINDS
    }
    return results, real


@pytest.mark.parametrize("size", [2, 1])
@pytest.mark.slow(cases=1)
def test_every_recipe_matches_the_uncut_run(size, tmp_path):
    wanted, losses = uncut(size)
    for results, real in run_ranks(every_recipe, size, tmp_path, str(tmp_path / "output")):
        assert len(results) == 3
        for name, (found, logged) in results.items():
            assert training.distance(found, wanted) < 1e-10, name
            assert_close(logged, losses, rtol=1e-10, atol=0)
        # transformers takes Llama's norms and its own losses in float32, and logs in float32.
        for kind, ((found, logged, logits), stock) in real.items():
            model, own_losses = real_uncut(kind, size, 0.1)
            assert training.distance(found, training.flat(model)) < 1e-5, kind
            assert_close(logged, own_losses, rtol=1e-6, atol=0)
            batch = default_collate(real_items())
            own = batch["attention_mask"]
            assert_close(logits[own], model(**batch).logits[own], rtol=0, atol=1e-4)
            error = training.distance(stock, training.flat(real_uncut(kind, size, 0)[0]))
            assert error < 1e-5 if "Causal" in kind else error > 1e-3, kind


@pytest.mark.parametrize("name", ["train_with_accelerate", "train_terms_with_accelerate"])
def test_the_accelerate_recipes_refuse_deepspeed(name):
    from accelerate import DistributedType

    accelerator = SimpleNamespace(distributed_type=DistributedType.DEEPSPEED)
    with pytest.raises(RuntimeError, match="DeepSpeed"):
        load_recipes()[name](accelerator, *[None] * 4)
