"""Pretrained models in the objects that users hold, with and without one call of mask_model."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn

import masked_layers as ml

from .measure import Job

Race = tuple[str, dict[str, Job], nn.Module]  # and the masked model
_WORDS = " ".join(topics[name] for name in ("with", "assert", "try", "class")).split()


def texts_for(tokenizer: Any, count: int, longest: int, shortest: int = 3) -> list[str]:
    """Their numbers of tokens are evenly spaced, so a batch of them is about half padded."""
    words = [word for word in _WORDS if word.isalpha()]
    ids = tokenizer(" ".join(words[:400]), add_special_tokens=False).input_ids
    lengths = torch.linspace(shortest, longest, count).long().tolist()
    return [tokenizer.decode(ids[start : start + n]) for start, n in enumerate(lengths)]


def _race(name: str, stock: Any, run: Callable[[Any], Any]) -> Race:
    ours = deepcopy(stock)
    model = ours if isinstance(ours, nn.Module) else ours.model
    ml.mask_model(model, "attention_mask")
    return name, {"ours": partial(run, ours), "stock": partial(run, stock)}, model


def _sentences(device: torch.device) -> Iterator[Race]:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(device))
    for name, texts in {
        "32 texts": texts_for(model.tokenizer, 32, 126),
        "32 texts, no padding": texts_for(model.tokenizer, 1, 126, 126) * 32,
        "two short queries": ["what is padding", "how do I speed up a transformer"],
    }.items():
        race = _race(f"all-MiniLM-L6-v2 `encode`, {name}", model, lambda m, x=texts: m.encode(x))
        if name == "32 texts":  # it sorts them by length
            race[1]["sorted, in batches of 8"] = partial(model.encode, texts, batch_size=8)
        yield race
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=str(device))
    pairs = [("what is it", text) for text in texts_for(model.tokenizer, 32, 122, 1)]
    yield _race("ms-marco-MiniLM-L6-v2 `predict`, 32 pairs", model, lambda m: m.predict(pairs))


def _pipeline(device: torch.device) -> Iterator[Race]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name, device=device)
    texts = texts_for(classify.tokenizer, 16, 126)
    yield _race("DistilBERT pipeline, 16 texts", classify, lambda m: m(texts, batch_size=16))


def _speech(device: torch.device) -> Iterator[Race]:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h").to(device)
    mask = ml.lengths_to_mask(torch.linspace(3200, 48000, 6).long()).long().to(device)
    x = torch.randn(mask.shape, device=device) * mask
    run = torch.no_grad()(lambda m: m(x, attention_mask=mask))
    yield _race("wav2vec2-base-960h, six clips", model, run)


def _language_model(device: torch.device) -> Iterator[Race]:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    prompts = encode(texts_for(tokenizer, 4, 24), padding_side="left").to(device)
    options = {"min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": tokenizer.pad_token_id}
    yield _race(
        "distilgpt2 `generate`, 64 tokens", model, lambda m: m.generate(**prompts, **options)
    )

    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    batch = encode(texts_for(tokenizer, 8, 128)).to(device)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    step = torch.enable_grad()(lambda m: m(**batch, use_cache=False).loss.backward())
    tuned = peft.get_peft_model(model, config).train()
    yield _race("distilgpt2, a LoRA step with checkpointing", tuned, step)


FAMILIES = (_sentences, _pipeline, _speech, _language_model)
