"""Models that talk to other ranks, whose batches differ. No rank may hang."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close

import masked_layers as ml

from ..as_alone import route_of
from ..losses.test_averaging import FSDP_RUNS_ON_CPU
from ..ranks import run_ranks

X = {"mask": {"x": 1}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        y = self.mix(x.mT).mT.tanh()
        return x + (y.flip(1) if x.shape[1] > 6 else y)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.last(self.blocks(self.first(x)).mean(1))


# For each step, the lengths on each rank. Those on both sides of 6 need the loop.
STEPS = [([5, 2, 3], [4]), ([5, 2], [9, 3]), ([0, 0], [3, 3]), ([8, 2, 9], [4, 1])]


def padded(samples):
    x, mask = ml.pad_sequences(samples)
    return nn.functional.pad(x, (0, 0, 0, 1)), nn.functional.pad(mask, (0, 1))


def sharded(stock, size, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = copy.deepcopy(stock), init_device_mesh("cpu", [size])
    for part in (model.first, *model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def sharded_rank(rank, size):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    torch.manual_seed(0)
    stock, taken = Stack(), []
    x, mask = padded([torch.randn(n, 4) for n in STEPS[0][rank]])
    for refused in (
        ml.masked_vmap(sharded(stock, size), X),
        ml.mask_model(sharded(stock, size), X, alone=True),
    ):
        with pytest.raises(RuntimeError, match="layers are sharded"):
            refused(x, mask=mask)
    for options, slack in (({}, 1e-5), ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, 0.1)):
        model = ml.mask_model(sharded(stock, size, **options), X)
        torch.manual_seed(1)
        for lengths in STEPS:
            batches = [[torch.randn(n, 4) for n in own] for own in lengths]
            model.zero_grad(), stock.zero_grad()
            (sum(stock(x[None]).sum() for own in batches for x in own if len(x)) / size).backward()
            x, mask = padded(batches[rank])
            model(x, mask=mask).sum().backward()
            found = [own.grad.full_tensor() for own in model.parameters()]
            assert_close(found, [own.grad for own in stock.parameters()], rtol=slack, atol=slack)
            taken.append(route_of(model))
    return taken


@pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="this torch shards on accelerators only")
def test_sharded_layers_stay_in_step_whichever_route_each_rank_takes(tmp_path):
    wanted = [["graph", "graph", "graph", "loop"] * 2, ["graph", "loop", "graph", "graph"] * 2]
    found = run_ranks(sharded_rank, 2, tmp_path)
    assert [own[:3] for own in found] == [own[:3] for own in wanted]
    assert found[0] == wanted[0]


class Synced(nn.Module):
    def __init__(self, is_stepping):
        super().__init__()
        self.norm, self.is_stepping = nn.SyncBatchNorm(4), is_stepping

    def forward(self, x):
        y = self.norm(x.mT).mT
        return torch.stack(y.unbind(1), 1) if self.is_stepping else y


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        h = self.layer(x)
        dist.all_reduce(count := torch.tensor(float(x.shape[0] * x.shape[1])))
        z = h.mean(1)
        dist.all_gather(others := [torch.empty_like(z) for _ in range(2)], z.detach())
        return h.square().sum() / count + (z @ torch.cat(others).T).logsumexp(1).mean()


def talking_rank(rank, size):
    torch.manual_seed(0)
    taken, batches = [], [[torch.randn(n, 4) for n in own] for own in ([5, 2], [4, 4])]
    every, (x, mask) = torch.cat([*batches[0], *batches[1]]), ml.pad_sequences(batches[rank])
    for rows in (slice(None), slice(rank + 1)):  # one rank may have a single whole sample
        kept = [
            x for number, own in enumerate(batches) for x in own[: number + 1 if rows.stop else 2]
        ]
        twin, model = nn.BatchNorm1d(4), ml.mask_model(Synced(is_stepping=rank == 1), X)
        wanted = twin(torch.cat(kept)).split([len(torch.cat(kept)) - 8, 8])[rank]
        assert_close(model(x[rows], mask=mask[rows])[mask[rows]], wanted)
        assert_close(model.norm.state_dict(), twin.state_dict())
        taken.append(route_of(model))
    model = ml.mask_model(Counted(), X)
    means = [torch.stack([model.layer(x).mean(0) for x in own]) for own in batches]
    wanted = model.layer(torch.cat(batches[rank])).square().sum() / len(every)
    wanted = wanted + (means[rank] @ torch.cat(means).detach().T).logsumexp(1).mean()
    pairs = [(y, torch.autograd.grad(y, model.layer.weight)) for y in (model(x, mask=mask), wanted)]
    assert_close(*pairs)
    return [*taken, route_of(model)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its collectives pass a mode unseen")
def test_sync_batch_norm_and_the_collectives_of_a_loss_run_once_for_the_batch(tmp_path):
    assert run_ranks(talking_rank, 2, tmp_path) == [["graph"] * 3, ["loop", "loop", "graph"]]
