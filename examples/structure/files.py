"""Reading backbones from .npz, PDB and mmCIF files."""

import gzip
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean
from zipfile import BadZipFile

import gemmi
import numpy as np
import torch

from ..cli import DataError
from .backbones import ATOMS, Chain

STRUCTURE_SUFFIXES = (".pdb", ".ent", ".cif", ".mmcif")
LONGEST_GAP = 8  # a gap may be of any size, and the model sees no further
LONGEST_BOND, LONGEST_STEP = 2.0, 4.3  # from C to N, and between C-alphas, in ångström
MISSING = [math.nan] * 3
# gemmi passes over a misspelt record, and takes what it can of a malformed number.
_BAD_RECORD = re.compile(
    r"(?m)^(?=[^\S\n]*(ATOM|HETATM))(?!(ATOM[ \d]{2}|HETATM).{24}([ \d-]{3}[\d.]{5}){3}).*"
)

Residue = tuple[int, list[list[float]]]  # its number, and its N, CA, C and O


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
            except (OSError, EOFError, ValueError, IndexError, RuntimeError, zlib.error) as error:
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
    """The first model."""
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig") as stream:
        text = stream.read()
    if _suffix(file).endswith("cif"):
        models = gemmi.read_structure_string(text, format=gemmi.CoorFormat.Mmcif)
    elif bad := _BAD_RECORD.search(text):
        raise ValueError(f"this record is not in the PDB format's columns: {bad[0]!r}")
    else:  # without chain ids, only TER tells two residues of one number apart
        models = gemmi.read_pdb_string(text, max_line_length=78, split_chain_on_ter=True)
    for chain in models[0] if len(models) else ():
        rows, previous = [], None
        for residue in _residues(chain):
            rows += [[MISSING] * 4] * (_gap(previous, residue) if previous else 0) + [residue[1]]
            previous = residue
        if rows:
            yield Chain(str(file.with_name(file.name.partition(".")[0])), torch.tensor(rows))


def _residues(chain: gemmi.Chain) -> Iterator[Residue]:
    """The amino acids. Of alternative types and places, the most occupied is taken."""
    for _, kinds in groupby(chain, lambda residue: (str(residue.seqid), residue.segment)):
        residue = max(kinds, key=lambda kind: fmean(atom.occ for atom in kind))
        backbone = [(atom.name, atom.altloc) for atom in residue if atom.name in ATOMS]
        places = {a.name: a.pos.tolist() for a in sorted(residue, key=lambda a: -a.occ)[::-1]}
        is_named = gemmi.find_tabulated_residue(residue.name).is_amino_acid()
        # Force fields have their own names for amino acids, and a calcium ion is named CA.
        if all(name in places for name in ATOMS[:3]) or (is_named and "CA" in places):
            if len(set(backbone)) < len(backbone):
                raise ValueError(f"an atom of residue {residue} is defined twice")
            places.setdefault("O", places.get("OT1", MISSING))  # CHARMM's last residue
            yield residue.seqid.num or 0, [places.get(name, MISSING) for name in ATOMS]


def _gap(before: Residue, after: Residue) -> int:
    """The rows to leave empty. Distance tells whether there is a gap, and numbers its size."""
    bond, step = math.dist(before[1][2], after[1][0]), math.dist(before[1][1], after[1][1])
    if step < LONGEST_STEP if math.isnan(bond) else bond < LONGEST_BOND:
        return 0
    skipped = after[0] - before[0] - 1
    return skipped if 0 < skipped < LONGEST_GAP else LONGEST_GAP
