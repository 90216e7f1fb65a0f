"""Functions in which every output depends on the length. Each runs on the samples one by one."""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, axes_of
from ..layout import ApartError
from ..registry import rule


def _window(x: Tensor) -> Tensor:
    return torch.hann_window(4).to(x)


def _spectrogram(f: Any, x: Tensor) -> Tensor:
    return f(x[:, 0], 4, 2, window=_window(x), return_complex=True)


def _grid(x: Tensor) -> Tensor:
    return x.mT[:, :, None, :2].tanh()


@rule("stft", lambda f, x: _spectrogram(f, x).real.mean(2))
@rule("istft", lambda f, x: f(_spectrogram(torch.stft, x), 4, 2, window=_window(x)))
@rule("F.unfold", lambda f, x: f(x[..., None], (3, 1), padding=(1, 0)).mean(2))
@rule("F.fold", lambda f, x: f(x, (x.shape[2] + 1, 1), (2, 1)))
@rule("F.grid_sample", lambda f, x: f(x[..., None], _grid(x), align_corners=False))
@rule("F.local_response_norm", lambda f, x: f(x.mT, 3))
@rule(
    "F.max_unpool1d", lambda f, x: f(*torch.nn.functional.max_pool1d(x, 2, return_indices=True), 2)
)
@rule("pixel_unshuffle", lambda f, x: f(x.repeat_interleave(2, 2).unflatten(1, (1, 4)), 2))
@rule("kthvalue", lambda f, x: f(x, 2))
@rule("nanmedian", lambda f, x: f(x, 2))
@rule("trapezoid cumulative_trapezoid", lambda f, x: f(x))
@rule("torch.tensordot", lambda f, x: f(x, torch.eye(4).to(x), ([1], [0])))
@rule("searchsorted", lambda f, x: f(x.exp().cumsum(2), x[..., :2].contiguous()))
@rule(
    "linalg.det linalg.inv linalg.eigvalsh linalg.cholesky", lambda f, x: f(x @ x.mT + torch.eye(4))
)
def one_by_one(call: Call, *_: Any, **__: Any) -> Any:
    raise ApartError("each of its results depends on the length", loses=True)


@rule("fft.fft fft.ifft fft.rfft fft.irfft", lambda f, x: (f(x).abs(), f(x, dim=1).abs()))
def fourier(call: Call, x: Tensor, n: Any = None, dim: Any = -1, norm: Any = None) -> Any:
    layout, axes = call.layout(x), axes_of(dim, x.ndim)
    if any(factor.axis in axes for factor in layout.factors):
        return one_by_one(call)
    return call.give(call.run(), layout)


@rule("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2", lambda f, x: f(x).abs())
def fourier_of_two(
    call: Call, x: Tensor, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Any:
    return fourier(call, x, s, dim)


@rule("fft.fftn fft.ifftn fft.rfftn fft.irfftn", lambda f, x: f(x, dim=(1, 2)).abs())
def fourier_of_several(
    call: Call, x: Tensor, s: Any = None, dim: Any = None, norm: Any = None
) -> Any:
    return fourier(call, x, s, dim)
