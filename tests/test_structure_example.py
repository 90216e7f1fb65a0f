"""The refiner, cut down to a few steps, and the files that it reads."""

import gzip
import math
import os
import re
import sys

import biotite.structure as biotite
import numpy as np
import pytest
import torch
from biotite.structure.io import save_structure
from torch.testing import assert_close

import masked_layers as ml
from examples.cli import DataError
from examples.structure import __main__ as example
from examples.structure import backbones
from examples.structure.data import NoisyBackbones, collate
from examples.structure.files import read
from examples.structure.model import Refiner

WHOLE = torch.arange(60.0).view(5, 4, 3) / 8  # C and the next N are 1.3 apart
ATOMS = WHOLE.clone()
ATOMS[2], ATOMS[3, 3] = math.nan, math.nan


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["structure"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Lightning notes its seed there
    return lambda *args: example.main(
        [*map(str, args), "--drift_steps=2", "--trainer.max_epochs=1"]
    )


def write_structure(file):
    """Written by biotite: the chain, with a modified residue, and then a calcium ion and water."""
    rows = [
        (xyz, i + 1, "MSE" if i == 1 else "ALA", name, name[0])
        for i, residue in enumerate(ATOMS.tolist())
        for name, xyz in zip(backbones.ATOMS, residue, strict=True)
        if math.isfinite(xyz[0])
    ]
    rows += [([9, 9, 9], 6, "CA", "CA", "CA"), ([8, 8, 8], 7, "HOH", "O", "O")]
    atoms = biotite.AtomArray(len(rows))
    fields = map(np.array, zip(*rows, strict=True))
    atoms.coord, atoms.res_id, atoms.res_name, atoms.atom_name, atoms.element = fields
    atoms.chain_id[:], atoms.hetero = "A", atoms.res_name != "ALA"
    for name in ("occupancy", "b_factor"):
        atoms.set_annotation(name, np.ones(len(rows)))
    save_structure(file, atoms)
    return file


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.heavy
def test_it_learns_and_only_exact_averaging_follows_the_uncut_run(main, tmp_path):
    results = main("--data.crops=1200", "--data.longest_crop=24")
    rmsd, lddt = ({s: np.mean(v) for s, v in stages.items()} for stages in results.scores.values())
    assert rmsd["after"] < rmsd["before"] - 0.1
    assert lddt["after"] > lddt["before"] + 0.02
    assert results.distances["ExactLossAveraging"][-1] < 1e-10
    assert results.distances["stock Lightning"][-1] > 1e-5
    assert (tmp_path / "runs" / "structure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("ids", "title"),
    [(["a", "b"], "1 held out, and 1 to"), (["a", "a"], "2 held out, and generated ones")],
)
@pytest.mark.heavy
def test_the_released_command_takes_any_small_file(ids, title, main):
    coords = np.random.default_rng(0).random((5, 4, 3)).astype(np.float16)
    np.savez("chains.npz", coords=coords, lengths=[2.0, 3.0], ids=ids)
    assert main("chains.npz", "--data.crops=32").title.startswith(f"2 chains: {title}")


def test_the_refiner_ignores_padding_and_turns_with_its_input():
    data, model = NoisyBackbones(crops=3), Refiner().double()
    data.setup("fit")
    for step in model.steps:
        torch.nn.init.normal_(step.pull.weight)
    noisy, _, present = collate(data.train)
    together = model(noisy, present)[0]
    for i, item in enumerate(data.train):
        alone = collate([item])
        turned = model(alone.noisy.double().roll(1, -1) + 5, alone.present)[0]
        back = ml.fill_padding(turned.roll(-1, -1) - 5, alone.present)
        assert_close(together[i, : len(item.true)], back[0])


def test_generated_chains_have_the_spacing_of_real_ones():
    for chain in backbones.generate(3):
        steps = chain.atoms[:, backbones.CA].diff(dim=0).norm(dim=1)
        assert (steps[steps.isfinite()] - 3.8).abs().max() < 0.03


@pytest.mark.parametrize("suffix", [".pdb", ".cif"])
@pytest.mark.parametrize(
    ("ending", "save"),
    [
        ("", str.encode),
        ("", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (".gz", lambda text: gzip.compress(text.encode())),
    ],
    ids=["plain", "windows", "gzip"],
)
def test_structure_files_as_people_save_them(suffix, ending, save, tmp_path):
    text = write_structure(tmp_path / f"plain{suffix}").read_text()
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / f"1ABC{suffix.upper()}{ending}").write_bytes(save(text))
    (chain,) = read([tmp_path / "own"])
    assert_close(chain.atoms, ATOMS, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: b"", "no residue"),
        (lambda text: b"<html>", "no residue with N, CA and C"),
        (lambda text: text.encode("utf-16"), "utf-8"),
        (lambda text: (text + text).encode(), "defined twice"),
        (lambda text: text.replace("ATOM      2", " ATOM     2").encode(), "columns: ' ATOM"),
        (lambda text: text.replace("ATOM      2", "ATOM\xa0     2").encode(), "columns: 'ATOM"),
        (lambda text: text.replace(" CA ", " C\u0391 ", 1).encode(), r"line \d+ .*C\u0391"),
        (lambda text: text.replace("0.250", "0,250").encode(), "columns.*0,250"),
    ],
)
def test_a_bad_structure_file_is_named_with_the_cause(change, message, tmp_path):
    file = write_structure(tmp_path / "own.pdb")
    file.write_bytes(change(file.read_text()))
    with pytest.raises(DataError, match=f"own.pdb.*{message}"):
        read([file])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"lengths": [2, 4]}, r"coords must be \[6, 4, 3\]"),
        ({"lengths": [2.5, 2.5]}, "whole numbers"),
        ({"lengths": [-1, 6]}, "whole numbers"),
        ({"lengths": [2, 3], "ids": ["a"]}, "must name 2 chains"),
        ({}, "missing.*lengths"),
    ],
)
def test_bad_arrays_are_named_with_the_cause(arrays, message, tmp_path):
    np.savez(tmp_path / "own.npz", coords=ATOMS, **arrays)
    with pytest.raises(DataError, match=f"own.npz.*{message}"):
        read([tmp_path / "own.npz"])


def records(rows, numbers, name="ALA", chain="A", place=" ", tail="  1.00  0.00"):
    return "".join(
        f"ATOM      1  {atom:<3}{place}{name:<4}{chain}{number:>4}    "
        f"{x:8.3f}{y:8.3f}{z:8.3f}{tail}\n"
        for row, number in zip(rows.tolist(), numbers, strict=True)
        for atom, (x, y, z) in zip(backbones.ATOMS, row, strict=True)
    )


FAR, BREAK = WHOLE + 20, torch.full((8, 4, 3), math.nan)
CIF = "data_own\nloop_\n" + "".join(
    f"_atom_site.{field}\n"
    for field in (
        *("id", "type_symbol", "label_atom_id", "label_alt_id", "label_comp_id", "label_asym_id"),
        *("auth_seq_id", "Cartn_x", "Cartn_y", "Cartn_z"),
    )
)
WRITTEN = {
    "chymotrypsin.pdb": (records(WHOLE, [16, 17, 21, 22, 37]), [WHOLE]),
    "renumbered.pdb": (
        records(torch.cat([WHOLE, FAR]), range(10)),
        [torch.cat([WHOLE, BREAK, FAR])],
    ),
    "amber.pdb": (
        "TER\n".join(records(own, range(5), "HIE", " ") for own in (WHOLE, FAR)),
        [WHOLE, FAR],
    ),
    "two_types.pdb": (
        records(WHOLE[:1] + 1, [0], "SER", place="A", tail="  0.30  0.00")
        + records(WHOLE[:1], [0], "PRO", place="B", tail="  0.70  0.00")
        + records(WHOLE[1:], range(1, 5)),
        [WHOLE],
    ),
    "charmm.pdb": (
        "REMARK  made by a program\n"
        + records(WHOLE[:4], range(4), "HSD", " ", tail="  0.00  0.00      PROA")
        + records(WHOLE[4:], [4], "GLY", " ", tail="  0.00  0.00      PROA").replace(
            "O   G", "OT1 G"
        )
        + "ATOM  *****  OH2 TIP3 271a       1.000   1.000   1.000  1.00  0.00      WT1  O\nEND\n",
        [WHOLE],
    ),
    "gromacs.pdb": (
        records(WHOLE[:2], range(2))
        + records(WHOLE[2:3], [2], "LYSH")
        + records(WHOLE[3:4], [3])
        + records(WHOLE[4:], [4]).replace("O   A", "OC1 A"),
        [WHOLE],
    ),
    "assembly.pdb1": (
        records(WHOLE[:4], range(4)) + records(WHOLE[4:], [4]).replace("O   A", "O1  A"),
        [WHOLE],
    ),
    "two_decimals.pdb": (
        re.sub(r"(.{3}\d\.\d\d)\d", r" \1", records(WHOLE.round(decimals=2), range(5))),
        [WHOLE.round(decimals=2)],
    ),
    "no_b_factors.cif": (
        CIF
        + "".join(
            f"{4 * i + j} {atom[0]} {atom} . ALA A {i} {' '.join(map(str, row[j]))}\n"
            for i, row in enumerate(WHOLE.tolist())
            for j, atom in enumerate(backbones.ATOMS)
        ),
        [WHOLE],
    ),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", WRITTEN)
def test_structure_files_as_programs_write_them(name, tmp_path):
    text, wanted = WRITTEN[name]
    (tmp_path / name).write_text(text)
    assert_close([chain.atoms for chain in read([tmp_path / name])], wanted, equal_nan=True)


def test_a_folder_as_people_keep_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "own" / "deeper").mkdir(parents=True)
    files = {"run.1.pdb": records(WHOLE, range(5)), "deeper/run.2.pdb": records(FAR, range(5))}
    files |= {"run.2.pdb": records(FAR, range(5)), "._a.pdb": "\0\5\26\7", "empty.cif": ""}
    files["water.pdb"] = records(WHOLE[:1], [1], "HOH").splitlines()[3]
    for name, text in files.items():
        (tmp_path / "own" / name).write_text(text)
    chains = read(["~/own"])
    assert_close([chain.atoms for chain in chains], [FAR, WHOLE, FAR])
    assert len({chain[0] for chain in chains}) == 3
    skipped = re.findall(r"Skipping .*/(.*):", capsys.readouterr().err)
    assert skipped == ["._a.pdb", "empty.cif", "water.pdb"]
    with pytest.raises(DataError, match="empty.cif: it holds no residue"):
        read(["~/own/empty.cif"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_section_of_comments_changes_nothing(main):
    with open("own.yaml", "w") as file:
        file.write("model:\n  # width: 3\ndata:\n  # crops: 3\ntrainer:\n")
    plain, commented = (
        example.RefinerCLI(Refiner, NoisyBackbones, defaults="structure.yaml", args=args).config
        for args in ([], ["--config", "own.yaml"])
    )
    assert (commented.model, commented.data, commented.trainer) == (
        plain.model,
        plain.data,
        plain.trainer,
    )


def test_a_damaged_archive_is_named(tmp_path):
    packed = gzip.compress(records(WHOLE, range(5)).encode())
    (tmp_path / "own.pdb.gz").write_bytes(packed[:10] + b"\xff" * 9 + packed[19:])
    with pytest.raises(DataError, match="own.pdb.gz.*decompress"):
        read([tmp_path])
