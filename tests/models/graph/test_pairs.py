"""Random programs on pair features, whose two padded axes are packed as one."""

import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import masked_layers as ml
from masked_layers._models.graph.packing import packed
from masked_layers._models.graph.packing.estimate import Estimate

from ...one_by_one import PACKINGS, assert_matches, packing, pad

# Each takes pairs [1, L, M, 4], and rows [1, L, 4] and columns [1, M, 4] of single features.
STEPS = [
    lambda z, a, b, layer: layer(z).tanh(),
    lambda z, a, b, layer: z * layer(a)[:, :, None] + b[:, None],
    lambda z, a, b, layer: z * b[0] - a.mean(1),
    lambda z, a, b, layer: z + torch.arange(z.shape[2])[:, None] / z.shape[1],
    lambda z, a, b, layer: (
        z * (torch.arange(z.shape[1])[:, None] > torch.arange(z.shape[2]))[..., None]
    ),
    lambda z, a, b, layer: layer(z.transpose(1, 2)).transpose(1, 2),
    lambda z, a, b, layer: z.softmax(2) + z.sum(1, keepdim=True).sin(),
    lambda z, a, b, layer: (
        z.unflatten(3, (2, 2)).permute(0, 3, 1, 4, 2).cumsum(3).permute(0, 2, 4, 1, 3).flatten(3)
    ),
    lambda z, a, b, layer: torch.cat([z[..., 2:], layer(a)[:, :, None].expand_as(z)[..., :2]], 3),
    lambda z, a, b, layer: F.layer_norm(z, [4], layer.bias),
    lambda z, a, b, layer: torch.einsum("bikc,bjkc,bjlc->bilc", z.sin(), z.cos(), z) / 9,
    lambda z, a, b, layer: z.flatten(1, 2).flip(1).view_as(z),
    lambda z, a, b, layer: F.linear(z * z.sigmoid(), layer.weight) * layer(z).abs().add(1).log(),
    lambda z, a, b, layer: z + layer(z[z[..., 0] > 0]).sum(0),
]
MASKS = {"rows": {"z": 1, "a": 1}, "columns": {"z": 2, "b": 1}}


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow(cases=4)
def test_a_random_program_is_right_in_each_variant(seed):
    steps, layer = random.Random(seed).choices(STEPS, k=5), nn.Linear(4, 4).double()

    def model(z, a, b):
        for step in steps:
            z = step(z, a, b, layer)
        return z

    sizes = [(7, 5), (2, 6), (4, 2)]
    shapes = [[(1, n, m, 4), (1, n, 4), (1, m, 4)] for n, m in sizes]
    samples = [[torch.randn(shape).double().requires_grad_() for shape in own] for own in shapes]
    (z, _), (a, rows), (b, columns) = map(pad, zip(*samples, strict=True), ([1, 2], [1], [1]))
    wanted = [model(*own) for own in samples]
    sources = [*layer.parameters(), *(x for own in samples for x in own)]
    batched = ml.masked_vmap(model, MASKS, fullgraph=True)
    for way in PACKINGS:
        with packing(way):
            assert_matches(batched(z, a, b, rows=rows, columns=columns), wanted, sources)
    with mock.patch.object(Estimate, "pays_when_traced", return_value=True):
        graph = batched.capture(z, a, b, rows=rows, columns=columns)
    assert graph._packed_program is not graph._program
    assert_matches(graph(z, a, b, rows=rows, columns=columns), wanted, sources)


def test_packed_pairs_may_be_transposed():
    layer, samples = nn.Linear(3, 3).double(), [torch.randn(1, n, n, 3).double() for n in (5, 2, 4)]

    def run(x):
        return layer(layer(x).transpose(1, 2)) + x

    with packing("rows"):
        batched = ml.masked_vmap(run, {"mask": {"x": (1, 2)}}, fullgraph=True)
        x, mask = pad(samples, [1, 2])
        assert_matches(batched(x, mask=mask.any(2)), [*map(run, samples)])


def _scores(q, bias):
    return q @ q.mT + bias


SUMS = {
    "twice": (lambda q, bias: (_scores(q, bias) + bias.mT).softmax(2), 2),
    "read again": (lambda q, bias: (s := q @ q.mT).add(bias) * s, 0),
    "returned": (lambda q, bias: ((s := q @ q.mT) + bias, s), 0),
    "wider": (lambda q, bias: q @ q.mT + torch.cat([bias, -bias]), 0),
    "kept for a gradient": (lambda q, bias: (q @ q.mT).softmax(2) + bias, 0),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", SUMS)
def test_a_bias_goes_into_the_memory_of_scores_that_nothing_else_reads(name):
    run, count = SUMS[name]

    def model(q):
        return run(q, (q[..., :1] - q[:, None, :, 1]).sin())

    samples = [torch.randn(1, n, 3, dtype=torch.float64, requires_grad=True) for n in (7, 4)]
    batched = ml.masked_vmap(model, {"mask": {"q": 1}}, fullgraph=True)
    with packing("samples"), mock.patch.object(packed, "add_over", wraps=packed.add_over) as add:
        batched(*pad(samples, [1]))
        add.reset_mock()
        assert_matches(batched(*pad(samples, [1])), [*map(model, samples)], samples)
    assert add.call_count == count * len(samples)
