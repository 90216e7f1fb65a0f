"""Sizes and branches that depend on a sample's values, in one graph."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ...one_by_one import PACKINGS, assert_matches, packing, pad, routes
from .test_vmap_edges import X, assert_as_the_loop, sequences

LAYER, CONVOLUTION = nn.Linear(4, 4).double(), nn.Conv1d(4, 2, 3, padding=1).double()


def over_neighbours(x):
    points = x[0]
    is_near = (torch.cdist(points, points) < 2.5) & ~torch.eye(points.shape[0], dtype=torch.bool)
    senders, receivers = is_near.nonzero().unbind(1)
    offsets = points[senders] - points[receivers]
    messages = LAYER(offsets) / offsets.norm(dim=1, keepdim=True)
    return torch.zeros_like(points).index_add(0, receivers, messages)[None], messages[None]


def durations_of(x):
    return (x[0, :, 0].abs() * 2).ceil().long()


def by_durations(x):
    return CONVOLUTION(x.repeat_interleave(durations_of(x), 1).mT)


def by_an_alignment(x):
    ends = durations_of(x).cumsum(0)
    frames = torch.arange(ends.max())
    canvas = torch.zeros((1, ends[-1], 4), dtype=x.dtype)
    canvas[:, : int(ends[-1])] = x[:, (frames[:, None] >= ends).sum(1)]
    return canvas


def written_where(x):
    y, is_chosen = x.clone(), x[..., 0] > 0
    y[is_chosen] = LAYER(x[is_chosen]) + x[x[..., 0] > 0]
    return y


def by_experts(x):
    rows, y = x[0], torch.zeros_like(x[0])
    for number in range(4):
        (chosen,) = torch.where(rows.argmax(1) == number)
        y.index_add_(0, chosen, LAYER(rows[chosen]) * number)
    return y[None]


def classes(x):
    return (x[0] * 2).abs().long()


CASES = {
    "neighbours": over_neighbours,
    "durations": by_durations,
    "alignment": by_an_alignment,
    "boolean_index": lambda x: x[x > 0].cumsum(0).flip(0)[None],
    "masked_select": lambda x: x.masked_select(x[..., :1] > 0).softmax(0)[None],
    "written_where": written_where,
    "experts": by_experts,
    "position": lambda x: x[:, x[0, :, 0].argmax().item()],
    "bincount": lambda x: classes(x).flatten().bincount(minlength=3)[None],
    "one_hot": lambda x: F.one_hot(classes(x))[None],
    "unique": lambda x: [y[None] for y in classes(x).unique(True, True, True)],
    "runs": lambda x: [y[None] for y in classes(x).unique_consecutive(True, True)],
    "validation": lambda x: x if x.isfinite().all() else None,
}


@pytest.mark.parametrize("name", CASES)
def test_a_size_from_values_goes_into_one_graph(name):
    with routes() as taken:
        assert_as_the_loop(CASES[name], others=[*LAYER.parameters(), *CONVOLUTION.parameters()])
    assert taken == {"graphs": 1, "looped": 0}


@pytest.mark.parametrize("scales", [(1, 99, 1), (99, 1, 1), (99, 99, 99)])
def test_a_sample_may_have_no_neighbours(scales):
    samples = [(x.detach() * n).requires_grad_() for x, n in zip(sequences(), scales, strict=True)]
    with routes() as taken:
        assert_as_the_loop(lambda x: over_neighbours(x)[0], samples, [*LAYER.parameters()])
    assert taken == {"graphs": 1, "looped": 0}


def test_equal_lengths_do_not_make_equal_sizes():
    samples = sequences((6, 6, 6))
    found = ml.masked_vmap(by_durations, X, fullgraph=True)(*pad(samples, [1], more=0))
    assert_matches(found, [*map(by_durations, samples)], samples)


def test_the_largest_of_no_entries_raises_as_it_does_in_the_loop():
    batched = ml.masked_vmap(lambda x: x[x > 0].max(), X)
    x, mask = torch.tensor([[1.0, 2, 3], [-1, -2, 9]]), ml.lengths_to_mask([3, 2])
    assert batched(x.abs(), mask)[0].tolist() == [3, 2]
    with pytest.warns(UserWarning, match="each sample"), pytest.raises(RuntimeError, match="numel"):
        batched(x, mask)


def clamped(x):
    return x.clamp(-9, 9).cumsum(1) if (x.abs() > 9).any() else x.cumsum(1)


@pytest.mark.parametrize("is_first_call", [True, False])
def test_only_the_samples_that_take_another_branch_run_in_the_loop(is_first_call):
    batched, samples = ml.masked_vmap(clamped, X), sequences((9, 4, 6, 5))
    if not is_first_call:
        batched(*pad(samples, [1]))
    samples[1] = (samples[1].detach() * 99).requires_grad_()
    with routes() as taken, pytest.warns(UserWarning, match="values of a tensor.*test_sizes_from"):
        found = batched(*pad(samples, [1], "both"))
    assert taken["looped"] == 1
    assert_matches(found, [*map(clamped, samples)], samples)
    with pytest.raises(RuntimeError, match="values of a tensor"):
        ml.masked_vmap(clamped, X, fullgraph=True)(*pad(samples, [1]))


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand([]) < 0.9, lambda: torch.randint(9, []).item() > 3]
)
def test_a_branch_on_chance_has_no_graph(draw):
    batched = ml.masked_vmap(lambda x: x if draw() else -x, X, fullgraph=True)
    with pytest.raises(RuntimeError, match="after a random draw"):
        batched(*pad(sequences(), [1]))


@pytest.mark.parametrize("keep", [lambda x: (x > 0).sum().item(), lambda x: bool((x > -9).all())])
def test_a_number_that_the_model_keeps_is_kept(keep):
    class Model(nn.Module):
        def forward(self, x):
            self.last = keep(x)
            return x

    model, samples = Model(), sequences()
    with pytest.warns(UserWarning, match="it changes .*last"):
        ml.masked_vmap(model, X)(*pad(samples, [1]))
    assert model.last == keep(samples[-1])


def test_statistics_stay_as_they_were_if_a_sample_is_not_served():
    norm = nn.BatchNorm1d(4).double()
    batched = ml.masked_vmap(
        lambda x, limit: (y := norm(x.mT)) if (norm(x.mT) < limit).all() else -y, X
    )
    x, mask = pad(sequences(), [1])
    batched(x, torch.full([3, 1, 1], 99), mask)
    before = [own.clone() for own in norm.buffers()]
    with pytest.raises(RuntimeError, match="needs all samples in one graph"):
        batched(x, torch.tensor([99, -99, 99]).view(3, 1, 1), mask)
    assert_close(list(norm.buffers()), before)


class Tagger(nn.Module):
    def forward(self, x, labels):
        scores, is_labelled = LAYER(x).cumsum(1), labels >= 0
        return (scores[is_labelled][:, 0] - labels[is_labelled]).square().mean(), scores


@pytest.mark.parametrize("way", PACKINGS)
def test_a_loss_over_chosen_entries_takes_the_whole_batch(way):
    samples, labels = sequences((3, 2, 2)), torch.tensor([[1, -1, 2], [3, 0, -1], [-1, -1, -1]])
    scores = torch.cat([LAYER(x).cumsum(1)[0, :, 0] for x in samples])
    wanted = (scores[[0, 2, 3, 4]] - torch.tensor([1, 2, 3, 0])).square().mean()
    model = ml.mask_model(Tagger(), {"mask": {"x": 1, "labels": 1}}, skip_padding=True)
    x, mask = pad(samples, [1], more=0)
    with packing(way):
        loss, _ = model(x, labels, mask=mask)
    assert ml.explain_masking(model).route == "graph"
    assert_close(*[(y, torch.autograd.grad(y, LAYER.weight)) for y in (loss, wanted)])


def test_forces_over_a_neighbour_list():
    def forces(x):
        x.requires_grad_()
        return torch.autograd.grad(over_neighbours(x)[0].square().sum(), x, create_graph=True)[0]

    assert_as_the_loop(forces, others=[*LAYER.parameters()])


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("name", ["durations", "neighbours"])
@pytest.mark.full
def test_a_size_from_values_compiles_and_exports(name):
    run, (x, mask) = CASES[name], pad([x.detach() for x in sequences()], [1])
    with torch.no_grad():
        graph = ml.masked_vmap(lambda x: run(x), X).capture(x, mask)
    axes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    exported = torch.export.export(graph, (x, mask), dynamic_shapes=axes).module()
    torch.compiler.reset()
    compiled = torch.compile(graph, backend="aot_eager", fullgraph=True, dynamic=True)
    others = sequences((5, 12, 3, 8))
    for shipped in (graph, exported, compiled):
        assert_matches(shipped(*pad([x.detach() for x in others], [1])), [*map(run, others)])


def synthesiser(name):
    if name == "vits":
        sizes = {"hidden_size": 16, "ffn_dim": 16, "flow_size": 8, "upsample_initial_channel": 16}
        sizes |= {"noise_scale": 0.0, "noise_scale_duration": 0.0, "num_hidden_layers": 1}
        sizes |= {"prior_encoder_num_flows": 1, "duration_predictor_num_flows": 2}
        sizes |= {"upsample_rates": [2], "upsample_kernel_sizes": [4]}
        return transformers.VitsModel(transformers.VitsConfig(**sizes)), "waveform"
    sizes = {"hidden_size": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8}
    sizes |= {"encoder_linear_units": 16, "decoder_linear_units": 16}
    model = transformers.FastSpeech2ConformerModel(transformers.FastSpeech2ConformerConfig(**sizes))
    nn.init.constant_(model.duration_predictor.linear.bias, 1.5)
    return model, "spectrogram"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["vits", "fastspeech"])
@torch.no_grad()
@pytest.mark.full
def test_speech_synthesis_has_one_graph(name):
    (model, output), texts = synthesiser(name), [torch.randint(1, 30, [1, n]) for n in (14, 8, 11)]
    model.eval()

    def speak(ids, mask=None):
        return model(ids, attention_mask=mask, return_dict=True)[output]

    ids, mask = pad(texts, [1], garbage=0)
    with routes() as taken:
        found = ml.masked_vmap(speak, {"mask": {"ids": 1}}, fullgraph=True)(ids, mask.long())
    assert taken == {"graphs": 1, "looped": 0}
    assert_matches(found, [*map(speak, texts)], rtol=1e-3, atol=1e-4)


def test_a_test_of_the_values_that_would_raise_is_no_branch():
    def run(x):
        y = F.dropout(x, 1e-12)
        torch._check_tensor_all(y.isfinite())
        if (y > 99).any() or (y < -99).any():
            raise ValueError("out of range")
        return y

    assert_as_the_loop(run)
    with pytest.raises(ValueError, match="range"):
        ml.masked_vmap(run, X)(torch.tensor([[1.0, 2, 3], [999, 1, 1]]), ml.lengths_to_mask([3, 2]))


def test_a_number_that_is_negative_for_a_later_sample_sends_that_one_to_the_loop():
    def run(x):
        return x * int(x.sum())

    batched, mask = ml.masked_vmap(run, X), ml.lengths_to_mask([3, 3, 2])
    x = torch.tensor([[1.0, 2, 3], [2, 2, 0], [1, 1, 9]])
    batched(x, mask=mask)
    x[2] *= -1
    with pytest.warns(UserWarning, match=">= 0"):
        assert batched(x, mask=mask)[0][2].tolist() == [2, 2, 0]
