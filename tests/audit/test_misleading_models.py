"""Models whose shapes or random draws could mislead the audit."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import masked_layers as ml

from ..as_alone import Function

pytestmark = pytest.mark.every_case


def audit(model, side="right"):
    mask = ml.lengths_to_mask([12, 7, 4], padding_side=side)
    return ml.audit_padding(model, {"x": torch.randn(3, 5, 12)}, mask)


class NormByHand(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop, self.mean = drop, nn.Buffer(torch.zeros(5, 1))

    def forward(self, x):
        if not self.training:
            return x - self.mean
        self.mean.lerp_(mean := x.mean((0, 2))[:, None], 0.1)
        return self.drop(x - mean)


def test_batch_statistics_beside_a_dropout_are_found():
    (leak,) = audit(NormByHand(F.dropout)).leaks
    assert leak.probe == "training"


def test_batch_statistics_beside_other_draws_leave_the_audit_incomplete():
    report = audit(NormByHand(lambda x: x + torch.randn_like(x)))
    assert "incomplete" in str(report)
    assert "updates buffers and draws random numbers" in str(report)


def test_a_graph_that_was_captured_in_an_audit_keeps_its_dropout():
    model = ml.mask_model(Function(lambda x: F.dropout(x, 0.5)), {"mask": {"x": 2}})
    x, mask = torch.ones(3, 5, 12), ml.lengths_to_mask([12, 7, 4])
    ml.audit_padding(model, {"x": x, "mask": mask}, "mask")
    with torch.no_grad():
        assert set(model.train()(x, mask=mask)[0].unique().tolist()) == {0, 2}


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_output_that_is_flattened_with_its_length_innermost(side):
    assert audit(Function(lambda x: x.sin().flatten(1)), side).ok
    assert audit(Function(lambda x: (x - x.mean(2, keepdim=True)).flatten(1)), side).leaks
