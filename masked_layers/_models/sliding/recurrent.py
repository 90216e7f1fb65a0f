"""RNNs: on the included steps packed together, or step by step where no length may be read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..._core.runtime import has_values, is_free_to_read, scan
from .spans import beside, fill, take


def recur(
    run: Callable[[PackedSequence], tuple[PackedSequence, Any]], x: Tensor, mask: Tensor
) -> tuple[Tensor, Any]:
    """The outputs for `x` `[N, L, C]` and a mask `[N, L]`, and the states that `run` returns.

    Packing needs the lengths on the host, so an accelerator waits. An empty sample takes one step
    on zeros, whose output is dropped.
    """
    length, column = x.shape[1], mask.unsqueeze(2)
    if length == 0:
        y, states = recur(run, x.sum(1, keepdim=True), mask.any(1, keepdim=True))
        return y[:, :0], states
    steps = take(fill(x, column), 1, (~column).byte().argsort(dim=1, stable=True))
    lengths = mask.sum(1).clamp_min(1).cpu()
    packed, states = run(pack_padded_sequence(steps, lengths, True, enforce_sorted=False))
    y, _ = pad_packed_sequence(packed, batch_first=True, total_length=length)
    return fill(take(y, 1, (column.cumsum(1) - 1).clamp_min(0)), column), states


def recur_by_function(
    function: Callable[..., Any], x: Tensor, mask: Tensor, state: Any, *options: Any
) -> tuple[Tensor, ...]:
    """`torch.lstm` or its like, with final states. An empty sample keeps its initial state."""
    is_pair = not isinstance(state, Tensor)
    initial = list(state) if is_pair else [state]

    def run(packed: PackedSequence) -> tuple[PackedSequence, list[Tensor]]:
        ordered = [part[:, packed.sorted_indices] for part in initial]
        given = ordered if is_pair else ordered[0]
        data, *final = function(packed.data, packed.batch_sizes, given, *options)
        return packed._replace(data=data), [part[:, packed.unsorted_indices] for part in final]

    y, final = recur(run, x, mask)
    has_steps = beside(mask.any(1), x).unsqueeze(1)
    return y, *[new.where(has_steps, old) for new, old in zip(final, initial, strict=True)]


def _step(kind: str, given: Tensor, states: list[Tensor], weights: Sequence[Any]) -> list[Tensor]:
    """One step of torch's cells, where `given` is the input's part of the gates."""
    weight, bias, projection = weights
    hidden = F.linear(states[0], weight, bias)
    if kind == "gru":
        (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, 1), hidden.chunk(3, 1)
        new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
        return [new + (keep + own_keep).sigmoid() * (states[0] - new)]
    if kind != "lstm":
        return [(given + hidden).tanh() if kind == "rnn_tanh" else (given + hidden).relu()]
    let_in, keep, new, let_out = (given + hidden).chunk(4, 1)
    cell = keep.sigmoid() * states[1] + let_in.sigmoid() * new.tanh()
    output = let_out.sigmoid() * cell.tanh()
    return [output if projection is None else F.linear(output, projection), cell]


def _one_direction(
    kind: str, x: Tensor, mask: Tensor, states: list[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, list[Tensor]]:
    """For `[L, N, C]`. An excluded step leaves the states as they are."""
    first, bias, *own = weights

    def step(old: list[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = _step(kind, inputs[0], old, own)
        # Inductor knows a length such as `n // 2` only from a whole tensor that the step reads.
        is_included = inputs[1] & (mask[0] | ~mask[0])
        kept = [a.to(b.dtype).where(is_included, b) for a, b in zip(new, old, strict=True)]
        return kept, kept[0].clone()

    states, y = scan(step, [state.clone() for state in states], [F.linear(x, first, bias), mask])
    return y, states


def recur_in_steps(
    kind: str,
    x: Tensor,
    mask: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *options: Any,
) -> tuple[Tensor, ...]:
    """As `recur_by_function`, in a form that reads no value, compiles and exports."""
    has_biases, layers, dropout, is_training, is_bidirectional = options
    column, directions = mask.mT.unsqueeze(2), 1 + is_bidirectional
    y, final, each = x.transpose(0, 1).where(column, 0), [], len(weights) // (layers * directions)
    for layer in range(layers):
        y, parts = F.dropout(y, dropout, is_training) if layer else y, []
        for is_reversed in range(directions):
            number = layer * directions + is_reversed
            first, second, *rest = weights[number * each : (number + 1) * each]
            biases, rest = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
            own = (first, biases[0], second, biases[1], rest[0] if rest else None)
            inputs = (y.flip(0), column.flip(0)) if is_reversed else (y, column)
            part, last = _one_direction(kind, *inputs, [state[number] for state in states], own)
            parts.append(part.flip(0) if is_reversed else part)
            final.append(last)
        y = torch.cat(parts, 2).where(column, 0)
    return y.transpose(0, 1), *[torch.stack(own) for own in zip(*final, strict=True)]


def recur_layer_in_steps(layer: torch.nn.RNNBase, x: Tensor, mask: Tensor) -> Tensor:
    """The outputs of one of torch's RNN layers, from states of zeros."""
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    states = [x.new_zeros(count, x.shape[0], width) for width in widths]
    weights: list[Any] = [weight for own in layer.all_weights for weight in own]
    options = (layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional)
    return recur_in_steps(layer.mode.lower(), x, mask, states, weights, *options)[0]


def recur_by_name(
    kind: str,
    x: Tensor,
    mask: Tensor,
    states: Sequence[Tensor],
    *options: Any,
    may_wait: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` or its like by name, for `x` `[N, L, C]` and a mask `[N, L]`."""
    if not (has_values(mask) if may_wait else is_free_to_read(mask)):
        return recur_in_steps(kind, x, mask, states, *options)
    state = states if kind == "lstm" else states[0]
    if mask.all():
        return getattr(torch, kind)(x, state, *options, True)
    return recur_by_function(getattr(torch, kind), x, mask, state, *options)
