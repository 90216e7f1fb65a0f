"""Sums of products. Along a padded axis that is summed, both sides are made 0."""

import string
from typing import Any

import torch
from torch import Tensor

from ..registry import broadcast, rule, same
from ..sizes import Expr
from ..traced import is_fixed
from ..values import Call, Value


@rule("linear.default", lambda _, x, weight, bias: [*x.shape[:-1], len(weight)])
def _linear(call: Call, x: Value, *_: Any) -> list[Value]:
    """The rewrite has left only weights that all samples share, and a last axis of fixed size."""
    x = x.tamed(call.needs_grad)
    return call.give(call.run(x), is_batched=x.is_batched, is_tame=x.is_tame)


def _multiplied(_: Any, a: Tensor, b: Tensor) -> list[Any]:
    same(a.shape[-1], b.shape[-2])
    return [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]


@rule("matmul.default", _multiplied)
def _matmul(call: Call, a: Value, b: Value) -> list[Value]:
    shape, example = call.out.shape, call.out.example
    inner = min(a.shape[-1], b.shape[-2], key=lambda size: isinstance(size, Expr))
    a = a.towards([*shape[:-1], inner], [*example[:-1], a.slot.example[-1]])
    b = b.towards([*shape[:-2], inner, shape[-1]], [*example[:-2], *b.slot.example[-2:]])
    a, b = (x.filled(0) if isinstance(inner, Expr) else x.tamed(call.needs_grad) for x in (a, b))
    y = call.run(a.with_rank(len(shape)), b.with_rank(len(shape)))
    return call.give(y, is_batched=a.is_batched or b.is_batched, is_tame=a.is_tame and b.is_tame)


def spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str, str]:
    """The labels of the operands and the result, with none left implicit, and a spare one."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = left.split(",")
    counts = [
        rank - len(term) + 3 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)
    ]
    dots = spare[1 : 1 + max(counts)]
    if not arrow:
        right = "..." + "".join(sorted(a for a in left if a.isalpha() and left.count(a) == 1))
    terms = [
        own.replace("...", dots[len(dots) - n :]) for own, n in zip(terms, counts, strict=True)
    ]
    return terms, right.replace("...", dots), spare[0]


def _summed(_: Any, equation: str, tensors: list[Tensor], path: Any) -> list[Any]:
    terms, result, _ = spelled_out(equation, [x.ndim for x in tensors])
    sizes: dict[str, Any] = {}
    for term, x in zip(terms, tensors, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    return [sizes[label] for label in result]


@rule("einsum", _summed)
def _einsum(call: Call, equation: str, operands: list[Value], path: Any) -> list[Value]:
    terms, result, samples = spelled_out(equation, [x.rank for x in operands])
    known = dict(zip(result, zip(call.out.shape, call.out.example, strict=True), strict=True))
    for term, x in zip(terms, operands, strict=True):
        for label, size, example in zip(term, x.shape, x.slot.example, strict=True):
            old, seen = known.get(label, (1, 1))
            if label not in result and (old == 1 or example > seen):
                known[label] = size, example
    given = []
    for term, x in zip(terms, operands, strict=True):
        x = x.towards(*zip(*map(known.get, term), strict=True)) if term else x
        is_summed = any(term[axis] not in result for axis in x.slot.ragged())
        given.append(x.filled(0) if is_summed else x.tamed(call.needs_grad))
    is_batched = any(x.is_batched for x in given)
    left = ",".join(samples * x.is_batched + term for term, x in zip(terms, given, strict=True))
    y = call.batch.call(
        torch.einsum, f"{left}->{samples * is_batched}{result}", *[x.data for x in given]
    )
    return call.give(y, is_batched=is_batched, is_tame=all(x.is_tame for x in given))


def _grouped(_: Any, rows: Tensor, weights: Tensor, ends: Any, *rest: Any) -> Any:
    is_plain = (
        rows.ndim == 2 and weights.ndim == 3 and is_fixed(weights) and rest[:1] in ((), (None,))
    )
    return [rows.shape[0], weights.shape[2]] if is_plain else NotImplemented


@rule("_grouped_mm", _grouped)
def grouped_product(call: Call, x: Value, weights: Value, ends: Value, *_: Any) -> list[Value]:
    """As a mixture of experts has it. The rows of all samples are sorted by their group."""
    batch, own = call.batch, ends.batched()
    groups = (batch.steps(x.shape[0], 1) >= own.unsqueeze(1)).sum(2)  # the padding's comes last
    order = groups.flatten().argsort()
    y = call.run(x.filled(0).batched().flatten(0, 1)[order], weights, own.sum(0).int())
    return call.give(
        y[order.argsort()].reshape(call.widths(is_batched=True)), is_batched=True, is_tame=False
    )


def _distances(_: Any, a: Tensor, b: Tensor, *__: Any) -> list[Any]:
    return [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]]


@rule("cdist _cdist_forward", _distances)
def _cdist(call: Call, a: Value, b: Value, order: float, _: Any) -> list[Value]:
    """Without the matrix product, whose rounding torch would choose by the padded size."""
    leading, example, rank = call.out.shape[:-2], call.out.example[:-2], len(call.out.shape)
    sides = [x.towards([*leading, *x.shape[-2:]], [*example, *x.slot.example[-2:]]) for x in (a, b)]
    one, other = (x.tamed(call.needs_grad).with_rank(rank) for x in sides)
    if call.batch.is_portable:  # ONNX has no such kernel, and a compiler fuses the differences
        y = call.batch.call(
            torch.linalg.vector_norm, one.unsqueeze(-2) - other.unsqueeze(-3), order, -1
        )
    else:
        y = call.batch.call(torch.cdist, one, other, order, "donot_use_mm_for_euclid_dist")
    return call.give(y, is_batched=any(x.is_batched for x in sides), is_tame=False)
