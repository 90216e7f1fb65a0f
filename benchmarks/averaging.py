"""What exact averaging adds to a training step of the examples."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from examples.structure.data import NoisyBackbones
from examples.structure.model import Refiner
from examples.tagger.model import Tagger
from examples.tagger.text import HiddenCharacters

EXAMPLES = ("tagger", "refiner")


def share_of_training(example: str, device_type: str) -> dict[str, float]:
    """Time inside the callback over the time of training, both taken in one run.

    Two runs would differ by more than the callback costs. The refiner's also counts ahead.
    """
    torch.set_grad_enabled(True)
    seconds = Counter()
    if example == "tagger":
        data, accumulate = HiddenCharacters(draws=1), 1
        model = Tagger(data.vocabulary, data.classes)
    else:
        data, accumulate, model = NoisyBackbones(crops=2000), 2, Refiner()

    def clock(owner: object, name: str, account: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[account] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    for name in vars(type(model.averaging)):
        if name == "scale" or name.startswith("on_"):
            clock(model.averaging, name, "averaging")

    class Counting(Callback):
        def on_train_start(self, *_: Any) -> None:
            if (counts := model.averaging._fit.counts) is not None:
                clock(counts, "open", "looking ahead")

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(
        accelerator=device_type,
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=accumulate,
        callbacks=Counting(),
        enable_model_summary=False,
        **quiet,
    )
    clock(trainer.fit_loop, "advance", "training")
    trainer.fit(model, data)
    training = seconds.pop("training")
    return {account: spent / training for account, spent in seconds.items()}
