"""RNNs, their cells, and packed sequences."""

from typing import Any

import torch
from torch import Tensor, nn

from ...._core import runtime
from ...sliding.recurrent import recur_by_function
from ..call import Call
from ..layout import PLAIN, Factor, Layout, MixingError, Samples, UnsureError
from ..registry import RULES, Rule, rule, taking_sizes


def _layer(kind: type[nn.Module], x: Tensor, **options: Any) -> nn.Module:
    layer = kind(4, 3, **options).to(x.dtype)
    for parameter in layer.parameters():
        parameter.detach().copy_(torch.arange(parameter.numel()).sin().view_as(parameter))
    return layer


def _both_ways(f: Any, x: Tensor) -> Any:
    kind = {"lstm": nn.LSTM, "gru": nn.GRU}.get(f.__name__, nn.RNN)
    options = {"nonlinearity": f.__name__[4:]} if kind is nn.RNN else {}
    y, final = _layer(kind, x, bidirectional=True, batch_first=True, **options)(x.mT)
    return y, final[0].transpose(0, 1) if kind is nn.LSTM else final.transpose(0, 1)


@rule("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu", _both_ways)
def recur(call: Call, x: Tensor, state: Any, *options: Any) -> Any:
    if x.ndim != 3:  # packed already, and `state` is the batch sizes
        y, *final = call.run()
        batch = call.packings.get(id(state), (None, PLAIN))[1].batch()
        return y, *call.give(final, Layout((Factor(1, batch.holds),)) if batch else PLAIN)
    time, layout = int(options[-1]), call.layout(x)
    call.mixes(x, [2])
    if layout.has_batch_in([time]):
        raise MixingError("it runs over the samples", loses=True)
    states = layout.moved([None if time == 0 else 1, 1 if time == 0 else None, None], 3)
    states = states._replace(present=states.present if states.padded() else None)
    if (mask := call.mask(x, [time])) is None:
        y, *final = call.run()
    else:
        x, mask = call.filled(x, [2]), mask.any(2).expand(x.shape[:2])
        steps, mask = (x, mask) if time else (x.transpose(0, 1), mask.T)
        y, *final = recur_by_function(call.function, steps, mask, state, *options[:-1])
        y = y if time else y.transpose(0, 1)
    return call.give(y, layout.without([2], 3)), *call.give(final, states)


def _one_step(f: Any, x: Tensor) -> Any:
    kind = {"lstm_cell": nn.LSTMCell, "gru_cell": nn.GRUCell}.get(f.__name__, nn.RNNCell)
    options = {"nonlinearity": f.__name__[4:8]} if kind is nn.RNNCell else {}
    return _layer(kind, x, **options)(x.mean(2))


@rule("torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell", _one_step)
def cell(call: Call, x: Tensor, state: Any, *_: Any) -> Any:
    call.mixes(x, [1])
    states = [state] if isinstance(state, Tensor) else state
    return call.give(call.run(), call.meet([(x, "bi"), *((s, "bh") for s in states)], "bo"))


def _packing(_: Any, x: Tensor) -> Any:
    lengths = (x[:, 0] * 0 + 1).sum(1).long()
    packed = nn.utils.rnn.pack_padded_sequence(x.mT, lengths, True, enforce_sorted=False)
    y, final = _layer(nn.GRU, x, bidirectional=True)(packed)
    return nn.utils.rnn.pad_packed_sequence(y, True)[0].mean(1), final.transpose(0, 1)


def pack(call: Call, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    time, layout, given = int(batch_first), call.layout(x), lengths.tolist()
    old, batch = layout.lengths(time, x.shape), layout.batch()
    order = batch.holds.order if batch and isinstance(batch.holds, Samples) else (0,)
    if len(order) != len(given) or len(layout.padded()) > bool(old) or layout.present is not None:
        raise UnsureError("it packs a tensor that has holes, or other axes that are padded")
    if old and any(length > max(old.each[i], 1) for i, length in zip(order, given, strict=True)):
        raise UnsureError("it is given lengths that reach into the padding")
    data, sizes = call.run()
    each = dict(zip(order, given, strict=True))
    own = [each.get(sample, 0) for sample in range(call.count)]
    factors = [Factor(0, call.new_lengths(own, x.shape[time], old))]
    factors += [Factor(1, batch.holds)] if batch else []
    call.packings[id(sizes)] = (sizes, Layout(tuple(factors)))
    # No padding is left. The sizes are marked only so that the rules are asked again.
    return call.give(data, PLAIN), call.give(sizes, Layout(is_pooled=True))


@taking_sizes
def unpack(call: Call, data: Tensor, sizes: Tensor, batch_first: bool, *_: Any) -> Any:
    if id(sizes) not in call.packings:
        raise UnsureError("it unpacks a sequence that was packed elsewhere", loses=True)
    (y, lengths), layout = call.run(), call.packings[id(sizes)][1]
    old: Any = layout.factors[0].holds
    layout = layout.replaced(0, old.resized(old.each, y.shape[int(batch_first)]))
    call.give(lengths, layout.moved([None, 0], 1))
    return call.give(y, layout.moved([1, 0] if batch_first else [0, 1], y.ndim)), lengths


RULES[runtime.pack_padded] = Rule("nn.utils.rnn.pack_padded_sequence", pack, _packing, moves=False)
RULES[runtime.pad_packed] = Rule("nn.utils.rnn.pad_packed_sequence", unpack, _packing, moves=False)
