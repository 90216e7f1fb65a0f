"""The rigid motion that fits points best onto others, and the RMSD.

torch's SVD makes an accelerator wait, refuses NaN, is missing from ONNX, and has no gradient for
a symmetric shape. So the rotation is found without gradients by matrix products, and Newton steps
from it, which change no value, carry the derivatives.
"""

import torch
from torch import Tensor

from .._core.checks import check_flag
from .._core.dtypes import cast, widest_float
from .._core.runtime import may_be_differentiated, without_autocast
from .._core.slices import Slices
from .._kernels.plain import safe_sqrt
from .._kernels.primitives.edge import Edge
from .._kernels.primitives.fill import fill
from .._kernels.primitives.weighted_sum import WeightedSum
from .arguments import check_items, cleaned, mask_of, matching, result_dtype, spanning


def superpose(
    points: Tensor, target: Tensor, mask: Tensor | None, *, weights: Tensor | None = None
) -> Tensor:
    """`points`, turned and shifted onto `target` with the least squared error. It never mirrors.

    Where several rotations fit equally well, as about a line, it takes one of them.

    Args:
        points: `[*, N, 3]`.
        target: The same. Its leading axes may have size 1.
        mask: `[*, N]`. An axis may have size 1.
        weights: Non-negative, lined up as `mask` is. A point of weight 0 moves with the others.

    Returns:
        `[*, N, 3]`, and 0 where excluded.

    Example:
        >>> points, target = torch.eye(3) + 10, torch.eye(3).roll(1, 0)
        >>> torch.allclose(structure.superpose(points, target, torch.ones(3)), target, atol=1e-6)
        True
    """
    dtype, points, target, mask, weights = _prepare(points, target, mask, weights)
    moved, _, centre = _fit(points, target, mask, weights)
    return fill(cast(moved + centre, dtype), mask, 0)


def rmsd(
    points: Tensor,
    target: Tensor,
    mask: Tensor | None,
    *,
    weights: Tensor | None = None,
    align: bool = True,
) -> Tensor:
    """The root of the weighted mean squared distance between the included points and their targets.

    Args:
        points, target, mask, weights: As in `superpose`.
        align: Whether to superpose first.

    Returns:
        `[*]`, and 0 if nothing is included.

    Example:
        >>> target = torch.tensor([[0.0, 0, 0], [4, 0, 0], [torch.nan] * 3])
        >>> structure.rmsd(target.flip(1) * 2, target, torch.tensor([1, 1, 0]))
        tensor(2.)
    """
    check_flag("align", align)
    dtype, points, target, mask, weights = _prepare(points, target, mask, weights)
    if align:
        points, target, _ = _fit(points, target, mask, weights)
    squares = _mean((points - target).square(), mask, weights).flatten(-2).sum(-1)
    return cast(safe_sqrt(squares), dtype)


def _prepare(
    points: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[torch.dtype, Tensor, Tensor, Tensor, Tensor | None]:
    check_items("points", points)
    target, mask = matching("target", target, points), mask_of("mask", mask, points)
    if weights is not None:
        weights = spanning("weights", weights, mask.shape, points)
    dtype, wide = result_dtype(points, target), widest_float(points.device)
    return dtype, cleaned(points, mask, wide), cleaned(target, mask, wide), mask, weights


def _mean(values: Tensor, mask: Tensor, weights: Tensor | None) -> Tensor:
    slices = Slices((values.ndim - 2,), True)
    return WeightedSum(slices, values.dtype, is_mean=True)(values, mask, weights)


def centred(points: Tensor, mask: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """The points about their centre, and the centre. Coincident points give exact zeros."""
    counts = mask if weights is None else mask & (weights != 0)
    first = Edge(Slices((points.ndim - 2,), True), is_last=False)(points.detach(), counts)
    offset = _mean(points - first, mask, weights)
    return fill(points - first - offset, mask, 0), first + offset


def _fit(
    points: Tensor, target: Tensor, mask: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The turned points and the target, each about its centre, and the target's centre."""
    (points, _), (target, centre) = centred(points, mask, weights), centred(target, mask, weights)
    products = (target.unsqueeze(-1) * points.unsqueeze(-2)).flatten(-2)
    covariance = _mean(products, mask, weights).reshape(*mask.shape[:-1], 3, 3)
    radii = [
        _mean(side.detach().square(), mask, weights).detach().sum(-1, True).sqrt()
        for side in (points, target)
    ]
    bound = radii[0] * radii[1]  # of the sum of the covariance's singular values
    with without_autocast(points):
        rotation = _best_rotation(covariance / torch.where(bound == 0, 1, bound))
        return points @ rotation.mT, target, centre


def _best_rotation(covariance: Tensor) -> Tensor:
    """The rotation `R` with the largest `trace(Rᵀ covariance)`, which is at most 1."""
    rotation = _rotation_of(_best_quaternion(covariance.detach()))
    # One step is exact to the second derivative, and two to the eighth.
    for _ in range(2 if may_be_differentiated(covariance) else 0):
        trace, slope, symmetric = _parts(rotation.mT @ covariance)
        turn = _solve_damped(trace * _identity(3, trace) - symmetric, slope)
        rotation = rotation @ _rotation_of(torch.cat([torch.ones_like(trace), turn / 2], -2))
    return rotation


def _identity(size: int, like: Tensor) -> Tensor:
    axis = torch.arange(size, device=like.device)
    return cast(axis.unsqueeze(1) == axis, like.dtype)


def _parts(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The trace `[*, 1, 1]`, the axis of the skew part `[*, 3, 1]`, and the symmetric part."""
    skew = matrix - matrix.mT
    axis = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)
    trace = (matrix * _identity(3, matrix)).sum((-2, -1), True)
    return trace, axis.unsqueeze(-1), (matrix + matrix.mT) / 2


def _best_quaternion(covariance: Tensor) -> Tensor:
    """The top eigenvector of Horn's 4 × 4 matrix, as a column of its 2⁴⁰th power."""
    (trace, axis, symmetric), identity = _parts(covariance), _identity(4, covariance)
    lower = torch.cat([axis, 2 * symmetric - trace * identity[1:, 1:]], -1)
    power = torch.cat([torch.cat([trace, axis.mT], -1), lower], -2) + identity
    for _ in range(10):
        for _ in range(4):
            power = power @ power
        power = power / (power * identity).sum((-2, -1), True)
    column = (power * identity).sum(-2, True).argmax(-1, True)
    return power.gather(-1, column.expand(*power.shape[:-1], 1))


def _rotation_of(quaternion: Tensor) -> Tensor:
    """The matrix of a quaternion `[*, 4, 1]` of any length."""
    real, vector = quaternion[..., :1, :], quaternion[..., 1:, :]
    x, y, z = vector.squeeze(-1).unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).reshape(*x.shape, 3, 3)
    turn = real * cross + cross @ cross
    return _identity(3, turn) + 2 * turn / quaternion.square().sum(-2, True)


def _solve_damped(curvature: Tensor, slope: Tensor) -> Tensor:
    """`curvature⁻¹ slope`, but 0 about an axis that the fit does not fix."""
    identity, damping = _identity(3, slope), torch.finfo(slope.dtype).eps ** 0.625
    system = torch.cat([curvature + damping * identity, identity.expand_as(curvature)], -1)
    for i in range(3):  # Gauss-Jordan, which needs no pivoting on a positive definite matrix
        row = system[..., i : i + 1, :] / system[..., i : i + 1, i : i + 1]
        others = system - system[..., i : i + 1] * row
        system = torch.where(identity[:, i : i + 1] == 1, row, others)
    inverse = system[..., 3:]
    fixed = identity - damping * inverse  # 1 along the axes that are fixed, and nearly 0 else
    return fixed @ (fixed @ (inverse @ slope))
