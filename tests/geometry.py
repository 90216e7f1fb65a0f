"""The textbook formulas on one unpadded structure, as oracles that have gradients."""

import torch


def root(squares):
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def distances(points, other):
    return root((points[:, None] - other).square().sum(-1))


def superpose(points, target, weights):
    """Kabsch's method. `weights` is [N, 1]."""
    shares = weights / weights.sum()
    start, centre = (shares * points).sum(0), (shares * target).sum(0)
    points, target = points - start, target - centre
    if len(points) == 1:
        return points + centre
    if len(points) == 2:  # onto the line of the targets, where the SVD has no gradient
        return target * points.norm() / target.norm() + centre
    u, _, vh = torch.linalg.svd((shares * points).T @ target)
    signs = torch.cat([u.new_ones(2), torch.det(u @ vh).detach().sign()[None]])
    return points @ (u * signs) @ vh + centre


def rmsd(points, target, weights):
    squares = (superpose(points, target, weights) - target).square()
    return root((weights * squares).sum() / weights.sum()) * (len(points) > 1)


def lddt(points, target, cutoff):
    true = distances(target, target)
    near = (true < cutoff).fill_diagonal_(False)
    errors = (distances(points, points) - true).abs()[near]
    kept = sum((errors < threshold).sum() for threshold in (0.5, 1, 2, 4))
    return kept.to(points.dtype) / max(4 * len(errors), 1)


def frames(before, origin, after):
    """Gram-Schmidt."""
    x = (after - origin) / (after - origin).norm(dim=-1, keepdim=True)
    y = before - origin - x * (x * (before - origin)).sum(-1, True)
    y = y / y.norm(dim=-1, keepdim=True)
    upper = torch.stack([x, y, torch.linalg.cross(x, y), origin], -1)
    return torch.cat([upper, upper.new_tensor([0, 0, 0, 1]).expand(len(x), 1, 4)], 1)


def fape(frames, target_frames, points, target_points, pairs=None, clamp=10.0, eps=1e-4):
    errors = []
    for i, (frame, true) in enumerate(zip(frames, target_frames, strict=True)):
        chosen = slice(None) if pairs is None else pairs[i]
        local = (points[chosen] - frame[:3, 3]) @ frame[:3, :3]
        wanted = (target_points[chosen] - true[:3, 3]) @ true[:3, :3]
        errors.append(root((local - wanted).square().sum(-1) + eps).clamp_max(clamp or torch.inf))
    return torch.cat(errors).mean() / 10
