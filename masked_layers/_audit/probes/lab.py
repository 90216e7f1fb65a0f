"""What the probes share: running a sample, comparing two runs, and noting whom to blame."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._models.in_place import MaskedForward
from ..batch import Batch, Sample
from ..blame import blame
from ..compare import Comparison, Constants, Recording, Shapes
from ..isolation import Isolation
from ..lengths import find_overclaims
from ..report import Findings
from ..trace import Call, Key, Observer, trace

Inputs = dict[str, Any]


class Baseline(NamedTuple):
    """A sample's run, that others are compared with."""

    sample: Sample
    recording: Recording
    unpadded: Shapes  # empty if there was no unpadded run
    is_cropped: bool

    def inputs(self) -> Inputs:
        return self.sample.unpadded() if self.is_cropped else self.sample.padded()


@dataclass
class Subject:
    """One padded sample, and what the probes so far have found out about it."""

    sample: Sample
    unpadded: Shapes = field(default_factory=dict)
    padded: Baseline | None = None


class _Spoiler(Observer):
    def __init__(self, keys: Collection[Key]) -> None:
        super().__init__()
        self._keys = keys

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        for place, output in outputs.items():
            if call.key("output", place) in self._keys:
                output.fill_(torch.nan)


class Lab:
    def __init__(self, state: Isolation, batch: Batch, tolerance: float | None) -> None:
        self.findings = Findings()
        self.state, self.model, self.batch = state, state.model, batch
        self._tolerance, self.trace = tolerance, partial(trace, state)
        self.deep_batch_runs = 0
        # Inside a model under mask_model the samples may lie elsewhere, so only its output counts.
        self.is_masked = isinstance(vars(self.model).get("forward"), MaskedForward)

    def record(self, sample: Sample, unpadded: Shapes) -> Baseline:
        self.trace(sample.padded(), recording := Recording())
        return Baseline(sample, recording, unpadded, False)

    def record_unpadded(self, sample: Sample, probe: str) -> Baseline | None:
        failure = None
        for cropped in sample.croppings():
            try:
                self.trace(cropped.unpadded(), recording := Recording())
            except Exception as error:
                failure = failure or error
            else:
                if failure:
                    self.findings.skip("amount along all axes", "the model fails so", failure)
                return Baseline(cropped, recording, recording.shapes(), True)
        if failure and not self.findings.has_skipped("amount"):  # train mode would repeat it
            what = "amount" if probe == "amount" else "amount in train mode"
            self.findings.skip(what, f"the model fails on sample {sample.number} unpadded", failure)
        return None

    def comparison(self, base: Baseline, **options: Any) -> Comparison:
        given = (base.recording, base.sample.region, base.unpadded, self._tolerance)
        return Comparison(*given, base.is_cropped, **options)

    def is_repeatable(self, sample: Sample) -> bool:
        again = self.comparison(self.record(sample, {}))
        return not self.trace(sample.padded(), again).error("output")

    def compare(self, base: Baseline, inputs: Inputs, probe: str) -> Comparison:
        root = self.trace(inputs, comparison := self.comparison(base))
        if root.error("output") is None:
            self.findings.skip(probe, "the model's output has no tensor to compare, or only NaN")
            return comparison
        for key, output in root.outputs.items():
            if key not in root.errors and output.numel() and not output.isnan().all():
                self.findings.skip(f"output {key.place}", "its valid positions could not be found")
        if base.is_cropped and not root.error("output"):
            self.check_lengths(base, root, comparison)
        found = [(call, call.error("output")) for call in self.culprits(base, root)]
        found += [(call, call.error("buffer")) for call in root.walk() if not call.error("input")]
        self.findings.note(base.sample.number, probe, found)
        return comparison

    def culprits(self, base: Baseline, root: Call) -> list[Call]:
        # Labels, or the zeros of an untrained head, can hide a leak, so then look inside anyway.
        if (base.recording.has_telling_output or self.is_masked) and not root.error("output"):
            return []
        constants = Constants(base.recording)
        if base.sample.has_content and any(call.error("output") for call in root.walk()):
            with suppress(Exception):  # the blame is less sharp without them, and no more
                self.trace(base.sample.altered(base.is_cropped), constants)
        while True:
            culprits = blame(root, constants.keys)
            unused = [call for call in culprits if self._differs_only_where_unused(base, call)]
            if not unused:
                return culprits
            for call in unused:
                call.errors = {k: 0 if k.role == "output" else e for k, e in call.errors.items()}

    def _differs_only_where_unused(self, base: Baseline, call: Call) -> bool:
        """As an RNN's final state does, which many models throw away."""
        errors = {key: error for key, error in call.errors.items() if key.role == "output"}
        if not call.path or all(errors.values()):
            return False
        with suppress(Exception):
            if not all(base.recording.tensors[k].is_floating_point() for k in errors if errors[k]):
                return False  # a mask or a length cannot be spoiled with NaN
            root = self.trace(base.inputs(), _Spoiler({key for key in errors if errors[key]}))
            return all(
                torch.equal(y, base.recording.tensors[key]) for key, y in root.outputs.items()
            )
        return False

    def check_lengths(self, base: Baseline, root: Call, comparison: Comparison) -> None:
        given = int(base.sample.region.lines[0].included.sum())
        errors = find_overclaims(base.recording.tensors, root.outputs, comparison.readings, given)
        if not errors:
            return
        # Labels may look like a mask or a length by chance, but they depend on the parameters.
        others = root.outputs
        with suppress(Exception), self.state.with_nan_parameters():
            others = self.trace(base.sample.padded(), Observer()).outputs
        for key, error in errors.items():
            if key in others and torch.equal(others[key], root.outputs[key]):
                root.errors[key], root.has_wrong_length = error, True

    def rounding(self, base: Baseline) -> float:
        return base.recording.tolerance if self._tolerance is None else self._tolerance
