"""The study's results as tables and as a plot."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate

from ..drift import OURS, USUAL, plot_distances
from .study import AVERAGES

MODEL_COLOURS = {"token": "#009E73", "sequence": "#CC79A7"}


@dataclass
class Results:
    title: str
    by_batch_size: dict[int, tuple[float, float]]
    scores: dict[str, dict[str, dict[str, float]]]  # by training average, length group, measure
    cut: str
    distances: dict[str, list[float]]


def tables(results: Results) -> str:
    means = list(zip(*results.by_batch_size.values(), strict=True))
    sizes = [["global mean", *means[0]], ["mean of batch means", *means[1]]]
    lengths = [
        [trained, measure, *(group[measure] for group in groups.values())]
        for trained, groups in results.scores.items()
        for measure in (*AVERAGES, "accuracy")
    ]
    groups = list(results.scores[AVERAGES[0]])
    drift = [[name, values[-1]] for name, values in results.distances.items()]
    steps = len(results.distances[drift[0][0]])
    return "\n\n".join(
        [
            "1. Test loss of one model, by evaluation batch size",
            tabulate(sizes, ["", *results.by_batch_size], "github", floatfmt=".4f"),
            "2. Test loss under each average, and accuracy, by sequence length",
            tabulate(lengths, ["trained by", "measure", *groups], "github", floatfmt=".3f"),
            f"3. Distance from the uncut run after {steps} steps of {results.cut}",
            tabulate(drift, ["", "distance"], "github", floatfmt=".1e"),
        ]
    )


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    figure.suptitle(results.title, fontweight="bold")
    panels = figure.subplots(1, 3)
    for draw, axes in zip((_batch_sizes, _lengths, _distances), panels, strict=True):
        draw(axes, results)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _batch_sizes(axes: Axes, results: Results) -> None:
    sizes = list(map(str, results.by_batch_size))
    exact, usual = zip(*results.by_batch_size.values(), strict=True)
    axes.plot(sizes, usual, "o-", color=USUAL, label="mean of batch means")
    axes.plot(sizes, exact, "o-", color=OURS, label="global mean (Tally)")
    axes.set(xlabel="evaluation batch size", ylabel="test loss")
    axes.set_title("1. One model, one test set:\nonly the global mean stays put")
    axes.legend(frameon=False)


def _lengths(axes: Axes, results: Results) -> None:
    for trained, groups in results.scores.items():
        names = [name for name in groups if name != "all"]
        for average, style in zip(AVERAGES, ("o-", "s:"), strict=True):
            label = f"trained by {trained}, scored by {average} (all: {groups['all'][average]:.3f})"
            losses = [groups[name][average] for name in names]
            axes.plot(names, losses, style, color=MODEL_COLOURS[trained], label=label)
    axes.set(xlabel="sequence length (a quarter of the test set each)", ylabel="test loss")
    axes.set_title("2. Two models from one seed:\nthe average decides which sequences count")
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.4 * (high - low))  # room for the legend
    axes.legend(frameon=False, fontsize="small", loc="upper right")


def _distances(axes: Axes, results: Results) -> None:
    plot_distances(axes, 3, results.cut, results.distances)
