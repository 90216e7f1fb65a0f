"""Train the refiner, score it on held-out chains, and compare stock and exact averaging.

Run it as `python -m examples.structure [files]`.
"""

from lightning.pytorch.cli import LightningArgumentParser

from ..cli import StudyCLI, run
from ..drift import choose_cut, distance_from_uncut
from . import report
from .data import NoisyBackbones, collate
from .model import Refiner


class RefinerCLI(StudyCLI):
    """Refines noisy protein backbones."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("files", nargs="*", default=[], help="Short for --data.files.")
        super().add_arguments_to_parser(parser)


def main(args: list[str] | None = None) -> report.Results | None:
    cli = RefinerCLI(Refiner, NoisyBackbones, defaults="structure.yaml", args=args)
    data = cli.datamodule
    data.files = cli.config.files or data.files
    # What may fail on the user's input fails here, before any training or second process.
    data.setup("fit")
    choose_cut(cli, len(data.train))

    model, trainer = cli.build_model(), cli.build_trainer()
    trainer.print(data.title)
    trainer.fit(model, data)
    cut, distances = distance_from_uncut(cli, data.train, collate)
    if not trainer.is_global_zero:
        return None

    results = report.Results(data.title, report.evaluate(model, data.test), cut, distances)
    report.plot(results, cli.config.plot)
    print(f"\n{report.tables(results)}\n\nThe plot is in {cli.config.plot}")
    return results


if __name__ == "__main__":
    run(main)
