"""The audit's verdict, blame and advice, against a plain comparison of batched and alone."""

import pytest
import torch

import masked_layers as ml

from ..architectures import ARCHITECTURES
from ..zoo import SMALL_MODELS, WIDTH, leaks_by_comparison

PASSES = "the model then passes"


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.slow(cases=15)
def test_small_models(name):
    build, at_fault = SMALL_MODELS[name]
    model, mask = build().eval(), ml.lengths_to_mask([40, 21, 13])
    inputs = {"x": ml.fill_padding(torch.randn(3, 40, WIDTH), mask), "mask": mask}

    def leaks():
        return leaks_by_comparison(model, *inputs.values(), list(model.parameters()))

    report = ml.audit_padding(model, inputs, "mask")
    assert (report.ok, report.skipped) == (not leaks(), [])
    assert [leak.module for leak in report.leaks] == [at_fault] * (at_fault is not None)
    if PASSES in str(report):
        eval(str(report).splitlines()[-1], {"mask_model": ml.mask_model, "model": model})
        assert not leaks()
        assert ml.audit_padding(model, inputs, "mask").ok


@pytest.mark.filterwarnings("ignore::UserWarning:transformers", "ignore::UserWarning:torch")
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.full
def test_transformers_architectures(name):
    case = ARCHITECTURES[name]
    model, (x, mask) = case.build(), case.batch()
    report = ml.audit_padding(model, case.inputs(x, mask), "attention_mask")
    assert (report.ok, report.skipped) == (not leaks_by_comparison(case.runner(model), x, mask), [])
    assert (report.leaks[0].module if report.leaks else None) == case.at_fault
    assert report.ok or str(report).endswith("\nmask_model(model, 'attention_mask')"), report
    ml.mask_model(model, "attention_mask")
    assert not leaks_by_comparison(case.runner(model), x, mask)
