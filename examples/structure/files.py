"""Reading backbones from .npz, PDB and mmCIF files."""

import gzip
import math
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import count, groupby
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
# gemmi counts bytes, so one foreign letter would move every column after it.
_FIELDS = re.compile(r"[ -~]{54}")
_ATOM, _DECIMAL = re.compile(r"\s*(ATOM|HETATM)"), re.compile(r" *-?\d*\.\d+ *")
_LAST_OXYGEN = ("OT1", "OC1", "O1")  # as force fields name it

Residue = tuple[int, list[list[float]]]  # its number, and its N, CA, C and O


class NoProteinError(DataError):
    """Within a folder, such a file is passed over."""


def read(paths: Iterable[str | Path]) -> list[Chain]:
    """The chains of .npz, PDB and mmCIF files, and of such files anywhere within folders."""
    chains = []
    for path in (Path(path).expanduser() for path in paths):
        chains += _read_folder(path) if path.is_dir() else _read_file(path)
    return chains


def _read_folder(folder: Path) -> list[Chain]:
    chains, known = [], (*STRUCTURE_SUFFIXES, ".npz")
    for file in sorted(own for own in folder.rglob("*") if _suffix(own) in known and own.is_file()):
        if any(part.startswith(".") for part in file.relative_to(folder).parts):
            print(f"Skipping {file}: it is hidden.", file=sys.stderr)
            continue
        try:
            chains += _read_file(file)
        except NoProteinError:
            print(f"Skipping {file}: it holds no protein.", file=sys.stderr)
    if not chains:
        raise DataError(f"Cannot use {folder}: it holds no .npz, PDB or mmCIF file of a protein.")
    return chains


def _read_file(file: Path) -> list[Chain]:
    reader = _read_structure if _suffix(file) in STRUCTURE_SUFFIXES else _read_arrays
    try:
        found = list(reader(file))
    except BadZipFile as error:
        kinds = ", ".join(STRUCTURE_SUFFIXES)
        raise DataError(f"Cannot use {file}: it is no .npz, nor named {kinds}.") from error
    except KeyError as error:
        raise DataError(f"Cannot use {file}: a field is missing: {error}") from error
    except (OSError, EOFError, ValueError, IndexError, RuntimeError, zlib.error) as error:
        raise DataError(f"Cannot use {file}: {error}") from error
    if not any(chain.atoms[:, :3].isfinite().all((1, 2)).any() for chain in found):
        raise NoProteinError(f"Cannot use {file}: it holds no residue with N, CA and C")
    return found


def _suffix(file: Path) -> str:
    """Without a compression, or the number of an assembly as in .pdb1."""
    return Path(file.name.lower().removesuffix(".gz")).suffix.rstrip("0123456789")


def _in_columns(line: str, number: int) -> str:
    if not _ATOM.match(line):
        return line
    has_numbers = all(_DECIMAL.fullmatch(line[start : start + 8]) for start in (30, 38, 46))
    is_record = len(line) >= 54 and re.match(r"ATOM[ \d]{2}|HETATM", line)
    if not (has_numbers and is_record and _FIELDS.match(line)):
        raise ValueError(f"line {number} is not in the PDB format's columns: {line!r}")
    return line


def _with_short_names(lines: list[str]) -> list[str]:
    """gemmi would take the H of LYSH for the start of a chain's name of two letters."""
    atoms = [line for line in lines if _ATOM.match(line)]
    have_short_names = {line[21] for line in atoms if line[20] == " "}
    is_long = [bool(_ATOM.match(line)) and line[21] in have_short_names for line in lines]
    return [
        f"{own[:20]} {own[21:]}" if cut else own for own, cut in zip(lines, is_long, strict=True)
    ]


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
    if not any(line.strip()[:1] not in ("", "#") for line in text.splitlines()):
        return
    if _suffix(file).endswith("cif"):
        models = gemmi.read_structure_string(text, format=gemmi.CoorFormat.Mmcif)
    else:  # without chain ids, only TER tells two residues of one number apart
        text = "\n".join(_with_short_names([*map(_in_columns, text.split("\n"), count(1))]))
        models = gemmi.read_pdb_string(text, max_line_length=78, split_chain_on_ter=True)
    for chain in models[0] if len(models) else ():
        rows, previous = [], None
        for residue in _residues(chain):
            rows += [[MISSING] * 4] * (_gap(previous, residue) if previous else 0) + [residue[1]]
            previous = residue
        if rows:
            yield Chain(
                str(file.with_name(Path(re.sub(r"(?i)\.gz$", "", file.name)).stem)),
                torch.tensor(rows),
            )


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
            places.setdefault("O", next(filter(None, map(places.get, _LAST_OXYGEN)), MISSING))
            yield residue.seqid.num or 0, [places.get(name, MISSING) for name in ATOMS]


def _gap(before: Residue, after: Residue) -> int:
    """The rows to leave empty. Distance tells whether there is a gap, and numbers its size."""
    bond, step = math.dist(before[1][2], after[1][0]), math.dist(before[1][1], after[1][1])
    if step < LONGEST_STEP if math.isnan(bond) else bond < LONGEST_BOND:
        return 0
    skipped = after[0] - before[0] - 1
    return skipped if 0 < skipped < LONGEST_GAP else LONGEST_GAP
