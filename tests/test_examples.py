"""The examples, cut down to a few steps."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from torch.testing import assert_close

import masked_layers as ml
from examples import finetune, ship
from examples.cli import DataError
from examples.tagger import __main__ as tagger
from examples.tagger.data import collate
from examples.tagger.model import Tagger
from examples.tagger.protein import SecondaryStructure
from examples.tagger.text import HiddenCharacters

from .ranks import LOOPBACK, TIME_LIMIT, free_port

ROOT = Path(__file__).parents[1]
TAGGER_CONFIGS = sorted({path.name for path in (ROOT / "configs").iterdir()} - {"structure.yaml"})
CHAINS = {f"c{i}": ("ACDEFGHIKL"[: 4 + i % 7], "train" if i < 40 else "test") for i in range(48)}
FILES = {
    "sequences": "".join(f">{chain}\n{letters}\n" for chain, (letters, _) in CHAINS.items()),
    "sampled": "".join(
        f">{chain} SET={split} VALIDATION={chain == 'c1'}\n{'HECCHHEECC'[: len(letters)]}\n"
        for chain, (letters, split) in CHAINS.items()
    ),
    "mask": "".join(f">{chain}\n{'1101111110'[: len(v[0])]}\n" for chain, v in CHAINS.items()),
}


def write_zip(folder, change=lambda name, text: text):
    with zipfile.ZipFile(folder / "splits.zip", "w") as archive:
        for name, text in FILES.items():
            if (changed := change(name, text)) is not None:
                archive.writestr(f"splits/{name}.fasta", changed)
    return folder / "splits.zip"


def load(path):
    data = SecondaryStructure(str(path))
    data.setup("fit")
    return data.train, data.test


def run_tagger(config, *arguments):
    network = {"GLOO_SOCKET_IFNAME": LOOPBACK, "MASTER_PORT": str(free_port())}
    return subprocess.run(
        [sys.executable, "-m", "examples.tagger", "--config", config, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | network | {"MASTER_ADDR": "127.0.0.1", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=TIME_LIMIT,
    )


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(own, marks=[pytest.mark.full] * (own != "accumulate.yaml"))
        for own in TAGGER_CONFIGS
    ],
)
@pytest.mark.heavy
def test_every_config_runs_the_study(config, tmp_path):
    # Saved as an editor on Windows might.
    text = (ROOT / "configs" / config).read_text(encoding="utf-8")
    (tmp_path / config).write_text(text, encoding="utf-8-sig", newline="\r\n")
    small = ["--trainer.max_steps=2", "--drift_steps=2", "--model.width=4"]
    small += ["--trainer.gradient_clip_algorithm=value", "--trainer.gradient_clip_val=0.01"] * (
        "accumulate" in config
    )
    data = ["--data.path", write_zip(tmp_path)] if "protein" in config else []
    done = run_tagger(tmp_path / config, *small, *data, "--plot", tmp_path / "new" / "plot.png")
    assert done.returncode == 0, done.stderr
    cells = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("|")]
    rows = {row[0].strip(): row[1:] for row in cells}
    assert np.ptp(list(map(float, rows["global mean"]))) < 1.1e-4  # one printed digit
    logged = re.search(r"over all ranks, is ([\d.]+)", done.stdout)[1]
    assert abs(float(logged) - float(rows["global mean"][0])) < 1.1e-4
    assert float(rows["ExactLossAveraging"][0]) < 1e-10 < 1e-5 < float(rows["stock Lightning"][0])
    assert (tmp_path / "new" / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_a_missing_file_gets_a_message_and_no_traceback(tmp_path):
    done = run_tagger("configs/protein.yaml", "--data.path", tmp_path / "absent.zip")
    assert done.returncode == 1
    assert "No such file" in done.stderr
    assert "J-SNACKKB/FLIP" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"drift_steps: 0", "drift_steps must be at least 1"),
        (b"plot: run.1", "plot must be a file that ends in"),
        (b"trainer: {accumulate_grad_batches: 99999}", "one step takes"),
        (b"trainer: {accelerator: cpus}", "trainer's options.*accelerator.*cpus"),
        (b"trainer: {gradient_clip_algorithm: max}", "trainer's options.*gradient_clip_algorithm"),
        ("drift_steps: 2".encode("utf-16"), "own.yaml.*UTF-8"),
        ("# caf\xe9\ndrift_steps: 2".encode("cp1252"), "own.yaml.*UTF-8"),
    ],
    ids=["no_steps", "plot_format", "small_set", "accelerator", "clipping", "utf16", "cp1252"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.heavy
def test_a_bad_config_fails_before_training(config, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tagger"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Lightning notes its seed there
    monkeypatch.delattr("lightning.pytorch.Trainer.fit")
    Path("own.yaml").write_bytes(config)
    with pytest.raises(DataError, match=message):
        tagger.main(["--config", "own.yaml"])


def test_the_tagger_passes_the_audit():
    data = HiddenCharacters(draws=1)
    batch = collate(data.test[:4])
    inputs = {"tokens": batch.tokens, "mask": batch.mask}
    report = ml.audit_padding(Tagger(data.vocabulary, data.classes), inputs, "mask")
    assert (report.ok, report.checked) == (
        True,
        ["amount", "content", "batch", "parameters", "training"],
    ), str(report)


def test_the_text_sets_are_disjoint_and_every_paragraph_is_scored():
    data = HiddenCharacters(draws=1)
    train, test = ({tuple(i.labels.tolist()) for i in items} for items in (data.train, data.test))
    assert not train & test
    assert all(item.scored.any() and not item.tokens[item.scored].any() for item in data.train)


def test_flip_is_read_with_its_mask_and_without_the_validation_set(tmp_path):
    train, test = load(write_zip(tmp_path))
    assert (len(train), len(test)) == (39, 8)
    assert [field.tolist() for field in train[0]] == [[0, 2, 3, 4], [0, 1, 2, 2], [1, 1, 0, 1]]


def each_sequence_line(change):
    return lambda _, text: "\n".join(v if v[0] == ">" else change(v) for v in text.splitlines())


@pytest.mark.parametrize(
    "change",
    [
        lambda _, text: text.replace("\n", "\r\n"),
        lambda _, text: text.replace("\n", "\r"),
        lambda _, text: text.encode("utf-8-sig"),
        lambda _, text: "\n" + text.replace("\n", " \n\n"),
        each_sequence_line(lambda line: f"{line[:3]}\n{line[3:]}"),
        each_sequence_line(str.lower),
        lambda _, text: " " + text.replace("\n>c5", "\n\t>c5"),
    ],
    ids=["crlf", "cr", "bom", "blank_lines", "wrapped", "lower_case", "indented"],
)
def test_fasta_as_people_save_it(change, tmp_path):
    assert_close(load(write_zip(tmp_path)), load(write_zip(tmp_path, change)))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("mask", lambda text: None, "holds no splits/mask.fasta"),
        ("mask", lambda text: "", "no FASTA record"),
        ("mask", lambda text: text.encode("utf-16"), "not UTF-8"),
        ("mask", lambda text: text[:-3], "'c47' must have one length"),
        ("mask", lambda text: text.replace(">c0\n", ">other\n"), "'c0' must have one length"),
        ("sequences", lambda text: text + text, "'c0' twice"),
        ("sampled", lambda text: text.replace("HECC", "HXCC"), "holds 'X'"),
        ("sampled", lambda text: text.replace(" SET=train", ""), "needs SET="),
        ("sampled", lambda text: text.replace("=test", "=train"), "no chain has SET=test"),
    ],
)
def test_a_malformed_file_names_the_cause_and_the_source(file, change, message, tmp_path):
    path = write_zip(tmp_path, lambda name, text: change(text) if name == file else text)
    with pytest.raises(DataError, match=f"(?s){message}.*J-SNACKKB/FLIP"):
        load(path)


def test_a_web_page_saved_as_the_zip(tmp_path):
    (tmp_path / "splits.zip").write_text("<html>")
    with pytest.raises(DataError, match="not a zip file"):
        load(tmp_path / "splits.zip")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.heavy
def test_fine_tuning_has_less_padding_and_the_uncut_gradient(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Lightning notes its seed there
    plain, ours = finetune.main(samples=48, width=16, learning_rate=0.01).values()
    assert ours.padding < plain.padding / 2
    assert ours.distance < 1e-5 < 1e-3 < plain.distance
    before, after = re.search(r"([\d.]+) before, and ([\d.]+)", capsys.readouterr().out).groups()
    assert float(after) < float(before)


@pytest.mark.full
def test_the_shipped_model_gives_each_clip_its_own_result(tmp_path):
    (ours, _), (stock, _) = ship.main(["--folder", str(tmp_path)]).values()
    assert ours < 1e-4 < 1e-2 < stock


@pytest.mark.filterwarnings("ignore")
@pytest.mark.full
def test_a_shipped_text_encoder_has_the_models_names(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    assert (
        ship.main(["--encoder", str(tmp_path), "--folder", str(tmp_path)])["masked_vmap"][0] < 1e-4
    )
    graph = onnx.load(tmp_path / "masked.onnx").graph
    assert [own.name for own in (*graph.input, *graph.output)] == [
        "inputs",
        "mask",
        "states",
        "states_mask",
    ]
    assert "NonZero" in {node.op_type for node in graph.node}


@pytest.mark.full
def test_a_config_with_an_accent_is_read_under_an_ascii_locale(tmp_path):
    (config := tmp_path / "own.yaml").write_text("# caf\xe9\nplot: x.bad", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "examples.tagger", "--config", config]
    ran = subprocess.run(
        command, cwd=ROOT, env=os.environ | locale, capture_output=True, timeout=TIME_LIMIT
    )
    assert b"plot must be a file" in ran.stderr  # so the line after the accent was read
