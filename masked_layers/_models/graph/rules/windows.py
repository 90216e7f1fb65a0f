"""Convolutions, pools and resampling. The samples join the batch axis that these have already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...sliding.windows import Window, transposed, windows_of
from ..registry import is_ragged, rule
from ..sizes import Expr
from ..traced import slot_of
from ..values import Call, Data, Value


def folded(x: Value) -> Data:
    """`[N * B, ...]` for a sample `[B, ...]`."""
    return x.batched().squeeze(1) if x.shape[0] == 1 else x.batched().flatten(0, 1)


def unfolded(call: Call, y: Data, size: Any) -> Data:
    return (
        y.unsqueeze(1) if size == 1 else y.unflatten(0, (call.batch.count, call.batch.width(size)))
    )


def convolution_windows(kernel: Sequence[int], options: Sequence[Any]) -> list[Window]:
    stride, padding, dilation, is_transposed, output_padding = options[:5]
    windows = windows_of(len(kernel), list(kernel), stride, padding, dilation)
    return transposed(windows, output_padding) if is_transposed else windows


def _slid(x: Tensor, windows: Sequence[Window]) -> list[Any]:
    return [window.outputs(size) for window, size in zip(windows, x.shape[2:], strict=True)]


def _give(call: Call, x: Value, y: Data, windows: Sequence[Window]) -> list[Value]:
    batch, y = call.batch, unfolded(call, y, x.shape[0])
    for axis, window in enumerate(windows, 2):
        have = window.outputs(batch.largest(x.shape[axis]))
        y = batch.fit(y, axis + 1, have, batch.largest(call.out.shape[axis]))
    return call.give(y, is_batched=True, is_tame=x.is_tame)


def _convolved(example: Tensor, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    if is_ragged(x.shape[1], *weight.shape):
        return NotImplemented
    return [x.shape[0], example.shape[1], *_slid(x, convolution_windows(weight.shape[2:], options))]


@rule("convolution.default", _convolved)
def _convolve(call: Call, x: Value, weight: Value, bias: Any, *options: Any) -> list[Value]:
    windows = convolution_windows(weight.shape[2:], options)  # type: ignore[arg-type]
    pairs = zip(windows, x.shape[2:], strict=True)
    reads_padding = any(isinstance(n, Expr) and (w.after or w.is_transposed) for w, n in pairs)
    # Also without a gradient: some algorithms spread a NaN beyond its window.
    x = x.filled(0) if reads_padding else x.tamed()
    if not weight.is_batched:
        return _give(call, x, call.run(folded(x)), windows)
    # Each sample has weights of its own, and so is a group of channels.
    count, groups = call.batch.count, options[-1]
    joined = x.batched().transpose(0, 1).flatten(1, 2)
    y = call.run(joined, weight.data.flatten(0, 1), groups=count * groups)
    return _give(call, x, y.unflatten(1, (count, -1)).transpose(0, 1).flatten(0, 1), windows)


def pool_windows(rank: int, name: str, options: Sequence[Any]) -> list[Window]:
    kernel, stride, padding, *rest = options
    dilation, ceil_mode = rest[:2] if name.startswith("max") else (1, rest[0])
    return windows_of(rank, kernel, stride, padding, dilation, ceil_mode)


def _pool_rule(name: str) -> None:
    def shape(_: Any, x: Tensor, *options: Any) -> list[Any]:
        return [*x.shape[:2], *_slid(x, pool_windows(x.ndim - 2, name, options))]

    @rule(f"{name}1d {name}2d {name}3d", shape)
    def pool(call: Call, x: Value, *options: Any) -> list[Value]:
        """The rewrite has left no window that reaches beyond a padded axis."""
        windows = pool_windows(x.rank - 2, name, options)
        if call.name != "max_pool1d" or not call.batch.is_portable:
            return _give(call, x, call.run(folded(x)), windows)
        (own,) = windows  # export would fix the length of torch's own
        pairs = (1, own.kernel), (1, own.stride), (0, own.before), (1, own.dilation)
        y = call.batch.call(torch.max_pool2d, folded(x).unsqueeze(2), *pairs, own.ceil_mode)
        return _give(call, x, y.squeeze(2), windows)


_pool_rule("max_pool")
_pool_rule("avg_pool")


def _resampled(example: Tensor, x: Tensor, counts: Any, *_: Any) -> Any:
    if (
        is_ragged(*x.shape[1:], *counts or ())
        or x.ndim < 3
        or example.shape[0] != slot_of(x).example[0]
    ):
        return NotImplemented
    return [x.shape[0], *example.shape[1:]]


_RESAMPLING = [f"upsample_{mode}.vec" for mode in ("linear1d", "bilinear2d", "trilinear3d")]
_RESAMPLING += [
    f"{mode}{rank}d.vec"
    for mode in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
_RESAMPLING += ["upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec"]


@rule(" ".join(_RESAMPLING), _resampled, "output_size")
def _resample(call: Call, x: Value, *_: Any) -> list[Value]:
    """Of axes that are not padded."""
    return call.give(
        unfolded(call, call.run(folded(x)), x.shape[0]), is_batched=True, is_tame=x.is_tame
    )
