import pytest
import torch

from masked_layers._core import blocks, counts, rows, runtime, select


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the rule and property suites run")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["as_chosen", "rows", "blocks", "portable"])
def path(request, monkeypatch):
    """Send small inputs down each of the paths that size and device otherwise choose between."""
    if request.param == "portable":
        monkeypatch.setattr(runtime, "is_eager", lambda: False)
    elif request.param != "as_chosen":
        monkeypatch.setattr(blocks, "ENTRIES_PER_THREAD", 2)
        monkeypatch.setattr(blocks, "_MIN_REDUCED_STEP", 2)
        monkeypatch.setattr(counts, "MIN_BLOCKED_ENTRIES", 0)
        monkeypatch.setattr(select, "MIN_GATED_ENTRIES", 0)
    if request.param == "rows":
        monkeypatch.setattr(rows, "MIN_ENTRIES", 0)
        monkeypatch.setattr(rows, "MIN_ROW_WIDTH", 1)
        monkeypatch.setattr(rows, "MAX_BAG", 3)
    return request.param
