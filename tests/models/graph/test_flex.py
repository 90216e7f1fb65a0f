"""Flex attention stays in the graph, unless it changes the scores of a long sample."""

import copy

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

import masked_layers as ml

from ...families import VOCABULARY, tiny
from ...one_by_one import assert_matches, pad

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]

GRAPH = "graph" if torch.__version__ >= "2.7" else "loop"  # 2.6 has no mode for its operator
compiled_block_mask = torch.compile(create_block_mask)


@pytest.fixture(autouse=True)
def without_the_compiler_or_gradients():
    """On a CPU, flex attention has no backward."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("family", "longest", "route"),
    [("mistral", 140, GRAPH), ("gemma2", 140, GRAPH), ("gemma2", 513, "loop")],
)
def test_a_language_model(family, longest, route):
    stock = tiny(family, attn_logit_softcapping=0.1, max_position_embeddings=600).eval()
    stock.set_attn_implementation("flex_attention")
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    texts = [torch.randint(3, VOCABULARY, [n]) for n in (longest, 2, 19)]
    ids, mask = ml.pad_sequences(texts, padding_side="left")
    found = model(ids, mask.long()).logits
    explained = ml.explain_masking(model)
    assert (explained.route, explained.graphs) == (route, GRAPH == "graph"), explained.reason
    assert_close(found[mask], torch.cat([stock(x[None]).logits[0] for x in texts]))


def by_sign(x):
    """The first position sees no key."""
    signs, length = x[:, 0, :, 0] > 0, x.shape[2]

    def is_seen(b, h, query, key):
        return (signs[b, query] == signs[b, key]) & (query + h > key)

    return compiled_block_mask(is_seen, 1, 4, length, length, device="cpu")


def by_hand(x):
    blocks = torch.zeros(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    return BlockMask.from_kv_blocks(*blocks, seq_lengths=(x.shape[2], x.shape[2]))


def attend(x, blocks=None, change=None, **options):
    return flex_attention(x, x[:, :2].cos(), x[:, 2:], change, blocks, enable_gqa=True, **options)


SLOPES = torch.tensor([0.5, 0.1, 0.02, 0])


def alibi(score, b, h, query, key):
    return score - SLOPES[h] * (query - key).abs()


def only_earlier(score, b, h, query, key):
    return torch.where(key < query, score, -torch.inf)


def with_a_bias(x):
    bias, length = x @ x.mT.sin(), x.shape[2]
    return attend(x, None, lambda score, b, h, q, k: score + bias[b, h, q, k] + k / length)


PROGRAMS = {
    "no mask": (attend, GRAPH),
    "a mask from values": (lambda x: attend(x, by_sign(x), scale=0.3), GRAPH),
    "statistics": (lambda x: attend(x, return_lse=True), GRAPH),
    "scores by distance": (lambda x: attend(x, by_sign(x), alibi), GRAPH),
    "scores that hide keys": (lambda x: attend(x, None, only_earlier), GRAPH),
    "scores from values": (with_a_bias, GRAPH),
    "statistics of other scores": (lambda x: attend(x, None, alibi, return_lse=True), GRAPH),
    "blocks by hand": (lambda x: attend(x, by_hand(x)), "loop"),
    "blocks that it reads": (lambda x: x * by_sign(x).to_dense().sum(), "loop"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    (run, route), samples = PROGRAMS[name], [torch.randn(1, 4, n, 16) for n in (150, 5, 9)]
    batched = ml.masked_vmap(lambda x: run(x), {"mask": {"x": 2}})
    assert_matches(batched(*pad(samples, [2])), [*map(run, samples)], rtol=1e-5, atol=1e-5)
    explained = ml.explain_masking(batched)
    assert (explained.route, explained.graphs) == (route, int(route == "graph")), explained.reason
