"""GradientAverager and window_scales in plain loops, over real processes."""

import math
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import masked_layers as ml

from . import training
from .ranks import run_ranks
from .training import CLIP, WINDOWS, build_model, distance, micro_batch, token_tally, uncut_run

FSDP_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")


def train(rank, how="exact", wrap="ddp", group=None, sparse=False, scaler=None, resume_at=None):
    model = wrapped = build_model(sparse)
    if wrap == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        wrapped = DistributedDataParallel(model, process_group=group)
    optimizer = training.build_optimizer(model.parameters())
    averager, tallies = ml.GradientAverager(model.parameters(), group), []
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, window in enumerate(WINDOWS):
        if step == resume_at:
            state, averager = averager.state_dict(), ml.GradientAverager(model.parameters(), group)
            averager.load_state_dict(state)
        batches = [micro_batch(rank, number) for number in window]
        if how == "terms":
            scales = ml.window_scales(training.window_weights([mask for _, mask in batches]))
        optimizer.zero_grad()
        for number, (tokens, mask) in zip(window, batches, strict=True):
            with wrapped.no_sync() if wrap == "ddp" and number != window[-1] else nullcontext():
                logits = wrapped(tokens)
                if how == "terms":
                    loss = training.scaled_terms(scales, model, logits, tokens, mask)
                elif how == "stock":
                    loss = token_tally(logits, tokens, mask).mean() / len(window)
                else:
                    loss = averager.scale(token_tally(logits, tokens, mask))
                overflows = scaler.is_enabled() and (rank, number) == (0, WINDOWS[1][0])
                scaler.scale(loss * math.inf if overflows else loss).backward()
        if how == "exact":
            tally = averager.finish()
            tallies.append([tally.total.item(), tally.weight.item()])
        scaler.unscale_(optimizer)
        if not sparse:  # torch cannot clip sparse gradients
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
    return training.flat(model), tallies


def every_set_up(rank, size):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = {"ddp": train(rank)}
        results["collectives"] = [call.args[0].numel() for call in all_reduce.call_args_list]
    results["warnings"] = sum("window was empty" in str(warning.message) for warning in caught)
    results["stock"] = train(rank, "stock")
    results["terms"] = train(rank, "terms")
    if FSDP_RUNS_ON_CPU:
        results["fsdp"] = train(rank, wrap="fsdp")
    results["sparse"] = train(rank, sparse=True)
    results["scaler"] = train(rank, scaler=torch.amp.GradScaler("cpu"))
    results["resumed"] = train(rank, resume_at=1)
    groups = [dist.new_group(list(range(start, size, 2))) for start in range(min(size, 2))]
    results["subgroup"] = train(rank, group=groups[rank % 2])
    return results


@pytest.fixture(scope="module", params=[1, 2, 3], ids=lambda size: f"{size}_ranks")
def ranks(request, tmp_path_factory):
    return run_ranks(every_set_up, request.param, tmp_path_factory.mktemp("ranks"))


pytestmark = pytest.mark.xdist_group("averaging")  # so that the ranks run once


@pytest.mark.parametrize(
    ("set_up", "options"),
    [
        ("ddp", {}),
        pytest.param(
            "fsdp", {}, marks=pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="old torch")
        ),
        ("terms", {"terms": True}),
        ("sparse", {"clip": math.inf}),
        ("scaler", {"skip": [1]}),
    ],
)
def test_matches_the_uncut_run(ranks, set_up, options):
    wanted, _ = uncut_run(range(len(ranks)), **options)
    assert max(distance(results[set_up][0], wanted) for results in ranks) < 1e-10


def test_stock_averaging_does_not(ranks):
    assert distance(ranks[0]["stock"][0], uncut_run(range(len(ranks)))[0]) > 1e-3


def test_a_subgroup_averages_over_its_own_ranks(ranks):
    for rank, results in enumerate(ranks):
        wanted, _ = uncut_run(range(rank % 2, len(ranks), 2))
        assert distance(results["subgroup"][0], wanted) < 1e-10


def test_finish_returns_the_global_tally(ranks):
    for results in ranks:
        assert_close(results["ddp"][1], uncut_run(range(len(ranks)))[1], check_dtype=False)


def test_resuming_is_bit_for_bit(ranks):
    assert torch.equal(ranks[0]["resumed"][0], ranks[0]["ddp"][0])


def test_one_small_collective_a_step_and_one_warning(ranks):
    for results in ranks:
        assert results["collectives"] == ([2] * (1 + len(WINDOWS)) if len(ranks) > 1 else [])
        assert results["warnings"] == 1


def test_unused_and_repeated_parameters():
    used, unused = (torch.ones((), requires_grad=True) for _ in range(2))
    averager = ml.GradientAverager([used, unused, used])
    averager.scale(ml.Tally.of(used * torch.tensor([1.0, 2, 6]), torch.ones(3))).backward()
    averager.finish()
    assert (used.grad, unused.grad) == (3, None)


def test_empty_windows_warn_once_and_a_second_finish_loses_nothing():
    w = torch.ones((), requires_grad=True)
    averager = ml.GradientAverager([w])
    averager.scale(ml.Tally(8 * w, 4)).backward()
    averager.finish()
    with pytest.warns(UserWarning, match="window was empty") as caught:
        assert averager.finish().weight == averager.finish().weight == 0
    assert (len(caught), caught[0].filename, w.grad) == (1, __file__, 2)


def test_float16_gradients_keep_their_usual_size():
    w = torch.ones((), dtype=torch.float16, requires_grad=True)
    averager, x = ml.GradientAverager([w]), torch.full((50000,), 4.0, dtype=torch.float16)
    for size in (50000, 1, 50000):  # a short window must not make the next one overflow
        w.grad = None
        averager.scale(ml.Tally.of(w * x[:size], torch.ones(size))).backward()
        averager.finish()
        assert_close(w.grad, torch.tensor(4.0).half())


W = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.GradientAverager(iter([])), ValueError, "used up"),
        (lambda: ml.GradientAverager(build_model()), TypeError, r"model.parameters\(\)"),
        (lambda: ml.GradientAverager([{"params": [W]}]), TypeError, "got dict"),
        (lambda: ml.GradientAverager([W]).scale(W), TypeError, 'reduction="tally"'),
        (lambda: ml.GradientAverager([W]).scale(ml.Tally(W, W)), ValueError, "Detach the weights"),
        (lambda: ml.window_scales({"a": torch.ones(2)}), ValueError, r"mask.sum\(\)"),
        (lambda: ml.window_scales([1, 2]), TypeError, "each term's name"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()
