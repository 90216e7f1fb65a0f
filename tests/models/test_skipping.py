"""Leaving the padding out changes no included result, and does save arithmetic."""

import copy
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import masked_layers as ml
from benchmarks.measure import peak_bytes
from masked_layers._functional import costs
from masked_layers._losses import chunks

from .. import padded_models as models
from ..architectures import ARCHITECTURES
from ..as_alone import Function, assert_as_alone
from ..one_by_one import pad
from ..padded_models import MODELS, is_as_alone

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:transformers", "ignore::UserWarning:torch"
)


@pytest.fixture
def always(monkeypatch):
    """At test sizes skipping would never pay."""
    monkeypatch.setattr(costs, "_ON_CPU", costs.Costs(0, 0, None))


@pytest.fixture(params=["graph", "loop"])
def route(request):
    if request.param == "loop":
        request.getfixturevalue("no_graphs")
    return request.param


def flops(job):
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = MagicMock(parents={"Global"})  # whose hooks would force the plain path
    with counter:
        job()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow(cases=6)
def test_whole_models_stay_as_they_are_alone(name, always, route):
    case = MODELS[name]
    model, (x, mask) = case.model(), case.batch()
    wanted = case.alone(model, x, mask)
    ml.mask_model(model, case.mask, if_unsure="raise", skip_padding=True)
    found = case.run(model, x, mask, is_masked=True)
    assert found.isfinite().all()
    assert is_as_alone(found, wanted, model)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "distilbert", "hubert_ctc"])
@pytest.mark.slow(cases=2)
def test_no_product_runs_on_the_padding(name, always, route):
    case = MODELS[name]
    model, (x, mask) = case.model(), case.batch()
    alone, padded = (
        flops(lambda: case.alone(model, x, mask)),
        flops(lambda: case.run(model, x, mask)),
    )
    ml.mask_model(model, case.mask, skip_padding=True)
    # A graph lays the samples end to end for a convolution, with a gap between them.
    most = 1.01 if route == "loop" else 1.1
    assert flops(lambda: case.run(model, x, mask)) <= most * alone < 0.8 * padded
    assert ml.explain_masking(model).route == route


@pytest.mark.parametrize("name", ["bert", "llama", "wav2vec2"])
def test_a_packed_graph_runs_no_product_on_the_padding_and_saves_less(name, always):
    own = ARCHITECTURES[name]
    model, lengths = own.build(), [max(own.lengths), *[max(own.lengths) // 3] * 3]
    model.config.use_cache = False
    samples = [own.make(1, n) for n in lengths]
    inputs = own.inputs(*pad(samples, [1], more=0, garbage=0))
    batched = ml.masked_vmap(model, {"attention_mask": {own.input: 1}}, fullgraph=True)
    ours, stock = lambda: batched(**inputs)[0][0], lambda: model(**inputs)[0]
    ours()
    alone = flops(lambda: [model(x) for x in samples])
    assert flops(ours) <= 1.1 * alone < 0.8 * flops(stock)
    peaks = [peak_bytes(job, torch.device("cpu")) for job in (ours, stock)]
    assert peaks[0] < 0.8 * peaks[1]


class Causal(nn.Module):
    def forward(self, x):
        heads = x[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]


@pytest.mark.every_case
@pytest.mark.parametrize("way", ["function", "masked_vmap", "mask_model", "MaskedSequential"])
def test_causal_attention_builds_no_square_mask(way, monkeypatch):
    monkeypatch.setattr(costs, "_ON_CPU", costs.Costs(1e30, 1e30, None))  # so nothing is skipped
    x, mask = torch.randn(4, 2048, 4), ml.lengths_to_mask([2048, 2000, 1000, 7])
    run = {
        "function": lambda x, mask: ml.masked_attention(*[x[:, None]] * 3, mask, is_causal=True)[
            :, 0
        ],
        "masked_vmap": ml.masked_vmap(Causal(), {"mask": {"x": 1}}, fullgraph=True),
        "mask_model": ml.mask_model(Causal(), if_unsure="raise"),
        "MaskedSequential": ml.MaskedSequential(nn.Sequential(Causal()), channels_last=True),
    }[way]
    y = run(x, mask=mask)
    assert_close((y if torch.is_tensor(y) else y[0])[2, :1000], Causal()(x[2:3, :1000])[0])
    assert peak_bytes(lambda: run(x, mask=mask), x.device) < 2048**2


def test_a_toy_batch_takes_the_plain_path():
    case = MODELS["distilbert"]
    model, (x, mask) = case.model(), case.batch()
    padded = flops(lambda: case.run(model, x, mask))
    ml.mask_model(model, case.mask, skip_padding=True)
    assert flops(lambda: case.run(model, x, mask)) == padded


class Adapted(nn.Module):
    """As LoRA wraps a layer."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(16, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("setting", ["plain", "autocast", "adapter", "checkpoint", "reentrant"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow(cases=3)
def test_the_loss_and_every_gradient_in_training(setting, side, always, route):
    model, mask = (
        models.text("LlamaForCausalLM").model().float().train(),
        ml.lengths_to_mask([9, 4, 2], padding_side=side),
    )
    ids, attention = torch.randint(4, 50, mask.shape), model.model.layers[0].self_attn
    if setting == "adapter":
        attention.q_proj = Adapted(attention.q_proj)
    if setting in ("checkpoint", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": setting == "reentrant"})
    results = []
    for skip_padding in (False, True):
        ml.mask_model(model, "attention_mask", if_unsure="raise", skip_padding=skip_padding)
        model.zero_grad()
        with torch.autocast("cpu", enabled=setting == "autocast"):
            loss = model(ids, attention_mask=mask.long(), labels=ids, use_cache=False).loss
        loss.backward()
        results.append([loss, *[parameter.grad for parameter in model.parameters()]])
    slack = 3e-2 if setting == "autocast" else 1e-5
    assert_close(*results, rtol=slack, atol=slack)
    assert ml.explain_masking(model).route == route, ml.explain_masking(model)


def test_a_model_that_reads_beyond_a_sample_raises_as_that_sample_does(always):
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x[:, 5]))
    x, mask = torch.randn(2, 7, 4), ml.lengths_to_mask([7, 3])
    with pytest.raises(IndexError):
        ml.mask_model(model, skip_padding=True)(x, mask=mask)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, **options)


ENCODERS = {
    "speech": lambda: [
        *(nn.Conv1d(4, 6, 3, 2), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 6), nn.PReLU(6)),
        nn.TransformerEncoder(
            encoder_layer(norm_first=True), 2, nn.LayerNorm(6), enable_nested_tensor=False
        ),
        *(nn.GRU(6, 3, bidirectional=True), nn.RMSNorm(6), nn.MultiheadAttention(6, 2)),
    ],
    "text": lambda: [
        nn.Embedding(9, 6),
        encoder_layer(batch_first=True),
        nn.Linear(6, 3),
        nn.Softmax(-1),
    ],
    "same": lambda: [
        *(nn.Conv1d(4, 6, 5, padding=2), nn.ReLU(), nn.Conv1d(6, 6, 2, padding="same", dilation=3)),
        *(
            nn.BatchNorm1d(6).eval(),
            nn.Sigmoid(),
            nn.Conv1d(6, 2, 3, padding=1),
            nn.GroupNorm(1, 2),
        ),
    ],
}


def by_hand(layers, x):
    """One sample `[1, L, C]`."""
    for layer in layers:
        if isinstance(layer, (nn.Conv1d, nn.PReLU, nn.BatchNorm1d, nn.GroupNorm)):
            x = layer(x.mT).mT
        elif isinstance(layer, (nn.GRU, nn.MultiheadAttention)):
            x = layer(*[x[0]] * (1 if isinstance(layer, nn.GRU) else 3))[0][None]
        else:
            x = layer(x[0])[None]
    return x


@pytest.mark.every_case
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("how", ["plain", "skipping", "hooked"])
@pytest.mark.parametrize("name", ENCODERS)
def test_whole_encoders_with_channels_last(name, how, side, request):
    layers = [layer.double() for layer in ENCODERS[name]()]
    block, mask = (
        ml.MaskedSequential(*layers, channels_last=True),
        ml.lengths_to_mask([19, 11, 0, 5], 20, padding_side=side),
    )
    x = torch.randint(9, mask.shape) if name == "text" else torch.randn(4, 20, 4).double()
    wanted = [
        by_hand(layers, row[own][None])[0] for row, own in zip(x, mask, strict=True) if own.any()
    ]
    x = ml.fill_padding(x, mask, 99 if name == "text" else torch.nan)
    plain, calls = flops(lambda: block(x, mask)), []
    if how != "plain":
        request.getfixturevalue("always")
    hooked = [
        part
        for part in block.modules()
        if isinstance(part, (nn.Conv1d, nn.TransformerEncoderLayer))
    ]
    for part in hooked if how == "hooked" else ():
        part.register_forward_hook(lambda *_: calls.append(1))
    y, new = copy.copy(block)[:](x, mask)
    assert len(calls) == len(hooked) * (how == "hooked")
    assert_close(y[new], torch.cat(wanted))
    assert not y[~new].any()
    assert_close(
        *(
            torch.autograd.grad(t.sin().sum(), [*block.parameters()])
            for t in (y[new], torch.cat(wanted))
        )
    )
    assert how != "skipping" or flops(lambda: block(x, mask)) < 0.75 * plain


def test_batch_statistics_of_samples_laid_end_to_end(always):
    layers, mask = [nn.Conv1d(4, 3, 3, padding=1), nn.BatchNorm1d(3)], ml.lengths_to_mask([9, 4])
    twin, x = copy.deepcopy(layers[1]), torch.randn(2, 4, 9)
    wanted = twin(torch.cat([layers[0](x[0]), layers[0](x[1, :, :4])], 1).T)
    assert_close(ml.MaskedSequential(*layers)(x, mask)[0].mT[mask], wanted)
    assert_close(layers[1].state_dict(), twin.state_dict())


def test_an_encoder_with_channels_last_compiles_whole():
    layers = [nn.Linear(4, 6), nn.Conv1d(6, 6, 3), encoder_layer(), ml.MaskedMean(1, eps=0)]
    block, x = ml.MaskedSequential(*layers, channels_last=True), torch.randn(2, 9, 4)
    torch.compiler.reset()
    y, _ = torch.compile(block, backend="eager", fullgraph=True)(x, ml.lengths_to_mask([9, 5]))
    assert_close(y[1:], by_hand(layers[:3], x[1:, :5]).mean(1))


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1, "weight": torch.arange(1.0, 8).double()}],
    ids=["plain", "weighted"],
)
@pytest.mark.parametrize("share", [0.7, 1])
def test_the_chunked_loss_has_torchs_derivatives(options, share, monkeypatch):
    monkeypatch.setattr(chunks, "_LOGITS_IN_A_CHUNK", 1)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((3, 300, 4), (7, 4), (7,))]
    labels = torch.randint(7, (3, 300)).where(torch.rand(3, 300) < share, -100)
    ours = {"class_weight" if name == "weight" else name: value for name, value in options.items()}
    found = ml.masked_linear_cross_entropy(*inputs[:2], labels, bias=inputs[2], **ours)
    wanted = F.cross_entropy(F.linear(*inputs).flatten(0, 1), labels.flatten(), **options)

    def derivatives(loss):
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        again = torch.autograd.grad(loss, inputs, create_graph=True)
        return loss, first, torch.autograd.grad(sum(g.square().sum() for g in again), inputs)

    assert_close(derivatives(found), derivatives(wanted))


@pytest.mark.parametrize("reduction", ["mean", "sum", "tally"])
def test_a_reduced_loss_in_chunks_takes_three_products(reduction, monkeypatch):
    monkeypatch.setattr(chunks, "_LOGITS_IN_A_CHUNK", 1)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((900, 4), (7, 4))]
    labels, weights, found = torch.randint(7, (900,)), torch.rand(900).double() + 0.1, []

    def job():
        loss = ml.masked_linear_cross_entropy(*inputs, labels, weights=weights, reduction=reduction)
        found.extend(torch.autograd.grad(3 * getattr(loss, "total", loss), inputs))

    with torch.profiler.profile() as profile:
        job()
    products = [e.count for e in profile.key_averages() if e.key in ("aten::mm", "aten::addmm_")]
    assert sum(products) == 3 * -(-900 // chunks.rows_in_a_chunk(7)) > 3
    total = 3 * F.cross_entropy(F.linear(*inputs), labels, reduction="none") @ weights
    assert_close(
        found, torch.autograd.grad(total / (weights.sum() if reduction == "mean" else 1), inputs)
    )


def test_the_losss_memory_does_not_grow_with_the_tokens():
    def peak(tokens):
        hidden, head = (
            torch.randn(tokens, 2, requires_grad=True),
            torch.randn(2**15, 2, requires_grad=True),
        )
        labels = torch.randint(9, (tokens,))
        return peak_bytes(
            lambda: ml.masked_linear_cross_entropy(hidden, head, labels).backward(), head.device
        )

    assert peak(2000) < 1.02 * peak(200)


def test_our_row_wise_operations_under_mask_model():
    pool, head = ml.MaskedAttentionPool(4).double(), torch.randn(5, 4).double()

    def run(x):
        y = ml.masked_attention(*[x.mT[:, None]] * 3, x[:, 0] > -9, is_causal=True)[:, 0]
        each = ml.masked_linear_cross_entropy(y, head, (x[:, 0] > 0).long(), reduction="none")
        return pool(ml.repad(ml.unpad(y, x[:, 0] > -9), x[:, 0] > -9), x[:, 0] > -9), each

    assert_as_alone(run, "right")


@pytest.mark.every_case
@pytest.mark.parametrize("is_changed", [False, True])
def test_an_activation_sees_what_was_written_into_its_input(is_changed, always):
    layers, x = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)), torch.randn(2, 5, 4)
    layers[0].register_forward_hook(lambda _, __, y: y.add_(1) if is_changed else None)
    mask, wanted = ml.lengths_to_mask([5, 2]), layers(x).detach()
    with torch.inference_mode():
        assert_close(ml.mask_model(layers, skip_padding=True)(x, mask=mask)[mask], wanted[mask])
