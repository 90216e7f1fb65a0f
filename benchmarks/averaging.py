"""What exact averaging adds to a training step of the example."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from examples.tagger.model import Tagger
from examples.tagger.text import HiddenCharacters


def share_of_a_step(device_type: str) -> float:
    """Time inside the callback over the time of training, both taken in one run.

    Two runs would differ by more than the callback costs.
    """
    torch.set_grad_enabled(True)
    data = HiddenCharacters(draws=1)
    model, seconds = Tagger(data.vocabulary, data.classes), Counter()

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
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(
        accelerator=device_type, devices=1, max_epochs=1, enable_model_summary=False, **quiet
    )
    clock(trainer.fit_loop, "advance", "training")
    trainer.fit(model, data)
    return seconds["averaging"] / seconds["training"]
