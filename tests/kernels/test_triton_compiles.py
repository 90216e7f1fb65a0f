"""Each Triton kernel compiles for real cards. A stand-in for the driver names the target."""

import os
import pkgutil
import re
from collections import defaultdict
from importlib import import_module

import pytest
import torch

import masked_layers as ml
from masked_layers._kernels import primitives
from masked_layers._kernels.operands import Kernel
from masked_layers._kernels.triton import launch

pytestmark = pytest.mark.compiles
triton = pytest.importorskip("triton")


class Compiler:
    """Takes each launch as far as Triton's own cache of binaries, on tensors without memory."""

    def __init__(self, capability, monkeypatch):
        assert os.environ.get("TRITON_INTERPRET") != "1"
        self.target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        self.binaries, run = defaultdict(dict), triton.JITFunction.run

        def compile_only(function, *args, grid, warmup, **options):
            assert grid[0] < 2**31
            assert grid[1] < 2**16
            binary = run(function, *args, grid=grid, warmup=True, **options)
            self.binaries[function.__name__.removesuffix("_kernel")][binary.hash] = binary

        monkeypatch.setattr(triton.runtime.driver, "_active", self)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        monkeypatch.setattr(launch, "can_read", lambda _: True)
        monkeypatch.setattr(launch, "failures", [])
        monkeypatch.setattr("masked_layers._core.runtime.address", lambda _: 16)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps a cache for each device

    def get_current_stream(self, _):
        return 0


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def compiler(request, monkeypatch):
    with ml.use_kernels(triton=True), torch.device("meta"):
        yield Compiler(request.param, monkeypatch)


def run_every_kernel(x, mask, dim, weights):
    x.requires_grad_()
    rows = torch.ones(x.shape[:-1], dtype=torch.bool)
    results = [
        ml.masked_mean(x, mask, dim, weights=weights),
        ml.masked_std(x, mask, dim, weights=weights),
        ml.masked_standardize(x, mask, dim, weights=weights),
        ml.masked_amin(x, mask, dim),
        ml.masked_softmax(x, mask, dim),
        ml.masked_log_softmax(x, mask, dim),
        ml.masked_logsumexp(x, mask, dim),
        ml.masked_cross_entropy(x, rows.long(), rows),
        ml.masked_huber_loss(x, x.detach(), mask, weights=weights),
        ml.masked_binary_cross_entropy_with_logits(x, x.detach(), mask, pos_weight=x.new_ones(())),
        ml.masked_pool(x, rows, "mean_sqrt_len"),
        ml.fill_padding(x, mask),
        ml.MaskedBatchNorm(x.shape[1])(x, mask[:, 0]),
        ml.MaskedBatchNorm(x.shape[1]).eval()(x, mask[:, 0]),
    ]
    ml.masked_argmax(x, mask, dim)
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


@pytest.mark.parametrize(
    ("dtype", "shape", "mask_shape", "mask_dtype", "dim", "is_weighted"),
    [
        (torch.float32, (2048, 48, 64), (2048, 48, 1), torch.bool, 1, False),
        (torch.bfloat16, (3, 5, 2**31 + 7), (3, 1, 2**31 + 7), torch.int64, 2, False),
        (torch.float16, (2048, 33, 7), (2048, 33, 7), torch.float16, 1, True),
        (torch.float64, (1, 2, 1), (1, 2, 1), torch.uint8, 1, True),
    ],
    ids=["float32", "bfloat16_split_and_huge", "float16_weighted", "float64_tiny"],
)
@pytest.mark.slow(cases=2)
def test_every_kernel_compiles(dtype, shape, mask_shape, mask_dtype, dim, is_weighted, compiler):
    x, mask = torch.empty(shape, dtype=dtype), torch.empty(mask_shape, dtype=mask_dtype)
    run_every_kernel(x, mask, dim, torch.empty_like(mask, dtype=dtype) if is_weighted else None)
    assert set(compiler.binaries) == {
        kernel.name
        for module in pkgutil.iter_modules(primitives.__path__, f"{primitives.__name__}.")
        for kernel in vars(import_module(module.name)).values()
        if isinstance(kernel, Kernel) and kernel.triton
    }
    for binaries in compiler.binaries.values():
        for binary in binaries.values():
            assert binary.asm["cubin"]
            assert f".target sm_{compiler.target.arch}" in binary.asm["ptx"]
            assert not re.search(r"\b(atom|red)\.\w*\.?(global|gpu|sys)", binary.asm["ptx"])


def test_lengths_share_their_binaries_and_rows_are_read_in_vectors(compiler):
    """Triton tells a multiple of 16 from other numbers, and nothing else."""
    for length in range(2, 600):
        ml.masked_pool(torch.empty(256, length, 768), torch.empty(256, length, dtype=torch.bool))
    assert len(compiler.binaries["sum"]) == 2
    for binary in compiler.binaries["sum"].values():
        assert re.search(r"@%p\d+ ld\.global\.v4\.b32", binary.asm["ptx"])
