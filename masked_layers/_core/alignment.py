"""Lining masks and weights up with `x`. They leave here covering its leading axes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .checks import Axes, Dim, check_tensor, check_values, resolve_dim
from .runtime import (
    assert_of_values,
    is_dtensor,
    is_eager,
    is_exporting,
    is_free_to_read,
)

_EXPAND = "Values are never enlarged: if one stands for many positions, expand them first."


def including_all(x: Tensor, rank: int | None = None) -> Tensor:
    """The mask that None stands for: one true entry, with `x`'s rank unless another is given."""
    mask = x.new_ones([1] * (x.ndim if rank is None else rank), dtype=torch.bool)
    if is_eager():
        vars(mask)["includes_all"] = True
    return mask


def is_known_to_include_all(mask: Tensor) -> bool:
    """Whether `including_all` made it, so that selecting by it can be left out."""
    return is_eager() and "includes_all" in vars(mask)


def as_bool(mask: Tensor, name: str = "mask") -> Tensor:
    """Convert a 0/1 mask of any dtype. Where looking is a wait, another value is an assertion."""
    check_tensor(name, mask)
    if mask.dtype == torch.bool:
        return mask
    included = mask.bool()
    if not is_free_to_read(mask):
        message = f"{name} must be bool or hold only 0 and 1. Run it on the CPU to see the fix."
        assert_of_values(mask, lambda own: (own == own.bool()).all(), message)
        if is_exporting():  # ONNX drops assertions, but fails on an index that is out of range
            is_other = (mask != included).any().long().reshape(1)
            included = included & included.new_ones(1).index_select(0, is_other).squeeze(0)
    elif not torch.equal(mask, included.to(mask.dtype)):
        found = mask[(mask != 0) & (mask != 1)][0].item()
        if found < 0:
            fix = f"For an additive attention mask, pass `{name} == 0`."
        elif mask.is_floating_point():
            fix = f"To weigh entries, pass `{name} > 0` and give the values as weights=."
        else:
            fix = (
                'For the numbers of packed documents, use mask_means="documents" with a model, '
                f"and segments= elsewhere. For token ids, pass `{name} != pad_id`."
            )
        raise ValueError(f"{name} must be bool or hold only 0 and 1, got {found:g}. {fix}")
    return included


def check_weights(weights: Tensor | None, mask: Tensor) -> None:
    """Reject negative weights on included entries, where looking is free."""
    if weights is None or not weights.dtype.is_signed:
        return
    if not (is_free_to_read(weights) and is_free_to_read(mask)):
        return
    negative = mask.logical_and(weights < 0)
    if negative.any():
        found = weights.expand_as(negative)[negative][0].item()
        raise ValueError(
            f"weights must be non-negative on included entries, got {found:g}. "
            "To apply signs, multiply x by them."
        )


def starts_alike(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether each axis of `shape` has the size of that axis of `target`, or size 1."""
    axis = 0
    for size in shape:  # on every call's path, where zip and all would take twice as long
        if not (size == target[axis] or size == 1):
            return False
        axis += 1  # noqa: SIM113
    return True


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether the ranks are equal and `shape` broadcasts to `target`."""
    return len(shape) == len(target) and starts_alike(shape, target)


def check_both_distributed(name: str, tensor: Tensor, x: Tensor) -> None:
    if is_dtensor(tensor) != is_dtensor(x) and (x if is_dtensor(tensor) else tensor).numel() > 1:
        raise TypeError(
            f"{name} and the values must both be DTensors or both be plain tensors, got "
            f"{type(tensor).__name__} and {type(x).__name__}. Use distribute_tensor on the one, "
            "or to_local or full_tensor on the other."
        )


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    """Require `tensor` on `x`'s device."""
    if type(tensor) is not type(x):
        check_both_distributed(name, tensor, x)
    if tensor.device != x.device:
        raise ValueError(
            f"{name} must be on the same device as the values, got {tensor.device} and "
            f"{x.device}. Move it with {name}.to(device)."
        )


def from_right(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Line up as torch broadcasts, without enlarging `x`."""
    check_device(name, tensor, x)
    shape, target = tensor.shape, x.shape
    missing = len(target) - len(shape)
    if missing >= 0 and starts_alike(shape, target[missing:] if missing else target):
        return tensor[(None,) * missing] if missing else tensor
    if missing > 0 and starts_alike(tensor.shape, x.shape):
        fix = f"To cover the leading axes, pass {name}[...{', None' * missing}] or use masked_pool."
    elif missing == 0 and starts_alike(target, shape):
        fix = _EXPAND
    else:
        fix = "Each axis must match x's or have size 1; masked_reduce lines axes up by name."
    raise ValueError(
        f"{name} of shape {list(tensor.shape)} must broadcast to x's shape {list(x.shape)} "
        f"from the right. {fix}"
    )


def from_left(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Require the leading axes, as `x[mask]` does."""
    check_device(name, tensor, x)
    shape, target = tensor.shape, x.shape
    if len(shape) > len(target) or not starts_alike(shape, target):
        fix = f"Give an axis that it does not vary along size 1, as in {name}[:, None]."
        if len(shape) <= len(target) and starts_alike(target[: len(shape)], shape):
            fix = _EXPAND
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must match the leading axes of "
            f"{list(x.shape)}, as in x[{name}]. {fix}"
        )
    return tensor


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Append axes of size 1, so that what covers the leading axes broadcasts."""
    return tensor if tensor.ndim == rank else tensor[(..., *[None] * (rank - tensor.ndim))]


def align(
    line_up: Callable[[str, Tensor, Tensor], Tensor],
    x: Tensor,
    mask: Tensor | None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Line a mask and its weights up by the same rule. The primitives check their values."""
    if mask is None:
        mask = including_all(x)
    else:
        check_tensor("mask", mask)
        mask = line_up("mask", mask, x)
    if weights is not None:
        check_tensor("weights", weights)
        weights = line_up("weights", weights, x)
    return mask, weights


def align_for_dim(
    x: Tensor, mask: Tensor | None, weights: Tensor | None, dim: Dim
) -> tuple[Tensor, Tensor | None, Axes]:
    """The argument handling of every operation that takes `dim`."""
    check_values("x", x)
    axes = resolve_dim(dim, x.ndim)
    mask, weights = align(from_right, x, mask, weights)
    return mask, weights, axes


def align_for_axis(x: Tensor, mask: Tensor | None, dim: int) -> tuple[Tensor, int]:
    """The same for an operation that runs along one axis."""
    if dim is None or isinstance(dim, (list, tuple)):
        raise TypeError(f"dim must be one axis here, got {dim}. Flatten x and the mask first.")
    mask, _, (axis,) = align_for_dim(x, mask, None, dim)
    return mask, axis
