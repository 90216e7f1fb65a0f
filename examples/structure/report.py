"""How the held-out chains fare, as tables and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from masked_layers import structure

from ..drift import OURS, USUAL, Distances, plot_distances
from .backbones import CA
from .data import Item, collate
from .model import Refiner

Scores = dict[str, dict[str, list[float]]]  # by measure, then before or after, for each chain
MEASURES = {"RMSD (Å)": structure.rmsd, "lDDT": structure.lddt}


@dataclass
class Results:
    title: str
    scores: Scores
    cut: str
    distances: Distances


@torch.no_grad()
def evaluate(model: Refiner, items: Sequence[Item]) -> Scores:
    scores = {measure: {"before": [], "after": []} for measure in MEASURES}
    for item in items:
        noisy, true, present = collate([item])
        for stage, atoms in (("before", noisy), ("after", model(noisy, present)[0])):
            for measure, score in MEASURES.items():
                c_alphas = [tensor[0, :, CA] for tensor in (atoms, true, present)]
                scores[measure][stage].append(score(*c_alphas).item())
    return scores


def tables(results: Results) -> str:
    means = [[measure, *map(fmean, stages.values())] for measure, stages in results.scores.items()]
    drift = [[name, values[-1]] for name, values in results.distances.items()]
    steps = len(results.distances[drift[0][0]])
    return "\n\n".join(
        [
            "The C-alphas of the held-out chains, as a mean over chains",
            tabulate(means, ["", "before", "after"], "github", floatfmt=".3f"),
            f"Distance from the uncut run after {steps} steps of {results.cut}",
            tabulate(drift, ["", "distance"], "github", floatfmt=".1e"),
        ]
    )


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    figure.suptitle(results.title, fontweight="bold")
    panels = figure.subplots(1, 3)
    for number, (measure, stages) in enumerate(results.scores.items(), 1):
        axes, chains = panels[number - 1], range(1, len(stages["before"]) + 1)
        axes.vlines(chains, *stages.values(), color="lightgrey", zorder=0)
        for (stage, values), colour in zip(stages.items(), (USUAL, OURS), strict=True):
            axes.plot(chains, values, "o", color=colour, label=f"{stage}: {fmean(values):.3f}")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set(xlabel="held-out chain", ylabel=measure)
        axes.set_title(f"{number}. {measure} of the C-alphas,\nbefore and after refining")
        axes.legend(loc="center right")
    plot_distances(panels[2], 3, results.cut, results.distances)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
