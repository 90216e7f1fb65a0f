"""Keeping the included rows packed from one product to the next, through activations and norms.

The model is handed a placeholder: a tensor of the right shape that holds one NaN. A call that
treats each row by itself runs on the packed rows. Before any other call, the placeholder gets its
values. Should anything read it unseen, or be able to ask for a gradient that went round it, the
pass is given up, and the model runs without placeholders from then on.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._functional.rows import Rows
from .call import Call
from .layout import Layout
from .registry import ENTRY_BY_ENTRY, Rule
from .rules.pointwise import is_in_place

_NORMS = {"layer_norm", "rms_norm"}
_REDUCTIONS = {"mean", "sum", "var", "std", "amax"}
_CONVERSIONS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
# What a placeholder answers rightly by itself.
FORM = {"shape", "size", "numel", "dim", "ndim", "dtype", "device", "requires_grad", "is_nested"}
FORM |= {"is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "layout", "__hash__"}


class PlaceholderError(BaseException):
    """It is no Exception, so that the model does not catch it."""


class Packed(NamedTuple):
    placeholder: weakref.ref[Tensor]
    rows: Rows
    values: Tensor


def _placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    y = like.new_empty_strided(shape, [0] * len(shape))
    y.as_strided((), ()).fill_(math.nan)
    return y


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, rows: Rows, shape: Sequence[int]) -> Tensor:
        ctx.rows = rows
        return _placeholder(packed, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rows.pack(grad.reshape(-1, grad.shape[-1])), None, None


class Deferred:
    """The placeholders of one forward pass."""

    def __init__(self, is_on: bool = False) -> None:
        self._is_on, self._has_grad = is_on, torch.is_grad_enabled()
        self.was_used = False
        self.pending: dict[int, Packed] = {}
        self._bypassed: list[weakref.ref[Tensor]] = []  # which a gradient goes round

    def _may_defer(self) -> bool:
        """Not within an autograd function, whose result gets another gradient."""
        return self._is_on and torch.is_grad_enabled() == self._has_grad

    def give(self, rows: Rows, packed: Tensor, leading: Sequence[int]) -> Tensor:
        shape = (*leading, packed.shape[-1])
        if not (self._may_defer() and packed.is_floating_point()):
            return rows.unpack(packed).view(shape)
        y = (
            _Defer.apply(packed, rows, shape)
            if packed.requires_grad
            else _placeholder(packed, shape)
        )
        key, pending, self.was_used = id(y), self.pending, True
        pending[key] = Packed(weakref.ref(y, lambda _: pending.pop(key, None)), rows, packed)
        return y

    def take(self, x: Tensor, rows: Rows) -> Tensor:
        """The included rows of any tensor."""
        known = self.pending.get(id(x))
        if known is None or known.rows is not rows or not self._may_defer():
            self.fill([x])
            return rows.pack(x.reshape(-1, x.shape[-1]))
        if x.requires_grad:
            self._bypassed.append(weakref.ref(x))
        return known.values

    def fill(self, values: Iterable[Any]) -> None:
        for x in values:
            if (known := self.pending.pop(id(x), None)) is not None:
                x.data = known.rows.unpack(known.values.detach()).view(x.shape)

    def stop(self) -> None:
        self._is_on = False
        self.fill([known.placeholder() for known in list(self.pending.values())])

    def check_hook(self, x: Tensor) -> None:
        if any(own() is x for own in self._bypassed):
            raise PlaceholderError

    def check_result(self, tensors: Iterable[Tensor]) -> None:
        if any(own() is not None for own in self._bypassed):
            raise PlaceholderError
        for y in tensors if self.was_used else ():
            if y.is_floating_point() and y.numel() and y.detach().amax().isnan():
                raise PlaceholderError

    def on_rows(
        self, call: Call, rule: Rule | None, seen: Sequence[tuple[Tensor, Layout]]
    ) -> Tensor | None:
        """The call's result, if it has a placeholder and treats each row by itself."""
        x = next((x for x, _ in seen if id(x) in self.pending), None)
        if x is None or rule is None or not self._may_defer():
            return None
        rows, leading, layout = self.pending[id(x)].rows, x.shape[:-1], call.layout(x)
        operands = [*call.args, *call.kwargs.values()]
        if not _is_rowwise(call, rule, x) or call.kwargs.get("inplace") or "out" in call.kwargs:
            return None
        batches = {id(own) for own, _ in seen}
        for other in operands:
            if id(other) in batches:
                own = call.layout(other)
                if other.shape[:-1] != leading or own[:2] != layout[:2] or own.lost_in is not None:
                    return None
            elif isinstance(other, Tensor) and other.ndim > 1:
                return None
        given = [self.take(own, rows) if id(own) in batches else own for own in operands]
        if call.function is F.dropout and call.kwargs["training"] and call.kwargs["p"]:
            # The same draws as for the padded batch.
            y = given[0] * self.take(call.run(x.new_ones(x.shape)), rows)
        else:
            y = call.run_with(given)
        same = next((old for old, new in zip(operands, given, strict=True) if new is y), None)
        return call.give(self.give(rows, y, leading) if same is None else same, layout)


def _is_rowwise(call: Call, rule: Rule, x: Tensor) -> bool:
    name, args, kwargs = call.name, call.args, call.kwargs
    if rule.follow in ENTRY_BY_ENTRY:
        return (
            not is_in_place(call)
            and name != "detach"
            and len(args) + len(kwargs) > (name == "where")
        )
    if not args or args[0] is not x:
        return False
    if name in _NORMS:
        return len(args) > 1 and not isinstance(args[1], int) and len(args[1]) == 1
    if name in _REDUCTIONS:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return dim == -1 and bool(kwargs.get("keepdim"))
    if name in _CONVERSIONS:
        return len(args) + len(kwargs) == 1 + (name in ("to", "type", "type_as")) and all(
            isinstance(own, torch.dtype) or (isinstance(own, Tensor) and own.is_cpu)
            for own in (*args[1:], *kwargs.values())
        )
    return call.function is F.dropout
