"""Code that reads across the batch is right for each sample, and the check vetoes a wrong graph."""

import copy
import math
import queue
import random
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._core import runtime
from masked_layers._models.graph import values
from masked_layers._models.graph.packing import estimate, packed
from masked_layers._models.trust import rehearsal

from ...one_by_one import assert_matches, logged, pad

X = {"mask": {"x": 1}}


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, nn.Linear(3, 3).double()
        self.gate = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x, mask):
        return self.run(self, x, mask)


def sequences(lengths=(6, 2, 4)):
    return [torch.randn(1, n, 3, dtype=torch.float64, requires_grad=True) for n in lengths]


def ridge(_, x, mask):
    rows = x.reshape(-1, 3)
    return x @ (rows.T @ rows)


def stale_view(_, x, mask):
    y = x * 2
    end = y[:, -1]
    y += 1
    return end[:, None] + x


def by_vmap(_, x, mask):
    steps = torch.arange(x.shape[1])
    is_earlier = torch.vmap(torch.vmap(lambda i, j: j <= i, (None, 0)), (0, None))(steps, steps)
    return is_earlier.to(x) @ x


def infinite_padding(self, x, mask):
    return x.masked_fill(~mask[..., None], math.inf) * self.layer.bias


ESCAPES = {
    **{own.__name__: own for own in (ridge, stale_view, by_vmap, infinite_padding)},
    "first_row": lambda _, x, mask: x - x[0].mean(0),
    "size_of_first_row": lambda _, x, mask: x / x[0].numel(),
    "all": lambda _, x, mask: x if mask.all() else x * 2,
    "equal": lambda _, x, mask: x if torch.equal(mask, torch.ones_like(mask)) else x * 2,
    "equal_values": lambda _, x, mask: x if torch.equal(x.abs() > 0, x == x) else x * 2,
    "longer_than_one": lambda _, x, mask: x - x.mean(1, True) if x.shape[1] > 1 else x,
    "closed_gate": lambda self, x, mask: x + self.gate * x[0].mean(0),
    "batch_size": lambda _, x, mask: x / len(x),
}


def assert_as_alone(model, stock, samples, side):
    x, mask = pad(samples, [1], side, garbage=0)
    wanted = [stock(own, torch.ones(own.shape[:2], dtype=torch.bool)) for own in samples]
    found = model(x, mask)[mask]
    assert_close(found, wanted := torch.cat(wanted, 1)[0])
    grads = [
        torch.autograd.grad(y.sin().sum(), [*samples, *own.parameters()], materialize_grads=True)
        for y, own in ((found, model), (wanted, stock))
    ]
    assert_close(*grads)


@pytest.mark.every_case
@pytest.mark.parametrize("masks", ["mask", X])
@pytest.mark.parametrize("name", ESCAPES)
def test_each_sample_gets_its_own_result_in_silence(name, masks):
    stock = Model(ESCAPES[name])
    model = ml.mask_model(copy.deepcopy(stock), masks)
    assert_as_alone(model, stock, sequences(), "right")
    assert_as_alone(model, stock, sequences((1, 5)), "left")


@pytest.mark.parametrize("name", ["ridge", "first_row", "batch_size"])
def test_samples_do_not_meet_in_a_batch_without_padding_either(name):
    model, x = Model(ESCAPES[name]), torch.randn(2, 4, 3).double()
    wanted = torch.cat([model(own[None], None) for own in x])
    assert_close(ml.mask_model(model)(x, torch.ones(2, 4)), wanted)


@pytest.mark.parametrize("name", ["ridge", "first_row", "size_of_first_row", "closed_gate"])
def test_with_no_route_left_it_raises_every_time(name, no_graphs):
    def run(self, x, mask):
        y = ESCAPES[name](self, x, mask).sin()
        return (y / len(y)).square().mean()

    model, (x, mask) = ml.mask_model(Model(run)), pad(sequences(), [1], garbage=0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot vouch.*one by one.*loss"):
            model(x, mask)
    with pytest.warns(UserWarning, match="cannot vouch"):
        ml.mask_model(model, if_unsure="warn")(x, mask)


def test_a_batch_norm_after_a_samples_own_size():
    model, samples = Model(lambda self, x, mask: self.norm(x.mT / x[0].numel()).mT), sequences()
    model.norm, (x, mask) = nn.BatchNorm1d(3).double(), pad(samples, [1])
    wanted = model.norm(torch.cat([own[0] / own.numel() for own in samples]))
    assert_close(ml.mask_model(model)(x, mask)[mask], wanted)
    assert ml.explain_masking(model).route == "graph"


def test_experts_that_sort_the_tokens_of_a_batch_keep_their_loss():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model, samples = (
        transformers.MixtralForCausalLM(config),
        [torch.randint(9, [n]) for n in (6, 3)],
    )
    wanted = sum(model(x[None], labels=x[None]).loss * (len(x) - 1) for x in samples) / 7
    ids, mask = ml.pad_sequences(samples)
    found = ml.mask_model(model, "attention_mask")(ids, mask.long(), labels=ids).loss
    assert_close(found, wanted)
    assert ml.explain_masking(model).route == "graph"


def test_a_counter_counts_each_call_once_whichever_line_it_reaches():
    def run(self, x, mask):
        self.calls += 1
        return x / x[0].numel() if self.is_late else x * 2

    model, samples = ml.mask_model(Model(run)), sequences()
    model.calls, model.is_late = 0, False
    model(*pad(samples, [1]))
    model.is_late, (x, mask) = True, pad(samples, [1])
    assert_matches((model(x, mask), mask[..., None]), [own / own.numel() for own in samples])
    assert (ml.explain_masking(model).route, model.calls) == ("loop", 2)


def test_a_first_batch_of_equal_lengths_does_not_vouch_for_later_ones():
    stock = Model(ESCAPES["size_of_first_row"])
    model = ml.mask_model(copy.deepcopy(stock))
    for lengths in ((4, 4), (4,), (4, 2)):
        assert_as_alone(model, stock, sequences(lengths), "right")


def test_a_loss_after_a_length_that_python_looks_up():
    def run(self, x, mask):
        return (x * {3: 2}.get(x.shape[1], 1)).square().mean()

    model = ml.mask_model(Model(run))
    for samples in (sequences((6, 2, 4)), sequences((6, 2, 3, 4))):
        scaled = [x * (1 + (x.shape[1] == 3)) for x in samples]
        assert_close(model(*pad(samples, [1])), torch.cat(scaled, 1).square().mean())


def test_a_first_sample_that_took_the_loop_does_not_bar_later_batches_with_a_loss():
    model = ml.mask_model(
        Model(lambda _, x, mask: (x * {99: 2}.get(x.shape[1], 1)).square().mean())
    )
    for lengths, route in (((4,), "loop"), ((6, 2), "loop")):
        samples = sequences(lengths)
        assert_close(model(*pad(samples, [1])), torch.cat(samples, 1).square().mean())
        assert ml.explain_masking(model).route == route


@pytest.mark.parametrize("options", [{}, {"alone": True}, {"skip_padding": False}])
@pytest.mark.parametrize("lengths", [(6, 2, 4), (4, 4)])
@pytest.mark.parametrize("score", [torch.max, lambda y: y.flatten()[y.argmax()]])
def test_a_scalar_that_is_no_loss_has_an_entry_for_each_sample(score, lengths, options):
    model = Model(lambda self, x, mask: (score(self.layer(x).mean(1)), self.gate + 1))
    samples = sequences(lengths)
    wanted = torch.stack([model(x, None)[0] for x in samples]), model.gate + 1
    assert_close(ml.mask_model(model, **options)(*pad(samples, [1], more=0)), wanted)


def test_a_batch_norm_written_by_hand_takes_the_whole_batch_in_training():
    model = Model(lambda self, x, mask: x - x.mean((0, 1)) if self.training else x)
    x, mask = pad(sequences(), [1])
    for skip_padding in (False, True):
        found = ml.mask_model(model, skip_padding=skip_padding)(x, mask)
        assert_close(found[mask], x[mask] - x[mask].mean(0))


def test_draws_by_python_in_training_do_not_fail_the_check():
    def run(self, x, mask):
        noise = [random.random() for _ in range(len(x))] if self.training else [0]
        return F.mse_loss(x + x.new_tensor(noise)[:, None, None] * 1e-2, torch.zeros_like(x))

    x, mask = pad(sequences(), [1])
    assert_close(ml.mask_model(Model(run))(x, mask), x[mask].square().mean(), rtol=0.1, atol=0)


def test_an_input_that_the_declaration_leaves_out_is_named():
    class Two(nn.Module):
        def forward(self, x, weights):
            return (x * weights[..., None]).sum(1)

    x, mask = pad(sequences(), [1])
    with pytest.raises(RuntimeError, match=r"\{'mask': \{'x': 1, 'weights': 1\}\}"):
        ml.mask_model(Two(), X)(x, torch.rand(3, 8), mask=mask)


def test_the_audit_sees_samples_meet():
    x, mask = pad(sequences(), [1], garbage=0)
    model = Model(lambda self, x, mask: ridge(self, ml.fill_padding(x, mask), mask))
    report = ml.audit_padding(model, {"x": x.detach(), "mask": mask}, "mask")
    assert [leak.probe for leak in report.leaks] == ["batch"]


def test_a_wrong_variant_of_a_graph_gives_way_to_the_plain_one(monkeypatch):
    stock = packed.unpack_leading
    monkeypatch.setattr(packed, "unpack_leading", lambda *args: stock(*args) * 2)
    model, samples = nn.Linear(3, 3).double(), sequences()
    batched = ml.masked_vmap(model, {"mask": {"input": 1}}, fullgraph=True)
    monkeypatch.setattr(estimate.Estimate, "cheapest", lambda *_: "rows")
    with logged() as messages:
        assert_matches(batched(*pad(samples, [1])), [*map(model, samples)])
    assert "dropped" in messages[-1]


@pytest.mark.parametrize("fault", ["value", "gradient"])
def test_a_wrong_graph_gives_way_to_the_loop(fault, monkeypatch):
    def without_detach(call, /, *leading, stock=values.Call.run, **given):
        return given["self"] if call.name == "detach" else stock(call, *leading, **given)

    def run(x):
        return x / x.shape[1] if fault == "value" else x.detach() * x

    if fault == "value":  # right for the longest sample, which the graph is captured on
        monkeypatch.setattr(
            values.Batch, "each", lambda self, *_: next(iter(self.lengths.values())).max()
        )
    else:
        monkeypatch.setattr(values.Call, "run", without_detach)
    samples = sequences()
    with pytest.warns(UserWarning, match="another result"), logged() as messages:
        assert_matches(ml.masked_vmap(run, X)(*pad(samples, [1])), [*map(run, samples)], samples)
    assert ("a gradient" in messages[-1]) == (fault == "gradient")


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(2, True)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.heavy
def test_a_users_layer_in_a_sequential_is_right_or_raises_in_compiled_code():
    block = ml.MaskedSequential(Centre())
    x, mask = torch.tensor([[[1.0, 3, 9]], [[1, 2, 3]]]), ml.lengths_to_mask([2, 3])
    torch.compiler.reset()
    assert torch.compile(block, backend="aot_eager")(x, mask)[0][0].tolist() == [[-1, 1, 0]]
    torch.compiler.reset()
    with pytest.raises(RuntimeError):
        torch.compile(block, backend="aot_eager", fullgraph=True)(x, mask)
    with pytest.raises(RuntimeError, match="eager mode only"):
        torch.export.export(block, (x, mask), strict=False)


def test_a_users_layer_in_a_sequential_is_checked_in_eager_mode():
    class ByTheFirst(nn.Module):
        def forward(self, x):
            return x[..., 1:] / x[0].numel()

    block, mask = ml.MaskedSequential(ByTheFirst()), ml.lengths_to_mask([4, 2], padding_side="left")
    y, kept = block(torch.ones(2, 1, 4), mask)
    assert (y[:, 0].tolist(), kept.sum(1).tolist()) == ([[0.25] * 3, [0, 0, 0.5]], [3, 1])
    assert "forward" not in vars(copy.deepcopy(block)[0])


def test_a_graph_with_another_number_of_outputs_is_dropped():
    def run(x):
        return [x] * len(f"{x.shape[1]}")

    x, mask = pad(sequences((12, 11)), [1])
    with pytest.raises(RuntimeError, match="the number of outputs differs"):
        ml.masked_vmap(run, X, fullgraph=True)(x, mask=mask)


def test_a_model_that_needs_two_samples_is_checked_on_its_batch(monkeypatch):
    def run(self, x, mask):
        z = self.layer(x).mean(1)
        return (z @ z.T).topk(2).values.mean()

    model, samples = Model(run), sequences()
    z = torch.cat([model.layer(x).mean(1) for x in samples])
    found = ml.mask_model(copy.deepcopy(model))(*pad(samples, [1]))
    assert_close(found, (z @ z.T).topk(2).values.mean())
    monkeypatch.setattr(values.Value, "filled", lambda self, *_, **__: self)
    with logged() as messages, pytest.raises(RuntimeError):
        ml.mask_model(model)(*pad(samples, [1]))
    assert any("dropped" in own for own in messages)


def leaking(monkeypatch):
    """Makes the rule for a mean divide by the padded width."""
    monkeypatch.setattr(values.Batch, "each", lambda self, size, rank=0: self.width(size))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("gate", [0.0, 0.02])
@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.every_case
def test_the_check_sees_a_small_leak_in_any_precision_and_behind_a_shut_gate(
    is_wrong, gate, precision, monkeypatch
):
    def run(self, x, _):
        y = self.layer(x).tanh()
        return y + self.gate * (y + 1).mean(1, True)

    dtype = getattr(torch, precision.replace("autocast", "float32"))
    model, (x, mask) = Model(run).to(dtype), pad(sequences((40, 9)), [1])
    model.gate.data.fill_(gate)
    is_wrong and leaking(monkeypatch)
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "autocast"):
        ml.mask_model(model)(x.to(dtype), mask)
    assert ml.explain_masking(model).route == ("loop" if is_wrong else "graph")
    assert model.gate == torch.tensor(gate, dtype=dtype)


def test_the_check_runs_short_samples():
    def run(self, x, mask):
        lengths.put(x.shape[1])
        return self.layer(x).mean(1)

    lengths = queue.SimpleQueue()
    ml.mask_model(Model(run))(*pad(sequences((300, 200, 250)), [1]))
    first, _, *checked = (lengths.get() for _ in range(lengths.qsize()))
    assert first == 200
    assert len(checked) == 2
    assert max(checked) < 16


@pytest.mark.parametrize(
    ("name", "flags", "wanted"),
    [
        ("mm", {}, False),
        ("mm", {"matmul": True}, True),
        ("convolution", {"conv": True}, True),
        ("add", {"matmul": True, "conv": True}, False),
    ],
)
def test_tf32_is_allowed_for_only_where_it_is_on(name, flags, wanted, monkeypatch):
    monkeypatch.setattr(runtime, "allows_tf32", lambda kind: flags.get(kind, False))
    on_a_gpu = mock.Mock(is_cuda=True, dtype=torch.float32)
    assert rehearsal.uses_tf32(getattr(torch.ops.aten, name).default, on_a_gpu) == wanted


def test_torchs_defaults_have_tf32_for_convolutions_only():
    assert [*map(runtime.allows_tf32, ("matmul", "conv", "rnn"))] == [False, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow(cases=1)
def test_a_deep_llama_gets_its_gradients_in_every_batch(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 30}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=8))
    model, rng = ml.mask_model(copy.deepcopy(stock).to(dtype), "attention_mask"), random.Random(0)
    for number in range(14):
        texts = [torch.randint(30, [rng.randint(2, 24)]) for _ in range(4)]
        ids, mask = ml.pad_sequences(texts, padding_side=["right", "left"][number % 2])
        total = sum(stock(x[None], labels=x[None]).loss * (len(x) - 1) for x in texts)
        pairs = (model(ids, mask.long(), labels=ids).loss, model), (total / (mask.sum() - 4), stock)
        found, wanted = (
            torch.cat([x.flatten() for x in torch.autograd.grad(y, [*own.parameters()])]).float()
            for y, own in pairs
        )
        assert (found - wanted).norm() < (1e-4 if dtype == torch.float32 else 0.05) * wanted.norm()
        assert ml.explain_masking(model).route == "graph", ml.explain_masking(model)
