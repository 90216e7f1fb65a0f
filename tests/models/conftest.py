import pytest

from masked_layers._models import held


@pytest.fixture
def no_graphs(monkeypatch):
    """A graph would serve where the eager route and the loop do not."""
    monkeypatch.setattr(held.Held, "bar_to_graphs", lambda _: "the test forbids them")
