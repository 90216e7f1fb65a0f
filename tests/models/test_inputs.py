"""How mask_model reads inputs that no mask covers, and the columns of `logits_to_keep`."""

import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import masked_layers as ml

from .. import padded_models as models
from ..as_alone import route_of

X = {"mask": {"x": 1}}


@pytest.fixture
def route(request):
    request.param == "loop" and request.getfixturevalue("no_graphs")
    return request.param


each_route = pytest.mark.parametrize("route", ["graph", "loop"], indirect=True)


class With(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x, other):
        return self.run(x, other)


def batch(count, channels=8):
    return torch.randn(count, 5, channels), ml.lengths_to_mask([5, 3, 4, 2, 5, 1, 2, 3][:count])


@each_route
@pytest.mark.parametrize("counts", [(5, 8), (8,)])
def test_a_shared_input_is_never_cut_by_sample(counts, route):
    model, mean = ml.mask_model(With(lambda x, mean: x - mean), X), torch.randn(8)
    *earlier, last = map(batch, counts)
    for x, mask in earlier:
        assert_close(model(x, mean, mask=mask)[mask], (x - mean)[mask])
    with pytest.raises(RuntimeError, match=r"other of shape \[8\].*pass other\[None\]"):
        model(last[0], mean, mask=last[1])
    assert_close(model(last[0], mean[None], mask=last[1])[last[1]], (last[0] - mean)[last[1]])


def test_an_input_that_was_cut_by_sample_is_not_shared_later():
    model, scale = (
        ml.mask_model(With(lambda x, scale: x * scale[: len(x), None, None]), X),
        torch.rand(3),
    )
    model((own := batch(3))[0], scale, mask=own[1])
    with pytest.raises(RuntimeError, match="batch of another size"):
        model((own := batch(2))[0], scale, mask=own[1])


@pytest.mark.parametrize(
    ("run", "other", "taken"),
    [
        (lambda x, channels: x[..., channels], [4, 1], "graph"),
        (lambda x, names: x * 2, ["first", "second"], "graph"),
        (lambda x, scales: x * torch.tensor(scales)[:, None, None], [0.5, 3.0], "loop"),
        (lambda x, options: x * options.scale, types.SimpleNamespace(scale=2.0), "graph"),
        (
            lambda x, held: x * held.scales,
            types.SimpleNamespace(scales=torch.rand(2, 1, 1)),
            "loop",
        ),
    ],
)
def test_lists_and_objects(run, other, taken):
    model, (x, mask) = ml.mask_model(With(run), X), batch(2)
    assert_close(model(x, other, mask=mask)[mask], run(x, other)[mask])
    assert route_of(model) == taken


@each_route
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "kept", [1, 5, torch.tensor([8]), torch.tensor([-1, 0, 2]), torch.arange(4, 9)], ids=str
)
def test_logits_to_keep_are_the_batchs_columns_and_no_others(kept, side, route):
    model, widths = models.text("LlamaForCausalLM").model(), []
    texts = [torch.randint(4, 50, [n]) for n in (9, 3, 6)]
    wanted, mask = ml.pad_sequences([model(x[None]).logits[0] for x in texts], padding_side=side)
    ml.mask_model(model, "attention_mask").lm_head.register_forward_pre_hook(
        lambda _, args: widths.append(args[0].shape[1])
    )
    ids = ml.pad_sequences(texts, padding_side=side)[0]
    found = model(ids, mask.long(), logits_to_keep=kept).logits
    columns = slice(-kept, None) if isinstance(kept, int) else kept
    assert_close(
        found[mask[:, columns]], wanted[:, columns][mask[:, columns]], rtol=1e-5, atol=1e-5
    )
    assert (route_of(model), max(widths)) == (route, found.shape[1])


@each_route
def test_lazy_modules_get_their_parameters_once_and_nothing_else_runs_twice(route):
    model = nn.Sequential(nn.LazyConv1d(3, 3), nn.LazyBatchNorm1d())
    x, mask = torch.randn(2, 4, 9), ml.lengths_to_mask([9, 5])
    found = ml.mask_model(model)(x, mask=mask)
    rows = torch.cat([model[0](x[:1])[0].T, model[0](x[1:, :, :5])[0].T])
    twin = nn.BatchNorm1d(3)
    assert_close(found.mT[ml.window_mask(mask, 3)], twin(rows))
    assert_close(model[1].state_dict(), twin.state_dict())
    assert (type(model[0]), model[0].in_channels, route_of(model)) == (nn.Conv1d, 4, route)


@each_route
def test_a_batch_with_nothing_included_gives_zeros_and_zero_gradients(route):
    model = ml.mask_model(nn.Sequential(nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3)))
    y = model(torch.full((2, 4, 9), torch.nan), mask=torch.zeros(2, 9))
    y.sum().backward()
    assert y.shape == (2, 3, 7)
    assert not any(
        x.any() for x in (y, model[1].running_mean, *(p.grad for p in model.parameters()))
    )
