"""Checks on points, frames and their masks."""

import torch
from torch import Tensor

from .._core.alignment import as_bool, check_device, fits
from .._core.checks import check_tensor, refuse_dtensor
from .._core.dtypes import cast, float_dtype
from .._kernels.primitives.fill import fill

POINT, FRAME = (3,), (4, 4)


def check_items(name: str, items: Tensor, form: tuple[int, ...] = POINT) -> None:
    """Require `[*, N, 3]`, or `[*, N, 4, 4]` for frames."""
    check_tensor(name, items)
    refuse_dtensor(name, items, "This function")
    if items.ndim <= len(form) or tuple(items.shape[-len(form) :]) != form:
        fix = "Put the coordinates last." if form == POINT else "frames_from_points makes them."
        wanted = ", ".join([str(size) for size in form])
        raise ValueError(f"{name} must be [*, N, {wanted}], got {list(items.shape)}. {fix}")


def check_points(name: str, points: Tensor) -> None:
    """Require `[*, N, D]`, of any dimension."""
    check_tensor(name, points)
    if points.ndim < 2 or points.shape[-1] == 0:
        raise ValueError(
            f"{name} must be [*, N, D] with D of 1 or more, got {list(points.shape)}. "
            f"For points on a line, pass {name}[..., None]."
        )


def spanning(name: str, tensor: Tensor, shape: tuple[int, ...], beside: Tensor) -> Tensor:
    """Expand to `shape`. The rank must be right, since a missing axis could be any of them."""
    check_tensor(name, tensor)
    check_device(name, tensor, beside)
    if not fits(tensor.shape, shape):
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must have shape {list(shape)}. Give an axis "
            f"that it does not vary along size 1, as in {name}[None]."
        )
    return tensor.expand(shape)


def mask_of(name: str, mask: Tensor | None, items: Tensor, form: tuple[int, ...] = POINT) -> Tensor:
    """The mask as bool `[*, N]`."""
    if mask is None:
        return items.new_ones(items.shape[: -len(form)], dtype=torch.bool)
    return spanning(name, as_bool(mask, name), items.shape[: -len(form)], items)


def matching(name: str, items: Tensor, like: Tensor, form: tuple[int, ...] = POINT) -> Tensor:
    """Items that stand one to one with `like`. Only their leading axes may broadcast."""
    check_items(name, items, form)
    count, wanted = items.shape[-len(form) - 1], like.shape[-len(form) - 1]
    if count != wanted:
        raise ValueError(
            f"{name} of shape {list(items.shape)} must hold {wanted} items along N, as its partner "
            f"of shape {list(like.shape)} does, got {count}. Pad both alike, and mask the rest."
        )
    return spanning(name, items, like.shape, like)


def result_dtype(first: Tensor, *others: Tensor) -> torch.dtype:
    """The widest of the coordinates' float dtypes."""
    dtype = float_dtype(first)
    for other in others:
        dtype = torch.promote_types(dtype, float_dtype(other))
    return dtype


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def cleaned(items: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and 0 where excluded."""
    return fill(cast(items, dtype), mask, 0)
