"""The kernels of either back end on random shapes, strides, dtypes and masks."""

import math
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._kernels.triton import launch

from ..functional.test_core import random_layout
from ..operations import gradients

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
MASKS = [torch.bool] * 6 + [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]
# On both sides of a vector, a batch of lines, a block of columns and a piece.
SIZES = [1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 100, 257, 1030, 4100, 20000]


def random_inputs(rng, fused, dtype, min_rank=1, leading=False):
    """x with NaN where excluded, a mask, and weights or None, each in a random layout."""
    shape = [10**6]
    while math.prod(shape) > fused.affordable_entries():
        shape = rng.choices(SIZES, k=rng.randint(min_rank, 4))

    def broadcastable():
        sizes = [size if rng.random() < 0.7 else 1 for size in shape]
        return sizes[: len(shape) - (leading and rng.random() < 0.7)]

    def to_rank(tensor):
        return tensor.reshape(tensor.shape + (1,) * (len(shape) - tensor.ndim))

    mask = torch.rand(broadcastable()) < rng.choice([0.02, 0.5, 0.5, 0.9, 1])
    x = (torch.randn(shape) + 1).to(dtype).masked_fill(~to_rank(mask), math.nan)
    weights = (torch.rand(broadcastable()) + 0.25).to(rng.choice([dtype, *FLOATS]))
    given = [random_layout(rng, t) for t in (x, mask.to(rng.choice(MASKS)), weights)]
    full = [to_rank(t).expand(shape) for t in (mask, weights.double())]
    if rng.random() < 0.5:
        given[2], full[1] = None, torch.ones_like(full[1])
    return given, full


def assert_rounded_once(result, wanted, scale=None):
    """To the precision of the result's dtype, and of float32 or float64 work on the way."""
    if not result.is_floating_point():
        return assert_close(result, wanted)
    work = 1e-11 if result.dtype == torch.float64 else 3e-6
    finite = wanted[wanted.isfinite()]
    scale = scale or max(finite.abs().max().item() if finite.numel() else 0, 1)
    wanted = wanted.to(result.dtype).double()
    assert_close(result.double(), wanted, rtol=torch.finfo(result.dtype).eps, atol=work * scale)


def compare(ours, oracle, x, fused, scale=None):
    """The value and the gradient, against dense float64 formulas."""
    exact = x.double().nan_to_num().requires_grad_()
    wanted = oracle(exact)
    with fused.alone():
        result = ours(x.requires_grad_())
        if result.is_floating_point():
            from_above = torch.randn_like(result) * result.isfinite()
            (grad,) = torch.autograd.grad(result, x, from_above)
    assert_rounded_once(result, wanted.detach())
    if result.is_floating_point():
        (slope,) = torch.autograd.grad(wanted, exact, from_above.double())
        assert_rounded_once(grad, slope, scale)


def ratio(top, bottom):
    return top / bottom.where(bottom > 1e-9, math.inf)


def dense_mean(x, w, axes):
    return ratio((x * w).sum(axes, True), w.sum(axes, True))


def dense_var(x, w, axes):
    total = w.sum(axes, True)
    squares = ((x - dense_mean(x, w, axes)).square() * w).sum(axes, True)
    return ratio(squares, total - ratio(w.square().sum(axes, True), total))


def dense_std(x, w, axes):
    var = dense_var(x, w, axes)
    return var.where(var > 0, 1).sqrt() * (var > 0)


def hidden(x, w, axes):
    """-inf where excluded, and 0 throughout an empty slice."""
    return x.where(w > 0, torch.where(w.sum(axes, True) > 0, -math.inf, 0.0))


def dense_logsumexp(x, w, axes):
    return hidden(x, w, axes).logsumexp(axes, True).where(w.sum(axes, True) > 0, -math.inf)


def dense_log_softmax(x, w, axes):
    return (x - hidden(x, w, axes).logsumexp(axes, True)).where(w > 0, -math.inf)


def dense_argmax(x, w, axes):
    return hidden(x, w, axes).argmax(axes[0], True).where(w.sum(axes, True) > 0, -1)


def dense_norm(x, w, axes):
    squares = (x * w).square().sum(axes, True)
    return squares.where(squares > 0, 1).sqrt() * (squares > 0)


# The oracle takes weights that are 0 where excluded. Then: the options, and whether it is weighted.
ALONG_AXES = {
    "sum": (lambda x, w, a: (x * w).sum(a, True), {"keepdim": True}, True),
    "mean": (dense_mean, {"keepdim": True, "eps": 0}, True),
    "var": (dense_var, {"keepdim": True}, True),
    "std": (dense_std, {"keepdim": True}, True),
    "center": (lambda x, w, a: (x - dense_mean(x, w, a)) * (w > 0), {}, True),
    "standardize": (
        lambda x, w, a: (x - dense_mean(x, w, a)) * (dense_var(x, w, a) + 0.1).rsqrt() * (w > 0),
        {"eps": 0.1},
        True,
    ),
    "amax": (lambda x, w, a: hidden(x, w, a).amax(a, True), {"keepdim": True}, False),
    "amin": (lambda x, w, a: -hidden(-x, w, a).amax(a, True), {"keepdim": True}, False),
    "argmax": (dense_argmax, {"keepdim": True}, False),
    "logsumexp": (dense_logsumexp, {"keepdim": True}, False),
    "softmax": (lambda x, w, a: dense_log_softmax(x, w, a).exp(), {}, False),
    "log_softmax": (dense_log_softmax, {}, False),
    "norm": (dense_norm, {"keepdim": True}, False),
}


@pytest.mark.parametrize("name", ALONG_AXES)
@pytest.mark.parametrize("seed", range(24))
def test_reductions_of_random_tensors(name, seed, fused, threads):
    rng, dtype = random.Random(f"{name}{seed}"), FLOATS[seed % 4]
    oracle, options, is_weighted = ALONG_AXES[name]
    (x, mask, weights), (included, full) = random_inputs(rng, fused, dtype)
    axes = sorted(rng.sample(range(x.ndim), 1 if name == "argmax" else rng.randint(1, x.ndim)))
    options = {**options, "weights": weights} if is_weighted else options
    w = included * (full if is_weighted else torch.ones_like(full))
    threads(rng.randint(1, 3))
    # As in torch, a softmax's gradient comes from its rounded result.
    scale = 3e6 * torch.finfo(dtype).eps if "softmax" in name and dtype.itemsize == 2 else None
    compare(
        lambda x: getattr(ml, f"masked_{name}")(x, mask, axes, **options),
        lambda x: oracle(x, w, axes),
        x,
        fused,
        scale,
    )


def dense_hold(x, included, axis):
    latest = torch.arange(x.shape[axis]).where(included.movedim(axis, -1), -1).cummax(-1).values
    return (x.movedim(axis, -1).gather(-1, latest.clamp_min(0)) * (latest >= 0)).movedim(-1, axis)


def dense_discounted(x, included, axis):
    powers = 0.999 ** included.double().cumsum(axis)
    return (x * included / powers).cumsum(axis) * powers * included


@pytest.mark.parametrize("seed", range(40))
def test_ordered_operations_of_random_tensors(seed, fused, threads):
    rng = random.Random(seed)
    (x, mask, _), (included, _) = random_inputs(rng, fused, FLOATS[seed % 4])
    axis, reverse, k = rng.randrange(x.ndim), rng.random() < 0.5, rng.choice([1, 2, 9, 300])
    threads(rng.randint(1, 3))

    def turned(tensor):
        return tensor.flip(axis) if reverse else tensor

    for ours, oracle in (
        (lambda x: ml.fill_forward(x, mask, axis, reverse=reverse), dense_hold),
        (
            lambda x: ml.masked_cumsum(x, mask, axis, discount=0.999, reverse=reverse),
            dense_discounted,
        ),
    ):
        compare(ours, lambda x, f=oracle: turned(f(turned(x), turned(included), axis)), x, fused)
    compare(
        lambda x: ml.masked_prod(x, mask, axis),
        lambda x: x.where(included, 1).prod(axis),
        (x.detach().float() - 1).div(300).exp().to(x.dtype),
        fused,
    )
    ordered, order = (
        x.detach().where(included, -math.inf).sort(stable=True, dim=axis, descending=True)
    )
    wanted = order.where(ordered > -math.inf, -1).movedim(axis, -1)
    with fused.alone():
        found = ml.masked_topk(x, mask, k, axis)[1].movedim(axis, -1)
    assert torch.equal(found, F.pad(wanted, (0, k - wanted.shape[-1]), value=-1))


def dense_edge(x, w, axes, pick):
    places = torch.arange(1, x.shape[-2] + 1)[:, None] * (w > 0)
    return (x * ((w > 0) & (places == pick(places)))).sum(axes, True)


POOLS = {
    "mean": dense_mean,
    "sum": ALONG_AXES["sum"][0],
    "std": dense_std,
    "mean_sqrt_len": lambda x, w, a: dense_mean(x, w, a) * w.sum(a, True).sqrt(),
    "position_weighted": lambda x, w, a: dense_mean(x, w * (w > 0).cumsum(-2), a),
    "max": ALONG_AXES["amax"][0],
    "first": lambda *a: dense_edge(*a, lambda p: p.where(p > 0, 10**6).amin(-2, True)),
    "last": lambda *a: dense_edge(*a, lambda p: p.amax(-2, True)),
}


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize("segments", [None, 1, 5])
@pytest.mark.parametrize("seed", range(8))
def test_pooling_of_random_tensors(mode, segments, seed, fused, threads):
    rng = random.Random(f"{mode}{segments}{seed}")
    is_edge = mode in ("first", "last")
    while True:
        (x, mask, weights), (included, full) = random_inputs(rng, fused, FLOATS[seed % 4], 2, True)
        if not is_edge or mask.ndim < x.ndim:
            break
    if is_edge or mode == "max":
        weights, full = None, torch.ones_like(full)
    index = random_layout(rng, torch.randint(segments or 1, x.shape[:-1]))
    threads(rng.randint(1, 3))

    def ours(x):
        if segments is None:
            return ml.masked_pool(x, mask, mode, weights=weights).unsqueeze(-2)
        garbled = index.where(included.any(-1), -7)
        return ml.masked_segment_pool(x, mask, garbled, segments, mode, weights=weights)

    def oracle(x):
        each = [included * full * (index == s)[..., None] for s in range(segments or 1)]
        return torch.cat([POOLS[mode](x, w, [-2]) for w in each], -2)

    compare(ours, oracle, x, fused)


@pytest.mark.parametrize(
    ("ours", "twin"),
    [
        (ml.masked_mse_loss, F.mse_loss),
        (ml.masked_l1_loss, F.l1_loss),
        (ml.masked_huber_loss, F.huber_loss),
        (ml.masked_binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits),
    ],
)
@pytest.mark.parametrize("seed", range(12))
def test_losses_of_random_tensors(ours, twin, seed, fused, threads):
    rng = random.Random(f"{ours.__name__}{seed}")
    (x, mask, weights), (included, full) = random_inputs(rng, fused, FLOATS[seed % 4], leading=True)
    target = random_layout(rng, torch.rand(x.shape).to(rng.choice([x.dtype, torch.float32])))
    reduction, w = rng.choice(["mean", "none"]), included * full
    threads(rng.randint(1, 3))

    def oracle(x):
        losses = twin(x, target.double(), reduction="none") * w
        return losses if reduction == "none" else ratio(losses.sum(), w.sum())

    options = {"weights": weights, "reduction": reduction}
    compare(lambda x: ours(x, target, mask, **options), oracle, x, fused)


@pytest.mark.parametrize("seed", range(16))
def test_cross_entropy_and_filling_of_random_tensors(seed, fused):
    rng = random.Random(seed)
    (x, *_), _ = random_inputs(rng, fused, FLOATS[seed % 4], 2)
    mask = torch.rand(x.shape[:-1]) < 0.6
    x = random_layout(rng, x.nan_to_num().masked_fill(~mask[..., None], math.nan))
    labels = torch.randint(x.shape[-1], mask.shape)
    compare(
        lambda x: ml.masked_cross_entropy(x, labels.where(mask, -3), mask, reduction="none"),
        lambda x: -x.log_softmax(-1).gather(-1, labels[..., None])[..., 0] * mask,
        x,
        fused,
    )
    compare(lambda x: ml.fill_padding(x, mask, 3), lambda x: x.where(mask[..., None], 3), x, fused)


@pytest.mark.parametrize("seed", range(16))
def test_learned_weights_of_random_tensors(seed, fused):
    rng = random.Random(seed)
    (x, mask, _), (included, _) = random_inputs(rng, fused, FLOATS[seed % 2])
    weights = (torch.rand([rng.choice([1, size]) for size in x.shape]) + 0.25).to(x.dtype)
    axes = sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    compare(
        lambda weights: ml.masked_mean(x, mask, axes, weights=weights, eps=0),
        lambda weights: dense_mean(x.double().nan_to_num(), weights * included, axes).squeeze(axes),
        weights,
        fused,
    )


@pytest.mark.parametrize("kind", ["batch", "eval", "group"])
@pytest.mark.parametrize("shape", [(3, 6, 5000), (40, 34, 3), (2, 4, 19, 21), (5000, 18)], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_norms_at_larger_sizes(kind, shape, channels_last, fused, threads):
    threads(2)
    shape = [min(size, 100) for size in shape] if launch.is_interpreted() else shape
    channels, length = shape[1], shape[-1] if len(shape) > 2 else 0
    ours = ml.MaskedGroupNorm(2, channels) if kind == "group" else ml.MaskedBatchNorm(channels)
    torch.nn.init.normal_(ours.train(kind != "eval").weight)
    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    x = (x if channels_last else x.contiguous()).requires_grad_()
    mask = torch.ones_like(x[:, 0], dtype=torch.bool)
    inside = (..., slice(length - 1 if length else None))
    mask[..., length - 1 :] = not length
    parameters = [p.double() for p in ours.parameters()]
    if kind == "group":
        wanted = F.group_norm(x[inside].double(), 2, *parameters)
    else:
        running = ours.running_mean.double(), ours.running_var.double()
        wanted = F.batch_norm(x[inside].double(), *running, *parameters, kind == "batch")
    with fused.alone():
        result = ours(x, mask)[inside]
        grads = gradients(result, x, *ours.parameters())
    assert_rounded_once(result, wanted)
    for grad, slope in zip(grads, gradients(wanted, x, *ours.parameters()), strict=True):
        assert_rounded_once(grad, slope.double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value_is_read_and_rounded_as_in_torch(dtype, fused):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    assert_close(ml.fill_padding(every, torch.ones(1)), every, rtol=0, atol=0, equal_nan=True)
    for other in (every.roll(1), every[torch.randperm(len(every))]):  # ties, and anything
        pairs = torch.stack([every, other])
        wanted = pairs.double().mean(0).float().to(dtype)
        assert_close(ml.masked_pool(pairs, torch.ones(2)), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -120), (torch.float64, -760)])
def test_exp_and_log_over_their_whole_range(dtype, lowest, kernels):
    x = F.pad(torch.linspace(lowest, 0, 20001, dtype=dtype)[:, None], (1, 0))
    info, everything = torch.finfo(dtype), torch.ones(1)
    close = {"rtol": 4 * info.eps, "atol": 2 * info.tiny * info.eps}
    assert_close(ml.masked_softmax(x, everything), x.double().softmax(1).to(dtype), **close)
    losses = ml.masked_binary_cross_entropy_with_logits(x, x * 0, everything, reduction="none")
    assert_close(losses, x.double().exp().log1p().to(dtype), **close)
