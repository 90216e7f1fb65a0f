from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from masked_layers._kernels import dispatch
from masked_layers._kernels.cpu import library

KERNELS = library.instruction_sets() if library.loaded else []


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the rule and property suites run")
    parser.addoption("--require-kernels", action="store_true", help="fail if they were not built")


def pytest_configure(config):
    if config.getoption("--require-kernels") and (library.failures or not library.loaded):
        raise pytest.UsageError(f"The CPU kernels are missing: {library.failures}")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class Backend:
    """Stands in for the compiled module, and counts what runs on it and on the reference."""

    def __init__(self, name, monkeypatch):
        self.name, self.kernels, self.references = name, Counter(), Counter()
        if name == "reference":  # as if nothing was built, which is also how a GPU runs
            monkeypatch.setattr(library, "loaded", None)
        else:
            real = library.load(name)
            assert real.module.__name__.endswith(name)
            self._module, self.kernel_names = real.module, real.module.kernel_names
            monkeypatch.setattr(library, "loaded", real._replace(module=self))
        by_reference = dispatch.Primitive.by_reference

        def counted(primitive, *arguments):
            self.references[primitive.name] += 1
            return by_reference(primitive, *arguments)

        monkeypatch.setattr(dispatch.Primitive, "by_reference", counted)

    def run(self, plan, *arguments):
        self.kernels[self.kernel_names()[memoryview(plan).cast("q")[0]]] += 1
        return self._module.run(plan, *arguments)

    @contextmanager
    def alone(self):
        """Assert that this back end, and no other, runs within the block."""
        self.kernels.clear(), self.references.clear()
        yield
        ran, idle = (self.kernels, self.references)[:: -1 if self.name == "reference" else 1]
        assert ran
        assert not idle


@pytest.fixture(params=[*KERNELS, "reference"])
def backend(request, monkeypatch, device):
    """Each instruction set that this machine runs, and the reference."""
    if device.type != "cpu" and request.param != "reference":
        pytest.skip("the C++ kernels take CPU tensors")
    return Backend(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    """Each instruction set that this machine runs."""
    return Backend(request.param, monkeypatch)
