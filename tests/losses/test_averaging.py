"""GradientAverager and window_scales in plain loops, over real processes."""

import math
import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import masked_layers as ml

from .. import training
from ..ranks import run_ranks
from ..training import CLIP, WINDOWS, build_model, distance, micro_batch, token_tally, uncut_run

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


class Tallying(torch.nn.Linear):
    def forward(self, x):
        return ml.Tally.of(super().forward(x), torch.ones(len(x)))


def count_through_fsdp(size):
    policy, model = MixedPrecisionPolicy(output_dtype=torch.bfloat16), Tallying(1, 1)
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)), mp_policy=policy)
    averager = ml.GradientAverager(model.parameters())
    averager.scale(model(torch.ones(1029, 1))).backward()
    return averager.finish().weight.item(), model.bias.grad.full_tensor().item()


def half_precision_gradient(rank):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).half())
    averager = ml.GradientAverager(model.parameters())
    for count in (0, 4000 // (1 + 7 * rank), 4000, 4000):
        x = torch.full((count, 1), 8.0).half()
        averager.scale(ml.Tally.of(model(x), x > 0)).backward()
    averager.finish()
    return model.module.weight.grad.item()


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
        results["output_dtype"] = count_through_fsdp(size)
    results["half"] = half_precision_gradient(rank)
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


@pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="old torch")
def test_an_output_dtype_does_not_round_the_count(ranks):
    assert ranks[0]["output_dtype"] == (1029 * len(ranks), pytest.approx(1, rel=1e-5))


def test_float16_over_ranks(ranks):
    assert [results["half"] for results in ranks] == pytest.approx([8] * len(ranks), rel=3e-3)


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


@pytest.mark.parametrize("counts", [(0, 4000, 4000, 4000), (1, 4000, 60000, 2)])
@pytest.mark.parametrize("backward_last", [False, True])
def test_float16_after_an_empty_or_tiny_first_batch(counts, backward_last):
    w = torch.ones((), dtype=torch.float16, requires_grad=True)
    averager, pending = ml.GradientAverager([w]), []
    for count in counts:
        x = torch.full((count,), 8.0, dtype=torch.float16)
        pending.append(averager.scale(ml.Tally.of(w * x, x > 0)))
        if not backward_last:
            pending.pop().backward()
    for loss in pending:
        loss.backward()
    averager.finish()
    assert_close(w.grad, torch.tensor(8.0).half())


def part(w, *values):
    return ml.Tally.of(w * torch.tensor(values), torch.ones(len(values)))


@pytest.fixture
def w():
    return torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    "change",
    [
        torch.sqrt,
        torch.log,
        torch.square,
        lambda s: s * s,
        lambda s: 1 / s,
        lambda s: s.clamp(0, 1),
    ],
)
def test_a_function_of_the_scaled_loss_is_refused(change, w):
    with pytest.raises(RuntimeError, match="only constant factors"):
        (3 * change(ml.GradientAverager([w]).scale(part(w, 1.0, 2.0)))).backward()
    assert w.grad is None


def test_an_added_term_is_refused_if_it_would_be_rescaled(w):
    averager, other = ml.GradientAverager([w]), torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="Another term"):
        (averager.scale(part(w, 9.0)) + w.square()).backward()
    (averager.scale(part(w, 1.0, 2.0, 6.0)) + other.square()).backward()
    averager.finish()
    assert (w.grad, other.grad) == (3, 2)


def test_linear_uses_of_the_scaled_loss_work(w):
    averager = ml.GradientAverager([w])
    first, second = averager.scale(part(w, 8.0)), averager.scale(part(w, 2.0, 2.0, 2.0))
    assert (f"{first:.1f}", repr(first)[:9]) == ("8.0", "tensor(8.")
    loss = torch.stack([first, second]).sum().double()
    loss *= 2
    (w.grad,) = torch.autograd.grad(-loss + 1, w)
    averager.finish()
    assert w.grad == -7


def divide_in_place(loss):
    loss /= 2
    return loss


@pytest.mark.parametrize("divide", [lambda loss: loss / 2, divide_in_place])
@pytest.mark.parametrize("divided_by", [1, 2])
def test_a_loss_that_is_divided_again(divide, divided_by, w):
    averager = ml.GradientAverager([w], divided_by=divided_by)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for values in ([8.0], [2.0, 2.0, 2.0]):
            divide(averager.scale(part(w, *values))).backward()
    assert (averager.finish().mean(), w.grad) == (3.5, 1.75 * divided_by)
    assert ["divided_by=2" in str(c.message) for c in caught] == [True] * (divided_by == 1)


def fail(_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("how", ["none", "zeros", "reset", "in_backward", "before_backward"])
def test_an_abandoned_window_does_not_count(how, w):
    averager, optimizer = ml.GradientAverager([w]), torch.optim.SGD([w])
    tally = part(w, 5.0, 5.0)
    loss = averager.scale(tally)
    if how == "in_backward":
        tally.total.register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
    elif how != "before_backward":
        loss.backward()
    if how == "reset":
        averager.reset()
    loss = averager.scale(part(w, 1.0, 3.0))
    optimizer.zero_grad(set_to_none=how != "zeros")
    loss.backward()
    assert (averager.finish().weight, w.grad) == (2, 2)


def test_a_batch_whose_gradient_is_zero_still_counts(w):
    averager = ml.GradientAverager([w])
    for values in ([0.0, 0.0], [0.0], [8.0]):
        averager.scale(part(w, *values)).backward()
    assert (averager.finish().weight, w.grad) == (4, 2)


@pytest.mark.parametrize("has_old_gradients", [False, True])
def test_replaced_parameters_are_noticed(has_old_gradients):
    model = torch.nn.Linear(1, 1)
    averager = ml.GradientAverager(model.parameters())
    if has_old_gradients:
        model(torch.ones(1)).backward()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    averager.scale(ml.Tally.of(model(torch.ones(13, 1)), torch.ones(13))).backward()
    with pytest.raises(RuntimeError, match="none of this averager's parameters"):
        averager.finish()


def test_numpy_numbers_are_numbers(w):
    assert ml.window_scales({"a": np.int64(4), "b": np.float32(2)}) == {"a": 0.25, "b": 0.5}
    assert (np.float64(3) * ml.Tally(np.int64(8), np.int32(4))).mean() == 6


def test_a_factor_scales_the_total_and_may_be_learned(w):
    tally = w * (0.5 * part(torch.tensor(1.0), 2.0, 6.0))
    assert (tally.total, tally.weight, torch.autograd.grad(tally.mean(), w)[0]) == (4, 2, 2)


@pytest.mark.parametrize(
    ("config", "is_initialised", "wanted"),
    [
        ("cuda:nccl", False, "cuda:3"),
        ("cpu:gloo,cuda:nccl", True, "cuda:3"),
        ("cpu:gloo,cuda:nccl", False, "cpu"),
        ("cpu:gloo,cuda:gloo", True, "cpu"),
    ],
)
@pytest.mark.parametrize(
    "call", [lambda: ml.Tally(0, 0).all_reduce(), lambda: ml.window_scales({"a": 3})]
)
def test_a_collective_takes_the_device_of_the_backend(config, is_initialised, wanted, call):
    """NCCL needs GPUs, so this stops at the move."""
    to, moves = torch.Tensor.to, ["cpu"]

    def move(tensor, *arguments, **options):
        if "non_blocking" not in options:
            return to(tensor, *arguments)
        moves.append(str(arguments[0]))
        return tensor

    answers = {"is_initialized": True, "get_world_size": 2, "get_backend_config": config}
    with (
        mock.patch.multiple(dist, **{k: mock.Mock(return_value=v) for k, v in answers.items()}),
        mock.patch.object(dist, "all_reduce"),
        mock.patch.multiple(
            torch.cuda, is_initialized=lambda: is_initialised, current_device=lambda: 3
        ),
        mock.patch.object(torch.Tensor, "to", move),
    ):
        call()
    assert moves[-1] == wanted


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
        (lambda: ml.window_scales({"a": -3}), ValueError, "non-negative"),
        (lambda: ml.window_scales({"a": torch.tensor(math.nan)}), ValueError, "finite"),
        (lambda: ml.GradientAverager([W], divided_by=0), ValueError, "positive"),
        (lambda: ml.Tally(1, 1) * torch.ones(2), TypeError, "weights="),
        (lambda: ml.window_scales([1, 2]), TypeError, "each term's name"),
    ],
)
def test_errors_teach(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_scale_returns_is_the_micro_batchs_loss(dtype):
    batches = [torch.tensor(x, dtype=dtype) for x in ([8.0], [2.0, 1.0, 6.0], [])]
    w = torch.ones((), dtype=dtype, requires_grad=True)

    def by_an_averager():
        averager = ml.GradientAverager([w])
        yield from (averager.scale(ml.Tally.of(w * x, x > 0)) for x in batches)
        averager.finish()

    def by_a_window():
        for window in ml.counted_windows(batches, 3, lambda x: {"a": len(x), "b": 0}):
            yield from (window.scale({"a": ml.Tally.of(w * x, x > 0)}) for x in window)

    for losses in (by_an_averager(), by_a_window()):
        w.grad = None
        assert [loss.backward() or loss.item() for loss in losses] == [8, 3, 0]
        assert w.grad == 17 / 4
