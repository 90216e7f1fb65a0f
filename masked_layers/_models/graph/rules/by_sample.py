"""Operators for which no padding is neutral. Within the graph, these run on each sample.

So each needs only the shapes of its results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..packing.values import on_each
from ..registry import BY_SAMPLE, Rule, Shapes, is_ragged, operators, same


def _by_sample(names: str, shape: Callable[..., Any], sized: str = "") -> None:
    BY_SAMPLE.update(dict.fromkeys(operators(names), Rule(shape, on_each, tuple(sized.split()))))


def _transformed(name: str, _: Any, x: Tensor, counts: Any, dims: Any, __: Any) -> Any:
    """The shape of a Fourier transform along one axis or several."""
    if isinstance(dims, int):
        counts, dims = None if counts is None else [counts], [dims]
    dims = range(-len(counts or x.shape), 0) if dims is None else dims
    if not is_ragged(*[x.shape[dim] for dim in dims], *counts or ()):
        return NotImplemented  # the batch takes one call then
    shape = list(x.shape)
    for dim, count in zip(dims, counts or (), strict=False):
        shape[dim] = count if count >= 0 else shape[dim]
    if name == "rfft":
        shape[dims[-1]] = shape[dims[-1]] // 2 + 1
    elif name == "irfft" and counts is None:
        shape[dims[-1]] = 2 * (shape[dims[-1]] - 1)
    return shape


def _eigen(_: Any, a: Tensor, *__: Any) -> Shapes:
    return Shapes([[*a.shape[:-2], same(*a.shape[-2:])], a.shape])


def _singular(_: Any, a: Tensor, is_full: bool, *__: Any) -> Shapes:
    *leading, rows, columns = a.shape
    rank = torch.sym_min(rows, columns)
    left, right = (rows, columns) if is_full else (rank, rank)
    return Shapes([[*leading, rows, left], [*leading, rank], [*leading, right, columns]])


def _resized(_: Any, x: Tensor, counts: Any, *__: Any) -> Any:
    return NotImplemented if counts is None else [*x.shape[:2], *counts]


for _name in ("fft", "ifft", "rfft", "irfft"):
    _forms = " ".join(f"fft_{_name}{rank}.default" for rank in ("", "2", "n"))
    _by_sample(_forms, partial(_transformed, _name), "n s")
_by_sample("linalg_eigh.default", _eigen)
_by_sample("linalg_eigvalsh.default", lambda *given: _eigen(*given)[0])
_by_sample("linalg_svd.default", _singular)
_by_sample("linalg_svdvals.default", lambda y, a, *_: _singular(y, a, False)[1])
_by_sample(
    "linalg_pinv.atol_rtol_float", lambda _, a, *__: [*a.shape[:-2], a.shape[-1], a.shape[-2]]
)
_by_sample(
    "grid_sampler.default",
    lambda _, x, grid, *__: [same(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:-1]],
)
_by_sample("_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec", _resized, "output_size")
