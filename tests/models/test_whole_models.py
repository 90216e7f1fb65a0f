"""mask_model on whole models, against each sample alone."""

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from .. import padded_models as models
from ..as_alone import route_of
from ..padded_models import IDIOMS, MODELS, TRANSFORMERS, is_as_alone

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:transformers", "ignore::UserWarning:torch"
)
# The rest are in a graph.
APART = "cell_loop length_regulator wavlm_xvector"


def check(name, alone):
    case = MODELS[name]
    model, (x, mask) = case.model(), case.batch()
    wanted = case.alone(model, x, mask)
    ml.mask_model(model, case.mask, alone=alone, if_unsure="raise")
    assert is_as_alone(case.run(model, x, mask, is_masked=True), wanted, model)
    assert route_of(model) == ("loop" if alone or name in APART.split() else "graph"), (
        ml.explain_masking(model)
    )


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.slow(cases=12)
def test_idioms_of_research_code(name, alone):
    check(name, alone)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.slow(cases=5)
def test_transformers_models(name, alone):
    check(name, alone)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_models_own_loss_is_that_of_the_included_tokens(name, side):
    model, mask = models.text(name).model(), ml.lengths_to_mask([9, 4], padding_side=side)
    ids = torch.randint(4, 50, mask.shape)
    alone = [
        model(row[own][None], labels=row[own][None]) for row, own in zip(ids, mask, strict=True)
    ]
    counts = mask.sum(1) - int("Bert" not in name)
    wanted = sum(y.loss * count for y, count in zip(alone, counts, strict=True)) / counts.sum()
    ml.mask_model(model, "attention_mask", if_unsure="raise")
    found = model(ids, attention_mask=mask.long(), labels=ids)
    assert_close(found.loss.float(), wanted.float())
    assert_close(found.logits[1][mask[1]], alone[1].logits[0], rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_fine_tuning_wav2vec2_with_checkpointing(use_reentrant):
    quiet = dict.fromkeys(
        ["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout"], 0.0
    )
    case = models.wave("Wav2Vec2ForCTC", **quiet, vocab_size=7, ctc_loss_reduction="sum")
    model, (x, mask), labels = case.model().train(), case.batch(), torch.randint(1, 7, (3, 4))
    for row, (length,) in enumerate(case.lengths):
        model(x[row : row + 1, :length], labels=labels[row : row + 1]).loss.backward()
    wanted = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    ml.mask_model(model, "attention_mask", if_unsure="raise")
    model(x, mask.long(), labels=labels).loss.backward()
    assert_close([parameter.grad for parameter in model.parameters()], wanted, rtol=1e-3, atol=1e-4)


def test_spec_augment_raises_no_alarm():
    case = models.wave("Wav2Vec2Model", mask_time_prob=0.3, mask_time_length=3)
    model, (x, mask) = case.model().train(), case.batch()
    ml.mask_model(model, "attention_mask", if_unsure="raise")
    assert model(x, mask.long())[0].isfinite().all()


def test_bit_takes_a_batch_of_one():
    case = models.image(
        "BitModel", [(24, 20)], embedding_size=4, num_groups=2, hidden_sizes=[32], depths=[1]
    )
    model, (x, mask) = case.model(), case.batch()
    wanted = case.alone(model, x, mask)
    x, mask = (torch.nn.functional.pad(t, (0, 9, 0, 5)) for t in (x, mask))
    ml.mask_model(model, if_unsure="raise")
    assert is_as_alone(case.run(model, x, mask, is_masked=True), wanted, model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("skip_padding", [False, True])
def test_generating_with_a_cache_gives_the_stock_tokens(skip_padding):
    model, mask = (
        models.text("GPT2LMHeadModel").model(),
        ml.lengths_to_mask([9, 4], padding_side="left"),
    )
    given = {
        "input_ids": torch.randint(4, 50, mask.shape),
        "attention_mask": mask.long(),
        "max_new_tokens": 4,
    }
    wanted = model.generate(**given)
    masks = (
        {"attention_mask": {"input_ids": 1, "position_ids": 1}}
        if skip_padding
        else "attention_mask"
    )
    ml.mask_model(model, masks, skip_padding=skip_padding)
    assert torch.equal(model.generate(**given), wanted)
    cache = model(given["input_ids"], attention_mask=mask.long(), use_cache=True).past_key_values
    step = {
        "past_key_values": cache,
        "attention_mask": torch.nn.functional.pad(mask, (0, 1), value=1),
    }
    with pytest.raises(RuntimeError, match="from a cache.*positions.*use_cache=False"):
        model(given["input_ids"][:, :1], **step, position_ids=torch.full((2, 1), 9))


def test_samples_that_run_alone_do_not_share_a_cache():
    case = models.text("LlamaModel", use_cache=True)
    model, (x, mask) = case.model(), case.batch()
    wanted = case.alone(model, x, mask)
    ml.mask_model(model, case.mask, alone=["layers.0.self_attn"], if_unsure="raise")
    assert is_as_alone(case.run(model, x, mask), wanted, model)
