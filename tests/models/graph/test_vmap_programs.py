"""masked_vmap on random programs, against a plain loop."""

import random
import warnings

import pytest
import torch

import masked_layers as ml

from ...one_by_one import PACKINGS, assert_matches, packing, pad, routes
from ...programs import IDIOMS, model_of, random_program, random_samples

# Python insists on one plain number here, so a graph holds for a few lengths only.
SEVERAL_GRAPHS = ("[n % 3]",)


def check(model, samples, side, run=None):
    run = run or ml.masked_vmap(model, {"mask": {"x": 1}})
    wanted = [model(own) if own.numel() else None for own in samples]
    sources = [*model.parameters(), *samples]
    for way in PACKINGS:
        with packing(way):
            x, mask = pad(samples, [1], side)
            assert_matches(run(x, mask=mask), wanted, sources, rtol=1e-6, atol=1e-6)
    alike = [own for own in samples if own.numel()][:1] * 2  # which need no mask
    assert_matches(run(*pad(alike, [1], side)), [*map(model, alike)], sources, rtol=1e-6, atol=1e-6)
    return run


@pytest.mark.parametrize("idiom", IDIOMS)
@pytest.mark.slow(cases=25)
def test_each_idiom_goes_into_a_graph(idiom):
    model = model_of([idiom])
    samples = [
        torch.randn(1, n, 4, dtype=torch.float64, requires_grad=True) for n in (9, 12, 1, 0, 6, 2)
    ]
    with routes() as taken:
        check(model, samples, "both")
    assert not taken["looped"]
    assert taken["graphs"] <= (5 if any(own in idiom for own in SEVERAL_GRAPHS) else 3)


@pytest.mark.parametrize("seed", range(400))
@pytest.mark.slow(cases=8)
def test_a_random_program_is_right_at_two_calls(seed):
    model, samples = random_program(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = check(model, samples, ("right", "left", "both")[seed % 3])
        check(model, random_samples(random.Random(-seed)), ("left", "right")[seed % 2], run)
    # The loop may serve a program, but not because a rule has failed.
    for warning in caught:
        assert "only where" in str(warning.message), model.source
