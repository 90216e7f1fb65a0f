"""Whether gradients flow from valid outputs to padded inputs."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .compare import Shapes, key_of
from .region import Pick, Region, take
from .trace import Call, Observer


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
                is_valid = torch.stack([_mark(output, picks) for picks in readings]).all(0)
                # Random factors, since a plain sum of a softmax or a norm has no gradient.
                factors = torch.rand(output.shape, generator=generator, device="cpu").to(output)
                terms.append((output * factors)[is_valid].real.sum())
        if not terms:
            return
        self.is_paused = True  # activation checkpointing calls modules again
        grads = torch.autograd.grad(
            terms, list(edges.values()), retain_graph=True, allow_unused=True
        )
        self.is_paused = False
        errors = [
            min(_stray_share(grad, picks) for picks in readings)
            for place, grad in zip(edges, grads, strict=True)
            if grad is not None and (readings := self._readings(call, "input", place, grad))
        ]
        if errors:
            call.output_error = max(errors) if max(errors) > self._tolerance else 0.0

    def _readings(self, call: Call, role: str, place: str, tensor: Tensor) -> list[list[Pick]]:
        unpadded = self._unpadded.get(key_of(call, role, place))
        return list(self._region.readings(tensor.shape, unpadded))


def _mark(like: Tensor, picks: list[Pick]) -> Tensor:
    """True at the valid positions."""
    numbers = torch.arange(like.numel(), device=like.device).view(like.shape)
    marks = torch.zeros(like.numel(), dtype=torch.bool, device=like.device)
    return marks.index_fill(0, take(numbers, picks).flatten(), True).view(like.shape)


def _stray_share(grad: Tensor, picks: list[Pick]) -> float:
    """The largest gradient at a padded position, relative to the largest at a valid one."""
    is_valid, sizes = _mark(grad, picks), grad.abs().float()
    stray = sizes.masked_fill(is_valid, 0).nan_to_num(math.inf, math.inf).max().item()
    return stray / (sizes[is_valid].nan_to_num(0, 0).max().item() or 1)
