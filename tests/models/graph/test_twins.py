"""A second mode takes over the first one's graph only if it makes the same calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

LENGTHS = [9, 4, 6]


class Modes(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(3, 3), nn.Linear(3, 3), last

    def forward(self, x):
        y = self.first(x)
        return self.last(self, y - y.mean(1, keepdim=True) / 2)


def assert_as_alone(model, lengths=LENGTHS):
    x, mask = torch.randn(len(lengths), 9, 3), ml.lengths_to_mask(lengths, 9)
    y = model(x.masked_fill(~mask[..., None], torch.nan), mask=mask)
    assert ml.explain_masking(model).route == "graph"
    for row, n in enumerate(lengths):
        wanted = Modes.forward(model, x[row : row + 1, :n])
        assert_close(y[row : row + 1, :n], wanted)
        assert y.requires_grad == wanted.requires_grad


DIFFERENT = {
    "number": lambda m, y: y * (2 if m.training else 3),
    "sign of zero": lambda m, y: y.copysign(0.0 if m.training else -0.0),
    "constant": lambda m, y: y * torch.tensor([1.0, 2.0, 3.0 + m.training]),
    "weight": lambda m, y: (m.first if m.training else m.second)(y),
    "operator": lambda m, y: y.sin() if m.training else y.cos(),
    "operand": lambda m, y: torch.sub(*[y.sin(), y.cos()][:: 1 if m.training else -1]),
    "axis": lambda m, y: y.cumsum(1 if m.training else 2),
    "dropout": lambda m, y: F.dropout(y, 1e-12, m.training),
    "grad mode": lambda m, y: y + torch.is_grad_enabled(),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", ["nothing", *DIFFERENT])
def test_evaluation_takes_over_the_graph_of_training_unless_something_differs(name):
    model = ml.mask_model(Modes(DIFFERENT.get(name, lambda m, y: m.second(y))), "mask")
    assert_as_alone(model.train())
    checks = ml.explain_masking(model).seconds["checks"]
    with torch.no_grad():
        assert_as_alone(model.eval())
    found = ml.explain_masking(model)
    assert (found.graphs == 1) == (found.seconds["checks"] == checks) == (name == "nothing")
    assert_as_alone(model.train())


def test_a_graph_without_gradients_does_not_serve_training():
    model = ml.mask_model(Modes(lambda m, y: m.second(y)), "mask")
    with torch.no_grad():
        assert_as_alone(model.eval())
    assert_as_alone(model.train())
    assert ml.explain_masking(model).graphs == 2


def test_a_shortcut_for_one_position_stays_with_its_mode():
    def last(m, y):
        return y if y.shape[1] > 1 or m.training else -y

    model = ml.mask_model(Modes(last), "mask")
    for lengths in (LENGTHS, [9, 1]):
        assert_as_alone(model.train(), lengths)
        with torch.no_grad():
            assert_as_alone(model.eval(), lengths)
