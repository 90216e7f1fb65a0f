"""What the examples' commands share: configs, early checks and plain error messages."""

import codecs
import copy
import locale
import logging
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import get_loader, set_loader
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from matplotlib.backend_bases import FigureCanvasBase
from yaml import YAMLError

CONFIGS = Path(__file__).parents[1] / "configs"


class DataError(ValueError):
    """The data or the config cannot be used, for a reason that the user can mend."""


_load_yaml = get_loader("yaml")


def _without_empty_sections(text: str) -> Any:
    """A section that holds only comments changes nothing."""
    found = _load_yaml(text)
    for section in ("model", "data", "trainer"):
        if isinstance(found, dict) and found.get(section, ...) is None:
            del found[section]
    return found


set_loader("yaml", _without_empty_sections, exceptions=(YAMLError,))


class StudyCLI(LightningCLI):
    """Builds any number of models and trainers from one configuration."""

    def __init__(self, *classes: type, defaults: str, args: list[str] | None, **options: Any):
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
        # The data is in memory, and the second warning is about Lightning's own code.
        warnings.filterwarnings("ignore", ".*does not have many workers|.*LeafSpec")
        parser = {"default_config_files": [CONFIGS / defaults]}
        try:
            super().__init__(
                *classes,
                save_config_callback=None,
                parser_kwargs=parser,
                args=args,
                run=False,
                **options,
            )
        except UnicodeDecodeError as error:
            given = [word.rpartition("=")[2] for word in (sys.argv[1:] if args is None else args)]
            files = " or ".join(word for word in given if word.endswith((".yaml", ".yml")))
            raise DataError(
                f"Cannot read {files or 'the config'}: it is not {error.encoding} text "
                f"({error.reason} at byte {error.start}). Save it as UTF-8."
            ) from error
        self.config.plot = self.config.plot and self.config.plot.expanduser()
        _prepare_plot(self.config.plot)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--plot", type=Path, help="Where the plot goes.")
        parser.add_argument("--drift_steps", type=int, help="Steps beside the uncut run.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self._trainer_options = dict(vars(self.config_init.trainer))
        try:
            return self.build_trainer(**kwargs)
        except (ValueError, MisconfigurationException) as error:
            raise DataError(f"Cannot use the trainer's options: {error}") from error

    def build_model(self, **changes: Any) -> Any:
        seed_everything(self.config.seed_everything, verbose=False)
        return self.model_class(**self.config.model.as_dict() | changes)

    def build_trainer(self, **changes: Any) -> Trainer:
        # A copy, since callbacks and strategies belong to one trainer.
        return Trainer(**copy.deepcopy(self._trainer_options) | changes)


def _prepare_plot(path: Path | None) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path is None or path.is_dir() or path.suffix[1:].lower() not in ("", *formats):
        raise DataError(f"plot must be a file that ends in .png, .svg or .pdf, got {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot make the folder for the plot {path}: {error}") from error


def run(main: Callable[[], object]) -> None:
    """Run a command. What the user can mend gets a message and no traceback."""
    if codecs.lookup(locale.getpreferredencoding(False)).name != "utf-8":
        # jsonargparse reads a config in the locale's encoding, and has no option for another.
        sys.exit(subprocess.call([sys.executable, "-X", "utf8", *sys.orig_argv[1:]]))
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
