"""Packed and ragged batches: segments=, segment_ids and pad_sequences."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

LENGTHS = [4, 1, 3, 2, 5, 1]  # two packed rows of 8, or one of 16
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
HEAD = torch.arange(12.0).view(4, 3).double().cos()

# Each maps x and a target [*, 3] to our loss, and to torch's for each entry.
LOSSES = {
    "average_loss": (lambda x, t, m, **o: ml.average_loss(x, m, **o), lambda x, t: x),
    "Tally": (lambda x, t, m, **o: ml.Tally.of(x, m, **o).mean(), lambda x, t: x),
    "mse": (ml.masked_mse_loss, nn.MSELoss(reduction="none")),
    "l1": (ml.masked_l1_loss, nn.L1Loss(reduction="none")),
    "huber": (ml.masked_huber_loss, nn.HuberLoss(reduction="none")),
    "binary": (ml.masked_binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss(reduction="none")),
    "cross_entropy": (
        lambda x, t, m, **o: ml.masked_cross_entropy(x, t.argmax(-1), m, **o),
        lambda x, t: F.cross_entropy(x, t.argmax(-1), reduction="none")[:, None],
    ),
    "linear": (
        lambda x, t, m, **o: ml.masked_linear_cross_entropy(x, HEAD, t.argmax(-1), m, **o),
        lambda x, t: F.cross_entropy(x @ HEAD.T, t.argmax(-1), reduction="none")[:, None],
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("shape", [(16,), (1, 16), (2, 8)], ids=str)
@pytest.mark.parametrize("average", ["sequence", "sequence_sum"])
@pytest.mark.parametrize("count_empty", [False, True])
def test_equals_a_loop_over_the_sequences(name, shape, average, count_empty, backend):
    ours, torchs = LOSSES[name]
    x, target, weights = torch.randn(16, 3).double(), torch.rand(16, 3).double(), torch.rand(16)
    mask = torch.tensor([1, 0, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1]).bool()
    x[~mask] = torch.nan
    x.requires_grad_()
    each = []
    for rows in torch.arange(16).split(LENGTHS):
        if len(rows := rows[mask[rows]]):
            losses = torchs(x[rows], target[rows])
            w = weights[rows, None].double().expand_as(losses)
            each.append((losses * w).sum() / (w.sum() if average == "sequence" else 1))
    wanted = sum(each) / (len(LENGTHS) if count_empty else len(each))
    found = ours(
        *(tensor.unflatten(0, shape) for tensor in (x, target, mask)),
        weights=weights.view(shape),
        average=average,
        count_empty=count_empty,
        segments=ml.segment_ids(position_ids=POSITIONS.view(shape)),
    )
    assert_close(found, wanted)
    assert_close(torch.autograd.grad(found, x), torch.autograd.grad(wanted, x))


@pytest.mark.parametrize("shape", [(6,), (1, 6)], ids=str)
def test_by_sequence_from_cu_seqlens(shape):
    loss = torch.tensor([1.0, 1, 1, 1, 6, 6]).view(shape)
    ids = ml.segment_ids(cu_seqlens=torch.tensor([0, 4, 4, 6], dtype=torch.int32))
    assert ml.average_loss(loss, loss > 0, average="sequence", segments=ids) == 3.5
    assert_close(ml.average_loss(loss, loss > 0, segments=ids), torch.tensor(8 / 3))


def test_ids_may_be_in_any_order_and_padding_is_negative():
    loss, ids = torch.tensor([[1.0, 6, 1, 9]]), torch.tensor([[70, 5, 70, -1]])
    options = {"average": "sequence", "count_empty": True, "segments": ids}
    assert ml.average_loss(loss, ids >= 0, **options) == 3.5
    compiled = torch.compile(ml.average_loss, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(loss, ids >= 0, **options) == 3.5
    assert ml.average_loss(loss[:, :0], ids[:, :0], **options | {"segments": ids[:, :0]}) == 0
    with pytest.raises(ValueError, match="negative id marks padding"):
        ml.average_loss(loss, loss > 0, **options)


def test_position_ids_may_start_anywhere():
    positions = torch.tensor([[2, 3, 4, 2, 2, 3], [7, 8, 0, 1, 0, 0]])
    assert ml.segment_ids(position_ids=positions).tolist() == [
        [0, 0, 0, 1, 2, 2],
        [0, 0, 1, 1, 2, 3],
    ]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("is_jagged", [False, True])
def test_pad_sequences(side, is_jagged):
    rows = [torch.randn(length, 2, requires_grad=True) for length in (2, 0, 3)]
    given = torch.nested.as_nested_tensor(rows, layout=torch.jagged) if is_jagged else rows
    x, mask = ml.pad_sequences(given, padding_side=side, multiple_of=4, value=7)
    pads = [(4 - len(row), 0) if side == "left" else (0, 4 - len(row)) for row in rows]
    wanted = torch.stack([F.pad(r, (0, 0, *p), value=7) for r, p in zip(rows, pads, strict=True)])
    assert_close((x, mask), (wanted, wanted[..., 0] != 7))
    assert_close(torch.autograd.grad(x.square().sum(), rows), [2 * row for row in rows])


def test_a_nested_tensor_is_sent_to_pad_sequences():
    rows = [torch.tensor([1.0, 3]), torch.tensor([2.0, 4, 9])]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    with pytest.raises(TypeError, match="pad_sequences"):
        ml.masked_mean(jagged, torch.ones(2, 3))
    padded = ml.pad_sequences(jagged)
    assert (ml.masked_mean(*padded).tolist(), ml.masked_var(*padded).tolist()) == ([2, 5], [2, 13])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (ml.segment_ids, TypeError, "exactly one"),
        (lambda: ml.segment_ids(cu_seqlens=torch.tensor([4, 6])), ValueError, "start at 0"),
        (lambda: ml.segment_ids(cu_seqlens=torch.tensor([0, 4, 2])), ValueError, "never fall"),
        (lambda: ml.segment_ids(position_ids=torch.ones(3)), TypeError, "integer"),
        (lambda: ml.pad_sequences([]), ValueError, "at least one"),
        (lambda: ml.pad_sequences(torch.ones(2, 3)), TypeError, "lengths_to_mask"),
        (
            lambda: ml.pad_sequences([torch.ones(2, 3), torch.ones(2, 4)]),
            ValueError,
            "along dim=0 only",
        ),
        (lambda: ml.pad_sequences([[1, 2]]), TypeError, r"sequences\[0\]"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()
