"""One call of mask_model on the object that a user holds, with tiny local models."""

import copy
import dataclasses
import io
from typing import NamedTuple

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import masked_layers as ml
from benchmarks.measure import peak_bytes

from ..one_by_one import packing
from ..ranks import run_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning:transformers", "ignore::UserWarning:peft"
)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
TEXTS = ["a b c d e f g", "h", "i j a"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 15}
DECLARED = {"attention_mask": {"input_ids": 1}}
each_form = pytest.mark.parametrize("masks", ["attention_mask", DECLARED])


def fast(model, masks="attention_mask"):
    return ml.mask_model(model, masks)


def route(model):
    return ml.explain_masking(model).route


def bert(head="Model", **options):
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**SIZES, **calm, intermediate_size=32, **options)
    return getattr(transformers, f"Bert{head}")(config)


def gpt2(**options):
    calm = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "initializer_range": 0.5}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES | options, **calm, **ids))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=15, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


def batch(lengths=(7, 3, 5), side="right"):
    samples = [torch.randint(5, 15, (n,)) for n in lengths]
    ids, mask = ml.pad_sequences(samples, padding_side=side)
    return samples, {"input_ids": ids, "attention_mask": mask.long()}


@pytest.fixture
def folder(tmp_path):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_sentence_transformer_and_a_cross_encoder(folder):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    bert().save_pretrained(folder)
    model = SentenceTransformer(folder, device="cpu")
    wanted = model.encode(TEXTS, batch_size=1)
    assert_close(fast(model).encode(TEXTS), wanted)
    assert route(model) == "graph"
    bert("ForSequenceClassification", num_labels=1).save_pretrained(folder)
    model, pairs = CrossEncoder(folder, device="cpu"), [("a", text) for text in TEXTS]
    wanted = model.predict(pairs, batch_size=1)
    assert_close(fast(model).predict(pairs), wanted)
    assert route(model) == "graph"


def test_a_pipeline(folder):
    model = bert("ForSequenceClassification").eval()
    classify = transformers.pipeline("text-classification", model, tokenizer=folder, device="cpu")
    wanted = [own["score"] for own in classify(TEXTS)]
    with pytest.raises(TypeError, match="Pass its attribute model"):
        fast(classify)
    fast(classify.model)
    assert [own["score"] for own in classify(TEXTS, batch_size=3)] == pytest.approx(wanted)
    assert route(model) == "graph"


def test_the_class_the_output_and_what_is_stored_stay(tmp_path):
    stock, (_, inputs) = bert().eval(), batch()
    model, kept = fast(copy.deepcopy(stock)), inputs["attention_mask"].bool()
    wanted = stock(**inputs, output_hidden_states=True)
    model(**inputs)
    model.save_pretrained(tmp_path)
    torch.save(model, stored := io.BytesIO())
    twins = [
        model,
        copy.deepcopy(model),
        torch.load(io.BytesIO(stored.getvalue()), weights_only=False),
    ]
    for twin in twins:
        found = twin(**inputs, output_hidden_states=True)
        assert (type(found), found.keys(), route(twin)) == (type(wanted), wanted.keys(), "graph")
        assert_close(found.hidden_states[1][kept], wanted.hidden_states[1][kept])
    assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())
    assert ml.unmask_model(model) is model
    assert not any("forward" in vars(module) for module in model.modules())


def labelled(task, side):
    """A model, a batch with labels, and each sample's own labels and number of terms."""
    samples, inputs = batch(side=side)
    if task in ("causal", "masked"):
        labels = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
        own = [({"labels": x[None]}, len(x) - (task == "causal")) for x in samples]
        model = gpt2() if task == "causal" else bert("ForMaskedLM")
        return model, samples, inputs | {"labels": labels}, own
    if task == "classes":
        labels = torch.tensor([1, 0, 1])
        own = [({"labels": label[None]}, 1) for label in labels]
        return bert("ForSequenceClassification"), samples, inputs | {"labels": labels}, own
    spans = {"start_positions": torch.tensor([1, 0, 2]), "end_positions": torch.tensor([4, 2, 3])}
    own = [({name: x[row, None] for name, x in spans.items()}, 1) for row in range(3)]
    return bert("ForQuestionAnswering"), samples, inputs | spans, own


@pytest.mark.parametrize("way", [None, "rows"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("task", ["causal", "masked", "classes", "answers"])
@pytest.mark.slow(cases=4)
def test_a_models_own_loss_takes_the_whole_batch(task, side, way):
    model, samples, inputs, own = labelled(task, side)
    model, learned = model.double().train(), list(model.parameters())
    pairs = list(zip(samples, own, strict=True))
    wanted = sum(model(x[None], **labels).loss * count for x, (labels, count) in pairs)
    wanted = wanted / sum(count for _, count in own)
    with packing(way):
        found = fast(model, DECLARED)(**inputs).loss
    grads = [torch.autograd.grad(y, learned, materialize_grads=True) for y in (found, wanted)]
    assert_close((found, grads[0]), (wanted, grads[1]), rtol=1e-5, atol=1e-5)
    assert route(model) == "graph", ml.explain_masking(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_in_a_trainer_with_checkpointing(tmp_path):
    def trained(model):
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=2, **options)
        transformers.Trainer(model, arguments, collate, samples).train()
        return model.state_dict()

    def collate(items):
        ids, mask = ml.pad_sequences([torch.tensor(item) for item in items])
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}

    stock, samples = with_lora(gpt2()), [x.tolist() for x in batch((7, 3, 5, 9))[0]]
    model = fast(copy.deepcopy(stock))
    assert_close(trained(model), trained(stock))
    assert route(model) == "graph", ml.explain_masking(model)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_saves_memory_in_a_graph(is_reentrant):
    def step():
        model(**inputs, use_cache=False).logits.sum().backward()

    model, (_, inputs) = gpt2(num_hidden_layers=4).train(), batch((128, 120))
    whole = peak_bytes(step, torch.device("cpu"))
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    stock = peak_bytes(step, torch.device("cpu"))
    fast(model), step()
    assert route(model) == "graph", ml.explain_masking(model)
    assert peak_bytes(step, torch.device("cpu")) < 1.1 * stock < 0.6 * whole


def training_rank(rank, size):
    torch.manual_seed(0)
    model, batches = gpt2(), [batch((7, 3)), batch((4, 4))]
    losses = [
        model(**own, labels=own["input_ids"].where(own["attention_mask"] > 0, -100)).loss
        for _, own in batches
    ]
    wanted = torch.autograd.grad(sum(losses) / size, list(model.parameters()))
    parallel, own = nn.parallel.DistributedDataParallel(fast(model)), batches[rank][1]
    parallel(**own, labels=own["input_ids"]).loss.backward()
    assert_close([x.grad for x in model.parameters()], list(wanted), rtol=1e-4, atol=1e-4)
    return route(model)


@pytest.mark.heavy
def test_a_padded_and_a_full_rank_train_together(tmp_path):
    assert run_ranks(training_rank, 2, tmp_path) == ["graph", "graph"]


@each_form
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("build", [gpt2, lambda: with_lora(gpt2()), t5], ids=["gpt2", "peft", "t5"])
def test_generate_gives_each_prompt_its_own_tokens(build, use_cache, masks):
    model = build().double().eval()
    samples, inputs = batch(side="right" if build is t5 else "left")
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "use_cache": use_cache}
    wanted = [model.generate(input_ids=x[None], **options)[0, -4:] for x in samples]
    ml.mask_model(model, masks)
    assert torch.equal(model.generate(**inputs, **options)[:, -4:], torch.stack(wanted))
    assert route(model) == "plain"


def test_a_submodule_that_takes_the_mask_is_a_way_in():
    model, (samples, inputs) = t5().eval(), batch()
    wanted = model.encoder(samples[1][None])[0]
    assert_close(fast(model).encoder(**inputs)[0][1:2, :3], wanted)
    assert route(model) == "graph"
    with pytest.raises(TypeError, match="No call of ModuleList could be masked"):
        fast(nn.ModuleList([nn.Linear(2, 2)]))


def test_a_cache_that_a_graph_returns_can_be_continued():
    model, (samples, inputs) = gpt2().double().eval(), batch(side="left")
    wanted = model(torch.cat([samples[1], samples[1][:1]])[None]).logits[0, -1]
    mask = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    cache = fast(model)(**inputs, position_ids=positions[:, :-1]).past_key_values
    assert route(model) == "graph"
    step = {"attention_mask": mask, "position_ids": positions[:, -1:], "past_key_values": cache}
    assert_close(model(samples[1][:1].expand(3, 1), **step).logits[1, -1], wanted)


@dataclasses.dataclass(frozen=True)
class Fields:
    single: torch.Tensor
    pair: torch.Tensor
    token_mask: torch.Tensor


class Named(NamedTuple):
    single: torch.Tensor
    pair: torch.Tensor
    token_mask: torch.Tensor


class Folding(nn.Module):
    def forward(self, feats):
        single, pair = (
            feats[n] if isinstance(feats, dict) else getattr(feats, n) for n in ("single", "pair")
        )
        return {"y": single + (pair + pair.transpose(1, 2)).mean(2), "name": "fold", "recycles": 3}


FEATS = {"feats.token_mask": {"feats.single": 1, "feats.pair": (1, 2)}}


def features(kind=dict):
    mask = ml.lengths_to_mask([5, 3])
    return kind(single=torch.randn(2, 5, 4), pair=torch.randn(2, 5, 5, 4), token_mask=mask)


@pytest.mark.parametrize("kind", [dict, Fields, Named])
@pytest.mark.parametrize("front", ["masked_vmap", "capture", "mask_model", "one name"])
def test_a_dotted_name_reaches_into_a_container_and_other_outputs_pass_through(front, kind):
    feats, model = features(), Folding()
    wanted = feats["single"][1, :3] + sum(feats["pair"][1, :3, :3].mean(axis) for axis in (0, 1))
    if front in ("masked_vmap", "capture"):
        batched = ml.masked_vmap(model, FEATS, fullgraph=True)
        found, _ = (batched if front == "masked_vmap" else batched.capture(kind(**feats)))(
            kind(**feats)
        )
    else:
        masks = "feats.token_mask" if front == "one name" else FEATS
        found = ml.mask_model(model, masks)(kind(**feats))
        assert route(model) == "graph"
    assert_close(found["y"][1, :3], wanted)
    assert (found["name"], found["recycles"]) == ("fold", 3)


def test_a_container_with_a_pair_feature_cannot_be_declared_as_a_whole():
    feats = features()
    mask, advice = feats.pop("token_mask"), r"'feats.single': 1, 'feats.pair': \(1, 2\)"
    for front in (ml.masked_vmap, ml.mask_model):
        with pytest.raises(ValueError, match=advice):
            front(Folding(), {"mask": {"feats": 1}})(feats, mask=mask)
    with pytest.raises(ValueError, match=advice):
        ml.audit_padding(Folding(), {"feats": feats, "mask": mask}, {"mask": {"feats": 1}})


@pytest.mark.parametrize("kind", [dict, Fields])
def test_the_audit_takes_dotted_names(kind):
    model, inputs = Folding(), {"feats": features(kind)}
    report = ml.audit_padding(model, inputs, FEATS)
    assert str(report).endswith(f"mask_model(model, {FEATS})")
    assert ml.audit_padding(ml.mask_model(model, FEATS), inputs, FEATS).ok


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * (self.scale or len(range(x.shape[1])))


def test_explain_masking_tells_the_route_its_cause_and_what_was_skipped():
    model = ml.mask_model(Scaled(4, 4), skip_padding=True)
    assert (route(model), str(ml.explain_masking(model))) == (
        None,
        "The model has not been called with a mask.",
    )
    x, mask = torch.randn(2, 8, 4), ml.lengths_to_mask([8, 2])
    with packing("rows"):
        model(x, mask=mask)
        model.scale = 2.0
        model(x, mask=mask)
    assert str(ml.explain_masking(model)).splitlines()[:-1] == [
        "route: graph (a captured graph, rewritten for the batch)",
        "graphs: 2, last captured after a change of Scaled.scale",
        "skipped: 38% of the padded batch's arithmetic",
        "calls: 2 graph",
        "captures: 1 after the first call, 1 after a change of Scaled.scale",
    ]
    model.scale = None
    model(x, mask=mask)
    told = ml.explain_masking(model)
    assert (told.route, told.skipped) == ("loop", 6 / 16)
    assert f"{__file__}:{Scaled.forward.__code__.co_firstlineno + 1}" in told.reason
    with pytest.raises(ValueError, match="Linear is not masked"):
        ml.explain_masking(nn.Linear(1, 1))


@pytest.mark.parametrize("masks", ["mask", {"mask": {"input": 1}}])
def test_a_list_of_tensors_or_lengths_get_an_error_that_names_the_way(masks):
    items = [torch.ones(3, 4), torch.ones(5, 4)]
    (x, mask), fronts = ml.pad_sequences(items), [ml.mask_model(nn.Linear(4, 4), masks)]
    for run in fronts + ([] if masks == "mask" else [ml.masked_vmap(nn.Linear(4, 4), masks)]):
        with pytest.raises((TypeError, ValueError), match="pad_sequences"):
            run(items, mask=mask)
        for lengths in ([3, 5], mask.sum(1)):
            with pytest.raises(ValueError, match="mask_means"):
                run(x, mask=lengths)
