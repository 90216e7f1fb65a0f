"""A layer of the user's in MaskedSequential, which takes the same routes as a whole model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import runtime
from ..._core.alignment import with_rank
from ..calls.extents import read_positions
from ..entry import Entry
from ..forwards import check_eager
from ..settings import Settings
from ..trust.reach import Reach
from ..trust.rehearsal import ModelError, is_rehearsing, rehearsed

Run = Callable[[Tensor], Tensor]


class _Entries(dict[Any, Entry]):
    """What is known of a layer, which keeps it. Pickles and copies get none of it."""

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, ()


class _Holder(nn.Module):
    """Stands around a layer, so that the layer's hooks belong to the model."""

    def __init__(self, layer: nn.Module, run: Run) -> None:
        super().__init__()
        self.layer, self.run = layer, run

    @property
    def training(self) -> bool:
        return self.layer.training

    @training.setter
    def training(self, _: bool) -> None:
        pass

    def forward(self, x: Tensor) -> Any:
        """The second result is true everywhere. Padded as the first is, it becomes its mask."""
        y = self.run(x)
        if not isinstance(y, Tensor) or not y.ndim:
            return y, None
        return y, (y.detach()[:, :1] if y.ndim > 1 else y.detach()).bool() | True


def _entry_for(layer: nn.Module, run: Run, key: Any) -> Entry:
    if not isinstance(entries := vars(layer).get(runtime.OUR_ENTRIES), _Entries):
        entries = vars(layer)[runtime.OUR_ENTRIES] = _Entries()
    if key not in entries:
        holder = _Holder(layer, run)
        entries[key] = Entry(
            holder, holder.forward, {"mask": {"x": key[0]}}, "included", Settings()
        )
    return entries[key]


def _without_short_samples(
    layer: nn.Module, run: Run, x: Tensor, mask: Tensor, axes: Any
) -> Tensor:
    """Returns the mask without the samples that the layer refuses, if it takes the full width."""

    def takes(sizes: Any) -> bool:
        part = x[:1].detach().nan_to_num()
        for axis, size in zip(axes, sizes, strict=True):
            part = part.narrow(axis, 0, size)
        try:
            with torch.no_grad():
                rehearsed(Reach(layer), lambda own: own.run_model(run, part.clone()))
        except ModelError:
            return False
        return True

    each = list(zip(*[extent.lengths for extent in read_positions(mask.cpu())[0]], strict=True))
    known = {sizes: takes(sizes) for sizes in {*each}} if takes(mask.shape[1:]) else {}
    is_long = torch.tensor([known.get(sizes, True) for sizes in each], device=mask.device)
    return mask & with_rank(is_long, mask.ndim)


def _run_as_it_is(run: Run, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """For a mask that includes or excludes whole samples. It keeps the axes that it had."""
    if not isinstance(y := run(x), Tensor):
        return y, None
    new = with_rank(mask.flatten(1).any(1), y.ndim)
    if y.ndim != mask.ndim:
        return y, new
    return y, new.expand(
        -1, *[n if m > 1 else 1 for n, m in zip(y.shape, mask.shape, strict=True)][1:]
    )


@runtime.uncompiled
def run_layer(
    layer: nn.Module, run: Run, is_last: bool, x: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns the output of a layer that takes no mask, and its mask. Both have the same rank."""
    axes = tuple([axis for axis in range(2, mask.ndim) if mask.shape[axis] != 1])
    if not axes or (is_rehearsing() and mask.all()):
        return _run_as_it_is(run, x, mask)
    check_eager(layer, mask)
    own = mask.reshape(len(mask), *[mask.shape[axis] for axis in axes])
    call = partial(_entry_for(layer, run, (axes, is_last)).run, positional=1)
    try:
        y, new = call({"x": x, "mask": own})
    except (RuntimeError, ValueError, IndexError) as error:
        if runtime.is_out_of_memory(error):
            raise
        if torch.equal(long_enough := _without_short_samples(layer, run, x, own, axes), own):
            raise
        y, new = call({"x": x, "mask": long_enough})
    if new is None or len(y) != len(x):
        return y, None
    for axis in range(2, y.ndim if y.ndim == mask.ndim else 0):  # the mask keeps its axes
        is_uniform = axis not in axes and bool((new == new.narrow(axis, 0, 1)).all())
        new = new.narrow(axis, 0, 1) if is_uniform else new
    return y, new
