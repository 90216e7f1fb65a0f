"""The amount and the content of the padding in train mode, running statistics included."""

from torch import Tensor, nn

from ..._models.trust.places import Place
from ..._models.trust.state import State
from ..batch import Sample
from ..compare import Shapes
from ..trace import Call, Observer
from .lab import Lab, Subject


def run(lab: Lab, subject: Subject) -> None:
    sample = subject.sample
    try:
        _train_without_randomness(lab, sample)
    except Exception as error:
        reason = "the model fails on one sample in train mode"
        return lab.findings.skip("training", reason, error)
    if not lab.is_repeatable(sample):
        return lab.findings.skip("training", "the model is not repeatable in train mode")
    shapes: Shapes = {}
    if base := lab.record_unpadded(sample, "training"):
        sample, shapes = base.sample, base.unpadded
        lab.compare(base, sample.padded(), "training")
    del base
    if sample.has_content:
        lab.compare(lab.record(sample, shapes), sample.refilled(), "training")


def _train_without_randomness(lab: Lab, sample: Sample) -> None:
    """Train mode, except for modules that are random or refuse a single sample in it."""
    lab.model.train()
    while True:
        watcher = _RandomModules(lab.state.streams)
        try:
            lab.trace(sample.padded(), watcher)
        except Exception:
            # Such as batch norm after pooling, which has no padding left to count.
            if not watcher.running[-1].module.training:
                raise
            watcher.found.add(watcher.running[-1].module)
        if not any(module.training for module in watcher.found):
            return
        for module in watcher.found:
            module.training = False


class _RandomModules(Observer):
    """Finds the modules that draw random numbers in their own forward."""

    looks_into_masked_models = True

    def __init__(self, streams: list[Place]) -> None:
        super().__init__()
        self.found: set[nn.Module] = set()
        self._state = State(streams)

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        if call.path:
            self._charge(self.running[-2])

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self._charge(call)

    def _charge(self, call: Call) -> None:
        if self._state.changed():
            self.found.add(call.module)
            self._state = State(self._state.places)
