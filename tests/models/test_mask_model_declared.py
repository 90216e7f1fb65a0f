"""What is padded, one pass for each call, and what mask_model and the audit say of themselves."""

import copy
import logging
import re
import warnings

import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from .. import padded_models as models
from ..as_alone import Function, assert_as_alone
from ..ranks import run_ranks

X = torch.tensor([[1.0, 2, 3, 99, 99], [1, 2, 3, 4, 5]])
MASK = ml.lengths_to_mask([3, 5])
BOTH = {"attention_mask": {"input_ids": 1}, "decoder_attention_mask": {"labels": 1}}


def translation(target_lengths=(6, 6)):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, vocab_size=30, decoder_start_token_id=0, use_cache=False
    )
    target_mask = ml.lengths_to_mask(target_lengths, 6)
    inputs = {
        "input_ids": torch.randint(2, 30, (2, 6)),
        "attention_mask": ml.lengths_to_mask([6, 3]).long(),
        "labels": torch.randint(2, 30, (2, 6)).where(target_mask, -100),
    }
    return transformers.T5ForConditionalGeneration(config).eval(), inputs, target_mask.long()


@pytest.mark.parametrize("masks", ["attention_mask", {"attention_mask": {"input_ids": 1}}])
def test_a_decoders_labels_do_not_go_with_the_sources_mask_of_the_same_width(masks):
    model, inputs, _ = translation()
    wanted = model(**inputs).loss
    assert_close(ml.mask_model(model, masks)(**inputs).loss, wanted)


def test_several_masks_in_mask_model_and_the_audit():
    model, inputs, target_mask = translation((2, 6))
    report = ml.audit_padding(model, inputs, "attention_mask", train=False)
    assert report.ok
    assert "{'attention_mask': {'input_ids': 1}}" in str(report)
    inputs["decoder_attention_mask"], wanted = target_mask, model(**inputs).loss
    assert_close(ml.mask_model(model, BOTH, if_unsure="raise")(**inputs).loss, wanted)


class Two(nn.Module):
    def forward(self, a, b):
        return a.mean(1) * b.mean(1)


def test_an_input_that_has_the_masks_length_by_chance():
    a, b, b_mask = X, X.flip(0) * 2, MASK.flip(0)
    with pytest.raises(
        RuntimeError, match=r"axis 1 of b.*mask_model\(model, \{'mask': \{'a': 1\}\}\)"
    ):
        ml.mask_model(Two())(a, b, mask=MASK)
    masks, inputs = (
        {"mask": {"a": 1}, "b_mask": {"b": 1}},
        {"a": a, "b": b, "mask": MASK, "b_mask": b_mask},
    )
    report = ml.audit_padding(model := Two(), inputs, masks)
    assert str(report).endswith(f"mask_model(model, {masks})")
    assert ml.mask_model(model, masks)(**inputs).tolist() == [12, 12]
    assert ml.audit_padding(model, inputs, masks).ok
    assert model(a, b, mask=MASK)[0] == 12


class ByFractions(nn.Module):
    def forward(self, x, lengths):
        mask = torch.arange(x.shape[1]) < (lengths * x.shape[1])[:, None]
        return (x * mask).sum(1) / mask.sum(1) + x[:, -1]


@pytest.mark.parametrize("masks", ["lengths", {"lengths": {"x": 1}}])
@pytest.mark.parametrize("alone", [False, True])
def test_fractions_are_applied_once(masks, alone):
    inputs = {"x": X, "lengths": torch.tensor([0.6, 1])}
    model = ByFractions()
    assert not ml.audit_padding(model, inputs, masks, mask_means="fractions").ok
    ml.mask_model(model, masks, mask_means="fractions", alone=alone, if_unsure="raise")
    assert model(**inputs).tolist() == [5, 8]
    with pytest.raises(RuntimeError, match='mask_means="fractions"'):
        ml.mask_model(ByFractions())(**inputs, mask=MASK)


@pytest.mark.parametrize(
    "last", [[0, 0, 1, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0]]
)
def test_logits_to_keep_counts_the_batchs_columns(last):
    model, mask = models.text("LlamaForCausalLM").model(), torch.tensor([[1] * 7, last])
    given = {"input_ids": torch.randint(4, 50, (2, 7)), "attention_mask": mask, "logits_to_keep": 3}
    wanted, kept = model(**given).logits, mask[:, -3:].bool()
    found = ml.mask_model(model, "attention_mask", if_unsure="raise")(**given).logits
    assert_close(found[kept], wanted[kept], rtol=1e-4, atol=1e-5)


def test_another_count_from_the_end_is_each_samples_own():
    class Last(nn.Module):
        def forward(self, x, count):
            return x[:, -count:]

    assert ml.mask_model(Last())(X, 2, mask=MASK).tolist() == [[2, 3], [4, 5]]


def test_left_padding_comes_back_left_padded():
    model = ml.mask_model(Function(lambda x: F.pad(x, (0, -x.shape[1] % 8))[:, : x.shape[1]]))
    assert model(X.flip(1), mask=MASK.flip(1))[0, 2:].tolist() == [3, 2, 1]


def test_a_length_beyond_float16():
    model, x = (
        ml.mask_model(Function(lambda x: x / x.shape[1])),
        torch.full((2, 80_001), 1e3).half(),
    )
    assert_close(
        model(x, mask=ml.lengths_to_mask([80_000, 80_001]))[0, 0].item(), 0.0125, rtol=1e-3, atol=0
    )


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.inner, self.steps, self.log = nn.Tanh(), 0, []

    def forward(self, x):
        self.count += 1
        self.steps += 1
        self.log.append("called")
        y = self.inner(x) * self.count
        return y.sum(1) if x.shape[1] > 4 else y.mean(1)


def test_what_a_second_run_repeats_is_undone_and_the_route_is_remembered(caplog):
    model = ml.mask_model(Counting())
    with caplog.at_level(logging.INFO, "masked_layers"):
        for call in (1, 2):
            assert_close(
                model(X, mask=MASK), call * torch.stack([X[0, :3].tanh().mean(), X[1].tanh().sum()])
            )
            assert (model.count, model.steps, len(model.log)) == (call, call, call)
    assert len(caplog.records) == 2
    assert all(re.search("loop route.*it changes", own) for own in caplog.messages)
    calls = []
    model.inner.register_forward_hook(lambda *_: calls.append(1))
    model(X, mask=MASK)
    assert len(calls) <= 3  # two samples and their shapes, and no pass that is given up


def test_a_batch_that_cannot_run_apart_changes_no_later_one():
    model = ml.mask_model(Function(lambda x: x[:, 2] * len(range(x.shape[1]))))
    with pytest.raises(IndexError):  # as that sample does by itself
        model(X, mask=ml.lengths_to_mask([2, 5]))
    assert model(X, mask=MASK).tolist() == [9, 15]


def test_a_model_that_sets_itself_up_does_so_once():
    model = nn.Sequential(nn.LazyConv1d(2, 1), Function(lambda x: x * len(range(x.shape[2]))))
    found = ml.mask_model(model)(X[:, None], mask=MASK)
    assert_close(found[:1, :, :3], model(X[:1, None, :3]))


def collective_rank(rank, size, is_first):
    def run(x):
        scale = 1 if is_first else len(range(x.shape[1]))
        dist.all_reduce(total := torch.ones(()))
        return x * total * (len(range(x.shape[1])) if is_first else scale)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ml.mask_model(Function(run), if_unsure="warn")(X, mask=MASK if rank else torch.ones(2, 5))
    dist.all_reduce(check := torch.tensor(7.0))
    return float(check), len(caught)


@pytest.mark.slow(cases=1)
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its collectives pass a mode unseen")
def test_a_collective_is_not_repeated(is_first, tmp_path):
    assert run_ranks(collective_rank, 2, tmp_path, is_first) == [(14, 1), (14, 1)]


def test_it_says_so_where_it_does_nothing():
    model = ml.mask_model(Function(torch.relu), "atention_mask")
    model(X[:1])
    with pytest.warns(UserWarning, match="never been given atention_mask") as caught:
        model(X), model(X)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match=r"\['atention_mask'\] no longer masks"):
        ml.mask_model(model, "mask")
    with pytest.raises(ValueError, match="'y', which is no argument"):
        ml.mask_model(model, {"mask": {"y": 1}})
    with pytest.raises(ValueError, match=r"width \[4\].*\[2, 5\]"):
        ml.mask_model(model, {"mask": {"x": 1}})(X, mask=MASK[:, :4])


def test_mixture_of_experts_routing_needs_no_warning():
    experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).double()

    def run(x):
        rows = x.mT.flatten(0, 1)
        y = torch.zeros_like(rows)
        for number, expert in enumerate(experts):
            (chosen,) = torch.where(rows[:, :2].argmax(1) == number)
            y.index_add_(0, chosen, expert(rows[chosen]))
        return y.view(x.shape[0], -1, 4)

    assert_as_alone(run, "left")


def with_nan(x):
    return x.detach().masked_fill((torch.arange(4) == 1)[:, None] | (x > 1.2), torch.nan)


@pytest.mark.parametrize(
    "run",
    [
        lambda x: (x > 0).any(dim=()),
        lambda x: with_nan(x).nanmean(2),
        lambda x: with_nan(x).median(2),
        lambda x: x.detach().round().median(2),
        lambda x: F.rms_norm(x.detach().bfloat16() / 64, x.shape[2:]),
        lambda x: torch.where(condition=x > 0, input=x, other=x.mean(2, True)),
        lambda x: x.masked_fill(value=x.shape[2], mask=x > 0),
        lambda x: x[:, []],
        lambda x: (x * 3).long().logsumexp(2),
    ],
)
def test_against_torchs_own_definitions(run):
    assert_as_alone(run, "right")


def test_an_embedding_does_not_count_padded_ids():
    table, ids = nn.Embedding(3, 2, scale_grad_by_freq=True), torch.tensor([[1, 1, 2, 1, 1]])
    found = ml.mask_model(copy.deepcopy(table))
    found(ids, mask=MASK[:1])[0, :3].sum().backward()
    table(ids[:, :3]).sum().backward()
    assert_close(found.weight.grad, table.weight.grad)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it has no such option")
def test_bmm_keeps_its_out_dtype():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):  # the CPU has no kernel for that option
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.bmm:
                seen.append(kwargs.pop("out_dtype", None))
            return func(*args, **kwargs or {})

    with Spy():
        ml.mask_model(Function(lambda x: torch.bmm(x, x.mT, out_dtype=torch.float32)))(
            X[:, None], mask=MASK
        )
    assert set(seen) == {torch.float32}


def test_an_audit_that_could_not_cut_the_padding_off_says_so():
    model, inputs = Function(lambda x: x * torch.ones(5)), {"x": X}
    assert str(ml.audit_padding(model, inputs, MASK)).startswith("The audit is incomplete")
    with pytest.warns(UserWarning, match="Not checked: amount"):
        ml.assert_padding_invariant(model, inputs, MASK)
