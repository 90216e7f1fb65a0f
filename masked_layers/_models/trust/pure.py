"""The commonest torch calls that write nothing and draw nothing, so that nobody need watch them."""

from collections.abc import Collection
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._core.runtime import PLAIN_TYPES

_FUNCTIONS = """add sub mul div neg pow rsqrt sqrt exp tanh sigmoid matmul bmm sum mean softmax cat
    stack where view reshape expand transpose permute unsqueeze squeeze split chunk unbind
    contiguous to float type_as size dim numel is_floating_point __getitem__ __pow__ __rsub__"""
_PROPERTIES = ("shape", "dtype", "device", "ndim")
_PURE = {F.linear, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}
_PURE |= {
    getattr(owner, name)
    for name in _FUNCTIONS.split()
    for owner in (torch, Tensor)
    if callable(getattr(owner, name, None))
}
_NESTING = {list, tuple}
_ORDINARY = {*PLAIN_TYPES, bool, int, float, str, slice, NoneType, EllipsisType}
_ORDINARY |= {torch.Size, torch.dtype, torch.device}


def _are_ordinary(values: Collection[Any]) -> bool:
    """A subclass of `Tensor` may do anything in any call."""
    others = {*map(type, values)} - _ORDINARY
    return not others or (
        others <= _NESTING and all(_are_ordinary(own) for own in values if type(own) in others)
    )


def is_pure(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function not in _PURE or "out" in kwargs:
        return False
    values = (*args, *kwargs.values())
    return _ORDINARY.issuperset(map(type, values)) or _are_ordinary(values)
