"""Cross-entropy over classes on the last axis."""

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from .._core.alignment import align, as_bool, check_device, from_left, with_rank
from .._core.checks import as_int, check_integers, check_non_negative, check_tensor, check_values
from .._core.dtypes import cast, loss_dtype
from .._core.runtime import has_values, is_eager_in_reverse_mode
from .._core.slices import Slices
from .._functional.rows import map_rows
from .._kernels.primitives.fill import fill
from .._kernels.primitives.logsumexp import NegativeLogLikelihood
from .._kernels.primitives.softmax import Softmax
from .chunks import rows_in_a_chunk, score_in_chunks
from .tally import Reduction, Tally, TensorReduction, reduce_loss
from .terms import Average, Averaging, LossOptions, Terms

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(LossOptions, total=False):
    class_weight: Tensor | None
    ignore_index: int | None
    label_smoothing: float


class _LinearOptions(_Options, total=False):
    bias: Tensor | None


@overload
def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[_Options]",
) -> Tally: ...
@overload
def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: Reduction,
    **options: "Unpack[_Options]",
) -> Tensor | Tally: ...
def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """The cross-entropy of the included positions. Excluded logits and labels may be anything.

    Args:
        logits: `[*, classes]`, with the classes last.
        target: Integer labels `[*]`, or probabilities `[*, classes]`.
        mask: Over the leading axes of `[*]`. None includes every position.
        class_weight: `[classes]`, torch's `weight`. As in torch, a label counts in the
            denominator by its class's weight, and a row of probabilities counts once.
        ignore_index: A label that excludes its position, as the mask does, or None.
        label_smoothing: As in torch.
        weights, average, count_empty, reduction, segments: As in `masked_mse_loss`.

    Returns:
        At least float32. It is 0, with zero gradients, if nothing is included.

    Example:
        >>> masked_cross_entropy(torch.zeros(1, 2, 4), torch.tensor([[3, -100]]))
        tensor(1.3863)
    """
    check_values("logits", logits, min_rank=2)
    labels = _Labels(logits, logits.shape[-1], target, class_weight, ignore_index, label_smoothing)
    mask, weights = labels.align(mask, weights)
    terms = labels.terms(labels.score(logits, mask, labels.target), mask, weights)
    return reduce_loss(terms, Averaging(average, count_empty, segments), reduction)


@overload
def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: TensorReduction = ...,
    **options: "Unpack[_LinearOptions]",
) -> Tensor: ...
@overload
def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: Literal["tally"],
    **options: "Unpack[_LinearOptions]",
) -> Tally: ...
@overload
def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    mask: Tensor | None = ...,
    *,
    reduction: Reduction,
    **options: "Unpack[_LinearOptions]",
) -> Tensor | Tally: ...
def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    reduction: Reduction = "mean",
    segments: Tensor | None = None,
) -> Tensor | Tally:
    """`masked_cross_entropy(F.linear(hidden, weight, bias), ...)`, projecting included rows only.

    In eager mode it projects a chunk of rows at a time, so it never holds all the logits, and an
    accelerator waits once to learn which rows. Compiled or transformed, it projects every row
    and never waits.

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
    check_device("weight", weight, hidden)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must be [classes, {hidden.shape[-1]}] for hidden of shape "
            f"{list(hidden.shape)}, got {list(weight.shape)}. Pass nn.Linear's weight untransposed."
        )
    _check_per_class("bias", bias, weight.shape[0], hidden)
    labels = _Labels(hidden, weight.shape[0], target, class_weight, ignore_index, label_smoothing)
    mask, weights = labels.align(mask, weights)

    def reduced(loss: Tensor, reduction: Reduction) -> Any:
        terms = labels.terms(loss, mask, weights)
        return reduce_loss(terms, Averaging(average, count_empty, segments), reduction)

    # Probabilities are as large as the logits anyway.
    is_plain = not (labels.is_soft or (class_weight is not None and class_weight.requires_grad))
    can_chunk = is_plain and has_values(hidden) and has_values(mask) and is_eager_in_reverse_mode()
    most = 2 * rows_in_a_chunk(len(weight))  # two chunks would save nothing

    def score(rows: Tensor, included: Tensor, target: Tensor, shares: Any = None) -> Tensor:
        if not (can_chunk and target.numel() > most):
            return labels.score(F.linear(rows, weight, bias), included, target)
        given = (rows.flatten(0, -2), weight, bias, target.flatten())
        shares = None if shares is None else shares.flatten()
        return score_in_chunks(of_included, *given, shares).view(target.shape)

    def of_included(logits: Tensor, target: Tensor) -> Tensor:
        return labels.score(logits, torch.ones_like(target, dtype=torch.bool), target)

    if not (has_values(hidden) and has_values(mask)):
        return reduced(score(fill(hidden, mask, 0), mask, labels.target), reduction)
    given = [hidden, mask, labels.target]
    is_reduced = reduction != "none" and torch.is_grad_enabled()
    if can_chunk and is_reduced and mask.numel() > most:
        # A reduced loss is linear in the rows' losses, so each row's share is known beforehand.
        with saved_tensors_hooks(Tensor.detach, lambda x: x):
            each = torch.zeros_like(mask, dtype=loss_dtype(hidden), requires_grad=True)
            given += torch.autograd.grad(reduced(each, "tally").total, each)
    return reduced(map_rows(score, mask, *given), reduction)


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
        ignore_index: int | None,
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
        self.positions, self.classes, self.class_weight = positions, classes, class_weight
        self.ignore_index = None if ignore_index is None else as_int("ignore_index", ignore_index)
        self.smoothing = smoothing

    def align(self, mask: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The full mask of scored positions, and aligned weights."""
        if self.is_soft or self.ignore_index is None:
            scored = self.target.new_ones(self.positions, dtype=torch.bool)
        else:
            scored = self.target != self.ignore_index
        if mask is not None:
            mask = from_left("mask", as_bool(mask), scored)
            scored = scored.logical_and(with_rank(mask, scored.ndim))
        return (scored, None) if weights is None else align(from_left, scored, scored, weights)

    def terms(self, loss: Tensor, mask: Tensor, weights: Tensor | None) -> Terms:
        """Each label counts in the denominator by its class's weight."""
        if self.is_soft or self.class_weight is None:
            return Terms.of(loss, mask, weights)
        counts_as = cast(self.class_weight, loss.dtype)[self.target.where(mask, 0)]
        if weights is not None:
            counts_as = counts_as * with_rank(weights, mask.ndim).where(mask, 0)
        return Terms.of(loss, mask, weights, counts_as)

    def score(self, logits: Tensor, mask: Tensor, target: Tensor) -> Tensor:
        """The loss at each position, and 0 where excluded."""
        dtype, smoothing = loss_dtype(logits), self.smoothing
        class_weight = None if self.class_weight is None else cast(self.class_weight, dtype)
        if not self.is_soft:
            loss = NegativeLogLikelihood()(logits, mask, target)
            loss = loss if class_weight is None else loss * class_weight[target.where(mask, 0)]
            if not smoothing:
                return loss

        classes = Slices((logits.ndim - 1,))
        logs = fill(Softmax(classes, is_log=True)(cast(logits, dtype), mask), mask, 0)
        logs = logs if class_weight is None else logs * class_weight
        if self.is_soft:
            loss = -(logs * cast(fill(target, mask, 0), dtype)).sum(-1)
        if smoothing:
            loss = (1 - smoothing) * loss - smoothing / self.classes * logs.sum(-1)
        return loss
