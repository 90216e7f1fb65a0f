"""Local frames, and the frame-aligned point error."""

from functools import partial

import torch
from torch import Tensor

from .._core import dtypes
from .._core.alignment import as_bool
from .._core.axes import pad_axis
from .._core.checks import check_non_negative, check_positive
from .._core.dtypes import cast, widest_float
from .._core.slices import Slices
from .._kernels.plain import add_product
from .._kernels.primitives.fill import fill
from .._kernels.primitives.norm import Norm
from .._kernels.primitives.total_weight import TotalWeight
from .arguments import (
    FRAME,
    at_least_float32,
    check_items,
    cleaned,
    mask_of,
    matching,
    result_dtype,
    spanning,
)
from .pairs import Side, reduce_pairs
from .superposition import centred

_STRAIGHT = 1e-6  # the sine of an angle that spans no plane


def frames_from_points(
    before: Tensor, origin: Tensor, after: Tensor, mask: Tensor | None
) -> Tensor:
    """The frame at each `origin`, as AlphaFold 2 builds it from a residue's N, CA and C.

    Its x axis points to `after`, and `before` lies in its xy plane, at positive y. Where the three
    points span no plane, the free axes are chosen so that the frame is still a rotation.

    Args:
        before, origin, after: `[*, N, 3]`.
        mask: `[*, N]`, true where all three are there. An axis may have size 1.

    Returns:
        `[*, N, 4, 4]`, and 0 where excluded. `frame[:3, :3] @ local + frame[:3, 3]` is global.

    Example:
        >>> n, ca, c = torch.tensor([[[5.0, 1, 0]], [[5, 0, 0]], [[7, 0, 0]]])
        >>> structure.frames_from_points(n, ca, c, torch.ones(1))
        tensor([[[1., 0., 0., 5.],
                 [0., 1., 0., 0.],
                 [0., 0., 1., 0.],
                 [0., 0., 0., 1.]]])
    """
    check_items("origin", origin)
    before, after = matching("before", before, origin), matching("after", after, origin)
    mask, dtype = mask_of("mask", mask, origin), result_dtype(before, origin, after)
    wide = widest_float(origin.device)
    before, origin, after = (cleaned(points, mask, wide) for points in (before, origin, after))
    axis = torch.arange(4, device=origin.device)
    global_x, global_y, _, last_row = cast(axis.unsqueeze(1) == axis, wide).unbind(0)
    x = _direction(after - origin, global_x[:3], 0)
    aside = torch.where(x[..., 1:2].abs() < 0.9, global_y[:3], global_x[:3])
    z = _direction(_cross(x, _direction(before - origin, aside, 0)), _cross(x, aside), _STRAIGHT)
    upper = torch.stack([x, _cross(z, x), z, origin], -1)
    frames = torch.cat([upper, last_row.expand(*mask.shape, 1, 4)], -2)
    return fill(cast(frames, dtype), mask, 0)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a.roll(-1, -1) * b.roll(1, -1) - a.roll(1, -1) * b.roll(-1, -1)


def _direction(vector: Tensor, otherwise: Tensor, shortest: float) -> Tensor:
    vector = torch.where(vector.square().sum(-1, True) <= shortest**2, otherwise, vector)
    return vector / vector.square().sum(-1, True).sqrt()


def fape(
    frames: Tensor,
    target_frames: Tensor,
    frame_mask: Tensor | None,
    points: Tensor,
    target_points: Tensor,
    point_mask: Tensor | None,
    *,
    pair_mask: Tensor | None = None,
    clamp: float | None = 10.0,
    length_scale: float = 10.0,
    eps: float = 1e-4,
) -> Tensor:
    """The frame-aligned point error of AlphaFold 2.

    Each point is expressed in each frame, and so is its target in the target's frame. With `d` the
    distance between the two, it is the mean of `min(sqrt(d² + eps), clamp) / length_scale` over the
    included pairs of a frame and a point.

    Args:
        frames, target_frames: `[*, F, 4, 4]`, as `frames_from_points` gives them.
        frame_mask: `[*, F]`.
        points, target_points: `[*, P, 3]`.
        point_mask: `[*, P]`.
        pair_mask: `[*, F, P]`, to exclude further pairs.
        clamp: In Å, or None for no limit.
        length_scale: In Å.
        eps: In Å².

    Returns:
        `[*]`, in at least float32, and 0 without an included pair.

    Example:
        >>> frames, points, yes = torch.eye(4)[None], torch.zeros(1, 3), torch.ones(1)
        >>> structure.fape(frames, frames, yes, points + torch.tensor([3, 4, 0]), points, yes)
        tensor(0.5000)
    """
    check_items("frames", frames, FRAME)
    check_items("points", points)
    points = spanning("points", points, (*frames.shape[:-3], *points.shape[-2:]), frames)
    target_frames = matching("target_frames", target_frames, frames, FRAME)
    target_points = matching("target_points", target_points, points)
    frame_mask = mask_of("frame_mask", frame_mask, frames, FRAME)
    point_mask = mask_of("point_mask", point_mask, points)
    if clamp is not None:
        check_non_negative("clamp", clamp)
    check_positive("length_scale", length_scale)
    check_non_negative("eps", eps)
    if pair_mask is not None:
        shape = (*frame_mask.shape, points.shape[-2])
        pair_mask = spanning("pair_mask", as_bool(pair_mask, "pair_mask"), shape, frames)
        # What is in no included pair may hold anything too.
        frame_mask = frame_mask & (pair_mask & point_mask.unsqueeze(-2)).any(-1)
        point_mask = point_mask & (pair_mask & frame_mask.unsqueeze(-1)).any(-2)
    frame_mask, point_mask = (
        frame_mask & point_mask.any(-1, True),
        point_mask & frame_mask.any(-1, True),
    )

    dtype = at_least_float32(result_dtype(frames, target_frames, points, target_points))
    into, found = _into_frames(frames, frame_mask, points, point_mask)
    into_target, true = _into_frames(target_frames, frame_mask, target_points, point_mask)
    # So that one matrix product gives every difference.
    rows, columns = torch.cat([into, -into_target], -1), torch.cat([found, true], -1)
    # A fourth coordinate, which meets the points' last column of ones, adds eps to each square.
    fourth = pad_axis(torch.full_like(rows[..., :1, :1], eps**0.5), rows.ndim - 1, 7, 0)
    rows, errors = torch.cat([rows, fourth], -2).flatten(-2), partial(_sum_errors, clamp, dtype)
    sums = reduce_pairs(errors, rows, frame_mask, columns, point_mask, pair_mask)
    total, count = sums.sum(-2).unbind(-1)
    return cast(total / (count.clamp_min(1) * length_scale), dtype)


def _into_frames(
    frames: Tensor, frame_mask: Tensor, points: Tensor, point_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The inverse frames `[*, F, 3, 4]`, and the points `[*, P, 4]` that they multiply."""
    wide = widest_float(points.device)
    frames = cleaned(frames[..., :3, :], frame_mask, wide)
    points, centre = centred(cleaned(points, point_mask, wide), point_mask, None)
    rotation, shift = frames[..., :3], (frames[..., 3] - centre).unsqueeze(-1)
    inverse = torch.cat([rotation, -(rotation * shift).sum(-2, True)], -2).mT
    return inverse, torch.cat([points, torch.ones_like(points[..., :1])], -1)


def _products(rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows @ columns` in `dtype`. Where float64 is slow it is spelled out, to keep TF32 away."""
    if dtypes.is_float64_cheap(rows.device) or dtype == torch.float64:
        return cast(rows @ columns, dtype)
    lefts, rights = cast(rows, dtype).split(1, -1), cast(columns, dtype).split(1, -2)
    total = lefts[0] * rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = add_product(total, left, right)
    return total


def _sum_errors(
    clamp: float | None, dtype: torch.dtype, rows: Side, columns: Side, pairs: Tensor
) -> Tensor:
    """Each frame's total error and its number of pairs."""
    *leading, count, _ = rows.features.shape
    products = _products(rows.features.reshape(*leading, 4 * count, 8), columns.features.mT, dtype)
    offsets = products.reshape(*leading, count, 4, pairs.shape[-1])
    errors = Norm(Slices((pairs.ndim - 1,)), is_root=True)(offsets, pairs.unsqueeze(-2))
    errors = errors if clamp is None else errors.clamp_max(clamp)
    total = cast(errors.sum(-1), rows.features.dtype)
    slices = Slices((pairs.ndim - 1,))
    size = TotalWeight(slices, total.dtype)(errors.detach(), pairs)
    return torch.stack([total, size], -1)
