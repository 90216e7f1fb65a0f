"""Solving and factoring square matrices. An identity in the padding leaves them alone."""

from typing import Any

import torch
from torch import Tensor

from ..registry import Shapes, broadcast, rule, same
from ..values import Call, Data, Value


def _square(a: Tensor) -> list[Any]:
    size = same(*a.shape[-2:])
    return [*a.shape[:-2], size, size]


def _with_identity(x: Value, size: Any) -> Value:
    x, batch = x.fitted(-1, size).fitted(-2, size), x.batch
    if not x.is_padded:
        return x
    identity = (batch.steps(size, 1) == batch.steps(size)).to(x.slot.dtype)
    data = batch.call(torch.where, batch.mask(x.shape), x.data, identity)
    return x.like(data, is_batched=True, is_tame=True)


@rule(
    "linalg_inv.default linalg_cholesky.default linalg_matrix_exp.default",
    lambda _, a, *__: _square(a),
)
def _of_a_matrix(call: Call, a: Value, *_: Any) -> list[Value]:
    a = _with_identity(a, call.out.shape[-1])
    return call.give(call.run(a), is_batched=a.is_batched, is_tame=True)


@rule("linalg_det.default linalg_slogdet.default", lambda _, a: _square(a)[:-2])
def _determinant(call: Call, a: Value) -> list[Value]:
    a = _with_identity(a, a.shape[-1])
    return call.give(call.run(a), is_batched=a.is_batched, is_tame=True)


def _solved(a: Tensor, b: Tensor, is_left: bool) -> Any:
    size = same(_square(a)[-1], b.shape[-2 if is_left else -1])
    own = [size, b.shape[-1]] if is_left else [b.shape[-2], size]
    return Shapes([[*broadcast(a.shape[:-2], b.shape[:-2]), *own]])


def _sides(call: Call, a: Value, b: Value, is_left: bool) -> list[Data]:
    """Both have the result's leading axes, or torch could take `b` for a batch of vectors."""
    shape, example = call.out.shape, call.out.example
    size = shape[-2 if is_left else -1]
    a = a.towards([*shape[:-2], *a.shape[-2:]], [*example[:-2], *a.slot.example[-2:]])
    sides = _with_identity(a, size), b.towards(shape, example).filled(0)
    leading = call.widths(is_batched=True)[:-2]
    return [x.with_rank(len(shape)).expand(*leading, -1, -1) for x in sides]


@rule("linalg_solve.default", lambda _, a, b, is_left: _solved(a, b, is_left))
def _solve(call: Call, a: Value, b: Value, is_left: bool) -> list[Value]:
    """The rewrite has made `b` a matrix."""
    return call.give(call.run(*_sides(call, a, b, is_left)), is_batched=True, is_tame=True)


@rule("linalg_solve_triangular.default", lambda _, a, b, __, is_left, ___: _solved(a, b, is_left))
def _solve_triangular(
    call: Call, a: Value, b: Value, _: bool, is_left: bool, __: bool
) -> list[Value]:
    return call.give(call.run(*_sides(call, a, b, is_left)), is_batched=True, is_tame=True)


@rule("cholesky_solve.default", lambda _, b, a, __: _solved(a, b, True))
def _solve_by_factor(call: Call, b: Value, a: Value, _: bool) -> list[Value]:
    return call.give(call.run(*_sides(call, a, b, True)[::-1]), is_batched=True, is_tame=True)
