"""Whatever changes between two calls, masked_vmap gives what the loop gives."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import os
import random
import sys
import threading
import types
import weakref

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import masked_layers as ml

from ...as_alone import Function
from ...one_by_one import assert_matches, pad, routes

X = {"mask": {"x": 1}}
SCALE, TABLE = 2.0, {"scale": 2.0}
THIS = sys.modules[__name__]


def sequences():
    return [torch.randn(1, n, 3, dtype=torch.float64, requires_grad=True) for n in (5, 2)]


def assert_as_the_loop(batched, model, others=()):
    samples = sequences()
    assert_matches(batched(*pad(samples, [1])), [*map(model, samples)], [*samples, *others])


def attribute_of(holder, read=lambda own: own.scale):
    holder.scale = 2.0
    return lambda x: x * read(holder), lambda: setattr(holder, "scale", 5.0)


def item_of(holder, change, read):
    return lambda x: x * read(holder), lambda: change(holder)


def in_a_closure(_):
    def change():
        nonlocal scale
        scale = 5.0

    scale = 2.0
    return lambda x: x * scale, change


def in_a_named_tuple(_):
    options = collections.namedtuple("Options", "scale")
    holder = types.SimpleNamespace(options=options(2.0))
    return lambda x: x * holder.options.scale, lambda: setattr(holder, "options", options(5.0))


def on_a_parameter(_):
    weight = nn.Parameter(torch.ones(3))
    return attribute_of(weight, lambda own: own.detach() * own.scale)


def on_the_class(_):
    class Base(nn.Module):
        scale = 2.0

    class Model(Base):
        def forward(self, x):
            return x * self.scale

    return Model(), lambda: setattr(Base, "scale", 5.0)


def shadowed_later(_):
    model, _ = on_the_class(None)
    return model, lambda: setattr(model, "scale", 5.0)


def in_a_hook(_):
    class Hook:
        scale = 2.0

        def __call__(self, module, args, y):
            return y * self.scale

    model, hook = Function(torch.sin), Hook()
    model.register_forward_hook(hook)
    return model, lambda: setattr(hook, "scale", 5.0)


def behind_a_method(_):
    class Net(nn.Linear):
        def encode(self, x):
            return x @ self.weight

    net = Net(3, 3).double()
    return lambda x: net.encode(x), lambda: setattr(net, "weight", nn.Parameter(net.weight * 3))


def in_lightning(_):
    class Model(lightning.LightningModule):
        def forward(self, x):
            return x * (1 + self.global_step + self.current_epoch)

    def change():
        progress = model.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.increment_completed()

    model = Model()
    model.trainer = lightning.Trainer(logger=False, enable_checkpointing=False, barebones=True)
    return model, change


def in_a_context(_):
    own = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * own.get(), lambda: own.set(5.0)


def behind_a_cache(_):
    get = functools.cache(lambda: types.SimpleNamespace(scale=2.0))
    get()
    return lambda x: x * get().scale, lambda: setattr(get(), "scale", 5.0)


def behind_a_decorator(_):
    run, change = in_a_closure(None)
    return torch.enable_grad()(run), change


def in_a_distribution(_):
    prior = torch.distributions.Normal(0.0, 1.0, validate_args=False)
    return lambda x: prior.log_prob(x), lambda: setattr(prior, "loc", torch.tensor(3.0))


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Doubling(collections.OrderedDict):
    def __getitem__(self, key):
        return 2.0 * super().__getitem__(key)


class Config:
    @property
    def twice(self):
        return 2 * self.scale


CHANGES = {
    "global": lambda patch: (lambda x: x * SCALE, lambda: patch.setattr(THIS, "SCALE", 5.0)),
    "through_a_module": lambda patch: (
        lambda x: x * THIS.SCALE,
        lambda: patch.setattr(THIS, "SCALE", 5.0),
    ),
    "global_dict": lambda patch: (
        lambda x: x * TABLE["scale"],
        lambda: patch.setitem(TABLE, "scale", 5.0),
    ),
    "environment": lambda patch: (
        lambda x: x * float(os.environ.get("A_SCALE", "2")),
        lambda: patch.setenv("A_SCALE", "5"),
    ),
    "namespace": lambda _: attribute_of(argparse.Namespace()),
    "slots": lambda _: attribute_of(Slotted()),
    "property": lambda _: attribute_of(Config(), lambda own: own.twice),
    "computed_name": lambda _: attribute_of(Config(), lambda own: getattr(own, "elacs"[::-1])),
    "thread_local": lambda _: attribute_of(threading.local()),
    "set": lambda _: item_of({"a"}, lambda own: own.add("b"), lambda own: 1 + ("b" in own)),
    "keys": lambda _: item_of(
        {"a": None}, lambda own: own.update(b=own.pop("a")), lambda own: 1 + ("b" in own)
    ),
    "order": lambda _: item_of(
        collections.OrderedDict(a=2, b=5),
        lambda own: own.move_to_end("a"),
        lambda own: next(iter(own.values())),
    ),
    "user_dict": lambda _: item_of(
        collections.UserDict(a=2), lambda own: own.update(a=5), lambda own: own["a"]
    ),
    "dict_of_a_subclass": lambda _: item_of(
        Doubling(a=2), lambda own: own.update(a=5), lambda own: own["a"]
    ),
    "array": lambda _: item_of(np.ones(3), lambda own: own.fill(5), torch.from_numpy),
    "array_entry": lambda _: item_of(
        np.ones(3), lambda own: own.fill(5), lambda own: float(own[1])
    ),
    **{
        case.__name__: case
        for case in (
            in_a_closure,
            on_a_parameter,
            in_a_named_tuple,
            on_the_class,
            shadowed_later,
            in_a_hook,
            behind_a_method,
        )
    },
    **{
        case.__name__: case
        for case in (
            in_lightning,
            in_a_context,
            behind_a_cache,
            behind_a_decorator,
            in_a_distribution,
        )
    },
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_makes_one_new_graph(name, monkeypatch):
    model, change = CHANGES[name](monkeypatch)
    batched, x = ml.masked_vmap(lambda x: model(x), X, fullgraph=True), sequences()[0]
    with routes() as taken:
        before = model(x)
        for _ in range(2):
            assert_as_the_loop(batched, model)
        change()
        assert not torch.allclose(before, model(x))
        for _ in range(2):
            assert_as_the_loop(batched, model)
    assert taken == {"graphs": 2, "looped": 0}
    assert ml.explain_masking(batched).captured_after.startswith("a change of")


def test_what_the_forward_does_not_read_may_change():
    model = nn.Linear(3, 3).double()
    batched, model.logged = ml.masked_vmap(model, {"mask": {"input": 1}}), []
    with routes() as taken:
        for model.steps_done in range(6):
            model.logged.append(1)
            assert_as_the_loop(batched, model)
    assert taken == {"graphs": 1, "looped": 0}


class Changing(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, nn.Linear(3, 3).double()
        self.register_buffer("t", torch.ones(()))
        self.state, self.penalty, self.is_first, self.drawn = {"step": 0}, None, True, None
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)

    def forward(self, x):
        return self.run(self, x)


def cooling(self, x):
    self.t = self.t * 0.9
    return x * self.t


def counting(self, x):
    self.state["step"] += 1
    return x * self.state["step"]


def penalising(self, x):
    self.penalty = self.layer.weight.square().sum()
    return self.layer(x)


def starting(self, x):
    was_first, self.is_first = self.is_first, False
    return x * (1 + was_first)


def freezing(self, x):
    self.layer.requires_grad_(False)
    y = self.layer(x)
    self.layer.requires_grad_(True)
    return y + self.layer.bias


SELF_CHANGES = {
    **{own.__name__: own for own in (cooling, counting, penalising, starting, freezing)},
    "python": lambda self, x: self.layer(x) if self.python.random() > 0.5 else x,
    "numpy": lambda self, x: self.layer(x) if self.numpy.random() > 0.5 else x,
    "listed_parameter": lambda self, x: x * torch.tensor([self.layer.bias.detach()[0]]),
    "compiling": lambda self, x: x.detach() if torch.compiler.is_compiling() else x,
}


@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
@pytest.mark.parametrize("name", SELF_CHANGES)
def test_a_model_that_changes_itself_does_so_as_in_the_loop(name):
    model = Changing(SELF_CHANGES[name])
    batched, twin = ml.masked_vmap(model, X), copy.deepcopy(model)
    for _ in range(6):
        samples = sequences()
        (y, mask), wanted = batched(*pad(samples, [1])), [*map(twin, samples)]
        assert_matches((y, mask), wanted, samples)
        for own, total in ((model, y.sum()), (twin, sum(map(torch.sum, wanted)))):
            (total + (own.penalty or 0)).backward()
        assert_close(*([own.grad for own in m.parameters()] for m in (model, twin)))
        for own in (model, twin):
            own.layer.bias.data += 1


def test_cached_parametrizations():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)).double()
    batched, size = ml.masked_vmap(lambda x: model(x), X), model.parametrizations.weight.original0
    assert_as_the_loop(batched, model)
    with parametrize.cached():
        model(sequences()[0])
        size.data *= 2  # which the cached weight does not see
        assert_as_the_loop(batched, model)
    assert_as_the_loop(batched, model, [size])


def test_a_backward_hook_that_is_added_later_runs():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    batched = ml.masked_vmap(model, {"mask": {"input": 1}})
    assert_as_the_loop(batched, model)
    model[1].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
    with pytest.warns(UserWarning, match="backward hook"):
        assert_as_the_loop(batched, model)


@pytest.mark.parametrize("where", ["attribute", "argument"])
def test_an_annealed_number_takes_the_loop_until_it_rests(where):
    def call(temperature):
        own.temperature, samples = temperature if where == "attribute" else 1, sequences()
        x, mask = pad(samples, [1])
        found = batched(x, temperature if where == "argument" else 1.0, mask)
        assert_matches(found, [x / temperature for x in samples])

    own = argparse.Namespace()
    batched = ml.masked_vmap(lambda x, heat: x / own.temperature / heat, X)
    with routes() as taken, pytest.warns(UserWarning, match="(temperature|heat) keeps changing"):
        [call(1.0 + step) for step in range(20)]
    assert taken["graphs"] == 4
    [call(0.5) for _ in range(40)]
    assert ml.explain_masking(batched).route == "graph"


def test_an_outdated_graph_lets_go_of_replaced_weights():
    model = nn.Linear(3, 3).double()
    batched, weights = ml.masked_vmap(model, {"mask": {"input": 1}}), []
    for has_grad in (True, False, True):
        with torch.set_grad_enabled(has_grad):
            model.weight = nn.Parameter(model.weight.detach() + 1)
            weights.append(weakref.ref(model.weight))
            batched(*pad(sequences(), [1]))
    gc.collect()
    assert [own() is not None for own in weights] == [False, False, True]
