"""Against the copy of OpenFold's module that transformers ships."""

import inspect
from collections import OrderedDict

import pytest
import torch
from torch.testing import assert_close
from transformers.models.esm.openfold_utils import tensor_utils as theirs

from masked_layers import tensor_utils as ours

RANDOM = torch.Generator().manual_seed(0)
DATA = torch.randn(2, 3, 5, 4, generator=RANDOM)
TREE = {"a": DATA, "b": OrderedDict(c=[DATA[0], (DATA[1], {"d": DATA})])}


def indices(*shape):
    return torch.randint(-2, 2, shape, generator=RANDOM)


CALLS = [
    *[("add", DATA, DATA[0], inplace) for inplace in (False, True)],
    *[("permute_final_dims", DATA, order) for order in ([1, 0], (2, 0, 1), [3, 1, 0, 2])],
    *[("flatten_final_dims", DATA, count) for count in (1, 2, 4)],
    ("masked_mean", DATA[..., :1].abs(), DATA, (1, 2)),
    ("pts_to_distogram", DATA[..., :3] * 9),
    ("pts_to_distogram", (DATA[..., :3] * 2).round().double(), 1.0, 5.0, 6),
    ("one_hot", DATA, torch.linspace(-1, 1, 5)),
    ("one_hot", indices(4, 4), torch.arange(-3, 4, 2)),
    ("batched_gather", DATA, indices(7)),
    ("batched_gather", DATA, indices(2, 6), 1, 1),
    ("batched_gather", DATA, indices(2, 3, 6), -2, 2),
    ("batched_gather", DATA, indices(2, 3, 6, 7), 2, 2),
    ("batched_gather", DATA, indices(2, 3, 5, 1), -1, 3),
    ("batched_gather", DATA, indices(2, 6), -1, 1),
    ("batched_gather", DATA, indices(1, 6), 2, 1),
    ("dict_multimap", torch.stack, [{"a": DATA, "b": {"c": DATA[0]}}] * 3),
    ("tree_map", torch.neg, TREE, torch.Tensor),
    ("dict_map", torch.neg, TREE, torch.Tensor),
    ("tensor_tree_map", torch.sum, [TREE, (DATA,)]),
]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_the_same_result_and_the_same_effect(call):
    def run(module):
        arguments = [a.clone() if isinstance(a, torch.Tensor) else a for a in call[1:]]
        result = getattr(module, call[0])(*arguments)
        return result, [a for a in arguments if isinstance(a, torch.Tensor)]

    assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_arguments(name):
    def arguments(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.name != "leaf_type"]

    assert arguments(ours) == arguments(theirs)
    assert name in [call[0] for call in CALLS]


def test_what_would_give_a_wrong_shape_is_refused():
    with pytest.raises(TypeError, match="got str"):
        ours.tensor_tree_map(torch.neg, {"name": "1abc"})
    with pytest.raises(ValueError, match="inds must hold"):
        ours.permute_final_dims(DATA, (-1, -2))
    with pytest.raises(ValueError, match="no_dims must lie"):
        ours.flatten_final_dims(DATA, 0)
    with pytest.raises(IndexError, match="after the first 2"):
        ours.batched_gather(DATA, indices(2, 3), 1, 2)
