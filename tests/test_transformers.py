"""ExactLossMixin, against plain torch on each sample without its padding."""

import math

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, SequentialSampler, default_collate

import masked_layers as ml
from masked_layers.transformers import ExactLossMixin

from . import training
from .ranks import run_ranks
from .test_trainers import announce

BATCH, STEPS, TRAINED, EVALUATED = (
    2,
    3,
    20,
    23,
)  # a short last window, and a sample that ranks repeat
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.5, "pad_token_id": 0}
BERT = {"num_labels": 9, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "dropout": 0, "init_std": 0.5}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
T5 = {"d_kv": 4, "d_ff": 8, "dropout_rate": 0, "decoder_start_token_id": 0, "num_decoder_layers": 1}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True}
EXPERTS |= {"router_aux_loss_coef": 0.5, "experts_implementation": "eager"}
KINDS = {
    "causal": ("LlamaForCausalLM", {}),
    "left": ("LlamaForCausalLM", {}),
    "lora": ("LlamaForCausalLM", {}),
    "prompt": ("LlamaForCausalLM", {}),
    "prefix": ("LlamaForCausalLM", {}),
    "shifted": ("LlamaForCausalLM", {}),
    "experts": ("MixtralForCausalLM", EXPERTS),
    "masked": ("BertForMaskedLM", BERT),
    "tagger": ("BertForTokenClassification", BERT),
    "bart": ("BartForConditionalGeneration", BART),
    "t5": ("T5ForConditionalGeneration", T5),
}


class ExactTrainer(ExactLossMixin, transformers.Seq2SeqTrainer):
    pass


def build(kind):
    torch.manual_seed(0)
    model_class = getattr(transformers, KINDS[kind][0])
    model = model_class(model_class.config_class(**SIZES, **KINDS[kind][1]))
    if kind in ("lora", "prompt", "prefix"):
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(model, {"lora": lora, "prompt": prompt, "prefix": prefix}[kind])
    return model.double(), training.build_optimizer(
        [p for p in model.parameters() if p.requires_grad]
    )


def items(kind):
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(EVALUATED):
        ids = torch.randint(3, 9, (7,), generator=generator)
        mask, other = torch.arange(7) < torch.randint(2, 8, (2, 1), generator=generator)
        mask = mask.flip(0) if kind == "left" else mask
        labels = (ids.flip(0) % 4 + 3).where(other if kind in ("bart", "t5") else mask, -100)
        found.append({"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels})
        if kind == "shifted":
            found[-1]["shift_labels"] = F.pad(labels[1:], (0, 1), value=-100)
    return found


def uncut_loss(kind, model, samples, smoothing):
    logits, labels, routed = [], [], []
    for item in samples:
        ids, own = (
            item["input_ids"][item["attention_mask"] > 0],
            item["labels"][item["labels"] >= 0],
        )
        outputs = model(
            input_ids=ids[None], **{"labels": own[None]} if kind in ("bart", "t5") else {}
        )
        if kind == "prompt":
            logits.append(outputs.logits[0, 1:-1])
        elif "Causal" in KINDS[kind][0]:
            logits.append(outputs.logits[0, :-1])
            own = own[1:]
        else:
            logits.append(outputs.logits[0])
        labels.append(own)
        routed += outputs.get("router_logits") or []
    loss = F.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=smoothing)
    if routed:
        balance = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
        loss = loss + 0.5 * balance((torch.cat(routed),), 4, 2)
    return loss


def uncut(kind, size, smoothing):
    (model, optimizer), losses = build(kind), []
    for samples in DataLoader(items(kind)[:TRAINED], BATCH * STEPS * size, collate_fn=list):
        loss = uncut_loss(kind, model, samples, smoothing)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return training.flat(model), [
        *losses,
        *[uncut_loss(kind, model, items(kind), smoothing).item()] * 2,
    ]


def trainer_for(kind, folder, trainer_class=ExactTrainer, **options):
    model, optimizer = build(kind)
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=STEPS,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        **options,
    )
    data = items(kind)[:TRAINED]
    trainer = trainer_class(model, arguments, default_collate, data, optimizers=(optimizer, None))
    trainer._get_train_sampler = SequentialSampler
    return trainer


def smoothing_of(kind):
    return 0.1 * (kind in ("causal", "bart"))


def train(kind, folder):
    options = {"label_smoothing_factor": smoothing_of(kind), "predict_with_generate": kind == "t5"}
    trainer = trainer_for(
        kind,
        folder,
        generation_max_length=3,
        prediction_loss_only=kind in ("experts", "prefix"),
        **options,
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate(items(kind))["eval_loss"])
    return training.flat(trainer.model), [
        *losses,
        trainer.predict(items(kind)).metrics["test_loss"],
    ]


def assert_is_uncut(kind, size, found):
    """transformers takes some norms and softmaxes in float32, and logs in float32."""
    wanted, losses = uncut(kind, size, smoothing_of(kind))
    assert training.distance(found[0], wanted) < 1e-5, kind
    assert_close(found[1], losses, rtol=1e-5, atol=0)


@pytest.mark.every_case
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_and_losses_are_those_of_the_uncut_batch(kind, tmp_path):
    assert_is_uncut(kind, 1, train(kind, tmp_path))


def train_all(rank, size, folder):
    announce(rank, size)
    return {kind: train(kind, folder) for kind in KINDS}


@pytest.mark.full
def test_two_ranks(tmp_path):
    for results in run_ranks(train_all, 2, tmp_path, str(tmp_path / "output")):
        for kind, found in results.items():
            assert_is_uncut(kind, 2, found)


@pytest.mark.every_case
@pytest.mark.parametrize("kind", ["causal", "left", "masked"])
def test_the_stock_trainer_is_exact_for_a_causal_model_padded_on_the_right(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path, transformers.Trainer)
    trainer.train()
    error = training.distance(training.flat(trainer.model), uncut(kind, 1, 0)[0])
    assert error < 1e-5 if kind == "causal" else error > 1e-3


def test_what_cannot_be_exact_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="before Trainer"):
        type("Late", (transformers.Trainer, ExactLossMixin), {})
    own = type("Own", (transformers.Trainer,), {"compute_loss": lambda *args: 0})
    with pytest.raises(ValueError, match="compute_loss of Own"):
        trainer_for("masked", tmp_path, type("Both", (ExactLossMixin, own), {}))

    def add_a_loss(module, inputs, outputs):
        outputs["z_loss"] = outputs.logits.square().mean()
        outputs["loss"] = outputs.loss + outputs["z_loss"]

    trainer = trainer_for("masked", tmp_path)
    trainer.model.register_forward_hook(add_a_loss)
    with pytest.raises(ValueError, match="cannot average the loss of BertForMaskedLM.*z_loss"):
        trainer.train()
    with pytest.raises(ValueError, match="integer labels"):
        trainer.compute_loss(trainer.model, {"labels": torch.rand(2)})


def test_a_subclass_may_look_at_the_loss_but_not_change_it(tmp_path):
    class Scaling(ExactTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss if self.factor is None else loss * self.factor

    trainer = trainer_for("masked", tmp_path, Scaling)
    trainer.factor = None
    trainer.train()
    assert training.distance(training.flat(trainer.model), uncut("masked", 1, 0)[0]) < 1e-5
    trainer.factor = 2
    with pytest.raises(ValueError, match="compute_loss of Scaling.*counted_windows"):
        trainer.train()


@pytest.mark.every_case
@pytest.mark.parametrize("kind", ["causal", "masked", "t5"])
def test_in_bfloat16_the_models_own_loss_passes_and_a_small_term_more_does_not(kind, tmp_path):
    def add_a_term(module, inputs, outputs):
        outputs["loss"] = outputs.loss * (1.001 if kind == "causal" else 1.015)

    trainer = trainer_for(kind, tmp_path)
    trainer.model.bfloat16()
    trainer.train()
    trainer.model.register_forward_hook(add_a_term)
    with pytest.raises(ValueError, match="cannot average the loss"):
        trainer.train()


@pytest.mark.parametrize("kind", ["tagger", "t5", "bart"])
@pytest.mark.slow(cases=1)
def test_in_bfloat16_the_loss_of_a_captured_graph_passes(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    ml.mask_model(trainer.model.bfloat16(), "attention_mask", skip_padding=True)
    trainer.train()
    assert ml.explain_masking(trainer.model).route == "graph"


def train_with_a_z_loss(rank, size, folder, kind):
    """The term is too small to change a bit of the loss. Times 0, it is no term."""

    def add_a_term(module, inputs, outputs):
        before = outputs.loss
        outputs["loss"] = before + weight * outputs.logits.logsumexp(-1).square().mean()
        assert before.dtype == torch.bfloat16
        assert outputs.loss == before

    if size > 1:
        announce(rank, size)
    trainer, weight = trainer_for(kind, folder), 0.0
    trainer.model.bfloat16().register_forward_hook(add_a_term)
    trainer.train()
    weight = 1e-5
    with pytest.raises(ValueError, match="it adds a term"):
        trainer.train()


@pytest.mark.every_case
@pytest.mark.parametrize(("kind", "size"), [("masked", 1), ("t5", 1), ("masked", 2)])
def test_a_term_that_rounds_away_in_bfloat16_is_not_dropped(kind, size, tmp_path):
    if size == 1:
        train_with_a_z_loss(0, 1, tmp_path, kind)
    else:
        run_ranks(train_with_a_z_loss, size, tmp_path, tmp_path, kind)


class Classifier(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels.flatten()), "logits": logits}


class WithZLoss(Classifier):
    def forward(self, x, labels):
        outputs = super().forward(x, labels)
        outputs["loss"] = outputs["loss"] + self.z * outputs["logits"].logsumexp(-1).square().mean()
        self.compiled_calls += torch.compiler.is_compiling()
        return outputs


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.heavy
def test_a_term_that_rounds_away_is_not_dropped_under_the_compiler(tmp_path):
    def compiled_steps(z, dtype):
        torch.compiler.reset()
        model = WithZLoss(3, 4, dtype=dtype)
        model.z, model.compiled_calls = z, torch.zeros(())
        model.compile(backend="aot_eager")
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, use_cpu=True, max_steps=4, save_strategy="no", disable_tqdm=True
        )
        samples = [{"x": torch.randn(3, dtype=dtype), "labels": n % 4} for n in range(8)]
        ExactTrainer(model, arguments, default_collate, samples).train()
        return model.compiled_calls

    assert compiled_steps(0.0, torch.float32) == 4
    assert compiled_steps(0.0, torch.bfloat16) == 3
    with pytest.raises(ValueError, match="it adds a term"):
        compiled_steps(1e-5, torch.bfloat16)


def test_a_plain_module_with_a_column_of_classes(tmp_path):
    model, x, labels = Classifier(3, 4), torch.randn(5, 3), torch.randint(4, (5, 1))
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, per_device_eval_batch_size=3, disable_tqdm=True
    )
    trainer = ExactTrainer(model, arguments, default_collate)
    found = trainer.evaluate([{"x": a, "labels": b} for a, b in zip(x, labels, strict=True)])
    assert found["eval_loss"] == pytest.approx(model(x, labels)["loss"].item())
    found = trainer.evaluate([{"x": a, "labels": torch.tensor([-100])} for a in x])
    assert math.isnan(found["eval_loss"])


def evaluate_by_length(rank, size, folder):
    announce(rank, size)
    trainer, data = trainer_for("masked", folder, prediction_loss_only=True), items("masked")
    sampler = ml.LengthBatchSampler(
        [int(own["attention_mask"].sum()) for own in data], 20, shard=False
    )
    loader = trainer.accelerator.prepare(DataLoader(data, batch_sampler=sampler))
    return trainer.evaluation_loop(loader, "", True).metrics["eval_loss"]


@pytest.mark.full
def test_evaluation_on_two_ranks_whose_batches_differ_in_size(tmp_path):
    wanted = uncut_loss("masked", build("masked")[0], items("masked"), 0).item()
    assert run_ranks(evaluate_by_length, 2, tmp_path, str(tmp_path / "out")) == pytest.approx(
        [wanted] * 2
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.full
def test_the_stock_trainer_also_counts_the_first_label_of_gpt2(tmp_path):
    """As docs/trainers.md says."""
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **rates))
    samples = items("causal")[:4]
    wanted = uncut_loss("causal", model, samples, 0).item()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=4, use_cpu=True
    )
    logged = transformers.Trainer(model, arguments, train_dataset=samples).train().training_loss
    labels = sum(int((item["labels"] >= 0).sum()) for item in samples)
    assert logged == pytest.approx(wanted * (labels - 4) / labels, rel=1e-5)
