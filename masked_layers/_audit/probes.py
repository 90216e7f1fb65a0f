"""The experiments that an audit runs on each sample."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.runtime import BatchNorm
from .._nn.normalization import MaskedBatchNorm
from .batch import Batch, Sample
from .blame import blame
from .compare import Comparison, Constants, Outline, Recording, Shapes
from .gradients import GradientFlow, ParameterGradients, worst_gradient
from .lengths import find_overclaims
from .report import Findings
from .state import Randomness, State
from .trace import Call, Key, Observer, trace

Inputs = dict[str, Any]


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


class _Baseline(NamedTuple):
    """A sample's run, that others are compared with."""

    sample: Sample
    recording: Recording
    unpadded: Shapes  # empty if there was no unpadded run
    is_cropped: bool

    def inputs(self) -> Inputs:
        return self.sample.unpadded() if self.is_cropped else self.sample.padded()


class Probes:
    """Runs the probes, sample by sample, and collects the findings."""

    def __init__(self, state: State, batch: Batch, tolerance: float | None) -> None:
        self.findings = Findings()
        self._state, self._model, self._batch = state, state.model, batch
        self._tolerance, self._trace = tolerance, partial(trace, state)
        self._deep_batch_runs = 0

    def run(self, train: bool) -> None:
        samples = self._batch.samples()
        padded = [sample for sample in samples if sample.region.has_padding]
        if not padded:
            return self.findings.give_up("no sample has both padding and an included position")
        self._model.eval()
        if not self._is_repeatable(padded[0]):
            reason = "the model is not repeatable: two runs in eval mode on one input differ"
            return self.findings.give_up(reason)
        for sample in padded:
            self._run_in_eval_mode(sample)
        if self.findings.report.ok:  # a leak in one sample shows in the batch too
            self._run_as_a_batch(samples)
        for sample in padded if train else ():
            self._run_in_train_mode(sample)

    def _record(self, sample: Sample, unpadded: Shapes) -> _Baseline:
        self._trace(sample.padded(), recording := Recording())
        return _Baseline(sample, recording, unpadded, False)

    def _record_unpadded(self, sample: Sample, probe: str) -> _Baseline | None:
        failure = None
        for cropped in sample.croppings():
            try:
                self._trace(cropped.unpadded(), recording := Recording())
            except Exception as error:
                failure = failure or error
            else:
                if failure:
                    self.findings.skip("amount along all axes", "the model fails so", failure)
                return _Baseline(cropped, recording, recording.shapes(), True)
        if failure and not self.findings.has_skipped("amount"):  # train mode would repeat it
            what = "amount" if probe == "amount" else "amount in train mode"
            self.findings.skip(what, f"the model fails on sample {sample.number} unpadded", failure)
        return None

    def _comparison(self, base: _Baseline, **options: Any) -> Comparison:
        given = (base.recording, base.sample.region, base.unpadded, self._tolerance)
        return Comparison(*given, base.is_cropped, **options)

    def _is_repeatable(self, sample: Sample) -> bool:
        again = self._comparison(self._record(sample, {}))
        return not self._trace(sample.padded(), again).error("output")

    def _run_in_eval_mode(self, sample: Sample) -> None:
        shapes: Shapes = {}
        if base := self._record_unpadded(sample, "amount"):
            sample, shapes = base.sample, base.unpadded
            comparison = self._compare(base, sample.padded(), "amount")
            self._compare_parameter_gradients(base, sample.padded(), comparison)
        del base  # one recording at a time
        base = self._record(sample, shapes)
        if not sample.has_content:
            return self.findings.skip(
                "content", "no input has padding whose content could be changed"
            )
        comparison = self._compare(base, sample.refilled(), "content")
        self._compare_parameter_gradients(base, sample.refilled(), comparison)
        if sample.has_floats and "content" in self.findings.report.checked:
            try:
                self._compare(base, sample.with_nan(), "nan")
            except Exception as error:
                self.findings.skip("nan", "the model rejects NaN", error)
            self._follow_gradients(base)

    def _run_in_train_mode(self, sample: Sample) -> None:
        try:
            self._train_without_randomness(sample)
        except Exception as error:
            reason = "the model fails on one sample in train mode"
            return self.findings.skip("training", reason, error)
        if not self._is_repeatable(sample):
            return self.findings.skip("training", "the model is not repeatable in train mode")
        shapes: Shapes = {}
        if base := self._record_unpadded(sample, "training"):
            sample, shapes = base.sample, base.unpadded
            self._compare(base, sample.padded(), "training")
        del base
        if sample.has_content:
            self._compare(self._record(sample, shapes), sample.refilled(), "training")

    def _train_without_randomness(self, sample: Sample) -> None:
        """Train mode, except for modules that are random or refuse a single sample in it."""
        self._model.train()
        while True:
            watcher = _RandomModules(self._state.randomness)
            try:
                self._trace(sample.padded(), watcher)
            except Exception:
                # Such as batch norm after pooling, which has no padding left to count.
                if not watcher.running[-1].module.training:
                    raise
                watcher.found.add(watcher.running[-1].module)
            if not any(module.training for module in watcher.found):
                return
            for module in watcher.found:
                module.training = False

    def _compare(self, base: _Baseline, inputs: Inputs, probe: str) -> Comparison:
        root = self._trace(inputs, comparison := self._comparison(base))
        if root.error("output") is None:
            self.findings.skip(probe, "the model's output has no tensor to compare, or only NaN")
            return comparison
        for key, output in root.outputs.items():
            if key not in root.errors and output.numel() and not output.isnan().all():
                self.findings.skip(f"output {key.place}", "its valid positions could not be found")
        if base.is_cropped and not root.error("output"):
            self._check_lengths(base, root, comparison)
        found = [(call, call.error("output")) for call in self._culprits(base, root)]
        found += [(call, call.error("buffer")) for call in root.walk() if not call.error("input")]
        self.findings.note(base.sample.number, probe, found)
        return comparison

    def _culprits(self, base: _Baseline, root: Call) -> list[Call]:
        # Labels, or the zeros of an untrained head, can hide a leak, so then look inside anyway.
        if base.recording.has_telling_output and not root.error("output"):
            return []
        constants = Constants(base.recording)
        if base.sample.has_content and any(call.error("output") for call in root.walk()):
            with suppress(Exception):  # the blame is less sharp without them, and no more
                self._trace(base.sample.altered(base.is_cropped), constants)
        return blame(root, constants.keys)

    def _check_lengths(self, base: _Baseline, root: Call, comparison: Comparison) -> None:
        given = int(base.sample.region.lines[0].included.sum())
        errors = find_overclaims(base.recording.tensors, root.outputs, comparison.readings, given)
        if not errors:
            return
        # Labels may look like a mask or a length by chance, but they depend on the parameters.
        others = root.outputs
        with suppress(Exception), self._state.with_nan_parameters():
            others = self._trace(base.sample.padded(), Observer()).outputs
        for key, error in errors.items():
            if key in others and torch.equal(others[key], root.outputs[key]):
                root.errors[key], root.has_wrong_length = error, True

    def _run_as_a_batch(self, samples: list[Sample]) -> None:
        if self._batch.size == 1:
            return self.findings.skip("batch", "the batch has one sample")
        batches = [
            self._batch.whole(is_refilled) for is_refilled in {False, samples[0].has_content}
        ]
        try:
            outputs = [self._trace(inputs, Observer()).outputs for inputs in batches]
        except Exception as error:
            return self.findings.skip("batch", "the model fails on the whole batch", error)
        for sample in samples:
            base = self._record_unpadded(sample, "amount") or self._record(sample, {})
            self._trace(sample.padded(), padded := Outline())
            for inputs, found in zip(batches, outputs, strict=True):
                self._compare_with_batch(base, padded.shapes, inputs, found)
                if self.findings.report.leaks or self.findings.has_skipped("batch"):
                    return

    def _compare_with_batch(
        self, base: _Baseline, padded: Shapes, inputs: Inputs, found: dict[Key, Tensor]
    ) -> None:
        """`found` are the batch's outputs. It runs again only to look inside."""
        rows = partial(self._batch.rows, base.sample.number, padded)
        root = Call("", self._model, 0)
        outputs = {key.place: output for key, output in found.items()}
        self._comparison(base, rows=rows).leave(root, outputs)
        is_telling = root.error("output") is not None and base.recording.has_telling_output
        if root.error("output") or (not is_telling and self._deep_batch_runs < 8):
            self._deep_batch_runs += 1
            root = self._trace(inputs, self._comparison(base, rows=rows))
        if root.error("output") is None:  # such as a loss: the last layer's output stands in
            inner = [error for c in root.children if (error := c.error("output")) is not None]
            if not inner:
                if "batch" not in self.findings.report.checked:
                    self.findings.skip("batch", "no output has a row for each sample")
                return
            root.errors[root.key("output", "")] = inner[-1]
        culprits = self._culprits(base, root)
        if shared := [call for call in culprits if _uses_batch_statistics(call.module)]:
            reason = f"{shared[0].path or 'the model'} normalises by the batch even in eval mode"
            return self.findings.skip("batch", reason)
        self.findings.note(base.sample.number, "batch", [(c, c.error("output")) for c in culprits])

    def _rounding(self, base: _Baseline) -> float:
        return base.recording.tolerance if self._tolerance is None else self._tolerance

    def _flow(self, base: _Baseline, is_deep: bool) -> Call:
        flow = GradientFlow(base.sample.region, base.unpadded, self._rounding(base), is_deep)
        with torch.enable_grad():
            return self._trace(base.sample.with_gradients(), flow)

    def _follow_gradients(self, base: _Baseline) -> None:
        try:
            error = self._flow(base, is_deep=False).error("output")
            # A leak in the values takes gradients with it, and is already laid to its module.
            is_new = error and not self.findings.report.leaks
            culprits = blame(self._flow(base, is_deep=True))[:1] if is_new else []
        except RuntimeError as failure:
            return self.findings.skip("gradient", "torch.autograd.grad fails on the model", failure)
        if error is not None:
            found = [(call, call.error("output")) for call in culprits]
            self.findings.note(base.sample.number, "gradient", found)

    def _compare_parameter_gradients(
        self, base: _Baseline, inputs: Inputs, comparison: Comparison
    ) -> None:
        if self.findings.report.leaks or not any(p.requires_grad for p in self._model.parameters()):
            return
        wanted = ParameterGradients(comparison.readings, is_padded=not base.is_cropped)
        found = ParameterGradients(comparison.readings, is_padded=True)
        try:
            with torch.enable_grad():
                self._trace(base.inputs(), wanted), self._trace(inputs, found)
            worst = worst_gradient(wanted.grads, found.grads, self._rounding(base))
            root = worst and self._flow(base, is_deep=True)
        except RuntimeError as failure:
            return self.findings.skip(
                "parameters", "torch.autograd.grad fails on the model", failure
            )
        if not (worst and root):
            if wanted.grads:
                self.findings.note(base.sample.number, "parameters", [])
            return
        name, error = worst
        for call in root.walk():  # a finite stray gradient cannot explain a NaN
            if error == math.inf and call.error("output") != math.inf:
                call.errors.clear()
        root.errors[root.key("output", "")] = error
        # Where padded inputs get a gradient too, that is the plainer finding.
        is_stray = error < math.inf and base.sample.has_floats
        if is_stray:
            self._follow_gradients(base)
        if not self.findings.report.leaks:
            culprit = (blame(root)[0], error)
            self.findings.note(base.sample.number, "parameters", [culprit], parameter=name)


def _uses_batch_statistics(module: nn.Module) -> bool:
    parts: Collection[nn.Module] = list(module) if isinstance(module, nn.Sequential) else [module]
    kinds = (MaskedBatchNorm, BatchNorm)
    return any(isinstance(part, kinds) and part.running_mean is None for part in parts)
