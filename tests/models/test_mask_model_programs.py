"""mask_model on random programs: it is right, also once a gate opens, and without an error."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from ..one_by_one import assert_finite_ones_close, assert_matches, pad
from ..programs import (
    GATED,
    IDIOMS,
    gated_program,
    model_of,
    open_gates,
    random_program,
    random_samples,
)

X = {"mask": {"x": 1}}


def own_part(y, row, wanted, side):
    """An axis is padded on the side that the input was."""
    sizes = zip(wanted.shape[1:], y.shape[1:], strict=True)
    return y[
        (row, *[slice(0, n) if side == "right" else slice(size - n, size) for n, size in sizes])
    ]


def assert_right(stock, model, samples, side, more=2):
    x, mask = pad(samples, [1], side, more)
    y = model(x, mask=mask)
    rows = [row for row, own in enumerate(samples) if own.numel()]
    wanted = [stock(samples[row]) for row in rows]
    found = [own_part(y, row, own, side)[None] for row, own in zip(rows, wanted, strict=True)]
    assert_close(found, wanted, rtol=1e-6, atol=1e-6, msg=lambda text: f"{stock.source}{text}")
    slopes = [torch.randn_like(own) for own in wanted]
    grads = [
        torch.autograd.grad(ys, [*owner.parameters(), *samples], slopes, materialize_grads=True)
        for ys, owner in ((found, model), (wanted, stock))
        if wanted[0].requires_grad
    ]
    if grads:
        assert_finite_ones_close(
            *grads, rtol=1e-5, atol=1e-5, msg=lambda text: f"{stock.source}{text}"
        )


@pytest.mark.parametrize("idiom", IDIOMS)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow(cases=25)
def test_each_idiom_is_right_with_no_warning(idiom, side):
    stock = model_of([idiom])
    model = ml.mask_model(copy.deepcopy(stock), X)
    for lengths in [(9, 12, 1, 0, 6), (5,)]:
        assert_right(stock, model, samples_of(lengths), side)


def samples_of(lengths):
    return [torch.randn(1, n, 4, dtype=torch.float64, requires_grad=True) for n in lengths]


@pytest.mark.parametrize("seed", range(1500))
@pytest.mark.slow(cases=15)
def test_random_programs(seed):
    stock, samples = random_program(seed)
    model, sides = ml.mask_model(copy.deepcopy(stock), X), ["right", "left"][:: (-1) ** seed]
    for own, side in zip((samples, random_samples(random.Random(-seed))), sides, strict=True):
        assert_right(stock, model, own, side, seed % 3)


@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
@pytest.mark.parametrize("seed", range(600))
@pytest.mark.slow(cases=10)
def test_programs_whose_gates_open_after_the_first_calls(seed):
    stock, rng = gated_program(seed), random.Random(seed)
    model = ml.mask_model(copy.deepcopy(stock), X)
    batched = ml.masked_vmap(stock, X)
    for _ in range(2):
        for samples, more in ((random_samples(rng), 1), (samples_of([7] * 3), 0)):
            assert_right(stock, model, samples, rng.choice(["right", "left"]), more)
            wanted = [stock(x) if x.numel() else None for x in samples]
            assert_matches(batched(*pad(samples, [1], more=more)), wanted, samples, 1e-6, 1e-6)
        open_gates(stock, model)


@pytest.mark.parametrize("line", GATED)
@pytest.mark.slow(cases=5)
def test_a_gated_line_in_bfloat16(line):
    stock = model_of([line, "x = self.conv(x.mT).mT"]).bfloat16()
    model = ml.mask_model(copy.deepcopy(stock), X)
    for _ in range(2):
        for lengths in ((9, 3, 7), (7, 7)):
            samples = [x.bfloat16() + number for number, x in enumerate(samples_of(lengths))]
            x, mask = pad(samples, [1], more=0)
            wanted = torch.cat([stock(own)[0] for own in samples])
            assert_close(
                model(x, mask=mask)[mask], wanted, rtol=0.02, atol=0.02 * wanted.abs().max().item()
            )
        open_gates(stock, model)
