"""The parameters' gradients in two runs that the amount and content probes compare."""

import math

import torch

from ..blame import blame
from ..compare import Comparison
from .flow import ParameterGradients, worst_gradient
from .gradient import flow, follow
from .lab import Baseline, Inputs, Lab


def compare(lab: Lab, base: Baseline, inputs: Inputs, comparison: Comparison) -> None:
    if lab.findings.report.leaks or not any(p.requires_grad for p in lab.model.parameters()):
        return
    wanted = ParameterGradients(comparison.readings, is_padded=not base.is_cropped)
    found = ParameterGradients(comparison.readings, is_padded=True)
    try:
        with torch.enable_grad():
            lab.trace(base.inputs(), wanted), lab.trace(inputs, found)
        worst = worst_gradient(wanted.grads, found.grads, lab.rounding(base))
        root = worst and flow(lab, base, is_deep=True)
    except RuntimeError as failure:
        return lab.findings.skip("parameters", "torch.autograd.grad fails on the model", failure)
    if not (worst and root):
        if wanted.grads:
            lab.findings.note(base.sample.number, "parameters", [])
        return
    name, error = worst
    for call in root.walk():  # a finite stray gradient cannot explain a NaN
        if error == math.inf and call.error("output") != math.inf:
            call.errors.clear()
    root.errors[root.key("output", "")] = error
    # Where padded inputs get a gradient too, that is the plainer finding.
    is_stray = error < math.inf and base.sample.has_floats
    if is_stray:
        follow(lab, base)
    if not lab.findings.report.leaks:
        culprit = (blame(root)[0], error)
        lab.findings.note(base.sample.number, "parameters", [culprit], parameter=name)
