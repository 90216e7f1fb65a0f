"""Tallies, and the losses' options against torch on the included entries."""

import math
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ..operations import MASK, gradients

LOSS, ROWS = torch.tensor([[8.0, 9, 9], [2, 2, 2], [9, 9, 9]]), ml.lengths_to_mask([1, 3, 0])


@pytest.mark.parametrize(
    ("average", "count_empty", "total", "weight"),
    [
        ("token", False, 14, 4),
        ("token", True, 14, 4),
        ("sequence", False, 10, 2),
        ("sequence", True, 10, 3),
        ("sequence_sum", False, 14, 2),
        ("sequence_sum", True, 14, 3),
    ],
)
def test_averages_do_not_depend_on_the_cut(average, count_empty, total, weight):
    options = {"average": average, "count_empty": count_empty}
    cut = sum(ml.Tally.of(LOSS[i : i + 1], ROWS[i : i + 1], **options) for i in range(3))
    assert (cut.total, cut.weight) == (total, weight)
    assert_close(cut.mean(), torch.tensor(total / weight))
    assert_close(ml.average_loss(LOSS, ROWS, **options), torch.tensor(total / weight))


@pytest.mark.parametrize("average", ["token", "sequence", "sequence_sum"])
def test_each_entry_of_a_rank_one_loss_is_a_row(average):
    assert ml.average_loss(LOSS[:, 0], ROWS[:, 0], average=average) == 5


def test_a_float32_tally_keeps_counting():
    tally = ml.Tally(torch.tensor(2.0**24), torch.tensor(2.0**24))
    for _ in range(3):
        tally += ml.Tally.of(torch.ones(1), torch.ones(1))
    assert tally.total.item() == tally.weight.item() == 2**24 + 3
    many = torch.ones(2**24 + 1, dtype=torch.bool)
    assert ml.Tally.of(torch.ones(1).expand(many.shape), many).weight.item() == 2**24 + 1


def test_a_tally_is_a_pytree():
    def twice(tally):
        return tally + tally

    tallies = torch.vmap(ml.Tally.of)(LOSS, ROWS)
    assert_close(tallies.mean(), torch.tensor([8.0, 2, 0]))
    doubled = torch.compile(twice, backend="aot_eager", fullgraph=True)(tallies)
    assert doubled.weight.tolist() == [2, 6, 0]
    assert_close(pickle.loads(pickle.dumps(doubled)).mean(), tallies.mean())

    class Model(torch.nn.Module):
        def forward(self, loss, mask):
            return ml.Tally.of(loss, mask)

    exported = torch.export.export(Model(), (LOSS, ROWS), strict=False).module()
    assert_close(exported(LOSS, ROWS).mean(), torch.tensor(3.5))


def test_detach_and_one_rank():
    tally = ml.Tally.of(LOSS.clone().requires_grad_(), ROWS)
    assert tally.mean().requires_grad
    for plain in (tally.detach(), tally.all_reduce()):
        assert not plain.mean().requires_grad
        assert plain.mean() == 3.5


ELEMENTWISE = [
    (ml.masked_mse_loss, F.mse_loss, {}),
    (ml.masked_l1_loss, F.l1_loss, {}),
    (ml.masked_huber_loss, F.huber_loss, {"delta": 0.3}),
    (
        ml.masked_binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        {"pos_weight": torch.tensor([1.0, 2, 5])},
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "options"), ELEMENTWISE)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_elementwise_losses(ours, theirs, options, reduction, backend):
    input, target = torch.rand(2, *MASK.shape, 3).masked_fill(~MASK[..., None], math.nan)
    result = ours(input.requires_grad_(), target, MASK, reduction=reduction, **options)
    wanted = theirs(input[MASK], target[MASK], reduction=reduction, **options)
    if reduction == "none":
        assert not result[~MASK].any()
        result = result[MASK]
    assert_close((result, gradients(result, input)), (wanted, gradients(wanted, input)))


@pytest.mark.parametrize("average", ["token", "sequence"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_elementwise_losses_on_wide_rows(average, needs_grad):
    input, target = torch.randn(2, *MASK.shape, 8, 128).masked_fill(
        ~MASK[..., None, None], math.nan
    )
    rows = [F.mse_loss(a[m], b[m]) for a, b, m in zip(input, target, MASK, strict=True) if m.any()]
    wanted = F.mse_loss(input[MASK], target[MASK]) if average == "token" else sum(rows) / len(rows)
    input.requires_grad_(needs_grad)
    assert_close(ml.masked_mse_loss(input, target, MASK, average=average), wanted)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("class_weight", [None, torch.tensor([0.5, 2, 0, 3]).double()])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(linear, soft, class_weight, smoothing, reduction, backend):
    x = torch.randn(*MASK.shape, 4).double().masked_fill(~MASK[..., None], math.nan)
    head = torch.nn.Linear(4, 4).double()
    if soft:
        target = torch.randn_like(x).softmax(-1).masked_fill(~MASK[..., None], math.nan)
    else:
        target = torch.randint(4, MASK.shape).masked_fill(~MASK, 99)
        target[4, :2] = -100
    options = {"label_smoothing": smoothing, "reduction": reduction}
    x.requires_grad_()
    if linear:
        result = ml.masked_linear_cross_entropy(
            x, head.weight, target, MASK, bias=head.bias, class_weight=class_weight, **options
        )
    else:
        result = ml.masked_cross_entropy(x, target, MASK, class_weight=class_weight, **options)
    wanted = F.cross_entropy(
        head(x[MASK]) if linear else x[MASK], target[MASK], class_weight, **options
    )
    if reduction == "none":
        assert not result[~MASK].any()
        result = result[MASK]
    inputs = (x, *head.parameters())
    assert_close((result, gradients(result, *inputs)), (wanted, gradients(wanted, *inputs)))


def test_the_tally_carries_the_class_weights_and_sequences_use_them():
    logits, target = torch.randn(2, 3, 3), torch.tensor([[0, 2, 1], [2, 2, 0]], dtype=torch.int32)
    class_weight = torch.tensor([1.0, 10, 100])
    options = {"class_weight": class_weight, "ignore_index": 1}
    assert ml.masked_cross_entropy(logits, target, reduction="tally", **options).weight == 302
    rows = [
        F.cross_entropy(logits[i], target[i].long(), class_weight, ignore_index=1) for i in (0, 1)
    ]
    assert_close(
        ml.masked_cross_entropy(logits, target, average="sequence", **options), sum(rows) / 2
    )


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_with_nothing_included(soft, backend):
    logits = torch.full((2, 3, 4), math.nan, requires_grad=True)
    arguments = (logits.detach(), torch.zeros(2, 3)) if soft else (torch.full((2, 3), -100),)
    tally = ml.masked_cross_entropy(logits, *arguments, reduction="tally", label_smoothing=0.1)
    assert tally.mean() == tally.weight == 0
    assert not gradients(tally.mean(), logits)[0].any()


def test_linear_cross_entropy_projects_included_rows_only():
    hidden, head = torch.randn(100, 8), torch.randn(50, 8, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        ml.masked_linear_cross_entropy(
            hidden, head, torch.zeros(100).long(), torch.arange(100) < 15
        )
    assert (15, 50) in saved
    assert (100, 50) not in saved


LOGITS, LABELS = torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.masked_cross_entropy(LOGITS.mT, LABELS), ValueError, r"movedim\(1, -1\)"),
        (lambda: ml.masked_cross_entropy(LOGITS, LABELS + 4), ValueError, r"\[0, 3\], got 4"),
        (lambda: ml.masked_cross_entropy(LOGITS, LABELS - 1), ValueError, "ignore_index"),
        (lambda: ml.masked_cross_entropy(LOGITS, LABELS, LABELS.T), ValueError, r"mask.*\[3, 2\]"),
        (lambda: ml.masked_cross_entropy(LOGITS * 1j, LABELS), TypeError, "must be real"),
        (
            lambda: ml.masked_cross_entropy(LOGITS, LABELS, class_weight=torch.ones(3)),
            ValueError,
            "class_weight",
        ),
        (
            lambda: ml.masked_cross_entropy(LOGITS, LABELS, label_smoothing=2),
            ValueError,
            "label_smoothing",
        ),
        (
            lambda: ml.masked_linear_cross_entropy(LOGITS, torch.ones(4, 9), LABELS),
            ValueError,
            "untransposed",
        ),
        (lambda: ml.masked_mse_loss(LOGITS, LOGITS[0], LABELS), ValueError, "expand_as"),
        (
            lambda: ml.masked_l1_loss(LOGITS, LOGITS, LABELS, reduction="avg"),
            ValueError,
            "reduction",
        ),
        (lambda: ml.masked_huber_loss(LOGITS, LOGITS, LABELS, delta=0), ValueError, "delta"),
        (
            lambda: ml.average_loss(LOSS, ROWS, average="batch"),
            ValueError,
            "average must be one of",
        ),
        (lambda: ml.Tally(LOSS, 3), ValueError, "Tally.of"),
        (lambda: ml.Tally(1, 1) + torch.ones(()), TypeError, "counted_windows"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_ignore_index_may_be_none_and_is_otherwise_an_integer():
    assert_close(ml.masked_cross_entropy(LOGITS, LABELS, ignore_index=None).item(), math.log(4))
    with pytest.raises(ValueError, match="got -100"):
        ml.masked_cross_entropy(LOGITS, LABELS - 100, ignore_index=None)
    with pytest.raises(TypeError, match="ignore_index must be an int"):
        ml.masked_cross_entropy(LOGITS, LABELS, ignore_index="pad")


@pytest.mark.parametrize("function", [ml.average_loss, ml.masked_mean])
def test_a_loss_for_each_sequence_against_a_mask_of_tokens_is_told_to_expand(function):
    with pytest.raises(ValueError, match="expand them first"):
        function(torch.ones(2, 1), torch.ones(2, 5))
