"""The amount and the content of the padding in train mode, running statistics included."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._models.trust.places import Place, Values
from ..._models.trust.rehearsal import is_rehearsing
from ..._models.trust.stand_ins import is_plain
from ..._models.trust.state import State
from ..batch import Sample
from ..compare import Shapes
from ..trace import Call, Observer
from .lab import Lab, Subject

# Without torch.dropout, which a graph also calls for draws that the model makes in other ways.
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


class _WithoutDropout(TorchFunctionMode):
    """So a module that calls dropout as a function can stay in train mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in _DROPOUTS and not is_rehearsing():  # a graph must keep its dropout
            return args[0]
        return func(*args, **kwargs or {})


def run(lab: Lab, subject: Subject) -> None:
    with _WithoutDropout():
        _compare(lab, subject.sample)


def _compare(lab: Lab, sample: Sample) -> None:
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
        watcher, refusing = _RandomModules(lab.state.streams), set[nn.Module]()
        try:
            lab.trace(sample.padded(), watcher)
        except Exception:
            # Such as batch norm after pooling, which has no padding left to count.
            if not watcher.running[-1].module.training:
                raise
            refusing.add(watcher.running[-1].module)
        if not any(module.training for module in watcher.drawing | refusing):
            return
        for module in watcher.drawing | refusing:
            module.training = False
        for path, module in lab.model.named_modules():
            if module in watcher.drawing and module in watcher.writing:
                reason = "it updates buffers and draws random numbers in one forward"
                lab.findings.skip(f"training of {path or 'the model itself'}", reason)


class _RandomModules(Observer):
    """Finds the modules that draw random numbers in their own forward, or update buffers."""

    looks_into_masked_models = True

    def __init__(self, streams: list[Place]) -> None:
        super().__init__()
        self.drawing, self.writing = set[nn.Module](), set[nn.Module]()
        self._state, self._buffers = State(streams), dict[nn.Module, State]()

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        held = [x for x in call.module.buffers(recurse=False) if x.is_floating_point()]
        self._buffers[call.module] = State([Values("", x) for x in held if is_plain(x)])
        if call.path:
            self._charge(self.running[-2])

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self._charge(call)
        before = self._buffers[call.module]
        now = {id(x) for x in call.module.buffers(recurse=False)}
        if before.changed() or any(id(own.tensor) not in now for own in before.places):  # type: ignore[attr-defined]
            self.writing.add(call.module)

    def _charge(self, call: Call) -> None:
        if self._state.changed():
            self.drawing.add(call.module)
            self._state = State(self._state.places)
