"""The experiments of an audit, a file for each. A probe's `run` takes the `Lab` and notes in it."""

from torch import Tensor
from tqdm.auto import tqdm

from ..batch import Batch, Sample
from ..isolation import Isolation
from ..report import PaddingReport
from . import amount, batch, content, gradient, nan, segments, training
from .lab import Lab, Subject

_IN_EVAL_MODE = (amount, content, nan, gradient)
_SECONDS_BEFORE_A_BAR = 3


def run_probes(
    state: Isolation,
    inputs: Batch,
    train: bool,
    tolerance: float | None,
    ids: Tensor | None,
    title: str,
) -> PaddingReport:
    lab, samples = Lab(state, inputs, tolerance), inputs.samples()
    findings, padded = lab.findings, [sample for sample in samples if sample.region.has_padding]
    if not (padded or (samples and ids is not None)):
        findings.give_up("no sample has both padding and an included position")
        return findings.report
    lab.model.eval()
    if not _takes_one_padded_sample(lab, padded):
        padded = []
    elif not lab.is_repeatable((padded or samples)[0]):
        findings.give_up("the model is not repeatable: two runs in eval mode on one input differ")
        return findings.report
    steps = len(padded) * (1 + train) + 1
    with tqdm(
        desc=title, total=steps, leave=False, disable=None, delay=_SECONDS_BEFORE_A_BAR
    ) as bar:
        for sample in padded:
            subject = Subject(sample)
            for probe in _IN_EVAL_MODE:
                probe.run(lab, subject)
            del subject  # one recording at a time
            bar.update()
        if not findings.report.leaks and (findings.report.checked or not padded):
            batch.run(lab, samples)  # a leak in one sample would show in the batch too
        if ids is not None:
            for sample in samples:
                segments.run(lab, sample, ids)
            if "segments" not in findings.report.checked:
                findings.skip("segments", "no row holds two documents")
        bar.update()
        for sample in padded if train else ():
            training.run(lab, Subject(sample))
            bar.update()
    return findings.report


def _takes_one_padded_sample(lab: Lab, padded: list[Sample]) -> bool:
    """A model that builds its mask from the longest length needs a sample that has no padding."""
    try:
        if padded:
            lab.record(padded[0], {})
    except Exception as error:
        if lab.batch.size == 1 or not lab.record_unpadded(padded[0], "amount"):
            raise
        lab.findings.skip("each sample by itself", "the model fails on one padded sample", error)
        return False
    return True
