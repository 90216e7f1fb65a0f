"""Whether two results differ by more than rounding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.tracing import unwatched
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


def _gradients(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Along one direction that nothing in a model lines up with."""
    ys, slopes = [], []
    for number, y in enumerate(outputs):
        if y.requires_grad and is_dense(y):
            steps = torch.arange(y.numel(), device=y.device) % 9973 + 7 * number + 1
            ys.append(y)
            slopes.append(steps.float().sin().view(y.shape).to(y.dtype))
    if not ys:
        return [None] * len(sources)
    return list(torch.autograd.grad(ys, sources, slopes, retain_graph=True, allow_unused=True))


def _size(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).cpu()


def gradients_differ(
    pairs: Sequence[tuple[Tensor, Tensor]], sources: Sequence[Tensor], precision: float
) -> bool:
    """In norm and loosely, since rounding may put a value on the other side of a kink."""
    if not (pairs and sources):
        return False
    try:
        wanted = _gradients([y for _, y in pairs], sources)
    except RuntimeError:  # the model has no gradient, or checkpoints in the reentrant way
        return False
    return _differ(_gradients([y for y, _ in pairs], sources), wanted, precision)


@unwatched()
def _differ(
    found: Sequence[Tensor | None], wanted: Sequence[Tensor | None], precision: float
) -> bool:
    errors, sizes = [], []
    for a, b in zip(found, wanted, strict=True):
        if (like := a if b is None else b) is not None:
            a, b = (torch.zeros_like(like) if own is None else own for own in (a, b))
            a, b = (own if is_dense(own) else own.to_dense() for own in (a, b))
            if not (size := _size(b)).isfinite():
                a, b = a.where(b.isfinite(), 0), b.where(b.isfinite(), 0)
                size = _size(b)
            errors.append(float(_size(a - b)))
            sizes.append(float(size))
    floor = precision**0.5 * max([*sizes, _SMALLEST_SCALE])
    return not all(
        e <= precision**0.25 * size + floor for e, size in zip(errors, sizes, strict=True)
    )
