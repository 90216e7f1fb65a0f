"""A capture or a check leaves no trace, and disturbs no other thread or rank."""

import cProfile
import itertools
import math
import pstats
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import masked_layers as ml
from masked_layers._models.trust.reach import Reach
from masked_layers._models.trust.rehearsal import rehearsal

X = {"mask": {"x": 1}}
MASK = ml.lengths_to_mask([5, 3])
FRONTS = {
    "masked_vmap": lambda model: ml.masked_vmap(model, X, fullgraph=True),
    "mask_model": lambda model: ml.mask_model(model, X),
}
each_front = pytest.mark.parametrize("front", FRONTS)


class Meanwhile(nn.Module):
    """In the middle of each run, another thread does a job. No search for state finds the job."""

    def __init__(self, job):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout()
        self.jobs = map(ThreadPoolExecutor(1).submit, itertools.repeat(job))

    def forward(self, x):
        y = self.drop(self.norm(x.mT)).mT * int(x.shape[1]) / math.sqrt(x.shape[1])
        self.jobs.__next__().result()
        return y


@each_front
@pytest.mark.parametrize(
    "draw", [lambda: float(torch.rand((), dtype=torch.float64)), random.random]
)
def test_another_threads_random_stream_is_not_rewound(front, draw):
    drawn = []
    masked = FRONTS[front](Drawing(lambda: drawn.append(draw())))
    masked(torch.randn(2, 5, 3), mask=MASK)
    assert len(set(drawn)) == len(drawn) > 2
    assert ml.explain_masking(masked).route == "graph"


class Drawing(Meanwhile):
    def forward(self, x):
        self.jobs.__next__().result()
        return self.drop(x)


def test_another_threads_load_state_dict_is_not_undone():
    state = {name: torch.full_like(x, 7) for name, x in nn.BatchNorm1d(3).state_dict().items()}
    turns = itertools.count()
    model = Meanwhile(lambda: turns.__next__() or model.norm.load_state_dict(state))
    ml.masked_vmap(model, X).capture(torch.randn(2, 5, 3), mask=MASK)
    assert_close(dict(model.norm.state_dict()), state)


def test_another_thread_sees_pythons_own_int():
    seen = set()
    model = Meanwhile(lambda: seen.add((int is int, torch.compiler.is_compiling())))
    FRONTS["masked_vmap"](model)(torch.randn(2, 5, 3), mask=MASK)
    assert seen == {(True, False)}


class Leaving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(self.layer(x).mT)).mT.tanh()


@each_front
def test_the_first_call_leaves_what_a_later_one_does(front):
    def call():
        torch.manual_seed(1)
        model.norm.reset_running_stats()
        y = masked(x, mask=MASK)
        return y, torch.rand(3), [own.clone() for own in model.buffers()]

    x, masked = torch.randn(2, 5, 3), FRONTS[front](model := Leaving())
    assert_close(call(), call(), rtol=0, atol=0)
    assert all(own.grad is None for own in model.parameters())


def test_a_hooks_list_gets_one_entry_for_the_first_call():
    model, seen = ml.mask_model(Leaving(), skip_padding=True), []
    model.layer.register_forward_hook(lambda _, __, y: seen.append(y))
    model(torch.randn(2, 5, 3), mask=MASK)
    assert [y.shape for y in seen] == [(2, 5, 3)]


@each_front
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_around_the_first_call(front, is_reentrant):
    def run(x):
        y = masked(x, mask=MASK)
        return (y[0] if front == "masked_vmap" else y)[MASK]

    model, x = Leaving().eval(), torch.randn(2, 5, 3, requires_grad=True)
    wanted = torch.autograd.grad(model(x)[MASK].sum(), x)[0]
    masked = FRONTS[front](model)
    checkpoint(run, x, use_reentrant=is_reentrant).sum().backward()
    assert_close(x.grad, wanted)


def test_a_profiler_goes_on_after_a_capture():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        FRONTS["masked_vmap"](Leaving())(torch.randn(2, 5, 3), mask=MASK)
        afterwards()
    assert "afterwards" in {name for _, _, name in pstats.Stats(profile).stats}


class Quantised(nn.Parameter):
    """As the weights of bitsandbytes, which carry attributes."""


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.codes = nn.Parameter(torch.ones(3)), Quantised(torch.ones(3), False)
        self.total, self.codes.scale, self.scale = nn.Buffer(torch.ones(3)), 3.0, 1.0
        self.change, self.is_new = change, True

    def forward(self, x):
        self.change(self)
        return x * self.weight * self.codes * self.total * self.scale


def _takes_the_scale(m):
    if m.codes.scale is not None:
        m.scale, m.codes.scale = m.codes.scale, None


def _sets_data_once(m):
    if m.is_new:
        m.total.data, m.is_new = m.total.data.double() * 2, False


def _sets_data_and_writes(m):
    m.total.data = m.total.data * 2
    m.total.data.add_(1)


@pytest.mark.every_case
@pytest.mark.parametrize(
    "change",
    [
        _takes_the_scale,
        _sets_data_once,
        _sets_data_and_writes,
        lambda m: setattr(m.weight, "data", m.weight.data * 2),
        lambda m: m.codes.data.mul_(2),
    ],
)
def test_a_change_to_a_tensors_attributes_or_memory_happens_once_in_a_call(change):
    stock, model = Changing(change), ml.mask_model(Changing(change), "mask")
    x, mask = torch.randn(2, 4, 3), ml.lengths_to_mask([4, 2])
    for _ in range(2):
        assert_close(model(x, mask=mask), stock(x) * mask[..., None])
        assert_close(model.state_dict(), stock.state_dict())


class Counting(torch.Tensor):
    """Each product with it counts itself in a buffer."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.mul:
            args[1].count.add_(1)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def by_a_subclass(model, x):
    factor = torch.ones(()).as_subclass(Counting)
    factor.count = model.count
    return torch.mul(x, factor)


@pytest.mark.parametrize(
    "run", [by_a_subclass, lambda model, x: torch.add(model.count, 1, out=model.count) * x]
)
def test_a_write_within_a_call_that_is_mostly_pure_is_undone(run):
    model = nn.Module()
    model.register_buffer("count", torch.zeros(()))
    with rehearsal(Reach(model)) as own:
        own.run_model(run, model, torch.ones(2))
        assert model.count == 1
    assert model.count == 0
