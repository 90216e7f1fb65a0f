"""Structure models under masked_vmap, against a loop and against masks written by hand."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import masked_layers as ml

from . import published
from .whole_models import Race, races


def _mask(count: int, shortest: int, longest: int, device: torch.device) -> Tensor:
    return ml.lengths_to_mask(torch.linspace(shortest, longest, count).long()).float().to(device)


def _against_a_loop(name: str, subject: published.Subject, mask: Tensor) -> list[Race]:
    subject.model.to(mask.device)
    feats, batched = subject.features(mask), subject.batched()
    samples = subject.alone(feats)
    forwards = {
        "ours": lambda: list(batched(feats)[0]),
        "peer": lambda: [y for sample in samples for y in subject.run(sample)],
        "stock": lambda: list(subject.run(feats)),
    }
    return list(races(name, forwards, list(subject.model.parameters())))


class Potential(nn.Module):
    """Continuous-filter convolutions over all pairs of atoms. It takes a mask by hand too."""

    def __init__(self, width: int = 64, bases: int = 16, blocks: int = 3) -> None:
        super().__init__()

        def network(first: int, last: int) -> nn.Module:
            return nn.Sequential(nn.Linear(first, width), nn.SiLU(), nn.Linear(width, last))

        self.embed, self.energy = nn.Embedding(10, width), network(width, 1)
        self.filters = nn.ModuleList(network(bases, width) for _ in range(blocks))
        self.updates = nn.ModuleList(network(width, width) for _ in range(blocks))
        self.centres = nn.Buffer(torch.linspace(0, 5, bases))

    def forward(self, elements: Tensor, points: Tensor, by_hand: Tensor | None = None) -> Tensor:
        points = points.detach().requires_grad_()
        distances = ((points[:, :, None] - points[:, None]).square().sum(-1, True) + 1e-6).sqrt()
        bases, weights = (-(distances - self.centres).square()).exp(), (-distances / 5).exp()
        if by_hand is not None:
            weights = weights * by_hand[:, None, :, None]
        atoms = self.embed(elements)
        for filters, update in zip(self.filters, self.updates, strict=True):
            atoms = atoms + update((filters(bases) * weights * atoms[:, None]).sum(2))
        energies = (
            self.energy(atoms) if by_hand is None else self.energy(atoms) * by_hand[..., None]
        )
        return -torch.autograd.grad(energies.sum(), points, create_graph=True)[0]


def _forces(device: torch.device) -> Race:
    model, mask = Potential().to(device), _mask(48, 8, 24, device)
    inputs = torch.randint_like(mask, 10).long(), 2 * torch.randn(48, 24, 3, device=device)
    batched = ml.masked_vmap(model, {"mask": {"elements": 1, "points": 1}}, fullgraph=True)
    forwards: dict[str, Any] = dict.fromkeys(["peer", "stock"], lambda: [model(*inputs, mask)])
    forwards = {"ours": lambda: [batched(*inputs, mask=mask)[0]], **forwards}
    return list(races("Forces, 48 molecules of 8 to 24 atoms", forwards, [*model.parameters()]))[1]


def all_races(device: torch.device) -> Iterator[Race]:
    mask = partial(_mask, device=device)
    for name, subject in {
        "Boltz's Pairformer": published.boltz,
        "OpenFold 3's Pairformer": published.openfold3,
        "ESMFold's structure module": published.esmfold,
    }.items():
        yield _against_a_loop(f"{name}, 48 of 8 to 24 residues", subject(), mask(48, 8, 24))[0]
    name = "ProteinMPNN's `score`, 48 of 16 to 32"
    yield _against_a_loop(name, published.protein_mpnn(), mask(48, 16, 32))[0]
    yield from _against_a_loop(
        "Boltz's Pairformer, 6 of 12 to 96", published.boltz(), mask(6, 12, 96)
    )
    yield _forces(device)
