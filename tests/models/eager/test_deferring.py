"""Rows that stay packed between products: nothing may ever see the placeholder."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._functional import costs, rows

from ... import padded_models as models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformers")


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setattr(costs, "_ON_CPU", costs.Costs(0, 0, None))


class Between(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.last, self.run, self.calls = nn.Linear(3, 4), nn.Linear(4, 2), run, 0
        self.tally = SimpleNamespace(passes=0)  # which is no attribute that a restart puts back

    def forward(self, x):
        self.calls += 1
        self.tally.passes += 1
        return self.last(self.run(self, self.first(x)))


def compare(run, passes=1, mode=torch.enable_grad):
    """Against the model on the included rows. Returns the masked model, and its result."""
    model, mask = Between(run).double(), ml.lengths_to_mask([5, 2, 1], 6)
    x = torch.randn(3, 6, 3, dtype=torch.float64)
    with mode():
        wanted, model.tally.passes = model(x[mask][None])[0], 0
        found = ml.mask_model(model, if_unsure="raise", skip_padding=True)(x, mask=mask)
    assert (model.tally.passes, model.calls) == (passes, 2)
    assert found.isfinite().all()
    assert_close(found[mask], wanted)
    if wanted.requires_grad:
        learned, options = list(model.parameters()), {"retain_graph": True, "allow_unused": True}
        grads = [
            torch.autograd.grad(y.sin().sum(), learned, **options) for y in (found[mask], wanted)
        ]
        assert_close(*grads)
    return model, found


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.tanh())
    backward = staticmethod(lambda _, grad: 2 * grad)


class HandingOn(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: -grad)


def written_through_a_view(_, h):
    h[..., 0] *= 2
    return h


def aliased(_, h):
    same = h.contiguous().to(h.dtype)
    h.mul_(3)
    return same


ROWWISE = {
    "gated": lambda _, h: F.silu(h) * h.sigmoid() + 1 - h / 2,
    "norm": lambda s, h: F.layer_norm(h + F.gelu(h), (4,), s.first.bias, s.first.bias),
    "rms": lambda s, h: s.first.bias * h * (h.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "cast": lambda _, h: F.dropout(h.float().type_as(h).contiguous(), 0.5, training=False),
}
OTHERS = {
    "in_place": lambda _, h: F.relu(h.add_(0.1), inplace=True),
    "flag": lambda _, h: F.relu(h, True) + h,
    "flag_and_alias": lambda _, h: (F.leaky_relu(h, inplace=True), h[..., :])[1],
    "detached_and_written": lambda _, h: (h.detach().mul_(2), h)[1],
    "view": written_through_a_view,
    "alias": aliased,
    "comparison": lambda _, h: torch.where(h > 0, h, 0.1),
    "detached": lambda _, h: h - h.detach().square(),
    "list": lambda _, h: torch.cat([h, h], -1)[..., 2:6],
    "handed_on": lambda _, h: HandingOn.apply(h),
    "function": lambda _, h: Doubling.apply(h),
    "no_grad": lambda _, h: h * torch.no_grad()(torch.exp)(h),
    "matrix": lambda s, h: h @ s.first.weight @ s.first.weight.T,
    "vector": lambda s, h: h * F.linear(h, s.first.bias)[..., None],
    "memory": lambda _, h: h * h.is_contiguous(),
}
MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


@MODES
@pytest.mark.parametrize("name", ROWWISE)
def test_rows_are_unpacked_only_for_the_result(name, mode, monkeypatch):
    widths, unpack = [], rows.Rows.unpack
    monkeypatch.setattr(rows.Rows, "unpack", lambda s, x: widths.append(x.shape[1]) or unpack(s, x))
    compare(ROWWISE[name], mode=mode)
    assert widths == [2]


@pytest.mark.every_case
@MODES
@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_get_the_values(name, mode):
    compare(OTHERS[name], mode=mode)


def keeping(model, h):
    model.kept = h
    return h.tanh()


def test_a_tensor_that_the_model_keeps_has_its_values():
    model, _ = compare(keeping, mode=torch.no_grad)
    assert model.kept.isfinite().all()


def test_a_tensor_that_the_model_keeps_has_its_gradient():
    model, y = compare(keeping, passes=2)
    (grad,) = torch.autograd.grad(y[0, 0].sum(), model.kept)
    assert_close(grad[0, 0], model.last.weight.sum(0) * (1 - model.kept[0, 0].tanh() ** 2))
    model(torch.randn(2, 5, 3, dtype=torch.float64), mask=ml.lengths_to_mask([5, 2]))
    assert model.tally.passes == 3  # it has remembered


@pytest.mark.parametrize("is_late", [False, True])
def test_a_tensors_hook_gets_the_whole_gradient(is_late):
    def run(_, h):
        y = h.tanh() if is_late else None
        h.register_hook(lambda grad: 2 * grad)
        return y if is_late else h.tanh()

    compare(run, passes=1 + is_late)


def test_an_unseen_read_that_swallows_the_nan_is_noticed():
    def run(_, h):
        with torch._C.DisableTorchFunction():
            is_positive = h[0, 0].abs() > 0
        return h * is_positive

    compare(run, passes=2)


def test_an_unseen_write_to_the_result_is_noticed():
    def run(model, h):
        y = torch.zeros(h.shape, dtype=h.dtype)
        with torch._C.DisableTorchFunction():  # as a native extension would
            y.copy_(h)
        return y

    compare(run, passes=2, mode=torch.no_grad)


def test_dropout_draws_as_it_does_without_skipping():
    model, mask = Between(lambda _, h: F.dropout(h, 0.5)), ml.lengths_to_mask([5, 2])
    x, results = torch.randn(2, 5, 3), []
    for skip_padding in (False, True):
        torch.manual_seed(1)
        results.append(ml.mask_model(model, skip_padding=skip_padding)(x, mask=mask)[mask])
    assert_close(*results)


def test_gradients_of_the_hidden_states_that_a_model_returns():
    model, mask, results = models.text("BertModel").model(), ml.lengths_to_mask([9, 4]), []
    ids = torch.randint(4, 50, mask.shape)
    for skip_padding in (True, False):
        ml.mask_model(model, "attention_mask", skip_padding=skip_padding)
        y = model(ids, attention_mask=mask.long(), output_hidden_states=True)
        grads = torch.autograd.grad(y[0][mask].sin().sum(), y.hidden_states)
        results.append([grad[mask] for grad in grads])
    assert_close(*results)


@pytest.mark.parametrize(
    "run",
    [
        lambda h: h - h.mean(1, keepdim=True),
        lambda h: h * h.sum(-1)[..., None],
        lambda h: F.layer_norm(h.tanh(), h.shape[1:]),
        lambda h: h + h.new_ones(1, 1, 4),
        lambda h: h * h.amax(1)[:, None],
        lambda h: h + torch.arange(h.shape[1])[:, None],
    ],
)
@pytest.mark.every_case
def test_calls_that_reach_beyond_a_row(run):
    model, mask = Between(lambda _, h: run(h)), ml.lengths_to_mask([5, 2])
    x = torch.randn(2, 5, 3)
    wanted = model(x[1:, :2])
    assert_close(ml.mask_model(model, skip_padding=True)(x, mask=mask)[1:, :2], wanted)
    assert model.tally.passes == 2  # the sample alone, and the batch at its first try
