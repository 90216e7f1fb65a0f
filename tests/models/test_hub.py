"""Checks on pretrained models. They download, so only `make test-hub` runs them."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import masked_layers as ml
from masked_layers._models.graph.rules import attention

from ..test_docs import DOWNLOADS, EXAMPLE, ROOT

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("default")]

TEXTS = ["Yes.", *(" ".join(topics[name].split()[:n]) for name, n in [("assert", 9), ("with", 40)])]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("cls", "first"),
        ("lasttoken", "last"),
        ("mean", "mean"),
        ("max", "max"),
        ("weightedmean", "position_weighted"),
        ("mean_sqrt_len_tokens", "mean_sqrt_len"),
    ],
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_pooling_matches_sentence_transformers(theirs, ours, side):
    from sentence_transformers.sentence_transformer.modules import Pooling

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    features = {"token_embeddings": tokens, "attention_mask": inputs.attention_mask}
    wanted = Pooling(384, pooling_mode=theirs)(features)["sentence_embedding"]
    assert_close(ml.masked_pool(tokens, inputs.attention_mask, ours), wanted)


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2"])
def test_text_models_pass_the_audit(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    report = ml.audit_padding(
        transformers.AutoModel.from_pretrained(name), inputs, "attention_mask"
    )
    assert (report.ok, report.checked) == (
        True,
        ["amount", "content", "batch", "parameters", "training"],
    ), str(report)


def test_wav2vec2_fails_the_audit_until_one_call_mends_it():
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    torch.nn.init.zeros_(model.wav2vec2.masked_spec_embed)  # which the checkpoint lacks
    mask = ml.lengths_to_mask([16000, 9000])
    inputs = {"input_values": torch.randn(2, 16000) * mask, "attention_mask": mask.long()}

    @torch.no_grad()
    def batched_against_alone():
        alone = model(inputs["input_values"][1:, :9000]).logits[0]
        return (model(**inputs).logits[1, : len(alone)] - alone).abs().max().item()

    report, before = ml.audit_padding(model, inputs, "attention_mask"), batched_against_alone()
    (leak,) = report.leaks
    assert leak.module == "wav2vec2.feature_extractor.conv_layers.0.layer_norm"
    assert "mask_model(model, 'attention_mask')" in leak.fix
    ml.mask_model(model, "attention_mask")
    ml.assert_padding_invariant(model, inputs, "attention_mask")
    print(
        f"{report}\nLargest difference in logits: {before:.2g}, then {batched_against_alone():.2g}"
    )
    assert batched_against_alone() < 1e-4 < before


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "facebook/wav2vec2-base-960h"]
)
def test_skipping_gives_the_same_outputs_with_less_arithmetic(name):
    model, is_speech = transformers.AutoModel.from_pretrained(name), "wav2vec2" in name
    lengths = [16000, 9000, 5000] if is_speech else [128, 70, 30, 9]
    mask = ml.lengths_to_mask(lengths)
    x = torch.randn(mask.shape) if is_speech else torch.randint(1000, 9999, mask.shape)
    outputs, flops = [], []
    with torch.no_grad():
        alone = [model(x[i : i + 1, :n])[0][0] for i, n in enumerate(lengths)]
        for skip_padding in (False, True):
            ml.mask_model(model, "attention_mask", if_unsure="raise", skip_padding=skip_padding)
            with FlopCounterMode(display=False) as counter:
                y = model(x, attention_mask=mask.long())[0]
            outputs.append([row[: len(own)] for row, own in zip(y, alone, strict=True)])
            flops.append(counter.get_total_flops())
    assert_close(outputs, [alone, alone], rtol=1e-3, atol=1e-3)
    assert flops[1] < 0.7 * flops[0]


def test_the_readmes_example_takes_the_graph_and_changes_no_embedding():
    examples = EXAMPLE.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    (code,) = [code for code, _ in examples if DOWNLOADS in code]
    exec(code, names := {"ml": ml})
    found = (model := names["encoder"]).encode(TEXTS)
    assert ml.explain_masking(model).route == "graph"
    assert_close(found, ml.unmask_model(model).encode(TEXTS, batch_size=1), rtol=0, atol=1e-5)


def test_a_cross_encoder_and_a_pipeline():
    from sentence_transformers import CrossEncoder

    ranker, pairs = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), [("why", t) for t in TEXTS]
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name)

    def scores(size):
        found = classify(TEXTS, batch_size=size)
        return [*ranker.predict(pairs, batch_size=size), *(own["score"] for own in found)]

    wanted = scores(1)
    for model in (ranker, classify.model):
        ml.mask_model(model, "attention_mask", skip_padding=True)
    assert scores(3) == pytest.approx(wanted, abs=1e-4)
    assert {ml.explain_masking(model).route for model in (ranker, classify.model)} == {"graph"}


@pytest.mark.parametrize("masks", ["attention_mask", {"attention_mask": {"input_ids": 1}}])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_generate_gives_each_prompt_its_own_words(name, use_cache, masks):
    is_causal = "gpt" in name
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "use_cache": use_cache}

    def continued(*texts):
        side = "left" if is_causal else "right"
        inputs = tokenizer([*texts], padding=True, padding_side=side, return_tensors="pt")
        return model.generate(**inputs, **options)[:, -8:]

    prompts = ["My favourite food is", TEXTS[2]]
    wanted = torch.cat([continued(text) for text in prompts])
    ml.mask_model(model, masks, skip_padding=True)
    assert torch.equal(continued(*prompts), wanted)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_lora_step_with_checkpointing_has_the_gradient_of_the_unpadded_texts(side):
    import peft

    name = "distilbert/distilgpt2"
    calm = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **calm)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    learned = [own for own in model.parameters() if own.requires_grad]
    texts = [*map(torch.tensor, transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids)]
    total = sum(model(x[None], labels=x[None]).loss * (len(x) - 1) for x in texts)
    wanted = torch.autograd.grad(total / sum(len(x) - 1 for x in texts), learned)
    ids, mask = ml.pad_sequences(texts, padding_side=side)
    ml.mask_model(model, "attention_mask", skip_padding=True)
    loss = model(ids, attention_mask=mask.long(), labels=ids.where(mask, -100)).loss
    assert_close(torch.autograd.grad(loss, learned), wanted, rtol=1e-2, atol=1e-3)
    assert ml.explain_masking(model).route == "graph"


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_ctc_loss_in_training_is_that_of_the_unpadded_clips(skip_padding):
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    torch.nn.init.zeros_(model.wav2vec2.masked_spec_embed)  # which the checkpoint lacks
    clips, labels = [torch.randn(n) for n in (16000, 9000)], torch.tensor([[5, 6, 7], [8, 9, -100]])
    wanted = sum(
        model(x[None], labels=own[None]).loss for x, own in zip(clips, labels, strict=True)
    )
    x, mask = ml.pad_sequences(clips)
    ml.mask_model(model, "attention_mask", skip_padding=skip_padding)
    assert_close(model(x, mask.long(), labels=labels).loss, wanted, rtol=1e-3, atol=0)
    assert model.train()(x, mask.long(), labels=labels).loss.isfinite()  # with SpecAugment


@pytest.mark.parametrize("ignores_the_mask", [False, True])
def test_the_check_sees_an_ignored_mask_in_bfloat16(ignores_the_mask, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    if ignores_the_mask:
        monkeypatch.setattr(attention, "_allowed", lambda *_: None)
    with torch.no_grad():
        ml.mask_model(model, "attention_mask", skip_padding=False)(**inputs)
    assert ml.explain_masking(model).route == ("loop" if ignores_the_mask else "graph")
