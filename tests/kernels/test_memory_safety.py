"""A kernel reads raw memory, so what it is about to read is checked first."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml


@pytest.mark.parametrize("changed", ["x", "mask"])
@pytest.mark.parametrize(
    "change", [lambda t: t[:1, :2].clone(), torch.Tensor.char], ids=["size", "dtype"]
)
def test_other_data_between_forward_and_backward(changed, change, kernels):
    for is_changed in (False, True):  # the first pass leaves a plan for backward behind
        inputs = {
            "x": torch.randn(64, 4000, requires_grad=True),
            "mask": torch.ones(64, 4000).bool(),
        }
        result = ml.masked_var(**inputs).sum()
        if not is_changed:
            result.backward()
    tensor = inputs[changed]
    new = change(tensor.data)
    tensor.data = new.half() if changed == "x" and new.dtype == torch.int8 else new
    with pytest.raises(RuntimeError, match="another shape, dtype or device"):
        result.backward()


@pytest.mark.parametrize("left", [0, 400])
@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("freed", ["x", "mask"])
def test_a_view_whose_storage_was_resized(left, start, freed, kernels):
    inputs = {"x": torch.ones(64, 4000)[start:], "mask": torch.ones(64, 4000).bool()[start:]}
    ml.masked_mean(**inputs)
    inputs[freed].untyped_storage().resize_(left)
    try:
        with pytest.raises(RuntimeError, match="freed or resized"):
            ml.masked_mean(**inputs)
    finally:
        inputs[freed].untyped_storage().resize_(4 * 64 * 4000)  # or printing it would crash


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_bad_mask_leaves_no_cycle_behind(requires_grad, backend, on_the_cpu):
    x = torch.ones(3, requires_grad=requires_grad)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with pytest.raises(ValueError, match="only 0 and 1"):
            ml.masked_mean(x, torch.full((3,), 2))
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_cached_plan_skips_no_check(kernels):
    x, mask = torch.ones(2, 3), torch.ones(2, 3)
    ml.masked_mean(x, mask, 1, True)
    for options in ((True, True), (1, 1), (1.0, True)):
        with pytest.raises(TypeError, match="dim must be"):
            ml.masked_mean(x, mask, *options)
    assert ml.masked_mean(x, mask, [1], True).tolist() == [[1], [1]]
    assert ml.masked_mean(torch._neg_view(x), mask, 1, True).tolist() == [[-1], [-1]]


def test_a_cached_backward_tells_its_operands_apart(kernels):
    """The first call has one tensor in two places."""
    x, other, mask = torch.ones(3, requires_grad=True), torch.full((3,), 4.0), torch.ones(3)
    ml.masked_mse_loss(x, mask, mask).backward()
    assert_close(torch.autograd.grad(ml.masked_mse_loss(x, other, mask), x)[0], -2 * mask)
