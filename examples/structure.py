"""Geometry of padded protein backbones in which missing atoms are NaN.

Run it as `python -m examples.structure [backbones.npz]`. A file holds `coords` [residues, 4, 3]
(N, CA, C and O of all chains, one after the other), `lengths` [chains], and perhaps `ids`.
"""

import argparse
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import masked_layers as ml

CA = 1


def centroids(coords: Tensor, present: Tensor) -> Tensor:
    """`coords` is [chains, residues, atoms, 3], and `present` lacks the last axis."""
    return ml.masked_reduce(coords, present, "b r a xyz, b r a -> b xyz", "mean")


def radii_of_gyration(coords: Tensor, present: Tensor) -> Tensor:
    """The root of the mean squared distance from the centroid, with all atoms equally heavy."""
    return ml.masked_var(coords, present[..., None], dim=(1, 2), correction=0).sum(-1).sqrt()


def residue_centres(coords: Tensor, present: Tensor) -> Tensor:
    """Pool a flat list of atoms by residue, as a model with any number per residue would."""
    residues, atoms = present.shape[1:]
    residue_of_atom = torch.arange(residues).repeat_interleave(atoms)[None]
    return ml.masked_segment_pool(
        coords.flatten(1, 2), present.flatten(1), residue_of_atom, residues
    )


def distance_loss(predicted: Tensor, coords: Tensor, present: Tensor) -> Tensor:
    """The mean over chains of the mean squared error of the distances between C-alphas."""
    known = present[..., CA]
    pairs = ml.pair_mask(known) & ~torch.eye(known.shape[1], dtype=torch.bool)

    def distances(atoms: Tensor) -> Tensor:
        # Cleaned first: no later mask could take a NaN out of cdist's gradient.
        points = ml.fill_padding(atoms[:, :, CA], known)
        return torch.cdist(points, points)

    return ml.masked_mse_loss(distances(predicted), distances(coords), pairs, average="sequence")


def generate() -> dict[str, Tensor]:
    """Random walks with steps of 3.8 Å, and about a tenth of the atoms missing."""
    chains = {}
    for length in (40, 75, 120):
        steps = 3.8 * torch.nn.functional.normalize(torch.randn(length, 1, 3), dim=-1)
        atoms = steps.cumsum(0) + 0.8 * torch.randn(length, 4, 3)
        chains[f"walk_{length}"] = atoms.masked_fill(torch.rand(length, 4, 1) < 0.1, torch.nan)
    return chains


def load(path: Path) -> dict[str, Tensor]:
    with np.lib.npyio.NpzFile(path) as arrays:
        coords, lengths = torch.from_numpy(arrays["coords"]), arrays["lengths"].tolist()
        names = arrays["ids"].tolist() if "ids" in arrays else range(len(lengths))
    if coords.shape != (sum(lengths), 4, 3):
        raise ValueError(f"coords must be [{sum(lengths)}, 4, 3], got {list(coords.shape)}")
    return dict(zip(map(str, names), coords.split(lengths), strict=True))


def pad(chains: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    coords = pad_sequence(list(chains.values()), batch_first=True, padding_value=torch.nan)
    return coords, coords.isfinite().all(-1)


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="without it, chains are generated")
    file = parser.parse_args(args).file
    torch.manual_seed(0)
    try:
        chains = load(file) if file else generate()
    except (OSError, BadZipFile, KeyError, ValueError) as error:
        parser.error(f"cannot use {file} as an .npz of backbones: {error}")
    coords, present = pad(chains)

    table = {
        "chain": list(chains),
        "residues": [len(chain) for chain in chains.values()],
        "atoms present": present.sum((1, 2)).tolist(),
        **dict(zip("xyz", centroids(coords, present).T.tolist(), strict=True)),
        "radius of gyration": radii_of_gyration(coords, present).tolist(),
    }
    print(tabulate(table, "keys", floatfmt=".2f", disable_numparse=[0]))
    print(f"\nResidue centres: {list(residue_centres(coords, present).shape)}")
    predicted = (coords + torch.randn_like(coords)).requires_grad_()
    loss = distance_loss(predicted, coords, present)
    loss.backward()
    print(f"Distance loss under 1 Å of noise: {loss:.3f} Å²")
    print(f"Its gradient is finite: {bool(predicted.grad.isfinite().all())}")


if __name__ == "__main__":
    main()
