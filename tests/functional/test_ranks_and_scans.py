"""What the rule suite leaves open of top-k, quantiles, products, norms and scans."""

import math

import pytest
import torch
from scipy.signal import lfilter
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._kernels.primitives import product

INF = math.inf
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.uint8]


def awkward(dtype, shape):
    """Many ties, and the dtype's extremes."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [-INF, info.min, -1, -0.0, 0, info.tiny * info.eps, 1, 1 + info.eps, info.max, INF]
    else:
        info = torch.iinfo(dtype)
        values = [info.min, info.min + 1, 0, 1, info.max - 1, info.max]
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("length", "k"), [(6, 0), (6, 4), (6, 9), (400, 3), (400, 150)])
def test_topk_is_a_stable_sort_of_the_included(dtype, largest, length, k, backend):
    x, mask = awkward(dtype, (20, length)), torch.rand(20, length) < torch.rand(20, 1)
    values, indices = ml.masked_topk(x.T, mask.T, k, 0, largest)
    for row, m, found, positions in zip(x.tolist(), mask, values.T, indices.T, strict=True):
        best = sorted(m.nonzero()[:, 0].tolist(), key=row.__getitem__, reverse=largest)[:k]
        assert positions.tolist() == best + [-1] * (k - len(best))
        assert found.tolist() == [row[i] for i in best] + [0] * (k - len(best))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_an_included_nan_comes_first(dtype, largest, backend):
    x = torch.tensor([math.nan, INF, math.nan, -INF], dtype=dtype)
    assert ml.masked_topk(x, torch.tensor([0, 1, 1, 1]), 1, -1, largest)[1].tolist() == [2]


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("q", [0, 0.1, 0.5, 1, [0.3], [0.9, 0.25, 0.29]], ids=str)
def test_quantiles_equal_torch(interpolation, dtype, q):
    x, mask = torch.randn(5, 30, 4, dtype=dtype), torch.rand(5, 30, 4) < 0.55
    # In float64, since torch's releases differ on whether float32's 0.1 of 10 is above 1.
    exact, how = torch.tensor(q, dtype=torch.float64), {"interpolation": interpolation}
    q = exact.to(dtype) if isinstance(q, list) else q
    result = ml.masked_quantile(x.requires_grad_(), mask, q, (0, 2), **how)
    slices = [x[:, i][mask[:, i]].double() for i in range(30)]
    wanted = torch.stack([values.quantile(exact, **how) for values in slices], -1).to(dtype)
    assert_close(result, wanted)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (result, wanted)))
    kept = ml.masked_quantile(x, mask, q, (0, 2), True, **how)
    assert_close(kept, wanted[..., None, :, None])


def test_quantiles_at_the_ends_of_the_range():
    x, mask = torch.tensor([9, 1, INF], requires_grad=True), torch.tensor([0, 1, 1])
    assert ml.masked_quantile(x, mask, torch.tensor([0, 0.5, 1])).tolist() == [1, INF, INF]
    assert torch.autograd.grad(ml.masked_quantile(x, mask, 1), x)[0].tolist() == [0, 0, 1]
    assert ml.masked_quantile(torch.tensor([-3e38, 3e38]), torch.ones(2), 0.5) == 0


@pytest.mark.parametrize("may_look", [True, False], ids=["cpu", "as_on_an_accelerator"])
def test_a_product_with_zeros_has_true_gradients(may_look, monkeypatch, backend):
    monkeypatch.setattr(product, "is_free_to_read", lambda _: may_look)
    x = torch.tensor([[2, 0, 3, 0], [0, 0, 3, 5], [2, 4, 3, 7]], dtype=torch.float64)
    inputs = (x.requires_grad_(), torch.tensor([1, 1, 1, 0]))
    assert torch.autograd.grad(ml.masked_prod(*inputs).sum(), x)[0][0].tolist() == [0, 6, 0, 0]
    assert gradcheck(ml.masked_prod, inputs)
    assert gradgradcheck(ml.masked_prod, inputs)


def test_a_product_may_leave_float32s_range_on_the_way(backend):
    assert (
        ml.masked_prod(torch.tensor([2.0**100, 2.0**100, 2.0**-100, 2.0**-100]), torch.ones(4)) == 1
    )


def test_with_the_kernels_it_may_leave_float64s_too(kernels):
    x = torch.tensor([2.0**100, 2.0**100, 2.0**-100, 2.0**-100] * 200, requires_grad=True)
    result = ml.masked_prod(x, torch.ones(1))
    assert (result, torch.autograd.grad(result, x)[0].tolist()) == (1, (1 / x).tolist())
    assert ml.masked_prod(x.view(200, 4), torch.ones(1), 0).tolist() == [INF, INF, 0, 0]


@pytest.mark.parametrize("order", [2, 1, 0, 0.5, 3, -1, INF, -INF])
@pytest.mark.parametrize("size", [1, 1e30, 1e-30])
def test_norms_equal_torch_at_any_size(order, size, backend):
    x, mask = (torch.randn(4, 6, 5) * size).requires_grad_(), torch.rand(4, 6, 5) < 0.6
    result = ml.masked_norm(x, mask, (0, 2), ord=order)
    wanted = [torch.linalg.vector_norm(x.double()[:, i][mask[:, i]], order) for i in range(6)]
    assert_close(result, torch.stack(wanted).float(), rtol=1e-5, atol=0)
    if order:
        slopes = [torch.autograd.grad(y, x) for y in (result.sum(), sum(wanted))]
        assert_close(*slopes, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("order", [2, 1, 0, 0.5, 3, -1, INF, -INF])
def test_a_norm_of_nothing_or_of_zeros_has_zero_gradient_and_nan_shows(order, backend):
    x = torch.tensor([[0, 0, math.nan], [math.nan] * 3, [math.nan, 1, 0]], requires_grad=True)
    result = ml.masked_norm(x, torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 0]]), ord=order)
    assert_close(result, torch.tensor([0, 0, math.nan]), equal_nan=True)
    assert not torch.autograd.grad(result.sum(), x)[0][:2].any()


@pytest.mark.parametrize("discount", [0, 0.5, 0.9999, 1])
@pytest.mark.parametrize("length", [1, 8, 9, 65, 100_000])
@pytest.mark.parametrize("reverse", [False, True])
def test_running_sums_equal_a_recursive_filter_without_drift(discount, length, reverse, backend):
    x, mask = torch.rand(length, 2) + 1, torch.rand(length, 2) < 0.7
    result = ml.masked_cumsum(x.requires_grad_(), mask, 0, discount=discount, reverse=reverse)
    (slope,) = torch.autograd.grad(result, x, x.detach())
    for found, backwards in ((result.detach(), reverse), (slope, not reverse)):
        for column, m, sums in zip(x.detach().double().T, mask.T, found.T, strict=True):
            step = -1 if backwards else 1
            wanted = lfilter([1], [1, -discount], column[m].numpy()[::step])[::step].copy()
            assert_close(sums[m].double(), torch.from_numpy(wanted), rtol=1e-6, atol=0)
        assert not found[~mask].any()


@pytest.mark.parametrize("discount", [0.9, 1])
def test_a_nan_reaches_only_what_comes_after_it(discount, backend):
    x = torch.ones(100).index_fill(0, torch.tensor(50), math.nan)
    found = ml.masked_cumsum(x, torch.ones(100), discount=discount).isnan()
    assert torch.equal(found, torch.arange(100) >= 50)


def test_fill_forward_in_reverse(backend):
    x, mask = torch.tensor([[9, 2, 9, 5, 9]] * 2), torch.tensor([[0, 1, 0, 1, 0], [1, 0, 0, 0, 0]])
    assert ml.fill_forward(x, mask, reverse=True).tolist() == [[2, 2, 5, 5, 0], [9, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (ml.masked_topk, {"k": -1}, ValueError, "k must be at least 0"),
        (ml.masked_quantile, {"q": 50}, ValueError, r"q must lie in \[0, 1\]"),
        (ml.masked_quantile, {"q": torch.tensor([0.5, 2])}, ValueError, "q must lie in"),
        (ml.masked_quantile, {"q": 0.5, "interpolation": "cubic"}, ValueError, "one of"),
        (ml.masked_norm, {"ord": "fro"}, TypeError, "pass 2"),
        (ml.masked_cumsum, {"discount": 1.5}, ValueError, "discount must lie in"),
        (ml.fill_forward, {"dim": None}, TypeError, "one axis"),
    ],
)
def test_bad_options_are_refused(function, options, error, message):
    with pytest.raises(error, match=message):
        function(torch.ones(3), torch.ones(3), **options)


def test_an_axis_may_share_a_name_with_an_argument():
    x, mask = torch.tensor([1.0, 3.0, 5.0, 99.0]), torch.tensor([1, 1, 1, 0])
    assert ml.masked_reduce(x, mask, "(w x), (w x) -> w", "mean", x=2).tolist() == [2, 5]
    assert ml.masked_reduce(x=x, mask=mask, pattern="x, x ->", reduction="sum") == 9


def test_a_rank_beyond_float32s_whole_numbers():
    """In float32 the last rank, 2²⁴ + 1, would be rounded down."""
    x = torch.zeros(2**24 + 2)
    x[-1] = 1
    assert ml.masked_quantile(x, None, 1.0) == 1


@pytest.mark.parametrize("largest", [True, False])
def test_many_nan_come_first_and_in_their_order(largest, backend):
    x, mask = torch.randn(3000), torch.rand(3000) < 0.8
    x[::3] = torch.nan
    wanted = (x.isnan() & mask).nonzero().flatten()[:500]
    assert torch.equal(ml.masked_topk(x, mask, 500, largest=largest)[1], wanted)


def test_large_integers_far_apart_are_told_apart():
    x = torch.full((3_000_000,), 2**31 - 2, dtype=torch.int32)
    x[-1] += 1
    assert ml.masked_topk(x, None, 3)[1].tolist() == [len(x) - 1, 0, 1]
