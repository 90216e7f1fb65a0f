"""Train the tagger under two averages, then show what averaging does to a loss.

Run it as `python -m examples.tagger --config configs/text.yaml`.
"""

import copy
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from . import report, study
from .data import DataError, TaggingData
from .model import Tagger

DEFAULTS = Path(__file__).parents[2] / "configs" / "text.yaml"


class StudyCLI(LightningCLI):
    """Builds any number of models and trainers from one configuration."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.vocabulary", "model.vocabulary", apply_on="instantiate")
        parser.link_arguments("data.classes", "model.classes", apply_on="instantiate")
        parser.add_argument("--plot", type=Path, help="Where the plot goes.")
        parser.add_argument("--drift_steps", type=int, help="Steps beside the uncut run.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self._trainer_options = dict(vars(self.config_init.trainer))
        return self.build_trainer(**kwargs)

    def build_model(self, **changes: Any) -> Tagger:
        seed_everything(self.config.seed_everything, verbose=False)
        sizes = {"vocabulary": self.datamodule.vocabulary, "classes": self.datamodule.classes}
        return Tagger(**self.config.model.as_dict() | sizes | changes)

    def build_trainer(self, **changes: Any) -> Trainer:
        # A copy, since callbacks and strategies belong to one trainer.
        return Trainer(**copy.deepcopy(self._trainer_options) | changes)


def main(args: list[str] | None = None) -> report.Results | None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    # The data is in memory, and the second warning is about Lightning's own code.
    warnings.filterwarnings("ignore", ".*does not have many workers|.*LeafSpec")
    cli = StudyCLI(
        Tagger,
        TaggingData,
        subclass_mode_data=True,
        save_config_callback=None,
        parser_kwargs={"default_config_files": [DEFAULTS]},
        args=args,
        run=False,
    )
    data = cli.datamodule
    # What may fail on the user's paths fails here, before any training or second process.
    data.setup("fit")
    cli.config.plot.parent.mkdir(parents=True, exist_ok=True)

    models = {}
    for average in study.AVERAGES:
        models[average], trainer = cli.build_model(average=average), cli.build_trainer()
        trainer.print(f"Training with average={average!r}")
        trainer.fit(models[average], data)
    cut, distances = study.distance_from_uncut(
        cli.build_model, cli.build_trainer, data.train, data.batch_size, cli.config.drift_steps
    )
    if not trainer.is_global_zero:
        return None

    groups = study.by_length(data.test)
    scores = {
        average: {name: study.evaluate(model, items) for name, items in groups.items()}
        for average, model in models.items()
    }
    by_batch_size = study.loss_by_batch_size(models["token"], data.test)
    results = report.Results(data.title, by_batch_size, scores, cut, distances)
    report.plot(results, cli.config.plot)
    print(f"\n{report.tables(results)}\n\nThe plot is in {cli.config.plot}")
    return results


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
