"""Small models, leaking and clean, and a verdict on them that does not use the audit."""

import math
from itertools import product

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import masked_layers as ml

WIDTH = 6


class Net(nn.Module):
    """Named layers, and a forward given as a function of (self, x, mask)."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, mask):
        return self.run(self, x, mask)


def leaks_by_comparison(run, x, mask, parameters=()):
    """Whether `run(x, mask)` gives a right-padded sample other results in the batch than alone.

    It returns a tensor or a tuple, with the batch first. Bools are masks, and integers lengths.
    The batch runs with its own padding, and with the first sample's values in the padding.
    """

    def as_tuple(result):
        return result if isinstance(result, tuple) else (result,)

    def slopes(y):
        return torch.autograd.grad(y.sin().sum(), parameters, retain_graph=True, allow_unused=True)

    refilled = torch.where(mask.view(*mask.shape, *[1] * (x.ndim - 2)), x, x[:1])
    batches = [as_tuple(run(values, mask)) for values in (x, refilled)]
    for batched, (number, length) in product(batches, enumerate(mask.sum(1).tolist())):
        row = slice(number, number + 1)
        alone = as_tuple(run(x[row, :length], mask[row, :length]))
        for found, wanted in zip(batched, alone, strict=True):
            if not wanted.is_floating_point():
                if found[row].sum() != wanted.sum() or wanted.sum() > alone[0].shape[1]:
                    return True
                continue
            found = found[(row, *map(slice, wanted.shape[1:]))]
            if not torch.allclose(found, wanted, rtol=1e-4, atol=2e-5):
                return True
            for a, b in zip(slopes(found), slopes(wanted), strict=True) if parameters else ():
                if b is not None and not torch.allclose(a, b, rtol=1e-2, atol=1e-3):
                    return True
    return False


def linear(outputs=WIDTH, **options):
    return nn.Linear(WIDTH, outputs, **options)


def conv(kernel=3, **options):
    return nn.Conv1d(WIDTH, WIDTH, kernel, **options)


def stock(*layers, zeroed=False):
    """torch's layers over time, after a linear one."""

    def run(self, x, mask):
        hidden = self.first(x)
        return self.body((ml.fill_padding(hidden, mask) if zeroed else hidden).mT).mT

    return Net(run, first=linear(), body=nn.Sequential(*layers))


def masked(*layers):
    def run(self, x, mask):
        y, mask = self.body(x.mT, mask)
        return y.mT, mask

    return Net(run, body=ml.MaskedSequential(*layers))


def after_linear(function):
    return Net(lambda self, x, mask: function(self.first(x), mask), first=linear())


def recurrent(read, is_packed=False, **options):
    def run(self, x, mask):
        if not is_packed:
            return read(self.rnn(x)[0], mask)
        packed = pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
        return read(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0], mask)

    return Net(run, rnn=nn.LSTM(WIDTH, 3, batch_first=True, **options))


def attention(options):
    def run(self, x, mask):
        return self.attend(x, x, x, need_weights=False, **options(mask))[0]

    return Net(run, attend=nn.MultiheadAttention(WIDTH, 2, batch_first=True))


def for_each_head(spread):
    return attention(
        lambda mask: {"attn_mask": spread(~mask[:, None].expand(-1, mask.shape[1], -1))}
    )


def subsampler(derive):
    def run(self, x, mask):
        return self.convs(x.mT).mT, derive(mask)

    return Net(run, convs=nn.Sequential(conv(stride=2), conv(stride=2)))


def subsampled_attention(derive):
    def run(self, x, mask):
        return self.attend(*self.front(x, mask))

    return Net(run, front=subsampler(derive), attend=attention(lambda m: {"key_padding_mask": ~m}))


def sliced(mask):
    return mask[:, :-2:2][:, :-2:2]


def windowed(mask):
    return ml.window_mask(ml.window_mask(mask, 3, 2), 3, 2)


def with_banned_logits(pool, ban):
    return after_linear(lambda hidden, mask: ban(0.1 * pool(hidden, mask)))


def plain_mean(hidden, _):
    return hidden.mean(1)


def banned(count, value):
    return lambda logits: logits.masked_fill(torch.arange(WIDTH) < count, value)


def norm_of_features(is_safe):
    def run(self, x, mask):
        squares = self.first(ml.fill_padding(x, mask)).square().sum(-1)
        return ml.masked_mean(
            (ml.fill_padding(squares, mask, 1) if is_safe else squares).sqrt(), mask
        )

    return Net(run, first=linear(bias=False))


def relative_table(_, x, mask):
    return torch.arange(1.0 - x.shape[1], x.shape[1]).sin()[None, :, None]


def beside_a_table(body):
    def run(self, x, mask):
        return self.block(x, self.table(x, mask))

    return Net(
        run, table=Net(relative_table), block=Net(lambda s, x, _: s.body(x.mT).mT, body=body)
    )


def sorted_by_length(self, x, mask):
    order = mask.sum(1).argsort()
    return ml.masked_pool(self.first(x[order]), mask[order])[order.argsort()]


def last_step(y, mask):
    return y[torch.arange(len(y)), mask.sum(1) - 1]


# name: (build, the module at fault, or None if it is clean)
SMALL_MODELS = {
    "linear": (lambda: stock(conv(1), nn.GELU()), None),
    "conv": (lambda: stock(conv(padding=1)), "body.0"),
    "conv_on_zeros": (lambda: stock(conv(padding=1), zeroed=True), None),
    "two_convs_on_zeros": (lambda: stock(conv(padding=1), conv(padding=1), zeroed=True), "body.1"),
    "conv_reflecting": (
        lambda: stock(conv(padding=1, padding_mode="reflect"), zeroed=True),
        "body.0",
    ),
    "conv_causal": (lambda: stock(nn.ZeroPad1d((2, 0)), conv()), None),
    "conv_strided": (lambda: stock(conv(stride=2)), None),
    "conv_transposed": (lambda: stock(nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2, 1)), "body.0"),
    "max_pool_ceil": (lambda: stock(nn.MaxPool1d(2, ceil_mode=True)), "body.0"),
    "average_pool": (lambda: stock(nn.AvgPool1d(3, 1, 1, count_include_pad=False)), "body.0"),
    "adaptive_pool": (lambda: stock(nn.AdaptiveAvgPool1d(3)), "body.0"),
    "group_norm": (lambda: stock(nn.GroupNorm(2, WIDTH)), "body.0"),
    "instance_norm": (lambda: stock(nn.InstanceNorm1d(WIDTH)), "body.0"),
    "upsample": (lambda: stock(nn.Upsample(scale_factor=2, mode="linear")), "body.0"),
    "masked_block": (lambda: masked(conv(stride=2), nn.BatchNorm1d(WIDTH), nn.MaxPool1d(2)), None),
    "masked_rnn": (lambda: masked(nn.GRU(WIDTH, 3, bidirectional=True)), None),
    "masked_block_with_softmax": (lambda: masked(conv(), nn.Softmax(-1)), None),
    "plain_mean": (lambda: after_linear(plain_mean), ""),
    "masked_mean": (lambda: after_linear(ml.masked_pool), None),
    "multiplied_mean": (lambda: after_linear(lambda h, m: (h * m[..., None]).mean(1)), ""),
    "max_of_multiplied": (lambda: after_linear(lambda h, m: ((h - 9) * m[..., None]).amax(1)), ""),
    "reversed": (lambda: after_linear(lambda h, _: h.flip(1).cumsum(1).flip(1)), ""),
    "sorted_by_length": (lambda: Net(sorted_by_length, first=linear()), None),
    "mean_over_the_batch": (lambda: after_linear(lambda h, _: h - h[:, :1].mean(0)), ""),
    "longest_length": (lambda: after_linear(lambda h, m: h[:, 0] / m.sum(1).max()), ""),
    "rnn_forward": (lambda: recurrent(last_step), None),
    "rnn_last_index": (lambda: recurrent(lambda y, _: y[:, -1]), ""),
    "rnn_both_ways": (lambda: recurrent(last_step, bidirectional=True), "rnn"),
    "rnn_packed": (lambda: recurrent(last_step, True, bidirectional=True), None),
    "rnn_packed_then_mean": (lambda: recurrent(plain_mean, True), ""),
    "attention": (lambda: attention(lambda mask: {"key_padding_mask": ~mask}), None),
    "attention_unmasked": (lambda: attention(lambda _: {}), "attend"),
    "heads_interleaved": (lambda: for_each_head(lambda m: m.repeat_interleave(2, 0)), None),
    "heads_repeated": (lambda: for_each_head(lambda m: m.repeat(2, 1, 1)), "attend"),
    "one_logit_banned": (lambda: with_banned_logits(plain_mean, banned(1, -1e4)), ""),
    "most_logits_banned": (lambda: with_banned_logits(plain_mean, banned(5, -1e3)), ""),
    "logit_lowered": (
        lambda: with_banned_logits(plain_mean, lambda y: y + banned(3, -1e4)(y * 0)),
        "",
    ),
    "one_large_channel": (
        lambda: with_banned_logits(plain_mean, lambda y: y + banned(1, 3000.5)(y * 0)),
        "",
    ),
    "banned_and_masked": (lambda: with_banned_logits(ml.masked_pool, banned(2, -math.inf)), None),
    "mask_sliced": (lambda: subsampler(sliced), ""),
    "mask_windowed": (lambda: subsampler(windowed), None),
    "lengths_divided": (lambda: subsampler(lambda mask: mask.sum(1) // 4), ""),
    "lengths_windowed": (lambda: subsampler(lambda mask: windowed(mask).sum(1)), None),
    "attention_after_slicing": (lambda: subsampled_attention(sliced), "front"),
    "attention_after_windows": (lambda: subsampled_attention(windowed), None),
    "root_of_padding": (lambda: norm_of_features(is_safe=False), ""),
    "root_of_filled": (lambda: norm_of_features(is_safe=True), None),
    "table_and_conv": (lambda: beside_a_table(conv(padding=1)), "block.body"),
    "table_and_pointwise": (lambda: beside_a_table(conv(1)), None),
}
