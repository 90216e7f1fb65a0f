"""Rule 7 of docs/rules.md, over every operation: the whole torch stack works."""

import pickle

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import masked_layers as ml

from .operations import MASK, OPERATIONS, batch, expected, gradients
from .test_rules import is_differentiable, over, track, with_and_without_weights

OTHER_MASK = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 0, 0, 0]], dtype=torch.bool)


def has_static_shape(operation):
    """`repad` has one too, but this suite feeds it from `unpad`. It has tests of its own."""
    return operation.name not in ("unpad", "repad")


def given(*inputs):
    return tuple(tensor for tensor in inputs if tensor is not None)


@with_and_without_weights(is_differentiable)
@pytest.mark.parametrize("options", [{}, {"mask": MASK[:3], "garbage": 9.0}], ids=["nan", "finite"])
def test_double_backward(operation, weighted, options, backend, device):
    def second_order(function):
        x, mask, weights = batch(device, weighted=weighted, **options)
        inputs = given(*track(x, weights))
        result = function(x, mask, weights)
        squares = result[result.isfinite()].square().sum()
        grads = torch.autograd.grad(squares, inputs, create_graph=True)
        return gradients(torch.cat([grad.flatten() for grad in grads]), *inputs)

    wanted = second_order(lambda *inputs: expected(operation, *inputs))
    assert_close(second_order(operation.build(device)), wanted)


@over(is_differentiable)
def test_batched_backward(operation, backend, device):
    x, mask, _ = batch(device)
    bound = operation.build(device)

    def jacobian(function, **options):
        return torch.autograd.functional.jacobian(
            lambda x: function(x, mask).flatten()[:6], x, **options
        )

    assert_close(jacobian(bound, vectorize=True), jacobian(lambda *a: expected(operation, *a)))


@over(is_differentiable)
def test_grad_and_jvp(operation, device):
    x, mask, _ = batch(device)
    bound, direction = operation.build(device), torch.randn_like(x)

    def scalar(function):
        def apply(x):
            result = function(x, mask)
            return result.where(result.isfinite(), 0).sin().sum()

        return apply

    wanted = torch.autograd.functional.jacobian(scalar(lambda *a: expected(operation, *a)), x)
    slope = (wanted * direction).sum()
    direction[~mask] = torch.nan
    assert_close(torch.func.grad(scalar(bound))(x), wanted)
    assert_close(torch.func.jvp(scalar(bound), (x,), (direction,))[1], slope)
    with forward_ad.dual_level():
        dual = scalar(bound)(forward_ad.make_dual(x, direction))
        assert_close(forward_ad.unpack_dual(dual).tangent, slope)


@with_and_without_weights(has_static_shape)
def test_vmap(operation, weighted, device):
    cases = [given(*batch(device, weighted=weighted, mask=m)) for m in (MASK, MASK.flip(0, 1))]
    stacked = [torch.stack(tensors) for tensors in zip(*cases, strict=True)]
    wanted = torch.stack([expected(operation, *case) for case in cases])
    assert_close(torch.vmap(operation.build(device))(*stacked), wanted)


@over(has_static_shape)
@pytest.mark.slow(cases=4)
@pytest.mark.heavy
def test_compiles_whole_and_once_for_all_shapes(operation, device):
    torch.compiler.reset()
    compiled = torch.compile(
        operation.build(device), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for stance, mask in (("default", MASK), ("fail_on_recompile", OTHER_MASK)):
        x, mask, weights = batch(device, weighted=operation.weighted, mask=mask)
        track(x, weights)
        with torch.compiler.set_stance(stance):
            result = compiled(x, mask, weights)
        wanted = expected(operation, x, mask, weights)
        assert_close(result, wanted)
        if is_differentiable(operation):
            assert_close(gradients(result, x, weights), gradients(wanted, x, weights))


@pytest.mark.parametrize(
    "names",
    [
        ("masked_mean",),
        pytest.param(
            ("masked_amax", "masked_std", "masked_softmax", "masked_cross_entropy"),
            marks=pytest.mark.full,
        ),
    ],
)
@pytest.mark.heavy
def test_inductor_keeps_the_rules(names, device):
    operations = [operation for operation in OPERATIONS if operation.name in names]
    modules = [operation.build(device) for operation in operations]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, mask: torch.cat([module(x, mask).flatten() for module in modules]),
        fullgraph=True,
        dynamic=True,
    )
    x, mask, _ = batch(device)
    result = compiled(x.requires_grad_(), mask)
    wanted = torch.cat([expected(operation, x, mask).flatten() for operation in operations])
    assert_close(result, wanted)
    assert_close(gradients(result, x), gradients(wanted, x))


@over(has_static_shape)
@pytest.mark.slow(cases=2)
@pytest.mark.xdist_group("onnx")
@pytest.mark.heavy
def test_export_and_onnx_with_dynamic_batch_and_length(operation):
    inputs = given(*batch(dtype=torch.float32, weighted=operation.weighted))
    axes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * len(inputs)
    bound = operation.build(dtype=torch.float32).eval()
    program = torch.export.export(bound, inputs, dynamic_shapes=axes, strict=False)
    other = given(*batch(dtype=torch.float32, weighted=operation.weighted, mask=OTHER_MASK))
    wanted = expected(operation, *other)
    assert_close(program.module()(*other).to(wanted.dtype), wanted, rtol=1e-5, atol=1e-5)

    fitted = ("structure.superpose", "structure.rmsd", "structure.fape")
    if torch.__version__ < "2.7" and operation.name in fitted:
        pytest.skip("onnxruntime rejects what torch 2.6 makes of it")
    model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), other, strict=True)}
    result = torch.from_numpy(session.run(None, feed)[0])
    assert_close(result.to(wanted.dtype), wanted, rtol=1e-5, atol=1e-5)


@with_and_without_weights(has_static_shape)
def test_the_meta_device_so_nothing_reads_a_value(operation, weighted):
    x, mask, weights = batch("meta", weighted=weighted)
    result = operation.build("meta")(x.requires_grad_(), mask.long(), weights)
    wanted = expected(operation, *batch(weighted=weighted))
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    if is_differentiable(operation):
        assert torch.autograd.grad(result.sum(), x)[0].shape == x.shape


@over(lambda operation: has_static_shape(operation) and "linear" not in operation.name)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_cuda_never_waits(operation, backend, device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    bound = operation.build(device)
    x, mask, weights = batch(device, weighted=operation.weighted)
    try:
        torch.cuda.set_sync_debug_mode("error")
        result = bound(x.requires_grad_(), mask.float(), weights)
        if is_differentiable(operation):
            result.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(result, expected(operation, x, mask, weights))


@over(lambda operation: operation.layer)
def test_layers_pickle(operation):
    bound = operation.build()
    bound.layer = pickle.loads(pickle.dumps(bound.layer))
    assert_close(bound(*batch()), expected(operation, *batch()))
    assert repr(bound.layer) == repr(operation.layer())


@over(is_differentiable)
def test_activation_checkpointing_and_inference_mode(operation, backend, device):
    bound = operation.build(device)
    x, mask, _ = batch(device)
    with torch.inference_mode():
        assert_close(bound(x.clone(), mask.clone()), expected(operation, x, mask))
    result = checkpoint(bound, x.requires_grad_(), mask, use_reentrant=False)
    assert_close(gradients(result, x), gradients(expected(operation, x, mask), x))


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv1d(4, 6, 3, padding=1)
        norms = [ml.MaskedBatchNorm(6), ml.MaskedGroupNorm(2, 6), ml.MaskedInstanceNorm(6)]
        pools = [
            ml.MaskedPool(["mean", "max", "std", "last"]),
            ml.MaskedAttentionPool(6, 2, std=True),
        ]
        self.norms, self.pools = torch.nn.ModuleList(norms), torch.nn.ModuleList(pools)

    def forward(self, x, mask):
        hidden = self.convolution(ml.fill_padding(x, mask).transpose(1, 2))
        for norm in self.norms:
            hidden = norm(hidden, mask).tanh()
        return torch.cat([pool(hidden.transpose(1, 2), mask) for pool in self.pools], -1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.xdist_group("onnx")
@pytest.mark.heavy
def test_a_whole_model_in_onnxruntime_on_another_mask(dynamo, tmp_path):
    model, file = Encoder(), str(tmp_path / "model.onnx")
    inputs = batch(dtype=torch.float32)[:2]
    model(*inputs)  # gives batch norm statistics of its own
    if dynamo:
        axes = {"dynamic_shapes": [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2}
    else:
        axes = {"dynamic_axes": {name: {0: "batch", 1: "length"} for name in ("x", "mask")}}
    torch.onnx.export(model.eval(), inputs, file, input_names=["x", "mask"], dynamo=dynamo, **axes)
    x, mask, _ = batch(dtype=torch.float32, mask=OTHER_MASK)
    (result,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy(), "mask": mask.numpy()})
    assert_close(torch.from_numpy(result), model(x, mask))


@over(lambda operation: operation.name.startswith(("masked_pool", "masked_cumsum")))
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_pooling_and_scans_in_the_torchscript_exporter(operation, tmp_path):
    file, axes = str(tmp_path / "model.onnx"), {n: {0: "batch", 1: "length"} for n in ("x", "mask")}
    bound, inputs = operation.build(dtype=torch.float32), batch(dtype=torch.float32)[:2]
    torch.onnx.export(bound, inputs, file, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    x, mask, _ = batch(dtype=torch.float32, mask=OTHER_MASK.repeat(1, 5))
    (result,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy(), "mask": mask.numpy()})
    assert_close(torch.from_numpy(result), expected(operation, x, mask).float())
