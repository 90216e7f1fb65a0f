"""Batches without padding, of which only some rows count: prompts of 96 tokens, answers of 32."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch.nn import functional as F

import masked_layers as ml

from .measure import Job

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPT, ANSWER = 96, 32


def _language_model(layers: int, is_random: bool) -> Any:
    """Only its norms learn, as few weights do with LoRA."""
    if is_random:
        sizes: Any = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
        sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": layers}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    else:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(LANGUAGE_MODEL, num_hidden_layers=layers, dtype=torch.float32)
    for name, x in model.named_parameters():
        x.requires_grad_("norm" in name)
    model.config.use_cache = False
    return model.train()


def _answers(prompts: int, each: int, device: torch.device) -> dict[str, Any]:
    start = torch.randint(9000, [prompts, PROMPT]).repeat_interleave(each, 0)
    ids = torch.cat([start, torch.randint(9000, [len(start), ANSWER])], 1).to(device)
    labels = F.pad(ids[:, PROMPT:], (PROMPT, 0), value=-100)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


@torch.enable_grad()
def _step(model: Any, batch: dict[str, Any]) -> None:
    model(**batch).loss.backward()


@torch.enable_grad()
def _step_on_the_answers(model: Any, batch: dict[str, Any]) -> None:
    given = {name: x for name, x in batch.items() if name != "labels"}
    logits = model(**given, logits_to_keep=ANSWER + 1).logits[:, :-1]
    F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, PROMPT:].flatten()).backward()


@torch.enable_grad()
def _packed_by_hand(model: Any, batch: dict[str, Any]) -> None:
    ids, labels = batch["input_ids"], batch["labels"].flatten()
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(1, len(ids))
    scored = (labels != -100).nonzero().flatten()
    logits = model(ids.view(1, -1), position_ids=positions, logits_to_keep=scored - 1).logits
    F.cross_entropy(logits[0], labels[scored]).backward()


def all_races(
    device: torch.device, is_random: bool
) -> Iterator[tuple[str, Callable[[], dict[str, Job]]]]:
    language_model = cache(lambda layers: _language_model(layers, is_random).to(device))

    def race(layers: int, step: Any, batch: Any, loss_only: bool = False) -> dict[str, Job]:
        stock = language_model(layers)
        ours = ml.mask_model(deepcopy(stock), "attention_mask", loss_only=loss_only)
        jobs: dict[str, Job] = {
            "ours": partial(step, ours, batch),
            "stock": partial(step, stock, batch),
        }
        if loss_only and len(batch["labels"]) == 4:
            jobs["packed by hand"] = partial(_packed_by_hand, stock, batch)
        return jobs

    four, group = _answers(4, 1, device), _answers(1, 8, device)
    for layers in (8, 30):
        name = f"{layers} layers, "
        yield name + "four prompts, `loss_only`", partial(race, layers, _step, four, True)
        yield name + "eight answers, `loss_only`", partial(race, layers, _step, group, True)
        yield (
            name + "eight answers, `logits_to_keep`",
            partial(race, layers, _step_on_the_answers, group),
        )
    documents = [{"input_ids": torch.randint(9000, [n]).tolist()} for n in range(16, 128, 16)]
    row = {k: x.to(device) for k, x in transformers.DataCollatorWithFlattening()(documents).items()}
    yield "8 layers, a packed row", partial(race, 8, _step, row)
    yield (
        "8 layers, nothing to leave out",
        partial(race, 8, _step, four | {"labels": four["input_ids"]}),
    )

    def rerank() -> dict[str, Job]:
        kind = transformers.BertForSequenceClassification
        sizes: Any = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        stock: Any = (
            kind(transformers.BertConfig(**sizes)) if is_random else kind.from_pretrained(RERANKER)
        )
        ids = torch.randint(9000, [16, 128], device=device)
        run = torch.no_grad()(lambda model: model(ids, attention_mask=torch.ones_like(ids)))
        ours = ml.mask_model(deepcopy(stock.to(device).eval()), "attention_mask")
        return {"ours": partial(run, ours), "stock": partial(run, stock)}

    yield "ms-marco-MiniLM-L6-v2, 16 pairs", rerank
