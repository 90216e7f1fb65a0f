"""audit_padding, assert_padding_invariant and PaddingReport, on planted leaks and clean models."""

import copy
import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import masked_layers as ml
from masked_layers._audit.compare import Recording

from ..zoo import Net

RIGHT = ml.lengths_to_mask([12, 7, 4])
LEFT, HOLES = RIGHT.flip(1), torch.arange(12).expand(3, -1) % 5 != 2
ALL_FOR_IDS = ["amount", "content", "batch", "parameters", "training"]
MASKS = pytest.mark.parametrize("mask", [RIGHT, LEFT, HOLES], ids=["right", "left", "holes"])


def around(middle, apply=lambda layer, h, mask: layer(h.mT).mT):
    """A clean model with `middle` in it."""

    def run(self, x, mask):
        hidden = ml.fill_padding(self.first(x), mask)
        return ml.masked_pool(self.last(self.drop(apply(self.middle, hidden, mask))), mask)

    return Net(run, first=nn.Linear(5, 6), middle=middle, drop=nn.Dropout(), last=nn.Linear(6, 2))


def audit(model, mask=RIGHT, dtype=torch.float32, **options):
    x = ml.fill_padding(torch.randn(*mask.shape, 5), mask).to(dtype)
    return ml.audit_padding(model.to(dtype), {"x": x, "mask": mask}, "mask", **options)


def found(report):
    return [(leak.module, leak.probe) for leak in report.leaks]


def masked_norm(layer, hidden, mask):
    return layer(hidden.mT, mask).mT


@MASKS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: around(nn.Conv1d(6, 6, 3, padding=1)),
        lambda: around(ml.MaskedBatchNorm(6), masked_norm),
        lambda: around(ml.MaskedGroupNorm(2, 6), masked_norm),
        lambda: around(
            nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2),
            lambda layer, hidden, mask: layer(hidden, src_key_padding_mask=~mask),
        ),
    ],
    ids=["conv", "batch_norm", "group_norm", "transformer"],
)
def test_clean_models_pass_and_rounding_raises_no_alarm(build, mask, dtype):
    report = audit(build(), mask, dtype)
    assert report.ok, str(report)
    assert {"content", "training", "gradient"} <= set(report.checked)
    assert not report.skipped


@pytest.mark.parametrize("mask", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("middle", "probe", "fix"),
    [
        (nn.GroupNorm(2, 6), "amount", "MaskedGroupNorm"),
        (nn.InstanceNorm1d(6), "amount", "MaskedInstanceNorm"),
        (nn.BatchNorm1d(6), "training", "MaskedBatchNorm"),
        (nn.Softmax(-1), "amount", "masked_softmax"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_names_the_layer_and_the_fix(middle, probe, fix, mask, dtype):
    model = Net(
        lambda self, x, _: self.middle(self.first(x).mT), first=nn.Linear(5, 6), middle=middle
    )
    report = audit(copy.deepcopy(model), mask, dtype)
    assert found(report) == [("middle", probe)]
    assert all(part in str(report) for part in ("middle", type(middle).__name__, probe, fix))


@MASKS
def test_a_convolution_over_unzeroed_padding(mask):
    convs = nn.Sequential(nn.Conv1d(5, 6, 1), nn.ReLU(inplace=True), nn.Conv1d(6, 6, 3, padding=1))
    report = audit(Net(lambda self, x, _: self.convs(x.mT), convs=convs), mask)
    assert found(report) == [("convs.2", "content" if mask is HOLES else "amount")]


def test_a_bidirectional_rnn():
    model = around(nn.LSTM(6, 3, batch_first=True, bidirectional=True), lambda f, h, _: f(h)[0])
    assert "pack_padded_sequence" in audit(model).leaks[0].fix


@MASKS
def test_a_leak_in_a_parents_own_forward(mask):
    block = Net(lambda self, h, _: self.inner(h - h.mean(1, True)), inner=nn.Linear(5, 5))
    model = Net(
        lambda self, x, mask: self.block(self.first(x), mask), first=nn.Linear(5, 5), block=block
    )
    assert [leak.module for leak in audit(model, mask).leaks] == ["block"]
    assert [leak.module for leak in audit(block, mask).leaks] == [""]


def test_a_leak_that_only_other_content_shows():
    model = Net(lambda _, x, mask: x.sum(1) / mask.sum(1, keepdim=True))
    assert found(audit(model)) == [("", "content")]


def test_a_fixed_length_model():
    def build(clean):
        def run(self, x, mask):
            return self.head((ml.fill_padding(x, mask) if clean else x).flatten(1))

        return Net(run, head=nn.Linear(60, 2))

    assert found(audit(build(clean=False))) == [("", "content")]
    report = audit(build(clean=True))
    assert report.ok
    assert "Not checked: amount" in str(report)


def test_other_ids_in_the_padding():
    tokens = torch.randint(1, 9, RIGHT.shape) * RIGHT

    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4, padding_idx=0)

        def forward(self, tokens):
            return self.table(tokens).sum(1)

    assert found(ml.audit_padding(Bag(), {"tokens": tokens}, RIGHT)) == [("", "content")]
    assert ml.audit_padding(Bag(), {"tokens": tokens}, RIGHT, fixed=["tokens"]).ok


def test_nan_alone_is_the_weaker_finding():
    model = Net(
        lambda self, x, m: self.pool(x, m), pool=Net(lambda _, x, m: (x * m[..., None]).sum(1))
    )
    inputs = {"x": torch.randn(3, 12, 5).masked_fill(~RIGHT[..., None], math.nan), "mask": RIGHT}
    report = ml.audit_padding(model, inputs, "mask")
    assert report.ok
    assert [leak.module for leak in report.nan_leaks] == ["pool"]
    ml.assert_padding_invariant(model, inputs, "mask")
    with pytest.raises(AssertionError, match="Weaker finding"):
        ml.assert_padding_invariant(model, inputs, "mask", nan_safe=True)


def test_a_gradient_that_reaches_the_padding_while_the_values_do_not():
    straight_through = Net(lambda _, h, m: h + (h - h.detach()).mean(1, True))
    model = Net(
        lambda self, x, m: self.trick(self.first(x).relu_(), m),
        first=nn.Linear(5, 5),
        trick=straight_through,
    )
    assert found(audit(model)) == [("trick", "gradient")]


def test_running_statistics_that_count_the_padding():
    def track(self, hidden, _):
        if self.training:
            self.mean.lerp_(hidden.mean(), 0.1)
        return hidden

    tracker = Net(track)
    tracker.register_buffer("mean", torch.zeros(()))
    assert found(audit(around(tracker, lambda f, h, m: f(h, m)))) == [("middle", "training")]


def test_batch_norm_is_found_beside_functional_dropout_and_a_norm_after_pooling():
    def run(self, x, mask):
        hidden = self.norm(F.dropout(ml.fill_padding(x, mask), 0.5, self.training).mT).mT
        return self.head(ml.masked_pool(hidden, mask, "max"))

    model = Net(run, norm=nn.BatchNorm1d(5), head=nn.BatchNorm1d(5))
    assert found(audit(model)) == [("norm", "training")]
    assert audit(model, train=False).ok


@dataclasses.dataclass
class Output:
    single: torch.Tensor
    more: dict


@pytest.mark.parametrize("leaky", [False, True])
@MASKS
def test_nested_outputs_pairs_and_a_module_called_twice(leaky, mask):
    def run(self, x, mask):
        single = self.shared(self.shared(x).relu_())
        pairs = self.mix(single[:, :, None] + single[:, None], ml.pair_mask(mask))
        return Output(single, {"pairs": [pairs, None], "name": "text"})

    def mix(_, pairs, mask):
        return pairs - pairs.mean(2, True) if leaky else ml.masked_center(pairs, mask[..., None], 2)

    report = audit(Net(run, shared=nn.Linear(5, 5), mix=Net(mix)), mask)
    assert [leak.module for leak in report.leaks] == ["mix"] * leaky


@pytest.mark.parametrize(
    "mask", [ml.lengths_to_mask([12, 8, 4]), ml.lengths_to_mask([12, 8, 4]).flip(1)]
)
def test_strides_and_a_class_token(mask):
    def run(self, x, mask):
        return self.down(x.mT), self.norm(torch.cat([x.new_ones(len(x), 1, 5), x], 1))

    report = audit(Net(run, down=nn.Conv1d(5, 3, 2, stride=2), norm=nn.LayerNorm(5)), mask)
    assert report.ok, str(report)


def test_images_with_two_padded_axes():
    mask = ml.pair_mask(ml.lengths_to_mask([8, 5]), ml.lengths_to_mask([6, 8]))
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4))
    inputs = {"input": torch.randn(2, 3, 8, 8)}
    assert found(ml.audit_padding(model, inputs, mask)) == [("1", "amount")]
    assert ml.audit_padding(model[:1], inputs, mask).ok


def test_axes_that_shapes_leave_open_must_be_named():
    model, inputs = nn.Linear(12, 2), {"input": torch.randn(3, 12, 12)}
    with pytest.raises(ValueError, match=r"padded_axes=\{'input': \[1\]\}"):
        ml.audit_padding(model, inputs, RIGHT)
    assert ml.audit_padding(model, inputs, RIGHT, padded_axes={"input": 1}).ok
    assert not ml.audit_padding(model, inputs, RIGHT, padded_axes={"input": -1}).ok


def test_length_first_inputs():
    inputs = {"input": torch.randn(12, 3, 5)}
    assert ml.audit_padding(nn.GRU(5, 4), inputs, RIGHT).leaks  # its final state saw the padding
    assert ml.audit_padding(nn.Linear(5, 4), inputs, RIGHT).ok


def test_labels_or_a_zero_head_do_not_hide_a_leak():
    model = around(nn.GroupNorm(2, 6))
    for parameter in model.last.parameters():
        nn.init.zeros_(parameter)
    assert found(audit(model)) == [("middle", "amount")]


def test_compiled_and_checkpointed_models_and_inference_mode():
    model = around(nn.GroupNorm(2, 6), lambda f, h, _: checkpoint(f, h.mT, use_reentrant=False).mT)
    with torch.inference_mode():
        report = audit(torch.compile(model, backend="eager"))
    assert found(report) == [("_orig_mod.middle", "amount")]
    assert not report.skipped


@pytest.mark.parametrize(
    ("model", "mask", "reason"),
    [
        (Net(lambda _, x, m: x), torch.ones(2, 4, dtype=torch.bool), "no sample has both padding"),
        (Net(lambda _, x, m: x + torch.rand(())), RIGHT, "not repeatable"),
        (Net(lambda _, x, m: None), RIGHT, "no tensor to compare"),
        (Net(lambda _, x, m: x * math.nan), RIGHT, "only NaN"),
    ],
    ids=["no_padding", "random", "no_output", "nan_output"],
)
def test_nothing_checked_does_not_pass(model, mask, reason):
    report = audit(model, mask)
    assert not report
    assert reason in str(report)
    with pytest.raises(AssertionError, match="Nothing could be checked"):
        ml.assert_padding_invariant(model, {"x": torch.ones(*mask.shape, 5), "mask": mask}, "mask")


@pytest.mark.parametrize("fail_at", [None, 1, 4])
def test_the_model_is_left_as_it_was(fail_at):
    calls = itertools.count(1)  # which the audit cannot put back

    def run(self, x, mask):
        self.steps += 1
        self.history.append(1)
        if self.training:
            random.random(), np.random.rand()
        if next(calls) == fail_at:
            raise KeyboardInterrupt
        return self.drop(self.norm(x.mul_(2).mT + self.table(torch.zeros(1).long()).T))

    layers = {
        "norm": nn.BatchNorm1d(5),
        "drop": nn.Dropout(),
        "table": nn.Embedding(1, 5, max_norm=0.1),
    }
    model = Net(run, **layers)
    model.steps, model.history = 0, []
    model.drop.eval()
    model.norm.weight.grad = torch.ones(5)
    handle = model.norm.register_forward_hook(lambda *_: None)
    inputs = {"x": torch.randn(3, 12, 5), "mask": RIGHT}

    def snapshot():
        tensors = [model.state_dict(), inputs, model.norm.weight.grad, torch.get_rng_state()]
        modes = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        rest = [
            modes,
            model.steps,
            model.history,
            model.norm.bias.grad,
            id(model.norm.running_mean),
        ]
        return copy.deepcopy((tensors, [*rest, random.getstate(), np.random.get_state()[2]]))

    before = snapshot()
    if fail_at:
        with pytest.raises(KeyboardInterrupt):
            ml.audit_padding(model, inputs, "mask")
    else:
        assert ml.audit_padding(model, inputs, "mask").leaks
    assert_close(snapshot()[0], before[0], rtol=0, atol=0)
    assert snapshot()[1] == before[1]
    handle.remove()
    assert not model.norm._forward_hooks
    assert torch.backends.mha.get_fastpath_enabled()


def test_memory_stays_near_one_samples_activations(monkeypatch):
    held, shapes = [], Recording.shapes

    def measure(self):
        held.append(sum({t.data_ptr(): t.numel() for t in self.tensors.values()}.values()))
        return shapes(self)

    monkeypatch.setattr(Recording, "shapes", measure)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(5, 5)) for _ in range(10)])
    ml.audit_padding(model, {"input": torch.randn(8, 12, 5)}, ml.lengths_to_mask([11] * 8, 12))
    assert max(held) <= 12 * 11 * 5  # ten outputs and the input, whatever the nesting


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((len, {}, RIGHT), {}, TypeError, "torch.nn.Module"),
        ((nn.ReLU(), (RIGHT,), RIGHT), {}, TypeError, "keyword arguments"),
        ((nn.ReLU(), {"input": RIGHT}, "mask"), {}, ValueError, "one of the inputs"),
        ((nn.ReLU(), {"input": RIGHT}, RIGHT[0]), {}, ValueError, "batch axis"),
        ((nn.ReLU(), {"input": RIGHT}, RIGHT * 0.5), {}, ValueError, "only 0 and 1"),
        ((nn.ReLU(), {"input": RIGHT}, RIGHT), {"padded_axes": {"input": 0}}, ValueError, "size"),
        ((nn.LazyLinear(2), {"input": RIGHT}, RIGHT), {}, ValueError, "lazy"),
    ],
)
def test_errors_teach(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ml.audit_padding(*arguments, **options)


def text_inputs(mask):
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask.long()}


def test_distilbert_from_a_config_passes():
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32
    )
    inputs = text_inputs(RIGHT)
    inputs["labels"] = inputs["input_ids"].masked_fill(~RIGHT, -100)
    report = ml.audit_padding(transformers.DistilBertForMaskedLM(config), inputs, "attention_mask")
    assert (report.ok, report.checked) == (True, ALL_FOR_IDS), str(report)


@pytest.mark.full
def test_gpt2_from_a_config_passes_right_padded_and_needs_positions_left_padded():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model, left = transformers.GPT2LMHeadModel(config), text_inputs(LEFT)
    ml.assert_padding_invariant(model, text_inputs(RIGHT), "attention_mask")
    assert found(ml.audit_padding(model, left, "attention_mask")) == [("transformer", "amount")]
    left["position_ids"] = (LEFT.cumsum(1) - 1).clamp_min(0)
    ml.assert_padding_invariant(model, left, "attention_mask")


@pytest.mark.parametrize(
    "lengths",
    [
        lambda m: m.sum(1) / m.shape[1],
        lambda m: (m.sum(1) / m.shape[1]).tolist(),
        lambda m: m.sum(1).tolist(),
        lambda m: (~m).sum(1),
    ],
    ids=["relative", "relative_list", "list", "amount_of_padding"],
)
@pytest.mark.parametrize("leaky", [False, True])
def test_lengths_in_other_forms(lengths, leaky):
    def run(_, x, given):
        counts = torch.as_tensor(given)
        if counts.is_floating_point():
            counts = (counts * x.shape[1]).round().long()
        elif isinstance(given, torch.Tensor):
            counts = x.shape[1] - counts
        return ml.masked_pool(
            x, ml.lengths_to_mask((counts + leaky).clamp_max(x.shape[1]), x.shape[1])
        )

    inputs = {"x": torch.randn(3, 12, 5), "mask": lengths(RIGHT)}
    report = ml.audit_padding(Net(run), inputs, RIGHT)
    assert (report.ok, report.skipped) == (not leaky, [])


@pytest.mark.parametrize("last_channel", [True, False], ids=["gaps", "and_a_missing_channel"])
@pytest.mark.heavy
def test_gaps_in_single_channels(last_channel):
    mask = (torch.rand(3, 12, 5) > 0.2) & torch.tensor([True] * 4 + [last_channel])
    inputs = {"x": torch.randn(3, 12, 5) * mask, "mask": mask}

    def audit_of(run):
        return ml.audit_padding(Net(run, mix=nn.Linear(5, 3)), inputs, "mask")

    assert found(audit_of(lambda self, x, _: self.mix(x))) == [("mix", "content")]
    assert audit_of(lambda self, x, m: self.mix(ml.fill_padding(x, m))).ok
    assert audit_of(lambda _, x, m: x.exp()).ok  # what stands in a gap is no valid output
    assert audit_of(lambda _, x, m: ml.masked_mean(x, m, 1)).ok


def test_nan_in_a_parameters_gradient_with_ids_for_input():
    def run(self, ids, mask):
        return ml.masked_mean(self.project(self.table(ids)).square().sum(-1).sqrt(), mask)

    model = Net(run, table=nn.Embedding(9, 4, padding_idx=0), project=nn.Linear(4, 4, bias=False))
    inputs = {"x": torch.randint(1, 9, RIGHT.shape) * RIGHT, "mask": RIGHT}
    (leak,) = ml.audit_padding(model, inputs, "mask").leaks
    assert (leak.module, leak.probe, leak.error) == ("", "parameters", math.inf)
    assert "project.weight" in leak.fix


def test_labels_that_look_like_a_mask_or_a_length_raise_no_alarm():
    def run(self, x, mask):
        y = self.conv(x.abs().mT)[:, 0]
        return y, y > 0, (y[:, 0] * 0 + 5).long()

    model = Net(run, conv=nn.Conv1d(5, 1, 3, bias=False))
    nn.init.constant_(model.conv.weight, 0.1)
    assert audit(model).ok


def test_a_loss_does_not_hide_that_samples_mix():
    def build(spread):
        block = Net(lambda _, h, m: h[:, 0] / spread(m.sum(1, keepdim=True)))
        return Net(lambda self, x, m: self.block(x, m).square().mean(), block=block)

    assert found(audit(build(torch.max))) == [("block", "batch")]
    assert "batch" in audit(build(torch.clone)).checked
    assert audit(build(torch.clone)).ok


def test_statistics_of_the_batch_in_eval_mode_are_no_leak():
    report = audit(around(ml.MaskedBatchNorm(6, track_running_stats=False), masked_norm))
    assert report.ok
    assert "Not checked: batch, since middle normalises by the batch" in str(report)


@pytest.mark.parametrize("is_nested", [False, True])
def test_values_that_cancel_exactly_are_not_taken_for_a_table(is_nested):
    def run(self, x, mask):
        return ml.masked_pool(masked_norm(self.norm, x, mask), mask).round(decimals=3) + 0.5

    model = Net(run, norm=ml.MaskedBatchNorm(5, track_running_stats=False))
    report = audit(Net(lambda self, x, m: self.inner(x, m), inner=model) if is_nested else model)
    assert report.ok
    assert "norm normalises by the batch" in str(report)


def test_inputs_in_large_units_do_not_hide_a_small_output():
    model = Net(lambda _, x, m: (x.mean(1) * 1e-6).tanh())
    inputs = {"x": torch.randn(3, 12, 5) * 3000, "mask": RIGHT}
    assert found(ml.audit_padding(model, inputs, "mask")) == [("", "amount")]


class Cache:
    def __init__(self):
        self.steps = [torch.zeros(())]


def test_state_within_containers_generators_and_parameters_is_put_back():
    def run(self, x, mask):
        self.memory["sum"] += 1
        self.memory["seen"].append(1)
        self.cache.steps[0] += 1
        self.counts += 1
        self.first.weight.data.mul_(2)
        self.first.bias.data = self.first.bias + 1
        if self.training:
            x = x + torch.randn(x.shape, generator=self.generator) + self.numpy.random()
        return self.first(x)

    model = Net(run, first=nn.Linear(5, 5))
    model.memory, model.cache, model.counts = (
        {"sum": torch.zeros(2), "seen": []},
        Cache(),
        np.zeros(1),
    )
    model.generator, model.numpy = torch.Generator().manual_seed(1), np.random.default_rng(0)
    before, bias = copy.deepcopy(model), model.first.bias.data_ptr()
    assert audit(model).ok
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.memory["sum"].tolist(), model.memory["seen"]) == ([0, 0], [])
    assert (model.cache.steps, model.counts, model.first.bias.data_ptr()) == ([0], [0], bias)
    assert torch.equal(model.generator.get_state(), before.generator.get_state())
    assert model.numpy.random() == before.numpy.random()


def in_sequential(layer):
    return ml.MaskedSequential(layer), lambda f, hidden, mask: f(hidden.mT, mask)[0].mT


def swapped(twin):
    def swap(layer):
        twin.load_state_dict(layer.state_dict())
        return twin, masked_norm

    return swap


def with_padding_mask(layer):
    return layer, lambda f, hidden, mask: f(hidden, src_key_padding_mask=~mask)


@pytest.mark.parametrize(
    ("layer", "apply", "advice", "follow"),
    [
        (nn.GroupNorm(2, 6), None, "MaskedGroupNorm", swapped(ml.MaskedGroupNorm(2, 6))),
        (nn.BatchNorm1d(6), None, "MaskedBatchNorm", swapped(ml.MaskedBatchNorm(6))),
        (nn.InstanceNorm1d(6), None, "MaskedInstanceNorm", swapped(ml.MaskedInstanceNorm(6))),
        (nn.Conv1d(6, 6, 3, 1, 1, padding_mode="reflect"), None, "MaskedSequential", in_sequential),
        (nn.MaxPool1d(3, 1, 1), None, "MaskedSequential", in_sequential),
        (
            nn.GRU(6, 3, batch_first=True, bidirectional=True),
            lambda f, hidden, _: f(hidden)[0],
            "MaskedSequential",
            in_sequential,
        ),
        (
            nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
            lambda f, hidden, _: f(hidden),
            "the padding mask",
            with_padding_mask,
        ),
        (
            nn.Softmax(-1),
            None,
            "masked_softmax",
            lambda f: (f, lambda _, hidden, mask: ml.masked_softmax(hidden, mask[..., None], 1)),
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
@pytest.mark.heavy
def test_the_advice_by_hand_works_when_followed(layer, apply, advice, follow):
    assert advice in audit(around(layer, *[apply] * bool(apply))).leaks[0].fix
    assert audit(around(*follow(layer))).ok


def test_the_advice_for_a_model_that_takes_no_mask():
    model, inputs = nn.Sequential(nn.GroupNorm(1, 3)), {"input": torch.randn(3, 3, 12)}
    assert (
        "mask_model(model), and pass mask=" in ml.audit_padding(model, inputs, RIGHT).leaks[0].fix
    )
    assert "forward" not in vars(model)
    assert ml.audit_padding(ml.mask_model(model), inputs | {"mask": RIGHT}, "mask").ok


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(6, 6)

    def forward(self, hidden):
        state = None
        for step in range(hidden.shape[1]):
            state = self.cell(hidden[:, step], state)
        return hidden + state[:, None]


@pytest.mark.full
def test_the_report_ends_with_a_line_that_mends_the_model():
    def run(self, x, mask):
        return self.norm(self.loop(self.first(x)).mT).mT

    model = Net(run, first=nn.Linear(5, 6), loop=Stepping(), norm=nn.BatchNorm1d(6))
    line = str(audit(model)).splitlines()[-1]
    assert line == "mask_model(model, 'mask')"
    assert "forward" not in vars(model)
    assert audit(eval(line, {"mask_model": ml.mask_model, "model": model})).ok


def test_an_inverted_mask_and_lengths():
    x, layer = torch.randn(3, 12, 6), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    inputs = {"src": x, "src_key_padding_mask": ~RIGHT}
    assert ml.audit_padding(layer, inputs, "src_key_padding_mask", mask_means="padding").ok
    model, inputs = Net(lambda _, x, lengths: x.mean(1)), {"x": x[..., :3], "mask": RIGHT.sum(1)}
    report = ml.audit_padding(model, inputs, "mask", mask_means="lengths")
    assert str(report).endswith("mask_model(model, 'mask', mask_means='lengths')")


def test_the_advice_leaves_a_models_other_mask_alone():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    report = ml.audit_padding(
        nn.TransformerEncoder(layer, 1), {"src": torch.randn(3, 12, 6)}, RIGHT
    )
    assert str(report).endswith("mask_model(model, 'included')")


@pytest.mark.parametrize(("kernel", "wanted"), [(1, []), (3, [("middle", "segments")])])
@pytest.mark.parametrize("is_pooled", [False, True])
def test_packed_documents(kernel, wanted, is_pooled):
    def run(self, x, mask):
        hidden = self.last(self.middle(self.first(x).mT).mT)
        return hidden.mean(1) if is_pooled else hidden

    middle = nn.Conv1d(6, 6, kernel, padding="same")
    model = Net(run, first=nn.Linear(5, 6), middle=middle, last=nn.Linear(6, 2))
    inputs, ids = {"x": torch.randn(2, 12, 5), "mask": None}, torch.arange(24).view(2, 12) // 5
    report = ml.audit_padding(model, inputs, None, segments=ids)
    assert (found(report), "segments" in report.checked) == (wanted, True)


def test_a_model_that_raises_on_the_batch_is_not_ok():
    report = audit(Net(lambda _, x, mask: x[mask].view(1, -1, 5).mean(1).view(len(x), 5)))
    assert not report.ok
    assert "raises on the whole batch" in str(report)


def test_positions_that_count_the_left_padding():
    config = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0
    )
    ids, positions = torch.randint(9, LEFT.shape), torch.arange(12).expand(3, -1)
    inputs = {"input_ids": ids, "attention_mask": LEFT.long(), "position_ids": positions}
    report = ml.audit_padding(transformers.GPT2Model(config), inputs, "attention_mask", train=False)
    assert not report.ok
    assert str(report).endswith("mask_model(model, 'attention_mask')")


def test_cudnn_is_off_for_the_gradient_probes_and_on_again():
    def run(_, x, mask):
        assert not torch.backends.cudnn.enabled
        return x

    assert "gradient" in audit(Net(run)).checked
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(("padding", "wanted"), [(0, []), (1, ["patches"])])
def test_images_that_are_flattened_into_tokens(padding, wanted):
    def run(self, x, mask):
        return self.last(self.patches(x + 1).flatten(2).mT)

    model = Net(run, patches=nn.Conv2d(3, 4, 3, 2, padding), last=nn.Linear(4, 2))
    mask = ml.pair_mask(ml.lengths_to_mask([21, 13]), ml.lengths_to_mask([11, 25]))
    report = ml.audit_padding(model, {"x": torch.randn(2, 3, 21, 25), "mask": mask}, "mask")
    assert [leak.module for leak in report.leaks] == wanted


@pytest.mark.parametrize("leaky", [False, True])
def test_a_mask_that_is_built_from_the_longest_length(leaky):
    def run(self, x, mask):
        own = torch.arange(int(mask.sum(1).max())) < mask.sum(1, keepdim=True)
        return (self.first(x) * own[..., None]).sum(1) / (
            own.shape[1] if leaky else own.sum(1, True)
        )

    report = audit(Net(run, first=nn.Linear(5, 2)))
    assert (report.ok, "batch" in report.checked) == (not leaky, True)


@pytest.mark.parametrize("flips_back", [False, True])
def test_a_gru_on_flipped_input_gets_no_innocent_module_blamed(flips_back):
    def run(self, x, mask):
        hidden = self.first(x)
        both = self.ahead(hidden)[0], self.back(self.inner(hidden.flip(1)))[0]
        return self.last(both[0] + (both[1].flip(1) if flips_back else both[1]))

    layers = {name: nn.GRU(6, 6, batch_first=True) for name in ("ahead", "back")}
    model = Net(run, first=nn.Linear(5, 6), inner=nn.Linear(6, 6), last=nn.Linear(6, 2), **layers)
    blamed = {leak.module for leak in audit(model).leaks}
    assert blamed
    assert blamed <= {"", "back"}
