"""What can be shown of an accelerator's behaviour without one: on the CPU, or the meta device."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import masked_layers as ml
from masked_layers._core import dtypes, transfers
from masked_layers._kernels import plain
from masked_layers._losses import counts

from .operations import OPERATIONS, batch, expected, gradients
from .test_rules import check

NARROW = [
    operation
    for operation in OPERATIONS
    if operation.name.startswith(
        ("masked_topk", "masked_norm:2", "masked_cumsum", "masked_segment_pool", "structure.fape")
    )
]


@pytest.fixture
def slow_float64(monkeypatch):
    monkeypatch.setattr(dtypes, "is_float64_cheap", lambda _: False)
    with ml.use_kernels(cpu=False):
        yield


class LargestDouble(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if getattr(tensor, "dtype", None) == torch.float64 and not function.is_view:
                self.entries = max(self.entries, tensor.numel())
        return result


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, m: ml.masked_topk(x, m, 5, 1)[0],
        lambda x, m: ml.masked_norm(x, m, 1),
        lambda x, m: ml.masked_cumsum(x, m, 1),
        lambda x, m: ml.masked_cumsum(x, m, 1, discount=0.9),
        lambda x, m: ml.masked_segment_pool(x, m[..., 0], m[..., 0].long(), 9, ["mean", "std"]),
        lambda x, m: ml.structure.fape(
            *[meta(1, 512, 4, 4)] * 2, None, *[x.view(1, -1, 64)[:, :512, :3]] * 2, None
        ),
    ],
    ids=["topk", "norm", "cumsum", "discounted", "segments", "fape"],
)
def test_no_float64_copy_of_the_whole_input(call):
    x = meta(4, 1024, 64).requires_grad_()
    with LargestDouble() as largest:
        call(x, meta(4, 1024, 64, dtype=torch.bool)).sum().backward()
    assert largest.entries <= x.numel() / 7


@pytest.mark.parametrize("operation", NARROW, ids=lambda operation: operation.name)
def test_the_narrow_forms_equal_torch(operation, slow_float64):
    mask = torch.rand(3, 12 if "fape" in operation.name else 300) < 0.7
    x, mask, _ = batch(dtype=torch.float32, mask=mask)
    result = operation.build(dtype=torch.float32)(x.requires_grad_(), mask)
    wanted = expected(operation, x, mask)
    check(operation, x.dtype)((result, gradients(result, x)), (wanted, gradients(wanted, x)))


def test_the_narrow_forms_neither_drift_nor_overflow(slow_float64):
    x, index = torch.full((2**20, 2), 0.1), torch.arange(2**20) % 2
    tenth = x[0, 0].item()
    assert_close(ml.masked_cumsum(x, None, 0)[-1, 0].item(), 2**20 * tenth, rtol=2e-6, atol=0)
    assert_close(ml.masked_segment_pool(x, None, index, 2), x[:2], rtol=2e-6, atol=0)
    discounted = ml.masked_cumsum(x, None, 0, discount=0.99999)[-1, 0].item()
    assert_close(discounted, tenth * (1 - 0.99999**2**20) / 1e-5, rtol=2e-6, atol=0)
    sides = torch.tensor([[3e30, 4e30], [3e-30, 4e-30], [0, 0], [1, math.inf]])
    wanted = torch.tensor([5e30, 5e-30, 0, math.inf])
    assert_close(ml.masked_norm(sides, None), wanted, rtol=1e-6, atol=0)


def test_products_are_added_with_autocast_off():
    """CUDA's autocast refuses an addcmul in the half dtype that is not its own."""
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.addcmul:
                seen.append(torch.is_autocast_enabled("cpu"))
            return function(*args, **kwargs or {})

    half = torch.ones(2, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16), Watching():
        assert plain.add_product(half, half, half).tolist() == [2, 2]
    assert seen == [False]


@pytest.mark.parametrize(
    ("source", "target", "may_return_early"),
    [("cpu", "cuda", True), ("cpu", "mps", False), ("cuda", "cpu", False), ("mps", "cpu", False)],
)
def test_only_a_copy_to_cuda_may_end_later(source, target, may_return_early):
    class Sent:
        device, is_cpu = torch.device(source), source == "cpu"

        def to(self, device, non_blocking):
            return device, non_blocking

    assert transfers.send(Sent(), torch.device(target)) == (torch.device(target), may_return_early)


def test_window_scales_ask_an_apple_gpu_for_no_float64(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    scaled = ml.window_scales({"token": 4})["token"] * torch.tensor(2.0)
    assert (scaled.item(), scaled.dtype) == (0.5, torch.float32)


def test_a_late_count_is_awaited_on_its_own_device(monkeypatch):
    recorded = []

    class Module:
        current_stream = str

        class Event:
            record = recorded.append

    class Numbers:
        device = torch.device("cuda", 1)

        def to(self, *_, **__):
            return self

    monkeypatch.setattr(torch, "get_device_module", lambda _: Module)
    monkeypatch.setattr(counts, "_late_windows", [])
    counts.TermCounts(len)._check_soon([], Numbers())
    assert recorded == ["cuda:1"]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_an_additive_mask_fails_in_compiled_code_too():
    torch.compiler.reset()
    mean, x = (
        torch.compile(ml.masked_mean, backend="aot_eager", fullgraph=True),
        torch.tensor([1.0, 3, 100]),
    )
    assert mean(x, torch.tensor([1.0, 1, 0])) == pytest.approx(2)
    with pytest.raises(RuntimeError, match="only 0 and 1"):
        mean(x, torch.tensor([0, 0, -torch.inf]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
def test_off_the_cpu_only_a_mask_that_is_not_bool_costs_an_assertion(dtype):
    with torch.profiler.profile() as profile:
        ml.masked_mean(
            torch.ones(2, 3, device="meta"), torch.ones(2, 3, dtype=dtype, device="meta")
        )
    has_assertion = any("assert_async" in event.name for event in profile.events())
    assert has_assertion == (dtype != torch.bool)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_additive_mask_fails_under_torch_func(transform):
    x, mask = torch.tensor([[1.0, 3, 100]]), torch.tensor([[1.0, 1, 0]])
    assert transform(ml.masked_mean)(x, mask).sum() in (1, 2)
    with pytest.raises(RuntimeError, match="only 0 and 1"):
        transform(ml.masked_mean)(x, mask.log())


@pytest.mark.full
def test_an_additive_mask_fails_in_onnxruntime():
    import onnxruntime

    x, mask = torch.tensor([1.0, 3, 100]), torch.tensor([1.0, 1, 0])
    program = torch.onnx.export(ml.MaskedMean().eval(), (x, mask), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert session.run(None, {"x": x.numpy(), "mask": mask.numpy()}) == [2]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": x.numpy(), "mask": mask.log().numpy()})
