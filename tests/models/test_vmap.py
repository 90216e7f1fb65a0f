"""masked_vmap as a user meets it: its call, its routes, training, and bad input."""

import copy
import io
import logging
import random

import einx
import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import masked_layers as ml
from masked_layers._models.graph import plans

from ..architectures import ARCHITECTURES, text
from ..one_by_one import PACKINGS, assert_matches, packing, pad, routes
from ..ranks import run_ranks

X = {"mask": {"x": 1}}
LENGTHS = (7, 4, 9, 1, 0)


def sequences(lengths=LENGTHS, width=4, dtype=torch.float64):
    return [torch.randn(1, n, width, dtype=dtype, requires_grad=True) for n in lengths]


def each(model, samples):
    return [model(x) if x.numel() else None for x in samples]


class Net(nn.Module):
    def __init__(self, norm=None, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 6, 3, padding=1), norm or nn.GroupNorm(2, 6)
        self.dropout, self.head, self.scale = nn.Dropout(dropout), nn.Linear(6, 3), 1.0
        self.double()

    def forward(self, x):
        y = self.head(self.dropout(self.norm(self.conv(x.mT))).mT) * self.scale
        return y - y.mean(1, keepdim=True) / 2


def check(batched, model, samples=None, side="right"):
    samples = samples or sequences()
    x, mask = pad(samples, [1], side)
    sources = [*samples, *[p for p in getattr(model, "parameters", list)() if p.requires_grad]]
    result = batched(x, mask=mask)
    assert_matches(result, each(model, samples), sources)
    return result, mask


def by_values(x):
    return x.cumsum(1) if x.sum().item() > 0 else -x


@pytest.mark.parametrize("side", ["right", "left", "both"])
@pytest.mark.parametrize("lengths", [LENGTHS, (5, 3), (4, 4), (4,), (1, 1)])
@pytest.mark.parametrize("is_looped", [False, True])
@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
@pytest.mark.every_case
def test_an_axis_of_the_inputs_length_lies_where_the_input_did(side, lengths, is_looped):
    def model(x):
        x = by_values(x) if is_looped else x
        return {
            "same": x * 2,
            "pooled": x.mean(1),
            "longer": F.pad(x, (0, 0, 1, 1)),
            "first": x[0],
            "loss": x.sum(),
            "none": None,
        }

    with routes() as taken:
        (y, masks), mask = check(ml.masked_vmap(model, X), model, sequences(lengths), side)
    assert bool(taken["looped"]) == is_looped
    for name in ("same", "first"):
        assert y[name].shape == (*mask.shape, 4)
        assert torch.equal(masks[name], mask[..., None])
    assert y["longer"].shape[1] == max(lengths) + 2
    assert masks["longer"][:, 0, 0].tolist() == [n > 0 for n in lengths]
    assert (y["pooled"].shape, y["loss"].shape, y["none"]) == (
        (len(lengths), 4),
        (len(lengths),),
        None,
    )


def test_one_graph_serves_later_batches_and_says_so_on_the_logger(caplog):
    batched = ml.masked_vmap(model := Net(), X, fullgraph=True)
    with caplog.at_level(logging.INFO, "masked_layers"):
        for lengths in [(5, 3), (40, 1, 17), (6, 6)]:
            check(batched, model, sequences(lengths))
    assert [record.getMessage() for record in caplog.records] == [
        "captured a graph at the lengths [5], after the first call"
    ]


def test_each_side_of_a_branch_on_the_length_gets_its_graph():
    def model(x):
        return x.softmax(1) if x.shape[1] > 5 else x.flip(1)[:, 1:]

    with routes() as taken:
        check(ml.masked_vmap(model, X, fullgraph=True), model, sequences((9, 3, 6, 5)), "left")
    assert taken == {"graphs": 2, "looped": 0}


def test_the_number_of_graphs_is_bounded():
    def model(x):
        return x * list(range(20))[x.shape[1] // 2]

    with routes() as taken, pytest.warns(UserWarning, match="more than 8 graphs.*test_vmap.py"):
        check(ml.masked_vmap(model, X), model, sequences(range(2, 24, 2)))
    assert taken == {"graphs": plans.MOST_GRAPHS, "looped": 3}


def hooked(x):
    y = x * 2
    if y.requires_grad:
        y.register_hook(lambda grad: grad * 3)
    return y.sin()


def straight_through(x):
    y = x * 1
    with torch.no_grad():
        y.round_()
    return y.sin()


def by_a_table(x):
    table = {9: 2}
    table[1000] = 3
    return x * table.get(x.shape[1], 1)


LOOPED = {
    "reads the values": by_values,
    "only where mask_length == 9": lambda x: sum(x[:, t] * t for t in range(x.shape[1])),
    "depends on the values": lambda x: x.detach()[0].unique(dim=0)[None],
    "in a table": by_a_table,
    "unhashable": lambda x: x * {9: 2, 1000: 3}.get(x.shape[1], 1),
    "registers a hook": hooked,
    "writes under no_grad": straight_through,
    "into a string": lambda x: x * len(f"{x.shape[1]}"),
    "random numbers from Python": lambda x: x + 0 * random.random(),
}


@pytest.mark.parametrize("reason", LOOPED)
def test_what_has_no_graph_runs_in_the_loop_with_one_warning(reason):
    batched = ml.masked_vmap(model := LOOPED[reason], X)
    with routes() as taken, pytest.warns(UserWarning, match=reason) as caught:
        check(batched, model, side="left")
    assert (len(caught), taken) == (
        1,
        {"graphs": reason == "into a string", "looped": 4},
    )
    check(batched, model)
    x, mask = pad(sequences(), [1])
    for run in (ml.masked_vmap(model, X, fullgraph=True), batched.capture):
        with pytest.raises(RuntimeError, match=reason) as error:
            run(x, mask=mask)
        assert "test_vmap.py:" in str(error.value) or reason in list(LOOPED)[-2:]


def test_no_grad_and_detach_within_the_model_keep_their_meaning():
    def model(x):
        with torch.no_grad():
            scale = x.abs().mean(1, keepdim=True)
        return x * scale + x.detach().sum(1, keepdim=True) * x + x.data.square()

    check(ml.masked_vmap(model, X, fullgraph=True), model)


@pytest.mark.parametrize(
    "inside",
    [
        lambda x, w: (x.abs().log() * w).sum(1),
        lambda x, w: x / x.norm(dim=2, keepdim=True) * w,
        lambda x, w: (x * w).std(2) * w[0],
        lambda x, w: x.masked_fill(x == 0, -torch.inf).mul(w).tanh(),
        lambda x, w: (x @ x.mT).softmax(1).log() @ (x * w),
        lambda x, w: ((x[:, :, None] - x[:, None] + 1e-3 * w).square().sum(3)).rsqrt() * w[1],
        lambda x, w: w / (x.shape[1] - torch.arange(x.shape[1]))[None, :, None],
        lambda x, w: F.linear(x.reciprocal(), w[None], w[:1]),
        lambda x, w: F.layer_norm(1 / x, [4], w),
    ],
)
def test_an_infinity_that_the_model_makes_in_the_padding_reaches_no_gradient(inside):
    weight, samples = (
        torch.rand(4, dtype=torch.float64).add(1).requires_grad_(),
        sequences((6, 3, 2)),
    )
    x, mask = pad(samples, [1])
    result = ml.masked_vmap(lambda x: inside(x, weight), X, fullgraph=True)(x, mask=mask)
    assert_matches(result, [inside(own, weight) for own in samples], [weight, *samples])
    assert torch.autograd.grad(result[0].sum(), weight)[0].isfinite().all()


def test_a_length_beyond_float16_and_integer_divisors_of_zero():
    x, mask = torch.full((2, 80_000), 1000.0).half(), ml.lengths_to_mask([80_000, 70_000])
    y, _ = ml.masked_vmap(lambda x: (x / x.shape[1])[:, 0], X, fullgraph=True)(x, mask)
    assert_close(y, torch.tensor([1000 / 80_000, 1000 / 70_000]).half())
    y, _ = ml.masked_vmap(lambda x: 12 // x, X, fullgraph=True)(
        torch.tensor([[3, 0], [2, 4]]), torch.tensor([[1, 0], [1, 1]])
    )
    assert y.tolist() == [[4, 0], [6, 3]]


def test_several_masks_pairs_and_other_arguments():
    def model(source, target, pair, scale, shared, *, power, source_mask):
        assert source_mask.dtype == torch.int32
        assert source_mask.all()
        scores = (target @ source.mT @ pair).softmax(2) * scale[:, None] + shared
        return scores**power, torch.cat([source, target], 1)

    masks = {"source_mask": {"source": 1, "pair": (1, 2)}, "mask": {"target": -2}}
    sources, targets = sequences((5, 2, 3)), sequences((2, 5, 4))
    pairs = [torch.randn(1, n, n, dtype=torch.float64) for n in (5, 2, 3)]
    (source, source_mask), (target, mask) = pad(sources, [1], "left"), pad(targets, [1])
    scale, shared = torch.randn(3, 1).double(), torch.ones(1, 1, 1)
    options = {"power": 2, "source_mask": source_mask.int(), "mask": mask}
    result = ml.masked_vmap(model, masks, fullgraph=True)(
        source, target, pad(pairs, [1, 2], "left")[0], scale, shared, **options
    )
    wanted = [
        model(*own, scale[[row]], shared, power=2, source_mask=torch.ones(1).int())
        for row, own in enumerate(zip(sources, targets, pairs, strict=True))
    ]
    assert_matches(result, wanted, [*sources, *targets])
    assert torch.equal(result[1][0], mask[:, :, None] & source_mask[:, None])


def test_a_sample_with_one_empty_input_still_runs():
    def model(a, b):
        return torch.cat([a, b], 1).sum(1)

    a, b = sequences((3, 0, 2, 0)), sequences((2, 4, 0, 0))
    (x, x_mask), (y, y_mask) = pad(a, [1]), pad(b, [1])
    result = ml.masked_vmap(model, {"m": {"a": 1}, "n": {"b": 1}})(x, y, x_mask, y_mask)
    assert_matches(result, [*map(model, a[:3], b[:3]), None], [*a, *b])


@pytest.mark.parametrize("side", ["right", "both"])
def test_images_and_a_batch_axis_that_is_not_the_first(side):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"), nn.InstanceNorm2d(4), nn.Flatten(2)
    ).double()
    images = [torch.randn(1, 2, *size, dtype=torch.float64) for size in [(9, 5), (4, 8)]]
    batched = ml.masked_vmap(model, {"mask": {"input": (2, 3)}}, fullgraph=True)
    assert_matches(batched(*pad(images, [2, 3], side)), each(model, images), [*model.parameters()])
    rnn, samples = nn.GRU(4, 3, 2, bidirectional=True).double(), sequences()
    x, mask = pad(samples, [1], side)
    result = ml.masked_vmap(rnn, {"mask": {"input": 0}}, fullgraph=True)(
        x.transpose(0, 1), mask=mask
    )
    assert_matches(result, each(lambda x: rnn(x.transpose(0, 1)), samples), [*rnn.parameters()])


@pytest.mark.parametrize("means", ["padding", "lengths", "fractions", "list"])
def test_a_mask_that_the_model_takes_arrives_with_nothing_excluded(means):
    rnn = nn.LSTM(4, 3, batch_first=True, proj_size=2).double()

    def model(x, mask):
        if means == "padding":
            return x.masked_fill(mask[..., None], 0).cumsum(1) + mask.any()
        lengths = (
            (mask * x.shape[1]).round().long() if means == "fractions" else torch.as_tensor(mask)
        )
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(rnn(packed)[0], True)[0] / lengths[:, None, None]

    samples = sequences((39, 1, 20))
    x, mask = pad(samples, [1])
    given = {
        "padding": ~mask,
        "lengths": mask.sum(1),
        "fractions": mask.sum(1) / 41,
        "list": [39, 1, 20],
    }
    full = {
        "padding": lambda n: torch.zeros(1, n).bool(),
        "fractions": lambda n: torch.ones(1),
    }.get(means, lambda n: [n])
    batched = ml.masked_vmap(model, X, mask_means=means.replace("list", "lengths"), fullgraph=True)
    assert_matches(
        batched(x, given[means]), [model(own, full(own.shape[1])) for own in samples], samples
    )


def test_a_mask_of_none_includes_everything():
    model, x = Net(), torch.randn(3, 5, 4).double()
    y, mask = ml.masked_vmap(model, X)(x, mask=None)
    assert_close(y, model(x))
    assert mask.all()


def test_a_batch_of_empty_samples_gives_zeros_with_zero_gradients():
    model = Net(nn.BatchNorm1d(6))
    y, mask = ml.masked_vmap(model, X)(
        torch.full((2, 5, 4), torch.nan).double(), mask=torch.zeros(2, 5)
    )
    y.sum().backward()
    assert y.shape == (2, 5, 3)
    assert (y.any(), mask.any(), model.norm.num_batches_tracked) == (False, False, 0)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    "name", ["bert", "llama", "t5", "wav2vec2", "conformer_rotary", "deberta_v2"]
)
def test_transformers_architectures_go_into_one_graph(name):
    if name == "deberta_v2" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("it calls TorchScript, and so runs in the loop")
    own = ARCHITECTURES[name]
    model, samples = own.build(), [own.make(1, n) for n in own.lengths]
    model.config.use_cache = False
    x, mask = pad(samples, [1], "left")
    batched = ml.masked_vmap(model, {"attention_mask": {own.input: 1}})
    with routes() as taken:
        result = batched(**own.inputs(x, mask))
    assert taken == {"graphs": 1, "looped": 0}
    assert type(result[0]) is type(result[1]) is type(model(samples[0]))
    assert_matches(result, each(model, samples), [*model.parameters()], rtol=1e-3, atol=1e-4)


def test_dropout_is_drawn_for_each_sample_and_follows_the_mode():
    model = nn.Sequential(nn.Dropout(0.5), nn.Dropout1d(0.5))
    batched = ml.masked_vmap(lambda x: (model(x), model[0](torch.ones(1, 64))), X, fullgraph=True)
    x, mask = torch.ones(2, 400, 4), ml.lengths_to_mask([400, 300])
    (y, fixed), _ = batched(x, mask)
    assert set(y.unique().tolist()) == {0, 4}
    assert abs(y[1, :300].mean() - 1) < 0.25
    assert not torch.equal(y[0, :300], y[1, :300])
    assert not torch.equal(*fixed)
    assert not torch.equal(y, batched(x, mask)[0][0])
    model.eval()
    assert torch.equal(batched(x, mask)[0][0], x * mask[..., None])


@pytest.mark.parametrize("is_captured", [False, True])
def test_batch_norm_in_training_uses_the_included_positions_of_the_batch(is_captured):
    model = nn.ModuleList([nn.BatchNorm1d(4), nn.BatchNorm1d(4)]).double()
    twin, samples = copy.deepcopy(model), sequences()
    batched = ml.masked_vmap(lambda x: (model[0](x.mT).mT, model[1](x.mean(1))), X)
    x, mask = pad(samples, [1], "left")
    (y, pooled), _ = (batched.capture(x, mask) if is_captured else batched)(x, mask)
    wanted = twin[0](torch.cat(samples, 1)[0]), twin[1](torch.cat([x.mean(1) for x in samples[:4]]))
    assert_close((y[mask], pooled[:4]), wanted)
    assert_close(model.state_dict(), twin.state_dict())
    totals = [(a.sin().sum() + b.sin().sum()) for a, b in ((y, pooled), wanted)]
    assert_close(
        *[
            torch.autograd.grad(t, [*samples[:4], *m.parameters()])
            for t, m in zip(totals, (model, twin), strict=True)
        ]
    )


@pytest.mark.parametrize("rest", [by_values, lambda x: x if x.shape[1] > 5 else -x])
def test_statistics_that_would_be_split_are_an_error_and_change_nothing(rest):
    model = Net(nn.BatchNorm1d(6))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="Batch norm in training.*test_vmap.py"):
        ml.masked_vmap(lambda x: rest(model(x)), X)(*pad(sequences((9, 3)), [1]))
    assert_close(model.state_dict(), before)


CHANGES = {
    "an attribute": lambda model: setattr(model, "scale", 2.0),
    "a module": lambda model: setattr(model, "head", nn.Linear(6, 2).double()),
    "a parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(3).double())),
    "a hook": lambda model: model.conv.register_forward_hook(lambda _, __, y: y.flip(2)),
    "a parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.conv),
    "assigned state": lambda model: model.load_state_dict(Net().state_dict(), assign=True),
    "frozen": lambda model: model.conv.requires_grad_(False),
    "loaded state": lambda model: model.load_state_dict(Net().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_outdates_a_graph_makes_a_new_one(change):
    batched = ml.masked_vmap(model := Net(), X, fullgraph=True)
    assert [*map(id, batched.parameters())] == [*map(id, model.parameters())]
    check(batched, model)
    CHANGES[change](model)
    with routes() as taken:
        check(batched, model)
        check(batched, model)
    assert taken["graphs"] == (change != "loaded state")


def test_modes_dtypes_copies_and_pickles():
    batched = ml.masked_vmap(Net(dropout=0.5), X, fullgraph=True)
    x, mask = pad(sequences(), [1])
    with routes() as taken:
        results = [batched.train(is_training)(x, mask)[0] for is_training in (True, False) * 2]
    assert taken["graphs"] == 2
    assert torch.equal(results[1], results[3])
    assert not torch.equal(results[0], results[2])
    torch.save(batched, stored := io.BytesIO())
    for twin in (
        copy.deepcopy(batched),
        torch.load(io.BytesIO(stored.getvalue()), weights_only=False),
    ):
        nn.init.normal_(twin.model.head.weight)
        check(twin, twin.model)
    assert_close(batched.float()(x.float(), mask)[0], results[1].float())


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_autocast_and_inference_mode(context):
    model, rnn, samples = (
        Net().float(),
        nn.LSTM(3, 3, batch_first=True),
        sequences(dtype=torch.float32),
    )

    def run(x):
        y = model(x)
        with torch.autocast("cpu", enabled=False):
            exact = y.float() @ y.float().mT
        return F.scaled_dot_product_attention(y, y, y), exact, rnn(y)[0]

    batched = ml.masked_vmap(run, X, fullgraph=True)
    batched(*pad(samples, [1]))
    with context():
        assert_matches(batched(*pad(samples, [1])), each(run, samples), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("way", PACKINGS)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_function_saves_only_its_inputs(is_reentrant, way):
    def run(x):
        return checkpoint(model, x, use_reentrant=is_reentrant)

    def saved_by(batched):
        batched(*pad(samples, [1]))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            batched(*pad(samples, [1]))
        return sum(sizes)

    model, samples = Net(), sequences((50, 30))
    with packing(way):
        batched = ml.masked_vmap(run, X, fullgraph=True)
        check(batched, model)
        assert saved_by(batched) < 0.5 * saved_by(ml.masked_vmap(model, X))


class Stateful(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.seen = kind, 0, None
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if self.kind == "Stateful.calls":
            self.calls += 1
        elif self.kind == "parameter or a buffer":
            self.count += 1
            self.head.bias.data.mul_(2)
        else:
            self.seen = x.sum()
        return super().forward(x)


@pytest.mark.parametrize("kind", ["Stateful.calls", "parameter or a buffer", "Stateful.seen"])
def test_a_model_with_state_runs_in_the_loop_and_a_failed_capture_leaves_no_trace(kind):
    model, (x, mask) = Stateful(kind), pad(sequences((5, 3)), [1])
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(RuntimeError, match=kind):
        ml.masked_vmap(model, X, fullgraph=True)(x, mask)
    assert_close(model.state_dict(), before)
    assert (model.calls, model.seen) == (0, None)
    assert torch.equal(random_state, torch.get_rng_state())
    batched = ml.masked_vmap(model, X)
    with pytest.warns(UserWarning, match=kind):
        batched(x, mask)
    for _ in range(5):
        batched(x, mask)
    assert model.calls + model.count == 12 or type(model.seen) is torch.Tensor


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot read a mask under torch.func")
def test_double_backward_and_torch_func():
    model, samples = Net(), sequences((5, 3))
    batched, (x, mask) = ml.masked_vmap(model, X), pad(sequences((5, 3)), [1], garbage=0.0)
    assert torch.autograd.gradgradcheck(
        lambda x: batched(x, mask)[0], [x.detach().requires_grad_()], fast_mode=True
    )
    x, mask = pad(samples, [1])
    parameters = dict(batched.named_parameters())
    with pytest.warns(UserWarning, match="torch.func"):
        found = torch.func.grad(
            lambda own: (
                torch.func.functional_call(batched, own, (x.detach(), mask))[0].square().sum()
            )
        )(parameters)
    wanted = torch.autograd.grad(
        sum(model(own).square().sum() for own in samples), [*parameters.values()]
    )
    assert_close([*found.values()], [*wanted])


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ("mask", TypeError, "masks must map each mask's name"),
        ({"mask": 1}, TypeError, "inputs and their padded axes"),
        ({"mask": {"x": 1.0}}, TypeError, "an axis or a tuple of axes"),
        ({"mask": {"inputs": 1}}, ValueError, r"'inputs', which is no argument.*\['x'\]"),
        ({"mask": {"mask": 1}}, ValueError, "as a mask"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(masks, error, message):
    with pytest.raises(error, match=message):
        ml.masked_vmap(Net(), masks)


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("masks", "given", "error", "message"),
    [
        (X, {"mask": torch.tensor([[1, 1, 1], [1, 0, 1]])}, ValueError, "hole in sample 1.*repad"),
        (X, {"mask": torch.ones(2, 5)}, ValueError, r"mask has the width \[5\].*x.*\[2, 3, 4\]"),
        (X, {"mask": torch.ones(3, 3)}, ValueError, "mask has 3 samples, but x"),
        (X, {"mask": ONES / 2}, ValueError, "only 0 and 1"),
        (X, {}, TypeError, "not its mask mask. Pass mask=None"),
        (
            X,
            {"mask": ONES, "other": torch.ones(5)},
            ValueError,
            r"other of shape \[5\].*other\[None\]",
        ),
        (X, {"mask": ONES, "other": object()}, TypeError, "cannot cut other"),
        ({"mask": {"x": 4}}, {"mask": ONES}, ValueError, "covers axis 4 of x"),
        ({"mask": {"y": 1}}, {"mask": ONES}, TypeError, r"covers \['y'\], but the call has only"),
    ],
)
def test_a_bad_call_names_its_cause(masks, given, error, message):
    batched = ml.masked_vmap(lambda x, **_: x, masks)
    with pytest.raises(error, match=message):
        batched(torch.ones(2, 3, 4), **given)


@pytest.mark.parametrize("way", PACKINGS)
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it has no grouped_mm")
def test_a_mixture_of_experts_goes_into_one_graph(way):
    own = text("MixtralModel", num_key_value_heads=2, num_local_experts=4, use_cache=False)
    model, samples = own.build(), [own.make(1, n) for n in own.lengths]
    batched = ml.masked_vmap(model, {"attention_mask": {"input_ids": 1}}, fullgraph=True)
    with packing(way):
        result = batched(**own.inputs(*pad(samples, [1])))
    assert_matches(result, each(model, samples), [*model.parameters()], rtol=1e-3, atol=1e-4)


def test_einx_and_int_leave_a_length_symbolic_and_are_put_back():
    def model(x):
        steps = torch.arange(int(x.shape[1]))
        distances = einx.subtract("j, i -> 1 i j", steps, steps).to(x) / float(x.shape[1])
        return einx.where("b n, b n d, -> b n d", x[..., 0] > 0, distances @ x, 0.0)

    stock = einx.where
    with routes() as taken:
        check(ml.masked_vmap(model, X), model, sequences((7, 4, 9)))
    assert (taken, einx.where, "int" in globals()) == ({"graphs": 1, "looped": 0}, stock, False)


def test_batch_norm_in_eval_mode_has_its_true_gradient_for_one_sample():
    norm, x = nn.BatchNorm2d(3).double().eval(), torch.randn(1, 3, 2, 4).double().requires_grad_()
    batched = ml.masked_vmap(lambda x: norm(x).flatten(2).mT * torch.arange(3), {"mask": {"x": 3}})
    assert torch.autograd.gradcheck(lambda x: batched(x, torch.ones(1, 4))[0], [x])


def ddp_rank(rank, size):
    torch.manual_seed(0)
    model, samples = Net(), sequences((7, 4, 0, 0))
    wrapped = nn.parallel.DistributedDataParallel(ml.masked_vmap(model, X, fullgraph=True))
    for own in (samples[rank::2], samples[2 * rank : 2 * rank + 2]):  # then one rank is empty
        x, mask = pad(own, [1])
        wrapped(x.detach(), mask=mask)[0].square().sum().backward()
    return model.conv.weight.grad


def test_distributed_data_parallel(tmp_path):
    model, samples = Net(), sequences((7, 4))
    sum(model(x).square().sum() for x in samples).backward()
    assert_close(run_ranks(ddp_rank, 2, tmp_path), [model.conv.weight.grad] * 2)
