"""Backbones as `[residues, 4, 3]`: N, CA, C and O in ångström, and NaN where an atom is missing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from masked_layers import structure

ATOMS = ("N", "CA", "C", "O")
CA = ATOMS.index("CA")
TORSIONS = {"helix": (-63, -42), "strand": (-120, 135), "coil": (-75, 150), "turn": (60, 40)}


class Chain(NamedTuple):
    entry: str  # chains of one entry are often copies, so they are held out together
    atoms: Tensor


def generate(count: int) -> list[Chain]:
    """Chains of ideal geometry, in runs of one kind of torsion, with gaps and missing atoms."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        lengths, shape = torch.randint(30, 160, (count,)).tolist(), (count, 160)
        runs = (torch.rand(shape) < 0.15).cumsum(1)
        kinds = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3])[torch.randint(8, (count, 161))]
        angles = torch.tensor([*TORSIONS.values()])[kinds.gather(1, runs)]
        phi, psi = (angles + 8 * torch.randn(*shape, 2)).deg2rad().unbind(-1)
        in_gap = (torch.rand(count, 161) < 0.08).gather(1, runs)
        is_missing = in_gap[..., None] | (torch.rand(*shape, 4) < 0.01)
    n, ca, c = torch.tensor([[-0.53, 1.36, 0], [0, 0, 0], [1.53, 0, 0]])[:, None].repeat(
        1, count, 1
    )
    residues = []
    for i in range(shape[1] - 1):
        residues.append(
            torch.stack([n, ca, c, _place(n, ca, c, 1.23, 121, psi[:, i] + math.pi)], 1)
        )
        n = _place(n, ca, c, 1.33, 116, psi[:, i])
        ca = _place(ca, c, n, 1.46, 122, torch.full((count,), math.pi))
        c = _place(c, n, ca, 1.53, 111, phi[:, i + 1])
    atoms = torch.stack(residues, 1).masked_fill(is_missing[:, :-1, :, None], math.nan)
    return [Chain(f"generated {i}", atoms[i, :length]) for i, length in enumerate(lengths)]


def _place(a: Tensor, b: Tensor, c: Tensor, bond: float, degrees: float, torsion: Tensor) -> Tensor:
    """The atom after `c`."""
    rotation = structure.frames_from_points(a, b, c, torch.ones(1))[:, :3, :3]
    along, across = -math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    local = [torch.full_like(torsion, along), across * torsion.cos(), across * torsion.sin()]
    return c + bond * (rotation @ torch.stack(local, 1)[..., None])[..., 0]
