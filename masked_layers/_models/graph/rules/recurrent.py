"""RNNs, each as one operator. Its rewrite has put the batch first."""

from typing import Any

import torch
from torch import Tensor

from ...sliding.recurrent import recur_by_name
from ..registry import Shapes, rule, same
from ..values import Call, Value
from .windows import folded, unfolded


def _recurred(example: Any, x: Tensor, state: Any, *_: Any) -> Shapes:
    states = state if isinstance(state, list) else [state]
    count = same(x.shape[0], *[own.shape[1] for own in states])
    return Shapes([[count, x.shape[1], example[0].shape[2]], *[own.shape for own in states]])


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input", _recurred)
def _recur(call: Call, x: Value, state: Any, weights: list[Value], *options: Any) -> list[Value]:
    batch, count = call.batch, call.out.shape[0]
    x = x.fitted(0, count).filled(0)
    states = [
        own.fitted(1, count).filled(0) for own in (state if isinstance(state, list) else [state])
    ]
    initial = [own.batched().transpose(0, 1).flatten(1, 2) for own in states]
    lengths = batch.call(torch.full, [batch.count, batch.width(count)], 0, device=batch.device)
    lengths = (lengths + batch.each(x.shape[1], 1)).flatten()
    included = batch.steps(x.shape[1]) < lengths[:, None]
    if (present := call.arguments.get("present")) is not None:
        included = included & folded(present.fitted(0, count))
    given = (call.name, folded(x), included, initial, [own.data for own in weights], *options[:5])
    results = batch.program.draw(recur_by_name, *given, may_wait=not batch.is_portable)
    parts = [unfolded(call, results[0], count)]
    for number, own in enumerate(call.results[1:], 1):
        part = results[number].unflatten(1, (batch.count, batch.width(count))).transpose(0, 1)
        parts.append(batch.fit(part, 2, batch.largest(count), batch.largest(own.shape[1])))
    return call.give(parts, is_batched=True, is_tame=True)
