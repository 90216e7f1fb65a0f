"""Linear layers and matrix products. A padded axis that is summed over is zeroed first."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Labelled, from_right, listed
from ..layout import ApartError, Layout, UnsureError
from ..registry import repeatable, rule
from ..skipping import on_included_rows


def contract(
    call: Call, operands: Sequence[Labelled], labels: Sequence[Hashable]
) -> tuple[list[Tensor], Layout]:
    """The operands with no padding in the sums, and the layout of their product."""
    summed = list(
        dict.fromkeys(label for _, own in operands for label in own if label not in labels)
    )
    for x, own in operands:
        for other, theirs in operands:
            if isinstance(other, torch.nn.Parameter):
                call.mixes(
                    x,
                    [
                        a
                        for a, label in enumerate(own)
                        if label in theirs
                        and label in summed
                        and not call.layout(x).has_batch_in([a])
                    ],
                )
    inner = call.meet(operands, summed)
    layout = call.meet(operands, labels)
    if inner.has_batch_in(range(len(summed))):
        layout = layout._replace(is_pooled=True)
    cleaned = []
    for x, own in operands:
        axes = [axis for axis, label in enumerate(own) if label in summed]
        is_shared = call.layout(x).batch() is None and call.count > 1
        cleaned.append(x if is_shared else call.filled(x, axes))
    for factor in inner.padded():
        is_zeroed = any(
            y is not x and call.layout(x).padded([own.index(summed[factor.axis])])
            for y, (x, own) in zip(cleaned, operands, strict=True)
            if summed[factor.axis] in own
        )
        if not (is_zeroed or factor.holds.is_full()):  # type: ignore[union-attr]
            raise ApartError("it sums over a padded axis of tensors that have no batch axis")
    return cleaned, layout


def _weights(x: Tensor, *shape: int) -> Tensor:
    return torch.arange(float(torch.Size(shape).numel())).sin().view(shape).to(x)


@rule("F.linear", lambda f, x: f(x.mT, _weights(x, 3, 4), _weights(x, 3)))
@repeatable
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if call.layout(weight).factors or call.layout(bias).factors or weight.ndim != 2:
        raise ApartError("its weight is a batch, or has a padded axis", loses=True)
    last, layout = x.ndim - 1, call.layout(x)
    call.mixes(x, [last])
    result = layout.without([last], x.ndim)
    return call.give(
        on_included_rows(call, call.filled(x, [last]), result, weight, call.run), result
    )


@rule("F.bilinear", lambda f, x: f(x.mT, x.mT.sin(), _weights(x, 2, 4, 4)))
def bilinear(call: Call, x1: Tensor, x2: Tensor, *_: Any, **__: Any) -> Any:
    for x in (x1, x2):
        call.mixes(x, [x.ndim - 1])
    labelled = [(x, [*range(x.ndim - 1), name]) for x, name in ((x1, "i"), (x2, "j"))]
    return call.give(call.run(), call.meet(labelled, range(x1.ndim)))


def _matrices(left: Tensor, right: Tensor) -> tuple[list[Labelled], list[Hashable]]:
    rows, columns = ["row"] if left.ndim > 1 else [], ["column"] if right.ndim > 1 else []
    leading = list(range(-max(left.ndim, right.ndim, 2), -2))
    labelled: list[Labelled] = [
        (left, [*range(-left.ndim, -2), *rows, "sum"]),
        (right, [*range(-right.ndim, -2), "sum", *columns]),
    ]
    return labelled, [*leading, *rows, *columns]


def _multiplied(call: Call, left: Tensor, right: Tensor, layout: Layout, run: Any) -> Tensor:
    if right.ndim == 2 and left.ndim > 1 and not call.layout(right).factors:
        return on_included_rows(call, left, layout, right, lambda rows: run(rows, right))
    return run(left, right)


@rule("matmul bmm Tensor.__matmul__", lambda f, x: (f(x, x.mT), f(x.mT, x)))
@rule("mm", lambda f, x: f(x.mT.flatten(0, 1), _weights(x, 4, 2)).view(x.shape[0], -1, 2))
@rule("mv", lambda f, x: f(x.mT.flatten(0, 1), _weights(x, 4)).view(x.shape[0], -1))
@rule("dot", lambda f, x: x * (f(x[:, 0, 0], x[:, 0, 1]).detach().isnan().all() + 1))
@repeatable
def matmul(
    call: Call, left: Tensor, other: Any = None, *options: Any, mat2: Any = None, **named: Any
) -> Any:
    (left, right), layout = contract(call, *_matrices(left, mat2 if other is None else other))

    def run(left: Tensor, right: Tensor) -> Tensor:
        return call.function(left, right, *options, **named)

    return call.give(_multiplied(call, left, right, layout, run), layout)


@rule("baddbmm", lambda f, x: f(x[..., :1], x, x.mT, alpha=2))
@rule(
    "addmm",
    lambda f, x: f(_weights(x, 2), x.mT.flatten(0, 1), _weights(x, 4, 2)).view(x.shape[0], -1, 2),
)
@repeatable
def add_product(call: Call, base: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
    labelled, labels = _matrices(mat1, mat2)
    (left, right), layout = contract(call, labelled, labels)
    if options.get("beta", 1):
        layout = call.meet([*labelled, (base, labels[len(labels) - base.ndim :])], labels)

    def run(left: Tensor, right: Tensor) -> Tensor:
        return call.function(base, left, right, **options)

    y = _multiplied(call, left, right, layout, run) if base.ndim == 1 else run(left, right)
    return call.give(y, layout)


@rule("torch.einsum", lambda f, x: (f("b...t,bdt->b...d", x, x), f("bcs,bct->bst", x, x)))
def einsum(call: Call, equation: Any, *tensors: Any) -> Any:
    if not isinstance(equation, str):
        raise UnsureError("its axes are given as lists", loses=True)
    operands, (inputs, arrow, output) = listed(tensors), equation.replace(" ", "").partition("->")
    if not arrow:
        once = [
            letter for letter in sorted(inputs) if letter.isalpha() and inputs.count(letter) == 1
        ]
        output = "..." * ("..." in inputs) + "".join(once)

    def labels(term: str, rank: int) -> list[Hashable]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - rank, 0), *tail]

    labelled = [
        (x, labels(term, x.ndim)) for x, term in zip(operands, inputs.split(","), strict=True)
    ]
    if any(len(set(own)) < len(own) for _, own in labelled):
        raise ApartError("it takes a diagonal")
    dots = max(sum(isinstance(label, int) for label in own) for _, own in labelled)
    kept = labels(output, len(output.replace("...", "")) + dots * ("..." in output))
    cleaned, layout = contract(call, labelled, kept)
    return call.give(call.function(equation, *cleaned), layout)


@rule("outer ger", lambda f, x: x + f(torch.arange(4.0), torch.arange(x.shape[2]) / 2))
def outer(call: Call, left: Tensor, vec2: Tensor) -> Any:
    return call.give(call.run(), call.meet([(left, "i"), (vec2, "j")], "ij"))


@rule("torch.cdist", lambda f, x: f(x.mT, x.mT.sin() + 3))
def distances(call: Call, x1: Tensor, x2: Tensor, *_: Any, **__: Any) -> Any:
    if any(call.layout(x).padded([x.ndim - 1]) for x in (x1, x2)):
        raise ApartError("its coordinates are padded")
    labelled = [(x, [*range(-x.ndim, -2), name, "sum"]) for x, name in ((x1, "i"), (x2, "j"))]
    return call.give(
        call.run(), call.meet(labelled, [*range(-max(x1.ndim, x2.ndim), -2), "i", "j"])
    )


@rule("cross linalg.cross", lambda f, x: f(x[:, :3], x[:, 1:], dim=1))
def cross(call: Call, x: Tensor, other: Tensor, dim: Any = None) -> Any:
    if dim is None and call.name == "cross":  # it takes the first axis of size 3
        dim = x.shape.index(3)
    call.mixes(x, [(-1 if dim is None else dim) % x.ndim])
    labels = range(-max(x.ndim, other.ndim), 0)
    return call.give(call.run(), call.meet([(t, from_right(t)) for t in (x, other)], labels))
