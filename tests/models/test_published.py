"""Published structure models, unchanged. `make test-published` installs their packages."""

import pytest
import torch

import masked_layers as ml
from benchmarks import published

from ..one_by_one import PACKINGS, assert_matches, packing, routes

pytestmark = [pytest.mark.published, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", ["boltz", "openfold3", "esmfold", "protein_mpnn"])
def test_a_published_model_has_one_graph_and_the_loops_gradients(name):
    subject, mask = getattr(published, name)(), ml.lengths_to_mask([21, 9, 17]).float()
    feats, batched = subject.features(mask), subject.batched()
    wanted = [subject.run(sample) for sample in subject.alone(feats)]
    for own, axes in subject.axes.items():
        kept = mask.bool() if axes == 1 else ml.pair_mask(mask)
        feats[own] = ml.fill_padding(
            feats[own], kept, torch.nan if feats[own].is_floating_point() else 99
        )
    with routes() as taken:
        for way in PACKINGS:
            with packing(way):
                assert_matches(batched(feats), wanted, [*subject.model.parameters()], 1e-4, 1e-4)
    assert taken == {"graphs": 1, "looped": 0}
