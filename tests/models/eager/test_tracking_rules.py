"""Each rule of mask_model on its own example, against the samples alone."""

import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import masked_layers as ml
from masked_layers._models import held
from masked_layers._models.eager import rules, tracker
from masked_layers._models.eager.registry import RULES

from ...alone import padded_batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*is deprecated")
LENGTHS = [[12], [7], [9]]


class Function(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(x)


def route_of(model):
    return ml.explain_masking(model).route


def own_part(batched, alone, row, side):
    """The sample's part of an output whose batch comes first."""
    ends = [
        slice(0, n) if side == "right" else slice(size - n, size)
        for n, size in zip(alone.shape, batched.shape, strict=True)
    ]
    return batched[(slice(row, row + 1), *ends[1:])]


def assert_as_alone(run, side, lengths=LENGTHS, size=13, route=None, **options):
    """In value, length and gradient, with NaN in the padding."""
    x, mask, where = padded_batch(lengths, [size], side)
    model = ml.mask_model(Function(run).eval(), **{"if_unsure": "raise"} | options)
    batched, found, wanted = tree_leaves(model(x, mask=mask)), [], []
    assert route in (None, route_of(model))
    for row, box in enumerate(where):
        alone = tree_leaves(run(x[(slice(row, row + 1), slice(None), *box)]))
        found += [own_part(y, own, row, side) for y, own in zip(batched, alone, strict=True)]
        wanted += alone
    assert_close(found, wanted, equal_nan=True)
    totals = [[y.sin().real.sum() for y in side if y.requires_grad] for side in (found, wanted)]
    if totals[1]:
        assert_close(*(torch.autograd.grad(sum(total), x) for total in totals))


# These rules say that only the whole model can be run on the samples one by one.
WHOLLY_APART = (
    "__len__",
    "stride",
    "__int__",
    "__float__",
    "__index__",
    "new_tensor",
    "space",
    "_window",
    "eye",
)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("function", "rule"),
    [*RULES.items(), (None, rules.primitives.RULE)],
    ids=[rule.name for rule in (*RULES.values(), rules.primitives.RULE)],
)
@pytest.mark.slow(cases=300)
def test_a_rules_example(function, rule, side, monkeypatch):
    if rule.name == "Tensor.cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    called, stock = [], tracker.Tracker.call

    def call(self, func, *rest):
        called.append(func)
        return stock(self, func, *rest)

    monkeypatch.setattr(tracker.Tracker, "call", call)
    # Running apart would hide a rule's faults.
    route = None if rule.name.endswith(WHOLLY_APART) else "eager"
    assert_as_alone(lambda x: rule.example(function, x), side, route=route)
    assert function is None or any(
        RULES.get(own) and RULES[own].follow is rule.follow for own in called
    )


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


def verdicts(function):
    for call in CALLS:

        def run(x, call=call):
            return call(function, x.detach().abs() + 0.1)

        if results_alone(run):
            try:
                assert_as_alone(run, "right")
            except AssertionError as error:
                raise AssertionError(f"{function} is wrong") from error
            except RuntimeError as error:
                if not str(error).startswith("mask_model"):
                    raise
                yield "unsure"
            else:
                yield "right"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(5))
@pytest.mark.full
def test_every_function_of_torchs_is_right_or_unsure_and_most_have_a_rule(
    part, monkeypatch, no_graphs
):
    monkeypatch.setattr(held.Held, "bar_to_the_loop", lambda _: "the test forbids it")
    found = Counter(own for function in list(sweepable())[part::5] for own in verdicts(function))
    assert found["right"] > max(3 * found["unsure"], 50)
