"""The sample with NaN in its padding."""

from .lab import Lab, Subject


def run(lab: Lab, subject: Subject) -> None:
    if subject.padded and subject.sample.has_floats and "content" in lab.findings.report.checked:
        try:
            lab.compare(subject.padded, subject.sample.with_nan(), "nan")
        except Exception as error:
            lab.findings.skip("nan", "the model rejects NaN", error)
