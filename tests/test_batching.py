"""LengthBatchSampler, alone and under real trainers, and padding along any axes."""

import itertools
import operator
import os
import random

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import masked_layers as ml

from .ranks import run_ranks
from .test_lightning import StartedRanks

LENGTHS = [1 + i * 7 % 23 for i in range(61)]


def log_normal(count, spread):
    return (5 + spread * torch.randn(count)).exp().clamp(1, 4096).long().tolist()


def test_every_sample_comes_once_and_ranks_are_even():
    draw, refused = random.Random(0), 0
    for _ in range(200):
        lengths = [draw.randint(0, 30) for _ in range(draw.randint(1, 60))]
        budget, ranks = draw.randint(30, 200), draw.randint(1, 5)
        fewest = len(ml.LengthBatchSampler(lengths, budget))
        if -(-fewest // ranks) * ranks > len(lengths):
            refused += 1
            with pytest.raises(ValueError, match="too few"):
                ml.LengthBatchSampler(lengths, budget, num_replicas=ranks, rank=0)
            continue
        batches = []
        for rank in range(ranks):
            sampler = ml.LengthBatchSampler(lengths, budget, num_replicas=ranks, rank=rank)
            sampler.set_epoch(budget)
            assert len(list(sampler)) == len(sampler) == -(-fewest // ranks)
            batches += sampler
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        assert all(len(own) * max(lengths[i] for i in own) <= budget for own in batches)
    assert 0 < refused < 50


@pytest.mark.every_case
@pytest.mark.parametrize(("count", "spread"), [(3000, 0.5), (20000, 1.0)])
def test_little_is_padding_and_the_budget_is_used(count, spread):
    lengths = log_normal(count, spread)
    batches = list(ml.LengthBatchSampler(lengths, 8192))
    padded = sum(len(own) * max(lengths[i] for i in own) for own in batches)
    assert sum(lengths) > 0.9 * padded > 0.8 * 8192 * len(batches)


def test_epochs_differ_and_repeat_from_the_seed():
    def batches(seed, epoch, shuffle=True):
        sampler = ml.LengthBatchSampler(range(100, 900), 4000, seed=seed, shuffle=shuffle)
        sampler.set_epoch(epoch)
        return [frozenset(batch) for batch in sampler]

    assert batches(0, 1) == batches(0, 1)
    assert batches(0, 1, False) == batches(1, 2, False)
    for other in (batches(0, 2), batches(1, 1), batches(1, 0)):
        assert len(set(other) & set(batches(0, 1))) < 5
        assert [*map(len, other)] != [*map(len, batches(0, 1))]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 11], {}, r"lengths\[1\] is 11"),
        ([-1], {}, r"lengths\[0\] is -1"),
        ([], {}, "one length for each"),
        ([1.5], {}, "integer"),
        ([1, 1], {"num_replicas": 2}, "Pass rank"),
        ([1, 1], {"num_replicas": 2, "rank": 2}, "less than"),
    ],
)
def test_bad_input_is_named(lengths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(ml.LengthBatchSampler(lengths, 10, **options))


def test_the_budget_holds_after_rounding():
    lengths = log_normal(3000, 1.0)
    lengths = [min(length, 1000) for length in lengths]
    for batch in ml.LengthBatchSampler(lengths, 1024, multiple_of=64):
        padded, _ = ml.pad_sequences([torch.zeros(lengths[i]) for i in batch], multiple_of=64)
        assert padded.numel() <= 1024


@pytest.mark.every_case
@pytest.mark.parametrize(("cost", "budget"), [(operator.add, 4096), (operator.mul, 400_000)])
def test_several_lengths_share_a_budget(cost, budget):
    lengths = (torch.randn(5000, 2) * 0.6 + 4).exp().long().clamp(1, 600)
    batches = list(ml.LengthBatchSampler(lengths, budget, cost=cost))
    assert sorted(itertools.chain(*batches)) == list(range(5000))
    padded = [len(own) * cost(*lengths[own].amax(0).tolist()) for own in batches]
    assert max(padded) <= budget
    assert cost(*lengths.T).sum() > 0.8 * sum(padded)
    with pytest.raises(ValueError, match="pass cost="):
        ml.LengthBatchSampler(lengths, budget)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.epochs = torch.nn.Parameter(torch.ones(())), [[], []]

    def training_step(self, batch):
        self.epochs[self.current_epoch].append(batch.tolist())
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def in_epoch(epoch):
    sampler = ml.LengthBatchSampler(LENGTHS, 70)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_told", [True, False])
def test_lightning_resumes_with_workers_in_the_right_epoch_or_warns(is_told, tmp_path, recwarn):
    class Loading(Recorder):
        def train_dataloader(self):
            sampler = ml.LengthBatchSampler(LENGTHS, 70)
            if is_told:
                sampler.set_epoch(self.trainer.current_epoch)
            return DataLoader(range(len(LENGTHS)), batch_sampler=sampler, num_workers=1)

    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    first, model = Trainer(max_epochs=1, **options), Loading()
    first.fit(Loading())
    first.save_checkpoint(tmp_path / "first.ckpt")
    Trainer(max_epochs=2, **options).fit(model, ckpt_path=tmp_path / "first.ckpt")
    is_warned = any("told of epoch" in str(own.message) for own in recwarn)
    assert (model.epochs[1] == in_epoch(1), is_warned) == (is_told, not is_told)


@pytest.mark.parametrize("stop", ["within", "after"])
def test_the_transformers_trainer_resumes_where_it_stopped(stop, tmp_path):
    import transformers

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = ml.LengthBatchSampler(LENGTHS, 70, shard=False)
            return self.accelerator.prepare(
                DataLoader(
                    range(len(LENGTHS)),
                    batch_sampler=sampler,
                    collate_fn=lambda own: {"x": torch.tensor(own)},
                )
            )

        def compute_loss(self, model, inputs, **_):
            seen.append(inputs["x"].tolist())
            return model.weight.sum()

    every, seen = [*in_epoch(0), *in_epoch(1), *in_epoch(2)], []
    step = len(in_epoch(0)) + 2 * (stop == "within")
    options = {"use_cpu": True, "num_train_epochs": 3, "save_steps": step, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    Own(torch.nn.Linear(1, 1), arguments).train()
    Own(torch.nn.Linear(1, 1), arguments).train(str(tmp_path / f"checkpoint-{step}"))
    assert seen == every + every[step:]


def under_each_trainer(rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1")
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    def loader():
        return DataLoader(range(len(LENGTHS)), batch_sampler=ml.LengthBatchSampler(LENGTHS, 70))

    plain, by_hand, model = loader(), [], Recorder()
    for epoch in range(2):
        plain.batch_sampler.set_epoch(epoch)
        by_hand.append([batch.tolist() for batch in plain])
    Trainer(
        accelerator="cpu",
        devices=size,
        strategy=DDPStrategy(cluster_environment=StartedRanks()),
        use_distributed_sampler=False,
        max_epochs=2,
        barebones=True,
    ).fit(model, loader())
    prepared = Accelerator(cpu=True).prepare(loader())
    accelerated = [[batch.tolist() for batch in prepared] for _ in range(2)]
    whole = ml.LengthBatchSampler(LENGTHS, 70, shard=False)
    assert len(whole) == size * len(prepared)  # so a schedule made before `prepare` is right
    prepared = Accelerator(cpu=True).prepare(DataLoader(range(len(LENGTHS)), batch_sampler=whole))
    assert [[batch.tolist() for batch in prepared] for _ in range(2)] == accelerated
    whole.set_epoch(1)
    assert [batch.tolist() for batch in prepared] == accelerated[1]
    fresh = ml.LengthBatchSampler(LENGTHS, 70, shard=False)
    other = Accelerator(cpu=True).prepare(DataLoader(range(len(LENGTHS)), batch_sampler=fresh))
    fresh.set_epoch(1)
    assert [batch.tolist() for batch in other] == accelerated[1]
    resumed = skip_first_batches(prepared, 2)
    resumed.set_epoch(1)
    assert [batch.tolist() for batch in resumed] == accelerated[1][2:]
    dispatched = prepare_data_loader(loader(), "cpu", dispatch_batches=True, put_on_device=True)
    if rank == 0:  # the only one that reads
        with pytest.raises(ValueError, match="dispatch_batches"):
            next(iter(dispatched))
    return by_hand, model.epochs, accelerated, len(prepared)


def test_two_ranks_in_a_loop_in_lightning_and_in_accelerate(tmp_path):
    first, second = run_ranks(under_each_trainer, 2, tmp_path)
    for by_hand, lightning, accelerate, length in (first, second):
        assert by_hand == lightning == accelerate
        assert by_hand[0] != by_hand[1]
        assert len(by_hand[0]) == len(by_hand[1]) == length == first[3]
    for own, other in zip(first[0], second[0], strict=True):
        assert sorted(itertools.chain(*own, *other)) == list(range(len(LENGTHS)))


@pytest.mark.every_case
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("dim", "shapes", "padded", "masked"),
    [
        (-1, [(2, 3), (2, 0), (2, 5)], (2, 6), (6,)),
        ((1, 2), [(3, 1, 4), (3, 3, 2)], (3, 4, 4), (4, 4)),
        ((0, 1), [(2, 2, 3), (5, 5, 3)], (6, 6, 3), (6, 6)),
        ((2, 0), [(1, 3, 4), (2, 3, 1)], (2, 3, 4), (2, 4)),
    ],
)
def test_padding_along_any_axes(dim, shapes, padded, masked, side):
    items = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, mask = ml.pad_sequences(items, dim=dim, padding_side=side, multiple_of=2, value=7)
    wanted, included = torch.full((len(items), *padded), 7.0), torch.zeros(len(items), *padded)
    for i, item in enumerate(items):
        place = [
            slice(n) if side == "right" else slice(full - n, None)
            for n, full in zip(item.shape, padded, strict=True)
        ]
        wanted[(i, *place)], included[(i, *place)] = item, 1
    assert_close(x, wanted)
    varying = [axis % len(padded) for axis in (dim if isinstance(dim, tuple) else [dim])]
    assert mask.shape == (len(items), *masked)
    assert_close(mask, included.any([a + 1 for a in range(len(padded)) if a not in varying]))
    assert_close(torch.autograd.grad(x.square().sum(), items), [2 * item for item in items])
