"""Packed documents. The oracle is the stock model on each document by itself."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import masked_layers as ml
from benchmarks.measure import peak_bytes

from ..families import VOCABULARY, tiny
from ..one_by_one import packing

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]


def texts(*lengths):
    return [torch.randint(3, VOCABULARY, [length]) for length in lengths]


def flattened(documents, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    return collate([{"input_ids": x.tolist()} for x in documents])


def slopes(model, loss):
    found = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


@pytest.mark.parametrize("lengths", [(9, 3, 5), (32, 32), (30, 3, 3, 3, 3, 3, 3)], ids=str)
@pytest.mark.parametrize(
    ("family", "route"), [("llama", "graph"), ("lfm2", "graph"), ("mamba", "loop")]
)
def test_a_row_of_the_flattening_collator(family, route, lengths):
    stock, documents = tiny(family).train(), texts(*lengths)
    alone = [stock(x[None], labels=x[None]) for x in documents]
    total = sum(own.loss * (len(x) - 1) for own, x in zip(alone, documents, strict=True))
    loss = total / (sum(lengths) - len(lengths))
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    found = model(**flattened(documents, return_flash_attn_kwargs=True, return_seq_idx=True))
    assert ml.explain_masking(model).route == route
    assert_close(found.logits, torch.cat([own.logits for own in alone], 1), rtol=1e-4, atol=1e-4)
    assert_close(found.loss, loss)
    assert_close(slopes(model, found.loss), slopes(stock, loss), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_convention_beside_a_mask(name, side):
    stock, documents = tiny("lfm2"), texts(4, 3, 5)
    rows = [documents[:2], documents[2:]]
    ids, mask = ml.pad_sequences([torch.cat(own) for own in rows], padding_side=side)
    told = {
        "position_ids": [torch.tensor([0, 1, 2, 3, 0, 1, 2]), torch.arange(5)],
        "seq_idx": [torch.tensor([0] * 4 + [1] * 3), torch.zeros(5).long()],
    }
    value = (
        ml.pad_sequences(told[name], padding_side=side)[0]
        if name in told
        else torch.tensor([0, 4, 7, 14])
    )
    wanted = torch.cat([stock(x[None]).logits[0] for x in documents])
    model = ml.mask_model(stock, "attention_mask")
    assert_close(model(ids, attention_mask=mask.long(), **{name: value}).logits[mask], wanted)


def test_the_positions_of_left_padding_are_no_documents():
    model, (ids, mask) = tiny("llama"), ml.pad_sequences(texts(5, 2), padding_side="left")
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    classify = ml.mask_model(
        transformers.LlamaForSequenceClassification(model.config), "attention_mask"
    )
    assert len(classify(ids, mask.long(), positions).logits) == 2


@pytest.mark.parametrize(
    ("positions", "count"),
    [([0, 0, 0, 0], 1), ([0, 0, 1, 1], 1), ([2, 3, 1, 1], 1), ([2, 3, 2, 3], 2), ([7, 8, 0, 0], 3)],
)
def test_only_positions_that_count_and_restart_make_documents(positions, count):
    model = transformers.LlamaForSequenceClassification(tiny("llama", pad_token_id=0).config)
    ml.mask_model(model, "attention_mask")
    assert len(model(texts(4)[0][None], position_ids=torch.tensor([positions])).logits) == count


def test_an_output_without_positions_has_an_entry_for_each_document():
    stock = transformers.LlamaForSequenceClassification(tiny("llama", pad_token_id=0).config).eval()
    documents, labels = texts(6, 3, 4), torch.tensor([1, 0, 1])
    wanted = torch.cat([stock(x[None]).logits for x in documents])
    found = ml.mask_model(stock, "attention_mask")(**flattened(documents) | {"labels": labels})
    assert_close(found.logits, wanted)
    assert_close(found.loss, nn.functional.cross_entropy(wanted, labels))


def test_logits_to_keep_counts_the_columns_of_the_row():
    stock, documents = tiny("lfm2"), texts(6, 2)
    wanted = torch.cat([stock(x[None]).logits for x in documents], 1)
    given = flattened(documents) | {"labels": None, "logits_to_keep": 3}
    assert_close(ml.mask_model(stock, "attention_mask")(**given).logits, wanted[:, -3:])


def test_a_cache_cannot_keep_documents_apart():
    model = ml.mask_model(tiny("llama"), "attention_mask")
    with pytest.raises(RuntimeError, match="cannot keep packed documents apart"):
        model(**flattened(texts(3, 2)), past_key_values=transformers.DynamicCache())


class Mixer(nn.Module):
    def __init__(self, has_a_graph):
        super().__init__()
        self.conv, self.has_a_graph = nn.Conv1d(3, 3, 3, padding=1), has_a_graph

    def forward(self, x):
        y = self.conv(x) * (1 if self.has_a_graph else len(x[0, 0].tolist()) ** 0)
        return y - y.mean(2, True), y.amax(2), y.mT @ y


@pytest.mark.parametrize(
    "numbers",
    [[[1, 1, 1, 2, 2, 0], [0, 7, 3, 3, 0, 3]], [[4, 4, 4, 1, 1, 1]], [[2, 2, 2]]],
    ids=str,
)
@pytest.mark.parametrize("way", [None, "rows", "samples", "loop"])
@pytest.mark.parametrize("front", [ml.mask_model, ml.masked_vmap])
def test_a_mask_of_documents_under_both_fronts(front, way, numbers):
    stock, mask = Mixer(way != "loop").double(), torch.tensor(numbers)
    x = torch.randn(len(mask), 3, mask.shape[1]).double().where(mask[:, None] > 0, torch.nan)
    spans = [
        (row, slice(int(end - count), int(end)))
        for row, own in enumerate(mask)
        for counts in [own.unique_consecutive(return_counts=True)[1]]
        for end, count in zip(counts.cumsum(0), counts, strict=True)
        if own[end - 1]
    ]
    model = front(copy.deepcopy(stock), {"mask": {"x": 2}}, mask_means="documents")
    with packing(way if way != "loop" else None):
        found = model(x, mask=mask)
    assert ml.explain_masking(model).route == ("loop" if way == "loop" else "graph")
    if front is ml.masked_vmap:
        found, masks = found
        assert torch.equal(masks[0], mask[:, None] > 0)
    assert (found[0].shape, len(found[1])) == (x.shape, len(spans))
    for number, (row, span) in enumerate(spans):
        y, top, pairs = (own[0] for own in stock(x[row : row + 1, :, span]))
        assert_close(found[0][row, :, span], y)
        assert_close(found[1][number], top)
        assert_close(found[2][number, : len(pairs), : len(pairs)], pairs)


def test_the_error_for_such_a_mask_names_the_option():
    model = ml.mask_model(nn.Linear(2, 2))
    with pytest.raises(ValueError, match='mask_means="documents"'):
        model(torch.ones(1, 4, 2), mask=torch.tensor([[1, 1, 2, 0]]))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_memory_follows_the_tokens(attention):
    model = ml.mask_model(
        tiny("llama", num_hidden_layers=1, vocab_size=512).train(), "attention_mask"
    )
    model.set_attn_implementation(attention)

    def peak(*lengths):
        given = flattened(texts(*lengths))
        model(**given).loss.backward()
        return peak_bytes(lambda: model(**given).loss.backward(), torch.device("cpu"))

    assert peak(1000, *[10] * 100) < 1.5 * peak(1000, 999)
