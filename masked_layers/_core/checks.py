"""Checks on single arguments. Each error gives the rule, what was received and a likely fix."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from numbers import Integral, Real

import torch
from torch import Tensor

from .runtime import has_values, is_dtensor, is_free_to_read

Dim = int | Sequence[int] | None
Axes = tuple[int, ...]


def _advice(name: str, value: object) -> str:
    """How to get a tensor out of `value`."""
    if isinstance(value, Mapping):
        return f"Pass one of its values. Its keys are {list(value)[:8]}."
    if isinstance(value, (list, tuple)) and any(isinstance(item, Sized) for item in value):
        if any(isinstance(item, Tensor) and item.ndim for item in value):
            return "Pass one of its items, or make a batch of them with pad_sequences."
        if len({len(item) if isinstance(item, Sized) else -1 for item in value}) > 1:
            return "Its rows differ in length: make a tensor of each, and call pad_sequences."
    if isinstance(value, (list, tuple, range, Real)) or hasattr(value, "__array__"):
        return f"Convert it with torch.as_tensor({name})."
    return "Check the order of the arguments."


def check_tensor(name: str, value: object) -> None:
    """Require a dense, real tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}. {_advice(name, value)}"
        )
    if value.dtype.is_complex:
        raise TypeError(
            f"{name} must be real, got {value.dtype}. Use torch.view_as_real({name}) or .abs()."
        )
    if value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got a nested one. "
            f"Pad it with `{name}, mask = pad_sequences({name})`."
        )
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a sparse one. Use {name}.to_dense().")


def refuse_dtensor(name: str, tensor: Tensor | None, operation: str) -> None:
    """For operations that need positions or indices, which torch cannot shard."""
    if is_dtensor(tensor):
        raise TypeError(
            f"{operation} takes no DTensor, got one as {name}. Pass {name}.to_local() if only the "
            f"batch is sharded, and else {name}.full_tensor()."
        )


def check_values(name: str, x: Tensor, min_rank: int = 1) -> None:
    """Require a tensor of at least `min_rank` axes."""
    check_tensor(name, x)
    if x.ndim < min_rank:
        raise ValueError(
            f"{name} must have rank {min_rank} or more, got shape {list(x.shape)}. "
            "Add the missing axis with unsqueeze."
        )


def check_integers(name: str, value: Tensor) -> None:
    """Require an integer tensor."""
    check_tensor(name, value)
    if value.is_floating_point() or value.dtype == torch.bool:
        # .long() alone would turn 0.99999 into 0.
        fix = f"{name}.round().long()" if value.is_floating_point() else f"{name}.long()"
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}. Use {fix}.")


def check_range(name: str, values: Tensor, stop: int, fix: str) -> None:
    """Require integers in `[0, stop)`, where looking is free."""
    if is_free_to_read(values) and values.numel():
        for extreme in map(int, torch.aminmax(values)):
            if not 0 <= extreme < stop:
                raise ValueError(f"{name} must lie in [0, {stop - 1}], got {extreme}. {fix}")


def check_index(index: Tensor | None, mask: Tensor, segments: int | None) -> None:
    """Require each included position to name a segment, where looking is free."""
    if (
        index is not None
        and segments is not None
        and is_free_to_read(index)
        and is_free_to_read(mask)
    ):
        is_bad = ((index < 0) | (index >= segments)).logical_and(mask)
        if is_bad.any():
            raise ValueError(
                "index must lie in [0, num_segments) where included, got "
                f"{index.expand_as(is_bad)[is_bad][0]} with num_segments={segments}. "
                "Mask that position out, or raise num_segments."
            )


def check_non_negative(name: str, value: float) -> None:
    """Require a finite number that is 0 or more."""
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__} {value!r}.")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and non-negative, got {value}.")


def check_positive(name: str, value: float) -> None:
    """Require a finite number above 0."""
    check_non_negative(name, value)
    if value == 0:
        raise ValueError(f"{name} must be positive, got 0.")


def check_fraction(name: str, value: float) -> None:
    """Require a number in `[0, 1]`."""
    check_non_negative(name, value)
    if value > 1:
        raise ValueError(f"{name} must lie in [0, 1], got {value}.")


def as_int(name: str, value: int) -> int:
    """Require an integer, and widen it: in uint8, as `n.max()` may be, 255 + 1 is 0."""
    if isinstance(value, Tensor) and not value.ndim and not value.is_floating_point():
        # torch.jit.trace turns sizes into tensors, which must stay in its graph.
        return int(value) if has_values(value) else value.long()
    if not isinstance(value, (int, torch.SymInt, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__} {value!r}.")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def as_size(name: str, value: int, least: int = 1) -> int:
    """Require an integer of at least `least`."""
    value = as_int(name, value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return value


def check_flag(name: str, value: bool) -> None:
    """Require a bool, which also catches an argument passed in the wrong position."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__} {value!r}.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Require one of a few strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def check_dim(dim: Dim) -> Axes | None:
    """Check what can be checked of `dim` without a tensor, and return it as a tuple."""
    if dim is None:
        return None
    listed = dim if isinstance(dim, (list, tuple)) else (dim,)
    for axis in listed:
        if not isinstance(axis, (int, Integral)) or isinstance(axis, bool):
            raise TypeError(
                "dim must be an int, a list or tuple of ints, or None, "
                f"got {type(axis).__name__}. Weights go by keyword: weights=..."
            )
    axes = tuple(int(axis) for axis in listed)
    if not axes:
        raise ValueError(f"dim must name at least one axis, got {dim}. For all axes use dim=None.")
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim must name distinct axes, got {dim}.")
    return axes


def resolve_dim(dim: Dim, rank: int) -> Axes:
    """Turn `dim` into sorted axes that count from the front."""
    if type(dim) is int and -rank <= dim < rank:
        return (dim % rank,)
    listed = check_dim(dim)
    if listed is None:
        return tuple(range(rank))
    if not all(-rank <= axis < rank for axis in listed):
        raise IndexError(f"dim must lie in [{-rank}, {rank - 1}] for x of rank {rank}, got {dim}.")
    axes = tuple(axis for axis in range(rank) if axis in listed or axis - rank in listed)
    if len(axes) < len(listed):
        raise ValueError(f"dim must name distinct axes, got {dim} for x of rank {rank}.")
    return axes
