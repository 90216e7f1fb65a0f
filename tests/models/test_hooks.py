"""Hooks and kept tensors under mask_model. A hook that only looks sees the padded batch once."""

import copy
import queue

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.integrations import neftune

import masked_layers as ml

from ..architectures import SIZES
from ..as_alone import route_of
from ..one_by_one import PACKINGS, packing, pad

X = {"mask": {"x": 1}}


class Net(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.first, self.mix, self.last = (
            nn.Linear(3, 4),
            nn.Conv1d(4, 4, 3, padding=1),
            nn.Linear(4, 2),
        )
        self.is_checkpointed = is_checkpointed

    def body(self, h):
        return h + self.mix(h.mT).mT.tanh()

    def forward(self, x):
        h = self.first(x)
        h = checkpoint(self.body, h, use_reentrant=False) if self.is_checkpointed else self.body(h)
        return self.last(h - h.mean(1, True) * 0.5)


def sequences(lengths=(6, 2, 0, 4)):
    return [torch.randn(1, n, 3).double() for n in lengths]


def assert_as_alone(model, stock, samples, side="right", route="graph"):
    x, mask = pad(samples, [1], side)
    found, wanted = (
        model(x, mask=mask)[mask],
        torch.cat([stock(own)[0] for own in samples if own.numel()]),
    )
    pairs = ((found, model), (wanted, stock))
    assert_close(
        *[(y, torch.autograd.grad(y.sin().sum(), [*own.parameters()])) for y, own in pairs]
    )
    assert route_of(model) == route, ml.explain_masking(model)
    return mask


def drained(items):
    return [items.get() for _ in range(items.qsize())]


@pytest.mark.parametrize("side", ["right", "left", "both"])
@pytest.mark.parametrize("way", PACKINGS)
def test_a_hook_that_looks_sees_the_padded_batch_once_for_each_call(way, side):
    stock, seen = Net().double(), queue.SimpleQueue()  # whose contents nothing could put back
    model = ml.mask_model(copy.deepcopy(stock), X)
    model.mix.register_forward_pre_hook(lambda _, args: seen.put(args[0].detach().mT))
    model.first.register_forward_hook(lambda _, __, y: seen.put(y.detach()))
    for samples in (sequences(), sequences((3, 5))):
        with packing(way):
            mask = assert_as_alone(model, stock, samples, side)
        wanted = torch.cat([stock.first(x[0]) for x in samples])
        assert_close([y[mask] for y in drained(seen)], [wanted, wanted])


def test_hooks_see_the_gradients_of_the_padded_batch_once():
    stock, seen, samples = Net().double(), queue.SimpleQueue(), sequences()
    model = ml.mask_model(copy.deepcopy(stock), X)
    for own in (model, stock):
        own.mix.register_full_backward_hook(lambda _, inputs, __: seen.put(inputs[0].mT))
        own.last.register_forward_hook(lambda _, __, y: y.register_hook(seen.put) and None)
    model.first.weight.register_hook(seen.put)
    for x in filter(torch.numel, samples):
        stock(x).sin().sum().backward()
    wanted, (x, mask) = [y[0] for y in drained(seen)], pad(samples, [1], "left")
    model(x, mask=mask)[mask].sin().sum().backward()
    of_the_output, of_the_input, of_the_weight = drained(seen)
    assert_close(of_the_output[mask], torch.cat(wanted[::2]))
    assert_close(of_the_input[mask], torch.cat(wanted[1::2]))
    assert_close(of_the_weight, stock.first.weight.grad)
    assert route_of(model) == "graph"


ACTING = {
    "returns": lambda _, __, y: y - y.mean(2, True),
    "writes": lambda _, __, y: {}.get(y.sub_(y.mean(2, True)).sum().item()),
    "shortens": lambda _, __, y: y[..., :1],
}


@pytest.mark.parametrize("name", ACTING)
def test_a_hook_that_changes_a_value_is_part_of_the_model(name):
    stock, seen = Net().double(), queue.SimpleQueue()
    stock.mix.register_forward_hook(ACTING[name])
    model = ml.mask_model(copy.deepcopy(stock), X)
    for layer in (model.first, model.last):
        layer.register_forward_hook(lambda _, __, y: seen.put(y.shape))
    route = "loop" if name == "writes" else "graph"
    assert_as_alone(model, stock, sequences(), route=route)
    drained(seen)
    assert_as_alone(model, stock, sequences(), "left", route=route)
    assert route == "loop" or drained(seen) == [(4, 8, 4), (4, 8, 2)]


def test_a_hook_that_begins_to_act_later():
    stock, steering = Net().double(), {}
    stock.first.register_forward_hook(lambda _, __, y: y * y.shape[1] if steering else None)
    model = ml.mask_model(copy.deepcopy(stock), X)
    for is_on in (False, True, False, True):
        steering.update(on=True) if is_on else steering.clear()
        assert_as_alone(model, stock, sequences())


class Features(nn.Module):
    """Its own hook hands it a layer's output."""

    def __init__(self):
        super().__init__()
        self.net, self.found = Net(), None
        self.net.mix.register_forward_hook(self.note)

    def note(self, _, __, y):
        self.found = y

    def forward(self, x):
        return self.net(x) + self.found.mean((1, 2))[:, None, None]


@pytest.mark.parametrize("has_run", [False, True])
def test_a_hook_that_hands_the_model_a_tensor(has_run):
    stock, model = Features().double(), ml.mask_model(Features().double(), X)
    model.load_state_dict(stock.state_dict())
    if has_run:
        model(torch.randn(1, 5, 3).double())
    for _ in range(3):
        assert_as_alone(model, stock, sequences())


def test_a_hook_in_a_checkpointed_function():
    stock, seen = Net(is_checkpointed=True).double(), queue.SimpleQueue()
    model = ml.mask_model(copy.deepcopy(stock), X)
    model.mix.register_forward_pre_hook(lambda _, args: seen.put(args[0].shape))
    assert_as_alone(model, stock, sequences())
    assert drained(seen) == [(4, 4, 8)] * 2  # and again in backward, as without us


def test_a_counting_hook_on_the_root_causes_no_capture():
    model, calls = ml.mask_model(Net().double(), X), [0]
    model.register_forward_hook(lambda *_: calls.__setitem__(0, calls[0] + 1))
    for _ in range(3):
        model(*pad(sequences(), [1]))
    assert (calls, ml.explain_masking(model).graphs) == ([3], 1)


def llama(**options):
    config = transformers.LlamaConfig(**SIZES, vocab_size=20, use_cache=False, **options)
    return transformers.LlamaForCausalLM(config)


def test_neftune_scales_its_noise_by_each_samples_length():
    model = ml.mask_model(llama().train(), "attention_mask")
    neftune.activate_neftune(model, 5.0)
    ids, mask = ml.pad_sequences([torch.randint(20, [n]) for n in (64, 4)])
    noisy = model(ids, mask.long(), output_hidden_states=True).hidden_states[0]
    noise = (noisy - model.model.embed_tokens.weight[ids]).detach()
    for own, kept in zip(noise, mask, strict=True):
        assert 0.9 < own[kept].abs().max() * (kept.sum() * 16) ** 0.5 / 5 <= 1.001
    assert route_of(model) == "graph", ml.explain_masking(model)


@pytest.mark.parametrize("forces_the_loop", [False, True])
def test_weights_that_accelerate_offloads(forces_the_loop, request):
    forces_the_loop and request.getfixturevalue("no_graphs")
    stock = llama().eval()
    model = ml.mask_model(accelerate.cpu_offload(copy.deepcopy(stock), "cpu"), "attention_mask")
    for lengths in ((7, 3), (2, 9, 4)):
        texts = [torch.randint(20, [n]) for n in lengths]
        ids, mask = ml.pad_sequences(texts, padding_side="left")
        with torch.no_grad():
            found, wanted = (
                model(ids, mask.long()).logits,
                [stock(x[None]).logits[0] for x in texts],
            )
        assert_close(found[mask], torch.cat(wanted))
        assert all(weight.is_meta for weight in model.parameters())
    told = ml.explain_masking(model)
    assert (told.route, told.graphs) == (("loop", 0) if forces_the_loop else ("graph", 1)), told


class Keeping(Net):
    def forward(self, x):
        h = self.first(x)
        self.weights = (h @ h.mT).softmax(2)
        self.kept = {"penalty": h.square().mean(), "decay": self.first.weight.abs().sum()}
        return self.last(self.weights @ h)


@pytest.mark.parametrize("route", ["graph", "loop"])
def test_a_tensor_that_the_model_keeps_is_the_batchs(route, request):
    route == "loop" and request.getfixturevalue("no_graphs")
    stock = Keeping().double()
    model = ml.mask_model(copy.deepcopy(stock), X)
    for lengths in ((6, 2, 4), (3, 5), (4, 4, 1), (5, 2)):
        samples = sequences(lengths)
        model(*pad(samples, [1], more=0))
        penalty = stock.first(torch.cat(samples, 1)).square().mean()
        assert_close(model.kept, {"penalty": penalty, "decay": stock.first.weight.abs().sum()})
        pairs = ((model.kept["penalty"], model), (penalty, stock))
        assert_close(*[torch.autograd.grad(y, own.first.weight) for y, own in pairs])
        stock(samples[-1])
        assert_close(model.weights[-1:, : lengths[-1], : lengths[-1]], stock.weights)
        assert route_of(model) == route or 1 in lengths, ml.explain_masking(model)


def test_the_loop_finds_a_tensor_that_is_only_kept_later(no_graphs):
    class Later(Net):
        is_warm = False

        def forward(self, x):
            y = super().forward(x)
            if self.is_warm:
                self.penalty = y.square().mean()
            return y

    model, samples = ml.mask_model(Later().double(), X), sequences((6, 2))
    model(*pad(samples, [1]))
    model.is_warm, (x, mask) = True, pad(samples, [1])
    assert_close(model(x, mask)[mask].square().mean(), model.penalty)
