import pytest

from masked_layers._models.graph import learning
from masked_layers._models.graph.trace import RefusalError


@pytest.fixture
def no_graphs(monkeypatch):
    """Every model takes the loop."""

    def refuse(*_):
        raise RefusalError("the test forbids it")

    monkeypatch.setattr(learning, "capture", refuse)
