"""Train the tagger under two averages, then show what averaging does to a loss.

Run it as `python -m examples.tagger --config configs/text.yaml`.
"""

from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from ..cli import StudyCLI, run
from ..drift import choose_cut, distance_from_uncut
from . import report, study
from .data import TaggingData, collate
from .model import Tagger


class TaggerCLI(StudyCLI):
    """The model takes its sizes from the data."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.vocabulary", "model.vocabulary", apply_on="instantiate")
        parser.link_arguments("data.classes", "model.classes", apply_on="instantiate")
        super().add_arguments_to_parser(parser)

    def build_model(self, **changes: Any) -> Tagger:
        sizes = {"vocabulary": self.datamodule.vocabulary, "classes": self.datamodule.classes}
        return super().build_model(**sizes | changes)


def main(args: list[str] | None = None) -> report.Results | None:
    cli = TaggerCLI(Tagger, TaggingData, defaults="text.yaml", args=args, subclass_mode_data=True)
    data = cli.datamodule
    # What may fail on the user's input fails here, before any training or second process.
    data.setup("fit")
    choose_cut(cli, len(data.train))

    models = {}
    for average in study.AVERAGES:
        models[average] = cli.build_model(average=average)
        trainer = cli.build_trainer(use_distributed_sampler=False)  # ours deals to the ranks
        trainer.print(f"Training with average={average!r}")
        trainer.fit(models[average], data)
        loss = trainer.validate(models[average], data, verbose=False)[0]["validation_loss"]
        trainer.print(f"Its validation loss, over all ranks, is {loss:.4f}")
    cut, distances = distance_from_uncut(cli, data.train, collate)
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
    run(main)
