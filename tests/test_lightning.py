"""ExactLossAveraging and MaskedMeanMetric under a real Trainer, over real processes."""

import math
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    SpikeDetection,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import masked_layers as ml
from masked_layers.lightning import ExactLossAveraging, MaskedMeanMetric

from . import training
from .losses.test_averaging import FSDP_RUNS_ON_CPU
from .ranks import run_ranks
from .training import ACCUMULATE, CLIP, WINDOWS, distance, micro_batch, token_tally, uncut_run

pytestmark = [
    pytest.mark.filterwarnings("ignore:A whole accumulation window was empty"),
    pytest.mark.filterwarnings("ignore:You defined a `validation_step` but"),
    pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`"),
    pytest.mark.xdist_group("lightning"),  # so that the ranks run once
]


class Exact(LightningModule):
    def __init__(self, finish=lambda self, tally: self.averaging.scale(tally)):
        super().__init__()
        self.model, self.finish = training.build_model(), finish
        self.averaging, self.metric = ExactLossAveraging(), MaskedMeanMetric()

    def configure_callbacks(self):
        return self.averaging

    def configure_optimizers(self):
        return training.build_optimizer(self.parameters())

    def training_step(self, batch):
        return self.finish(self, token_tally(self.model(batch[0]), *batch))

    def validation_step(self, batch):
        tally = token_tally(self.model(batch[0]), *batch)
        self.metric.update(tally)
        self.log("loss", self.metric)
        return self.finish(self, tally)


class Stock(Exact):
    def __init__(self):
        super().__init__(lambda _, tally: tally.mean())

    def configure_callbacks(self):
        return []


def test_what_scale_returns_can_be_logged():
    pairs, batches = [], [micro_batch(0, 1)] * 3

    def finish(self, tally):
        pairs.append((loss := self.averaging.scale(tally), tally.mean()))
        return loss

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, **options)
    trainer.fit(Exact(finish), DataLoader(batches, batch_size=None))
    assert len(pairs) == 3
    assert all(found == wanted > 0 for found, wanted in pairs)


class Terms(Stock):
    """Each batch of the loader is a whole window."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, window):
        scales = ml.window_scales(training.window_weights([mask for _, mask in window]))
        optimizer = self.optimizers()
        optimizer.zero_grad()
        for number, (tokens, mask) in enumerate(window, 1):
            with optimizer.toggle_model(sync_grad=number == len(window)):
                logits = self.model(tokens)
                self.manual_backward(
                    training.scaled_terms(scales, self.model, logits, tokens, mask)
                )
        self.clip_gradients(optimizer, CLIP, "norm")
        optimizer.step()


class Counted(Exact):
    def __init__(self, count=training.count):
        super().__init__()
        self.averaging, self.seen, self.windows = ExactLossAveraging(count), [], []

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        logits = self.model(batch[0])
        return self.averaging.scale(training.term_tallies(self.penalty(), logits, *batch))

    def penalty(self):
        return training.penalty(self.model)

    def validation_step(self, batch):
        return self.averaging.scale({"token": token_tally(self.model(batch[0]), *batch)})

    def on_before_optimizer_step(self, optimizer):
        tally = self.averaging.last_window["token"]
        self.windows.append([tally.total.item(), tally.weight.item()])


class Sharded(Counted):
    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        fully_shard(self.model, mesh=mesh, reshard_after_forward=False)

    def configure_gradient_clipping(self, optimizer, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP)


class GradientReader(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(module.model[3].bias.grad.clone())


def loader(batches):
    return DataLoader(batches, batch_size=None)


def batches_of(rank):
    return [micro_batch(rank, number) for number in range(training.MICRO_BATCHES)]


def build_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "accumulate_grad_batches": ACCUMULATE,
        "gradient_clip_val": CLIP,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "limit_val_batches": 0,
    }
    return Trainer(**defaults | options)


def fit(module, batches=None, ckpt_path=None, **options):
    build_trainer(**options).fit(module, loader(batches or batches_of(0)), ckpt_path=ckpt_path)
    return training.flat(module.model)


class StartedRanks(LightningEnvironment):
    """The processes and their group exist already."""

    creates_processes_externally = True

    def local_rank(self):
        return torch.distributed.get_rank()


def every_set_up(rank, size):
    def ddp(**options):
        strategy = DDPStrategy(cluster_environment=StartedRanks(), **options)
        return {"strategy": strategy, "devices": size}

    def with_extra_output(self, tally):
        return {"loss": self.averaging.scale(tally), "total": tally.total}

    batches, unused = batches_of(rank), Exact(with_extra_output)
    unused.spare = torch.nn.Linear(1, 1)
    windows = [[batches[number] for number in window] for window in WINDOWS]
    manual = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    validator = build_trainer(limit_val_batches=None, **ddp())
    sharded = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    sharded.cluster_environment = StartedRanks()
    idle = MaskedMeanMetric().to(torch.bfloat16)
    if rank == 0:
        idle.update(ml.Tally(1001, 1))
    return {
        "exact": fit(Exact(), batches, **ddp()),
        "unused": fit(unused, batches, **ddp(find_unused_parameters=True)),
        "stock": fit(Stock(), batches, **ddp()),
        "terms": fit(Terms(), windows, **manual, **ddp()),
        "counted": fit(Counted(), batches, **ddp()),
        "fsdp": FSDP_RUNS_ON_CPU and fit(Sharded(), batches, strategy=sharded, devices=size),
        "logged": validator.validate(Exact(), loader(batches), verbose=False)[0]["loss"],
        "idle": idle.compute(),
        "alone": fit(Exact()) if rank == 0 else None,
    }


@pytest.fixture(scope="module", params=[1, 2, 3], ids=lambda size: f"{size}_ranks")
def ranks(request, tmp_path_factory):
    return run_ranks(every_set_up, request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "set_up",
    [
        "exact",
        "unused",
        "terms",
        "counted",
        pytest.param("fsdp", marks=pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="old torch")),
    ],
)
def test_matches_the_uncut_run(ranks, set_up):
    wanted, _ = uncut_run(range(len(ranks)), terms=set_up not in ("exact", "unused"))
    assert max(distance(results[set_up], wanted) for results in ranks) < 1e-10


def test_stock_lightning_does_not(ranks):
    assert distance(ranks[0]["stock"], uncut_run(range(len(ranks)))[0]) > 1e-3


def test_a_single_device_trainer_ignores_other_processes(ranks):
    assert distance(ranks[0]["alone"], uncut_run([0])[0]) < 1e-10


def test_the_logged_mean_is_global(ranks):
    batches = [batch for rank in range(len(ranks)) for batch in batches_of(rank)]
    tokens = torch.cat([tokens[mask] for tokens, mask in batches])
    wanted = torch.nn.functional.cross_entropy(training.build_model()(tokens), tokens % 4).item()
    for results in ranks:
        assert results["logged"] == pytest.approx(wanted, rel=1e-6)
        assert results["idle"] == 1001


def test_other_callbacks_see_corrected_gradients():
    reader = GradientReader()
    fit(Exact(), callbacks=[reader])
    model, first = training.build_model(), batches_of(0)[:ACCUMULATE]
    tokens = torch.cat([tokens[mask] for tokens, mask in first])
    torch.nn.functional.cross_entropy(model(tokens), tokens % 4).backward()
    assert_close(reader.seen[0], model[3].bias.grad)


def test_a_scaler_with_a_skipped_step():
    def overflow_once(self, tally):
        overflows = self.trainer.fit_loop.batch_idx == WINDOWS[1][0]
        return self.averaging.scale(tally) * (math.inf if overflows else 1)

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert (
        distance(fit(Exact(overflow_once), plugins=[precision]), uncut_run([0], skip=[1])[0])
        < 1e-10
    )


def test_a_step_that_returns_none_is_not_counted():
    def drop(self, tally):
        scaled = self.averaging.scale(tally)
        return None if self.trainer.fit_loop.batch_idx == 1 else scaled

    emptied = batches_of(0)
    emptied[1][1].zero_()
    with pytest.warns(UserWarning, match="returned `None`"):
        assert distance(fit(Exact(drop)), fit(Exact(), emptied)) < 1e-10


@pytest.mark.full
def test_a_compiled_module():
    module = Exact()
    build_trainer().fit(torch.compile(module, backend="aot_eager"), loader(batches_of(0)))
    assert distance(training.flat(module.model), uncut_run([0])[0]) < 1e-10


def test_resuming_gives_the_run_that_was_never_stopped(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(Exact(), max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    resumed = fit(Exact(), ckpt_path=tmp_path / "epoch=0.ckpt", max_epochs=2)
    assert torch.equal(resumed, whole)
    assert torch.load(tmp_path / "epoch=0.ckpt")["callbacks"]["ExactLossAveraging"]["divisor"] > 0


def test_the_advised_regulariser_is_exact():
    def regularised(self, tally):
        penalty = 0.5 * self.model[3].bias.sum()
        return self.averaging.scale(ml.Tally(tally.total + penalty * tally.weight, tally.weight))

    plain, with_penalty = GradientReader(), GradientReader()
    fit(Exact(), callbacks=[plain]), fit(Exact(regularised), callbacks=[with_penalty])
    assert_close(with_penalty.seen[0], plain.seen[0] + 0.5)


class Stream(IterableDataset):
    """It has no length, and notes how far it has been read."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        for self.read, batch in enumerate(batches_of(0), 1):
            yield batch


def cut(numbers, size):
    return [numbers[i : i + size] for i in range(0, len(numbers), size)]


ALL = range(training.MICRO_BATCHES)


@pytest.mark.parametrize("is_sized", [True, False], ids=["sized", "iterable"])
@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({}, WINDOWS),
        ({"limit_train_batches": 5}, cut(ALL[:5], 3)),
        ({"accumulate_grad_batches": 1}, cut(ALL, 1)),
        ({"accumulate_grad_batches": 50}, [ALL]),
        ({"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, WINDOWS * 2),
        ({"val_check_interval": 2, "limit_val_batches": 2}, WINDOWS),
        ({"max_epochs": 3, "max_steps": 6}, (WINDOWS * 2)[:6]),
        (
            {
                "max_epochs": 2,
                "accumulate_grad_batches": 1,
                "callbacks": [GradientAccumulationScheduler({0: 4, 1: 2})],
            },
            cut(ALL, 4) + cut(ALL, 2),
        ),
        ({"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}, WINDOWS),
    ],
    ids=["short", "limit", "one", "huge", "reload", "validation", "steps", "schedule", "scaler"],
)
def test_several_terms(options, windows, is_sized):
    module, batches = Counted(), batches_of(0)
    build_trainer(**options).fit(module, loader(batches if is_sized else Stream()), loader(batches))
    wanted, tallies = uncut_run([0], terms=True, windows=windows)
    assert distance(training.flat(module.model), wanted) < 1e-10
    assert module.seen == [batches[number][0].tolist() for window in windows for number in window]
    assert_close(module.windows, tallies, check_dtype=False)


def test_looking_ahead_reads_no_further_than_the_window():
    stream, module, read = Stream(), Counted(), []
    module.on_train_batch_start = lambda *_: read.append(stream.read)
    fit(module, stream)
    assert read == [3, 3, 4, 6, 6, 7, 9, 9, 10, 11, 11]  # Lightning itself reads one ahead


class Resumable:
    def __init__(self):
        self.next = 0

    def __len__(self):
        return training.MICRO_BATCHES

    def __iter__(self):
        while self.next < len(self):
            self.next += 1
            yield micro_batch(0, self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("stop", [3, 4], ids=["between_windows", "within_a_window"])
def test_resuming_within_an_epoch_loses_no_batch(stop, tmp_path):
    class Saver(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, number):
            if number + 1 == stop:
                trainer.save_checkpoint(tmp_path / "saved.ckpt")

    build_trainer(callbacks=[Saver()]).fit(Counted(), Resumable())
    module = Counted()
    build_trainer().fit(module, Resumable(), ckpt_path=tmp_path / "saved.ckpt")
    assert module.seen == [batch[0].tolist() for batch in batches_of(0)[stop:]]
    windows = [WINDOWS[0], range(stop, 6), *WINDOWS[2:]]  # gradients are not checkpointed
    assert distance(training.flat(module.model), uncut_run([0], True, windows=windows)[0]) < 1e-10


def test_resuming_several_terms_after_an_epoch(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}")
    fit(Counted(), callbacks=[saver], enable_checkpointing=True)
    resumed = fit(Counted(), ckpt_path=tmp_path / "epoch=0.ckpt", max_epochs=2)
    assert distance(resumed, uncut_run([0], True, windows=WINDOWS * 2)[0]) < 1e-10


def test_a_changed_fetcher_is_an_error():
    module = Counted()
    module.on_fit_start = lambda: (
        module.trainer.fit_loop.setup_data()
        or delattr(module.trainer.fit_loop._data_fetcher, "batches")
    )
    with pytest.raises(RuntimeError, match="changed its data fetcher"):
        fit(module)


class Constant(Exact):
    """Every entry's loss and gradient is 8."""

    def __init__(self, count=None):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1, False))
        self.averaging, self.is_counted = ExactLossAveraging(count), count is not None
        torch.nn.init.ones_(self.model[1].weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2**-10)

    def training_step(self, x):
        tally = ml.Tally.of(self.model[1](x), x > 0)
        return self.averaging.scale({"x": tally} if self.is_counted else tally)


def eights(*counts):
    return [torch.full((count, 1), 8.0) for count in counts]


COUNTS = pytest.mark.parametrize("count", [None, lambda x: {"x": len(x)}], ids=["one", "counted"])


@COUNTS
def test_true_half_precision_with_an_empty_first_batch(count):
    options = {"precision": "16-true", "accumulate_grad_batches": 4, "gradient_clip_val": None}
    assert fit(Constant(count), eights(0, 4000, 4000, 4000), **options)[-1] == 1 - 8 / 1024


@COUNTS
def test_spike_detection_sees_the_mean(count, tmp_path):
    spikes = SpikeDetection(window=2, warmup=1, rtol=1.5, exclude_batches_path=tmp_path / "a.json")
    module = Constant(count)
    fit(module, eights(1, 1, 1, 0, 0, 1, 900, 1, 5000), callbacks=[spikes])
    assert module.trainer.global_step == 3


@COUNTS
@pytest.mark.filterwarnings("error:A whole accumulation window was empty")
def test_the_batch_norm_epoch_of_swa_is_no_empty_window(count):
    module, swa = Constant(count), StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    fit(module, eights(2, 3, 4), callbacks=[swa], max_epochs=2)
    assert module.trainer.current_epoch == 3


class Replicated(SingleDeviceStrategy):
    def __init__(self):
        super().__init__()
        self.world_size = 8  # as XLAStrategy, which needs a TPU


def compiled_root(self, tally):
    return torch.compile(torch.sqrt, backend="aot_eager")(self.averaging.scale(tally) + 1)


class AccumulatesItself(SingleDeviceStrategy):
    handles_gradient_accumulation = True  # as DeepSpeedStrategy, which needs a GPU


def changed(**attributes):
    module = Exact()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def with_lbfgs():
    module = Exact()
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    return module


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: Exact(lambda _, tally: tally.mean()), {}, "without calling averaging.scale"),
        (
            lambda: Exact(lambda s, t: s.averaging.scale(t) + training.penalty(s.model)),
            {},
            "no other term",
        ),
        (lambda: Exact(lambda s, t: [s.averaging.scale(t), t.mean()][1]), {}, "no other term"),
        (lambda: Exact(lambda s, t: s.averaging.scale(t) + s.averaging.scale(t)), {}, "twice"),
        (lambda: changed(configure_callbacks=list), {}, "not attached"),
        (
            lambda: changed(configure_callbacks=list),
            {"callbacks": [ExactLossAveraging()]},
            "not attached",
        ),
        (
            lambda: changed(automatic_optimization=False),
            {"accumulate_grad_batches": 1, "gradient_clip_val": None},
            "manual optimisation",
        ),
        (lambda: Exact(lambda s, t: s.averaging.scale(t).sqrt()), {}, "went through sqrt"),
        (lambda: Exact(compiled_root), {}, "not proportional"),
        (lambda: Counted(lambda b: training.count(b) | {"penalty": 2}), {}, "'penalty'.* 6 .* 3,"),
        (Exact, {"strategy": Replicated()}, "8 replicas"),
        (with_lbfgs, {}, "LBFGS"),
        (Exact, {"strategy": AccumulatesItself()}, "DeepSpeed"),
    ],
)
def test_what_cannot_be_exact_is_an_error(build, options, message):
    module = build()
    with pytest.raises(RuntimeError, match=message):
        fit(module, **options)
    assert torch.equal(training.flat(module.model), training.flat(training.build_model()))


def test_the_metric_keeps_counting_and_resets():
    metric = MaskedMeanMetric()
    metric.update(ml.Tally(0, 2**24))
    assert metric(torch.tensor([3.0, math.nan]), torch.tensor([1, 0])) == 3
    assert metric.weight.item() == 2**24 + 1
    metric.reset()
    metric.update(torch.ones(2), torch.zeros(2))
    assert metric.compute() == 0
    with pytest.raises(TypeError, match="a tensor and its mask"):
        metric.update(torch.ones(2))


def test_the_metric_follows_a_device_without_float64_but_no_dtype(monkeypatch):
    def to_apple_gpu(tensor):
        assert tensor.dtype != torch.float64
        return tensor

    metric = MaskedMeanMetric()
    metric.update(ml.Tally(0, 2**24 + 1))
    torch.nn.Sequential(metric).half()
    assert metric.weight.item() == 2**24 + 1
    monkeypatch.setattr("masked_layers.lightning.widest_float", lambda _: torch.float32)
    torch.nn.Sequential(metric)._apply(to_apple_gpu)
    assert (metric.weight.dtype, metric.weight.item()) == (torch.float32, 2**24)


def test_the_package_itself_does_not_import_lightning():
    code = "import sys, masked_layers; assert not {'lightning', 'torchmetrics'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
