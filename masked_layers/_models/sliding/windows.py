"""The geometry of a sliding window along one axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sizes = int | Sequence[int]


class Window(NamedTuple):
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False
    is_transposed: bool = False  # then `before` and `after` are cut from the output

    def reach(self) -> int:  # no property, which torch 2.6 cannot compile on a named tuple
        return self.dilation * (self.kernel - 1) + 1

    def outputs(self, length: Any) -> Any:
        """torch's output length, for an int or a tensor. It is 0 or less for a short input."""
        if self.is_transposed:
            return (length - 1) * self.stride + self.reach() - self.before - self.after
        after = self.after
        if self.ceil_mode:  # the last window may overhang, but must start before the padding
            after = min(after + self.stride - 1, self.reach() - 1)
        # Shifted to be non-negative, since ONNX divides integers toward zero.
        return (
            (length + self.before + after + self.reach() * (self.stride - 1)) // self.stride
            + 1
            - self.reach()
        )

    def count_in(self, flags: Tensor, axis: int, first: int, outputs: int) -> Tensor:
        """How many flags each of `outputs` windows holds, from window `first` on."""
        steps = torch.arange(first, first + outputs, device=flags.device).unsqueeze(1)
        taps = torch.arange(self.kernel, device=flags.device) * self.dilation
        if self.is_transposed:
            stretched = (steps + self.before - taps) + self.reach() * self.stride
            low = stretched // self.stride - self.reach()
            high = low + (stretched % self.stride == 0)
        elif self.dilation == 1:
            low = steps * self.stride - self.before
            high = low + self.kernel
        else:
            low = steps * self.stride - self.before + taps
            high = low + 1
        size = flags.shape[axis]
        totals = torch.nn.functional.pad(flags.long().movedim(axis, -1).cumsum(-1), (1, 0))
        counts = totals[..., high.clamp(0, size)] - totals[..., low.clamp(0, size)]
        return counts.sum(-1).movedim(-1, axis)


def per_axis(sizes: Any, rank: int) -> list[Any]:
    listed = list(sizes) if isinstance(sizes, (list, tuple)) else [sizes]
    return listed * rank if len(listed) == 1 else listed


def windows_of(
    rank: int,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes | str,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Window]:
    """The windows of a convolution or a pool, from torch's arguments."""
    windows = []
    options = [per_axis(sizes, rank) for sizes in (kernel, stride or kernel, dilation, padding)]
    for k, s, d, p in zip(*options, strict=True):
        total = d * (k - 1) if p == "same" else 0 if p == "valid" else 2 * p
        windows.append(Window(k, s, d, total // 2, total - total // 2, ceil_mode))
    return windows


def transposed(windows: Sequence[Window], output_padding: Sizes) -> list[Window]:
    pairs = zip(windows, per_axis(output_padding, len(windows)), strict=True)
    return [
        Window(w.kernel, w.stride, w.dilation, w.before, w.after - extra, False, True)
        for w, extra in pairs
    ]
