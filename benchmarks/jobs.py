"""Short jobs from start to end, each in a fresh process, so that first calls and memory count."""

import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import masked_layers as ml

from .hosts import texts_for
from .tuning import LANGUAGE_MODEL

Figures = dict[str, float]
PASSES = 3


def _seconds(device: torch.device, run: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    run(*args, **kwargs)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _peak_memory() -> int:
    """Linux has it in KiB. `ru_maxrss` would count what the parent process has used too."""
    (size,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(size) * 1024


def _language_model(device: torch.device, side: str) -> tuple[Any, Any]:
    """With four texts of 20 to 128 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side=side)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    batch = tokenizer(texts_for(tokenizer, 4, 128, 20), padding=True, return_tensors="pt")
    return model.to(device), batch.to(device)


def finetune(device: torch.device, is_masked: bool) -> Figures:
    model, batch = _language_model(device, "right")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)

    def step() -> None:
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times = [_seconds(device, ml.mask_model, model, "attention_mask") if is_masked else 0]
    for number in range(1, 11):
        times.append(_seconds(device, step))
        if number % 5 == 0:
            times.append(_seconds(device, torch.no_grad()(model.eval()), **batch))
    return {
        "LoRA, the first step, s": sum(times[:2]),
        "LoRA, ten steps and two evaluations, s": sum(times),
        "LoRA, peak resident memory, GiB": _peak_memory() / 2**30,
    }


def generate(device: torch.device, is_masked: bool) -> Figures:
    model, batch = _language_model(device, "left")
    model = ml.mask_model(model, "attention_mask") if is_masked else model
    options = {"min_new_tokens": 16, "max_new_tokens": 16}
    first, *later = (_seconds(device, model.generate, **batch, **options) for _ in range(4))
    return {"16 tokens of `generate`, first call, s": first, "the same, later calls, s": min(later)}


def _run(job: Any, device: torch.device, is_masked: bool, threads: int) -> Figures:
    torch.set_num_threads(threads)
    return job(device, is_masked)


def compared(job: Any, device: torch.device, threads: int) -> list[dict[str, str]]:
    """The stock job and ours take turns, and the middle result of each counts."""
    if hasattr(
        os, "sched_setaffinity"
    ):  # a child inherits the one core that OpenMP has bound us to
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = [pool.apply(_run, (job, device, own, threads)) for own in (False, True) * PASSES]
    rows = []
    for name in runs[0]:
        stock, ours = (statistics.median(run[name] for run in runs[side::2]) for side in (0, 1))
        rows.append(
            {
                "Work": name,
                "stock": f"{stock:.3g}",
                "ours": f"{ours:.3g}",
                "ratio": f"{stock / ours:.2f}",
            }
        )
    return rows


JOBS = (finetune, generate)
