"""Protein secondary structure from the FLIP benchmark."""

import string
import zipfile
import zlib
from pathlib import Path

import torch
from Bio.SeqIO.FastaIO import SimpleFastaParser

from ..cli import DataError
from .data import Item, TaggingData

SOURCE = (
    "The data is splits/secondary_structure/splits.zip of https://github.com/J-SNACKKB/FLIP. "
    "Download it, and pass its path as --data.path."
)
ALPHABETS = {"sequences": string.ascii_uppercase, "sampled": "HEC", "mask": "01"}

Records = dict[str, tuple[str, torch.Tensor]]  # by chain: the header, and letters as numbers


class SecondaryStructure(TaggingData):
    """Helix, strand or coil for each residue. Unresolved residues are read but not scored.

    Args:
        path: FLIP's `splits.zip`, as downloaded.
        batch_size: A micro-batch has room for this many chains of the mean length.
    """

    title = "Protein secondary structure (FLIP)"
    vocabulary, classes = len(ALPHABETS["sequences"]), len(ALPHABETS["sampled"])

    def __init__(self, path: str = "data/splits.zip", batch_size: int = 16) -> None:
        super().__init__(batch_size)
        self.path, self.train = Path(path).expanduser(), []

    def setup(self, stage: str) -> None:
        if self.train:  # every trainer of the study calls this
            return
        try:
            with zipfile.ZipFile(self.path) as archive:
                splits = _split(*(_read(archive, name) for name in ALPHABETS))
        except (OSError, zipfile.BadZipFile, zlib.error, DataError) as error:
            raise DataError(f"Cannot use {self.path}: {error}.\n{SOURCE}") from error
        self.train, self.test = splits["train"], splits["test"]


def _read(archive: zipfile.ZipFile, name: str) -> Records:
    member = zipfile.Path(archive, f"splits/{name}.fasta")
    if not member.exists():
        raise DataError(f"it holds no {member.at}")
    try:
        with member.open(encoding="utf-8-sig") as lines:
            entries = list(SimpleFastaParser(line.lstrip() or "\n" for line in lines))
    except UnicodeDecodeError as error:
        raise DataError(f"{member.at} is not UTF-8 text ({error.reason})") from error
    numbers = {letter: number for number, letter in enumerate(ALPHABETS[name])}
    records: Records = {}
    for header, letters in entries:
        chain, letters = "".join(header.split()[:1]), letters.upper()
        if chain in records:
            raise DataError(f"{member.at} lists chain {chain!r} twice")
        if not letters:
            raise DataError(f"chain {chain!r} is empty in {member.at}")
        if strange := set(letters) - set(numbers):
            raise DataError(
                f"chain {chain!r} in {member.at} holds {min(strange)!r}, "
                f"which is none of {ALPHABETS[name]}"
            )
        records[chain] = header, torch.tensor([numbers[letter] for letter in letters])
    if not records:
        raise DataError(f"{member.at} holds no FASTA record")
    return records


def _split(sequences: Records, labels: Records, masks: Records) -> dict[str, list[Item]]:
    files = dict(zip(ALPHABETS, (sequences, labels, masks), strict=True))
    splits: dict[str, list[Item]] = {"train": [], "test": []}
    for chain in sequences | labels | masks:
        lengths = {
            name: len(file[chain][1]) if chain in file else 0 for name, file in files.items()
        }
        if len(set(lengths.values())) > 1:
            raise DataError(f"chain {chain!r} must have one length in all files, but has {lengths}")
        header = labels[chain][0]
        fields = dict(field.lower().partition("=")[::2] for field in header.split()[1:])
        if fields.get("set") not in splits or fields.get("validation") not in ("true", "false"):
            raise DataError(f"header {header!r} needs SET=train|test and VALIDATION=True|False")
        if fields["validation"] == "false":
            item = Item(sequences[chain][1], labels[chain][1], masks[chain][1].bool())
            splits[fields["set"]].append(item)
    for name, items in splits.items():
        if not items:
            raise DataError(f"no chain has SET={name} VALIDATION=False")
    return splits
