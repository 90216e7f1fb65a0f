"""LengthBatchSampler, alone and under real trainers, and padding along any axes."""

import itertools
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


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.epochs = torch.nn.Parameter(torch.ones(())), [[], []]

    def training_step(self, batch):
        self.epochs[self.current_epoch].append(batch.tolist())
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def under_each_trainer(rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1")
    from accelerate import Accelerator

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
