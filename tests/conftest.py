import gc
import random
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from masked_layers._kernels import dispatch
from masked_layers._kernels.cpu import library
from masked_layers._kernels.triton import launch, plan

KERNELS = [name for name in library.instruction_sets() if name in library.built()]
INTERPRETED_CASES = 4  # of each test. One takes about a second in Triton's interpreter.
WITHOUT_TRITON = ("Edge", "Norm", "Product", "RunningSum", "Hold", "LocateTop")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the rule and property suites run")
    parser.addoption("--require-kernels", action="store_true", help="fail if they were not built")
    parser.addoption("--heavy", action="store_true", help="also run the tests that take longest")
    parser.addoption("--full", action="store_true", help="run every combination of parameters")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Without --full, a test runs on a sample of its cases that holds each parameter's values."""
    if config.getoption("--full"):
        return
    cases = defaultdict(list)
    left_out = {"full"} if config.getoption("--heavy") else {"full", "heavy"}
    for item in (own for own in items if left_out.isdisjoint(m.name for m in own.iter_markers())):
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for name, own in cases.items() for item in _sample(own, random.Random(name))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    """Or each full collection of garbage would walk all the imported packages and test cases."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def _sample(cases, rng):
    is_central, is_interpreted = cases[0].get_closest_marker("every_case"), launch.is_interpreted()
    if len(cases) == 1 or (is_central and not is_interpreted):
        return cases
    seen, sample = set(), []
    for case in rng.sample(cases, len(cases)):
        values = {(name, id(value)) for name, value in case.callspec.params.items()}
        if not values <= seen:
            seen |= values
            sample.append(case)
    if is_interpreted and not is_central:
        sample = sample[:INTERPRETED_CASES]
    slow = cases[0].get_closest_marker("slow")
    return sample[: slow.kwargs["cases"]] if slow else sample


def pytest_configure(config):
    if config.getoption("--require-kernels") and (library.failures or not library.loaded):
        raise pytest.UsageError(f"The CPU kernels are missing: {library.failures}")


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """It patches the language anew for each function that a kernel calls. Once a launch will do."""
    with pytest.MonkeyPatch.context() as patch:
        if launch.is_interpreted():
            from triton.runtime.interpreter import InterpretedFunction as Function

            call = Function.__call__

            def call_ours_directly(function, *args, **kwargs):
                if function.fn.__module__.startswith("masked_layers"):
                    return function.rewrite()(*args, **kwargs)
                return call(function, *args, **kwargs)

            patch.setattr(Function, "__call__", call_ours_directly)
        yield


def pytest_generate_tests(metafunc):
    """`backend` is each one that runs here, `fused` each but the reference, `kernels` the C++."""
    device = torch.device(metafunc.config.getoption("--device")).type
    is_triton = device == "cuda" or launch.is_interpreted()
    fused = ["triton"] if is_triton else KERNELS if device == "cpu" else []
    for fixture, names in (("backend", [*fused, "reference"]), ("fused", fused)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def on_the_cpu(device):
    """For checks on values, which run nowhere else."""
    if device.type != "cpu":
        pytest.skip("values are checked on the CPU only")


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
        self._patch = monkeypatch
        self.excused = 0  # calls for which Triton has no kernel
        if name in ("reference", "triton"):  # as if nothing was built, which is how a GPU runs
            monkeypatch.setattr(library, "loaded", None)
        if name == "triton":
            self._count_launches(monkeypatch)
        elif name != "reference":
            real = library.load(name)
            assert real.module.__spec__.name.endswith(name)
            self._module, self._names = real.module, list(real.kernels)
            monkeypatch.setattr(library, "loaded", replace(real, module=self))
        by_reference = dispatch.by_reference

        def counted(primitive, operands):
            kind, slices = type(primitive).__name__, getattr(primitive, "slices", None)
            if name == "triton" and (kind in WITHOUT_TRITON or (slices and slices.segments)):
                self.excused += 1
            else:
                self.references[kind] += 1
            return by_reference(primitive, operands)

        monkeypatch.setattr(dispatch, "by_reference", counted)

    def _count_launches(self, monkeypatch):
        start = launch._start

        def counted(kernel, *arguments):
            start(kernel, *arguments)
            self.kernels[kernel.name] += 1

        monkeypatch.setitem(dispatch.enabled, "triton", True)
        monkeypatch.setattr(launch, "failures", [])
        monkeypatch.setattr(launch, "_start", counted)

    def affordable_entries(self):
        """The interpreter is slow. With tiny tiles, small tensors take the paths of large ones."""
        if not launch.is_interpreted():
            return 70000
        for name, value in (("TILE", 128), ("ENOUGH_PROGRAMS", 6), ("FEWEST_TILES_EACH", 2)):
            self._patch.setattr(plan, name, value)
        return 1100

    def run(self, plan, *arguments):
        self.kernels[self._names[memoryview(plan).cast("q")[0]]] += 1
        return self._module.run(plan, *arguments)

    @contextmanager
    def alone(self):
        """Assert that this back end, and no other, runs within the block."""
        self.kernels, self.references, self.excused = Counter(), Counter(), 0
        yield
        ran, idle = (self.kernels, self.references)[:: -1 if self.name == "reference" else 1]
        assert ran or self.excused
        assert not idle


@pytest.fixture
def backend(request, monkeypatch, device):
    """New tensors are made on the device."""
    with nullcontext() if device.type == "cpu" else device:
        yield Backend(request.param, monkeypatch)


@pytest.fixture
def fused(request, monkeypatch, device):
    """New tensors are made on the device."""
    plan.plan.cache_clear()
    with nullcontext() if device.type == "cpu" else device:
        yield Backend(request.param, monkeypatch)
    plan.plan.cache_clear()


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    """Each instruction set that this machine runs."""
    return Backend(request.param, monkeypatch)
