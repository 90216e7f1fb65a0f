"""A run of convolutions on one line of samples."""

import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._functional.costs import Costs
from masked_layers._models.sequential import unpadded

from ...one_by_one import pad


def convolution(rng):
    kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 2)
    padding = rng.choice([0, 1, 5, "same"] if stride == 1 else [0, 1, 5])
    return nn.Conv1d(2, 2, kernel, stride, padding, dilation)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(20))
def test_random_runs_give_each_sample_its_own_result(seed, monkeypatch):
    rng = random.Random(seed)
    layers = [own for _ in range(3) for own in (convolution(rng), nn.Sigmoid())]
    stock = nn.Sequential(*layers).double()
    samples = [
        torch.randn(1, 2, n).double().requires_grad_() for n in rng.sample(range(90, 200), 3)
    ]
    monkeypatch.setattr(unpadded, "costs_on", lambda _: Costs(0, 0, None))
    monkeypatch.setattr(unpadded, "_end_to_end", spy := mock.Mock(wraps=unpadded._end_to_end))
    y, mask = ml.MaskedSequential(*layers)(*pad(samples, [2], rng.choice(["left", "right"])))
    assert spy.call_count == 1
    sides = ml.unpad_sequences(y, mask, dim=1), [stock(x)[0] for x in samples]
    sources = [*samples, *stock.parameters()]
    assert_close(
        *[(own, torch.autograd.grad(torch.cat(own, 1).sin().sum(), sources)) for own in sides]
    )
