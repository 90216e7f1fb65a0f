"""Generating and training with causal families of transformers. The oracle is each text alone."""

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._models import repeats
from masked_layers._models.graph.packing import estimate

from ..families import FAMILIES, VOCABULARY, stepped, tiny

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]
# Dense, with sliding windows, with experts, hybrid, recurrent, and wrong in a stock batch.
USUAL = {"llama", "gemma2", "mixtral", "lfm2", "jamba", "mamba", "rwkv", "bart", "xlnet"}
each_family = pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.families, id=f"{name}-all") for name in FAMILIES]
    + sorted(USUAL),
)


def texts(*lengths):
    return [torch.randint(3, VOCABULARY, [length]) for length in lengths]


def oracle(run):
    try:
        return run()
    except Exception as error:
        pytest.skip(f"the stock model fails on one text: {error!r:.100}")


@each_family
def test_each_prompt_gets_its_own_logits(family, record_property, monkeypatch):
    monkeypatch.setattr(repeats, "_LEAST_SAVED", 0)
    model, prompts = tiny(family), texts(11, 2, 7, 2)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = oracle(lambda: [model.generate(x[None], do_sample=False, **options) for x in prompts])
    ids, mask = ml.pad_sequences(prompts, padding_side="left")
    ml.mask_model(model, "attention_mask")
    found = model.generate(ids, attention_mask=mask.long(), do_sample=False, **options)
    record_property("route", ml.explain_masking(model).route)
    logits = torch.cat([torch.stack(own.logits, 1) for own in wanted])
    assert_close(torch.stack(found.logits, 1), logits, rtol=1e-3, atol=1e-3)
    assert torch.equal(found.sequences[:, 11:], torch.cat([x.sequences[:, -4:] for x in wanted]))


@each_family
@torch.no_grad()
def test_steps_by_hand_are_right_or_refused(family, record_property):
    model, routes = tiny(family), []
    cases = [(texts(7, 7), "left"), (texts(11, 2, 7), "left"), (texts(11, 2), "right")]
    wanted = oracle(
        lambda: [torch.cat([stepped(model, [x]) for x in prompts]) for prompts, _ in cases]
    )
    ml.mask_model(model, "attention_mask")
    for case, logits in zip(cases, wanted, strict=True):
        try:
            assert_close(stepped(model, *case), logits, rtol=1e-3, atol=1e-3)
            routes.append("right")
        except RuntimeError as error:
            routes.append("refused" if "cannot vouch for a step" in str(error) else repr(error))
    record_property("route", " ".join(routes))
    assert routes[0] == "right"
    assert {*routes} <= {"right", "refused"}
    assert routes[1] == "right" or family not in USUAL - {"bart", "mamba"}


def slopes(model, loss):
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.cat(
        [x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)]
    )


def by_text(model, samples, labels):
    """Returns the logits, the loss of all labels, and its gradient."""
    results = [
        model(input_ids=x[None], labels=y[None]) for x, y in zip(samples, labels, strict=True)
    ]
    # Some families score each token against its own label, and not the next.
    first = torch.nn.functional.cross_entropy(results[0].logits[0], labels[0])
    is_shifted = not (
        torch.isclose(first, results[0].loss) or model.config.model_type == "prophetnet"
    )
    counts = [(y[int(is_shifted) :] != -100).sum() for y in labels]
    loss = sum(own.loss * n for own, n in zip(results, counts, strict=True)) / sum(counts)
    return torch.cat([own.logits[0] for own in results]), loss, slopes(model, loss)


@each_family
def test_a_training_step_gets_the_gradients_of_its_texts(family, record_property):
    model, samples = tiny(family).train(), texts(11, 3, 7)
    logits, loss, wanted = oracle(lambda: by_text(model, samples, samples))
    ml.mask_model(model, "attention_mask")
    for side in ("right", "left"):
        ids, mask = ml.pad_sequences(samples, padding_side=side)
        found = model(input_ids=ids, attention_mask=mask.long(), labels=ids.where(mask, -100))
        assert_close(found.logits[mask], logits, rtol=1e-3, atol=1e-3)
        assert_close(found.loss, loss, rtol=1e-4, atol=1e-4)
        assert (slopes(model, found.loss) - wanted).norm() < 1e-3 * wanted.norm()
    record_property("route", ml.explain_masking(model).route)


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_answers_to_one_prompt_with_loss_only(family, record_property, monkeypatch):
    monkeypatch.setattr(estimate, "_CHOOSING", 0)
    model, (prompt, *answers) = tiny(family).train(), texts(8, 4, 2, 3)
    samples = [torch.cat([prompt, own]) for own in answers]
    labels = [torch.cat([torch.full_like(prompt, -100), own]) for own in answers]
    _, loss, wanted = oracle(lambda: by_text(model, samples, labels))
    row = {"input_ids": samples, "labels": labels}
    row = {name: torch.cat(own)[None] for name, own in row.items()}
    borders = torch.tensor([0, *map(len, samples)]).cumsum(0)
    found = ml.mask_model(model, "attention_mask", loss_only=True)(**row, cu_seq_lens_q=borders)
    assert_close(found.loss, loss, rtol=1e-4, atol=1e-4)
    assert (slopes(model, found.loss) - wanted).norm() < 1e-3 * wanted.norm()
    record_property("route", ml.explain_masking(model).route)
