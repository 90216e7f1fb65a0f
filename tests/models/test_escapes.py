"""Python code that reads a length, and what the padding does to a later gradient."""

import math
from math import log2

import einops
import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import masked_layers as ml

from ..alone import padded_batch
from ..as_alone import Function, assert_as_alone, own_part

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def repeating(x):
    _, _, length = x.shape
    for _ in range(length // 4):
        x = x.tanh() * 1.5
    return x


def with_a_late_logarithm(x):
    length = x.size(2)
    y = x.sin()
    return y * math.ceil(log2(length) * 3)


def in_an_inner_module(x):
    length, inner = x.shape[-1], nn.Tanh()
    for _ in range(length):
        x = inner(x)
    return x


def doubling(x):
    length = x.shape[2]
    for _ in range(length.bit_length()):
        x = x.sin()
    return x


def mean_over_time(x):
    return x.mean(2)


READERS = {
    "range": repeating,
    "bit_length": doubling,
    "log": lambda x: x * math.log(x.shape[2]),
    "log_of_size": lambda x: x * math.log10(x.size(-1) + 1),
    "imported_log2": with_a_late_logarithm,
    "inner": in_an_inner_module,
    "numel": lambda x: x.sum((1, 2))[:, None] / x.shape[1:].numel(),
    "list": lambda x: x * len([0] * x.shape[2]),
    "half": lambda x: x[..., int(0.5 * x.shape[2]), None] + x,
    "root": lambda x: x * math.sqrt(2 / x.shape[2]),
    "lookup": lambda x: x * {7: 2.0, 9: 3.0}.get(x.shape[2], 1.0),
    "index": lambda x: x * [*range(20)][x.shape[2]],
    "string": lambda x: x * len(f"{x.shape[2]}"),
    "numpy": lambda x: x * float(numpy.sqrt(x.shape[2])),
    "vmap": lambda x: torch.vmap(lambda row: row.mean(1))(x),
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", READERS)
def test_python_gets_each_samples_own_length(name, side):
    assert_as_alone(READERS[name], side)


@pytest.mark.parametrize("name", READERS)
def test_a_batch_norm_before_it_takes_the_whole_batch(name):
    norm, (x, mask, _) = nn.BatchNorm1d(4).double(), padded_batch([[12], [7]], [12])
    rows = norm(x.mT[mask]).split([12, 7])
    wanted = [READERS[name](own.T[None]) for own in rows]
    found = ml.mask_model(nn.Sequential(norm, Function(READERS[name])))(x, mask=mask)
    assert_close([own_part(found, y, row, "right") for row, y in enumerate(wanted)], wanted)


def test_other_sizes_and_torchs_log_raise_no_alarm():
    def run(x):
        length, channels = x.shape[2], x.shape[1]
        for _ in range(x.shape[0] + x.size(1) + channels):
            x = torch.log(x.square() + length) / math.log(x.shape[1])
        return x

    model = nn.Sequential(nn.BatchNorm1d(4), Function(run)).double()
    x, mask, _ = padded_batch([[12], [7]], [12])
    assert ml.mask_model(model, if_unsure="raise")(x, mask=mask).isfinite().all()


def test_a_size_passes_for_an_int_and_einops_does_without_its_cache():
    def run(x):
        n = x.shape[2]
        assert isinstance(n, int)
        assert isinstance(n / 2, float)
        y = einops.rearrange(x, "b (h d) n -> b h n d", h=2)
        return einops.reduce(y, "b h n d -> b (h d)", "sum") * (1.0 / n)

    assert_as_alone(run, "left", route="graph")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_function_runs_on_each_sample():
    scripted, stock = torch.jit.script(mean_over_time), vars(torch.jit.ScriptFunction)["__call__"]
    assert_as_alone(lambda x: scripted(x.sin()), "left")
    assert vars(torch.jit.ScriptFunction)["__call__"] is stock


def test_a_question_about_the_values_leaves_the_padding_out():
    assert_as_alone(lambda x: x / 2 if (x == 0).any() or not x.ne(0).all() else x, "right")


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2 / ctx.saved_tensors[0].sqrt()


SINGULAR_AT_ZERO = {
    "log": lambda x, _: x.abs().log(),
    "direction": lambda x, _: x / x.norm(dim=-1, keepdim=True),
    "log_in_place": lambda x, _: x.abs().log_(),
    "divided_in_place": lambda x, _: x.clone().div_(x.abs().sum(-1, True)),
    "without_gradients": torch.no_grad()(lambda x, _: x.square().rsqrt()),
    "remainder": lambda x, _: 3 % x,
    "root_as_a_power": lambda x, layer: (layer(x) * x).square() ** 0.25,
    "negative_power": lambda x, _: x**-1,
    "root_in_a_function": lambda x, layer: Root.apply(
        (1 - layer(x).square().neg().exp()) * layer.bias.square()
    ),
    "root_in_place": lambda x, layer: (layer(x) * x).square().sqrt_(),
    "overflow": lambda x, layer: (layer(x) + 1e4 * (x == 0)).exp(),
}


@pytest.mark.parametrize("name", SINGULAR_AT_ZERO)
def test_padding_that_would_become_nan_spoils_no_later_parameter(name):
    first, last = layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).double()
    model = Function(lambda x: last(SINGULAR_AT_ZERO[name](x, first)))
    x, mask = ml.pad_sequences([torch.randn(n, 3, dtype=torch.float64) for n in (5, 2)])
    outputs = model(x[mask]), ml.mask_model(model, if_unsure="raise")(x, mask=mask)[mask]
    learned = list(layers.parameters())
    assert_close(*[(y, torch.autograd.grad(y.sum(), learned, allow_unused=True)) for y in outputs])
