"""A first call leaves nothing behind: no memory of a bad batch, and no trace for others to see."""

import dataclasses
import importlib
import itertools
import logging
import multiprocessing
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import masked_layers as ml

from ...architectures import SIZES
from ...as_alone import Function, route_of

X = {"mask": {"x": 1}}
MASK = ml.lengths_to_mask([5, 3])
each_front = pytest.mark.parametrize("front", [ml.masked_vmap, ml.mask_model])


def outputs(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("fault", ["too long", "bad label", "bad id"])
@pytest.mark.parametrize("route", ["graph", "loop"])
def test_a_bad_first_batch_is_the_callers_error_and_is_not_remembered(fault, route, request):
    route == "loop" and request.getfixturevalue("no_graphs")
    config = transformers.BertConfig(**SIZES, vocab_size=20, max_position_embeddings=8)
    model = transformers.BertForSequenceClassification(config).eval()
    mask, labels = ml.lengths_to_mask([8, 3]).long(), torch.tensor([1, 0])
    good = {"input_ids": torch.randint(20, (2, 8)), "attention_mask": mask, "labels": labels}
    bad = (
        good
        | {
            "too long": {
                "input_ids": torch.ones(2, 9).long(),
                "attention_mask": ml.lengths_to_mask([9, 3]),
            },
            "bad label": {"labels": torch.tensor([1, 5])},
            "bad id": {"input_ids": good["input_ids"].index_fill(1, torch.tensor([1]), 77)},
        }[fault]
    )
    wanted = model(**good).loss
    with pytest.raises((RuntimeError, IndexError)) as stock:
        model(**bad)
    ml.mask_model(model, "attention_mask")
    for _ in range(2):
        with pytest.raises((RuntimeError, IndexError)) as ours:
            model(**bad)
        assert "vouch" not in str(ours.value) and (ours.type is stock.type or fault != "too long")  # noqa: PT018
        assert_close(model(**good).loss, wanted)
        assert route_of(model) == route, ml.explain_masking(model)


@each_front
@pytest.mark.parametrize("turn", range(4))
def test_running_out_of_memory_is_not_remembered(front, turn):
    def run(x):
        if turns.__next__() == turn:  # which, unlike next(), the capture does not notice
            raise torch.OutOfMemoryError("there is no memory left")
        return x.cumsum(1)

    turns, model, x = itertools.count(), front(Function(run), X), torch.randn(2, 5)
    with pytest.raises(torch.OutOfMemoryError):
        model(x, mask=MASK)
    assert_close(outputs(model(x, mask=MASK))[MASK], x.cumsum(1)[MASK])
    assert route_of(model) == "graph"


@each_front
def test_failing_calls_in_four_threads_each_get_the_models_error(front):
    def call(length):
        try:
            return outputs(model(torch.ones(2, 7), mask=ml.lengths_to_mask([7, length]))).tolist()
        except IndexError:
            return None

    model = front(Function(lambda x: x[:, 4]), X)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, [2, 3, 6, 2] * 4)) == [None, None, [1, 1], None] * 4


class Shared(nn.Module):
    """At its `turn`-th run it waits for a job of another thread's, which no search finds."""

    def __init__(self, job, turn):
        super().__init__()
        self.scale, self.options, self.settings = (
            2.0,
            {"shift": 0.0},
            types.SimpleNamespace(power=1),
        )
        self.table, self.lock, pool = torch.arange(8.0), threading.Lock(), ThreadPoolExecutor(1)
        self.turns = (n == turn and pool.submit(job, self).result() for n in itertools.count())

    def grow(self, length):
        with self.lock:
            if length > len(self.table):
                self.table = torch.arange(float(length))

    def forward(self, x):
        self.grow(x.shape[1])
        y = (x * self.scale + self.options["shift"]) ** self.settings.power + self.table[
            : x.shape[1]
        ]
        self.turns.__next__()
        return y


def change_all(model):
    model.scale, model.options["shift"], model.settings.power = 3.0, 1.0, 2
    model.grow(20)


@each_front
@pytest.mark.parametrize("turn", range(4))
@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
def test_another_threads_writes_stay_and_reach_the_next_call(front, turn):
    model, x = Shared(change_all, turn), torch.randn(2, 5)
    masked = front(model, X)
    masked(x, mask=MASK)
    assert (model.scale, model.options, model.settings.power) == (3, {"shift": 1}, 2)
    assert len(model.table) == 20
    assert_close(outputs(masked(x, mask=MASK))[MASK], ((x * 3 + 1) ** 2 + torch.arange(5))[MASK])
    assert route_of(masked) == "graph"


def in_a_child(connection):
    y = ml.mask_model(Function(lambda x: x.sum(1)), X)(torch.ones(2, 5), mask=MASK)
    connection.send(y.tolist())


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_that_is_forked_during_a_check_does_not_hang():
    def fork(_):
        (child := context.Process(target=in_a_child, args=(sending,), daemon=True)).start()
        children.append(child)

    context, children = multiprocessing.get_context("fork"), []
    receiving, sending = context.Pipe(duplex=False)
    ml.mask_model(Shared(fork, 2), X)(torch.randn(2, 5), mask=MASK)
    try:
        assert receiving.poll(60)
        assert receiving.recv() == [5, 3]
    finally:
        children[0].kill()


def test_a_module_that_is_imported_during_a_capture_gets_the_stock_functions(tmp_path, monkeypatch):
    source = "from random import uniform\nfrom torch.compiler import is_compiling\n"
    (tmp_path / "imported_late.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)

    def run(x):
        if isinstance(x.shape[1], torch.SymInt):
            importlib.import_module("imported_late")
        return x

    ml.masked_vmap(run, X).capture(torch.ones(2, 5), mask=MASK)
    late = sys.modules.pop("imported_late")
    assert (type(late.uniform(0, 1)), late.is_compiling()) == (float, False)
    assert isinstance(random.uniform, types.MethodType)


@each_front
def test_one_backward_fires_a_parameters_hook_once(front):
    model, fired = nn.Linear(4, 2), itertools.count()

    def count(_):
        next(fired)

    model.weight.register_hook(count)
    model.bias.register_post_accumulate_grad_hook(count)
    outputs(front(model, {"mask": {"input": 1}})(torch.randn(2, 5, 4), mask=MASK)).sum().backward()
    assert next(fired) == 2


@each_front
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its profiler does not name the function")
def test_torchs_profiler_goes_on_recording_python(front):
    def afterwards():
        return torch.ones(1)

    with torch.profiler.profile(with_stack=True) as profile:
        front(Function(torch.sin), X)(torch.ones(2, 5), mask=MASK)
        afterwards()
    assert any("afterwards" in event.name for event in profile.events())


@each_front
@pytest.mark.parametrize("how", ["print", "write", "log", "breakpoint"])
@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
def test_what_a_forward_says_is_said_for_each_sample_of_each_call(front, how, capsys, monkeypatch):
    def run(x):
        if how == "print":
            print("seen")
        elif how == "write":
            sys.stdout.write("seen\n")
        elif how == "log":
            logger.warning("seen")
        else:
            breakpoint()
        return x

    logger, model = logging.Logger("a model"), front(Function(run), X)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    monkeypatch.setattr(sys, "breakpointhook", lambda: sys.stdout.write("seen\n"))
    for call in range(3):
        model(torch.ones(2, 5), mask=MASK)
        count = capsys.readouterr().out.count("seen")
        assert count == 2 or (not call and how in ("write", "log"))
    assert route_of(model) == "loop"


@each_front
def test_a_field_of_a_slots_class_from_make_dataclass(front):
    options = dataclasses.make_dataclass("Options", ["scale"], slots=True)(2.0)
    model = front(Function(lambda x: x * options.scale), X)
    for options.scale in (2.0, 3.0):
        assert outputs(model(torch.ones(2, 5), mask=MASK))[1, 0] == options.scale


@each_front
@pytest.mark.parametrize("asks", [lambda n: isinstance(n, int), lambda n: type(n) is int])
def test_a_length_is_an_int_also_beyond_the_checks_samples(front, asks):
    model = front(Function(lambda x: x * 2 if asks(x.shape[1]) and x.shape[1] > 16 else x), X)
    for length in (9, 20):
        y = outputs(model(torch.ones(2, length), mask=ml.lengths_to_mask([length, 3])))
        assert (y[:, 0].tolist(), route_of(model)) == ([1 + (length > 16), 1], "graph")


@each_front
def test_an_attribute_that_torch_derives_is_left_as_it_was(front):
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 2)))
    before = model[0].weight
    masked, x = front(model, {"mask": {"input": 1}}), torch.randn(2, 5, 4)
    masked(x, mask=MASK)
    assert model[0].weight is before
    model[0](x)  # which derives it anew
    masked(x, mask=MASK)
    assert ml.explain_masking(masked).captures == {"the first call": 1}


def test_a_mask_that_the_host_reads_reaches_no_assertion_on_the_device(monkeypatch):
    """A tensor of a subclass stands in for one on an accelerator."""

    class Elsewhere(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    class Cached(nn.Module):
        def forward(self, x, mask, past=None):
            return x

    monkeypatch.setattr(
        "masked_layers._core.runtime.PLAIN_TYPES", (torch.Tensor, nn.Parameter, Elsewhere)
    )
    monkeypatch.setattr("masked_layers._core.runtime.assert_without_waiting", pytest.fail)
    mask, cache = (MASK * 2).as_subclass(Elsewhere), types.SimpleNamespace(get_seq_length=lambda: 1)
    for run in (
        lambda: ml.mask_model(Cached())(torch.ones(2, 5), mask),
        lambda: ml.mask_model(Cached())(torch.ones(2, 1), mask, cache),
        lambda: ml.MaskedSequential(nn.GRU(1, 1))(torch.ones(2, 1, 5), mask),
        lambda: ml.MaskedSequential(Function(torch.sin))(torch.ones(2, 1, 5), mask),
    ):
        with pytest.raises(ValueError, match="only 0 and 1"):
            run()


def _from_a_file(path):
    with open(path) as file:
        return float(file.read())


@each_front
@pytest.mark.every_case
@pytest.mark.parametrize("source", ["open", "pathlib", "torch", "clock", "iterator", "extension"])
@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
def test_what_a_forward_reads_outside_of_python_is_read_at_each_call(front, source, tmp_path):
    def store(number):
        (tmp_path / "text").write_text(str(number))
        torch.save(number, tmp_path / "pickle")
        tokenizer.add_tokens([str(n) for n in range(int(number))])

    read = {
        "open": lambda: _from_a_file(tmp_path / "text"),
        "pathlib": lambda: float((tmp_path / "text").read_text()),
        "torch": lambda: torch.load(tmp_path / "pickle"),
        "clock": lambda: min(time.time(), 1) * 2,
        "iterator": lambda: next(repeated),
        "extension": lambda: tokenizer.get_vocab_size(),
    }[source]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    model, repeated = front(Function(lambda x: x * read()), X), itertools.repeat(2.0)
    for number in (2.0, 2.0 if source in ("clock", "iterator") else 3.0):
        store(number)
        assert tree_leaves(model(torch.ones(2, 5), mask=MASK))[0][0, 0] == number
        assert route_of(model) == "loop"
