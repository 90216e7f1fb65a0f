"""Checks on pretrained models. They download, so only `make test-hub` runs them."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import masked_layers as ml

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
