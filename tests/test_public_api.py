"""What users rely on from one release to the next: signatures, stored state, and their docs."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import masked_layers as ml
from masked_layers import lightning, structure, tensor_utils, transformers

HERE = Path(__file__).parent
METHODS = {
    ml.Tally: ["of", "mean", "detach", "all_reduce"],
    ml.GradientAverager: ["scale", "finish", "reset", "state_dict", "load_state_dict"],
    lightning.ExactLossAveraging: ["scale"],
    lightning.MaskedMeanMetric: ["update"],
}


def public():
    names = {
        name: getattr(ml, name) for name in ml.__all__ if name not in ("structure", "tensor_utils")
    }
    for module in (structure, tensor_utils, lightning, transformers):
        prefix = module.__name__.rpartition(".")[2]
        names |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return names


def signature(name, thing):
    function = thing.__init__ if isinstance(thing, type) else thing
    parameters = inspect.signature(function).parameters.values()
    bare = [
        p.replace(annotation=p.empty) for p in parameters if p.name != "self" and p.name[0] != "_"
    ]
    return f"{name}{inspect.Signature(bare)}".replace("<factory>", "...")


def documented_signatures():
    methods = {f"{c.__name__}.{m}": getattr(c, m) for c, names in METHODS.items() for m in names}
    return [signature(name, thing) for name, thing in (public() | methods).items()]


def all_signatures():
    layers = {n: t for n, t in public().items() if n.startswith("Masked")}
    forwards = [signature(f"{name}.forward", layer.forward) for name, layer in layers.items()]
    return sorted(documented_signatures() + forwards)


def test_signatures_are_pinned():
    assert all_signatures() == (HERE / "public_api.txt").read_text(encoding="utf-8").splitlines()


def test_nothing_else_is_exported():
    assert {name for name in vars(ml) if name[0] != "_"} == {
        *ml.__all__,
        "lightning",
        "transformers",
    }


@pytest.mark.parametrize("call", documented_signatures(), ids=lambda call: call.partition("(")[0])
def test_the_reference_is_complete(call):
    text = (HERE.parent / "docs" / "reference.md").read_text(encoding="utf-8")
    assert f"`{call}`" in re.sub(r"\s+", " ", text)


@pytest.mark.parametrize("name", public())
def test_every_docstring_has_an_example(name):
    assert ">>>" in public()[name].__doc__


STATES = json.loads((HERE / "states.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("stored", STATES["layers"], ids=lambda stored: stored["layer"])
def test_stored_layers_load_whole_and_compute_the_same(stored):
    layer = getattr(ml, stored["layer"])(**stored["arguments"]).eval()
    state = {key: torch.tensor(value) for key, value in stored["state"].items()}
    layer.load_state_dict(state)
    assert_close(dict(layer.state_dict()), state)
    result = layer(torch.tensor(stored["x"]), torch.tensor(STATES["mask"]))
    assert_close(result, torch.tensor(stored["result"]))


@pytest.mark.parametrize(
    "build", [lambda: ml.GradientAverager([torch.ones(1)]), lightning.ExactLossAveraging]
)
def test_stored_averaging_state_loads(build):
    averaging = build()
    averaging.load_state_dict(STATES["averaging"])
    assert averaging.state_dict() == STATES["averaging"]


def test_whole_pickles_of_the_first_release_load_and_compute_the_same():
    """The file holds one of each layer, with inputs and results, and a tally and an averager."""
    stored = torch.load(HERE / "pickles_v1.pt", weights_only=False)
    assert len({type(layer) for layer, *_ in stored["layers"]}) == 8
    for layer, inputs, result in stored["layers"]:
        assert_close(layer(*inputs), result)
    assert_close((stored["tally"] + stored["tally"]).mean(), torch.tensor(3.0))
    weight, averager = stored["averager"]
    averager.scale(ml.Tally.of(weight * torch.tensor([2.0, 4.0]), torch.ones(2))).backward()
    assert_close((averager.finish().mean(), weight.grad), (torch.tensor(3.0),) * 2)
    assert stored["callback"].state_dict() == {"divisor": None}
    assert_close(stored["metric"].compute(), torch.tensor(3.0))


def test_whole_pickles_of_the_second_release_load_and_compute_the_same():
    """The file holds a MaskedSequential and two models under mask_model."""
    stored = torch.load(HERE / "pickles_v2.pt", weights_only=False)
    assert len(stored) == 3
    for model, inputs, result in stored:
        assert_close(model(**inputs), result)


def test_whole_pickles_of_the_third_release_load_and_compute_the_same():
    """The file holds models under mask_model with each of its options, and a sampler."""
    stored = torch.load(HERE / "pickles_v3.pt", weights_only=False)
    assert len(stored["models"]) == 6
    for model, inputs, result in stored["models"]:
        assert_close(model(**inputs), result)
    sampler, batches = stored["sampler"]
    assert list(sampler) == batches


def test_whole_pickles_of_the_fourth_release_load_and_compute_the_same():
    """The file holds declarations under mask_model, masked_vmap, and a captured graph."""
    stored = torch.load(HERE / "pickles_v4.pt", weights_only=False)
    assert len(stored["models"]) == 9
    for model, inputs, result in stored["models"]:
        assert_close(model(**inputs), result)


def test_whole_pickles_of_the_fifth_release_load_and_compute_the_same():
    """The file holds dotted names, a packed graph, and models that ran without a graph."""
    stored = torch.load(HERE / "pickles_v5.pt", weights_only=False)
    assert len(stored["models"]) == 10
    for model, inputs, result in stored["models"]:
        assert_close(model(**inputs), result)
