"""The batching rules, by family. Each is written once, and autograd derives its gradient."""

from ...._core.tracing import Operator
from ..registry import RULES, Rule, operators
from . import (
    along,
    attention,
    by_sample,
    indexing,
    losses,
    matrices,
    norms,
    pointwise,
    products,
    recurrent,
    shapes,
    windows,
)

__all__ = [
    "along",
    "attention",
    "by_sample",
    "indexing",
    "losses",
    "matrices",
    "norms",
    "products",
    "recurrent",
    "shapes",
    "windows",
]


def rule_for(op: Operator) -> Rule | None:
    if op.name() == "transformers::grouped_mm_fallback":  # its stand-in while it is captured
        op = next(iter(operators("_grouped_mm")), op)
    return pointwise.POINTWISE if pointwise.is_pointwise(op) else RULES.get(op)
