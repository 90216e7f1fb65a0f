"""Norms. Their rewrites have left only weights that all samples share."""

from typing import Any

import torch
from torch import Tensor

from ...._core.tracing import name_of
from ...._functional import normalization
from ..registry import as_first, rule
from ..trace import Step
from ..values import Call, Data, Value
from .windows import folded, unfolded


def mixes_samples(step: Step) -> bool:
    """Batch norm by the batch's statistics is the one operator that looks at other samples."""
    is_norm = name_of(step.op) == "batch_norm" and step.arguments["training"]
    return is_norm and not step.arguments["input"].is_fixed()


def is_plain_norm(step: Step) -> bool:
    """Whether it is torch's call and no more: with no holes, other ranks or counter."""
    return name_of(step.op) == "batch_norm" and {"present", "ranks", "counter"}.isdisjoint(
        step.arguments
    )


def updates_statistics(step: Step) -> bool:
    is_training = name_of(step.op) == "batch_norm" and step.arguments["training"]
    return is_training and step.arguments["running_mean"] is not None


@rule("layer_norm rms_norm", as_first)
def _layer_norm(call: Call, x: Value, *_: Any) -> list[Value]:
    has_eps = call.arguments["eps"] != 0  # None is a default above 0
    x = x.tamed(call.needs_grad) if has_eps or not call.needs_grad else x.filled(0)
    return call.give(call.run(x), is_batched=x.is_batched, is_tame=x.is_tame and has_eps)


def _folded_mask(call: Call, x: Value) -> Data | None:
    mask = call.batch.mask(x.shape)
    if call.name == "batch_norm" and call.batch.served is not None:
        served = call.batch.served.reshape(-1, *[1] * x.rank)
        mask = served if mask is None else mask & served
    if mask is None:
        return None
    return mask.expand(-1, call.batch.width(x.shape[0]), *[-1] * (x.rank - 1)).flatten(0, 1)


def _data(value: Value | None) -> Data:
    return None if value is None else value.data


@rule("group_norm", as_first)
def _group_norm(call: Call, x: Value, groups: int, *options: Any) -> list[Value]:
    weight, bias, eps = options[:3]
    if (mask := _folded_mask(call, x)) is None:
        y = call.run(folded(x))
    else:
        affine = (_data(weight), _data(bias))
        y = call.batch.call(normalization.group_norm, folded(x), mask, groups, affine, eps)
    return call.give(unfolded(call, y, x.shape[0]), is_batched=True, is_tame=True, padding=0)


def by_the_batch(
    x: Tensor, mask: Tensor | None, affine: Any, running: Any, options: Any, ranks: Any
) -> Tensor:
    mask = x.new_ones([1] * x.ndim, dtype=torch.bool) if mask is None else mask
    (momentum, eps), ranks = options, ranks and normalization.Ranks(ranks.value)
    y, statistics = normalization.batch_norm(x, mask, affine, eps, ranks)
    if running[0] is not None:
        normalization.track(running, statistics, momentum)
    return y


def _share_of_one(count: Tensor, like: Tensor) -> Tensor:
    return 1 / count.to(torch.promote_types(like.dtype, torch.float32))


@rule("batch_norm", as_first)
def _batch_norm(call: Call, x: Value, *options: Any) -> list[Value]:
    weight, bias, mean, variance, is_training, momentum, eps = options[:7]
    if not is_training:
        x = x.tamed(call.needs_grad)
        return call.give(
            unfolded(call, call.run(folded(x)), x.shape[0]), is_batched=True, is_tame=x.is_tame
        )
    mask = _folded_mask(call, x)
    if (present := call.arguments.get("present")) is not None:
        mask = folded(present.filled(False))
    ranks = call.arguments.get("ranks") and call.batch.program.constant(call.arguments["ranks"])
    if (counter := call.arguments.get("counter")) is not None:  # for the average of all batches
        momentum = call.batch.program.draw(_share_of_one, counter.data, mean.data)
    given = (_data(weight), _data(bias)), (_data(mean), _data(variance)), (momentum, eps), ranks
    y = call.batch.program.draw(by_the_batch, folded(x), mask, *given)
    call.batch.results.append(y)
    return call.give(unfolded(call, y, x.shape[0]), is_batched=True, is_tame=True, padding=0)
