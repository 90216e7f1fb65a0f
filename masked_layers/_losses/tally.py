"""A mean that is not yet divided."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, InitVar, dataclass
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from .._core.alignment import align, from_left
from .._core.checks import check_choice, check_values
from .._core.collectives import ProcessGroup, sum_over_ranks
from .._core.dtypes import cast, loss_dtype, widest_float
from .._core.runtime import is_free_to_read, pytree
from .terms import Average, Averaging, Terms, divide, total_and_weight

Reduction = Literal["mean", "sum", "none", "tally"]
TensorReduction = Literal["mean", "sum", "none"]


@dataclass(init=False, eq=False)
class Tally:
    """A mean that is not yet divided, so that tallies of parts add up to that of the whole.

    `a + b` and `sum(tallies)` work, and add in float64: float32 would stop counting at 2^24.
    `0.3 * tally` scales the total, and so the mean.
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
    _: KW_ONLY
    _source: InitVar[Tally | None] = property(lambda self: self)  # noqa: RUF009

    def __init__(
        self, total: Tensor | float, weight: Tensor | float, *, _source: Tally | None = None
    ) -> None:
        if _source is not None and _is_cast(_source, total, weight):
            # FSDP casts a module's outputs with dataclasses.replace, which would round the count.
            total, weight = _uncast(total, _source.total), _uncast(weight, _source.weight)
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
        if _source is not None and self.total.dtype == _source.total.dtype:
            self._dtype = _source._dtype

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
        mask: Tensor | None,
        *,
        weights: Tensor | None = None,
        average: Average = "token",
        count_empty: bool = False,
        segments: Tensor | None = None,
    ) -> Tally:
        """Tally per-entry losses.

        Args:
            loss: Rank 1 or more. A row is one index along axis 0.
            mask: Over the leading axes of `loss`. An axis may have size 1.
            weights: Non-negative, and lined up as `mask` is.
            average: "token" counts every entry once. "sequence" is the mean of each row's mean,
                and "sequence_sum" the mean of each row's sum.
            count_empty: Whether a row with nothing included counts as a row, with loss 0.
            segments: For packed batches, integer ids `[*, T]` over the leading axes of `loss`.
                The positions of one packed row that share an id then take the place of a row.
                A negative id marks padding, which `count_empty` does not count.
        """
        check_values("loss", loss)
        terms = Terms.of(loss, *align(from_left, loss, mask, weights))
        return _tally(terms, Averaging(average, count_empty, segments).check(loss))

    def mean(self) -> Tensor:
        """`total / weight` in the dtype of the loss, or 0 if the weight is 0."""
        if is_free_to_read(self.weight) and not self.weight.ndim and self.weight.item():
            return cast(self.total / self.weight, self._dtype)
        return cast(divide(self.total, self.weight), self._dtype)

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
            "tally.mean() instead, or see counted_windows for terms with their own denominators."
        )

    def __radd__(self, other: Tally | int) -> Tally:
        return self.__add__(other)

    def __mul__(self, factor: Tensor | float) -> Tally:
        if not (isinstance(factor, Real) or (isinstance(factor, Tensor) and not factor.ndim)):
            raise TypeError(
                f"A Tally is multiplied only by a number or a scalar tensor, got {factor!r}. "
                "To weigh entries, use weights=."
            )
        factor = factor if isinstance(factor, Tensor) else float(factor)
        total = cast(self.total * factor, self.total.dtype)
        return Tally._from_parts(total, self.weight, self._dtype)

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy factor leaves the product to __rmul__


def _is_cast(source: Tally, total: Any, weight: Any) -> bool:
    return (
        isinstance(total, Tensor)
        and isinstance(weight, Tensor)
        and total.dtype == weight.dtype != source.weight.dtype
        and (total.shape, total.device) == (source.total.shape, source.total.device)
        and total.requires_grad == source.total.requires_grad
    )


def _uncast(part: Any, exact: Tensor) -> Tensor:
    return torch.where(part == exact.to(part.dtype), exact, part)


def _widen(part: Tensor) -> Tensor:
    return cast(part, widest_float(part.device))


def _as_part(name: str, part: Tensor | float, device: torch.device | None) -> Tensor:
    if isinstance(part, Tensor):
        return cast(part, loss_dtype(part)) if part.is_floating_point() else _widen(part)
    if not isinstance(part, Real):
        raise TypeError(f"{name} must be a tensor or a number, got {type(part).__name__}.")
    device = device or torch.get_default_device()
    return torch.full((), float(part), dtype=widest_float(device), device=device)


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


def _tally(terms: Terms, options: Averaging) -> Tally:
    total, weight = total_and_weight(terms, options)
    return Tally._from_parts(total, weight, total.dtype)


def _mean(terms: Terms, options: Averaging) -> Tensor:
    if options.average == "token":  # in one step, so it cannot overflow on the way
        return terms.mean(terms.after(0))
    return _tally(terms, options).mean()


def average_loss(
    loss: Tensor,
    mask: Tensor | None,
    *,
    weights: Tensor | None = None,
    average: Average = "token",
    count_empty: bool = False,
    segments: Tensor | None = None,
) -> Tensor:
    """The exact mean of per-entry losses: `Tally.of(...).mean()`, with the same arguments.

    Returns:
        A scalar of at least float32. It is 0, and on the graph, if nothing is included.

    Example:
        >>> loss, mask = torch.tensor([[8.0, 0, 0], [2, 2, 2]]), lengths_to_mask([1, 3])
        >>> average_loss(loss, mask), average_loss(loss, mask, average="sequence")
        (tensor(3.5000), tensor(5.))
    """
    check_values("loss", loss)
    terms = Terms.of(loss, *align(from_left, loss, mask, weights))
    return _mean(terms, Averaging(average, count_empty, segments).check(loss))


def reduce_loss(terms: Terms, options: Averaging, reduction: Reduction) -> Tensor | Tally:
    """The last step of every masked loss."""
    check_choice("reduction", reduction, ("mean", "sum", "none", "tally"))
    options = options.check(terms.x)
    if reduction == "none":
        return terms.reduce(terms.after(terms.x.ndim), False)
    if reduction == "mean":
        return _mean(terms, options)
    tally = _tally(terms, options)
    return tally if reduction == "tally" else tally.total
