"""With the CPU kernels, a sample's sum, mean and variance do not move by a single bit.

The values cancel, so that any change in the order of a sum shows, even in a wide accumulator.
"""

import math

import pytest
import torch
from torch.nn import functional as F

import masked_layers as ml

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
WEIGHTED = pytest.mark.parametrize("weighted", [False, True])


def cancelling(length, *rest, dtype, weighted):
    """Values over many orders of magnitude whose large ones add up to 0, and their weights."""
    large = torch.randn(length // 3, *rest) * 10 ** (15 * torch.rand(length // 3, *rest))
    large = large.double() ** (5 if dtype == torch.float64 else 1)
    x = torch.cat([large, -large, torch.randn(length - 2 * len(large), *rest)])
    weights = torch.rand(length)
    weights[len(large) : 2 * len(large)] = weights[: len(large)]
    order = torch.randperm(length)
    return x[order].to(dtype), weights[order] if weighted else None


def placed(values, mask):
    """A batch with `values` at the included positions of its second sample."""
    if values is None:
        return None
    batch = torch.rand(mask.shape + values.shape[1:]).to(values.dtype)
    batch[~mask] = math.nan
    batch[1, mask[1]] = values
    return batch


def masks(length, extra, anywhere):
    """Batches of three, whose second sample has `length` positions."""
    places = [torch.arange(length)]
    if anywhere:
        places += [places[0] + extra, torch.randperm(length + extra)[:length]]
    for chosen in places:
        mask = torch.rand(3, length + extra) < 0.7
        mask[1] = False
        mask[1, chosen] = True
        yield mask


@DTYPES
@WEIGHTED
@pytest.mark.parametrize("length", [3, 45, 9000])
@pytest.mark.parametrize(("channels", "first"), [(1, False), (3, False), (20, False), (9, True)])
def test_pooling(dtype, weighted, length, channels, first, kernels, threads):
    def pool(x, mask, weights):
        x = x.mT.contiguous().mT if first else x
        return ml.masked_pool(x, mask, ["sum", "mean", "std"], weights=weights)

    x, weights = cancelling(length, channels, dtype=dtype, weighted=weighted)
    threads(1)
    with kernels.alone():
        alone = pool(x, torch.ones(length, dtype=torch.bool), weights)
        for count, mask in enumerate(masks(length, length // 2 + 21, anywhere=True), 1):
            threads(count)
            assert torch.equal(pool(placed(x, mask), mask, placed(weights, mask))[1], alone)
        threads(2)
        assert torch.equal(pool(x, torch.ones(length), weights), alone)


@DTYPES
@WEIGHTED
@pytest.mark.parametrize("length", [2, 3, 45, 40000])
@pytest.mark.parametrize("function", [ml.masked_sum, ml.masked_mean, ml.masked_var])
def test_along_the_last_axis(dtype, weighted, length, function, kernels, threads):
    x, weights = cancelling(length, dtype=dtype, weighted=weighted)
    threads(1)
    alone = function(x, torch.ones(length), weights=weights)
    for count, extra in enumerate([0, 1, 5000], 1):
        threads(count)
        (mask,) = masks(length, extra, anywhere=False)
        assert torch.equal(function(placed(x, mask), mask, weights=placed(weights, mask))[1], alone)


@DTYPES
@pytest.mark.parametrize("channels", [(), (5,)], ids=["entries", "rows"])
@pytest.mark.parametrize("function", [ml.masked_sum, ml.masked_mean, ml.masked_var])
def test_pairs_padded_on_both_axes(dtype, channels, function, kernels, threads):
    def reduce(x, mask):
        return function(x, mask[..., None] if channels else mask, (1, 2))

    x = cancelling(150 * 150, *channels, dtype=dtype, weighted=False)[0].unflatten(0, (1, 150, 150))
    threads(1)
    alone = reduce(x, torch.ones(1, 150, 150))
    threads(3)
    padded = F.pad(x, [0, 0] * len(channels) + [0, 41, 0, 41, 1, 0], value=math.nan)
    assert torch.equal(reduce(padded, ml.pair_mask(ml.lengths_to_mask([0, 150], 191)))[1:], alone)


@DTYPES
@pytest.mark.parametrize("length", [45, 9000])
def test_a_segment_has_the_bits_of_its_pooled_sequence(dtype, length, kernels):
    x, _ = cancelling(length, 6, dtype=dtype, weighted=False)
    *_, mask = masks(length, 500, anywhere=True)
    modes, everything = ["sum", "mean", "std"], torch.ones(1, 1)
    pooled = ml.masked_segment_pool(placed(x, mask).nan_to_num(), everything, mask.long(), 2, modes)
    assert torch.equal(pooled[1, 1], ml.masked_pool(x, torch.ones(length), modes))


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (7, 1), (5, 3), (2, 3, 5)], ids=str)
def test_a_weighted_float64_deviation_under_more_padding(shape, kernels):
    """Padding gives some of these another order of summation, which must not show."""
    x, weights = torch.rand(2, 200, *shape, dtype=torch.float64)
    axes, amounts = list(range(1, x.ndim)), [0, 9] * len(shape)
    x_padded, mask, weights_padded = (F.pad(t, amounts) for t in (x, torch.ones_like(x), weights))
    found = ml.masked_std(x_padded, mask, axes, weights=weights_padded)
    assert torch.equal(found, ml.masked_std(x, None, axes, weights=weights))
