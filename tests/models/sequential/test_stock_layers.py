"""torch's own layers, in MaskedSequential and under mask_model, against each sample run alone."""

import copy
import pickle
import random

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._models.sliding import spans

from ...alone import assert_equals_alone, padded_batch, run_alone

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
SIDES = pytest.mark.parametrize("side", ["right", "left", "both"])
PAD_LAYERS = ("ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad")
KINDS = (
    *("Conv", "ConvTranspose", "MaxPool", "AvgPool", "LPPool", "AdaptiveAvgPool"),
    *("AdaptiveMaxPool", *PAD_LAYERS, "InstanceNorm", "GroupNorm", "Upsample"),
)


def random_layer(kind, rank, draw):
    def sizes(low, high):
        return tuple(draw.randint(low, high) for _ in range(rank))

    def flag():
        return draw.random() < 0.5

    kernel, stride, dilation = sizes(1, 4), sizes(1, 3), sizes(1, 2)
    half = tuple(draw.randint(0, size // 2) for size in kernel)
    if kind == "GroupNorm":
        return nn.GroupNorm(2, 4)
    if kind == "Upsample":
        mode = draw.choice(["nearest", ("linear", "bilinear", "trilinear")[rank - 1]])
        return nn.Upsample(scale_factor=stride, mode=mode)
    build = getattr(nn, f"{kind}{rank}d")
    if kind == "Conv":
        padding = draw.choice([sizes(0, 3), sizes(0, 3), "same", "valid"])
        mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        stride = 1 if padding == "same" else stride
        return build(
            4, 6, kernel, stride, padding, dilation, draw.choice([1, 2]), padding_mode=mode
        )
    if kind == "ConvTranspose":
        extra = tuple(draw.randrange(step) for step in stride)
        return build(4, 6, kernel, stride, sizes(0, 2), extra, 2, dilation=dilation)
    if kind == "MaxPool":
        return build(kernel, stride, half, dilation, ceil_mode=flag())
    if kind == "AvgPool":
        divisor = {"divisor_override": 3} if rank > 1 and draw.random() < 0.2 else {}
        return build(kernel, stride, half, flag(), flag(), **divisor)
    if kind == "LPPool":
        return build(2, kernel[0], stride[0])
    if kind.startswith("Adaptive"):
        return build(sizes(1, 5) if rank == 1 or flag() else (None, *sizes(1, 3)[1:]))
    if kind == "InstanceNorm":
        return build(4, affine=True)
    amounts = tuple(draw.randint(-1, 3) for _ in range(2 * rank))
    return build(amounts, 1.5) if kind == "ConstantPad" else build(amounts)


def random_case(kind, rank, seed, side, unpadded=()):
    draw = random.Random(f"{kind}{rank}{seed}")
    layer = random_layer(kind, rank + len(unpadded), draw).double()
    shape = draw.sample(range(8, 14), rank)
    # Where torch's answer for a very short sample is an accident, the sample is left out.
    least = 4 if (kind, rank + len(unpadded)) == ("AvgPool", 3) or "Norm" in kind else 1
    least = 3 if "Pad" in kind and min(layer.padding) < 0 else least
    lengths = [shape, [0] * rank, *([draw.randint(least, n) for n in shape] for _ in range(4))]
    return layer, *padded_batch(lengths, shape, side, unpadded=unpadded)


def by_mask_model(layer, x, mask, new):
    """Without the samples that are too short for the layer, which would raise as they do alone."""
    mask = mask & new.flatten(1).any(1).view(-1, *[1] * (mask.ndim - 1))
    if not mask.any():
        return ml.MaskedSequential(layer)(x, mask)[0]
    return ml.fill_padding(ml.mask_model(nn.Sequential(layer))(x, mask=mask), new[:, None])


@SIDES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rank", "seed"), [*((1, s) for s in range(12)), (2, 0), (2, 1), (2, 2), (3, 0)]
)
def test_each_sample_gets_what_it_would_alone(kind, rank, seed, side, monkeypatch):
    layer, x, mask, where = random_case(kind, rank, seed, side)
    wanted, inputs = run_alone(layer, x, where), [x, *layer.parameters()]
    y, new = ml.MaskedSequential(layer)(x, mask)
    assert_equals_alone(y, new, wanted, inputs)
    assert_equals_alone(by_mask_model(layer, x, mask, new), new, wanted, inputs)
    monkeypatch.setattr(spans, "is_free_to_read", lambda _: False)  # as on an accelerator
    assert_close(ml.MaskedSequential(layer)(x, mask), (y, new))


@SIDES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_mask_over_time_serves_a_spectrogram(kind, seed, side):
    layer, x, mask, where = random_case(kind, 1, seed, side, unpadded=(7,))
    y, new = ml.MaskedSequential(layer)(x, mask)
    assert_equals_alone(y, new, run_alone(layer, x, where), [x, *layer.parameters()])
    assert_close(by_mask_model(layer, x, mask, new), y)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["Conv", "MaxPool"])
@pytest.mark.parametrize("seed", range(12))
def test_window_mask_has_torchs_lengths_on_the_same_side(kind, seed, side):
    layer, x, mask, where = random_case(kind, 1, seed, side)
    layer.padding_mode, options = "zeros", (layer.stride, layer.padding, layer.dilation)
    found = ml.window_mask(
        mask, layer.kernel_size, *options, ceil_mode=getattr(layer, "ceil_mode", False)
    )
    lengths = [0 if alone is None else alone.shape[1] for alone in run_alone(layer, x, where)]
    assert torch.equal(found, ml.lengths_to_mask(lengths, padding_side=side))


HOLES = torch.tensor([[0, 1, 0, 0, 0, 1, 1, 0, 1, 0]]).bool()
X = torch.arange(10.0).masked_fill(~HOLES[0], torch.nan).view(1, 1, 10)


def summing(layer):
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (summing(nn.Conv1d(1, 1, 2, bias=False)), [1, None, None, 5, 11, 6, 8]),
        (summing(nn.Conv1d(1, 1, 2, 2, dilation=2, bias=False)), [1, 5, 5]),
        (summing(nn.ConvTranspose1d(1, 1, 2, bias=False)), [1, 1, None, None, 5, 11, 6, 8, 8]),
        (nn.MaxPool1d(2), [1, None, 6, 8]),
        (nn.AvgPool1d(2), [1, None, 5.5, 8]),
        (nn.AvgPool1d(3, 3, 1), [0.5, 5, 7]),
        (nn.AvgPool1d(3, 3, 1, count_include_pad=False), [1, 5, 7]),
        (nn.AdaptiveAvgPool1d(4), [1, None, 5.5, 8]),
        (nn.ReflectionPad1d((0, 2)), [1, None, None, None, 5, 6, None, 8, None, 6]),
        (nn.ConstantPad1d((1, 0), 9), [9, 1, None, None, None, 5, 6, None, 8]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_a_hole_keeps_its_place(layer, wanted):
    y, mask = ml.MaskedSequential(layer)(X, HOLES)
    found = [v if m else None for v, m in zip(y.flatten().tolist(), mask[0], strict=True)]
    assert found[int(mask[0].byte().argmax()) :][: len(wanted)] == pytest.approx(wanted)
    assert mask.sum() == len(wanted) - wanted.count(None)
    assert_close(ml.mask_model(nn.Sequential(layer))(X, mask=HOLES), y)


@pytest.mark.parametrize("through", ["sequential", "model", "hooked"])
@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_batch_norm_takes_the_included_positions_of_all_samples(through, momentum, kind):
    layer, twin = (build(4, momentum=momentum).double() for build in (kind, nn.BatchNorm1d))
    calls, block = [], ml.MaskedSequential(layer)
    if through == "hooked":
        layer.register_forward_hook(lambda *_: calls.append(1))
    for is_training in (True, True, False):
        x, _, _ = padded_batch([[5, 6]] * 3, [5, 6])
        mask = torch.rand(3, 5, 6) < 0.6
        x = ml.fill_padding(x, mask[:, None], torch.nan)
        layer.train(is_training), twin.train(is_training)
        y = (
            ml.mask_model(nn.Sequential(layer))(x, mask=mask)
            if through == "model"
            else block(x, mask)[0]
        )
        found, wanted = y.movedim(1, -1)[mask], twin(x.movedim(1, -1)[mask])
        assert_close(found, wanted)
        assert_close(
            torch.autograd.grad(found.sin().sum(), [x, layer.weight]),
            torch.autograd.grad(wanted.sin().sum(), [x, twin.weight]),
        )
        assert_close(layer.state_dict(), twin.state_dict())
    assert len(calls) == 3 * (through == "hooked")


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_rnns_with_their_final_states(kind, options, batch_first):
    layer = kind(4, 3, 2, batch_first=batch_first, bidirectional=True, **options).double()
    mask = torch.tensor(
        [[1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [0] * 7, [0, 1, 0, 1, 1, 0, 1], [1] * 7]
    ).bool()
    x = ml.fill_padding(torch.randn(5, 7, 4).double(), mask, torch.nan).requires_grad_()
    initial = [torch.randn(4, 5, size).double() for size in (layer.proj_size or 3, 3)]
    initial = initial[: 1 + (kind is nn.LSTM)]

    def run(layer, x, states, **mask):
        y, final = layer(x, tuple(states) if kind is nn.LSTM else states[0], **mask)
        return y, list(final) if kind is nn.LSTM else [final]

    y, final = run(
        ml.mask_model(layer), x if batch_first else x.transpose(0, 1), initial, mask=mask
    )
    y, found, wanted = y if batch_first else y.transpose(0, 1), [], []
    for row, own in enumerate(mask):
        states = [state[:, row] for state in initial]
        nothing = y[row, :0], [torch.zeros_like(state) for state in states]
        alone, states = run(layer, x[row, own], states) if own.any() else nothing
        found += [y[row, own], *(state[:, row] for state in final)]
        wanted += [alone, *states]
    assert_close(found, wanted)
    assert not y[~mask].any()
    totals = [sum(part.sin().sum() for part in parts) for parts in (found, wanted)]
    assert_close(
        *(torch.autograd.grad(t, [x, *layer.parameters()], retain_graph=True) for t in totals)
    )
    del layer.forward
    assert_close(
        ml.MaskedSequential(layer)(x.mT, mask)[0][3][:, mask[3]].T, layer(x[3, mask[3]])[0]
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, x):
        return x + self.body(x)


class Halving(nn.Module):
    def forward(self, x, mask=None):
        return x[..., ::2] if mask is None else (x[..., ::2], mask[:, ::2])


def encoder(*more):
    return [
        nn.ReflectionPad1d(1),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, 2)),
        nn.Sequential(nn.GroupNorm(2, 6), nn.PReLU(6)),
        nn.Conv1d(6, 6, 3, padding=1, padding_mode="replicate"),
        nn.BatchNorm1d(6).eval(),
        nn.GELU(),
        nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        nn.ConvTranspose1d(6, 6, 3, 2),
        nn.AvgPool1d(3, 2, 1),
        *more,
    ]


@pytest.mark.parametrize(
    "more",
    [
        lambda: [],
        lambda: [Residual(), Halving()],
        lambda: [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(6, 2)],
        lambda: [nn.AdaptiveMaxPool1d(3), nn.Flatten(), nn.Linear(18, 2)],
        lambda: [nn.LazyConv1d(2, 2, dtype=torch.float64), nn.LazyBatchNorm1d().eval()],
    ],
    ids=["plain", "own_layers", "global_pool", "fixed_length", "lazy"],
)
def test_a_whole_encoder(more, backend):
    layers = encoder(*more())
    block, stock = ml.MaskedSequential(*layers).double(), nn.Sequential(*layers)
    x, mask, where = padded_batch([[40], [21], [0], [9]], [40])
    y, new = block(x, mask)
    assert_equals_alone(y, new, run_alone(stock, x, where), [x, *block.parameters()])
    assert list(block.state_dict()) == list(stock.state_dict())
    assert_close(copy.deepcopy(block)[:3](x, mask), block[:3](x, mask))


def test_our_layers_get_the_mask():
    x, mask, where = padded_batch([[9], [5]], [9])
    inner = ml.MaskedSequential(ml.MaskedGroupNorm(2, 4), nn.MaxPool1d(2))
    stock = nn.Sequential(
        nn.GroupNorm(2, 4), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    )
    for pool in (ml.MaskedPool(), ml.MaskedMean(eps=0)):
        block = pickle.loads(pickle.dumps(ml.MaskedSequential(inner, pool).double()))
        assert_equals_alone(*block(x, mask), run_alone(stock.double(), x, where), [x])


def test_a_batch_that_is_too_short_is_empty():
    layers = [nn.Conv1d(4, 4, 5), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.ZeroPad1d(1), nn.GRU(4, 2)]
    x, mask, _ = padded_batch([[3], [2]], [3])
    y, new = ml.MaskedSequential(*layers).double()(x, mask)
    assert not any(part.any() for part in (new, y, *torch.autograd.grad(y.sum(), x)))
    assert ml.window_mask(mask, 5).shape == (2, 0)


def other_batches(length=33):
    """No batch size equals the channels, which the compiler would take for the same size."""
    first = padded_batch([[40], [21], [0], [9], [30]], [40])
    return first, padded_batch([[length], [14], [25]], [length], "left")


DEPTHS = pytest.mark.parametrize(
    "part", [slice(1, 3), pytest.param(slice(None), marks=pytest.mark.full)], ids=["short", "whole"]
)


@DEPTHS
@pytest.mark.heavy
def test_it_compiles_whole_and_once(part):
    block = ml.MaskedSequential(*encoder(nn.BatchNorm1d(6), nn.AdaptiveAvgPool1d(3))[part]).double()
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    batches = other_batches(40)  # torch's own max pool is compiled for one length
    for (x, mask, _), stance in zip(batches, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            found = compiled(x, mask)
        wanted = block(x, mask)
        assert_close(found, wanted)
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y, _ in (found, wanted)))


@DEPTHS
@pytest.mark.xdist_group("onnx")
@pytest.mark.heavy
def test_it_exports_to_onnx_and_runs_on_the_meta_device(part):
    layers = encoder()[part]
    block = ml.MaskedSequential(*layers).eval()
    (x, mask, _), (other, other_mask, where) = other_batches()
    axes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    inputs = (x.detach().float(), mask)
    model = torch.onnx.export(block, inputs, dynamic_shapes=axes, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(model.model_proto.SerializeToString())
    other = other.detach().float()
    y, new = map(
        torch.from_numpy, session.run(None, {"x": other.numpy(), "mask": other_mask.numpy()})
    )
    wanted = run_alone(nn.Sequential(*layers), other, where)
    assert_close(
        [row[:, own] for row, own in zip(y, new, strict=True)], wanted, atol=1e-5, rtol=1e-5
    )
    assert block.to("meta")(other.to("meta"), other_mask.to("meta"))[1].shape == new.shape


STACKS = {
    "strided": lambda: [nn.Conv1d(2, 2, 2, 2), nn.Conv1d(2, 2, 2, 2)],
    "pools": lambda: [nn.AvgPool1d(2), nn.MaxPool1d(3, 2, 1, ceil_mode=True)],
    "reflected": lambda: [
        nn.Conv1d(2, 2, 5, 2, 2, padding_mode="reflect"),
        nn.ConvTranspose1d(2, 2, 4, 2, 1),
    ],
    "recurrent": lambda: [nn.LSTM(2, 3, bidirectional=True), nn.GRU(6, 2)],
}


class Outputs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x[0].mT)[0].mT[None]


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.xdist_group("onnx")
@pytest.mark.full
def test_one_export_serves_every_length(name):
    layers = STACKS[name]()
    stock = nn.Sequential(*[Outputs(own) if isinstance(own, nn.RNNBase) else own for own in layers])

    def batch(width, count):
        lengths = [width, 5, width - 1, width - 2][:count]
        mask = ml.lengths_to_mask(lengths, padding_side=("left", "right")[width % 3 % 2])
        return torch.randn(count, 2, width).where(mask[:, None], torch.nan), mask

    axes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = torch.export.export(
        ml.MaskedSequential(*layers).eval(), batch(40, 3), dynamic_shapes=axes
    )
    model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    session, module = onnxruntime.InferenceSession(model.SerializeToString()), program.module()
    for width in range(8, 50):
        x, mask = batch(width, 2 + width % 3)
        wanted = [stock(row[None, :, own])[0] for row, own in zip(x, mask, strict=True)]
        served = map(torch.from_numpy, session.run(None, {"x": x.numpy(), "mask": mask.numpy()}))
        for y, new in (module(x, mask), served):
            assert_close([row[:, own] for row, own in zip(y, new, strict=True)], wanted)


class Shortening(nn.Module):
    def forward(self, x):
        return x[..., :-1], None


def run(*layers, mask=HOLES):
    return ml.MaskedSequential(*layers)(X, mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: run(mask=HOLES[:, 1:]), ValueError, r"\[1, 10\].*got \[1, 9\]"),
        (lambda: run(mask=HOLES * 2), ValueError, "only 0 and 1"),
        (lambda: run(Shortening()), ValueError, "Shortening returned .* return \\(y, mask\\)"),
        (lambda: run(nn.Conv2d(1, 1, 1)), ValueError, "2 more axes"),
        (lambda: run(nn.MaxPool1d(2, return_indices=True)), ValueError, "indices"),
        (lambda: run(nn.Upsample(7)), ValueError, "whole scale_factor"),
        (lambda: run(nn.GRU(10, 2)), ValueError, "whatever its batch_first"),
        (lambda: run(nn.FractionalMaxPool2d(2, 1)), TypeError, "afterwards"),
        (lambda: ml.window_mask(HOLES, (3, 3)), ValueError, "kernel_size must be a number or 1"),
        (lambda: ml.window_mask(HOLES, 3, 0), ValueError, "stride must be at least 1"),
        (lambda: ml.window_mask(HOLES, 3, 2, "same"), ValueError, "stride of 1"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()
