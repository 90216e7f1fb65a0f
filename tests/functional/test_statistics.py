"""What is particular to variance, extremes, the median, softmax and patterns."""

import math

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from ..operations import gradients

INF = math.inf


@pytest.mark.parametrize("weighted", [False, True])
def test_variance_is_accurate_when_the_mean_dwarfs_the_spread(weighted, backend):
    x, mask = 1e4 + 0.1 * torch.randn(400), torch.rand(400) < 0.5
    weights = torch.rand(400) if weighted else None
    exact, shares = x[mask].double(), weights[mask].double() if weighted else None
    var = torch.cov(exact, aweights=shares)
    mean = (exact * shares).sum() / shares.sum() if weighted else exact.mean()
    assert_close(ml.masked_var(x, mask, weights=weights), var.float(), rtol=1e-6, atol=0)
    standard = ml.masked_standardize(x, mask, weights=weights, eps=0)[mask]
    assert_close(standard, ((exact - mean) / var.sqrt()).float())
    assert_close(ml.masked_center(x, mask, weights=weights)[mask], (exact - mean).float())


@pytest.mark.parametrize("function", [ml.masked_var, ml.masked_std, ml.masked_standardize])
@pytest.mark.parametrize("included", [1, 7])
def test_no_spread_gives_zero_with_finite_gradients(function, included, backend):
    x = torch.full((9,), 0.7, requires_grad=True)
    result = function(x, torch.arange(9) < included)
    assert_close(result, torch.zeros_like(result))
    assert gradients(result, x)[0].isfinite().all()


@pytest.mark.parametrize("correction", [0, 0.5, 2, 3, 4])
def test_correction(correction):
    x = torch.tensor([1.0, 2.0, 6.0, math.nan])
    wanted = x[:3].var(correction=correction) if correction < 3 else torch.tensor(0.0)
    assert_close(ml.masked_var(x, ~x.isnan(), correction=correction), wanted)


def test_one_weighted_entry_is_too_few():
    x, weights = torch.tensor([0.3, 5.0]), torch.tensor([0.7, 0.0])
    assert ml.masked_var(x, torch.ones(2), weights=weights) == 0


TWINS = {
    "amax": lambda v: v.amax(0),
    "amin": lambda v: v.amin(0),
    "median": lambda v: v.median(0).values,
}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize(
    "values",
    [
        [2, 2, 2],
        [1, 3, 3],
        [-INF, -INF, -INF],
        [INF, INF, INF],
        [-INF, 0, INF],
        [-3e38, -3e38, -INF],
    ],
    ids=str,
)
def test_ties_and_infinities_behave_as_in_torch(name, values, backend):
    mask = torch.tensor([0, 1, 0, 1, 1, 0], dtype=torch.bool)
    x = torch.full((6,), float(values[0])).index_put((mask,), torch.tensor(values).float())
    result, wanted = getattr(ml, f"masked_{name}")(x.requires_grad_(), mask), TWINS[name](x[mask])
    assert_close(result, wanted)
    assert_close(torch.autograd.grad(result, x), torch.autograd.grad(wanted, x))


def test_the_median_of_everything_shares_its_gradient_as_in_torch(backend):
    x, mask = (
        torch.tensor([[2.0, 2, 9], [2, 1, 2]], requires_grad=True),
        torch.tensor([1, 1, 0]) > 0,
    )
    result, wanted = ml.masked_median(x, mask, None), x[:, :2].median()
    assert_close((result, gradients(result, x)), (wanted, gradients(wanted, x)))


@pytest.mark.parametrize(
    ("function", "values", "position"),
    [
        (ml.masked_argmax, [0, -INF, -INF], 1),
        (ml.masked_argmin, [0, INF, INF], 1),
        (ml.masked_argmax, [0, -(2**63), -(2**63)], 1),
        (ml.masked_argmin, [0, 2**63 - 1, 2**63 - 1], 1),
        (ml.masked_argmax, [True, False, False], 1),
        (ml.masked_argmax, [math.nan, 5, math.nan], 2),
    ],
)
def test_an_extreme_value_is_not_confused_with_padding(function, values, position, backend):
    assert function(torch.tensor(values), torch.tensor([0, 1, 1])) == position


def test_argmax_over_several_axes_is_flat():
    x, mask = torch.randn(3, 4, 5), torch.rand(3, 1, 5) < 0.8
    filled = x.masked_fill(~mask, -INF)
    assert ml.masked_argmax(x, mask, None) == filled.argmax()
    assert_close(ml.masked_argmax(x, mask, (2, 0)), filled.movedim(1, 0).flatten(1).argmax(1))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("values", [[-INF, 0.0], [-3e38, -3e38], [-1e9, -1e9 - 64], [-INF, -INF]])
def test_softmax_gives_padding_nothing_however_low_the_rest(name, values, backend):
    x = torch.tensor([*values, 0.0])
    result = getattr(ml, f"masked_{name}")(x, torch.tensor([1, 1, 0]))
    assert_close(result[:2] if result.ndim else result, getattr(x[:2], name)(0), equal_nan=True)


def test_softmax_over_several_axes_is_one_distribution():
    x, mask = torch.randn(3, 4, 5), torch.rand(3, 1, 5) < 0.7
    powers = x.double().exp() * mask
    result = ml.masked_softmax(x, mask, (0, 2), dtype=torch.float64)
    assert_close(result, powers / powers.sum((0, 2), keepdim=True))


@pytest.mark.parametrize("name", ["log_softmax", "logsumexp"])
def test_long_float16_rows_do_not_overflow(name):
    result = getattr(ml, f"masked_{name}")(torch.zeros(70000).half(), torch.ones(70000))
    assert_close(result.flatten()[0].abs(), torch.tensor(math.log(70000)).half())


@pytest.mark.parametrize(
    ("pattern", "lengths", "mask_shape", "as_x", "mask_as_x", "dim", "finish"),
    [
        (
            "b i j c, b i j -> b c",
            {},
            (2, 4, 4),
            (2, 4, 4, 3),
            lambda m: m[..., None],
            (1, 2),
            None,
        ),
        (
            "b i j c, j b -> c i b",
            {},
            (4, 2),
            (2, 4, 4, 3),
            lambda m: m.T[:, None, :, None],
            2,
            lambda r: r.permute(2, 1, 0),
        ),
        ("... l c, ... l -> ... c", {}, (2, 1, 4), (2, 4, 4, 3), lambda m: m[..., None], 2, None),
        (
            "... l c, l -> ... 1 c",
            {},
            (4,),
            (2, 4, 4, 3),
            lambda m: m[:, None],
            2,
            lambda r: r[:, :, None],
        ),
        (
            "b ... c, b ... -> (b c)",
            {},
            (2, 4, 4),
            (2, 4, 4, 3),
            lambda m: m[..., None],
            (1, 2),
            torch.flatten,
        ),
        (
            "b i j c, b (i j) -> b",
            {},
            (2, 16),
            (2, 4, 4, 3),
            lambda m: m.view(2, 4, 4, 1),
            (1, 2, 3),
            None,
        ),
        (
            "b (w k) j c, b (w k) -> b w c",
            {"k": 2},
            (2, 4),
            (2, 2, 2, 4, 3),
            lambda m: m.view(2, 2, 2, 1, 1),
            (2, 3),
            None,
        ),
        (
            "b i j c ..., b i -> b i j c",
            {},
            (2, 4),
            (2, 4, 4, 3, 1),
            lambda m: m.view(2, 4, 1, 1, 1),
            4,
            None,
        ),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_patterns(pattern, lengths, mask_shape, as_x, mask_as_x, dim, finish, compiled):
    x, mask, weights = torch.randn(2, 4, 4, 3), torch.rand(mask_shape) < 0.7, torch.rand(mask_shape)
    layer = ml.MaskedReduce(pattern, "sum", **lengths)
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
    wanted = (x.view(as_x) * mask_as_x(mask * weights)).sum(dim)
    assert_close(layer(x, mask, weights), finish(wanted) if finish else wanted)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("var", torch.var),
        ("std", torch.std),
        ("min", torch.min),
        ("median", torch.median),
        ("logsumexp", lambda v: v.logsumexp(0)),
    ],
)
def test_patterns_reach_every_reduction(name, twin):
    x, mask = torch.randn(4, 5), torch.rand(5, 4) < 0.6
    assert_close(ml.masked_reduce(x, mask, "a b, b a ->", name), twin(x[mask.T]))


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("b l c, l b -> b c", {}, "along 'b', got 3 against 2"),
        ("b l c, b t -> b c", {}, "'t' is unknown"),
        ("b l l, b l -> b", {}, "'l' is unknown or repeated"),
        ("b l, b l -> b", {}, r"x of shape \[2, 3, 4\] must fit"),
        ("b l c, b -> b", {}, r"mask of shape \[2, 3\] must fit"),
        ("b l c, b l -> c l b", {}, "must reduce an axis"),
        ("b (w k) c, b (w k) -> b w c", {"k": 2}, "can't divide"),
        ("b (w 3) c, b w -> b c", {}, "by keyword"),
        ("b (l c, b l -> b", {}, "parenthesis"),
        ("b l c, b l -> b c", {"keepdim": True}, "keepdim=True must be the length of an axis"),
        ("b l c, b l -> b c", {"weights": torch.ones(2, 3)}, "weights apply to"),
    ],
)
def test_bad_patterns_name_the_cause(pattern, options, message):
    with pytest.raises(ValueError, match=message):
        ml.masked_reduce(torch.ones(2, 3, 4), torch.ones(2, 3), pattern, "max", **options)


@pytest.mark.parametrize("small", [1e-8, 1e-20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("start", [1.0, 0.1])
def test_variance_when_one_weight_dwarfs_the_rest(small, dtype, start, backend):
    x = torch.tensor([0, 2, 1], dtype=dtype) + start
    weights, mask = torch.tensor([0.7, small, small], dtype=dtype), torch.ones(3)
    wanted = torch.tensor(1.25, dtype=dtype)
    assert_close(ml.masked_var(x, mask, weights=weights), wanted)
    assert_close(ml.masked_standardize(x, mask, weights=weights)[1], 2 / wanted.sqrt())
    pooled = ml.masked_segment_pool(x[:, None], mask, mask.long(), 2, "std", weights=weights)
    assert_close(pooled[1, 0], wanted.sqrt())


def test_a_size_one_mask_axis_may_stand_for_a_group():
    x, mask = torch.randn(2, 6), torch.tensor([[1], [0]])
    result = ml.masked_reduce(x, mask, "b (w k), b (w k) -> b w", "sum", k=3)
    assert_close(result, x.view(2, 2, 3).sum(2) * mask)


@pytest.mark.parametrize("name", ["x", "mask", "tensor", "weights"])
def test_a_layers_axis_may_be_named_as_an_argument_is(name):
    x = torch.randn(6)
    layer = ml.MaskedReduce(f"(w {name}), (w {name}) -> w", "sum", **{name: 3})
    assert_close(layer(x, torch.ones(6)), x.view(2, 3).sum(1))


def test_a_grouped_ellipsis_is_flattened():
    x = torch.randn(2, 3, 4)
    assert_close(ml.masked_reduce(x, torch.ones(4), "... c, c -> (...)", "sum"), x.sum(2).flatten())
