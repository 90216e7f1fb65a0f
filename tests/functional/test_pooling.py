"""What is particular to pooling and segment pooling."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import masked_layers as ml

from ..operations import POOLS, batch, empty_pool, gradients


@pytest.mark.parametrize("mode", POOLS)
def test_any_number_of_leading_axes(mode):
    x, mask, _ = batch()
    wanted = torch.stack([POOLS[mode](x[i, mask[i]], x.new_ones(mask[i].sum(), 1)) for i in (1, 2)])
    assert_close(ml.masked_pool(x[1], mask[1], mode), wanted[0])
    heads = x[1:3, None].expand(2, 3, -1, -1)
    assert_close(ml.masked_pool(heads, mask[1:3, None], mode), wanted[:, None].expand(2, 3, -1))


def test_a_square_input_is_lined_up_from_the_left():
    x, mask = torch.randn(3, 3, 3), ml.lengths_to_mask([1, 2, 3])
    assert_close(ml.masked_pool(x, mask), torch.stack([x[i, : i + 1].mean(0) for i in range(3)]))


def test_a_mode_that_would_ignore_weights_refuses_them():
    with pytest.raises(ValueError, match="got mode 'max'"):
        ml.masked_pool(*batch()[:2], ["mean", "max"], weights=batch(weighted=True)[2])


def test_modes_concatenate_under_autocast():
    x, mask, _ = batch(dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        result = ml.masked_pool(x, mask, ("first", "last"))
    assert_close(result[0], torch.cat([x[0, 0], x[0, 3]]))


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize("seed", range(5))
def test_segments_in_any_order_with_ties(mode, seed, backend):
    torch.manual_seed(seed)
    x = torch.randint(-1, 2, (2, 2, 15, 3)).double()
    x = (x + torch.rand_like(x) if mode == "std" else x).requires_grad_()
    mask, index = torch.rand(2, 2, 15) < 0.7, torch.randint(4, (2, 1, 15), dtype=torch.int32)
    wanted = x.new_full((2, 2, 5, 3), empty_pool(mode))
    for a, b, segment in torch.cartesian_prod(*map(torch.arange, (2, 2, 4))).tolist():
        members = x[a, b, mask[a, b] & (index[a, 0] == segment)]
        if len(members):
            wanted[a, b, segment] = POOLS[mode](members, x.new_ones(len(members), 1))
    result = ml.masked_segment_pool(x, mask, index, 5, mode)
    assert_close((result, gradients(result, x)), (wanted, gradients(wanted, x)))


@pytest.mark.parametrize("index", [-1, 2])
def test_an_included_index_out_of_range_is_an_error(index):
    arguments = torch.ones(2, 1, 1), torch.ones(2, 1), torch.tensor([[index], [0]])
    with pytest.raises(ValueError, match=f"got {index} with num_segments=2"):
        ml.masked_segment_pool(*arguments, 2)
    with pytest.raises(RuntimeError, match="out of bounds"):  # where values cannot be read
        torch.vmap(lambda *sample: ml.masked_segment_pool(*sample, 2))(*arguments)


def test_segment_max_keeps_an_included_minus_infinity():
    x = torch.tensor([[-math.inf], [5.0]], requires_grad=True)
    result = ml.masked_segment_pool(x, torch.tensor([1, 0]), torch.tensor([0, 0]), 1, "max")
    assert result == -math.inf
    assert torch.autograd.grad(result, x)[0].tolist() == [[1], [0]]


@pytest.mark.parametrize("transform", [lambda f: f, torch.vmap], ids=["eager", "vmap"])
def test_a_long_segment_beside_many_empty_ones_does_not_drift(transform):
    x, index = torch.full((1, 2**20, 1), 0.1), torch.full((1, 2**20), 900)
    pool = transform(lambda x, index: ml.masked_segment_pool(x, index > 0, index, 1000))
    assert_close(pool(x, index)[0, 900], x[0, 0], rtol=2e-6, atol=0)


@pytest.mark.parametrize("mode", POOLS)
def test_segment_memory_is_linear(mode):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(2000, 2)
    with Sizes():
        ml.masked_segment_pool(x, torch.ones(2000), torch.arange(2000) // 2, 1000, mode)
    assert len(x) <= max(sizes) < 2 * x.numel()
