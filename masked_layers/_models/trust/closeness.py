"""Whether two results differ by more than rounding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.tracing import unwatched
from ..calls.samples import Samples
from .places import is_dense

_HUGE = 1e4  # beyond this a value is taken for a fill, which says nothing of the others' scale
_SMALLEST_SCALE = 1e-3  # a result may be nothing but rounding
_HALF = torch.finfo(torch.float16).eps


@unwatched()
def are_close(found: Tensor, wanted: Tensor, precision: float) -> bool:
    """To half of the digits that the arithmetic has."""
    if found.dtype != wanted.dtype or found.shape != wanted.shape:
        return False
    if not wanted.numel():
        return True
    found, wanted = (x.detach() if is_dense(x) else x.detach().to_dense() for x in (found, wanted))
    if not (wanted.is_floating_point() or wanted.is_complex()):
        # Coarse rounding may turn an argmax.
        allowed = math.ceil(precision * wanted.numel()) if precision >= _HALF else 0
        return int((found != wanted).sum()) <= min(allowed, wanted.numel() - 1)
    tolerance, sizes = max(precision, torch.finfo(wanted.dtype).eps) ** 0.5, wanted.abs()
    scale = max(float(sizes.where(sizes < _HUGE, 0).max()), _SMALLEST_SCALE)
    if (sizes >= _HUGE).float().mean() > 0.99:
        scale = float(sizes.nan_to_num(0, 0).median())
    return torch.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)


def _size(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).cpu()


@unwatched()
def gradients_differ(
    found: Sequence[Tensor | None], wanted: Sequence[Tensor | None], precision: float
) -> bool:
    """In norm and loosely, since rounding may put a value on the other side of a kink."""
    errors, sizes = [], []
    for a, b in zip(found, wanted, strict=True):
        if (like := a if b is None else b) is not None:
            a, b = (torch.zeros_like(like) if own is None else own for own in (a, b))
            if not (size := _size(b)).isfinite():
                a, b = a.where(b.isfinite(), 0), b.where(b.isfinite(), 0)
                size = _size(b)
            errors.append(float(_size(a - b)))
            sizes.append(float(size))
    floor = precision**0.5 * max([*sizes, _SMALLEST_SCALE])
    return not all(
        e <= precision**0.25 * size + floor for e, size in zip(errors, sizes, strict=True)
    )


def cropped(y: Tensor, like: Tensor, samples: Samples, row: int) -> Tensor:
    """Returns the part of a batch's output in which a user would look for one sample."""
    if y.ndim != like.ndim:  # a batch of one, or a length of 1, may have been squeezed away
        y = y[row] if y.numel() != like.numel() and y.shape[:1] == (samples.count,) else y
        return y.reshape(like.shape) if y.numel() == like.numel() else y
    larger = [axis for axis in range(y.ndim) if y.shape[axis] > like.shape[axis]]
    multiples = [axis for axis in larger if y.shape[axis] == samples.count * like.shape[axis]]
    if not multiples and samples.count > 1:
        return y
    batch = min(multiples, key=lambda axis: like.shape[axis] > 1) if samples.count > 1 else None
    for axis in larger:
        size, width = like.shape[axis], y.shape[axis]
        own = [e for e in samples.extents if (e.lengths[row], e.width) == (size, width)]
        start = (own or samples.extents)[0].start_of(row, size, width)
        y = y.narrow(axis, row * size if axis == batch else start, size)
    return y
