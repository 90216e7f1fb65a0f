"""Cross-entropy over classes on the last axis."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import runtime
from .._core.alignment import align, check_device, from_left
from .._core.checks import (
    check_integers,
    check_non_negative,
    check_range,
    check_tensor,
    check_values,
)
from .._core.dtypes import cast, loss_dtype
from .._core.rows import map_rows
from .._core.select import keep
from .elementwise import Loss
from .tally import reduce_loss


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The cross-entropy of the included positions. Excluded logits and labels may be anything.

    Args:
        logits: `[*, classes]`, with the classes last.
        target: Integer labels `[*]`, or probabilities `[*, classes]`.
        mask: Over the leading axes of `[*]`. None includes every position.
        class_weight: `[classes]`, torch's `weight`. As in torch, a label counts in the
            denominator by its class's weight, and a row of probabilities counts once.
        ignore_index: A label that excludes its position, as the mask does.
        label_smoothing: As in torch.
        weights, average, count_empty, reduction: As in `masked_mse_loss`.

    Returns:
        At least float32. It is 0, with zero gradients, if nothing is included.

    Example:
        >>> masked_cross_entropy(torch.zeros(1, 2, 4), torch.tensor([[3, -100]]))
        tensor(1.3863)
    """
    check_values("logits", logits, min_rank=2)
    labels = _Labels(logits, logits.shape[-1], target, class_weight, ignore_index, label_smoothing)
    mask, weights = labels.align(mask, weights)
    loss = labels.score(logits, mask, lambda rows: rows, drop=runtime.can_tune(logits, mask))
    return reduce_loss(loss, mask, weights, average, count_empty, reduction, labels.counts_as(mask))


def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
    reduction: str = "mean",
) -> Loss:
    """`masked_cross_entropy(F.linear(hidden, weight, bias), ...)`, projecting included rows only.

    In eager mode time and memory follow the number of included positions, and an accelerator
    waits once to learn it. Compiled or transformed, it projects every row and never waits.

    Args:
        hidden: `[*, features]`.
        weight: `[classes, features]`, as in `nn.Linear`.
        bias: `[classes]`.
        target, mask and the rest: As in `masked_cross_entropy`.

    Example:
        >>> hidden, head = torch.ones(1, 2, 8), torch.zeros(4, 8)
        >>> masked_linear_cross_entropy(hidden, head, torch.tensor([[3, -100]]))
        tensor(1.3863)
    """
    check_values("hidden", hidden, min_rank=2)
    check_tensor("weight", weight)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must be [classes, {hidden.shape[-1]}] for hidden of shape "
            f"{list(hidden.shape)}, got {list(weight.shape)}. Pass nn.Linear's weight untransposed."
        )
    _check_per_class("bias", bias, weight.shape[0], hidden)
    labels = _Labels(hidden, weight.shape[0], target, class_weight, ignore_index, label_smoothing)
    mask, weights = labels.align(mask, weights)
    drop = runtime.has_values(hidden) and runtime.has_values(mask)
    loss = labels.score(hidden, mask, lambda rows: F.linear(rows, weight, bias), drop)
    return reduce_loss(loss, mask, weights, average, count_empty, reduction, labels.counts_as(mask))


def _check_per_class(name: str, tensor: Tensor | None, classes: int, x: Tensor) -> None:
    if tensor is not None:
        check_tensor(name, tensor)
        check_device(name, tensor, x)
        if tensor.shape != (classes,):
            raise ValueError(f"{name} must have shape [{classes}], got {list(tensor.shape)}.")


class _Labels:
    """A checked target for the positions of `x` `[*, width]`, and the options for scoring it."""

    def __init__(
        self,
        x: Tensor,
        classes: int,
        target: Tensor,
        class_weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
    ) -> None:
        check_tensor("target", target)
        check_device("target", target, x)
        _check_per_class("class_weight", class_weight, classes, x)
        check_non_negative("label_smoothing", smoothing)
        if smoothing > 1:
            raise ValueError(f"label_smoothing must lie in [0, 1], got {smoothing}.")
        self.is_soft = target.is_floating_point()
        positions = x.shape[:-1]
        if target.shape != ((*positions, classes) if self.is_soft else positions):
            raise ValueError(
                f"target must be integer labels {list(positions)} or floating probabilities "
                f"{[*positions, classes]}, got {target.dtype} {list(target.shape)}. Classes go on "
                "the last axis: for torch's [N, C, L] layout, pass logits.movedim(1, -1)."
            )
        if not self.is_soft:
            check_integers("target", target)
        self.target = target if self.is_soft else target.long()
        self.classes, self.class_weight = classes, class_weight
        self.ignore_index, self.smoothing = ignore_index, smoothing

    def align(self, mask: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The full mask of scored positions, and aligned weights."""
        if self.is_soft:
            scored = self.target.new_ones(self.target.shape[:-1], dtype=torch.bool)
        else:
            scored = self.target != self.ignore_index
        if mask is not None:
            scored = scored & align(from_left, scored, mask)[0]
        return align(from_left, scored, scored, weights)

    def counts_as(self, mask: Tensor) -> Tensor | None:
        """What each position adds to the denominator, if that is not 1."""
        if self.is_soft or self.class_weight is None:
            return None
        return keep(self.class_weight[keep(self.target, mask)], mask)

    def score(
        self, x: Tensor, mask: Tensor, project: Callable[[Tensor], Tensor], drop: bool
    ) -> Tensor:
        """The loss at each position. Excluded rows are dropped if `drop`, or else zeroed."""
        if drop:
            return map_rows(
                lambda rows, target: self._score(project(rows), target), mask, x, self.target
            )
        rows = keep(x, mask.unsqueeze(-1)).flatten(0, -2)
        target = keep(self.target, mask.unsqueeze(-1) if self.is_soft else mask)
        return self._score(project(rows), target.flatten(0, mask.ndim - 1)).view(mask.shape)

    def _score(self, logits: Tensor, target: Tensor) -> Tensor:
        # Spelled out, because F.cross_entropy with reduction="none" does not export to ONNX.
        dtype = loss_dtype(logits)
        logs = logits.log_softmax(1, dtype)
        class_weight = None if self.class_weight is None else cast(self.class_weight, dtype)

        def over_classes(terms: Tensor) -> Tensor:
            return (terms if class_weight is None else terms * class_weight).sum(1)

        if self.is_soft:
            score = over_classes(logs * cast(target, dtype))
        else:
            check_range("target", target, self.classes, "Mask that label out, or use ignore_index.")
            score = logs.gather(1, target.unsqueeze(1)).squeeze(1)
            score = score if class_weight is None else score * class_weight[target]
        if self.smoothing:
            score = (1 - self.smoothing) * score + self.smoothing / self.classes * over_classes(
                logs
            )
        return -score
