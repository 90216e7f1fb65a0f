"""How kernels are chosen, and how the C++ ones live in a process."""

import multiprocessing
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import masked_layers as ml
from masked_layers._kernels import operands, plain
from masked_layers._kernels.cpu import library

from .test_random_tensors import MASKS


@pytest.mark.parametrize("dtype", MASKS[6:], ids=str)
@pytest.mark.parametrize("shape", [(40, 50), (40, 1), (1, 50)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_one_bad_mask_value_is_found(dtype, shape, dim, kernels):
    mask = torch.ones(shape, dtype=dtype)
    mask[-1, -1] = 1 + torch.finfo(dtype).eps if dtype.is_floating_point else 2
    with pytest.raises(ValueError, match="only 0 and 1"):
        ml.masked_mean(torch.ones(40, 50), mask, dim)
    assert kernels.kernels == {"sum": 1}


def test_use_kernels_is_a_setting_and_a_context_manager(kernels):
    def runs_a_kernel():
        kernels.kernels.clear()
        assert ml.masked_sum(torch.ones(3), torch.tensor([1, 1, 0])) == 2
        return bool(kernels.kernels)

    with ml.use_kernels(cpu=False):
        assert not runs_a_kernel()
        with ml.use_kernels():
            assert not runs_a_kernel()
        ml.use_kernels(cpu=True)
        assert runs_a_kernel()
        ml.use_kernels(cpu=False)
    assert runs_a_kernel()
    with pytest.raises(TypeError, match="cpu must be True or False"):
        ml.use_kernels(cpu="avx2")


def test_show_config_says_what_runs_and_why(kernels, capsys, monkeypatch):
    ml.show_config()
    assert f"CPU kernels: on, {kernels.name}" in capsys.readouterr().out
    with ml.use_kernels(cpu=False):
        ml.show_config()
    assert "off, by use_kernels(cpu=False)" in capsys.readouterr().out
    monkeypatch.setattr(library, "loaded", None)
    ml.show_config()
    assert "need GCC or Clang" in capsys.readouterr().out


def test_the_reference_imports_no_kernel():
    homes = {getattr(thing, "__module__", "") or "" for thing in vars(plain).values()}
    assert {home for home in homes if "_kernels" in home} == {plain.__name__}


def test_a_lazily_negated_tensor_and_a_zero_gradient_without_memory():
    x = torch.tensor([1j, 3j]).conj().imag
    assert x.is_neg()
    assert ml.masked_mean(x, torch.ones(2)) == -2
    x = torch.ones(2, requires_grad=True)
    ml.masked_mean(x, torch.ones(2)).sgn().backward()
    assert not x.grad.any()


def test_a_tracer_sees_the_reference():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, mask = torch.tensor([[2.0], [4.0]]), torch.tensor([True, True])
    for pre_dispatch in (False, True):
        traced = make_fx(lambda *a: ml.masked_pool(*a), pre_dispatch=pre_dispatch)(x, mask)
        assert traced(x + 1, torch.tensor([False, True])) == 5


def pool_ones(_=None):
    torch.set_num_threads(2)
    x, mask = torch.empty(8, 200, 64), torch.empty(8, 200, dtype=torch.bool)
    x.numpy()[:], mask.numpy()[:] = 1, True  # torch's own threads do not survive a fork
    return ml.masked_pool(x, mask).sum().item()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_after_the_threads_have_run(kernels, threads):
    assert pool_ones() == 512
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert list(DataLoader([0, 1], collate_fn=pool_ones, **options)) == [512, 512]


def test_python_threads_run_kernels_side_by_side(kernels, threads):
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(pool_ones, range(12))) == [512] * 12


def test_the_gil_is_released(kernels):
    """With switching all but off, another thread gets its turn only if a kernel gives it."""
    x, mask = torch.ones(1, 1).expand(4000, 4000), torch.ones(1, dtype=torch.bool)
    run, is_inside, seen = kernels.run, threading.Event(), []

    def announced(*arguments):
        is_inside.set()
        fault = run(*arguments)
        seen.append("kernel done")
        return fault

    kernels.run = announced
    other = threading.Thread(target=lambda: is_inside.wait(60) and seen.append("other ran"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        ml.masked_logsumexp(x.expand(8, -1, -1), mask)
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert seen == ["other ran", "kernel done"]


def test_torchs_capability_setting_picks_the_instruction_set(monkeypatch):
    if library.loaded is None:
        pytest.skip("the kernels were not built")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    command = [sys.executable, "-c", "import masked_layers; masked_layers.show_config()"]
    assert "on, portable" in subprocess.check_output(command, text=True, timeout=120)


def test_python_and_the_kernels_number_slots_and_dtypes_alike(kernels):
    names = ("X", "MASK", "WEIGHTS", "OTHER", "EXTRA", "GRAD", "OUT", "SLOTS")
    ours = {name: getattr(operands, name) for name in names} | {"absent": len(operands.DTYPES)}
    ours |= {str(dtype).removeprefix("torch."): i for i, dtype in enumerate(operands.DTYPES)}
    assert {name: library.loaded.constants[name] for name in ours} == ours


def test_a_build_for_a_better_processor_is_never_imported(monkeypatch, capsys):
    monkeypatch.setattr(library, "built", lambda: ["avx512"])
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(library, "load", pytest.fail)
    for name, value in zip(("loaded", "failures"), library.load_best(), strict=True):
        monkeypatch.setattr(library, name, value)
    ml.show_config()
    assert "avx512 was built, but this processor lacks" in capsys.readouterr().out
    assert ml.masked_mean(torch.tensor([2.0, 4.0]), None) == 3


def test_a_missing_private_allocator_costs_only_speed():
    code = """if True:
        import torch
        del torch._C._dynamo.guards._empty_strided_cpu
        import masked_layers as ml
        assert ml.masked_mean(torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1, 1, 0])) == 3
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_torchs_private_names_stand_in_the_core():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    files = Path(ml.__file__).parent.rglob("*.py")
    found = {file.name for file in files if private.search(file.read_text("utf-8"))}
    assert found == {"hooks.py", "runtime.py", "tracing.py"}
