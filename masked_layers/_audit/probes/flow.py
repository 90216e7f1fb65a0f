"""Whether gradients flow to padded inputs, and whether the parameters' depend on the padding."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..compare import Shapes
from ..region import Reading, Region
from ..trace import Call, Key, Observer

_OUTLIER = 30  # times the median. One huge valid gradient must not make a stray one look small.


def _project(output: Tensor, generator: torch.Generator) -> Tensor:
    """Random factors, since a plain sum of a softmax or a norm has no gradient."""
    factors = torch.rand(output.shape, generator=generator, device="cpu").to(output)
    return (output * factors).real.sum()


class GradientFlow(Observer):
    """Sets a call's output error to the gradient that it alone sends to its padded inputs.

    That is a backward pass for each call, so it looks at the whole model only unless `is_deep`.
    """

    def __init__(self, region: Region, unpadded: Shapes, tolerance: float, is_deep: bool) -> None:
        super().__init__()
        self._region, self._unpadded, self._tolerance = region, unpadded, tolerance
        self._is_deep = is_deep
        self._edges: dict[int, dict[str, GradientEdge]] = {}

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        # An edge keeps pointing at the input as it is now, whatever is later done to it in place.
        self._edges[id(call)] = {
            place: get_gradient_edge(tensor) for place, tensor in inputs.items() if tensor.grad_fn
        }

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        edges = self._edges.pop(id(call))
        if not edges or (call.path and not self._is_deep):
            return
        generator = torch.Generator().manual_seed(0)
        terms = []
        for place, output in outputs.items():
            if output.requires_grad and (readings := self._readings(call, "output", place, output)):
                # Only what every reading calls valid, so that no padded output is counted.
                is_valid = torch.stack([reading.mark(output) for reading in readings]).all(0)
                terms.append(_project(output[is_valid], generator))
        if not terms:
            return
        with self.paused():
            grads = torch.autograd.grad(
                terms, list(edges.values()), retain_graph=True, allow_unused=True
            )
        errors = [
            min(_stray_share(grad, reading) for reading in readings)
            for place, grad in zip(edges, grads, strict=True)
            if grad is not None and (readings := self._readings(call, "input", place, grad))
        ]
        if errors:
            call.errors[call.key("output", "")] = (
                max(errors) if max(errors) > self._tolerance else 0
            )

    def _readings(self, call: Call, role: str, place: str, tensor: Tensor) -> list[Reading]:
        unpadded = self._unpadded.get(call.key(role, place))
        return list(self._region.readings(tensor.shape, unpadded, is_tentative=False))


def _stray_share(grad: Tensor, reading: Reading) -> float:
    """The largest gradient at a padded position, relative to a typical one at a valid position."""
    is_valid, sizes = reading.mark(grad), grad.abs().float()
    stray = sizes.masked_fill(is_valid, 0).nan_to_num(math.inf, math.inf).max().item()
    valid = sizes[is_valid].nan_to_num(0, 0)
    typical = _OUTLIER * valid[valid > 0].median().nan_to_num(0).item()
    return stray / (min(valid.max().item(), typical) or 1)


class ParameterGradients(Observer):
    """The parameters' gradients of one fixed projection of the valid outputs."""

    def __init__(self, readings: Mapping[Key, Reading], is_padded: bool) -> None:
        super().__init__()
        self.grads: dict[str, Tensor] = {}
        self._readings, self._is_padded = readings, is_padded

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        if call.path:
            return
        generator = torch.Generator().manual_seed(0)
        terms = [
            _project(self._readings[key].take(output, self._is_padded), generator)
            for place, output in outputs.items()
            if output.requires_grad and (key := call.key("output", place)) in self._readings
        ]
        trained = {name: p for name, p in call.module.named_parameters() if p.requires_grad}
        if terms and trained:
            with self.paused():
                grads = torch.autograd.grad(terms, list(trained.values()), materialize_grads=True)
            self.grads = {name: g.to_dense() for name, g in zip(trained, grads, strict=True)}


def worst_gradient(
    wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float
) -> tuple[str, float] | None:
    """The parameter whose gradient differs most, and by how much, unless it is all rounding."""

    def size(tensor: Tensor) -> float:
        return torch.linalg.vector_norm(tensor.abs().float()).nan_to_num(math.inf, math.inf).item()

    sizes = {name: own for name, grad in wanted.items() if (own := size(grad)) < math.inf}
    # Some true gradients are 0, such as that of a bias before a norm, and come out as noise.
    floor = math.sqrt(tolerance) * max(sizes.values(), default=0)
    errors = {
        name: size(found[name] - wanted[name]) / (max(own, floor) or 1)
        for name, own in sizes.items()
        if name in found
    }
    name = max(errors, key=errors.__getitem__, default="")
    # The root, since rounding may tip a ReLU or a maximum, and move a gradient by a whole term.
    return (name, errors[name]) if name and errors[name] > math.sqrt(tolerance) else None
