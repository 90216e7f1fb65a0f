"""The experiments that an audit runs on each sample."""

from typing import Any

import torch
from torch import Tensor, nn

from .batch import Sample
from .compare import Comparison, Recording, Shapes, blame
from .gradients import GradientFlow
from .report import Leak, PaddingReport, suggest_fix
from .state import Randomness
from .trace import Call, Observer, trace


class _RandomModules(Observer):
    """Finds the modules that draw random numbers in their own forward."""

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self.found: set[nn.Module] = set()
        self._randomness, self._state = randomness, randomness.save()

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        if call.path:
            self._charge(self.running[-2])

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self._charge(call)

    def _charge(self, call: Call) -> None:
        if self._randomness.has_moved_since(self._state):
            self.found.add(call.module)
            self._state = self._randomness.save()


class Probes:
    """Runs the probes, sample by sample, and collects the report."""

    def __init__(self, model: nn.Module, randomness: Randomness, tolerance: float | None) -> None:
        self.report = PaddingReport()
        self._model, self._randomness, self._tolerance = model, randomness, tolerance
        self._skipped_probes: set[str] = set()

    def is_repeatable(self, sample: Sample) -> bool:
        """Whether two runs in the present mode agree."""
        recording = Recording()
        trace(self._model, sample.padded(), recording)
        again = Comparison(recording, sample.region, {}, self._tolerance)
        return not trace(self._model, sample.padded(), again).output_error

    def run_in_eval_mode(self, sample: Sample) -> None:
        self._model.eval()
        shapes = self._vary_amount(sample, "amount")
        if not sample.has_content:
            self._skip("content", "no input has padding whose content could be changed")
            return
        recording = Recording()
        trace(self._model, sample.padded(), recording)
        self._compare(sample, sample.refilled(), recording, shapes, "content")
        if sample.has_floats and "content" in self.report.checked:
            self._try_nan(sample, recording, shapes)
            tolerance = recording.tolerance if self._tolerance is None else self._tolerance
            del recording
            self._follow_gradients(sample, shapes, tolerance)

    def run_in_train_mode(self, sample: Sample) -> None:
        try:
            self._train_without_randomness(sample)
        except Exception as error:
            self._skip("training", "the model fails on one sample in train mode", error)
            return
        if not self.is_repeatable(sample):
            self._skip("training", "the model is not repeatable in train mode")
            return
        shapes = self._vary_amount(sample, "training")
        if sample.has_content:
            recording = Recording()
            trace(self._model, sample.padded(), recording)
            self._compare(sample, sample.refilled(), recording, shapes, "training")

    def _train_without_randomness(self, sample: Sample) -> None:
        """Train mode, except for modules that are random or refuse a single sample in it."""
        self._model.train()
        while True:
            watcher = _RandomModules(self._randomness)
            try:
                trace(self._model, sample.padded(), watcher)
            except Exception:
                # Such as batch norm after pooling, which has no padding left to count.
                if not watcher.running[-1].module.training:
                    raise
                watcher.found.add(watcher.running[-1].module)
            if not any(module.training for module in watcher.found):
                return
            for module in watcher.found:
                module.training = False

    def _vary_amount(self, sample: Sample, probe: str) -> Shapes:
        """Compare with the unpadded sample, and return the shapes of its activations."""
        if not sample.region.can_crop:
            return {}
        recording = Recording()
        try:
            trace(self._model, sample.unpadded(), recording)
        except Exception as error:
            if "amount" not in self._skipped_probes:  # or train mode would only repeat it
                what = "amount" if probe == "amount" else "amount in train mode"
                self._skip(what, f"the model fails on sample {sample.number} unpadded", error)
            return {}
        shapes = recording.shapes()
        self._compare(sample, sample.padded(), recording, shapes, probe, is_cropped=True)
        return shapes

    def _try_nan(self, sample: Sample, recording: Recording, shapes: Shapes) -> None:
        try:
            self._compare(sample, sample.with_nan(), recording, shapes, "nan")
        except Exception as error:
            self._skip("nan", "the model rejects NaN", error)

    def _compare(
        self,
        sample: Sample,
        inputs: dict[str, Any],
        recording: Recording,
        shapes: Shapes,
        probe: str,
        is_cropped: bool = False,
    ) -> None:
        comparison = Comparison(recording, sample.region, shapes, self._tolerance, is_cropped)
        root = trace(self._model, inputs, comparison)
        if root.output_error is None:
            self._skip(probe, "the model's output has no tensor to compare, or only NaN")
            return
        # Labels, or the zeros of an untrained head, can hide a leak, so then look inside anyway.
        culprits = blame(root) if root.output_error or not recording.has_telling_output else []
        found = [(call, call.output_error) for call in culprits]
        found += [(c, c.buffer_error) for c in root.walk() if c.buffer_error and not c.input_error]
        self._note(sample, probe, found)

    def _follow_gradients(self, sample: Sample, shapes: Shapes, tolerance: float) -> None:
        def run(is_deep: bool) -> Call:
            flow = GradientFlow(sample.region, shapes, tolerance, is_deep)
            with torch.enable_grad():
                return trace(self._model, sample.with_gradients(), flow)

        try:
            error = run(is_deep=False).output_error
            # A leak in the values takes gradients with it, and is already laid to its module.
            culprits = blame(run(is_deep=True))[:1] if error and not self.report.leaks else []
        except RuntimeError as failure:
            self._skip("gradient", "torch.autograd.grad fails on the model", failure)
            return
        if error is not None:
            self._note(sample, "gradient", [(call, call.output_error) for call in culprits])

    def _note(self, sample: Sample, probe: str, found: list[tuple[Call, float | None]]) -> None:
        if probe not in self.report.checked:
            self.report.checked.append(probe)
        leaks = self.report.nan_leaks if probe == "nan" else self.report.leaks
        for call, error in found:
            if error and all(leak.module != call.path for leak in leaks):
                kind, fix = type(call.module).__name__, suggest_fix(call.module, probe)
                leaks.append(Leak(call.path, kind, probe, error, sample.number, fix))

    def _skip(self, probe: str, reason: str, error: Exception | None = None) -> None:
        if probe not in self._skipped_probes:
            self._skipped_probes.add(probe)
            cause = (
                f" ({type(error).__name__}: {str(error).partition(chr(10))[0]})" if error else ""
            )
            self.report.skipped.append(f"{probe}, since {reason}{cause}.")
