"""Races of whole computations: structure losses, and masked against stock layers."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import masked_layers as ml
from masked_layers import structure

from .measure import Job

Race = tuple[str, dict[str, Job]]


def _with_backward(forward: Callable[[], Tensor], inputs: list[Tensor]) -> Job:
    def job() -> None:
        with torch.enable_grad():
            torch.autograd.grad(forward().sum(), inputs, allow_unused=True)

    return job


def _dense_lddt(points: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """With cdist's matrix product, which is the fastest form, and inexact far from the origin."""
    true = torch.cdist(target, target)
    others = ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
    near = (true < 15) & mask[:, None] & mask[..., None] & others
    errors = (torch.cdist(points, points) - true).abs()
    kept = sum((errors < threshold).byte() for threshold in (0.5, 1, 2, 4)) * near
    return kept.sum((1, 2)) / (4 * near.sum((1, 2)).clamp_min(1))


def _dense_fape(frames: list[Tensor], points: list[Tensor], mask: Tensor) -> Tensor:
    def local(frames: Tensor, points: Tensor) -> Tensor:
        rotations = frames[..., :3, :3].mT
        turned = (rotations.flatten(1, 2) @ points.mT).unflatten(1, (-1, 3))
        return turned - rotations @ frames[..., :3, 3:]

    found, true = map(local, frames, points)
    errors, gate = ((found - true).square().sum(2) + 1e-4).sqrt().clamp_max(10), mask.float()
    return (gate[:, None] @ errors @ gate[..., None]).flatten() / (10 * gate.sum(1).square())


def _structure(device: torch.device) -> Iterator[Race]:
    true = (2.2 * torch.randn(8, 384, 3, device=device)).cumsum(1)
    points = [(true + torch.randn_like(true)).requires_grad_(), true]
    mask = ml.lengths_to_mask(torch.linspace(96, 288, 8, device=device).long(), 384)
    frames = [structure.frames_from_points(x.roll(1, 1), x, x.roll(-1, 1), mask) for x in points]
    lddt = {
        "ours": lambda: structure.lddt(*points, mask),
        "peer": lambda: _dense_lddt(*points, mask),
    }
    fape = {
        "ours": lambda: structure.fape(*frames, mask, *points, mask),
        "peer": lambda: _dense_fape(frames, points, mask),
    }
    for name, jobs in (("lDDT", lddt), ("FAPE", fape)):
        torch.testing.assert_close(jobs["ours"](), jobs["peer"](), rtol=1e-3, atol=1e-3)
        yield f"{name}, `[8,384]`, against the dense formula", jobs
    learned = [points[0], frames[0].requires_grad_()]
    yield "FAPE, with backward", {n: _with_backward(job, learned) for n, job in fape.items()}


def _convolutions(device: torch.device) -> Iterator[Race]:
    layers = [nn.Conv1d(128, 128, 5, padding=2), nn.BatchNorm1d(128), nn.GELU(), nn.MaxPool1d(2)]
    stock, masked = nn.Sequential(*layers).to(device), ml.MaskedSequential(*layers)
    x = torch.randn(32, 128, 512, device=device)
    mask = ml.lengths_to_mask(torch.linspace(128, 512, 32, device=device).long())
    jobs = {"ours": lambda: masked(x, mask)[0], "peer": lambda: stock(x)}
    yield "convolution, batch norm, GELU and max pool, `[32,128,512]`, against no mask", jobs
    learned = list(stock.parameters())
    yield "that block, with backward", {n: _with_backward(job, learned) for n, job in jobs.items()}


def races(device: torch.device) -> Iterator[Race]:
    """Each has the jobs "ours" and "peer"."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for family in (_structure, _convolutions):
        yield from family(device)
