"""masked_attention, against torch's attention on each sequence alone."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from benchmarks.measure import peak_bytes
from masked_layers._functional import attention, costs, span_attention


@pytest.fixture(params=["dense", "one_group", "many_groups"])
def path(request, monkeypatch):
    """Asserts that this path is the one that runs."""
    ran, attend = [], attention.attend_batch
    monkeypatch.setattr(
        attention, "attend_batch", lambda plan, *a, **k: ran.append(plan) or attend(plan, *a, **k)
    )
    if request.param == "dense":
        monkeypatch.setattr(attention, "_skipping", lambda *_: None)
    else:
        monkeypatch.setattr(
            costs, "_ON_CPU", costs.Costs(0, 0, 1 if request.param == "one_group" else None)
        )
    yield
    assert {min(len(plan.groups), 2) for plan in ran} == {
        "dense": set(),
        "one_group": {1},
        "many_groups": {2},
    }[request.param]


def alone(query, key, value, mask, key_mask, bias, segments, is_causal, **options):
    y = torch.zeros(*query.shape[:3], value.shape[3], dtype=query.dtype)
    for row in range(len(query)):
        for own in [True] if segments is None else [segments[row] == i for i in range(4)]:
            rows, columns = (mask[row] & own).nonzero()[:, 0], (key_mask[row] & own).nonzero()[:, 0]
            if len(rows) and len(columns):
                scores = torch.zeros(len(rows), len(columns), dtype=query.dtype)
                if bias is not None:
                    scores = bias.expand(*query.shape[:3], key.shape[2])[row][:, rows][..., columns]
                if is_causal:
                    scores = scores + torch.ones(len(rows), len(columns)).tril().log()
                inputs = query[row][:, rows], key[row][:, columns], value[row][:, columns]
                y[row][:, rows] = F.scaled_dot_product_attention(*inputs, scores, **options)
    return y


def random_mask(length, side):
    lengths = torch.tensor([length - 3, 0, length // 2, 1, 4])
    if side == "holes":
        return ml.lengths_to_mask(lengths, length)[:, torch.randperm(length)]
    return ml.lengths_to_mask(lengths, length, padding_side=side)


@pytest.mark.every_case
@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("bias_shape", [None, (5, 4, 1, 1), (4, 1, 1), (5, 1, 0, 1)], ids=str)
@pytest.mark.parametrize("kind", ["self", "cross", "packed", "packed_cross", "grouped"])
def test_value_and_gradients(kind, bias_shape, is_causal, side, path):
    mask = random_mask(12, side)
    key_mask = (
        random_mask(9 if kind == "cross" else 12, side).roll(2, 0) if "cross" in kind else mask
    )
    segments = torch.randint(-1, 3, mask.shape) if "packed" in kind else None
    options = {"enable_gqa": kind == "grouped", "scale": 0.4}
    heads = 2 if kind == "grouped" else 4
    shapes = [(4, mask, 3), (heads, key_mask, 3), (heads, key_mask, 5)]
    inputs = [
        ml.fill_padding(
            torch.randn(5, h, m.shape[1], e).double(), m[:, None], math.nan
        ).requires_grad_()
        for h, m, e in shapes
    ]
    bias = None
    if bias_shape is not None:
        bias = torch.randn(
            *bias_shape[:-2], 12 if bias_shape[-2] else 1, key_mask.shape[1]
        ).double()
        if bias_shape == (5, 4, 1, 1):
            bias = ml.fill_padding(bias, ml.pair_mask(mask, key_mask)[:, None], math.nan)
        bias.requires_grad_()
    given = key_mask if "cross" in kind else None
    found = ml.masked_attention(
        *inputs, mask, given, bias=bias, is_causal=is_causal, segments=segments, **options
    )
    wanted = alone(*inputs, mask, key_mask, bias, segments, is_causal, **options)
    assert_close(found, wanted)
    leaves = inputs + [bias] * (bias is not None)
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (found, wanted)))


def test_dropout_keeps_the_mean_and_the_zeros(path):
    mask, ones = ml.lengths_to_mask([60, 30, 2], 64), torch.ones(3, 8, 64, 4)
    y = ml.masked_attention(ones, ones, ones, mask, dropout_p=0.5).transpose(1, 2)
    assert not y[~mask].any()
    assert y[mask].std() > 0.05
    assert abs(y[mask].mean() - 1) < 0.03


def test_it_holds_no_scores_and_a_packed_row_costs_no_square():
    def peak(length, **options):
        x = torch.randn(2, 8, length, 8, requires_grad=True)
        mask = ml.lengths_to_mask([length, length // 2])
        job = lambda: ml.masked_attention(x, x, x, mask, **options).sum().backward()  # noqa: E731
        return peak_bytes(job, x.device)

    assert peak(1024, is_causal=True) < 2 * 8 * 1024**2 * 4 / 8
    packed = [peak(n, segments=torch.arange(n)[None] // 50, is_causal=True) for n in (1000, 10000)]
    assert packed[1] < 11 * packed[0]


def test_it_compiles_whole_with_every_option():
    mask, segments = random_mask(12, "holes"), torch.randint(3, (5, 12))
    inputs, bias = torch.randn(3, 5, 4, 12, 3).double(), torch.randn(4, 12, 12).double()
    torch.compiler.reset()
    compiled = torch.compile(ml.masked_attention, backend="aot_eager", fullgraph=True)
    found = compiled(*inputs, mask, bias=bias, is_causal=True, segments=segments)
    assert_close(found, alone(*inputs, mask, mask, bias, segments, True))


X, ONES = torch.ones(2, 4, 5, 3), torch.ones(2, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.masked_attention(X[:, 0], X, X, ONES), ValueError, r"query\[:, None\]"),
        (lambda: ml.masked_attention(X[:, :, :4], X, X, ONES[:, :4]), ValueError, "pass key_mask"),
        (lambda: ml.masked_attention(X, X[:, :2], X[:, :2], ONES), ValueError, "enable_gqa=True"),
        (lambda: ml.masked_attention(X, X, X, torch.ones(2, 5, 5)), ValueError, "goes in bias="),
        (lambda: ml.masked_attention(X, X, X, ONES, bias=ONES.bool()), TypeError, "floating"),
        (lambda: ml.masked_attention(X, X, X, ONES, bias=ONES), ValueError, "must broadcast"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("bias_shape", [None, (4, 1, 12), (5, 1, 12, 12)], ids=str)
@pytest.mark.parametrize("kind", ["self", "cross", "packed"])
def test_sequences_without_holes_run_as_views(kind, bias_shape, is_causal, side, monkeypatch):
    monkeypatch.setattr(costs, "_ON_CPU", costs.Costs(0, 1, None))
    monkeypatch.setattr(attention, "_dense", None)
    monkeypatch.setattr(span_attention, "attend_rows", None)
    mask = random_mask(12, side)
    key_mask = mask.roll(2, 0) if kind == "cross" else mask
    segments = (torch.arange(12) // 5).expand(5, -1) if kind == "packed" else None
    bias = bias_shape and torch.randn(bias_shape).double()
    inputs = [
        ml.fill_padding(torch.randn(5, 4, 12, 3).double(), own[:, None], math.nan).requires_grad_()
        for own in (mask, key_mask, key_mask)
    ]
    options = {"bias": bias, "segments": segments, "is_causal": is_causal}
    results = [run(*inputs, mask, key_mask, **options) for run in (ml.masked_attention, alone)]
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), inputs)) for y in results])


def test_a_sequence_with_a_hole_is_gathered(monkeypatch):
    monkeypatch.setattr(costs, "_ON_CPU", costs.Costs(0, 1, None))
    monkeypatch.setattr(attention, "_dense", None)
    x, mask = torch.randn(2, 2, 5, 3), torch.tensor([[1, 0, 1, 1, 0], [1, 1, 0, 0, 0]]).bool()
    assert_close(
        ml.masked_attention(x, x, x, mask), alone(x, x, x, mask, mask, None, None, is_causal=False)
    )
