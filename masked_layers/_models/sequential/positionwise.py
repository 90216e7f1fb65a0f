"""Whether a layer of the user's treats each position by itself. Compiled code cannot mask it."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.runtime import PLAIN_TYPES, example_size
from ..trust.closeness import are_close
from ..trust.reach import Reach
from ..trust.rehearsal import rehearsal

Run = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]

_WIDTH, _INCLUDED = 11, slice(2, 8)


def _twin(layer: nn.Module, generator: torch.Generator) -> nn.Module:
    """With random parameters: export has no values, and a gate of 0 would hide a leak."""
    others: dict[int, Any] = {}
    for own in layer.parameters():
        values = torch.randn(own.shape, generator=generator) / max(own.shape[1:].numel(), 1) ** 0.5
        others[id(own)] = nn.Parameter(values)
    for x in layer.buffers():
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        if type(x) in PLAIN_TYPES and not x.is_meta:
            others[id(x)] = x.to("cpu", dtype, copy=True)
        else:
            others[id(x)] = (torch.rand(x.shape, generator=generator) + 0.5).to(dtype)
    return copy.deepcopy(layer, others)


def _is_unmoved(run: Run, layer: nn.Module, shape: list[int], is_padded: list[bool]) -> bool:
    generator = torch.Generator().manual_seed(0)
    sizes = [_WIDTH if own else size for size, own in zip(shape, is_padded, strict=True)]
    box = (slice(1, 2), *[_INCLUDED if own else slice(None) for own in is_padded[1:]])
    x = torch.randn(2, *sizes[1:], generator=generator)
    mask = torch.zeros(2, *[_WIDTH if own else 1 for own in is_padded[1:]], dtype=torch.bool)
    mask[0], mask[box] = True, True
    try:
        twin = _twin(layer, generator)
        with torch.no_grad(), rehearsal(Reach(twin)) as own, own.following():
            alone, _ = run(twin, x[box].clone(), mask[box])
            y, kept = run(twin, x, mask)
        return are_close(y[1][kept[1].expand_as(y[1])], alone.flatten(), own.precision)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False


def is_positionwise(run: Run, layer: nn.Module, x: Tensor, mask: Tensor) -> bool:
    """`run(layer, x, mask)` is the call without any masking. It is tried on a small example."""
    shape = [example_size(size) for size in x.shape]
    is_padded = [axis > 1 and example_size(size) != 1 for axis, size in enumerate(mask.shape)]
    if not any(is_padded):
        return True
    with ThreadPoolExecutor(1) as pool:  # a tracer's modes hold for its own thread only
        return pool.submit(_is_unmoved, run, layer, shape, is_padded).result()
