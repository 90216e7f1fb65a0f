"""Backbones as `[residues, 4, 3]`: N, CA, C and O in ångström, and NaN where an atom is missing."""

import gzip
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from Bio.PDB import MMCIFParser, PDBParser
from Bio.PDB.PDBExceptions import PDBConstructionException, PDBConstructionWarning
from torch import Tensor

from masked_layers import structure

from ..cli import DataError

ATOMS = ("N", "CA", "C", "O")
CA = ATOMS.index("CA")
STRUCTURE_SUFFIXES = (".pdb", ".ent", ".cif", ".mmcif")
LONGEST_GAP = 8  # a jump in the numbering may be of any size, and the model sees no further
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


def read(paths: Iterable[str | Path]) -> list[Chain]:
    """The chains of .npz, PDB and mmCIF files, and of such files in folders."""
    chains = []
    for path in map(Path, paths):
        files = [path]
        if path.is_dir():
            known = (*STRUCTURE_SUFFIXES, ".npz")
            files = sorted(file for file in path.iterdir() if _suffix(file) in known)
        if not files:
            raise DataError(f"Cannot use {path}: it holds no .npz, PDB or mmCIF file.")
        for file in files:
            reader = _read_structure if _suffix(file) in STRUCTURE_SUFFIXES else _read_arrays
            try:
                found = list(reader(file))
                if not any(chain.atoms[:, :3].isfinite().all((1, 2)).any() for chain in found):
                    raise ValueError("it holds no residue with N, CA and C")
            except BadZipFile as error:
                kinds = ", ".join(STRUCTURE_SUFFIXES)
                raise DataError(f"Cannot use {file}: it is no .npz, nor named {kinds}.") from error
            except KeyError as error:
                raise DataError(f"Cannot use {file}: a field is missing: {error}") from error
            except (
                *(OSError, EOFError, ValueError, IndexError),
                *(PDBConstructionException, PDBConstructionWarning),
            ) as error:
                raise DataError(f"Cannot use {file}: {error}") from error
            chains += found
    return chains


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read_arrays(file: Path) -> Iterator[Chain]:
    with np.lib.npyio.NpzFile(file) as arrays:
        coords, lengths = arrays["coords"].astype(np.float32), arrays["lengths"].astype(float)
        ids = arrays["ids"].astype(str) if "ids" in arrays else None
    if lengths.ndim != 1 or not (lengths == abs(lengths.round())).all():
        raise ValueError(f"lengths must be a list of whole numbers, got {lengths}")
    if coords.shape != (lengths.sum(), 4, 3):
        raise ValueError(f"coords must be [{lengths.sum():.0f}, 4, 3], got {list(coords.shape)}")
    if ids is not None and ids.shape != lengths.shape:
        raise ValueError(f"ids must name {len(lengths)} chains, got shape {list(ids.shape)}")
    for i, atoms in enumerate(torch.from_numpy(coords).split(lengths.astype(int).tolist())):
        yield Chain(f"{file} {i}" if ids is None else ids[i].rsplit("-", 1)[0], atoms)


def _read_structure(file: Path) -> Iterator[Chain]:
    """The first model. Of an atom's alternative places, Biopython takes the most occupied."""
    parser = MMCIFParser() if _suffix(file).endswith("cif") else PDBParser()
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig") as text, warnings.catch_warnings():
        warnings.simplefilter("ignore", PDBConstructionWarning)
        # After these, Biopython would drop atoms.
        warnings.filterwarnings("error", "(?s).*Atom (N|CA|C|O) defined twice")
        warnings.filterwarnings("error", r"Ignoring unrecognized record '\s*(ATO|HETA)")
        models = list(parser.get_structure(file.name, text))
    missing = [math.nan] * 3
    for chain in models[0] if models else ():
        rows, previous = [], None
        for residue in chain:
            kind, number, _ = residue.id
            # A modified amino acid is a hetero residue, and so is a calcium ion, named CA.
            if all(a in residue for a in ATOMS[:3]) or (kind == " " and "CA" in residue):
                gap = 0 if previous is None else min(number - previous - 1, LONGEST_GAP)
                rows += [[missing] * 4] * gap
                rows.append([residue[a].coord.tolist() if a in residue else missing for a in ATOMS])
                previous = number
        if rows:
            yield Chain(str(file.with_name(file.name.partition(".")[0])), torch.tensor(rows))
