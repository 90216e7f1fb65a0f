"""Caches that the user fills and steps through. The oracle is the stock model on each prompt."""

import copy
import types
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._models import caches
from masked_layers._models.trust import own_masking

from ..families import stepped, tiny
from .test_generating import batched, masked, texts
from .test_hosts import t5

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_own_steps(model, stock, prompts, steps=2, **options):
    wanted = torch.cat([stepped(stock, [x], steps=steps) for x in prompts])
    assert_close(stepped(model, prompts, steps=steps, **options), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_returned_cache_counts_the_columns_of_each_batch(family, alone):
    stock = tiny(family)
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask", alone=alone)
    for lengths, more in (([4, 4], 0), ([11, 3], 0), ([3, 3], 2), ([8, 2], 5)):
        assert_own_steps(model, stock, texts(lengths), more=more)
    cache = model(**batched(texts([9, 2]))).past_key_values
    assert int(copy.deepcopy(cache).get_seq_length()) == 9
    assert ml.explain_masking(model).route == ("loop" if alone else "graph")


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_cache_of_ones_own_and_no_positions(family, kind):
    stock = tiny(family)
    is_static = kind == "static"
    cache = (
        transformers.StaticCache(stock.config, 16)
        if is_static
        else transformers.DynamicCache(config=stock.config)
    )
    assert_own_steps(masked(stock), stock, texts([9, 2, 5]), cache=cache)


def test_a_padded_chunk_after_a_prompt_without_padding():
    (start,), chunks = texts([5]), texts([6, 1, 3])
    ids, mask = batched(chunks).values()

    def continued(model):
        first = start.expand(3, -1)
        cache = model(first, attention_mask=torch.ones_like(first)).past_key_values
        return model(ids, F.pad(mask, (5, 0), value=1), past_key_values=cache).logits[mask == 1]

    stock = tiny("llama")
    wanted = [stock(torch.cat([start, x])[None]).logits[0, 5:] for x in chunks]
    assert_close(continued(masked(stock)), torch.cat(wanted), atol=1e-3, rtol=1e-3)
    with pytest.raises(RuntimeError, match="cannot vouch for a step"):
        continued(masked(tiny("lfm2")))


def test_steps_are_refused_once_a_window_reaches_the_padding():
    stock = tiny("gpt_neo", window_size=24)
    model, prompts = masked(stock), texts([6, 2])
    assert_own_steps(model, stock, prompts, steps=8, side="right")
    with pytest.raises(RuntimeError, match="cannot vouch for a step"):
        stepped(model, prompts, "right", steps=24)


def test_a_model_whose_steps_alone_count_the_padding_is_refused():
    with pytest.raises(RuntimeError, match="cannot vouch for a step"):
        stepped(masked(tiny("git")), texts([7, 2]))


@pytest.mark.parametrize("how", ["training", "compiled"])
def test_steps_of_a_model_that_is(how):
    if how == "compiled" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot compile the stock model")
    stock = tiny("mistral", num_hidden_layers=1).train(how == "training")
    torch.compiler.reset()
    model = masked(stock) if how == "training" else torch.compile(masked(stock), backend="eager")
    with torch.set_grad_enabled(how == "training"):
        assert_own_steps(model, stock, texts([9, 2]), steps=1)


@pytest.mark.parametrize(("family", "is_taken"), [("gemma2", True), ("axk2", False)])
def test_generate_continues_from_a_returned_cache_only_if_that_is_the_models_own(family, is_taken):
    if not (is_taken or hasattr(transformers.cache_utils, "DynamicCompressedLayer")):
        pytest.skip("this transformers lays each cache out by column")
    stock, prompts = tiny(family), texts([11, 4])
    model, (ids, mask) = masked(stock), batched(prompts).values()
    cache = copy.deepcopy(model(ids[:, :-1], mask[:, :-1]).past_key_values)
    with nullcontext() if is_taken else pytest.raises(RuntimeError, match="cache out otherwise"):
        found = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=3)
        wanted = [stock.generate(x[None], max_new_tokens=3)[:, -3:] for x in prompts]
        assert torch.equal(found[:, -3:], torch.cat(wanted))


def test_a_mask_that_was_prepared_for_attention_is_refused_by_name():
    model = tiny("gemma2")
    ml.mask_model(model.model, "attention_mask")
    with pytest.raises(RuntimeError, match="prepared for the attention layers.*whole model"):
        model.generate(**batched(texts()), max_new_tokens=2, cache_implementation="static")


def test_probes_are_few_and_a_change_of_the_model_renews_them(monkeypatch):
    lengths, probe = [], own_masking.probe
    monkeypatch.setattr(own_masking, "probe", lambda *a: lengths.append(a[-1]) or probe(*a))
    monkeypatch.setattr(caches, "_AHEAD", 2)
    model, prompts = masked(tiny("llama", num_hidden_layers=1)), texts([4, 2])
    stepped(model, prompts, steps=20)
    assert lengths == [7, 14, 28]
    model.model.layers[0].self_attn.scaling *= 2
    stepped(model, prompts, steps=1)
    assert lengths[3:] == [7]


def test_steps_of_a_decoder_after_a_padded_source():
    stock, sources = t5().eval(), texts([7, 2], 15)
    model, given = masked(stock), batched(sources, "right")
    targets = torch.tensor([[0, 4], [0, 9]])
    first = model(**given, decoder_input_ids=targets[:, :1])
    found = model(
        attention_mask=given["attention_mask"],
        encoder_outputs=(first.encoder_last_hidden_state,),
        decoder_input_ids=targets[:, 1:],
        past_key_values=first.past_key_values,
    )
    pairs = zip(sources, targets, strict=True)
    wanted = [stock(x[None], decoder_input_ids=y[None]).logits[:, 1:] for x, y in pairs]
    assert_close(found.logits, torch.cat(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: types.SimpleNamespace(length=n)])
def test_no_symbolic_length_leaves_a_capture(wrap):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x), wrap(x.shape[1])

    model = ml.mask_model(Counting(2, 2), {"mask": {"x": 1}})
    for lengths in ([5, 3], [7, 2]):
        _, found = model(torch.ones(2, lengths[0], 2), mask=ml.lengths_to_mask(lengths))
        assert found == wrap(lengths)
    assert "returns a Python number" in ml.explain_masking(model).reason
