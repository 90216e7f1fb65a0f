"""Whole models on the device that --device names, against each sample without its padding."""

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml

from ..architectures import ARCHITECTURES
from ..one_by_one import packing

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:transformers", "ignore::UserWarning:torch"
)


@pytest.mark.parametrize("name", ["bert", "llama", "wav2vec2"])
@pytest.mark.parametrize(
    "way",
    ["padded", "packed", "tracked", "skipping", pytest.param("compiled", marks=pytest.mark.full)],
)
def test_outputs_and_gradients(name, way, device):
    own = ARCHITECTURES[name]
    model, (x, mask) = own.build().to(device), [part.to(device) for part in own.batch()]
    model.config.use_cache = False

    def with_gradients(outputs):
        loss = sum(y.sin().mean() for y in outputs)
        return outputs, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    wanted = with_gradients(
        [model(row[None, :n])[0][0] for row, n in zip(x, own.lengths, strict=True)]
    )
    if way in ("tracked", "skipping"):
        ml.mask_model(model, "attention_mask", if_unsure="raise", skip_padding=way == "skipping")
        y = model(**own.inputs(x, mask))[0]
    else:
        batched = ml.masked_vmap(model, {"attention_mask": {own.input: 1}}, fullgraph=True)
        if way == "compiled":
            batched = torch.compile(batched.capture(**own.inputs(x, mask)), fullgraph=True)
        with packing("rows" if way == "packed" else None):
            y = batched(**own.inputs(x, mask))[0][0]
    found = with_gradients([row[: len(alone)] for row, alone in zip(y, wanted[0], strict=True)])
    if device.type == "cuda":  # cuDNN convolves in TF32 by default, which keeps ten bits
        for ours, theirs in zip(found, wanted, strict=True):
            ours, theirs = (torch.cat([x.flatten() for x in own]) for own in (ours, theirs))
            assert (ours - theirs).norm() <= 2**-6 * theirs.norm()
    else:
        assert_close(found, wanted, rtol=1e-3, atol=1e-4)
