"""Each function of torch's under mask_model, against the samples alone."""

import re
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ..as_alone import LENGTHS, assert_as_alone

CALLS = [
    lambda f, x: f(x),
    lambda f, x: f(x, 2),
    lambda f, x: f(x, 1),
    lambda f, x: f(x, dim=-1),
    lambda f, x: f(x, x.cos()),
    lambda f, x: f(x, 2, 1),
    lambda f, x: f(x, 1, 2),
    lambda f, x: f(x, (1, 2)),
    lambda f, x: f(x, x.mT),
    lambda f, x: f([x, x]),
]
# Their results are random or uninitialised, or they change more than a tensor's values.
NOT_COMPARABLE = re.compile(
    "rand|empty|drop|normal|bernoulli|poisson|gumbel|multinomial|uniform|cauchy|exponential|geometric"
    "|rrelu|backward|resize|set_|share_memory|hook|pin_memory|_init|kaiming|lowrank|lobpcg|binomial"
    "|new$|as_strided|_sparse|to_mkldnn|quantize|requires_grad"
    "|flatten"  # whose entries stay where the padded batch has them, and not at the start
)


def sweepable():
    for function in torch.overrides.get_testing_overrides():
        name = torch.overrides.resolve_name(function) or ""
        if name and not NOT_COMPARABLE.search(name) and "__set" not in name:
            yield function


def results_alone(run):
    """None unless each sample gives tensors with a batch axis of size 1."""
    try:
        with torch.no_grad():
            found = [tree_leaves(run(torch.rand(1, 4, n, dtype=torch.float64))) for (n,) in LENGTHS]
            whole = tree_leaves(run(torch.rand(3, 4, 13, dtype=torch.float64)))
        is_batch = all(y.layout == torch.strided and len(y) == 1 for own in found for y in own)
        return whole and is_batch and all(len(y) == 3 for y in whole)
    except Exception:
        return False


def routes_of(function):
    for call in CALLS:

        def run(x, call=call):
            return call(function, x.detach().abs() + 0.1)

        if results_alone(run):
            try:
                yield assert_as_alone(run, "right")
            except AssertionError as error:
                raise AssertionError(f"{function} is wrong") from error
            except RuntimeError as error:
                if not str(error).startswith("mask_model"):
                    raise
                yield "refused"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(5))
@pytest.mark.full
def test_every_function_of_torchs_is_right_and_most_are_in_a_graph(part):
    found = Counter(own for function in list(sweepable())[part::5] for own in routes_of(function))
    assert found["graph"] > max(3 * (found["loop"] + found["refused"]), 50)
