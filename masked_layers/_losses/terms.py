"""The three ways to average per-entry losses, as a numerator and a denominator."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict, get_args

import torch
from torch import Tensor

from .._core.alignment import from_left
from .._core.checks import check_choice, check_flag, check_integers, refuse_dtensor
from .._core.dtypes import cast, loss_dtype, widest_float
from .._core.runtime import is_free_to_read
from .._core.slices import Slices
from .._kernels.primitives.total_weight import TotalWeight
from .._kernels.primitives.weighted_sum import WeightedSum

Average = Literal["token", "sequence", "sequence_sum"]
AVERAGES = get_args(Average)


class LossOptions(TypedDict, total=False):
    """The keywords that all losses share, for the overloads that tell their result's type."""

    weights: Tensor | None
    average: Average
    count_empty: bool
    segments: Tensor | None


class Averaging(NamedTuple):
    """The options of `Tally.of`."""

    average: Average
    count_empty: bool
    segments: Tensor | None

    def is_default(self) -> bool:
        return self.segments is None and self.count_empty is False and self.average == "token"

    def check(self, x: Tensor) -> "Averaging":
        """The same options, with the segments lined up with `x`."""
        check_choice("average", self.average, AVERAGES)
        check_flag("count_empty", self.count_empty)
        segments = self.segments
        if segments is None:
            return self
        check_integers("segments", segments)
        refuse_dtensor("segments", segments, "Averaging over segments")
        if segments.ndim == 1 < x.ndim and x.shape[0] == 1 and segments.shape[0] != 1:
            segments = segments.unsqueeze(0)  # one packed row, as cu_seqlens describes it
        if not from_left("segments", segments, x).ndim:
            raise ValueError("segments must hold an id for each position, got a scalar.")
        return Averaging(self.average, self.count_empty, segments.expand(x.shape[: segments.ndim]))


class Terms(NamedTuple):
    """Per-entry losses of `x`'s shape, which need not exist as a tensor."""

    x: Tensor
    mask: Tensor
    weights: Tensor | None
    reduce: Callable[[Slices, bool], Tensor]  # their weighted sum, or their mean
    # What each entry adds to the denominator, where the losses hold a factor such as a class's.
    counts_as: Tensor | None = None
    is_plain: bool = False  # whether `x` holds the losses, and nothing weighs them

    @classmethod
    def of(
        cls, loss: Tensor, mask: Tensor, weights: Tensor | None, counts_as: Tensor | None = None
    ) -> "Terms":
        def reduce(slices: Slices, is_mean: bool) -> Tensor:
            return WeightedSum(slices, loss_dtype(loss), is_mean)(loss, mask, weights)

        return cls(loss, mask, weights, reduce, counts_as, weights is None and counts_as is None)

    def after(self, kept: int) -> Slices:
        """The slices that keep this many leading axes."""
        return Slices(tuple(range(kept, self.x.ndim)))

    def weight(self, slices: Slices) -> Tensor:
        return self._total(self.weights if self.counts_as is None else self.counts_as, slices)

    def entries(self, slices: Slices) -> Tensor:
        return self._total(None, slices)

    def mean(self, slices: Slices) -> Tensor:
        if self.counts_as is None:
            return self.reduce(slices, True)
        return divide(self.reduce(slices, False), self.weight(slices))

    def _total(self, weights: Tensor | None, slices: Slices) -> Tensor:
        wide = widest_float(self.x.device)
        return TotalWeight(slices, wide)(self.x.detach(), self.mask, weights)


def divide(total: Tensor, weight: Tensor) -> Tensor:
    """`total / weight` in the total's dtype, and 0 with zero gradients where the weight is 0."""
    is_empty = weight == 0
    return cast(total.masked_fill(is_empty, 0) / weight.masked_fill(is_empty, 1), total.dtype)


def total_and_weight(terms: Terms, options: Averaging) -> tuple[Tensor, Tensor]:
    """The parts of a tally, for checked options."""
    if options.average == "token":
        return terms.reduce(terms.after(0), False), terms.weight(terms.after(0))
    if options.segments is None:
        rows = terms.after(1)
        each = terms.mean(rows) if options.average == "sequence" else terms.reduce(rows, False)
        counted = (terms.entries(rows) > 0) | options.count_empty
    else:
        each, counted = _by_segment(terms, options, options.segments)
    return each.sum(), counted.sum(dtype=widest_float(each.device))


def _by_segment(terms: Terms, options: Averaging, segments: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed sequence's loss, and whether it counts."""
    positions, wide = terms.after(segments.ndim), widest_float(segments.device)
    is_flat = terms.is_plain and segments.ndim == terms.x.ndim and terms.mask.dtype == torch.bool
    if is_flat:
        totals, entries = torch.where(terms.mask, terms.x, 0), terms.mask.expand(segments.shape)
    else:
        totals, entries = terms.reduce(positions, False), terms.entries(positions) > 0
    index, count = _numbered(segments, entries)

    def add_up(values: Tensor, dtype: torch.dtype) -> Tensor:
        zeros = values.new_zeros((*index.shape[:-1], count), dtype=dtype)
        return zeros.scatter_add(-1, index, values.to(dtype))

    each, members = add_up(totals, wide), add_up(entries, torch.int32)
    if options.average == "sequence" and is_flat:
        each = each / members.clamp_min(1)
    elif options.average == "sequence":
        each = divide(each, add_up(terms.weight(positions), wide))
    if options.count_empty:
        members = add_up(segments >= 0, torch.int32)
    return cast(each, loss_dtype(totals)), members > 0


def _numbered(segments: Tensor, is_included: Tensor) -> tuple[Tensor, int]:
    """Ids that are no larger than a row is long, and a bound on them."""
    segments, length = segments.long(), segments.shape[-1]
    if is_free_to_read(segments) and is_free_to_read(is_included) and segments.numel():
        lowest, highest = map(int, segments.aminmax())
        if lowest < 0 and (is_included & (segments < 0)).any():
            raise ValueError(
                "segments must not be negative where included: a negative id marks padding. "
                "Mask that position out, or give it an id."
            )
        if 0 <= highest < length:
            return segments.clamp_min(0) if lowest < 0 else segments, highest + 1
    ordered, order = segments.sort(-1)
    numbers = torch.cat([ordered[..., :1], ordered], -1).diff().ne(0).long().cumsum(-1)
    return torch.zeros_like(order).scatter(-1, order, numbers), length
