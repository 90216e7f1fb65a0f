"""A mean that is not yet divided, and the three ways to average a loss."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._core.alignment import align, from_left
from .._core.checks import check_choice, check_flag, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks
from .._core.counts import has_any, total_weight
from .._core.dtypes import cast, loss_dtype, widest_float
from .._core.reduce import weighted_sum
from .._core.runtime import is_free_to_read
from .._core.select import keep

AVERAGES = ("token", "sequence", "sequence_sum")


@dataclass(init=False, eq=False)
class Tally:
    """A mean that is not yet divided, so that tallies of parts add up to that of the whole.

    `a + b` and `sum(tallies)` work, and add in float64: float32 would stop counting at 2^24.
    A tally is a pytree, so compiled and transformed functions can take and return it.

    Args:
        total: The numerator, a tensor or a number.
        weight: The denominator, of the same shape.

    Example:
        >>> first = Tally.of(torch.tensor([8.0, 0.0, 0.0]), torch.tensor([1, 0, 0]))
        >>> second = Tally.of(torch.tensor([2.0, 2.0, 2.0]), torch.tensor([1, 1, 1]))
        >>> (first + second).mean()
        tensor(3.5000)
    """

    total: Tensor
    weight: Tensor

    def __init__(self, total: Tensor | float, weight: Tensor | float) -> None:
        device = next((part.device for part in (total, weight) if isinstance(part, Tensor)), None)
        self.total, self.weight = (
            _as_part("total", total, device),
            _as_part("weight", weight, device),
        )
        if self.total.shape != self.weight.shape:
            raise ValueError(
                f"total and weight must have one shape, got {list(self.total.shape)} and "
                f"{list(self.weight.shape)}. To tally per-entry losses, use Tally.of(loss, mask)."
            )
        self._dtype = loss_dtype(total if isinstance(total, Tensor) else torch.empty(0))

    @classmethod
    def _from_parts(cls, total: Tensor, weight: Tensor, dtype: torch.dtype) -> Tally:
        """Build without checks, remembering the dtype of the loss for `mean`."""
        tally = object.__new__(cls)
        tally.total, tally.weight, tally._dtype = total, weight, dtype
        return tally

    @classmethod
    def of(
        cls,
        loss: Tensor,
        mask: Tensor,
        *,
        weights: Tensor | None = None,
        average: str = "token",
        count_empty: bool = False,
    ) -> Tally:
        """Tally per-entry losses.

        Args:
            loss: Rank 1 or more. A row is one index along axis 0.
            mask: Over the leading axes of `loss`. An axis may have size 1.
            weights: Non-negative, and lined up as `mask` is.
            average: "token" counts every entry once. "sequence" is the mean of each row's mean,
                and "sequence_sum" the mean of each row's sum.
            count_empty: Whether a row with nothing included counts as a row, with loss 0.
        """
        check_values("loss", loss)
        return tally_aligned(loss, *align(from_left, loss, mask, weights), average, count_empty)

    def mean(self) -> Tensor:
        """`total / weight` in the dtype of the loss, or 0 if the weight is 0."""
        if is_free_to_read(self.weight) and not self.weight.ndim and self.weight.item():
            return cast(self.total / self.weight, self._dtype)
        is_empty = self.weight == 0
        mean = self.total.masked_fill(is_empty, 0) / self.weight.masked_fill(is_empty, 1)
        return cast(mean, self._dtype)

    def detach(self) -> Tally:
        """The same tally, cut from the graph."""
        return Tally._from_parts(self.total.detach(), self.weight.detach(), self._dtype)

    def all_reduce(self, process_group: ProcessGroup = None) -> Tally:
        """The detached sum over all ranks, in one collective that every rank must call."""
        parts = torch.stack([_widen(self.total), _widen(self.weight)]).detach()
        total, weight = sum_over_ranks(parts, process_group)
        return Tally._from_parts(total, weight, self._dtype)

    def __add__(self, other: Tally | int) -> Tally:
        if isinstance(other, Tally):
            return Tally._from_parts(
                _widen(self.total) + other.total,
                _widen(self.weight) + other.weight,
                torch.promote_types(self._dtype, other._dtype),
            )
        if isinstance(other, int) and other == 0:  # where sum() starts
            return self
        raise TypeError(
            f"A Tally adds only to another Tally, got {type(other).__name__}. Add to "
            "tally.mean() instead, or see window_scales for terms with their own denominators."
        )

    def __radd__(self, other: Tally | int) -> Tally:
        return self.__add__(other)


def _widen(part: Tensor) -> Tensor:
    return cast(part, widest_float(part.device))


def _as_part(name: str, part: Tensor | float, device: torch.device | None) -> Tensor:
    if isinstance(part, Tensor):
        return cast(part, loss_dtype(part)) if part.is_floating_point() else _widen(part)
    if not isinstance(part, (int, float)):
        raise TypeError(f"{name} must be a tensor or a number, got {type(part).__name__}.")
    device = device or torch.get_default_device()
    return torch.full((), part, dtype=widest_float(device), device=device)


def _unflatten(parts: Iterable[Tensor], is_double: bool) -> Tally:
    total, weight = parts
    return Tally._from_parts(total, weight, torch.float64 if is_double else torch.float32)


# The context is a bool because torch.export stores it as JSON.
pytree.register_pytree_node(
    Tally,
    lambda tally: ([tally.total, tally.weight], tally._dtype == torch.float64),
    _unflatten,
    serialized_type_name="masked_layers.Tally",
    flatten_with_keys_fn=lambda tally: (
        [(pytree.GetAttrKey("total"), tally.total), (pytree.GetAttrKey("weight"), tally.weight)],
        tally._dtype == torch.float64,
    ),
)


def tally_aligned(
    loss: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    average: str,
    count_empty: bool,
    counts_as: Tensor | None = None,
) -> Tally:
    """`Tally.of` for aligned arguments.

    `counts_as` is a factor that `loss` already contains, such as a class weight, and so enters
    the denominator only.
    """
    check_choice("average", average, AVERAGES)
    check_flag("count_empty", count_empty)
    dtype, wide = loss_dtype(loss), widest_float(loss.device)
    marks = mask if weights is None else keep(weights, mask)
    if counts_as is not None:
        marks = marks * counts_as
    if average == "token":
        axes = tuple(range(loss.ndim))
        total = weighted_sum(loss, mask, weights, axes, dtype, keepdim=False)
        return Tally._from_parts(total, total_weight(marks, loss, axes, wide, keepdim=False), dtype)

    # A spare last axis gives the rows of a rank-1 loss something to reduce.
    loss, mask, marks = loss.unsqueeze(-1), mask.unsqueeze(-1), marks.unsqueeze(-1)
    weights = None if weights is None else weights.unsqueeze(-1)
    axes = tuple(range(1, loss.ndim))
    rows = weighted_sum(loss, mask, weights, axes, dtype)
    if average == "sequence":
        row_weights = total_weight(marks, loss, axes, dtype)
        rows = rows / torch.where(row_weights == 0, torch.inf, row_weights)
    counted = (has_any(mask, loss, axes) | count_empty).expand_as(rows)
    return Tally._from_parts(rows.sum(), counted.sum(dtype=wide), dtype)


def average_loss(
    loss: Tensor,
    mask: Tensor,
    *,
    weights: Tensor | None = None,
    average: str = "token",
    count_empty: bool = False,
) -> Tensor:
    """The exact mean of per-entry losses: `Tally.of(...).mean()`, with the same arguments.

    Returns:
        A scalar of at least float32. It is 0, and on the graph, if nothing is included.

    Example:
        >>> loss, mask = torch.tensor([[8.0, 0, 0], [2, 2, 2]]), lengths_to_mask([1, 3])
        >>> average_loss(loss, mask), average_loss(loss, mask, average="sequence")
        (tensor(3.5000), tensor(5.))
    """
    return Tally.of(loss, mask, weights=weights, average=average, count_empty=count_empty).mean()


def reduce_loss(
    loss: Tensor,
    mask: Tensor,
    weights: Tensor | None,
    average: str,
    count_empty: bool,
    reduction: str,
    counts_as: Tensor | None = None,
) -> Tensor | Tally:
    """The last step of every masked loss."""
    check_choice("reduction", reduction, ("mean", "sum", "none", "tally"))
    if reduction == "none":
        check_choice("average", average, AVERAGES)
        loss = keep(loss, mask)
        return loss if weights is None else loss * cast(keep(weights, mask), loss.dtype)
    tally = tally_aligned(loss, mask, weights, average, count_empty, counts_as)
    if reduction == "tally":
        return tally
    return tally.mean() if reduction == "mean" else tally.total
