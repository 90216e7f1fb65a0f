"""What a graph would do on an accelerator, for which the meta device or a mock stands in."""

import math
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import masked_layers as ml
from masked_layers._core import dtypes, tracing
from masked_layers._models.calls.samples import Samples, Terms
from masked_layers._models.graph import building
from masked_layers._models.graph.lowering import Variant
from masked_layers._models.graph.packing import varlen
from masked_layers._models.graph.packing.estimate import Estimate

from ...one_by_one import assert_matches, logged, pad
from .test_vmap_edges import X, assert_as_the_loop, sequences


class Calls(tracing.DispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        given = [x for x in args if isinstance(x, torch.Tensor) and x.ndim]
        assert len({x.device for x in given}) < 2 or "copy" in str(op)
        self.dtypes |= {y.dtype} if getattr(y, "is_meta", False) else set()
        return y


def off_the_cpu(model, variant):
    """Capture and run it on the meta device. Returns the dtypes that were used there."""
    x, mask = torch.empty(3, 9, 4, device="meta"), ml.lengths_to_mask([9, 4, 6])
    samples, purpose = (
        Samples({"x": x, "mask": mask}, Terms({"mask": {"x": (1,)}}, "included", 1, ["mask"])),
        building.Purpose(),
    )
    graph = building.capture(model, samples, 0, building.reach_of(model, samples, purpose), purpose)
    assert graph.serves((4,))
    with Calls() as calls:
        (y,), (kept,), *_ = graph.prepare(samples.lengths, [9], variant)(
            samples.stacked(range(3), [9])
        )
    assert (y.shape, y.is_meta, kept.is_meta) == (x.shape, True, True)
    used = {
        slot.dtype for step in graph.trace.steps for slot in step.results if slot.device == x.device
    }
    return calls.dtypes | used


def causally(x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]).to(x.device)
    return (x @ x.mT + mask).softmax(2) @ x


FROM_THE_CPU = {
    "mask": causally,
    "table": lambda x: (
        x + (torch.arange(x.shape[1])[:, None] / x.shape[1] * torch.arange(4)).sin().to(x)
    ),
    "softmax": lambda x: x * torch.arange(x.shape[1]).float().softmax(0).to(x)[:, None],
    "draw": lambda x: x * torch.rand([]),
    "index": lambda x: x[:, torch.arange(x.shape[1]).flip(0)],
}


@pytest.mark.parametrize("name", FROM_THE_CPU)
@pytest.mark.parametrize("packs", [None, "rows"])
def test_a_tensor_may_be_built_on_the_cpu(name, packs):
    assert torch.float32 in off_the_cpu(FROM_THE_CPU[name], Variant(packs=packs))


WITH_FLOATS = {
    "root": lambda x: x / math.sqrt(x.shape[1]),
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[1], device=x.device)[:, None],
    "window": lambda x: x * torch.hann_window(x.shape[1], device=x.device)[:, None],
    "arange": lambda x: x * torch.arange(0.5, x.shape[1] + 0.5, device=x.device)[:, None],
    "shuffle": lambda x: x[:, torch.randperm(x.shape[1], device=x.device)],
}


@pytest.mark.parametrize("name", WITH_FLOATS)
def test_a_device_without_float64_gets_none(name, monkeypatch):
    assert torch.float64 in off_the_cpu(WITH_FLOATS[name], Variant())
    monkeypatch.setattr(dtypes, "WITHOUT_FLOAT64", ["meta"])
    assert torch.float64 not in off_the_cpu(WITH_FLOATS[name], Variant())


def calls_of(function, run):
    found = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            found.extend([args] if func.__name__ == function else [])
            return func(*args, **kwargs or {})

    run()
    with Watching():
        run()
    return found


def test_rms_norm_stays_one_call():
    norm, given = nn.RMSNorm(4).double(), pad(sequences(), [1])
    assert_as_the_loop(norm, others=[norm.weight])
    batched = ml.masked_vmap(norm, X)
    assert len(calls_of("rms_norm", lambda: batched(*given))) == 1


class Grouped(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.heads, self.is_causal = nn.Linear(4, 16).double(), is_causal

    def forward(self, x):
        heads = self.heads(x).unflatten(2, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)
        y = F.scaled_dot_product_attention(
            *heads, is_causal=self.is_causal, scale=0.3, enable_gqa=True
        )
        return y.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("front", [ml.masked_vmap, ml.mask_model])
def test_causal_grouped_attention_gets_no_mask(front):
    batched, (x, mask) = front(Grouped(), X), pad(sequences(), [1])
    (given,) = calls_of("scaled_dot_product_attention", lambda: batched(x, mask=mask))
    assert len(given) == 3 or given[3] is None


def plain_varlen(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa
):
    """As torch documents it."""
    assert (query.ndim, cu_seq_q.dtype, enable_gqa) == (3, torch.int32, True)
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    parts = []
    for own, other in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        keys, values = (x[slice(*other)].repeat_interleave(2, 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[slice(*own)], keys) * scale
        if window_size == (-1, 0):
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
    return torch.cat(parts)


STAND_INS = {
    "right": plain_varlen,
    "wrong": lambda *args, **kwargs: plain_varlen(*args, **kwargs).flip(0),
    "raises": NotImplementedError("this device has no flash attention"),
}


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.every_case
def test_packed_rows_go_to_varlen_attn_unless_it_fails_the_check(kind, is_causal, monkeypatch):
    module = pytest.importorskip("torch.nn.attention.varlen")
    monkeypatch.setattr(module, "varlen_attn", kernel := mock.Mock(side_effect=STAND_INS[kind]))
    monkeypatch.setattr(varlen, "has_a_kernel", lambda _: True)
    monkeypatch.setattr(Estimate, "cheapest", lambda *_: "rows")
    model, samples = Grouped(is_causal), sequences()
    batched = ml.masked_vmap(model, X, fullgraph=True)
    with logged() as messages:
        batched(*pad(samples, [1]))
    kernel.reset_mock()
    assert_matches(batched(*pad(samples, [1], "both")), [*map(model, samples)], samples)
    assert kernel.call_count == (kind == "right") != any("dropped" in own for own in messages)
    assert ml.explain_masking(batched).skipped > 0
