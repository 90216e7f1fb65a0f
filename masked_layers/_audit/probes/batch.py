"""The sample in the real batch and alone."""

from collections.abc import Collection
from functools import partial

from torch import Tensor, nn

from ..._core.runtime import BatchNorm
from ..._nn.normalization import MaskedBatchNorm
from ..batch import Sample
from ..compare import Outline, Shapes
from ..trace import Call, Key, Observer
from .lab import Baseline, Inputs, Lab

_MOST_DEEP_RUNS = (
    8  # Each runs the whole batch again, to look inside a model that only gives labels.
)


def run(lab: Lab, samples: list[Sample]) -> None:
    if lab.batch.size == 1:
        return lab.findings.skip("batch", "the batch has one sample")
    batches = [lab.batch.whole(is_refilled) for is_refilled in {False, samples[0].has_content}]
    watcher = Observer()
    try:
        outputs = [lab.trace(inputs, watcher := Observer()).outputs for inputs in batches]
    except Exception as error:
        return lab.findings.note_failure(watcher.running[-1], error)
    longest = max(samples, key=lambda sample: int(sample.region.mask.sum()))
    for sample in samples:
        base = lab.record_unpadded(sample, "amount") or lab.record(sample, {})
        try:
            lab.trace(sample.padded(), padded := Outline())
        except Exception:  # a model may need one sample of the full length
            lab.trace(longest.padded(), padded := Outline())
        for inputs, found in zip(batches, outputs, strict=True):
            _compare_with_batch(lab, base, padded.shapes, inputs, found)
            if lab.findings.report.leaks or lab.findings.has_skipped("batch"):
                return


def _compare_with_batch(
    lab: Lab, base: Baseline, padded: Shapes, inputs: Inputs, found: dict[Key, Tensor]
) -> None:
    """`found` are the batch's outputs. It runs again only to look inside."""
    rows = partial(lab.batch.rows, base.sample.number, padded)
    root = Call("", lab.model, 0)
    outputs = {key.place: output for key, output in found.items()}
    lab.comparison(base, rows=rows).leave(root, outputs)
    is_telling = root.error("output") is not None and base.recording.has_telling_output
    if root.error("output") or (not is_telling and lab.deep_batch_runs < _MOST_DEEP_RUNS):
        lab.deep_batch_runs += 1
        root = lab.trace(inputs, lab.comparison(base, rows=rows))
    if root.error("output") is None:  # such as a loss: the last layer's output stands in
        inner = [error for c in root.children if (error := c.error("output")) is not None]
        if not inner:
            if "batch" not in lab.findings.report.checked:
                lab.findings.skip("batch", "no output has a row for each sample")
            return
        root.errors[root.key("output", "")] = inner[-1]
    culprits = lab.culprits(base, root)
    if shared := [call for call in culprits if _uses_batch_statistics(call.module)]:
        reason = f"{shared[0].path or 'the model'} normalises by the batch even in eval mode"
        return lab.findings.skip("batch", reason)
    lab.findings.note(base.sample.number, "batch", [(c, c.error("output")) for c in culprits])


def _uses_batch_statistics(module: nn.Module) -> bool:
    parts: Collection[nn.Module] = list(module) if isinstance(module, nn.Sequential) else [module]
    kinds = (MaskedBatchNorm, BatchNorm)
    return any(isinstance(part, kinds) and part.running_mean is None for part in parts)
