"""Rows that no result reads, and rows that repeat another. The oracle is the stock batch."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import masked_layers as ml
from benchmarks.measure import peak_bytes
from masked_layers._losses import chunks
from masked_layers._models.graph.packing import estimate
from masked_layers.transformers import ExactLossMixin

from ...families import VOCABULARY, tiny
from ...one_by_one import logged, packing

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]


@pytest.fixture(autouse=True)
def choosing_is_free(monkeypatch):
    """At test sizes it would never pay."""
    monkeypatch.setattr(estimate, "_CHOOSING", 0)
    with logged() as messages:
        yield
    assert not [message for message in messages if "dropped" in message]


def answers(lengths=(4, 4, 4), prompt=12, is_shared=True, side="right"):
    start = torch.randint(3, VOCABULARY, [len(lengths), prompt])
    start = start[:1].expand_as(start) if is_shared else start
    texts = [
        torch.cat([a, torch.randint(3, VOCABULARY, [n])])
        for a, n in zip(start, lengths, strict=True)
    ]
    ids, mask = ml.pad_sequences(texts, padding_side=side)
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.where(mask & (mask.cumsum(1) > prompt), -100),
    }


def slopes(model, loss):
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(loss, weights, materialize_grads=True)


class Products(TorchDispatchMode):
    """torch's own counter would add hooks, which must see every row."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.total += y.numel() * args[-1].shape[-2]
        return y


def share_of_the_products(model, stock, given):
    counts = []
    for own in (model, stock):
        with Products() as counter:
            own(**given)
        counts.append(counter.total)
    return counts[0] / counts[1]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("lengths", "side", "way"),
    [
        ((4, 4, 4), "right", None),
        ((5, 1, 3), "left", "rows"),
        ((5, 0, 3), "right", "samples"),
        ((5, 1, 3), "right", "chosen"),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_loss_only_gives_the_stock_loss_and_gradients(family, lengths, side, way, is_shared):
    stock, given = tiny(family).train(), answers(lengths, is_shared=is_shared, side=side)
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask", loss_only=True)
    with packing(way) if way else torch.enable_grad():
        found, wanted = model(**given), stock(**given).loss
        assert share_of_the_products(model, stock, given) < (0.6 if is_shared else 0.9)
    assert (found.logits, list(found)) == (None, ["loss"])
    assert_close(found.loss, wanted)
    assert_close(slopes(model, found.loss), slopes(stock, wanted), rtol=1e-3, atol=1e-4)
    assert ml.explain_masking(model).skipped > (0.4 if is_shared else 0.05)
    assert model.eval()(**given).logits is not None


@pytest.mark.parametrize("trains_the_head", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_logits_never_exist_whole(trains_the_head, checkpoints, monkeypatch):
    monkeypatch.setattr(chunks, "_LOGITS_IN_A_CHUNK", 0)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 16)
    stock = tiny(
        "gemma2", vocab_size=20_000, num_hidden_layers=1, layer_types=["full_attention"]
    ).train()
    stock.lm_head.requires_grad_(trains_the_head)
    checkpoints and stock.gradient_checkpointing_enable()
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask", loss_only=True)
    given = answers([500], prompt=4)
    assert_close(
        *[slopes(own, 3 * own(**given).loss) for own in (model, stock)], rtol=1e-3, atol=1e-4
    )
    peak = peak_bytes(lambda: model(**given).loss.backward(), torch.device("cpu"))
    assert peak < 500 * 20_000 * 4 / 2


def test_a_batch_without_a_label():
    stock, given = tiny("llama").train(), answers((0, 0))
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask", loss_only=True)
    assert (
        model(**given, num_items_in_batch=5).loss == stock(**given, num_items_in_batch=5).loss == 0
    )


@pytest.mark.parametrize("kept", [3, torch.tensor([13, 2, -1])], ids=str)
@pytest.mark.parametrize("is_shared", [False, True])
def test_logits_to_keep(kept, is_shared):
    stock = tiny("llama", num_hidden_layers=2)
    given = answers(is_shared=is_shared) | {"labels": None, "logits_to_keep": kept}
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    found, wanted = (own(**given) for own in (model, stock))
    assert_close(found.logits, wanted.logits)
    assert_close(found.past_key_values.layers[1].keys, wanted.past_key_values.layers[1].keys)
    assert_close(
        slopes(model, found.logits.sin().sum()),
        slopes(stock, wanted.logits.sin().sum()),
        rtol=1e-3,
        atol=1e-4,
    )
    assert share_of_the_products(model, stock, given) < (0.55 if is_shared else 0.85)


@pytest.mark.parametrize("lengths", [(4, 4), (5, 1)])
@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_a_classifier_computes_the_last_layer_for_the_token_that_it_reads(kind, lengths):
    config = tiny(kind.lower(), num_hidden_layers=1, is_decoder=False, pad_token_id=0).config
    stock = getattr(transformers, f"{kind}ForSequenceClassification")(config).eval()
    given = answers(lengths, is_shared=False) | {"labels": None}
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    assert_close(model(**given).logits, stock(**given).logits)
    assert share_of_the_products(model, stock, given) < 0.65


class Causal(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.table, self.first, self.second = (
            nn.Embedding(VOCABULARY, 64),
            nn.Linear(64, 64),
            nn.Linear(64, 64),
        )
        self.gate, self.term = nn.Parameter(torch.zeros(())), term

    def forward(self, ids):
        x = self.table(ids)
        x = self.first(x + self.gate * self.term(x))[:, None]
        return self.second(F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0])


def attending(mask):
    def attend(x):
        steps = torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask(steps[:, None], steps))[:, 0]

    return attend


TERMS = {
    "by position": (lambda x: x.sin() * torch.arange(x.shape[1])[:, None], True),
    "a window": (attending(lambda query, key: (key <= query) & (key > query - 3)), True),
    "one key ahead": (attending(lambda query, key: key <= query + 1), False),
    "all keys": (lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0], False),
    "a mean": (lambda x: x.mean(1, True), False),
    "the next": (lambda x: x.roll(-1, 1), False),
    "the length": (lambda x: x * x.shape[1], False),
    "from the end": (lambda x: x * torch.arange(x.shape[1]).flip(0)[:, None], False),
    "dropout": (lambda x: F.dropout(x, 0.5), False),
}


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize("front", [ml.mask_model, ml.masked_vmap])
def test_a_prefix_runs_once_only_where_that_changes_nothing_even_behind_a_gate(name, front):
    (term, is_shared), given = (
        TERMS[name],
        answers((4, 4, 4) if name != "the length" else (4, 4, 3)),
    )
    stock, ids, mask = Causal(term), given["input_ids"], given["attention_mask"]
    model = front(copy.deepcopy(stock), {"mask": {"ids": 1}})
    model(ids, mask=mask)
    assert (ml.explain_masking(model).skipped > 0.2) == is_shared
    for own in (model, stock):
        next(x for x in own.parameters() if not x.ndim).data.fill_(1)
    found = model(ids, mask=mask)
    found = found[0] if front is ml.masked_vmap else found
    if name == "dropout":
        assert not torch.equal(found[0, :12], found[1, :12])
    else:
        wanted = [stock(x[own.bool()][None])[0] for x, own in zip(ids, mask, strict=True)]
        assert_close(found[mask.bool()], torch.cat(wanted))


def test_other_positions_or_token_types_make_another_prefix():
    stock, given = tiny("llama"), answers((4, 4, 4, 4)) | {"labels": None}
    given["position_ids"] = torch.arange(16) * torch.tensor([[1], [2], [1], [1]])
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    assert_close(model(**given).logits, stock(**given).logits)
    assert 0.2 < ml.explain_masking(model).skipped < 0.4


@pytest.mark.parametrize("is_exact", [False, True])
def test_loss_only_in_a_trainer(is_exact, tmp_path):
    stock = tiny("llama", num_hidden_layers=1)
    rows = [{key: x[0] for key, x in answers([n], 4).items()} for n in (2, 9, 4, 5)]

    def collate(own):
        return {
            key: nn.utils.rnn.pad_sequence(
                [row[key] for row in own], True, -100 * (key == "labels")
            )
            for key in own[0]
        }

    def trained(model, kind):
        options = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "max_steps": 2,
            "optim": "sgd",
        }
        options |= {
            "learning_rate": 0.5,
            "report_to": "none",
            "save_strategy": "no",
            "use_cpu": True,
            "disable_tqdm": True,
        }
        trainer = kind(
            model, transformers.TrainingArguments(tmp_path, **options), collate, rows, rows
        )
        return (
            trainer.train().training_loss,
            trainer.predict(rows).predictions.shape,
            model.state_dict(),
        )

    kind = (
        type("Exact", (ExactLossMixin, transformers.Trainer), {})
        if is_exact
        else transformers.Trainer
    )
    found = trained(ml.mask_model(copy.deepcopy(stock), "attention_mask", loss_only=True), kind)
    assert_close(found, trained(stock, kind), rtol=1e-4, atol=1e-4)
