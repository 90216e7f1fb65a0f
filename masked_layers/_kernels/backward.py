"""The gradients of each primitive, as calls of kernels.

Each function takes a back end's `launch`, the gradient from above, which operands want one, and
the primitive's arguments. Its kernels work out again what they need, so only operands are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.slices import Slices
from . import forward
from .operands import GRAD, MASK, OTHER, WEIGHTS, Kernel, X

Gradients = Sequence[Tensor | None]
Launch = Callable[..., Any]
Needs = Sequence[bool]


def _of_reduction(name: str, *slots: int, **options: Any) -> Kernel:
    return Kernel(name, (X, MASK, *slots, GRAD), maps=True, has_grad_per_slice=True, **options)


_SUM = _of_reduction("sum_backward", WEIGHTS, OTHER, reads_x=False)
_VARIANCE = _of_reduction("variance_backward", WEIGHTS, OTHER)
_EXTREME = _of_reduction("extreme_backward", OTHER)
_EDGE = _of_reduction("edge_backward", OTHER, reads_x=False, columns="last")
_LOGSUMEXP = _of_reduction("softmax", OTHER)
_NORM = _of_reduction("norm_backward")
_PRODUCT = _of_reduction("product_backward")
_COLLECT = Kernel("collect", maps=True, is_sequential=True)
_LOSS = Kernel("loss_backward", maps=True, has_grad_per_slice=True)
_NORMALISE = Kernel("normalise_backward", (X, MASK, WEIGHTS, OTHER, GRAD), maps=True)
_SOFTMAX = Kernel("softmax_backward", (X, MASK, GRAD), maps=True)
_PRODUCTS = Kernel("products", (X, MASK, WEIGHTS, OTHER, GRAD), has_wide_statistics=True)


def has_kernels(name: str, needs: Needs, operands: Sequence[Any], options: Sequence[Any]) -> bool:
    """Whether all of the gradients that are wanted come from kernels."""
    if name == "weighted_sum":
        return not needs[2] or operands[3] is None  # learned weights, but not in segments
    if name in ("variance", "normalise"):
        return not needs[2]
    if name == "pointwise_loss":
        return not (needs[2] or needs[4] or (needs[3] and options[3] == "binary"))
    return name != "total_weight"


def _products(
    launch: Launch,
    like: Tensor,
    x: Tensor,
    mask: Tensor,
    centre: Tensor | None,
    scale: Tensor | None,
    grad: Tensor,
) -> Sequence[Tensor]:
    """`Σ grad·(x - centre)·scale` and `Σ grad`, in the shape of a parameter that broadcasts."""
    axes = tuple([a for a in range(x.ndim) if a >= like.ndim or like.shape[a] == 1])
    dtypes = (like.dtype, like.dtype)
    sums = launch(_PRODUCTS, Slices(axes, True), dtypes, (), x, mask, centre, scale, grad)
    return sums if like.ndim == x.ndim else [total.view(like.shape) for total in sums]


def weighted_sum(
    launch: Launch,
    grad: Tensor,
    needs: Needs,
    x: Any,
    mask: Tensor,
    weights: Any,
    index: Any,
    *options: Any,
) -> Gradients:
    (slices, _, is_mean, eps), inputs = options, (x, mask, weights, index)
    grad_x = launch(_SUM, slices, (x.dtype,), (is_mean, eps), *inputs, grad) if needs[0] else None
    if not needs[2]:
        return grad_x, None, None, None
    centre = scale = None
    if is_mean:
        wide = (x, Slices(slices.axes, keepdim=True), torch.float64)
        centre = launch(*forward.weighted_sum(*wide, True, eps), *inputs)
        weight = launch(*forward.total_weight(*wide), *inputs)
        scale = (weight + eps).reciprocal_().masked_fill_(weight == 0, 0)
    for axis in () if slices.keepdim else slices.axes:
        grad = grad.unsqueeze(axis)
    return grad_x, None, _products(launch, weights, x, mask, centre, scale, grad)[0], None


def variance(
    launch: Launch,
    grad: Tensor,
    _: Needs,
    x: Tensor,
    mask: Tensor,
    weights: Any,
    index: Any,
    *options: Any,
) -> Gradients:
    call = forward.variance(x, *options)
    grad_x = launch(_VARIANCE, call[1], (x.dtype,), call[3], x, mask, weights, index, grad)
    return grad_x, None, None, None


def normalise(
    launch: Launch,
    grad: Tensor,
    needs: Needs,
    x: Tensor,
    mask: Tensor,
    weights: Any,
    gain: Any,
    *rest: Any,
) -> Gradients:
    bias, slices, numbers, inputs = rest[0], rest[1], rest[2:5], (x, mask, weights, gain, grad)
    if not (needs[3] or needs[4]):
        return launch(_NORMALISE, slices, (x.dtype,), numbers, *inputs), None, None, None, None
    dtypes = (x.dtype, torch.float64, torch.float64)
    grad_x, centre, scale = launch(_NORMALISE, slices, dtypes, numbers, *inputs)
    grad_gain, grad_bias = _products(
        launch, bias if gain is None else gain, x, mask, centre, scale, grad
    )
    return grad_x, None, None, grad_gain if needs[3] else None, grad_bias if needs[4] else None


def affine(
    launch: Launch,
    grad: Tensor,
    needs: Needs,
    x: Tensor,
    mask: Tensor,
    centre: Tensor,
    scale: Tensor,
    _: Any,
) -> Gradients:
    grad_x = launch(*forward.affine(grad), grad, mask, None, scale) if needs[0] else None
    if not any(needs[2:]):
        return grad_x, None, None, None, None
    grad_scale, grad_shift = _products(launch, scale, x, mask, centre, None, grad)
    return grad_x, None, -grad_shift * scale, grad_scale, grad_shift if needs[4] else None


def fill(launch: Launch, grad: Tensor, _: Needs, x: Any, mask: Tensor, value: float) -> Gradients:
    return launch(*forward.fill(grad, 0), grad, mask), None


def extreme(
    launch: Launch, grad: Tensor, _: Needs, x: Any, mask: Tensor, index: Any, *options: Any
) -> Gradients:
    return launch(_EXTREME, *forward.extreme(x, *options)[1:], x, mask, index, grad), None, None


def edge(
    launch: Launch, grad: Tensor, _: Needs, x: Any, mask: Tensor, index: Any, *options: Any
) -> Gradients:
    return launch(_EDGE, *forward.edge(x, *options)[1:], x, mask, index, grad), None, None


def softmax(
    launch: Launch,
    grad: Tensor,
    _: Needs,
    result: Tensor,
    mask: Tensor,
    slices: Slices,
    is_log: bool,
) -> Gradients:
    return launch(_SOFTMAX, slices, (result.dtype,), (is_log,), result, mask, grad), None


def logsumexp(
    launch: Launch, grad: Tensor, _: Needs, x: Tensor, mask: Tensor, slices: Slices
) -> Gradients:
    return launch(_LOGSUMEXP, slices, (x.dtype,), (), x, mask, None, grad), None


def negative_log_likelihood(
    launch: Launch, grad: Tensor, _: Needs, x: Tensor, mask: Tensor, labels: Tensor
) -> Gradients:
    classes = Slices((x.ndim - 1,))
    return launch(_LOGSUMEXP, classes, (x.dtype,), (), x, mask, labels, grad), None, None


def pointwise_loss(
    launch: Launch,
    grad: Tensor,
    needs: Needs,
    x: Tensor,
    mask: Tensor,
    weights: Any,
    target: Tensor,
    *rest: Any,
) -> Gradients:
    pos_weight, *options = rest
    _, slices, _, numbers = forward.pointwise_loss(x, *options)

    def slope(first: Tensor, second: Tensor) -> Tensor:
        inputs = (first, mask, weights, second, pos_weight, grad)
        return launch(_LOSS, slices, (first.dtype,), numbers, *inputs)

    # The losses whose target's gradient is taken here are symmetric.
    grad_x = slope(x, target) if needs[0] else None
    return grad_x, None, None, slope(target, x) if needs[3] else None, None


def norm(
    launch: Launch, grad: Tensor, _: Needs, x: Tensor, mask: Tensor, *options: Any
) -> Gradients:
    return launch(_NORM, *forward.norm(x, *options)[1:], x, mask, grad), None


def product(
    launch: Launch, grad: Tensor, _: Needs, x: Tensor, mask: Tensor, *options: Any
) -> Gradients:
    return launch(_PRODUCT, *forward.product(x, *options)[1:], x, mask, grad), None


def running_sum(
    launch: Launch, grad: Tensor, _: Needs, x: Any, mask: Tensor, *options: Any
) -> Gradients:
    slices, dtype, discount, reverse = options
    call = forward.running_sum(grad, slices, dtype, discount, not reverse)
    return launch(*call, grad, mask), None


def hold(
    launch: Launch, grad: Tensor, _: Needs, x: Any, mask: Tensor, slices: Slices, reverse: bool
) -> Gradients:
    return launch(_COLLECT, slices, (x.dtype,), (not reverse,), grad, mask), None
