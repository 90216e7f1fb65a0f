"""Masking torch's layers inside a model that the user did not write."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import check_values
from .._core.runtime import pytree, uncompiled
from .spans import beside
from .tags import BATCH, MOVED, Extent, Mark, Origin, Tag
from .tracker import Tracker, setting_up

Model = TypeVar("Model", bound=nn.Module)


def mask_model(model: Model, mask: str = "mask") -> Model:
    """Make a model's convolutions, padding, pools, norms and RNNs ignore the padding, in place.

    Each then gives every sample what it would give it alone, in functional calls too. Attention
    is left to the model. Parameters, state dict and class stay as they are, and without a mask
    the model runs as before. Where a tensor's mask cannot be told, the call raises an error.
    Check the result with `audit_padding`.

    Args:
        model: Any module. It runs in eager mode when it is given a mask, which an accelerator
            waits for once.
        mask: The argument of `forward` that holds the mask `[N, *]`. If there is none of that name,
            it is added as a keyword. The inputs' padded axes are those of the mask's lengths.

    Returns:
        The same model.

    Example:
        >>> from torch import nn
        >>> model = mask_model(nn.Sequential(nn.Conv1d(1, 1, 3), nn.GroupNorm(1, 1)))
        >>> x = torch.randn(2, 1, 9)
        >>> batched = model(x, mask=lengths_to_mask([9, 6]))
        >>> torch.allclose(batched[1:, :, :4], model(x[1:, :, :6]), atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if not isinstance(mask, str) or not mask.isidentifier():
        raise TypeError(
            f"mask must be the name of an argument, got {type(mask).__name__} {mask!r:.40}. "
            "The mask itself goes to the model's call."
        )
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(
        model, "_orig_mod"
    ):
        raise TypeError(f"Call mask_model before wrapping the model in {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"mask_model cannot see into the TorchScript module {name or 'that was given'}. "
                "Use the Python module that it was made of."
            )
    own = vars(model).get("forward")
    model.forward = MaskedForward(model, mask, own.inner if isinstance(own, MaskedForward) else own)
    return model


class MaskedForward:
    """Stands in for a model's `forward`. Pickles name this class."""

    def __init__(self, model: nn.Module, name: str, inner: Callable[..., Any] | None) -> None:
        self.model, self.name, self.inner = model, name, inner

    def _forward(self) -> Callable[..., Any]:
        return self.inner or type(self.model).forward.__get__(self.model)

    @property
    def __code__(self) -> Any:
        """torch.export reads it, also for a model that is given no mask."""
        return type(self.model).forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose the columns that they pass."""
        signature = inspect.signature(self._forward())
        if self.name in signature.parameters:
            return signature
        added = inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), added], key=lambda p: p.kind)
        return signature.replace(parameters=parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name not in kwargs and len(args) < 2:
            return self._forward()(*args, **kwargs)
        return self._call_with_mask(args, kwargs)

    @uncompiled
    def _call_with_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self._forward()
        parameters = inspect.signature(forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {number}" for number in range(len(names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        mask = given.get(self.name)
        if not any(p.name == self.name or p.kind == p.VAR_KEYWORD for p in parameters):
            kwargs = {name: value for name, value in kwargs.items() if name != self.name}
        if mask is None:
            return forward(*args, **kwargs)
        check_values(self.name, mask, min_rank=2)
        with setting_up(self.model, mask) as (tracker, on_host):
            ordered = {name: given[name] for name in names if name in given} | given
            given = _tag_inputs(tracker, ordered, self.name, on_host)
        args = tuple(given[name] for name in names[: len(args)])
        return tracker.run(forward, *args, **{name: given[name] for name in kwargs})


def _tag_inputs(
    tracker: Tracker, inputs: dict[str, Any], name: str, mask: Tensor
) -> dict[str, Any]:
    """Find each input's padded axes, and take NaN and infinity out of its padding."""
    sizes = [size for size in mask.shape[1:] if size != 1]
    extent = tracker.extents.of(mask.reshape(len(mask), *sizes))
    # With a second mask of this shape, as a decoder has, only the first input is surely ours.
    has_rival = any(
        other.endswith("mask")
        and other != name
        and getattr(value, "shape", None) == mask.shape
        and not torch.equal(value.cpu() != 0, mask)
        for other, value in inputs.items()
    )
    padded: list[Tensor] = []

    def tag(label: str, x: Tensor) -> Tensor:
        if x.is_nested or not (marks := _find_axes(x, mask, extent)):
            return x
        own = Tag(
            marks, origin=Origin.MASK if label.endswith("mask") or label == name else Origin.DATA
        )
        if len(marks) > 1 and own.origin == Origin.DATA:
            if has_rival and padded:
                own = Tag((marks[0], *(Mark(m.axis, m.size, MOVED) for m in marks[1:])))
            elif x.is_floating_point() and not marks[1].is_guess:
                x = x.where(beside(own.mask(x.shape, marks[1:]), x) | x.isfinite(), 0)
            padded.append(x)
        tracker.set_tag(x, own)
        return x

    tagged = {
        label: pytree.tree_map_only(Tensor, partial(tag, label), value)
        if isinstance(value, (Tensor, dict)) or type(value) in (list, tuple)
        else value
        for label, value in inputs.items()
    }
    if sizes and not padded and not mask.all():
        shapes = {label: list(x.shape) for label, x in inputs.items() if isinstance(x, Tensor)}
        raise ValueError(
            f"{name} of shape {list(mask.shape)} must be [N, *] for the padded axes of an input, "
            f"but none has them: {shapes}."
        )
    return tagged


def _find_axes(x: Tensor, mask: Tensor, extent: Extent) -> tuple[Mark, ...]:
    """The batch axis, and then the padded ones."""
    shape, (rows, *sizes) = list(x.shape), extent.mask.shape
    batch = 0 if shape[:1] == [rows] else 1 if shape[:2] == [*sizes, rows] else None
    if batch is None:
        return ()
    starts = [
        a for a in range(x.ndim) if sizes and shape[a : a + len(sizes)] == sizes and a != batch
    ]
    if len(starts) > 1 and mask.ndim > 2 and mask.ndim in (x.ndim, x.ndim - 1):
        first = next(axis for axis in range(1, mask.ndim) if mask.shape[axis] != 1)
        starts = [a for a in starts if a == first + x.ndim - mask.ndim] or starts  # as [N, C, *]
    return (
        Mark(batch, rows, BATCH),
        *(
            Mark(start + number, size, extent, number, is_guess=len(starts) > 1)
            for start in starts
            for number, size in enumerate(sizes)
        ),
    )
