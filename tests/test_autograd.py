"""Every operation is an ordinary citizen of the autograd graph."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import masked_layers as ml

from .operations import batch, expected, gradients
from .test_rules import is_differentiable, over, with_and_without_weights


def finite_sum(result):
    return result.where(result.isfinite(), 0).sin().sum()


@with_and_without_weights(is_differentiable)
def test_hooks_run_once_under_create_graph(operation, weighted):
    def grads(function):
        x, mask, weights = batch(weighted=weighted)
        leaves = [t.requires_grad_() for t in (x, weights) if t is not None]
        hidden = [leaf.clone() for leaf in leaves]
        for tensor in hidden:
            tensor.register_hook(torch.neg)
            tensor.retain_grad()
        loss = finite_sum(function(hidden[0], mask, hidden[1] if weighted else None))
        return torch.autograd.grad(loss, leaves, create_graph=True), [t.grad for t in hidden]

    assert_close(grads(operation.build()), grads(lambda *inputs: expected(operation, *inputs)))


@over(is_differentiable)
def test_nothing_outlives_backward(operation):
    def tensors():
        return {id(thing) for thing in gc.get_objects(0) if type(thing) is torch.Tensor}

    x, mask, _ = batch()
    bound, hidden = operation.build(), x.requires_grad_().clone()
    storage = weakref.ref(hidden.untyped_storage())
    gc.disable()  # so that all that is made from here on stays in the youngest generation
    try:
        before = tensors()
        loss = finite_sum(bound(hidden, mask))
        torch.autograd.grad(loss, [x, *bound.parameters()])
        del hidden
        assert tensors() - before <= {id(loss)}
    finally:
        gc.enable()
    assert storage() is None


@over(is_differentiable)
@pytest.mark.parametrize(
    "context",
    [lambda: FlopCounterMode(display=False), lambda: ml.use_kernels(cpu=False)],
    ids=["dispatch_mode", "kernels_off"],
)
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_checkpoint_may_be_recomputed_in_another_context(operation, context, during):
    x, mask, _ = batch()
    bound = operation.build()

    def forward():
        return checkpoint(bound, x.requires_grad_(), mask, use_reentrant=False)

    if during == "forward":
        with context():
            result = forward()
        found = gradients(result, x)
    else:
        result = forward()
        with context():
            result.backward(torch.zeros_like(result), retain_graph=True)
        found = gradients(result, x)
    assert_close(found, gradients(expected(operation, x, mask), x))


def test_a_mask_that_requires_grad_puts_nothing_on_the_graph(backend):
    assert not ml.masked_mean(torch.ones(3), torch.ones(3, requires_grad=True)).requires_grad


def test_one_tensor_as_values_and_weights_under_create_graph(backend):
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    result, wanted = ml.masked_sum(x, torch.ones(2), weights=x), x.square().sum()
    assert_close(*(torch.autograd.grad(y, x, create_graph=True) for y in (result, wanted)))
