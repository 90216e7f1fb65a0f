"""What is particular to the Triton back end. `make test-triton` and `make gpu-check` run it all."""

import math
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._kernels.triton import launch, plan


@pytest.fixture
def triton(fused):
    if fused.name != "triton":
        pytest.skip("needs TRITON_INTERPRET=1 or --device cuda")
    return fused


@pytest.fixture
def cuda(triton, device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    return triton


def test_without_the_package_there_is_one_warning_and_the_right_result():
    code = """if True:
        import os, sys, warnings, torch, masked_layers as ml
        ml.use_kernels(triton=True)
        assert not any(".triton.tiles" in name for name in sys.modules)
        sys.modules["triton"], os.environ["TRITON_INTERPRET"] = None, "1"
        x = torch.tensor([2.0, 4.0, 9.0], requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mean = sum(ml.masked_mean(x, torch.tensor([1, 1, 0])) for _ in range(2))
            mean.backward()
        print(mean.item(), x.grad.tolist(), len(caught))
        ml.show_config()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("6.0 [1.0, 1.0, 0.0] 1\n"), done.stderr
    assert "Triton kernels: off, so CUDA runs plain torch (ModuleNotFoundError" in done.stdout


def test_a_backward_kernel_that_cannot_compile_gives_way_to_the_reference(triton, monkeypatch):
    x = torch.tensor([2.0, 4.0, math.nan], requires_grad=True)
    means = [ml.masked_mean(x, torch.tensor([1, 1, 0])) for _ in range(2)]
    monkeypatch.setattr(launch, "_start", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sum(means).backward()
    assert x.grad.tolist() == [1, 1, 0]
    assert ["ZeroDivisionError" in str(warning.message) for warning in caught] == [True]


def test_nothing_runs_on_triton_until_it_is_asked_for(triton):
    with ml.use_kernels(triton=False):
        ml.masked_mean(torch.ones(3), torch.ones(3))
    assert not triton.kernels
    code = "from masked_layers._kernels.dispatch import enabled; assert not enabled['triton']"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize("programs", [1, 16], ids=["whole", "split"])
def test_a_long_reduction_neither_drifts_nor_varies(programs, triton, monkeypatch):
    monkeypatch.setattr(plan, "ENOUGH_PROGRAMS", programs)
    monkeypatch.setattr(plan, "TILE", 256)
    plans = []
    monkeypatch.setattr(launch, "plan", lambda *a: plans.append(plan.plan(*a)) or plans[-1])
    x, mask = torch.full((200_000,), 0.1), torch.ones(200_000, dtype=torch.bool)
    with triton.alone():
        means = [ml.masked_mean(x, mask) for _ in range(2)]
    assert plans[-1].splits == programs
    assert torch.equal(*means)
    assert_close(means[0], x[0], rtol=4e-7, atol=0)


def test_offsets_beyond_32_bits(triton):
    """The memory between the rows is never touched."""
    x = torch.empty_strided((3, 4), (2**30 + 1, 1), dtype=torch.float16)
    x.copy_(torch.tensor([[1.0], [2.0], [4.0]]))
    with triton.alone():
        assert ml.masked_sum(x, torch.ones(1), 0).tolist() == [7] * 4
        assert ml.masked_sum(x, torch.ones(1), 1).tolist() == [4, 8, 16]


def test_excluded_rows_are_never_read(triton, monkeypatch):
    if not launch.is_interpreted():
        pytest.skip("only the interpreter shows its loads")
    from triton.runtime.interpreter import InterpreterBuilder

    read, load = set(), InterpreterBuilder.create_masked_load

    def noted(builder, pointers, mask, *rest):
        read.update(pointers.data[mask.data].tolist())
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", noted)
    x, mask = torch.randn(2, 5, 3, requires_grad=True), torch.arange(10).view(2, 5, 1) % 3 == 0
    for function in (ml.masked_mean, ml.masked_std, ml.masked_amax, ml.masked_softmax):
        function(x, mask, 1).sum().backward()
    was_read = [x.data_ptr() + 4 * i in read for i in range(x.numel())]
    assert was_read == mask.expand_as(x).flatten().tolist()


def test_a_cuda_graph_captures_the_kernels_on_its_own_stream(cuda):
    x, mask = torch.randn(2, 50_000, 8), torch.rand(2, 50_000) < 0.5
    ml.masked_pool(x, mask, ["mean", "std"])  # compiles
    with cuda.alone(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ml.masked_pool(x, mask, ["mean", "std"])
    x.normal_(), mask.bernoulli_(0.3)
    graph.replay()
    wanted = [torch.cat([row[m].mean(0), row[m].std(0)]) for row, m in zip(x, mask, strict=True)]
    assert_close(result, torch.stack(wanted))
