"""A model's loss is what it would be if the batch needed no padding, by either route."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ..architectures import SIZES, WAVE
from ..as_alone import route_of
from ..one_by_one import pad

MASKS = {"mask": {"x": 1, "y": 1}}
BATCHES = [(6, 2, 4), (5, 5), (3, 7, 1, 4), (4, 0, 3), (4,)]


class Model(nn.Module):
    """`run(self, h, y)` gets hidden states `[N, L, 4]` and labels `[N, L]`."""

    def __init__(self, run, gives_states=False):
        super().__init__()
        self.run, self.gives_states, self.mix = run, gives_states, nn.Conv1d(3, 4, 3, padding=1)
        self.register_buffer("beta", torch.zeros(()))
        self.warmth = 0.0

    def hidden(self, x):
        return self.mix(x.mT).mT.tanh()

    def forward(self, x, y):
        h = self.hidden(x)
        return (self.run(self, h, y), h) if self.gives_states else (self.run(self, h, y),)


def rows(hs):
    return torch.cat([h[0] for h in hs])


def pooled(hs):
    return torch.cat([h.mean(1) for h in hs])


def pearson(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / (a.square().sum() * b.square().sum() + 1).sqrt()


def contrast(z):
    return F.cross_entropy(z[:, :2] @ z[:, 2:].T, torch.arange(len(z)))


def two_views(z):
    both, n = torch.cat([z[:, :2], z[:, 2:]]), len(z)
    scores = (both @ both.T).masked_fill(torch.eye(2 * n, dtype=torch.bool), -9)
    return F.cross_entropy(scores, (torch.arange(2 * n) + n) % (2 * n))


def balance(r):
    chosen = F.one_hot(r.argmax(1), 4).to(r.dtype)
    return (chosen.mean(0) * r.softmax(1).mean(0)).sum()


def picked(h, y):
    at = torch.where(y > 0)
    return h[at].square().sum() / (y > 0).sum().clamp_min(1)


def sorted_rows(_, h, y):
    """As a mixture of experts sorts the tokens of a batch, and puts them back."""
    flat = h.flatten(0, 1)
    order = flat[:, 0].argsort()
    return flat[order].sin()[order.argsort()].view(h.shape).cumsum(1).square().mean()


CLASSES = torch.tensor([0.5, 1, 2, 3]).double()
# Each as a model writes it for a batch, and as a formula in the samples' own states and labels.
SUMS = {
    "mean": (lambda _, h, y: h.square().mean(), lambda _, hs, ys: rows(hs).square().mean()),
    "sum": (lambda _, h, y: h.abs().sum(), lambda _, hs, ys: rows(hs).abs().sum()),
    "by_sample": (
        lambda _, h, y: h.mean(1).square().sum(1).mean(),
        lambda _, hs, ys: pooled(hs).square().sum(1).mean(),
    ),
    "smoothed": (
        lambda _, h, y: F.cross_entropy(h.mT, y, CLASSES, ignore_index=0, label_smoothing=0.1),
        lambda _, hs, ys: F.cross_entropy(
            rows(hs), rows(ys), CLASSES, ignore_index=0, label_smoothing=0.1
        ),
    ),
    "time_first": (
        lambda _, h, y: F.cross_entropy(h.transpose(0, 1).reshape(-1, 4), y.T.reshape(-1)),
        lambda _, hs, ys: F.cross_entropy(rows(hs), rows(ys)),
    ),
    "root": (
        lambda _, h, y: F.mse_loss(h[..., 0], y.double()).sqrt() + h.mean() * 2,
        lambda _, hs, ys: (
            F.mse_loss(rows(hs)[:, 0], rows(ys).double()).sqrt() + rows(hs).mean() * 2
        ),
    ),
    "decay": (
        lambda s, h, y: h.mean() + s.mix.weight.square().sum(),
        lambda s, hs, ys: rows(hs).mean() + s.mix.weight.square().sum(),
    ),
    "batchmean": (
        lambda _, h, y: F.kl_div(
            h.log_softmax(2), h.detach().cos().softmax(2), reduction="batchmean"
        ),
        lambda _, hs, ys: (
            F.kl_div(rows(hs).log_softmax(1), rows(hs).detach().cos().softmax(1), reduction="sum")
            / len(hs)
        ),
    ),
    "by_a_mask": (
        lambda _, h, y: h[y > 0].square().mean(),
        lambda _, hs, ys: rows(hs)[rows(ys) > 0].square().mean(),
    ),
    "by_indices": (lambda _, h, y: picked(h, y), lambda _, hs, ys: picked(rows(hs), rows(ys))),
    "last_state": (
        lambda _, h, y: h[torch.arange(len(h)), y.argmax(1)].square().mean(),
        lambda _, hs, ys: (
            torch.stack([h[0, y.argmax()] for h, y in zip(hs, ys, strict=True)]).square().mean()
        ),
    ),
    "two_kinds": (
        lambda _, h, y: torch.cat([h[..., 0].flatten(), h[:, 1:, 1:].flatten()]).exp().mean(),
        lambda _, hs, ys: (
            torch.cat([rows(hs)[:, 0], *[h[0, 1:, 1:].flatten() for h in hs]]).exp().mean()
        ),
    ),
    "sorted": (
        sorted_rows,
        lambda _, hs, ys: rows([h.sin().cumsum(1) for h in hs]).square().mean(),
    ),
}
# The loop cannot know what these mean.
OF_THE_BATCH = {
    "batch_size": (
        lambda s, h, y: h.mean() + s.beta * h.square().sum() / h.shape[0],
        lambda s, hs, ys: rows(hs).mean() + s.beta * rows(hs).square().sum() / len(hs),
    ),
    "entries": (
        lambda _, h, y: h.square().sum() / y.numel(),
        lambda _, hs, ys: rows(hs).square().sum() / len(rows(ys)),
    ),
    "divided_first": (
        lambda _, h, y: (h / len(h)).square().sum(),
        lambda _, hs, ys: (rows(hs) / len(hs)).square().sum(),
    ),
    "pearson": (
        lambda s, h, y: s.beta * pearson(h[..., 0], y.double()),
        lambda s, hs, ys: s.beta * pearson(rows(hs)[:, 0], rows(ys).double()),
    ),
    "variance": (
        lambda _, h, y: h.var() + h.mean(),
        lambda _, hs, ys: rows(hs).var() + rows(hs).mean(),
    ),
    "contrastive": (
        lambda s, h, y: h.mean() + s.warmth * contrast(h.mean(1)),
        lambda s, hs, ys: rows(hs).mean() + s.warmth * contrast(pooled(hs)),
    ),
    "two_views": (lambda _, h, y: two_views(h.mean(1)), lambda _, hs, ys: two_views(pooled(hs))),
    "neighbour": (
        lambda s, h, y: s.beta * (h.mean(1) * h.mean(1).roll(1, 0)).mean(),
        lambda s, hs, ys: s.beta * (pooled(hs) * pooled(hs).roll(1, 0)).mean(),
    ),
    "balance": (lambda _, h, y: balance(h.flatten(0, 1)), lambda _, hs, ys: balance(rows(hs))),
    "covariance": (
        lambda _, h, y: torch.einsum("blc,bld->cd", h, h).square().sum(),
        lambda _, hs, ys: (rows(hs).T @ rows(hs)).square().sum(),
    ),
    "hardest": (
        lambda _, h, y: h.flatten().topk(3).values.mean() + h.max(),
        lambda _, hs, ys: rows(hs).flatten().topk(3).values.mean() + rows(hs).max(),
    ),
}
LOSSES = SUMS | OF_THE_BATCH


def batch(lengths, side="right"):
    xs = [torch.randn(1, n, 3).double() for n in lengths]
    ys = [torch.randint(4, (1, n)).index_fill(1, torch.arange(n)[:1], 2) for n in lengths]
    (x, mask), (y, _) = (pad(own, [1], side, more=int(len({*lengths}) > 1)) for own in (xs, ys))
    return [own for own in zip(xs, ys, strict=True) if own[0].numel()], (x, y), mask


def assert_right(model, formula, lengths, side="right"):
    samples, given, mask = batch(lengths, side)
    found = model(*given, mask=mask)[0]
    wanted = formula(model, [model.hidden(x) for x, _ in samples], [y for _, y in samples])
    learned = list(model.parameters())
    assert_close(*[(loss, torch.autograd.grad(loss, learned)) for loss in (found, wanted)])


@pytest.mark.every_case
@pytest.mark.parametrize("gives_states", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_a_graph_gives_the_batchs_loss_also_once_its_gates_open(name, gives_states):
    run, formula = LOSSES[name]
    model = ml.mask_model(Model(run, gives_states).double(), MASKS)
    for number, lengths in enumerate([BATCHES[0], *BATCHES]):
        assert_right(model, formula, lengths, ["right", "left"][number % 2])
        assert route_of(model) == "graph" or min(len(lengths), *lengths) == 1, ml.explain_masking(
            model
        )
        model.beta.fill_(0.7)
        model.warmth = 0.4


@pytest.mark.every_case
@pytest.mark.parametrize("name", SUMS)
def test_the_loop_joins_sums_and_means(name, no_graphs):
    run, formula = SUMS[name]
    model = ml.mask_model(Model(run).double(), MASKS)
    for lengths in BATCHES[:4]:
        assert_right(model, formula, lengths)
        assert route_of(model) == "loop"


@pytest.mark.every_case
@pytest.mark.parametrize("name", OF_THE_BATCH)
def test_the_loop_raises_for_any_other_loss_even_behind_a_shut_gate(name, no_graphs):
    model = ml.mask_model(Model(OF_THE_BATCH[name][0]).double(), MASKS)
    _, given, mask = batch((6, 2, 4))
    with pytest.raises(RuntimeError, match="cannot vouch.*one by one"):
        model(*given, mask=mask)


def test_the_loop_checks_a_term_that_appears_later(no_graphs):
    def run(self, h, _):
        return h.mean() + (contrast(h.mean(1)) if self.warmth else 0)

    model = ml.mask_model(Model(run).double(), MASKS)
    assert_right(model, lambda _, hs, ys: rows(hs).mean(), (6, 2))
    model.warmth, (_, given, mask) = 1.0, batch((6, 2))
    with pytest.raises(RuntimeError, match="a term of its loss"):
        model(*given, mask=mask)


def by_the_length(_, h, y):
    return h.sum() / h.shape[0] / h.shape[1]


def test_a_bare_length_in_a_loss_needs_samples_of_one_length():
    model = ml.mask_model(Model(by_the_length).double(), MASKS)
    assert_right(model, lambda _, hs, ys: rows(hs).sum() / 12, (4, 4, 4))
    _, given, mask = batch((6, 2))
    line = by_the_length.__code__.co_firstlineno + 1
    with pytest.raises(RuntimeError, match=rf"padded length by itself.*batch_losses.py:{line}"):
        model(*given, mask=mask)


@pytest.mark.parametrize("forces_the_loop", [False, True])
def test_no_grad_within_a_loss_is_kept(forces_the_loop, request):
    def run(_, h, y):
        loss = h.square().mean()
        with torch.no_grad():
            scale = loss.sqrt() + 1
        return loss / scale

    def formula(_, hs, ys):
        loss = rows(hs).square().mean()
        return loss / (loss.detach().sqrt() + 1)

    forces_the_loop and request.getfixturevalue("no_graphs")
    assert_right(model := ml.mask_model(Model(run).double(), MASKS), formula, (6, 2, 4))
    assert route_of(model) == ("loop" if forces_the_loop else "graph")


@pytest.mark.parametrize("name", ["entries", "balance"])
def test_a_small_term_in_bfloat16(name):
    run, formula = LOSSES[name]
    model = Model(lambda s, h, y: (h.float().mean() + 50, run(s, h, y) * 1e-3)).bfloat16()
    samples, (x, y), mask = batch((9, 3, 5, 7))
    wanted = formula(
        model, [model.hidden(x.bfloat16()) for x, _ in samples], [y for _, y in samples]
    )
    found = ml.mask_model(model, MASKS)(x.bfloat16(), y, mask=mask)[0][1]
    assert_close(found, wanted * 1e-3, rtol=2e-2, atol=0)


def test_a_reduction_of_everything_is_each_samples_own_also_after_a_batch_of_zeros():
    model = ml.mask_model(Model(lambda _, h, y: torch.maximum(h, h.max() - 0.5)).double(), MASKS)
    samples, (x, y), mask = batch((5, 5, 5))
    model(x * 0, y, mask=mask)
    wanted = torch.cat([model(*own)[0] for own in samples])
    assert_close(model(x, y, mask=mask)[0], wanted)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3).double())
        self.spread, self.is_careful = torch.ones(3).double(), True

    def forward(self, x):
        if self.is_careful and not self.training:
            return (x - self.mean) / self.spread
        mean, spread = x.mean((0, 1)), x.flatten(0, 1).std(0)
        self.mean.lerp_(mean.detach(), 0.25)
        self.spread = 0.5 * self.spread + 0.5 * spread.detach()
        return (x - mean) / spread


def test_a_batch_norm_by_hand_takes_the_batch_in_training_and_raises_in_eval_mode():
    model, twin = ml.mask_model(ByHand()), ByHand()
    for lengths in [(6, 2, 4), (5, 5), (7, 4), (6, 2, 4)]:
        _, (x, _), mask = batch(lengths, "left")
        found, wanted = model(x.requires_grad_(), mask=mask)[mask], twin(x[mask][None])[0]
        assert_close(*[(y, torch.autograd.grad(y.sin().sum(), x)) for y in (found, wanted)])
        assert_close((model.mean, model.spread), (twin.mean, twin.spread))
    assert (route_of(model), ml.explain_masking(model).graphs) == ("graph", 1)
    assert_close(model.eval()(x, mask=mask)[mask], twin.eval()(x[mask]))
    model.is_careful = False
    with pytest.raises(RuntimeError, match=r"batch axis in eval mode.*batch_losses.py:\d+"):
        model(x, mask=mask)


def test_the_loop_refuses_a_batch_norm_by_hand(no_graphs):
    _, (x, _), mask = batch((6, 2))
    model = ml.mask_model(Model(lambda s, h, y: h - s.beta * h.mean((0, 1))).double(), MASKS)
    with pytest.raises(RuntimeError, match=r"reduces over the batch axis, at .*batch_losses.py"):
        model(x, x[..., 0], mask=mask)


QUIET = dict.fromkeys(
    ["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout"], 0.0
)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_wav2vec2s_ctc_loss(reduction):
    config = transformers.Wav2Vec2Config(
        **SIZES, **WAVE, **QUIET, vocab_size=7, ctc_loss_reduction=reduction
    )
    model, clips = transformers.Wav2Vec2ForCTC(config), [torch.randn(n) for n in (900, 433, 610)]
    labels = torch.tensor([[1, 2, 3, 4], [5, -100, -100, -100], [2, 2, 6, -100]])
    each = torch.stack(
        [model(x[None], labels=y[None]).loss for x, y in zip(clips, labels, strict=True)]
    )
    x, mask = ml.pad_sequences(clips, value=torch.nan)
    found = ml.mask_model(model, "attention_mask")(x, mask.long(), labels=labels).loss
    pairs = [
        (y, torch.autograd.grad(y, model.lm_head.weight))
        for y in (found, getattr(each, reduction)())
    ]
    assert_close(*pairs, rtol=1e-4, atol=1e-4)
    assert route_of(model) == "graph", ml.explain_masking(model)


def test_the_balancing_loss_of_experts():
    config = transformers.MixtralConfig(
        **SIZES, num_key_value_heads=2, vocab_size=9, output_router_logits=True
    )
    stock, texts = (
        transformers.MixtralForCausalLM(config),
        [torch.randint(9, [n]) for n in (9, 3, 6)],
    )
    ids, mask = ml.pad_sequences(texts)
    given = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    found, wanted = model(**given), stock(**given)  # which masks its own losses, on this side
    assert_close((found.loss, found.aux_loss), (wanted.loss, wanted.aux_loss))
    assert_close(found.router_logits[1][mask.flatten()], wanted.router_logits[1][mask.flatten()])
    assert route_of(model) == "graph", ml.explain_masking(model)


def test_clip_holds_each_text_against_each_image():
    text = SIZES | {"vocab_size": 20, "eos_token_id": 19, "bos_token_id": 1}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=SIZES | {"image_size": 8, "patch_size": 4}
    )
    stock, images = transformers.CLIPModel(config), torch.randn(3, 3, 8, 8)
    texts = [torch.cat([torch.randint(2, 19, [n]), torch.tensor([19])]) for n in (6, 1, 3)]
    (ids, mask), left = ml.pad_sequences(texts), ml.pad_sequences(texts, padding_side="left")
    wanted = stock(ids, images, mask.long(), return_loss=True)
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask")
    found = model(left[0], images, left[1].long(), return_loss=True)
    assert_close((found.loss, found.logits_per_image), (wanted.loss, wanted.logits_per_image))
    grads = [
        torch.autograd.grad(y.loss, own.logit_scale) for y, own in ((found, model), (wanted, stock))
    ]
    assert_close(*grads)
    assert route_of(model) == "graph", ml.explain_masking(model)
