"""Custom kernels and autograd functions cost one step. The stand-ins work as the GPU's ones do."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ...families import VOCABULARY, tiny
from ...one_by_one import packing, pad

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]


@torch.library.custom_op("masked_layers_tests::attend", mutates_args=())
def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).clone()


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return attend(*inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            y = F.scaled_dot_product_attention(*inputs, is_causal=True).transpose(1, 2)
        return torch.autograd.grad(y, inputs, grad)


class Quantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, codes, state):
        ctx.weight = codes * state["scale"]
        return F.linear(x, ctx.weight)

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, None, None


class FewBits(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("codes", (layer.weight.detach() * 20).round().to(torch.int8))

    def forward(self, x):
        return Quantised.apply(x, self.codes, {"scale": 0.05})


@pytest.mark.parametrize("way", [None, "rows", "samples"])
@pytest.mark.parametrize("has_grad", [False, True])
def test_a_llama_with_a_flash_kernel_and_quantised_layers(has_grad, way):
    transformers.AttentionInterface.register(
        "stand_in", lambda _, *x, **__: (Flash.apply(*x[:3]), None)
    )
    stock, texts = tiny("llama"), [torch.randint(3, VOCABULARY, [n]) for n in (9, 2, 5)]
    stock.set_attn_implementation("stand_in")
    for layer in stock.model.layers:
        layer.mlp.up_proj = FewBits(layer.mlp.up_proj)
    model, (ids, mask) = (
        ml.mask_model(copy.deepcopy(stock), "attention_mask"),
        ml.pad_sequences(texts, padding_side="left"),
    )
    with torch.set_grad_enabled(has_grad), packing(way):
        found = model(ids, mask.long(), labels=ids).loss
        wanted = sum(stock(x[None], labels=x[None]).loss * (len(x) - 1) for x in texts) / 13
    assert ml.explain_masking(model).route == "graph", ml.explain_masking(model)
    assert_close(found, wanted)
    if has_grad:
        pairs = (found, model), (wanted, stock)
        assert_close(
            *[torch.autograd.grad(y, [*own.parameters()]) for y, own in pairs], atol=1e-4, rtol=1e-3
        )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


reverse = Reversed.apply


def test_the_gradient_is_the_functions_own_also_on_a_weight():
    layer, samples = nn.Linear(3, 3), [torch.randn(1, n, 3) for n in (4, 2)]

    def run(x):
        return reverse(F.linear(x, reverse(layer.weight), layer.bias)).sin()

    batched, (x, mask) = ml.masked_vmap(run, {"mask": {"x": 1}}, fullgraph=True), pad(samples, [1])
    found, wanted = batched(x, mask=mask)[0].sum(), sum(run(x).sum() for x in samples)
    assert_close(*[torch.autograd.grad(y, [*layer.parameters()]) for y in (found, wanted)])
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_a_shape_that_the_example_has_not_shown_sends_the_sample_to_the_loop():
    y = ml.masked_vmap(lambda x: torch.linalg.qr(x).R.abs().sum(1), {"mask": {"x": 1}})
    for lengths, route in (((9, 8), "graph"), ((9, 2, 7), "loop")):
        samples = [torch.randn(1, n, 3) for n in lengths]
        x, mask = pad(samples, [1])
        assert_close(
            y(x, mask=mask)[0], torch.cat([torch.linalg.qr(x).R.abs().sum(1) for x in samples])
        )
        assert ml.explain_masking(y).route == route


def test_a_function_that_returns_a_loss_is_not_taken_for_each_samples_own_number():
    class Model(nn.Linear):
        def forward(self, x):
            return Summed.apply(super().forward(x))

    model, (x, mask) = Model(3, 3), pad([torch.randn(1, n, 3) for n in (4, 2)], [1])
    with pytest.raises(RuntimeError, match="no rule for Summed"):
        ml.mask_model(model)(x, mask=mask)
