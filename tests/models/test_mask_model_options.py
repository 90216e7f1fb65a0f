"""What mask_model says when it is unsure, running alone, and how the mask reads."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ..alone import padded_batch
from ..as_alone import Function, assert_as_alone

SIDES = pytest.mark.parametrize("side", ["right", "left"])


def stepping(x):
    return sum(x[..., step].cos() * step for step in range(x.shape[2]))


def with_a_loop():
    return nn.Sequential(nn.Conv1d(4, 4, 3), Function(stepping), nn.Linear(4, 2)).double()


def test_it_names_both_causes_and_the_way_out_and_may_warn_once_instead():
    stock = Function(lambda x: stepping(x).sum() / len(x))
    (x, mask, _), model = padded_batch([[12], [7]], [12], garbage=0), copy.deepcopy(stock)
    message = r"^mask_model cannot vouch.*no graph.*options.py:\d+.*one by one.*count.*alone=True"
    ml.mask_model(model, if_unsure="warn")
    with pytest.warns(UserWarning, match=message) as caught:
        found = model(x, mask=mask), model(x, mask=mask)
    assert (len(caught), found[1]) == (1, stock(x))
    with pytest.raises(RuntimeError, match=message):
        ml.mask_model(model)(x, mask=mask)
    assert ml.mask_model(model, if_unsure="ignore")(x, mask=mask) == stock(x)


@SIDES
@pytest.mark.parametrize("alone", [["1"], "1", [Function], True], ids=str)
def test_the_way_out_survives_copying(alone, side):
    stock = with_a_loop()
    model = ml.mask_model(copy.deepcopy(stock), alone=alone, if_unsure="raise")
    model, (x, mask, where) = (
        pickle.loads(pickle.dumps(model)),
        padded_batch([[12], [7], [0]], [14], side),
    )
    wanted = torch.cat([stock(x[i : i + 1, :, box[0]]) for i, box in enumerate(where[:2])])
    assert_close(found := model(x, mask=mask)[:2], wanted)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, wanted)))
    assert "forward" not in vars(ml.mask_model(model)[1])


@SIDES
def test_alone_with_nested_outputs_whose_lengths_differ(side):
    def run(x):
        return {"half": x[..., ::2], "pairs": (x.mT @ x, x.sum((1, 2)).squeeze()[None]), "x": x}

    assert_as_alone(run, side, alone=True)


def test_alone_finds_the_batch_axis_and_averages_a_loss():
    rnn, (x, mask, where) = nn.GRU(4, 3).double(), padded_batch([[9], [5]], [9])

    def run(x):
        steps, final = rnn(x.permute(2, 0, 1))
        return steps, final, final.squeeze(), steps.mean()

    steps, final, squeezed, loss = ml.mask_model(Function(run), alone=True)(x, mask=mask)
    alone = [run(x[i : i + 1, :, box[0]]) for i, box in enumerate(where)]
    assert_close((steps[:5, 1:], final[:, 1:], squeezed[1]), alone[1][:3])
    assert_close(loss, (alone[0][3] + alone[1][3]) / 2)


def test_alone_gives_a_batch_norm_each_sample_as_a_batch():
    stock, (x, mask, where) = nn.BatchNorm1d(4).double(), padded_batch([[9], [5]], [11])
    model = ml.mask_model(nn.Sequential(copy.deepcopy(stock)), alone=[nn.BatchNorm1d])
    wanted = [stock(x[i : i + 1, :, box[0]]) for i, box in enumerate(where)]
    assert_close(model(x, mask=mask)[1:, :, :5], wanted[1])
    assert_close(model[0].state_dict(), stock.state_dict())


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 2)

    def forward(self, x, pair, label):
        return pair.softmax(2) @ self.project(x) + label[:, None, None]


@pytest.mark.parametrize("alone", [False, True])
def test_several_inputs_and_an_axis_that_only_looks_padded(alone):
    model, mask = Pairs(), ml.lengths_to_mask([6, 4])
    x, pair, label = torch.randn(2, 6, 6), torch.randn(2, 6, 6), torch.randn(2)
    wanted = model(x[1:, :4], pair[1:, :4, :4], label[1:])
    with pytest.raises(RuntimeError, match=r"axes \[1, 2\] of x.*Say what is padded"):
        ml.mask_model(model, alone=alone)(x, pair, label, mask=mask)
    ml.mask_model(model, {"mask": {"x": 1, "pair": (1, 2)}}, alone=alone)
    assert_close(model(x, pair, label, mask=mask)[1:, :4], wanted)


def test_an_axis_that_cannot_be_told_is_an_error_unless_an_earlier_call_has_told():
    model = ml.mask_model(Function(lambda x: x.mean(1)), if_unsure="raise")
    x, mask = torch.randn(2, 6, 6), ml.lengths_to_mask([6, 4])
    with pytest.raises(RuntimeError, match="could each be the padded one"):
        model(x, mask=mask)
    model(x[:, :5], mask=ml.lengths_to_mask([5, 4]))  # which shows that the last axis is fixed
    assert_close(model(x, mask=mask)[1], x[1, :4].mean(0))


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("form", ["bool", "additive", "tensor", "list"])
def test_mask_means(form, alone):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

        def forward(self, x, given):
            own = given if form in ("bool", "additive") else None
            return self.layer(x, src_key_padding_mask=own).mean(1)

    mask, x, model = ml.lengths_to_mask([7, 3], 9), torch.randn(2, 9, 4), Model()
    given = {"bool": ~mask, "additive": mask.float().log(), "tensor": mask.sum(1), "list": [7, 3]}
    means = "padding" if form in ("bool", "additive") else "lengths"
    wanted = torch.cat([model(x[:1, :7], None), model(x[1:, :3], None)])
    ml.mask_model(model, "given", mask_means=means, alone=alone, if_unsure="raise")
    assert_close(model(x, given[form]), wanted)


def test_padding_to_a_multiple_of_the_stride():
    model = ml.mask_model(Function(lambda x: F.avg_pool1d(F.pad(x, (0, x.size(2) % 2)), 2) * 2))
    assert model(torch.ones(1, 1, 4), mask=ml.lengths_to_mask([3], 4)).tolist() == [[[2, 1]]]


@pytest.mark.parametrize(
    ("run", "wanted"),
    [
        (lambda x: x.mean(2), [2, 2]),
        (lambda x: F.adaptive_avg_pool1d(x, 1), [2, 2]),
        (lambda x: F.avg_pool1d(x, 2), [1.5, 3, 1.5, 2.5]),
    ],
)
def test_a_gap_in_one_channel_is_a_hole(run, wanted):
    x = torch.tensor([[[1.0, 2, 3, 999], [1, 2, 3, 2]]])
    model = ml.mask_model(Function(run), if_unsure="raise")
    assert model(x, mask=x < 999).flatten().tolist() == wanted


def test_holes_move_with_their_positions():
    x = torch.tensor([[[1.0, math.nan, 3, 5, 0]], [[1, 2, 3, 4, 5]]])
    mask = torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]])

    def run(x):
        return torch.cat([x.flip(2)[..., 1:], x[..., :1]], 2).mT.reshape(len(x), -1, 1).mean(1)

    assert_close(
        ml.mask_model(Function(run), if_unsure="raise")(x, mask=mask),
        torch.tensor([[5 / 3], [2.2]]),
    )


def test_torchs_batch_norm_by_keyword():
    def run(x):
        given = {
            "running_var": None,
            "running_mean": None,
            "bias": None,
            "weight": x.new_full((4,), 2),
        }
        return torch.batch_norm(x, **given, training=True, momentum=0, eps=0, cudnn_enabled=False)

    x, mask, _ = padded_batch([[9], [5]], [9])
    found = ml.mask_model(Function(run), if_unsure="raise")(x, mask=mask).mT[mask]
    assert_close(found, run(x.mT[mask]))


def test_a_child_that_owns_an_unused_convolution_gives_the_same():
    x, mask, where = padded_batch([[9], [5]], [9])
    plain, owner = (Function(lambda x: x - x.mean(2, True)) for _ in range(2))
    owner.unused = nn.Conv1d(1, 1, 1)
    for child in (plain, owner):
        assert_close(
            ml.MaskedSequential(child)(x, mask)[0][1:, :, :5], plain(x[1:, :, where[1][0]])
        )


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: -grad)


def test_an_autograd_function_that_hands_its_input_on():
    assert_as_alone(lambda x: Reversing.apply(x.sin()).mean(2), "right")


def test_a_branch_on_the_length_after_a_batch_norm():
    layers = nn.BatchNorm1d(4), Function(lambda x: x * 2 if x.size(2) % 2 else x)
    model = ml.mask_model(nn.Sequential(*layers).double(), if_unsure="raise")
    x, mask, _ = padded_batch([[9], [6]], [9])
    wanted = F.batch_norm(x.mT[mask], None, None, training=True)
    assert_close(model(x, mask=mask).mT[mask], torch.cat([wanted[:9] * 2, wanted[9:]]))
    assert_close(model.eval()(x, mask=mask)[1:, :, :6], model(x[1:, :, :6]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alone": ["nowhere"]}, ValueError, "has no 'nowhere'"),
        ({"alone": [nn.GRU]}, ValueError, "has no .*GRU"),
        ({"alone": [3]}, TypeError, "names or classes"),
        ({"if_unsure": "error"}, ValueError, "if_unsure must be one of"),
        ({"mask_means": "inverted"}, ValueError, "mask_means must be one of"),
    ],
)
def test_a_bad_option_changes_nothing(options, error, message):
    model = with_a_loop()
    with pytest.raises(error, match=message):
        ml.mask_model(model, **options)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("rows", ["right", "left"])
def test_alone_pads_each_axis_of_an_image_on_its_own_side(rows):
    heights = ml.lengths_to_mask([8, 4], padding_side=rows)
    mask = ml.pair_mask(heights, ml.lengths_to_mask([4, 10], padding_side="left"))
    model = ml.mask_model(nn.Sequential(nn.MaxPool2d(2)), alone=True)
    assert torch.equal(model(mask[:, None].float(), mask=mask)[:, 0] > 0, mask[:, ::2, ::2])


def test_alone_keeps_a_full_sample_that_shrinks_on_the_others_side():
    x, mask = torch.tensor([[1.0, -1, -1], [0, 2, 3]]), torch.tensor([[1, 1, 1], [0, 1, 1]])
    model = ml.mask_model(Function(lambda x: x[:, x[0] > 0]), alone=True)
    assert model(x, mask=mask).tolist() == [[0, 1], [2, 3]]
