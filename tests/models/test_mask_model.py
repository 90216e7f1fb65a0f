"""mask_model, against the same model on each sample alone."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import masked_layers as ml

from ..alone import padded_batch, run_alone
from ..ranks import run_ranks


class Speech(nn.Module):
    """Waves to one vector, by layers and functions, through several layouts."""

    def __init__(self):
        super().__init__()
        self.front, self.norm = (
            nn.Conv1d(4, 8, 4, 2, padding_mode="reflect", padding=1),
            nn.GroupNorm(2, 8),
        )
        self.image = nn.Sequential(
            nn.Conv2d(1, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        )
        self.kernel, self.rnn = (
            nn.Parameter(torch.randn(12, 1, 3)),
            nn.LSTM(12, 5, bidirectional=True),
        )

    def forward(self, x):
        hidden = self.image(self.norm(self.front(x)).transpose(1, 2).unsqueeze(1))
        hidden = hidden.permute(0, 1, 3, 2).flatten(1, 2)
        hidden = hidden + F.conv1d(F.pad(hidden, (1, 1), "replicate"), self.kernel, groups=12)
        steps, (final, _) = self.rnn(F.max_pool1d(hidden, 2, ceil_mode=True).permute(2, 0, 1))
        return torch.cat([steps.mean(0), steps.amax(0), *final], 1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(4, 3, 3, padding="same"), nn.Conv2d(3, 5, 3, padding=1)
        self.up, self.last = nn.ConvTranspose2d(5, 3, 2, 2), nn.Conv2d(11, 2, 3, padding=1)
        self.norm = nn.InstanceNorm2d(5, affine=True)

    def forward(self, x):
        skip = self.first(x).relu()
        low = self.norm(self.down(F.avg_pool2d(skip, 2)))
        gated = low * F.adaptive_avg_pool2d(low, 1).sigmoid()
        wide = F.interpolate(gated, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([skip, self.up(gated), wide], 1)).tanh().mean((2, 3))


class Pooled(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        kind = getattr(transformers, f"{name}Model")
        self.body = kind(kind.config_class(num_channels=4, **options))

    def forward(self, x):
        return self.body(x).pooler_output.flatten(1)


class Function(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.conv = run, nn.Conv1d(4, 4, 3, padding=1).double()

    def forward(self, x):
        return self.run(self, x)


SOUNDS, IMAGES = ([[40], [23], [14]], [40]), ([[36, 26], [22, 40], [18, 18]], [36, 40])
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}


def assert_right(model, stock, x, mask, where):
    found, wanted = model(x, mask=mask), torch.stack(run_alone(stock, x, where))
    assert_close(found, wanted, rtol=1e-8, atol=1e-9)
    grads = [
        torch.autograd.grad(y.sin().sum(), [x, *owner.parameters()], materialize_grads=True)
        for y, owner in ((found, model), (wanted, stock))
    ]
    assert_close(*grads, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (Speech, SOUNDS),
        (UNet, IMAGES),
        (lambda: Pooled("ResNet", embedding_size=4, **STAGES), IMAGES),
        (lambda: Pooled("RegNet", embedding_size=4, groups_width=2, **STAGES), IMAGES),
        (lambda: Pooled("ConvNext", num_stages=2, layer_scale_init_value=1.0, **STAGES), IMAGES),
        (lambda: Pooled("MobileNetV2", depth_multiplier=0.1, tf_padding=False), IMAGES),
    ],
    ids=["speech", "unet", "resnet", "regnet", "convnext", "mobilenet"],
)
def test_each_sample_gets_what_it_gets_alone(build, sizes, side):
    stock = build().double().eval()
    model = ml.mask_model(copy.deepcopy(stock))
    assert_right(model, stock, *padded_batch(*sizes, side))


def speech():
    stock = Speech().double().eval()
    return ml.mask_model(copy.deepcopy(stock)), stock


@pytest.mark.parametrize(
    "again",
    [ml.mask_model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["twice", "deepcopy", "pickle"],
)
def test_it_stays_the_same_model(again):
    first, stock = speech()
    model = again(first)
    if model is not first:
        nn.init.zeros_(first.kernel)  # a copy must not run the original
    assert type(model) is Speech
    assert_close(model.state_dict(), stock.state_dict())
    assert str(inspect.signature(model.forward)) == "(x, *, mask=None)"
    assert_right(model, stock, *padded_batch(*SOUNDS))
    x = torch.randn(2, 4, 20, dtype=torch.float64)
    assert torch.equal(model(x), stock(x))
    assert torch.equal(model(x, mask=None), stock(x))


def test_training_takes_batch_statistics_from_the_included_positions():
    model = ml.mask_model(nn.Sequential(nn.Conv1d(4, 3, 3, 2), nn.BatchNorm1d(3)).double())
    convolution, norm = copy.deepcopy(model[0]), copy.deepcopy(model[1])
    x, mask, where = padded_batch(*SOUNDS)
    wanted = norm(torch.cat(run_alone(convolution, x, where), 1).T)
    assert_close(model(x, mask=mask).mT[ml.window_mask(mask, 3, 2)], wanted)
    assert_close(model[1].state_dict(), norm.state_dict())


def test_threads_keep_their_own_masks():
    model, stock = speech()
    batches = [padded_batch([[40], [length]], [40]) for length in range(14, 30)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: model(batch[0], mask=batch[1]), batches))
    assert_close(found, [torch.stack(run_alone(stock, x, where)) for x, _, where in batches])


def ddp_rank(rank, size):
    torch.manual_seed(0)
    model, (x, mask, _) = speech()[0], padded_batch(*SOUNDS)
    rows = slice(rank, None, size)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(x[rows], mask=mask[rows]).sum().backward()
    return model.kernel.grad * size


def test_distributed_data_parallel(tmp_path):
    stock, (x, _, where) = speech()[1], padded_batch(*SOUNDS)
    torch.stack(run_alone(stock, x, where)).sum().backward()
    assert_close(run_ranks(ddp_rank, 2, tmp_path), [stock.kernel.grad] * 2)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("alone", [(), ["conv"]])
def test_a_compiled_model_with_a_graph_break_runs_without_a_mask(alone):
    stock = Function(lambda self, x: self.conv(x))
    stock.conv = Function(lambda self, x: torch.compiler.disable(torch.relu)(self.conv(x)))
    model, (x, *_) = ml.mask_model(copy.deepcopy(stock), alone=alone), padded_batch(*SOUNDS)
    torch.compiler.reset()
    model.compile(backend="eager")
    assert_close(model(x[:1].nan_to_num()), stock(x[:1].nan_to_num()))


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_compiled_it_is_right_and_whole_graphs_are_refused():
    model, stock = speech()
    x, mask, where = padded_batch(*SOUNDS)
    torch.compiler.reset()
    assert_right(torch.compile(model, backend="aot_eager"), stock, x, mask, where)
    looped = Function(lambda self, x: sum(self.conv(x).unbind(2)))
    compiled = torch.compile(ml.mask_model(copy.deepcopy(looped)), backend="aot_eager")
    with pytest.warns(UserWarning, match="leaves Function in eager mode"):
        assert_right(compiled, looped, x, mask, where)
    inner = Function(lambda self, x: self.conv(x).amax(2))
    wrapped = ml.mask_model(copy.deepcopy(inner))
    wrapped.conv.compile(backend="aot_eager")
    assert_right(wrapped, inner, x, mask, where)
    torch.compiler.reset()
    with pytest.raises(RuntimeError):
        torch.compile(model, backend="aot_eager", fullgraph=True)(x, mask=mask)
    with pytest.raises(RuntimeError, match="eager mode only.*masked_vmap"):
        torch.export.export(model, (x.detach(),), {"mask": mask}, strict=False)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_around_the_model(use_reentrant):
    x, mask, where = padded_batch(*SOUNDS)
    model, stock = speech()
    checkpoint(lambda x: model(x, mask=mask), x, use_reentrant=use_reentrant).sum().backward()
    torch.stack(run_alone(stock, x, where)).sum().backward()
    assert_close(model.kernel.grad, stock.kernel.grad)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("side", ["right", "left"])
def test_checkpointing_within_the_model(use_reentrant, side):
    def run(self, x):
        def part(hidden, size):
            return self.conv(hidden.softmax(2) + x).flip(2) / size

        return self.conv(
            checkpoint(part, self.conv(x), x.size(2), use_reentrant=use_reentrant)
        ).mean(2)

    stock, (x, mask, where) = Function(run), padded_batch(*SOUNDS, side)
    x = x.detach()  # the reentrant form does not follow what a function holds by itself
    model = ml.mask_model(copy.deepcopy(stock), if_unsure="raise")
    model(x, mask=mask).sum().backward()
    torch.stack(run_alone(stock, x, where)).sum().backward()
    assert_close(model.conv.weight.grad, stock.conv.weight.grad)


@pytest.mark.parametrize(
    "run",
    [
        lambda x: F.pad(x[..., 1:], (0, 1, 0, 0, 0, 0)),
        lambda x: F.pad(x.permute(2, 0, 1), (0, 0, 0, 0, 1, 2), value=3.0).permute(1, 2, 0),
        lambda x: F.adaptive_avg_pool2d(x.transpose(0, 1), (None, 3)).transpose(0, 1),
    ],
)
def test_a_function_whose_arguments_span_the_batch_axis(run):
    stock = Function(lambda self, x: self.conv(run(x)).mean(2))
    assert_right(ml.mask_model(copy.deepcopy(stock)), stock, *padded_batch(*SOUNDS))


def test_a_mask_that_the_model_pools_itself_gets_each_samples_own_length():
    class Pooling(nn.Module):
        def forward(self, x, mask):
            flags = mask[:, None].double()
            return F.max_pool1d(flags, 2).sum((1, 2)), (1 - F.max_pool1d(1 - flags, 3, 2)).sum(
                (1, 2)
            )

    x, mask, _ = padded_batch(*SOUNDS)
    assert [n.tolist() for n in ml.mask_model(Pooling())(x, mask)] == [[20, 11, 7], [19, 11, 6]]


def test_two_stages_of_one_padded_length_keep_their_own_masks():
    """A lookup by length could not tell these two masks apart."""

    def run(self, x):
        floor, ceiling = F.max_pool1d(x, 2), F.max_pool1d(x, 2, ceil_mode=True)
        return torch.cat([self.conv(floor).mean(2), self.conv(ceiling).mean(2)], 1)

    stock = Function(run)
    assert_right(ml.mask_model(copy.deepcopy(stock)), stock, *padded_batch(*SOUNDS))


@pytest.mark.parametrize(
    "run",
    [
        lambda x: F.max_pool1d(x, 2) + x[..., : x.shape[2] // 2].roll(int(x.shape[2]), 2),
        lambda x: x.repeat_interleave((x[0, 0] > 0).long() + 1, 2),
        lambda x: torch.from_numpy(x.detach().numpy()).flip(2) + x,
    ],
)
def test_lengths_that_follow_from_python_or_from_the_values(run):
    stock = Function(lambda self, x: self.conv(run(x)).mean(2))
    assert_right(ml.mask_model(copy.deepcopy(stock)), stock, *padded_batch(*SOUNDS))


def test_the_way_out_works():
    class Rolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.after = ml.MaskedSequential(nn.Conv1d(4, 4, 3)), nn.GroupNorm(1, 4)

        def forward(self, x, mask=None):
            mask = torch.ones_like(x[:, 0]) if mask is None else mask
            return self.after(self.block(x.roll(0, 2), mask)[0]).amax(2)

    stock = Rolled().double()
    assert_right(ml.mask_model(copy.deepcopy(stock)), stock, *padded_batch(*SOUNDS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.mask_model(len), TypeError, "torch.nn.Module"),
        (lambda: ml.mask_model(nn.ReLU(), torch.ones(1, 2)), TypeError, "name of an argument"),
        (lambda: ml.mask_model(torch.compile(nn.ReLU())), TypeError, "before wrapping"),
        (
            lambda: speech()[0](torch.ones(1, 4, 9), mask=torch.eye(1, 8)),
            ValueError,
            "none has them",
        ),
        (lambda: speech()[0](torch.ones(1, 4, 9), mask=torch.eye(1, 9) / 2), ValueError, "0 and 1"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()
