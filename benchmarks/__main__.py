"""Race this library against its peers, and print the results as Markdown."""

import argparse
import re
import time
from dataclasses import replace
from itertools import product
from math import log2, nan, prod
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import masked_layers as ml

from .measure import Job, launches_and_bytes, peak_bytes, race
from .rows import CALLS, COUNTED, OPERATIONS, SWEEP_SHAPES, SWEPT, TABLE, WITHOUT_KERNEL, Row

PEERS = ("shortcut", "torch's own", "compiled", "unmasked", "copy")
META = torch.device("meta")
# Each row is raced this often, with the others between, and the middle result counts.
PASSES = 3


def best_by_hand(times: dict[str, float]) -> str:
    return min((name for name in times if name.startswith("by hand")), key=times.__getitem__)


def table(options: argparse.Namespace) -> None:
    lines, rows = [], [row for row in TABLE if re.search(options.only, str(row))]
    passes: dict[Row, list[dict[str, float]]] = {row: [] for row in rows}
    for row in rows * PASSES:
        jobs = row.jobs(options.device, "all")
        passes[row].append(race(jobs, options.device, 3 * options.seconds, min_rounds=5))
        if len(passes[row]) < PASSES:
            continue
        times = sorted(passes[row], key=lambda t: t[best_by_hand(t)] / t["ours"])[PASSES // 2]
        ours, hand = times["ours"], best_by_hand(times)
        ratios = [f"{times[name] / ours:.2f}" if name in times else "" for name in (hand, *PEERS)]
        peaks = [f"{peak_bytes(jobs[name], options.device) / 2**20:.1f}" for name in ("ours", hand)]
        lines.append([row, f"{ours * 1e3:.3g}", *ratios, " / ".join(peaks)])
    headers = ["Work", "ms", "by hand", *PEERS, "peak MiB, ours / by hand"]
    print(tabulate(lines, headers, "github", disable_numparse=True))


def calls(options: argparse.Namespace) -> None:
    """Against the best eager form, with a matrix product among the candidates."""
    rows = [row for row in CALLS if re.search(options.only, str(row))]
    results: dict[Row, list[tuple[float, float]]] = {row: [] for row in rows}
    for row in rows * PASSES:
        times = race(row.jobs(options.device, "eager"), options.device, 2 * options.seconds)
        results[row].append((times[best_by_hand(times)] / times["ours"], times["ours"]))
    lines = []
    for row, found in results.items():
        (lowest, _), (ratio, seconds), (highest, _) = sorted(found)
        lines.append(
            [row, f"{seconds * 1e6:.3g}", f"{ratio:.2f}", f"{lowest:.2f} to {highest:.2f}"]
        )
    print(tabulate(lines, ["Work", "µs", "ratio", "range"], "github", disable_numparse=True))


def sweep(options: argparse.Namespace) -> None:
    settings = list(product(SWEEP_SHAPES, (False, True), (0.5, 1)))
    results = {}
    for name in (name for name in SWEPT if re.search(options.only, name)):
        results[name] = []
        for shape, backward, share in settings:
            ratio = nan
            if OPERATIONS[name].has_gradient or not backward:
                jobs = Row(name, shape, backward=backward, share=share).jobs(
                    options.device, "by hand"
                )
                times = race(jobs, options.device, options.seconds)
                ratio = times[best_by_hand(times)] / times["ours"]
            results[name].append(ratio)
        print(f"{name:28}", *(f"{ratio:6.2f}" for ratio in results[name]), flush=True)

    for number, shape in enumerate(SWEEP_SHAPES):
        cells = [
            (ratios[i], 0.85 if name in WITHOUT_KERNEL else 1 if settings[i][1] else 1.3)
            for name, ratios in results.items()
            for i in range(4 * number, 4 * number + 4)
            if ratios[i] is not nan
        ]
        wins, met = sum(r >= 1 for r, _ in cells), sum(r >= aim for r, aim in cells)
        print(f"{list(shape)}: of {len(cells)} cells, {wins} win and {met} reach their aim.")

    labels = [
        f"{prod(shape) / 1e6:.2g}M\n{'+bwd' if backward else 'fwd'}\n{share:.0%}"
        for shape, backward, share in settings
    ]
    figure = Figure(figsize=(9.5, 2 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = [list(map(log2, ratios)) for ratios in results.values()]
    axes.imshow(colours, cmap="RdBu", vmin=-4, vmax=4, aspect="auto")
    for y, ratios in enumerate(results.values()):
        for x, ratio in enumerate(ratios):
            text = "" if ratio is nan else f"{ratio:.2f}" if ratio < 1 else f"{ratio:.1f}"
            style = {
                "color": "white" if ratio > 6 else "black",
                "weight": "bold" if ratio < 1 else None,
            }
            axes.text(x, y, text, ha="center", va="center", size="small", **style)
    axes.set_yticks(range(len(results)), results)
    axes.set_xticks(range(len(labels)), labels)
    axes.set_xlabel("entries, pass, share included")
    axes.set_title("Speed against the best hand-written form. Bold: slower")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=100)
    print(f"The plot is in {options.plot}")


def scaling(options: argparse.Namespace) -> None:
    """Ten times the batch, and ten times the length, from a size that no cache holds."""
    lines = []
    for name in (name for name in SWEPT if re.search(options.only, name)):
        row = Row(name, (32, 512, 768), backward=OPERATIONS[name].has_gradient)
        shapes = {"usual": row.shape, "batch": (320, 512, 768), "length": (32, 5120, 768)}
        times, peaks = {}, {}
        for label, shape in shapes.items():
            job = replace(row, shape=shape).jobs(options.device, "none")
            times[label] = race(job, options.device, 0, min_rounds=3)["ours"]
            peaks[label] = peak_bytes(job["ours"], options.device)
        lines.append(
            [name, *(m[k] / m["usual"] for m in (times, peaks) for k in ("batch", "length"))]
        )
    headers = ["With backward", "time, 10× batch", "10× length", "memory, 10× batch", "10× length"]
    print(tabulate(lines, headers, "github", floatfmt=".1f"))


def models(options: argparse.Namespace) -> None:
    from .models import races  # the other parts run without transformers

    lines = []
    for name, jobs in races(options.device):
        if re.search(options.only, name):
            times = race(jobs, options.device, 10 * options.seconds)
            lines.append(
                [name, f"{times['ours'] * 1e3:.4g}", f"{times['peer'] / times['ours']:.2f}"]
            )
    print(tabulate(lines, ["Work", "ms", "ratio"], "github", disable_numparse=True))


def _print_rows(rows: list[dict[str, str]]) -> None:
    headers = list({header: None for row in sorted(rows, key=len)[::-1] for header in row})
    lines = [[row.get(header, "") for header in headers] for row in rows]
    print(tabulate(lines, headers, "github", disable_numparse=True))


def _against_stock(name: str, jobs: dict[str, Job], options: argparse.Namespace) -> dict[str, str]:
    start = time.perf_counter()
    jobs["ours"]()
    first = time.perf_counter() - start
    times = race(jobs, options.device, 10 * options.seconds, min_rounds=3)
    ratios = {n: f"{times['stock'] / own:.2f}" for n, own in times.items() if n != "stock"}
    stock = f"{times['stock'] * 1e3:.4g}"
    return {"Work": name, "stock, ms": stock, **ratios, "first call, s": f"{first:.1f}"}


def skipping(options: argparse.Namespace) -> None:
    from .whole_models import FAMILIES

    print("Here a ratio is the stock model's time over that column's.")
    rows, device = [], options.device
    for family in FAMILIES:
        for (name, jobs), (_, full) in zip(
            family(device, False), family(device, True), strict=True
        ):
            if not re.search(options.only, name):
                continue
            row = _against_stock(name, jobs, options)
            ours = [n for n in ("ours", "`mask_model`") if n in jobs]
            even = race({n: full[n] for n in (*ours, "stock")}, device, 10 * options.seconds, 3)
            row["no padding"] = ", ".join(f"{even['stock'] / even[n]:.2f}" for n in ours)
            if "training" in name:
                peaks = [peak_bytes(jobs[n], device) / 2**20 for n in (*ours, "stock")]
                row["peak MiB"] = " / ".join(f"{peak:.0f}" for peak in peaks)
            rows.append(row)
    _print_rows(rows)


def pretrained(options: argparse.Namespace) -> None:
    """The models are downloaded."""
    from .hosts import FAMILIES

    print("Here a ratio is the stock model's time over the masked one's.")
    rows = []
    for name, jobs, model in (own for family in FAMILIES for own in family(options.device)):
        if re.search(options.only, name):
            row = _against_stock(name, jobs, options) | {
                "route": str(ml.explain_masking(model).route)
            }
            peaks = [peak_bytes(jobs[n], options.device) / 2**20 for n in ("ours", "stock")]
            rows.append(row | {"peak MiB, ours / stock": "{:.0f} / {:.0f}".format(*peaks)})
    _print_rows(rows)


def tuning(options: argparse.Namespace) -> None:
    """Batches without padding. The models are downloaded."""
    from .tuning import all_races

    print("Here a ratio is the stock model's time over that column's.")
    rows = []
    for name, prepare in all_races(options.device, options.random):
        if re.search(options.only, name):
            row = _against_stock(name, jobs := prepare(), options)
            peaks = [peak_bytes(jobs[n], options.device) / 2**20 for n in ("ours", "stock")]
            rows.append(row | {"peak MiB, ours / stock": "{:.0f} / {:.0f}".format(*peaks)})
    _print_rows(rows)


def jobs(options: argparse.Namespace) -> None:
    """Each runs in a fresh process, so first calls count. The models are downloaded."""
    from .jobs import JOBS, compared

    rows = []
    for job in [job for job in JOBS if re.search(options.only, job.__name__)]:
        rows += compared(job, options.device, options.threads)
    _print_rows(rows)


def structures(options: argparse.Namespace) -> None:
    """`make test-published` installs the models' packages."""
    from .structures import all_races

    print("The peer is a loop, or for forces masks written by hand. Stock is the padded batch.")
    rows = []
    for name, jobs in all_races(options.device):
        if re.search(options.only, name):
            times = race(jobs, options.device, 10 * options.seconds, min_rounds=5)
            peaks = [peak_bytes(jobs[n], options.device) / 2**20 for n in ("ours", "stock")]
            ratios = {n: f"{times[n] / times['ours']:.2f}" for n in ("peer", "stock")}
            row = {"Work": name, "ms": f"{times['ours'] * 1e3:.4g}", **ratios}
            rows.append(row | {"peak MiB, ours / stock": "{:.1f} / {:.1f}".format(*peaks)})
    _print_rows(rows)


def shipped(options: argparse.Namespace) -> None:
    """Compiling takes minutes, and is not timed."""
    from .shipped import all_races, batch

    print("At [16,128], a ratio is the stock model's time over ours, under the same runtime.")
    rows, device = [], options.device
    for name, prepare in all_races(device):
        if re.search(options.only, name):
            jobs, row = prepare(), {"Work": name}
            for label, is_full in ("half padded", False), ("full", True):
                times = race(jobs(*batch(device, is_full)), device, 10 * options.seconds)
                row.setdefault("stock, ms", f"{times['stock'] * 1e3:.4g}")
                row[label] = f"{times['stock'] / times['ours']:.2f}"
            rows.append(row)
    _print_rows(rows)


def traffic(options: argparse.Namespace) -> None:
    """What plain torch would launch and move on an accelerator. No time is taken."""
    lines = []
    for row in (row for row in COUNTED if re.search(options.only, str(row))):
        size = prod(row.shape) * row.dtype.itemsize
        counts = {n: launches_and_bytes(j) for n, j in row.jobs(META, "by hand").items()}
        ours = counts.pop("ours")
        cells = [ours, min(counts.values(), key=lambda count: count[1])]
        lines.append([row, *(f"{launches}, {moved / size:.1f}×" for launches, moved in cells)])
    headers = ["Launches, and bytes over the input's", "the reference", "by hand"]
    print(tabulate(lines, headers, "github", disable_numparse=True))


def averaging(options: argparse.Namespace) -> None:
    from .averaging import EXAMPLES, share_of_training  # and without Lightning

    for example in EXAMPLES:
        for account, share in share_of_training(example, options.device.type).items():
            print(f"In the {example}, {account} takes {share:.2%} of the training time.")


PARTS = {
    part.__name__: part
    for part in (
        skipping,
        pretrained,
        tuning,
        jobs,
        structures,
        shipped,
        table,
        calls,
        sweep,
        scaling,
        models,
        traffic,
        averaging,
    )
}


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["skipping", "table", "sweep"])
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each cell of the sweep")
    parser.add_argument("--plot", type=Path, default="runs/speed.png")
    parser.add_argument("--triton", action="store_true", help="turn the Triton kernels on")
    parser.add_argument("--random", action="store_true", help="download nothing for tuning")
    options = parser.parse_args(args)
    torch.set_num_threads(options.threads)
    ml.use_kernels(triton=options.triton)
    ml.show_config()
    is_cuda = options.device.type == "cuda"
    print("Device:", torch.cuda.get_device_name(options.device) if is_cuda else options.device)
    print("A ratio is the peer's time over ours: above 1, we are faster.")
    for part in options.parts:
        print()
        PARTS[part](options)


if __name__ == "__main__":
    main()
