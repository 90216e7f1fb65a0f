"""Rules 1 to 6 and 8 of docs/rules.md, over every operation. Rule 7 has a file of its own."""

import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import masked_layers as ml

from .operations import MASK, OPERATIONS, TESTED_ELSEWHERE, batch, expected, gradients


def over(keep=lambda operation: True):
    chosen = [operation for operation in OPERATIONS if keep(operation)]
    return pytest.mark.parametrize("operation", chosen, ids=lambda operation: operation.name)


def with_and_without_weights(keep=lambda operation: True):
    cases = [
        pytest.param(operation, weighted, id=operation.name + "-weighted" * weighted)
        for operation in filter(keep, OPERATIONS)
        for weighted in {False, operation.weighted}
    ]
    return pytest.mark.parametrize(("operation", "weighted"), cases)


def is_differentiable(operation):
    return operation.result != "index"


def takes_no_labels(operation):
    """The suite makes labels from x and the mask. test_losses.py gives those losses bad ones."""
    return operation.name not in ("masked_cross_entropy", "masked_linear_cross_entropy")


def has_matmul(operation):
    """A matrix product rounds in half precision, and follows autocast, as torch's does."""
    return "attention" in operation.name.lower() or "linear" in operation.name


def has_kernel(operation):
    """Packing stays with torch."""
    return operation.name not in ("unpad", "repad")


def track(*tensors):
    return [None if tensor is None else tensor.requires_grad_() for tensor in tensors]


def result_dtype(operation, dtype):
    if operation.result == "index" or (operation.result == "sum" and not dtype.is_floating_point):
        return torch.int64
    if operation.result == "loss":
        return torch.float64 if dtype == torch.float64 else torch.float32
    return dtype if dtype.is_floating_point or operation.result == "same" else torch.float32


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float64], ids=str)
def dtype(request):
    return request.param


def check(operation, dtype):
    """Compares results or gradients in `dtype` with the oracle's, which took the same inputs.

    test_5_narrow_floats_are_rounded_once holds results to half a unit in the last place.
    """
    units = {
        torch.float64: 1e5,
        torch.float32: 64,
        torch.bfloat16: 8 if has_matmul(operation) else 2,
    }
    slack = units[dtype] * torch.finfo(dtype).eps

    def close(found, wanted):
        for ours, true in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
            scale = max([1e-3, *true[true.isfinite()].detach().abs().tolist()])
            assert_close(
                ours.to(true.dtype), true, rtol=0, atol=slack * scale * true.is_floating_point()
            )

    return close


def test_every_export_is_in_the_suite():
    covered = {operation.name.partition(":")[0] for operation in OPERATIONS}
    exports = {*ml.__all__, *(f"structure.{name}" for name in ml.structure.__all__)}
    assert covered | set(TESTED_ELSEWHERE) == exports - {"structure"}
    for name, file in TESTED_ELSEWHERE.items():
        (path,) = Path(__file__).parent.rglob(file)
        assert name in path.read_text(encoding="utf-8")


@pytest.mark.every_case
@with_and_without_weights()
def test_equals_torch_on_the_unpadded_data(operation, weighted, dtype, backend, device):
    bound, twin, close = (
        operation.build(device, dtype),
        operation.build(device),
        check(operation, dtype),
    )
    x, mask, weights = batch(device, dtype, weighted)
    track(x, weights)
    wanted = expected(operation, x, mask, weights, twin)
    for _ in range(2):  # the second call finds its plans in the cache
        result = bound(x, mask, weights)
        close(result, wanted)
        if is_differentiable(operation):
            close(
                gradients(result, x, weights, *bound.parameters()),
                gradients(wanted, x, weights, *twin.parameters(), retain_graph=True),
            )
    with torch.no_grad(), backend.alone() if has_kernel(operation) else nullcontext():
        close(bound(x, mask, weights), wanted)


@with_and_without_weights(lambda operation: operation.name != "repad")
def test_1_none_includes_everything(operation, weighted, dtype, backend, device):
    x, mask, weights = batch(device, dtype, weighted, mask=MASK[[4, 4]])
    before, wanted = x.clone(), expected(operation, x.requires_grad_(), mask, weights)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            result = operation.build(device, dtype)(x, None, weights)
        check(operation, dtype)(result, wanted)
    if is_differentiable(operation):
        check(operation, dtype)(gradients(result, x), gradients(wanted, x))
    result.detach().zero_()
    assert torch.equal(x, before)


@over()
@pytest.mark.parametrize("rows", [[0, 1, 2], [4]], ids=["no_empty_row", "everything_included"])
def test_with_finite_padding_and_no_empty_row(operation, rows, dtype, backend, device):
    bound = operation.build(device, dtype)
    x, mask, _ = batch(device, dtype, mask=MASK[rows], garbage=50.0)
    result, wanted = bound(x.requires_grad_(), mask), expected(operation, x, mask)
    check(operation, dtype)(result, wanted)
    if is_differentiable(operation):
        check(operation, dtype)(gradients(result, x), gradients(wanted, x))
        bound(x, mask).backward(torch.full_like(result, math.nan))
        assert not x.grad[~mask].any()


@over(lambda operation: operation.weighted)
def test_constant_weights_give_the_same_gradient(operation, dtype, backend, device):
    x, mask, weights = batch(device, dtype, weighted=True)
    track(x)
    result = operation.build(device, dtype)(x, mask, weights)
    check(operation, dtype)(
        gradients(result, x), gradients(expected(operation, x, mask, weights), x)
    )


@over()
@pytest.mark.parametrize("kind", [torch.uint8, torch.int64, torch.float32, torch.bfloat16], ids=str)
def test_1_a_mask_may_have_any_dtype(operation, kind, dtype, backend, device):
    x, mask, _ = batch(device, dtype)
    result = operation.build(device, dtype)(x, mask.to(kind))
    check(operation, dtype)(result, expected(operation, x, mask))


@over()
@pytest.mark.parametrize("byte", [2, 255])
def test_1_any_byte_but_zero_is_true(operation, byte, dtype, backend, device):
    """Pillow makes such masks from 1-bit images."""
    x, mask, _ = batch(device, dtype)
    result = operation.build(device, dtype)(
        x.requires_grad_(), (mask.byte() * byte).view(torch.bool)
    )
    wanted = expected(operation, x, mask)
    check(operation, dtype)(result, wanted)
    if is_differentiable(operation):
        check(operation, dtype)(gradients(result, x), gradients(wanted, x))


@over(lambda operation: operation.name != "tensor_utils")
@pytest.mark.parametrize(
    ("mask", "fix"),
    [
        (MASK * 0.5, "weights="),
        (torch.where(MASK, 0.0, -math.inf), "mask == 0"),
        (MASK * 2, "documents.*mask != pad_id"),
        (torch.where(MASK, 1.0, math.nan), "only 0 and 1"),
    ],
    ids=["fraction", "additive", "ids", "nan"],
)
def test_1_other_mask_values_are_refused(operation, mask, fix, backend, on_the_cpu):
    bound, x = operation.build(dtype=torch.float32), batch(dtype=torch.float32)[0]
    bound(x, MASK.to(mask.dtype))  # so that the next call finds a plan in the cache
    with pytest.raises(ValueError, match=fix):
        bound(x, mask)


@over(lambda operation: operation.weighted)
def test_1_negative_weights_are_refused(operation, backend, on_the_cpu):
    x, mask, weights = batch(weighted=True)
    with pytest.raises(ValueError, match="weights must be non-negative"):
        operation.build()(x, mask, -weights)


@over(lambda operation: operation.name != "repad")
def test_2_a_mask_axis_may_have_size_one(operation, dtype, backend, device):
    x, mask, _ = batch(device, dtype, garbage=None)
    for thin in (mask[2:3], mask[:, 1:2]):
        check(operation, dtype)(
            operation.build(device, dtype)(x, thin), expected(operation, x, thin.expand_as(mask))
        )


@over(takes_no_labels)
def test_2_8_a_mask_that_does_not_line_up_is_refused_with_the_shapes(operation, device):
    x, mask, _ = batch(device)
    with pytest.raises(ValueError, match=r"mask.*\[7, (1, )?6"):
        operation.build(device)(x, mask.T)
    with pytest.raises(ValueError, match=r"mask.*\[6, (1, )?7"):
        operation.build(device)(x[:1], mask)  # x is never enlarged


@with_and_without_weights()
@pytest.mark.parametrize("garbage", [math.nan, math.inf, -math.inf, -3e38])
def test_3_excluded_entries_are_inert(operation, weighted, garbage, dtype, backend, device):
    def run(garbage):
        bound = operation.build(device, dtype)
        x, mask, weights = batch(device, dtype, weighted=weighted, garbage=garbage)
        track(x, weights)
        result = bound(x, mask, weights)
        if not is_differentiable(operation):
            return [result]
        grads = gradients(result, x, weights, *bound.parameters())
        assert not any(grad[~mask].any() for grad in grads[: 1 + weighted])
        return [result, *grads]

    assert_close(run(garbage), run(0.0), rtol=0, atol=0)


def is_a_weighted_mean(operation):
    sums = "sum" in operation.name.lower() or operation.name == "masked_huber_loss"
    return operation.weighted and not sums


@over(lambda operation: is_a_weighted_mean(operation) and not operation.per_position)
def test_4_without_weight_even_an_included_nan_gives_zero(operation, dtype, backend, device):
    x, mask, weights = batch(device, dtype, weighted=True)
    x[0, 1] = math.nan
    assert not operation.build(device, dtype)(x, mask, weights * 0).any()


@over(lambda operation: is_a_weighted_mean(operation) and operation.name != "Tally")
@pytest.mark.parametrize("size", [1e-40, 2e38])
def test_5_weights_may_have_any_size(operation, size, backend, device):
    """A tally holds a sum, whose true value would not fit."""
    x, mask, weights = batch(device, torch.float32, weighted=True)
    weights = weights * size
    result = operation.build(device, torch.float32)(x.requires_grad_(), mask, weights)
    wanted = expected(operation, x, mask, weights).float()
    assert_close(
        (result, gradients(result, x)), (wanted, gradients(wanted, x)), rtol=1e-4, atol=1e-5
    )


@over(is_differentiable)
def test_3_excluded_gradients_stay_zero_when_nan_comes_from_above(
    operation, dtype, backend, device
):
    x, mask, _ = batch(device, dtype)
    result = operation.build(device, dtype)(x.requires_grad_(), mask)
    result.backward(torch.full_like(result, math.nan))
    assert not x.grad[~mask].any()


@over(lambda operation: operation.per_position)
def test_3_gradients_from_excluded_outputs_go_nowhere(operation, dtype, backend, device):
    x, mask, _ = batch(device, dtype)
    bound = operation.build(device, dtype)
    result = bound(x.requires_grad_(), mask)
    from_above = torch.zeros_like(result).masked_fill(~mask[..., None], math.nan)
    grads = torch.autograd.grad(result, [x, *bound.parameters()], from_above)
    assert not any(grad.any() for grad in grads)


@over(is_differentiable)
def test_3_an_included_nan_stays_visible(operation, dtype, backend, device):
    x, mask, _ = batch(device, dtype)
    x[0, 0] = x[0, 3] = math.nan
    result = operation.build(device, dtype)(x, mask)
    assert result.isnan().any()
    if operation.per_position:
        assert (result[~mask] == operation.empty).all()


@over(lambda operation: operation.result != "index")
def test_3_more_padding_on_either_side_changes_nothing(operation, dtype, backend, device):
    x, mask, _ = batch(device, dtype)
    bound = operation.build(device, dtype)
    wider = torch.nn.functional.pad(x, (0, 0, 3, 2), value=math.nan)
    result = bound(wider, torch.nn.functional.pad(mask, (3, 2)))
    keeps_length = operation.per_position or operation.name == "fill_forward"
    check(operation, dtype)(
        result[:, 3:-2] if keeps_length else result, expected(operation, x, mask)
    )


@with_and_without_weights()
@pytest.mark.parametrize("shape", [(3, 5), (3, 0), (0, 5)], ids=["masked", "no_length", "no_rows"])
def test_4_nothing_included_is_a_normal_case(operation, weighted, shape, dtype, backend, device):
    bound = operation.build(device, dtype)
    x, mask, weights = batch(
        device, dtype, weighted=weighted, mask=torch.zeros(shape, dtype=torch.bool)
    )
    track(x, weights)
    result = bound(x, mask, weights)
    assert (result == operation.empty).all()
    if is_differentiable(operation):
        inputs = [tensor for tensor in (x, weights, *bound.parameters()) if tensor is not None]
        grads = torch.autograd.grad(result, inputs, torch.ones_like(result))
        assert not any(grad.any() for grad in grads)


@with_and_without_weights()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_5_narrow_floats_are_rounded_once(operation, weighted, dtype, backend, device):
    x, mask, weights = batch(device, dtype, weighted)
    result = operation.build(device, dtype)(x, mask, weights)
    assert result.dtype == result_dtype(operation, dtype)
    rtol, atol = torch.finfo(torch.float32 if operation.result == "loss" else dtype).eps / 2, 2e-6
    if has_matmul(operation):
        rtol = atol = 4 * torch.finfo(dtype).eps
    wanted = expected(operation, x, mask, weights)
    assert_close(result.to(wanted.dtype), wanted, rtol=rtol, atol=atol)


@over()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_5_autocast_changes_no_dtype(operation, dtype, backend, device):
    x, mask, _ = batch(device, dtype)
    bound = operation.build(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        result = bound(x, mask)
    assert result.dtype == result_dtype(operation, dtype)
    if not has_matmul(operation):
        assert torch.equal(result, bound(x, mask))


@over(lambda operation: "frames" not in operation.name)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool], ids=str)
def test_5_integers_and_bools_work(operation, dtype, device):
    """These would give frames that the oracle lacks. test_structure.py has them."""
    x, mask, _ = batch(device, garbage=None)
    x = x > 0 if dtype == torch.bool else (x * 3).round().to(dtype)
    result = operation.build(device, torch.float32)(x, mask)
    assert result.dtype == result_dtype(operation, dtype)
    assert_close(result.double(), expected(operation, x, mask).double(), rtol=1e-5, atol=1e-5)


@over(lambda operation: not has_matmul(operation))
def test_5_float16_overflows_only_if_the_result_does(operation, backend, device):
    x, mask, _ = batch(device, garbage=None)
    x = (x * 300 + 20000).half()
    result = operation.build(device, x.dtype)(x, mask)
    fits = expected(operation, x, mask).to(result.dtype).isfinite()
    assert torch.equal(result.isfinite(), fits)


@with_and_without_weights()
def test_6_inputs_may_have_any_strides_and_are_not_modified(
    operation, weighted, dtype, backend, device
):
    def scrambled(tensor):
        reverse = list(range(tensor.ndim))[::-1]
        return tensor.permute(reverse).contiguous().permute(reverse)

    def sliced(tensor):
        return tensor.repeat_interleave(2, 1)[:, 1::2]

    inputs = [tensor for tensor in batch(device, dtype, weighted=weighted) if tensor is not None]
    for layout in (torch.clone, scrambled, sliced):
        laid_out = [layout(tensor) for tensor in inputs]
        result = operation.build(device, dtype)(*laid_out)
        check(operation, dtype)(result, expected(operation, *inputs))
        result.zero_()  # which would also show a result that is a view of an input
        assert_close(laid_out, inputs, rtol=0, atol=0, equal_nan=True)


@over(takes_no_labels)
def test_8_complex_values_are_refused_by_name(operation, device):
    x, mask, _ = batch(device, garbage=None)
    with pytest.raises(TypeError, match="must be real"):
        operation.build(device)(x.to(torch.complex64), mask)
