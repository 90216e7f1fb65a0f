"""The rules of masked_vmap, driven by torch's own samples for each operator."""

import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import masked_layers as ml
from masked_layers._core import tracing
from masked_layers._models.graph import registry, rules

from ...one_by_one import PACKINGS, assert_matches, packing, pad

IN_BACKWARD = "only autograd calls it, after the graph has run"
ASKS_A_SIZE = "it is answered while the model is captured"
UNPADDED = "it runs only where no axis is padded"
REFUSED = {
    "_local_scalar_dense": "a whole number becomes a symbol, and Python cannot read any other",
    "resize_": "it changes a tensor's memory",
    **dict.fromkeys(["_embedding_bag", "_pdist_forward", "grid_sampler_2d"], UNPADDED),
    **dict.fromkeys(
        ["_native_batch_norm_legit", "_native_batch_norm_legit_no_training"],
        "only the compiler calls it: a model's batch norm is captured whole",
    ),
    **dict.fromkeys(
        ["sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "sym_is_contiguous"],
        ASKS_A_SIZE,
    ),
}


def test_each_core_operator_is_covered_or_refused_for_a_reason():
    names = {
        name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()
    }
    core = [op for name in names for op in tracing.overloads(name) if torch.Tag.core in op.tags]
    assert len(core) > 150
    left = {
        tracing.name_of(op)
        for op in core
        if not (
            rules.rule_for(op)
            or op in registry.REWRITES
            or op in tracing.decompositions()
            or tracing.is_composite(op)
        )
    }
    # Whether torch lists the questions about sizes depends on what has been imported.
    left |= {name for name, reason in REFUSED.items() if reason == ASKS_A_SIZE}
    assert {name for name in left if not name.endswith("_backward")} == set(REFUSED), IN_BACKWARD


def cases_of(info, most):
    """An operator's sample as a function of tensors, some of which are padded along one axis."""
    dtype = next(
        (d for d in (torch.float64, torch.int64, torch.bool) if info.supports_dtype(d, "cpu")), None
    )
    torch.manual_seed(0)
    samples = [] if dtype is None else list(info.sample_inputs("cpu", dtype))
    for sample in samples[:: max(len(samples) // most, 1)]:
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        first = leaves[0] if leaves else None
        if not isinstance(first, torch.Tensor) or first.layout != torch.strided:
            continue
        for axis in [axis for axis in range(-first.ndim, 0) if first.shape[axis] > 2]:
            padded = [
                number
                for number, x in enumerate(leaves)
                if isinstance(x, torch.Tensor)
                and x.ndim >= -axis
                and x.shape[axis] == first.shape[axis]
            ]
            for chosen in dict.fromkeys([tuple(padded), (0,)]):

                def model(xs, leaves=leaves, chosen=chosen, tree=tree):
                    given = dict(zip(chosen, xs, strict=True))
                    own = [given[n][0] if n in given else x for n, x in enumerate(leaves)]
                    x, args, kwargs = pytree.tree_unflatten(own, tree)
                    return [y[None] for y in pytree.tree_leaves(info(x, *args, **kwargs))]

                yield model, [leaves[number][None] for number in chosen], axis


def outcome(info, model, tensors, axis):
    """Asserts that the result is right, and says how it came about. None if torch refuses."""
    size, samples, wanted = tensors[0].shape[axis], [], []
    for length in (size, size - 1, size - 2, size // 2):
        own = [x.narrow(axis, 0, length).clone() for x in tensors]
        own = [x.requires_grad_(info.supports_autograd and x.is_floating_point()) for x in own]
        with suppress(Exception):
            wanted.append(model(own))
            samples.append(own)
    if len(samples) < 2 or len({len(own) for own in wanted}) > 1:
        return None
    columns = [pad(own, [own[0].ndim + axis], "both") for own in zip(*samples, strict=True)]
    batched = ml.masked_vmap(lambda xs: model(xs), {"mask": {"xs": axis}})
    sources = [x for own in samples for x in own if x.requires_grad]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for way in PACKINGS:
            with packing(way):
                result = batched([x for x, _ in columns], mask=columns[0][1])
            assert_matches(result, wanted, sources, rtol=1e-5, atol=1e-5)
    return next((str(w.message) for w in caught if "masked_vmap" in str(w.message)), "graph")


@pytest.fixture(scope="module")
def infos():
    # Importing them would forbid setting the back ends' flags for the rest of the process.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in op_db}


@pytest.mark.xdist_group("operators")  # so that one worker imports the samples
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", (Path(__file__).parent / "operators.txt").read_text().split())
@pytest.mark.slow(cases=10)
@pytest.mark.heavy
def test_an_operator_goes_into_a_graph_and_is_right(name, infos):
    if name not in infos:
        pytest.skip("this torch has no samples for it")
    if name == "trace" and torch.__version__ < "2.7":
        pytest.skip("its own gradient is wrong for a tall matrix")
    found = (outcome(infos[name], *case) for case in cases_of(infos[name], 6))
    outcomes = {*islice(found, 12)} - {None} or {*found} - {None}  # torch may refuse the first
    assert "graph" in outcomes
    # A sample's other arguments may fit one length only, and a few forms have no rule.
    allowed = ("only where", "no rule", "returns is unknown")
    assert all(own == "graph" or any(words in own for words in allowed) for own in outcomes)
