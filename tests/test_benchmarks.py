"""The benchmarks race like against like. Nothing here looks at a time."""

from itertools import islice

import pytest
import torch

import masked_layers as ml
from benchmarks import __main__ as command
from benchmarks import whole_models
from benchmarks.measure import launches_and_bytes, peak_bytes
from benchmarks.models import races
from benchmarks.rows import OPERATIONS, Row


@pytest.fixture(autouse=True)
def _eager_and_restored(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda form, **_: form)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with torch.enable_grad():
        yield


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_contender_computes_what_ours_does(name, device):
    shape = (2, 8, 8, 4) if "pair" in name else (2, 48, 48)
    jobs = Row(name, shape, backward=OPERATIONS[name].has_gradient).jobs(device, "all")
    peers = [job for peer, job in jobs.items() if peer not in ("ours", "unmasked")]
    assert peers
    torch.testing.assert_close([job() for job in peers], [jobs["ours"]()] * len(peers))


def test_peak_memory_counts_what_is_held_at_once():
    def job():
        for _ in range(3):
            torch.empty(1000).add(1)

    assert 8000 <= peak_bytes(job, torch.device("cpu")) < 8100


@pytest.mark.parametrize("backward", [False, True])
def test_pooling_needs_memory_for_its_result_and_gradient_only(backward, kernels):
    job = Row("mean pool", (8, 512, 64), backward=backward).jobs(torch.device("cpu"), "none")
    assert peak_bytes(job["ours"], torch.device("cpu")) == 4 * 8 * 64 * (1 + 512 * backward)


def test_the_command_prints_a_table_and_saves_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "TABLE", [Row("argmax", (2, 32, 32))])
    monkeypatch.setattr(command, "SWEEP_SHAPES", [(2, 32, 32)])
    command.main(
        [
            "--parts",
            "table",
            "sweep",
            "--only",
            "argmax",
            "--seconds",
            "0",
            "--plot",
            str(tmp_path / "plot.png"),
        ]
    )
    assert "| argmax, `[2,32,32]`" in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size


def test_launches_and_bytes_are_counted_without_views_or_broadcast_copies():
    x, column = torch.empty(10, 20, device="meta"), torch.empty(10, device="meta")
    assert launches_and_bytes(lambda: (x * column[:, None].expand_as(x)).sum(1)) == (2, 4 * 620)


@pytest.mark.parametrize(("name", "passes"), [("mean pool", 5), ("variance", 11), ("max pool", 3)])
def test_the_reference_makes_no_more_passes_than_it_needs(name, passes):
    job = Row(name, (64, 512, 768)).jobs(torch.device("meta"), "none")["ours"]
    assert round(launches_and_bytes(job)[1] / (4 * 64 * 512 * 768)) == passes


def test_whole_models_race_like_against_like(device):
    _, jobs = next(whole_models._tiny(device, False))
    mask, (wanted,) = ml.lengths_to_mask([1, 6, 11, 16]).to(device), jobs.pop("stock")()
    assert len(jobs) == 4
    for job in jobs.values():
        found = torch.cat([y[mask] if len(y) > 1 else y[0] for y in job()])
        torch.testing.assert_close(found, wanted[mask])


def test_the_structure_races_are_like_against_like(device):
    """Building them compares the results."""
    assert [set(jobs) for _, jobs in islice(races(device), 3)] == [{"ours", "peer"}] * 3
