"""mask_model on random programs: it is right, and nearly always without an error."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from ..one_by_one import assert_finite_ones_close, pad
from ..programs import IDIOMS, model_of, random_program, random_samples


def own_part(y, row, wanted, side):
    """An axis is padded on the side that the input was."""
    sizes = zip(wanted.shape[1:], y.shape[1:], strict=True)
    return y[
        (row, *[slice(0, n) if side == "right" else slice(size - n, size) for n, size in sizes])
    ]


def is_silent(stock, model, samples, side, more=2):
    """Asserts that the result is right if it is."""
    x, mask = pad(samples, [1], side, more)
    try:
        y = model(x, mask=mask)
    except RuntimeError as error:
        if not str(error).startswith("mask_model cannot vouch"):
            raise
        return False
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
    return True


@pytest.mark.parametrize("idiom", IDIOMS)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow(cases=25)
def test_each_idiom_is_right_with_no_warning(idiom, side):
    stock = model_of([idiom])
    for lengths in [(9, 12, 1, 0, 6), (5,)]:
        samples = [torch.randn(1, n, 4, dtype=torch.float64, requires_grad=True) for n in lengths]
        assert is_silent(
            stock, ml.mask_model(copy.deepcopy(stock), {"mask": {"x": 1}}), samples, side
        )


def run_program(seed):
    stock, samples = random_program(seed)
    model, sides = ml.mask_model(copy.deepcopy(stock)), ["right", "left"][:: (-1) ** seed]
    batches = samples, random_samples(random.Random(-seed))
    return (
        sum([is_silent(stock, model, *case, seed % 3) for case in zip(batches, sides, strict=True)])
        == 2
    )


@pytest.mark.parametrize("first", range(0, 3000, 25))
@pytest.mark.slow(cases=1)
def test_random_programs_are_never_wrong_and_nearly_all_run(first):
    assert sum(map(run_program, range(first, first + 25))) >= 0.97 * 25
