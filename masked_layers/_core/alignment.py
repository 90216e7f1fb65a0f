"""Lining masks and weights up with `x`. Both leave here with `x`'s rank, and masks as bool."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .blocks import Workspace, reduce_in_blocks
from .checks import Axes, Dim, check_tensor, check_values, resolve_dim
from .runtime import is_free_to_read, without_autocast


def as_bool(mask: Tensor, name: str = "mask") -> Tensor:
    """Convert a 0/1 mask of any dtype, rejecting other values where looking is free."""
    check_tensor(name, mask)
    if mask.dtype == torch.bool:
        return mask
    included = mask.bool()
    if is_free_to_read(mask) and mask.numel() and not _is_binary(mask.detach(), included):
        found = mask[(mask != 0) & (mask != 1)][0].item()
        if found < 0:
            fix = f"For an additive attention mask, pass `{name} == 0`."
        elif mask.is_floating_point():
            fix = f"To weigh entries, pass `{name} > 0` and give the values as weights=."
        else:
            fix = f"For ids, pass a comparison such as `{name} != 0`; for counts, use weights=."
        raise ValueError(f"{name} must be bool or hold only 0 and 1, got {found:g}. {fix}")
    return included


def _is_binary(mask: Tensor, included: Tensor) -> bool:
    # Arithmetic and aminmax are several times faster than comparisons on the CPU.
    if mask.is_floating_point():
        space, axes = Workspace(mask.dtype), tuple(range(mask.ndim))

        def kernel(part: Tensor) -> Tensor:
            return (
                torch.addcmul(part, part, part, value=-1, out=space.like(part))
                .abs_()
                .sum(axes, True)
            )

        with without_autocast(mask):
            return reduce_in_blocks(kernel, axes, mask).item() == 0
    if mask.dtype.is_signed:
        low, high = torch.aminmax(mask)
        return low.item() >= 0 and high.item() <= 1
    return torch.equal(mask, included.to(mask.dtype))


def check_weights(weights: Tensor, mask: Tensor) -> None:
    """Reject negative weights on included entries, where looking is free."""
    if not is_free_to_read(weights) or not weights.numel() or not weights.dtype.is_signed:
        return
    if weights.detach().min().item() >= 0:
        return
    negative = mask & (weights < 0)
    if negative.any():
        found = weights.expand_as(negative)[negative][0].item()
        raise ValueError(
            f"weights must be non-negative on included entries, got {found:g}. "
            "To apply signs, multiply x by them."
        )


def starts_alike(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether each axis of `shape` has the size of that axis of `target`, or size 1."""
    for size, wanted in zip(shape, target):  # noqa: B905, SIM110 (on every call's hot path)
        if not (size == wanted or size == 1):
            return False
    return True


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether the ranks are equal and `shape` broadcasts to `target`."""
    return len(shape) == len(target) and starts_alike(shape, target)


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    """Require `tensor` on `x`'s device."""
    if tensor.device != x.device:
        raise ValueError(
            f"{name} must be on the same device as the values, got {tensor.device} and "
            f"{x.device}. Move it with {name}.to(device)."
        )


def from_right(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Line up as torch broadcasts, without enlarging `x`."""
    check_device(name, tensor, x)
    missing = x.ndim - tensor.ndim
    if missing >= 0 and starts_alike(tensor.shape, x.shape[missing:] if missing else x.shape):
        return tensor[(None,) * missing] if missing else tensor
    if missing > 0 and starts_alike(tensor.shape, x.shape):
        fix = f"To cover the leading axes, pass {name}[...{', None' * missing}] or use masked_pool."
    else:
        fix = "Each axis must match x's or have size 1; masked_reduce lines axes up by name."
    raise ValueError(
        f"{name} of shape {list(tensor.shape)} must broadcast to x's shape {list(x.shape)} "
        f"from the right. {fix}"
    )


def from_left(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Line up with the leading axes, as `x[mask]` does."""
    check_device(name, tensor, x)
    missing = x.ndim - tensor.ndim
    if missing < 0 or not starts_alike(tensor.shape, x.shape):
        raise ValueError(
            f"{name} of shape {list(tensor.shape)} must match the leading axes of "
            f"{list(x.shape)}, as in x[{name}]. Give an axis that it does not vary along size 1, "
            f"as in {name}[:, None]."
        )
    for _ in range(missing):
        tensor = tensor.unsqueeze(-1)
    return tensor


def align(
    line_up: Callable[[str, Tensor, Tensor], Tensor],
    x: Tensor,
    mask: Tensor,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Check a mask and its weights, and line both up with `x` by the same rule."""
    mask = line_up("mask", as_bool(mask), x)
    if weights is not None:
        check_tensor("weights", weights)
        weights = line_up("weights", weights, x)
        check_weights(weights, mask)
    return mask, weights


def align_for_dim(
    x: Tensor, mask: Tensor, weights: Tensor | None, dim: Dim
) -> tuple[Tensor, Tensor | None, Axes]:
    """The argument handling of every operation that takes `dim`."""
    check_values("x", x)
    axes = resolve_dim(dim, x.ndim)
    mask, weights = align(from_right, x, mask, weights)
    return mask, weights, axes
