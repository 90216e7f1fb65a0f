"""Norm layers, which take their statistics from the included positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import cast, work_dtype
from ...._core.runtime import rms_eps
from ...._functional import normalization, reductions, statistics
from ...sliding.spans import beside
from ..call import Call, trailing
from ..layout import ApartError, MixingError
from ..registry import repeatable, rule, taking_sizes


def _normalise(
    call: Call, x: Tensor, mixed: Sequence[int], layer: Callable[[Tensor], Tensor]
) -> Any:
    call.mixes(x, [1])
    if call.layout(x).has_batch_in(range(2, x.ndim)) and 0 not in mixed and mixed:
        raise MixingError("its statistics run over the samples")
    mask = call.mask(x, mixed)
    return call.give(call.run() if mask is None else layer(beside(mask, x)), call.layout(x))


def _ones(x: Tensor) -> Tensor:
    return torch.ones(4).to(x)


@rule("F.batch_norm", lambda f, x: f(x, _ones(x), _ones(x) * 2))
def batch_norm(
    call: Call,
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    def layer(mask: Tensor) -> Tensor:
        y, batch = normalization.batch_norm(x, mask, (weight, bias), eps)
        if running_mean is not None:
            normalization.track((running_mean, running_var), batch, momentum)
        return y

    return _normalise(call, x, [0, *range(2, x.ndim)] if training else [], layer)


@rule("F.instance_norm", lambda f, x: f(x))
def instance_norm(
    call: Call,
    x: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    running = None if running_mean is None else (running_mean, running_var)

    def layer(mask: Tensor) -> Tensor:
        return normalization.instance_norm(x, mask, (weight, bias), eps, running, momentum)

    return _normalise(call, x, range(2, x.ndim) if use_input_stats else [], layer)


# torch's own forms take the weight and the bias before the running statistics, unlike F's.
@rule(
    "torch.batch_norm",
    lambda f, x: f(x, _ones(x) * 3, None, _ones(x), _ones(x), False, 0.1, 1e-5, False),
)
def torchs_batch_norm(
    call: Call,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return batch_norm(call, x, running_mean, running_var, weight, bias, training, momentum, eps)


@rule(
    "torch.instance_norm",
    lambda f, x: f(x, _ones(x) * 3, None, None, None, True, 0.1, 1e-5, False),
)
def torchs_instance_norm(
    call: Call,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return instance_norm(
        call, x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


@rule("group_norm", lambda f, x: f(x, 2, _ones(x) * 3))
def group_norm(
    call: Call,
    x: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    def layer(mask: Tensor) -> Tensor:
        return normalization.group_norm(x, mask, num_groups, (weight, bias), eps)

    return _normalise(call, x, range(1, x.ndim), layer)


def _trailing_mask(call: Call, x: Tensor, shape: Sequence[Any], *parameters: Any) -> Tensor | None:
    layout, axes = call.layout(x), trailing(x, len(shape))
    if layout.has_batch_in(axes):
        raise MixingError("its statistics run over the samples")
    if any(call.layout(parameter).factors for parameter in parameters):
        raise ApartError("its weight is a batch, or has a padded axis")
    return None if (mask := call.mask(x, axes)) is None else beside(mask, x)


@rule("layer_norm", lambda f, x: (f(x, x.shape[1:]), f(x.mT, (4,), _ones(x) * 3)))
@taking_sizes
@repeatable
def layer_norm(
    call: Call,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if (mask := _trailing_mask(call, x, normalized_shape, weight, bias)) is None:
        return call.give(call.run(), call.layout(x))
    axes = tuple(trailing(x, len(normalized_shape)))
    y = statistics.masked_standardize(x, mask, axes, correction=0, eps=eps)
    y = y if weight is None else y * weight
    return call.give(y if bias is None else y + bias, call.layout(x))


@rule("rms_norm", lambda f, x: (f(x, x.shape[2:]), f(x.mT, (4,), _ones(x) * 3)))
@taking_sizes
@repeatable
def rms_norm(
    call: Call, x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    if (mask := _trailing_mask(call, x, normalized_shape, weight)) is None:
        return call.give(call.run(), call.layout(x))
    axes, wide = tuple(trailing(x, len(normalized_shape))), cast(call.filled(x), work_dtype(x))
    squares = reductions.masked_mean(wide.square(), mask, axes, True, eps=0)
    y = cast(wide * (squares + (rms_eps(x) if eps is None else eps)).rsqrt(), x.dtype)
    return call.give(y if weight is None else y * weight, call.layout(x))
