"""Distances between points, nearest neighbours, and lDDT."""

from functools import partial

import torch
from torch import Tensor

from .._core.alignment import as_bool
from .._core.axes import pad_axis
from .._core.checks import as_size, check_flag, check_non_negative, refuse_dtensor
from .._core.dtypes import cast
from .._core.runtime import may_be_differentiated
from .._functional.ranks import masked_topk
from .._kernels.plain import add_product, safe_sqrt
from .._kernels.primitives.fill import fill
from .arguments import (
    at_least_float32,
    check_items,
    check_points,
    cleaned,
    mask_of,
    matching,
    result_dtype,
    spanning,
)
from .pairs import Side, reduce_pairs

_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)
_MOST_SPELLED_OUT = 16  # coordinates, each of which is a pass over all pairs


def squared_distances(points: Tensor, other: Tensor) -> Tensor:
    """From differences: the matrix-product form cancels badly far from the origin."""
    if (
        points.shape[-1] > _MOST_SPELLED_OUT
        and not may_be_differentiated(points)
        and not may_be_differentiated(other)
    ):
        return torch.cdist(points, other, compute_mode="donot_use_mm_for_euclid_dist").square()
    rows, columns = points.unsqueeze(-2).unbind(-1), other.mT.contiguous().unsqueeze(-3).unbind(-2)
    total = (rows[0] - columns[0]).square()
    for row, column in zip(rows[1:], columns[1:], strict=True):
        difference = row - column
        total = add_product(total, difference, difference)
    return total


def distances(
    points: Tensor,
    mask: Tensor | None,
    other: Tensor | None = None,
    other_mask: Tensor | None = None,
) -> Tensor:
    """The distance between each two points, and 0 where either is excluded.

    Args:
        points: `[*, N, D]`, in any dimension.
        mask: `[*, N]`. An axis may have size 1.
        other: `[*, M, D]`. None means `points`.
        other_mask: `[*, M]`. None means all of `other`, or `mask` if there is no `other`.

    Returns:
        `[*, N, M]`. A distance of 0 has gradient 0.

    Example:
        >>> points = torch.tensor([[0.0, 0, 0], [3, 4, 0], [torch.nan] * 3])
        >>> structure.distances(points, torch.tensor([1, 1, 0]))[0]
        tensor([0., 5., 0.])
    """
    check_points("points", points)
    mask = mask_of("mask", mask, points)
    if other is None:
        other, other_mask = points, mask if other_mask is None else other_mask
    check_points("other", other)
    if other.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"other must be [*, M, {points.shape[-1]}], as points of shape {list(points.shape)} "
            f"are, got {list(other.shape)}. Put the coordinates last."
        )
    other = spanning("other", other, (*points.shape[:-2], *other.shape[-2:]), points)
    other_mask, dtype = mask_of("other_mask", other_mask, other), result_dtype(points, other)
    work = at_least_float32(dtype)
    squares = squared_distances(cleaned(points, mask, work), cleaned(other, other_mask, work))
    counts = mask.unsqueeze(-1) & other_mask.unsqueeze(-2) & (squares != 0)
    return fill(cast(fill(squares, counts, 1).sqrt(), dtype), counts, 0)


def nearest_neighbors(
    points: Tensor, mask: Tensor | None, k: int, *, include_self: bool = False
) -> tuple[Tensor, Tensor]:
    """Each point's `k` nearest included points, nearest first, and of equals the earlier.

    Args:
        points, mask: As in `distances`.
        k: How many. It may exceed `N`.
        include_self: Whether a point is a neighbour of itself.

    Returns:
        `(distances, indices)`, both `[*, N, k]`. They are 0 and -1 for an excluded point, and
        where there are too few.

    Example:
        >>> points = torch.tensor([[0.0, 0, 0], [1, 0, 0], [3, 0, 0]])
        >>> structure.nearest_neighbors(points, torch.tensor([1, 0, 1]), 1)[1]
        tensor([[ 2],
                [-1],
                [ 0]])
    """
    check_points("points", points)
    refuse_dtensor("points", points, "nearest_neighbors")
    mask, k, dtype = mask_of("mask", mask, points), as_size("k", k, least=0), result_dtype(points)
    check_flag("include_self", include_self)
    points = cleaned(points, mask, at_least_float32(dtype))
    fixed = points.detach()
    numbers = reduce_pairs(partial(_nearest, k, include_self), fixed, mask, fixed, mask)
    listed = numbers.flatten(-2).unsqueeze(-1).expand(*points.shape[:-2], -1, points.shape[-1])
    neighbors = pad_axis(points, points.ndim - 2, 1, 0).gather(-2, listed)
    offsets = neighbors.view(*numbers.shape, points.shape[-1]) - points.unsqueeze(-2)
    squares = fill(offsets, numbers > 0, 0).square().sum(-1)
    return cast(safe_sqrt(squares), dtype), numbers - 1


def _are_distinct(rows: Side, columns: Side) -> Tensor:
    return rows.positions.unsqueeze(-1) != columns.positions.unsqueeze(-2)


def _nearest(k: int, include_self: bool, rows: Side, columns: Side, pairs: Tensor) -> Tensor:
    """The neighbours' positions counted from 1, so that 0 is none."""
    pairs = pairs if include_self else pairs & _are_distinct(rows, columns)
    squares = squared_distances(rows.features, columns.features)
    found = masked_topk(squares, pairs, k, largest=False)[1] + 1
    numbers = pad_axis(columns.positions + 1, pairs.ndim - 2, 1, 0)
    return numbers.gather(-1, found.flatten(-2)).view(found.shape)


def lddt(
    points: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    cutoff: float = 15.0,
    per_point: bool = False,
    pair_mask: Tensor | None = None,
) -> Tensor:
    """The local distance difference test, from 0 to 1. It needs no superposition.

    Over the pairs of distinct included points that are closer than `cutoff` in `target`, it is
    the share of the thresholds 0.5, 1, 2 and 4 Å that the error of their distance stays below.

    Args:
        points: `[*, N, 3]`.
        mask: `[*, N]`. An axis may have size 1.
        target: The true points. Its leading axes may have size 1.
        cutoff: In Å.
        per_point: Whether to score each point by its own pairs.
        pair_mask: `[*, N, N]`, to exclude further pairs, such as the atoms of one residue.
            A point's own pairs are those of its row.

    Returns:
        `[*]`, or `[*, N]`, and 0 without such a pair. It moves in steps, so its gradient is 0.

    Example:
        >>> target = torch.tensor([[0.0, 0, 0], [4, 0, 0]])
        >>> structure.lddt(target * 1.2, target, torch.ones(2))
        tensor(0.7500)
    """
    check_items("points", points)
    target, mask = matching("target", target, points), mask_of("mask", mask, points)
    if cutoff != torch.inf:
        check_non_negative("cutoff", cutoff)
    check_flag("per_point", per_point)
    if pair_mask is not None:
        shape = (*mask.shape, mask.shape[-1])
        pair_mask = spanning("pair_mask", as_bool(pair_mask, "pair_mask"), shape, points)
        mask = mask & _has_partner(pair_mask, mask)  # what is in no pair may hold anything too
    dtype = result_dtype(points, target)
    work = at_least_float32(dtype)
    both = torch.cat([cleaned(points, mask, work), cleaned(target, mask, work)], -1)
    fixed = both.detach()
    counts = reduce_pairs(partial(_count_preserved, cutoff), fixed, mask, fixed, mask, pair_mask)
    preserved, pairs = cast(counts if per_point else counts.sum(-2), work).unbind(-1)
    score = preserved / (len(_THRESHOLDS) * pairs).clamp_min(1)
    # Comparisons would hide an included NaN, and leave the graph.
    trace = (both * 0).flatten(-2).sum(-1, keepdim=per_point)
    return cast(fill(score + trace, mask, 0) if per_point else score + trace, dtype)


def _has_partner(pair_mask: Tensor, mask: Tensor) -> Tensor:
    either_way = (pair_mask | pair_mask.mT) & mask.unsqueeze(-2)
    positions = torch.arange(mask.shape[-1], device=mask.device)
    return (either_way & (positions != positions.unsqueeze(1))).any(-1)


def _count_preserved(cutoff: float, rows: Side, columns: Side, pairs: Tensor) -> Tensor:
    found, true = (
        squared_distances(rows.features[..., part], columns.features[..., part]).sqrt()
        for part in (slice(0, 3), slice(3, 6))
    )
    pairs = pairs & (true < cutoff) & _are_distinct(rows, columns)
    errors = fill((found - true).abs(), pairs, torch.inf)
    preserved = torch.zeros_like(pairs, dtype=torch.uint8)
    for threshold in _THRESHOLDS:
        preserved = preserved + (errors < threshold)
    return torch.stack([preserved.sum(-1), pairs.sum(-1)], -1)
