"""Making masks, and select, scatter and fill against their torch twins."""

import math

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._functional.rows import Rows

from ..operations import gradients


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [None, 3, 5])
def test_lengths_to_mask(side, max_length):
    lengths = [[0, 3], [2, 1]]
    rows = [[[True] * n + [False] * ((max_length or 3) - n) for n in pair] for pair in lengths]
    wanted = torch.tensor(rows) if side == "right" else torch.tensor(rows).flip(-1)
    for given in (lengths, torch.tensor(lengths, dtype=torch.uint8)):
        assert_close(ml.lengths_to_mask(given, max_length, padding_side=side), wanted)


def test_no_lengths():
    assert ml.lengths_to_mask([]).shape == (0, 0)


def test_pair_mask():
    mask, other = torch.rand(2, 3) < 0.5, (torch.rand(1, 4) < 0.5).float()
    wanted = [[[bool(a and b) for b in other[0]] for a in row] for row in mask]
    assert_close(ml.pair_mask(mask, other), torch.tensor(wanted))
    assert_close(ml.pair_mask(mask[0]), torch.outer(mask[0], mask[0]))


def pipeline(lengths, values):
    pairs = ml.pair_mask(ml.lengths_to_mask(lengths, 3, padding_side="left"))
    return ml.repad(values, pairs, -1.0)


class Pipeline(torch.nn.Module):
    forward = staticmethod(pipeline)


@pytest.mark.parametrize("how", ["compile", "export", "vmap", "meta"])
def test_masks_and_repad_need_no_values(how):
    lengths, values = torch.tensor([2, 1]), torch.arange(5.0)
    wanted = -torch.ones(2, 3, 3)
    wanted[0, 1:, 1:], wanted[1, 2, 2] = values[:4].view(2, 2), 4
    if how == "meta":
        assert pipeline(lengths.to("meta"), values.to("meta")).shape == wanted.shape
        return
    run = {
        "compile": lambda: torch.compile(pipeline, backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(Pipeline(), (lengths.flip(0), values)).module(),
        "vmap": lambda: lambda *a: torch.vmap(pipeline)(*(t[None] for t in a))[0],
    }[how]()
    assert_close(run(lengths, values), wanted)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 1), (1, 3, 4), (1, 1, 1)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_select_scatter_and_fill_agree_with_torch(shape, share, backend):
    x, mask = torch.randn(2, 3, 4, requires_grad=True), torch.rand(shape) < share
    values = torch.randn(int(mask.expand_as(x).sum()), requires_grad=True)
    for result, wanted in (
        (ml.unpad(x, mask), x.masked_select(mask)),
        (ml.repad(values, mask, x), x.masked_scatter(mask, values)),
        (
            ml.repad(values, mask.expand_as(x), 7),
            torch.full_like(x, 7).masked_scatter(mask, values),
        ),
        (ml.fill_padding(x, mask, -math.inf), x.masked_fill(~mask, -math.inf)),
    ):
        assert_close((result, gradients(result, x, values)), (wanted, gradients(wanted, x, values)))


def test_a_learned_fill_value(backend):
    x, value = torch.randn(2, 3, 4), torch.randn(4, requires_grad=True)
    mask = ml.lengths_to_mask([3, 1])
    wanted = torch.where(mask[..., None], x, value)
    for result in (ml.fill_padding(x, mask, value), ml.repad(x[mask], mask, value)):
        assert_close(result, wanted)
        assert_close(torch.autograd.grad(result.sum(), value)[0], torch.full((4,), 2.0))


def test_cleaning_the_input_repairs_a_parameters_gradient():
    w, x = torch.ones((), requires_grad=True), torch.tensor([2, 4, math.nan])
    mask = ~x.isnan()
    assert torch.autograd.grad(ml.masked_mean(w * x, mask), w)[0].isnan()
    assert torch.autograd.grad(ml.masked_mean(w * ml.fill_padding(x, mask), mask), w)[0] == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.lengths_to_mask([4], 3), ValueError, r"lengths must lie in \[0, 3\], got 4"),
        (lambda: ml.lengths_to_mask([-1, 2]), ValueError, "got -1"),
        (lambda: ml.lengths_to_mask([1.5]), TypeError, r"lengths.round\(\).long\(\)"),
        (lambda: ml.lengths_to_mask([1], padding_side="top"), ValueError, "padding_side"),
        (lambda: ml.pair_mask(torch.ones(2, 3), torch.ones(3, 3)), ValueError, "leading axes"),
        (lambda: ml.pair_mask(torch.ones(2), torch.ones(2) / 2), ValueError, "other must be bool"),
        (lambda: ml.repad(torch.ones(3), torch.ones(2)), ValueError, "3 rows for 2 positions"),
        (lambda: ml.fill_padding(torch.ones(2).long(), torch.ones(2), 0.5), ValueError, "must fit"),
        (
            lambda: ml.fill_padding(torch.ones(2).half(), torch.ones(2), -1e9),
            ValueError,
            "must fit",
        ),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("shapes", "dim"),
    [
        ([(3,), (0,), (5,)], 0),
        ([(2, 4), (2, 1)], -1),
        ([(3, 2, 5), (3, 4, 1)], (1, 2)),
        ([(2, 2, 3), (4, 4, 3)], (0, 1)),
    ],
)
def test_unpad_sequences_undoes_pad_sequences(shapes, dim, side):
    items = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, mask = ml.pad_sequences(items, dim=dim, padding_side=side, multiple_of=4, value=torch.nan)
    found = ml.unpad_sequences(x, mask, dim=dim)
    assert_close(found, items)
    assert_close(torch.autograd.grad(found, items, items), items)


def test_unpad_sequences_takes_holes_pairs_and_the_masks_of_masked_vmap():
    x, mask = torch.arange(18).view(2, 3, 3), torch.tensor([[1, 0, 1], [0, 1, 0]])
    assert [own.tolist() for own in ml.unpad_sequences(x, mask, dim=(0, 1))] == [
        [[0, 2], [6, 8]],
        [[13]],
    ]
    assert ml.unpad_sequences(x, mask[:, None], dim=1)[1].tolist() == [[10], [13], [16]]
    assert_close(ml.unpad_sequences(x, None), [*x])
    with pytest.raises(ValueError, match=r"shape \[2, 3\].*got \[2, 2\]"):
        ml.unpad_sequences(x, mask[:, :2])
    with pytest.raises(ValueError, match="whole rows and columns"):
        ml.unpad_sequences(x, torch.eye(3).expand(2, 3, 3), dim=(0, 1))


def test_a_large_result_of_unpacking_is_as_a_small_one():
    mask, rows = ml.lengths_to_mask([3, 1]), torch.randn(4, 2**21)
    found = Rows.of(mask, rows.device).unpack(rows)
    assert torch.equal(found[mask.flatten()], rows)
    assert not found[~mask.flatten()].any()
