"""Gradients from the valid outputs to the padded inputs."""

import torch

from ..blame import blame
from ..trace import Call
from .flow import GradientFlow
from .lab import Baseline, Lab, Subject


def run(lab: Lab, subject: Subject) -> None:
    if subject.padded and subject.sample.has_floats and "content" in lab.findings.report.checked:
        follow(lab, subject.padded)


def flow(lab: Lab, base: Baseline, is_deep: bool) -> Call:
    flow = GradientFlow(base.sample.region, base.unpadded, lab.rounding(base), is_deep)
    with torch.enable_grad():
        return lab.trace(base.sample.with_gradients(), flow)


def follow(lab: Lab, base: Baseline) -> None:
    try:
        error = flow(lab, base, is_deep=False).error("output")
        # A leak in the values takes gradients with it, and is already laid to its module.
        is_new = error and not lab.findings.report.leaks
        culprits = blame(flow(lab, base, is_deep=True))[:1] if is_new else []
    except RuntimeError as failure:
        return lab.findings.skip("gradient", "torch.autograd.grad fails on the model", failure)
    if error is not None:
        found = [(call, call.error("output")) for call in culprits]
        lab.findings.note(base.sample.number, "gradient", found)
