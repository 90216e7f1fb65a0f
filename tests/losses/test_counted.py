"""counted_windows in plain loops, over real processes."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._losses import counts

from .. import training
from ..ranks import run_ranks
from ..training import ACCUMULATE, CLIP, MICRO_BATCHES, distance, micro_batch, uncut_run
from .test_averaging import FSDP_RUNS_ON_CPU

pytestmark = pytest.mark.xdist_group("counted")  # so that the ranks run once


def train(rank, size, is_sharded):
    model = wrapped = training.build_model()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)), reshard_after_forward=False)
    else:
        wrapped = DistributedDataParallel(model)
    optimizer, tallies = training.build_optimizer(model.parameters()), []
    batches = (micro_batch(rank, number) for number in range(MICRO_BATCHES))
    for window in ml.counted_windows(batches, ACCUMULATE, training.count):
        optimizer.zero_grad()
        for number, batch in enumerate(window, 1):
            with nullcontext() if is_sharded or number == len(window) else wrapped.no_sync():
                logits = wrapped(batch[0])
                terms = training.term_tallies(training.penalty(model), logits, *batch)
                window.scale(terms).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        tallies.append(
            [window.tallies["token"].total.item(), window.tallies["token"].weight.item()]
        )
    return training.flat(model), tallies


def late_term(rank):
    """Only the last rank ever names "rare", and only in the second window."""
    means, last = [], torch.distributed.get_world_size() - 1
    batches = [{"a": 2.0}, {"a": 2.0} | ({"rare": 5.0} if rank == last else {})]
    for window in ml.counted_windows(batches, 1, lambda batch: dict.fromkeys(batch, 1)):
        for batch in window:
            window.scale({name: ml.Tally(value, 1) for name, value in batch.items()})
        means.append({name: tally.mean().item() for name, tally in window.tallies.items()})
    return means


def every_set_up(rank, size):
    return {
        "ddp": train(rank, size, False),
        "fsdp": FSDP_RUNS_ON_CPU and train(rank, size, True),
        "late": late_term(rank),
    }


@pytest.mark.parametrize("size", [1, 2, 3])
def test_matches_the_uncut_run(size, tmp_path):
    wanted, tallies = uncut_run(range(size), terms=True)
    for results in run_ranks(every_set_up, size, tmp_path):
        for found, logged in filter(None, (results["ddp"], results["fsdp"])):
            assert distance(found, wanted) < 1e-10
            assert_close(logged, tallies, check_dtype=False)
        assert results["late"] == [{"a": 2}, {"a": 2, "rare": 5}]


W = torch.ones((), requires_grad=True)
BATCHES = [torch.ones(count) for count in (3, 4, 5, 6)]


def lengths(x):
    return {"x": len(x)}


def run(count, steps, change=lambda loss: loss, batches_of=iter):
    for window in ml.counted_windows(BATCHES, 2, count):
        for x in batches_of(window):
            change(window.scale({"x": ml.Tally.of(W * x, x)})).backward()
        steps.append(1)


@pytest.mark.parametrize("batches_of", [iter, list])
@pytest.mark.parametrize(
    ("count", "message"),
    [
        (lambda x: {"x": len(x) + 1}, "'x' was counted as 9 .* weigh 7,"),
        (lambda x: {"y": 0}, "'x' was counted as 0 .* weigh 7,"),
        (lambda x: {"x": len(x), "y": 1}, "'y' was counted as 2 .* weigh 0,"),
    ],
    ids=["wrong", "uncounted", "unscaled"],
)
def test_a_wrong_count_is_an_error_before_the_step(count, message, batches_of):
    steps = []
    with pytest.raises(RuntimeError, match=message):
        run(count, steps, batches_of=batches_of)
    assert not steps


@pytest.mark.parametrize(("wrong_at", "steps_taken"), [(3, 1), (6, 2)])
def test_where_reading_would_wait_the_error_comes_late(wrong_at, steps_taken, monkeypatch):
    monkeypatch.setattr(counts, "is_free_to_read", lambda _: False)
    steps = []
    with pytest.raises(RuntimeError, match="in the last window"):
        run(lambda x: {"x": x.sum() + (len(x) == wrong_at)}, steps)
    assert len(steps) == steps_taken


def test_fractional_weights_may_differ_by_rounding():
    weights = torch.rand(10000)
    for window in ml.counted_windows([weights], 1, lambda w: {"x": w.sum()}):
        window.scale({"x": ml.Tally.of(W * torch.ones(10000), weights > 0, weights=weights)})
        assert_close(window.tallies["x"].mean(), torch.tensor(1.0))


def test_the_scaled_loss_is_guarded():
    with pytest.raises(RuntimeError, match="went through sqrt"):
        run(lengths, [], torch.sqrt)
    with pytest.warns(UserWarning, match="divided_by=4") as caught:
        run(lengths, [], lambda loss: loss / 4)
    assert len(caught) == 1


def test_one_window_of_batches_is_held():
    made = []

    def batches():
        for _ in range(7):
            gc.collect()
            assert sum(batch() is not None for batch in made) <= 3
            yield keep(torch.ones(2))

    def keep(batch):
        made.append(weakref.ref(batch))
        return batch

    assert [len(window) for window in ml.counted_windows(batches(), 3, lengths)] == [3, 3, 1]


def test_a_window_that_is_left_early_warns_and_the_next_is_exact():
    windows, w = ml.counted_windows(BATCHES, 2, lengths), torch.ones((), requires_grad=True)
    next(windows).scale({"x": ml.Tally(w, 3)})
    with pytest.warns(UserWarning, match="after 1 of its 2"):
        window = next(windows)
    for x in window:
        window.scale({"x": ml.Tally.of(w * x, x)}).backward()
    assert_close(w.grad, torch.tensor(1.0))


def test_a_window_without_terms_backpropagates_and_warns():
    assert not list(ml.counted_windows([], 2, lengths))
    window = next(ml.counted_windows([1], 1, lambda _: {}))
    with pytest.warns(UserWarning, match="window was empty"):
        window.scale({}).backward()


def first():
    return next(ml.counted_windows(BATCHES, 2, lengths))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.counted_windows(BATCHES, 0, lengths), ValueError, "size"),
        (lambda: ml.counted_windows(BATCHES, 2, {"x": 1}), TypeError, "function of one batch"),
        (lambda: next(ml.counted_windows(BATCHES, 2, len)), TypeError, "each term's name"),
        (lambda: run(lambda x: {"x": x}, []), ValueError, r"mask.sum\(\)"),
        (lambda: first().scale(ml.Tally(W, 1)), TypeError, r"scale\({name: tally}\)"),
        (lambda: first().scale({"x": W}), TypeError, 'reduction="tally"'),
        (lambda: first().tallies, RuntimeError, "once all"),
        (lambda: [*[*ml.counted_windows(BATCHES, 2, lengths)][1]], RuntimeError, "in a list"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()
