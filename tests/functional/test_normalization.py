"""The norm layers against their torch.nn twins, and synchronised over real processes."""

import copy
import math

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.testing import assert_close

import masked_layers as ml

from ..operations import gradients
from ..ranks import run_ranks


def twins(kind, rank, **options):
    if kind == "Group":
        ours, theirs = ml.MaskedGroupNorm(2, 4, **options), nn.GroupNorm(2, 4, **options)
    else:
        ours = getattr(ml, f"Masked{kind}Norm")(4, **options)
        theirs = getattr(nn, f"{kind}Norm{rank}d")(4, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours.double(), theirs.double()


def padded(x):
    """`x` with NaN before and after it on every spatial axis, and an empty sample."""
    padding = [1, 2] * (x.ndim - 2) + [0, 0, 0, 1]
    wide = nn.functional.pad(x, padding, value=math.nan)
    return wide, ~wide[:, 0].isnan(), (slice(-1), slice(None), *[slice(1, -2)] * (x.ndim - 2))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Batch", {}),
        ("Batch", {"momentum": None, "eps": 0.1}),
        ("Batch", {"affine": False, "track_running_stats": False}),
        ("Group", {}),
        ("Group", {"affine": False}),
        ("Instance", {}),
        ("Instance", {"affine": True, "track_running_stats": True, "momentum": 0.3}),
        ("Instance", {"track_running_stats": True, "momentum": None}),
    ],
    ids=str,
)
def test_matches_its_twin_through_training_and_eval(kind, options, rank):
    ours, theirs = twins(kind, rank, **options)
    for training in (True, True, True, False):
        x = (torch.randn(3, 4, *[3] * rank, dtype=torch.float64) + 2).requires_grad_()
        wide, mask, inside = padded(x)
        result, wanted = ours.train(training)(wide, mask)[inside], theirs.train(training)(x)
        assert_close(result, wanted)
        assert_close(
            gradients(result, x, *ours.parameters()), gradients(wanted, x, *theirs.parameters())
        )
        assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


def test_batch_norm_without_spatial_axes():
    ours, theirs = twins("Batch", 1)
    x, mask = torch.randn(6, 4, dtype=torch.float64), torch.arange(6) % 3 > 0
    assert_close(ours(x, mask)[mask], theirs(x[mask]))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [ml.MaskedBatchNorm, ml.MaskedInstanceNorm])
@pytest.mark.parametrize("included", [0, 1])
def test_too_few_entries_leave_the_statistics_alone(kind, included):
    layer = kind(4, track_running_stats=True)
    layer(torch.randn(2, 4, 5) + 3, torch.ones(2, 5))
    before = copy.deepcopy(layer.state_dict())
    assert not layer(torch.randn(2, 4, 5), ml.lengths_to_mask([included, 0], 5)).any()
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.heavy
def test_running_statistics_are_updated_when_compiled():
    ours, theirs = twins("Batch", 1, momentum=None)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (3, 5):
        x = torch.randn(2, 4, length, dtype=torch.float64)
        compiled(*padded(x)[:2]), theirs(x)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert not ours.running_mean.requires_grad


def test_loads_a_state_dict_from_before_batches_were_counted():
    state = {key: value + 1 for key, value in nn.BatchNorm1d(4).state_dict().items()}
    del state["num_batches_tracked"]
    layer = ml.MaskedBatchNorm(4)
    layer.load_state_dict(state)
    assert layer.running_var.tolist() == [2] * 4


def test_no_bias_and_reset():
    layer = ml.MaskedBatchNorm(4, bias=False)
    fresh = copy.deepcopy(layer.state_dict())
    assert "bias" not in fresh
    layer(torch.randn(3, 4), torch.ones(3))
    nn.init.normal_(layer.weight)
    layer.reset_parameters()
    assert_close(layer.state_dict(), fresh)


def test_torchs_sync_conversion_passes_it_by():
    assert isinstance(
        nn.SyncBatchNorm.convert_sync_batchnorm(ml.MaskedBatchNorm(4)), ml.MaskedBatchNorm
    )


def test_channels_last_input_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="movedim"):
        ml.MaskedBatchNorm(4)(torch.ones(2, 5, 4), torch.ones(2, 5))


def sync_data():
    torch.manual_seed(0)
    x, from_above = torch.randn(2, 3, 2, 4, 5, dtype=torch.float64)
    return x + 100, ml.lengths_to_mask([[5, 4], [0, 0], [1, 0]]), from_above


def sync_rank(rank, size):
    x, mask, from_above = (tensor[rank] for tensor in sync_data())
    layer = ml.MaskedBatchNorm(4, sync=True).double()
    x = x.masked_fill(~mask[:, None], math.nan).requires_grad_()
    result = layer(x, mask)
    result.backward(from_above)
    synced = result.detach(), x.grad, layer.weight.grad, copy.deepcopy(layer.state_dict())

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, mask)
    assert_close((compiled, *torch.autograd.grad(compiled, x, from_above)), (result, x.grad))

    pair = torch.distributed.new_group([0, 1])
    if rank < 2:
        layer = ml.MaskedBatchNorm(4, momentum=1, sync=True, process_group=pair).double()
        layer(x, mask)
    return synced, layer.running_mean


@pytest.mark.heavy
def test_sync_weighs_ranks_by_count_with_an_empty_rank(tmp_path):
    ranks, in_pair = zip(*run_ranks(sync_rank, 3, tmp_path), strict=True)
    x, mask, from_above = sync_data()
    twin, packed = nn.BatchNorm1d(4).double(), x.mT[mask].requires_grad_()
    wanted = twin(packed)
    wanted.backward(from_above.mT[mask])
    results, grads, weight_grads, states = zip(*ranks, strict=True)
    assert_close(torch.stack(results).mT[mask], wanted)
    assert_close(torch.stack(grads).mT[mask], packed.grad)
    assert not torch.stack(grads).mT[~mask].any()
    assert_close(sum(weight_grads), twin.weight.grad)
    assert_close(list(states), [twin.state_dict()] * 3)
    assert_close(in_pair[1], x[0].mT[mask[0]].mean(0))


@pytest.mark.parametrize("kind", ["Batch", "Instance", "Group"])
def test_a_mask_of_the_full_shape_gives_each_channel_its_own_positions(kind, backend):
    layer = twins(kind, 1)[0]
    mask = torch.rand(3, 4, 9) > 0.3
    x = torch.randn(3, 4, 9, dtype=torch.float64).masked_fill(~mask, math.nan).requires_grad_()
    rows, channels = torch.meshgrid(torch.arange(3), torch.arange(4), indexing="ij")
    slices = {"Batch": channels, "Instance": 4 * rows + channels, "Group": 4 * rows + channels // 2}
    wanted = torch.zeros_like(x)
    for number in slices[kind].unique():
        own = mask & (slices[kind] == number)[..., None]
        wanted[own] = nn.functional.layer_norm(x[own], [int(own.sum())])
    if layer.affine:
        wanted = (wanted * layer.weight[:, None] + layer.bias[:, None]) * mask
    result = layer(x, mask)
    assert_close((result, gradients(result, x)), (wanted, gradients(wanted, x)))


class WithNorms(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.norms = transformers.BertModel(config), new_norms()
        self.post_init()


def new_norms():
    tracking = ml.MaskedInstanceNorm(4, affine=True, track_running_stats=True)
    return nn.ModuleList([ml.MaskedBatchNorm(4), ml.MaskedGroupNorm(2, 4), tracking])


def test_from_pretrained_initialises_new_norms_and_keeps_stored_ones(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 5}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    # Fresh memory is often 0, which would pass for a bias.
    monkeypatch.setattr(
        torch, "empty_like", lambda like, **options: torch.full_like(like, 7, **options)
    )
    model = WithNorms.from_pretrained(tmp_path / "base")
    assert_close(model.norms.state_dict(), new_norms().state_dict())
    for tensor in model.norms.state_dict().values():
        tensor.add_(2)
    model.save_pretrained(tmp_path / "tuned")
    assert_close(WithNorms.from_pretrained(tmp_path / "tuned").state_dict(), model.state_dict())


class TakesPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = ml.MaskedSequential(nn.BatchNorm1d(4))

    def forward(self, batch):
        return self.block(batch["x"], batch["mask"])


def test_torchs_batch_norm_in_a_masked_sequential_serves_the_tools_that_look_for_it():
    model, mask = TakesPairs(), ml.lengths_to_mask([5, 2])
    batches = [
        {"x": ml.fill_padding(torch.randn(2, 5, 4) + 3, mask, math.nan).mT, "mask": mask}
        for _ in "ab"
    ]
    torch.optim.swa_utils.update_bn(batches, model)
    means = [batch["x"].mT[mask].mean(0) for batch in batches]
    assert_close(model.block[0].running_mean, sum(means) / 2)
    for train_bn in (True, False):
        BaseFinetuning.freeze(model, train_bn=train_bn)
        assert model.block[0].weight.requires_grad == train_bn
    model(batches[0])
    assert_close(model.block[0].running_mean, sum(means) / 2)  # frozen
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_close(synced(batches[0])[0].mT[mask].mean(0), torch.zeros(4))


def fsdp_rank(rank, size):
    model = nn.ModuleList([ml.MaskedBatchNorm(4), TakesPairs()])
    model.forward = lambda x, mask: model[0](x, mask) + model[1]({"x": x, "mask": mask})[0]
    precision = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.float32)
    wrapped = FullyShardedDataParallel(
        model, mixed_precision=precision, device_id=torch.device("cpu")
    )
    wrapped(torch.full((2, 4, 5), 3.0), ml.lengths_to_mask([5, 2]))
    return model[0].running_mean


def test_fsdp_keeps_float32_statistics_when_asked_to(tmp_path):
    assert_close(run_ranks(fsdp_rank, 1, tmp_path), [torch.full((4,), 0.3)])
