"""The sample with and without its padding."""

from . import parameters
from .lab import Lab, Subject


def run(lab: Lab, subject: Subject) -> None:
    if base := lab.record_unpadded(subject.sample, "amount"):
        subject.sample, subject.unpadded = base.sample, base.unpadded
        padded = base.sample.padded()
        parameters.compare(lab, base, padded, lab.compare(base, padded, "amount"))
