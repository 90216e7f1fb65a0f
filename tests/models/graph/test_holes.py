"""Holes in a model that does not take the mask, with MaskedSequential as the oracle."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import masked_layers as ml

from ...as_alone import Function, route_of
from ...padded_models import text

LAYERS = {
    "convolution": lambda: nn.Conv1d(4, 4, 3, padding=1),
    "strided": lambda: nn.Conv1d(4, 4, 3, 2, 1),
    "reflecting": lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 3, 2),
    "max_pool": lambda: nn.MaxPool1d(3, 1, 1),
    "average_pool": lambda: nn.AvgPool1d(3, 1, 1, count_include_pad=False),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool1d(9),
    "upsampling": lambda: nn.Upsample(scale_factor=2),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "activation": lambda: nn.Softplus(),
}


def holed(count=3, width=14):
    mask = torch.rand(count, width) < 0.6
    mask[:, 0] = mask[:, 9] = mask[0, -1] = True
    mask[0, 3:7], mask[1, 10:] = False, False
    return ml.fill_padding(
        torch.randn(count, 4, width).double(), mask[:, None], torch.nan
    ).requires_grad_(), mask


def assert_alike(found, wanted, sources):
    assert_close(
        *[
            (y, torch.autograd.grad(y.sin().sum(), sources, materialize_grads=True))
            for y in (found, wanted)
        ]
    )


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.slow(cases=24)
def test_stacks_of_torchs_layers(seed):
    names = [[*LAYERS][seed % len(LAYERS)], *random.Random(seed).sample([*LAYERS], 2)]
    layers, (x, mask) = (
        [LAYERS[name]().double() for name in names[: 1 + seed // len(LAYERS) % 3]],
        holed(),
    )
    model = ml.mask_model(nn.Sequential(*layers))
    assert_alike(
        model(x, mask=mask), ml.MaskedSequential(*layers)(x, mask)[0], [x, *model.parameters()]
    )
    assert route_of(model) == "graph"


# A hole is not squeezed out, but for these that makes no difference.
WITHOUT_PLACES = {
    "mean": lambda x: x.mean(2),
    "spread": lambda x: x.std(2) + x.var((1, 2))[:, None],
    "extremes": lambda x: x.amax(2) - x.min(2).values,
    "softmax": lambda x: (x.softmax(2) * x.cumsum(2)).sum(2),
    "product": lambda x: (x @ x.mT).sum(1) + torch.einsum("bcl,bdl->bd", x, x.cos()),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(
        *[x.mT] * 3, is_causal=True
    ).mean(1),
    "by_hand": lambda x: ((x.mT @ x).softmax(2) @ x.mT).logsumexp(1),
    "layer_norm": lambda x: nn.functional.layer_norm(x.mT, [4]).square().amax(1),
    "logarithm": lambda x: (x.abs().log() / x).mean(2),
    "channels": lambda x: x.topk(2, 1).values.mean(2),
    "picked": lambda x: x.gather(2, x.argmax(2, True)).flatten(1),
}


@pytest.mark.parametrize("name", WITHOUT_PLACES)
def test_a_hole_is_left_out_of_every_sum(name):
    model, (x, mask) = ml.mask_model(Function(WITHOUT_PLACES[name])), holed()
    wanted = torch.cat([model(row[:, own][None]) for row, own in zip(x, mask, strict=True)])
    assert_alike(model(x, mask=mask), wanted, [x])


@pytest.mark.parametrize(
    "run", [lambda x: x.median(2).values, lambda x: x.sort(2).values, lambda x: sum(x.unbind(2))]
)
def test_a_hole_that_no_graph_follows_is_an_error(run):
    x, mask = holed()
    with pytest.raises(RuntimeError, match=r"hole in sample 0 of mask.*test_holes.py.*repad"):
        ml.mask_model(Function(run))(x, mask=mask)


@pytest.mark.parametrize("forces_the_loop", [False, True])
def test_a_hole_reaches_a_model_that_takes_the_mask_and_its_label_is_not_scored(
    forces_the_loop, request
):
    forces_the_loop and request.getfixturevalue("no_graphs")
    stock, mask = text("BertForMaskedLM").model(), holed()[1]
    ids = torch.randint(4, 50, mask.shape)
    wanted = stock(ids, mask.long(), labels=ids.where(mask, -100))
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    found = model(ids.where(mask, 999), mask.long(), labels=ids)
    assert_close((found.loss, found.logits[mask]), (wanted.loss, wanted.logits[mask]))
    assert route_of(model) == ("loop" if forces_the_loop else "graph")


def test_a_layer_of_the_users_returns_its_holes():
    x, mask = holed()
    layer = nn.Conv1d(4, 4, 3, 2).double()
    found = ml.MaskedSequential(Function(lambda x: layer(x)))(x, mask)
    assert_close(found, ml.MaskedSequential(layer)(x, mask))
