"""The sample with other ids or finite values in its padding."""

from . import parameters
from .lab import Lab, Subject


def run(lab: Lab, subject: Subject) -> None:
    if not subject.sample.has_content:
        return lab.findings.skip("content", "no input has padding whose content could be changed")
    subject.padded = base = lab.record(subject.sample, subject.unpadded)
    refilled = subject.sample.refilled()
    parameters.compare(lab, base, refilled, lab.compare(base, refilled, "content"))
