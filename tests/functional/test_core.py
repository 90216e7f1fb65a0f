"""The contract of `masked_reductions`, against a plain float64 loop."""

import itertools
import math
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from ..operations import gradients


def loop(x, mask, weights, axes, reduction, eps, from_above):
    """The result with kept dims, and the gradients of `x` and `weights`, from Python floats."""

    def source(tensor, index):
        own = index[len(index) - tensor.ndim :]
        return tuple(i if size > 1 else 0 for i, size in zip(own, tensor.shape, strict=True))

    slices = defaultdict(list)
    for index in itertools.product(*map(range, x.shape)):
        if mask[source(mask, index)]:
            slices[tuple(0 if a in axes else i for a, i in enumerate(index))].append(index)
    result, grad_x, grad_weights = map(torch.zeros_like, (from_above, x, weights))
    for place, members in slices.items():
        terms = [(x[i].item(), weights[source(weights, i)].item()) for i in members]
        total, weight = math.fsum(v * w for v, w in terms), math.fsum(w for _, w in terms)
        if reduction == "mean" and weight == 0:
            continue
        divisor = weight + eps if reduction == "mean" else 1
        result[place] = total / divisor
        for index, (v, w) in zip(members, terms, strict=True):
            grad_x[index] = from_above[place] * w / divisor
            pull = v - total / divisor if reduction == "mean" else v
            grad_weights[source(weights, index)] += from_above[place] * pull / divisor
    return result, grad_x, grad_weights


def random_layout(rng, tensor):
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    kind = rng.choice(["contiguous", "contiguous", "permuted", "sliced"])
    if kind == "permuted":
        return tensor.permute(order).contiguous().movedim(list(range(tensor.ndim)), order)
    if kind == "sliced" and order:
        return tensor.repeat_interleave(2, order[0]).movedim(order[0], 0)[::2].movedim(0, order[0])
    return tensor


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choices([0, 1, 2, 3, 5], [1, 3, 6, 6, 4], k=rng.randint(1, 4))

    def broadcastable():
        sizes = [size if rng.random() < 0.6 else 1 for size in shape]
        return sizes[rng.choice([0, 0, 0, rng.randint(0, len(shape))]) :]

    mask = torch.rand(broadcastable()) < rng.choice([0, 0.3, 0.6, 0.6, 1])
    x = torch.randn(shape, dtype=torch.float64).masked_fill(~mask, math.nan)
    weights = torch.rand(rng.choice([broadcastable(), mask.shape]), dtype=torch.float64)
    weights = weights * (torch.rand_like(weights) > 0.25)
    axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    return rng, *(random_layout(rng, tensor) for tensor in (x, mask, weights)), axes


@pytest.mark.parametrize("seed", range(200))
def test_agrees_with_a_loop(seed, backend, device):
    rng, x, mask, weights, axes = random_case(seed)
    role = rng.choice(["none", "constant", "learned"])
    weights = torch.ones((), dtype=torch.float64) if role == "none" else weights
    reduction, eps = rng.choice(["sum", "mean"]), rng.choice([0, 1e-8, 0.5])
    dim = [axis - x.ndim * rng.randint(0, 1) for axis in axes]
    dim = rng.choice([dim, tuple(dim), dim[0] if len(dim) == 1 else dim])
    dim, keepdim = None if len(axes) == x.ndim and seed % 2 else dim, rng.random() < 0.5
    from_above = torch.randn([1 if a in axes else s for a, s in enumerate(x.shape)]).double()
    wanted, grad_x, grad_weights = loop(x, mask, weights, axes, reduction, eps, from_above)

    x, weights = x.to(device).requires_grad_(), weights.to(device).requires_grad_(role == "learned")
    given = None if role == "none" else weights
    result = ml.masked_reductions(x, mask.to(device), given, dim, keepdim, reduction, eps)
    assert_close(result.cpu(), wanted if keepdim else wanted.squeeze(axes), rtol=1e-12, atol=1e-13)
    result.backward(from_above.to(device).view(result.shape))
    assert_close(x.grad.cpu(), grad_x, rtol=1e-12, atol=1e-13)
    if role == "learned":
        assert_close(weights.grad.cpu(), grad_weights, rtol=1e-10, atol=1e-11)


TWINS = {
    "amax": (lambda v: v.amax(0), 0),
    "amin": (lambda v: v.amin(0), 0),
    "median": (lambda v: v.median(0).values, 0),
    "var": (lambda v: v.var(0) if len(v) > 1 else v[0] * 0, 0),
    "logsumexp": (lambda v: v.logsumexp(0), -math.inf),
}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("seed", range(40))
def test_other_reductions_agree_with_torch_slice_by_slice(name, seed, backend, device):
    _, x, mask, _, axes = random_case(seed)
    x, mask, (twin, empty) = x.to(device).requires_grad_(), mask.to(device), TWINS[name]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    values, flags = (tensor.permute(kept + sorted(axes)) for tensor in (x, mask.expand_as(x)))
    wanted = x.new_full(values.shape[: len(kept)], empty) + x[x > math.inf].sum()
    for index in itertools.product(*map(range, wanted.shape)):
        if flags[index].any():
            wanted[index] = twin(values[index][flags[index]])
    result = getattr(ml, f"masked_{name}")(x, mask, axes)
    assert_close(result, wanted)
    assert_close(gradients(result, x), gradients(wanted, x))


def test_the_contracts_example():
    x, weights, mask = torch.tensor([[2.0, 6, 100], [1, 3, 9], [1, 1, 0]])
    assert ml.masked_reductions(x, mask, weights, 0, reduction="sum", eps=0) == 20
    assert ml.masked_reductions(x, mask, weights, 0, eps=0) == 5


def test_a_slice_without_weight_is_zero_even_with_an_included_nan(backend):
    x, weights = (
        torch.tensor([1.0, math.nan], requires_grad=True),
        torch.zeros(2, requires_grad=True),
    )
    result = ml.masked_mean(x, torch.ones(2), weights=weights)
    assert result == 0
    assert not any(grad.any() for grad in torch.autograd.grad(result, [x, weights]))


@pytest.mark.parametrize("poisoned", ["x", "weights"])
def test_a_zero_weight_does_not_exclude(poisoned, backend):
    x, weights = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 0.0])
    (x if poisoned == "x" else weights)[1] = math.nan
    assert ml.masked_mean(x, torch.ones(2), weights=weights).isnan()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_overflows_only_if_the_true_value_does(dtype, backend):
    big = torch.finfo(dtype).max * 0.75
    x, mask = torch.full((5, 20), big, dtype=dtype), torch.tensor([1, 1, 1, 1, 0])[:, None]
    assert_close(ml.masked_mean(x, mask, 0, eps=0), x[0])
    assert_close(ml.masked_mean(x, mask, 0, weights=torch.full_like(x, 1000)), x[0])
    assert_close(ml.masked_mean(torch.ones_like(x), mask, 0, weights=x), torch.ones_like(x[0]))
    assert ml.masked_sum(x, mask, 0).isinf().all()
    x[2:4] *= -1
    assert not ml.masked_sum(x, mask, 0).any()


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, torch.vmap, pytest.param(torch.compile, marks=pytest.mark.full)],
    ids=["eager", "vmap", "compiled"],
)
@pytest.mark.parametrize("shape", [(2**22,), (2**18, 16)], ids=["entries", "rows"])
def test_no_drift_over_millions_of_entries(shape, transform):
    x = torch.full(shape, 0.1)
    mask = (torch.arange(shape[0]) % 8 > 0).view(-1, *[1] * (len(shape) - 1))
    mean = transform(lambda x, mask: ml.masked_mean(x, mask, -len(shape)))
    assert_close(mean(x[None], mask[None])[0], x[0], rtol=2e-6, atol=0)


def test_integer_sums_are_exact_and_floating_weights_make_them_floating():
    x, mask = torch.tensor([2**60, 1, 5]), torch.tensor([1, 1, 0])
    assert ml.masked_sum(x, mask).item() == 2**60 + 1
    assert ml.masked_sum(x, mask, weights=torch.tensor([0, 3, 1])).item() == 3
    assert ml.masked_sum(x, mask, weights=torch.tensor([0, 0.5, 1])).item() == 0.5
    assert ml.masked_mean(torch.tensor([2**62] * 4), torch.ones(4)).item() == 2**62


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [300, 9000])
@pytest.mark.parametrize("layout", ["batch_first", "length_first", "channels_first", "sliced"])
def test_real_sizes_round_once(dtype, length, layout, kernels):
    mask = torch.rand(8, length) < 0.5
    x = (torch.randn(8, length, 64) + 300).masked_fill(~mask[..., None], math.nan).to(dtype)
    wanted = torch.stack([row[m].double().mean(0) for row, m in zip(x, mask, strict=True)])
    x = {
        "batch_first": x,
        "length_first": x.transpose(0, 1).contiguous().transpose(0, 1),
        "channels_first": x.mT.contiguous().mT,
        "sliced": torch.cat([x, x], 1)[:, length:],
    }[layout]
    # Half an ulp, and float32 accumulation.
    rtol = torch.finfo(dtype).eps / 2 + 4 * torch.finfo(torch.float32).eps
    with kernels.alone():
        assert_close(ml.masked_pool(x, mask).double(), wanted, rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_half_precision_mean_of_a_constant_is_that_constant(dtype):
    x = torch.randn(1, 1, 256).to(dtype).expand(64, 500, 256).contiguous()
    assert torch.equal(ml.masked_pool(x, ml.lengths_to_mask(range(437, 501))), x[:, 0])


def test_pooling_saves_nothing_of_the_size_of_x(backend):
    x, mask = torch.randn(16, 256, 256, requires_grad=True), torch.rand(16, 256) < 0.5
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        ml.masked_pool(x, mask)
    assert 0 < max(saved) <= mask.numel()


def test_a_result_may_be_changed_in_place(backend):
    x = torch.ones(2, 3, 4, requires_grad=True)
    ml.masked_pool(x, torch.ones(2, 3)).mul_(3).sum().backward()
    assert_close(x.grad, torch.ones_like(x))


def test_changing_the_mask_before_backward_is_an_error_not_a_wrong_gradient(backend):
    x, mask = torch.ones(30, 4, requires_grad=True), torch.ones(30, dtype=torch.bool)
    result = ml.masked_pool(x, mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified.*inplace"):
        result.sum().backward()


X, MASK = torch.ones(2, 3, 4), torch.ones(2, 3, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"mask": MASK[..., 0]},
            ValueError,
            r"\[2, 3\].*\[2, 3, 4\].*mask\[\.\.\., None\].*masked_pool",
        ),
        ({"mask": [1, 0]}, TypeError, "mask must be a torch.Tensor, got list"),
        ({"mask": MASK.to("meta")}, ValueError, "mask must be on the same device"),
        ({"weights": torch.ones(5)}, ValueError, r"weights of shape \[5\]"),
        ({"x": torch.tensor(1.0)}, ValueError, "x must have rank 1 or more"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"dim": 3}, IndexError, r"dim must lie in \[-3, 2\]"),
        ({"dim": []}, ValueError, "dim=None"),
        ({"dim": (0, -3)}, ValueError, "distinct"),
        ({"dim": True}, TypeError, "dim must be an int"),
        ({"dim": 1.0}, TypeError, "dim must be an int"),
        ({"keepdim": 1}, TypeError, "keepdim must be True or False"),
        ({"reduction": "max"}, ValueError, r"reduction must be one of \['sum', 'mean'\]"),
        ({"eps": -1}, ValueError, "eps must be finite and non-negative"),
        ({"eps": math.nan}, ValueError, "eps must be finite"),
        ({"eps": math.inf}, ValueError, "eps must be finite"),
        ({"eps": "1e-8"}, TypeError, "eps must be a Python number"),
    ],
)
def test_errors_teach(changes, error, message):
    with pytest.raises(error, match=message):
        ml.masked_reductions(**{"x": X, "mask": MASK, **changes})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ml.MaskedSum(dim=[1, 1]), "distinct"),
        (lambda: ml.MaskedMean(eps=-1), "eps"),
        (lambda: ml.MaskedPool("avg"), "mode must be one of"),
        (lambda: ml.MaskedPool([]), "mode must be one of"),
        (lambda: ml.MaskedReduce("b l -> b", "mean"), "the mask's axes"),
        (lambda: ml.MaskedAttentionPool(6, heads=4), "heads must divide features"),
        (lambda: ml.MaskedBatchNorm(0), "num_features"),
        (lambda: ml.MaskedBatchNorm(2, momentum=2), "momentum"),
        (lambda: ml.MaskedGroupNorm(4, 6), "num_groups must divide"),
    ],
)
def test_layers_check_their_options_when_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("dim", [-2, (-2, -1), [-3, -2, -1]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64], ids=str)
def test_openfolds_call_and_formula(dim, dtype):
    mask = torch.rand(2, 1, 5, 1) * (torch.rand(2, 1, 5, 1) < 0.6)
    value = (torch.rand(2, 3, 5, 7) * 2).floor().to(dtype)
    full = mask.expand(value.shape).double()
    wanted = (full * value).sum(dim) / (1e-4 + full.sum(dim))
    assert_close(ml.tensor_utils.masked_mean(mask=mask, value=value, dim=dim), wanted.float())


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-40), (torch.float64, 1e-320)])
def test_subnormal_weights(dtype, size, backend):
    x = torch.tensor([1.0, 3.0], dtype=dtype, requires_grad=True)
    result = ml.masked_mean(x, torch.ones(2), weights=torch.full_like(x, size), eps=0)
    assert_close(result.item(), 2.0)
    assert_close(torch.autograd.grad(result, x)[0], torch.full_like(x, 0.5))


@pytest.mark.parametrize("narrow", [lambda n: torch.tensor(n, dtype=torch.uint8), np.uint8])
def test_narrow_integer_arguments_do_not_overflow(narrow, backend):
    assert ml.lengths_to_mask(torch.tensor([255], dtype=torch.uint8), narrow(255)).sum() == 255
    x, index = torch.randn(3, 255, 1), torch.arange(255, dtype=torch.uint8)[None]
    assert_close(ml.masked_segment_pool(x, torch.ones(1, 1), index, narrow(255)), x)
    x = torch.ones(600)
    assert ml.masked_reduce(x, x, "(w k), (w k) -> w", "sum", k=narrow(200)).tolist() == [200] * 3
    assert ml.MaskedGroupNorm(narrow(2), 600)(x[None], torch.ones(1)).shape == (1, 600)
    assert ml.MaskedAttentionPool(600, narrow(2))(x[None], torch.ones(1)).shape == (600,)


@pytest.mark.parametrize(
    ("mask", "advice"),
    [
        ({"attention_mask": torch.ones(2)}, r"one of its values.*attention_mask"),
        ([torch.ones(2), torch.ones(1)], "pad_sequences"),
        ([[1, 1], [1]], "differ in length"),
        ([[1, 1], [1, 0]], "torch.as_tensor"),
        (np.ones(2), "torch.as_tensor"),
        ("mean", "order of the arguments"),
    ],
)
def test_the_advice_for_what_is_no_tensor_can_be_followed(mask, advice):
    with pytest.raises(TypeError, match=advice) as error:
        ml.masked_mean(torch.ones(2, 2), mask)
    assert ("as_tensor" in str(error.value)) == ("as_tensor" in advice)


def test_none_passes_through_what_derives_a_mask():
    assert ml.pair_mask(None) is None
    assert ml.window_mask(None, 3) is None
    assert ml.pair_mask(None, torch.tensor([1, 0])).tolist() == [[True, False]]
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(ml.repad(ml.unpad(x, None), None, torch.zeros_like(x)), x)
    with pytest.raises(ValueError, match="no shape to scatter to"):
        ml.repad(x, None)
