"""torch functions whose Python side would fix a length, or hide something from the recorder."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...._core.dtypes import widest_float
from ...._core.runtime import pad_packed, pytree
from ...._core.symbols import SYMBOLIC
from ...._core.tracing import name_of, overloads, paused
from ...._functional.normalization import batch_norm_of, normalise_batch
from ...sliding.windows import per_axis
from ...trust.norms import batch_norm, uses_the_batch
from ...trust.ranks import is_collective
from ...trust.rehearsal import RECURRENT
from ...trust.stand_ins import StandIns
from ..registry import is_ragged
from ..rewrites.making import one_hot, scalar
from ..rewrites.moving import unfold
from ..trace import BATCH, Boxed, Source
from ..traced import Traced, real_of
from .collectives import record_collective
from .gradients import gradient
from .recorder import Recorder


def _tensor(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    if dtype is None:
        has_floats = any(isinstance(n, (float, torch.SymFloat)) for n in pytree.tree_leaves(data))
        dtype = torch.get_default_dtype() if has_floats else torch.int64
    if isinstance(data, (list, tuple)):
        return torch.stack([_tensor(part, dtype, device) for part in data])
    return scalar(data, device, dtype)


def _linspace(
    start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    """As torch rounds it: from both ends, in steps of the result's own precision."""
    dtype, places = dtype or torch.get_default_dtype(), torch.arange(steps, device=device)
    widest = widest_float(places.device)
    work = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else widest
    first, last = (scalar(own, places.device, dtype).to(work) for own in (start, end))
    step = ((last - first) / scalar(torch.sym_max(steps - 1, 1), places.device, work)).to(widest)
    is_early = (places < steps // 2) | (places == 0)
    return torch.where(is_early, first + step * places, last - step * (steps - 1 - places)).to(
        dtype
    )


def _cosines(terms: Sequence[float], size: Any, periodic: bool = True, **options: Any) -> Tensor:
    angles = torch.arange(size, device=options.get("device"))
    angles = angles.to(widest_float(angles.device)) * (2 * math.pi)
    angles = angles / torch.sym_max(size - 1 + periodic, 1)
    y: Any = sum(term * (angles * number).cos() for number, term in enumerate(terms))
    y = y.where(scalar(size, y.device) > 1, 1)
    return y.to(options.get("dtype") or torch.get_default_dtype())


def _pool(
    rank: int,
    reduce: Any,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    """With a window as long as the sample."""
    padding = per_axis(rest[0] if rest else options.get("padding", 0), rank)
    pairs = list(zip(per_axis(kernel_size, rank), x.shape[-rank:], strict=True))
    if any(padding) or options.get("return_indices") or options.get("divisor_override"):
        return NotImplemented
    if any(n != 1 for n in per_axis(options.get("dilation", 1), rank)) or len(rest) > 1:
        return NotImplemented
    return reduce(x, 1) if all(kernel == size for kernel, size in pairs) else NotImplemented


def _padded_again(data: Tensor, counts: Tensor, first: bool, value: Any, total: Any) -> Any:
    x, lengths = overloads("_pad_packed_sequence")[0](data, counts, False, value, 0)
    x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, total - x.shape[0]], value=value)
    return x.transpose(0, 1) if first else x, lengths


def _is_by_sizes(part: Any) -> bool:
    ends = (part.start, part.stop) if type(part) is slice and part.step is None else ()
    return is_ragged(*ends) and not any(isinstance(end, Tensor) for end in ends)


def _selected(x: Tensor, key: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """torch would make plain numbers of the sizes that serve as indices."""
    items = list(key) if isinstance(key, tuple) else [key]
    spans = [
        own.ndim
        if getattr(own, "dtype", None) == torch.bool
        else int(own is not None and own is not ... and not isinstance(own, bool))
        for own in items
    ]
    axis, rest = 0, []
    for own, span in zip(
        items,
        [x.ndim - sum(spans) if own is ... else n for own, n in zip(items, spans, strict=True)],
        strict=True,
    ):
        if isinstance(own, torch.SymInt):
            x = x.select(axis, own)
            continue
        if _is_by_sizes(own):  # torch 2.6 would ask whether it is the whole axis
            x, own = torch.ops.aten.slice.Tensor(x, axis, own.start, own.stop), slice(None)
        is_list = isinstance(own, list) and is_ragged(*pytree.tree_leaves(own))
        rest.append(_tensor(own, device=x.device) if is_list else own)
        axis += span
    return x, tuple(rest)


def _get_item(x: Tensor, key: Any) -> Tensor:
    return operator.getitem(*_selected(x, key))


def _set_item(x: Tensor, key: Any, value: Any) -> None:
    value = scalar(value, x.device, x.dtype) if isinstance(value, SYMBOLIC) else value
    operator.setitem(*_selected(x, key), value)  # type: ignore[call-overload]


def _uniform_between(x: Tensor, low: Any = 0, high: Any = 1, **options: Any) -> Tensor:
    """torch would read bounds that are tensors, as those of NEFTune are."""
    return x.uniform_(**options).mul_(high - low).add_(low)


def _is_one_value_for_each(x: Tensor, key: Any, value: Any) -> bool:
    is_mask = isinstance(key, Tensor) and key.dtype == torch.bool and key.ndim > 0
    return is_mask and isinstance(value, Tensor) and value.ndim == x.ndim - key.ndim + 1


_WITH_SIZES: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    Tensor.new_tensor: lambda x, data, dtype=None, device=None, **_: _tensor(
        data, dtype or x.dtype, device or x.device
    ),
    F.one_hot: one_hot,
    torch.linspace: _linspace,
    torch.hann_window: partial(_cosines, (0.5, -0.5)),
    torch.blackman_window: partial(_cosines, (0.42, -0.5, 0.08)),
    torch.hamming_window: lambda size, periodic=True, alpha=0.54, beta=0.46, **options: _cosines(
        (alpha, -beta), size, periodic, **options
    ),
    Tensor.unfold: lambda x, dimension, size, step: unfold(x, dimension, size, step).clone(),
    pad_packed: _padded_again,
}
for _rank in (1, 2, 3):
    for _kind in ("avg", "max"):
        _reduce = getattr(F, f"adaptive_{_kind}_pool{_rank}d")
        _WITH_SIZES[getattr(F, f"{_kind}_pool{_rank}d")] = partial(_pool, _rank, _reduce)

_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_UNFOLLOWED = {
    Tensor.register_hook: "it registers a hook on a tensor",
    Tensor.retain_grad: "it retains the gradient of a tensor",
    Tensor.backward: "it takes a gradient",
    Tensor.data.__set__: "it sets the data of a tensor",  # type: ignore[attr-defined]
}


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder, stand_ins: StandIns) -> None:
        super().__init__()
        self._recorder, self._stand_ins = recorder, stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._stand_ins:
            args, kwargs = self._stand_ins.swapped((args, kwargs))
        if func is batch_norm_of:
            with self:
                return self._batch_norm_of(*args)
        if is_collective(func):
            return record_collective(self._recorder, func, args, kwargs)
        if func is Tensor.uniform_ and any(isinstance(end, Tensor) for end in args[1:]):
            return _uniform_between(*args, **kwargs)
        if func in _UNFOLLOWED:
            raise self._recorder.refuse(_UNFOLLOWED[func])
        if func is torch.autograd.grad:
            return gradient(self._recorder, *args, **kwargs)
        if func is Tensor.__int__:
            self._recorder.note_conversion(sys._getframe(1))
            return int(args[0].long().item())
        if func in _READERS:
            return self._read(func, self._recorder.traced(args[0]), args[1:], kwargs)
        if func == Tensor.requires_grad.__get__ and isinstance(args[0], Traced):  # type: ignore[attr-defined]
            return self._recorder.traced(args[0]).cell.slot.needs_grad
        if func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            x = self._ask_for_gradient(*args, **kwargs)
            return x if func is Tensor.requires_grad_ else None  # or torch would never free it
        given = pytree.tree_leaves((args, kwargs)) if func in _WITH_SIZES else ()
        if func is torch.tensor and args and isinstance(args[0], Traced):  # it stands for an array
            return args[0].detach().to(kwargs.get("device"), kwargs.get("dtype"), copy=True)
        if func in _FROM_LISTS:
            data = args[func is Tensor.new_tensor :] or [kwargs.get("data")]
            held = [] if isinstance(data[0], Tensor) else pytree.tree_leaves(data[0])
            if any(isinstance(x, Tensor) for x in held):  # which C++ would read, unseen
                raise self._recorder.refuse("its Python code reads the values of a tensor")
        if func is Tensor.__setitem__ and _is_one_value_for_each(*args):
            args[0].index_put_((args[1],), args[2])  # torch would ask whether there is just one
            return None
        has_sizes = any(isinstance(own, SYMBOLIC) or _is_by_sizes(own) for own in given)
        if has_sizes and (result := _WITH_SIZES[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func in RECURRENT and torch.is_autocast_enabled(args[0].device.type):
            args = self._autocast(func, args)
        return (batch_norm if func is F.batch_norm else func)(*args, **kwargs)

    def _batch_norm_of(self, layer: Any, x: Tensor, mask: Tensor, is_synced: bool) -> Tensor:
        """Our own batch norm is torch's where its mask includes all of the sample."""
        recorder, own = self._recorder, self._recorder.traced(mask).cell.slot
        if not uses_the_batch(layer):
            return normalise_batch(layer, x, mask, is_synced)
        if own.formula is not True and own.present is None and not mask.all():
            raise recorder.refuse("its batch norm has a mask of its own")
        is_tracking = layer.training and layer.track_running_stats
        mean, variance = (layer.running_mean, layer.running_var) if is_tracking else (None, None)
        if is_tracking:
            layer.num_batches_tracked.add_(1)
        options = True, layer.momentum or 0.0, layer.eps, False
        y = torch.batch_norm(x, layer.weight, layer.bias, mean, variance, *options)
        step = next(
            own for own in reversed(recorder.trace.steps) if name_of(own.op) == "batch_norm"
        )
        if is_synced and layer.training:
            step.arguments["ranks"] = Boxed(layer.process_group)
        if is_tracking and layer.momentum is None:
            step.arguments["counter"] = recorder.traced(layer.num_batches_tracked).cell.slot
        return y

    def _ask_for_gradient(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        """As a model does to its embeddings, so that checkpointing has an input to follow."""
        cell = self._recorder.traced(x).cell
        if cell.root().is_held or (cell.slot.needs_grad and not requires_grad):
            raise self._recorder.refuse("it turns a tensor's gradient on or off")
        cell.slot.needs_grad |= requires_grad and self._recorder.trace.has_grad
        return x

    def _autocast(self, func: Any, args: Any) -> Any:
        """Autocast acts on an RNN's inner calls, which a graph does not have."""
        with paused(), torch.no_grad():
            dtype = func(*pytree.tree_map(real_of, args))[0].dtype
        return pytree.tree_map_only(
            Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args
        )

    def _read(self, func: Any, x: Traced, args: Any, kwargs: Any) -> Any:
        is_padded = any(size.symbols != {BATCH} for size in x.cell.slot.ragged_sizes())
        if func is Tensor.tolist and not is_padded:
            return [self._read(func, row, (), {}) for row in x.unbind()] if x.ndim else x.item()  # type: ignore[arg-type]
        if x.cell.slot.source > Source.CONSTANT:
            raise self._recorder.refuse("its Python code reads the values of a tensor")
        with paused():
            return func(x.cell.real.clone(), *args, **kwargs)
