"""Functions that give a tensor other axes, and leave its entries as they are."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call, axes_of, from_right, listed
from ..layout import ApartError, Factor, Layout, Lengths, MixingError, Samples, UnsureError
from ..registry import repeatable, rule, taking_sizes
from ..sizes import plain
from .sizes import size_of


def _reshaped(call: Call, x: Tensor, shape: torch.Size) -> Layout:
    """A factor is wherever its step through the flattened tensor is."""
    layout, factors = call.layout(x), []
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis, holds, inner in layout.factors if x.numel() else ():
        step = inner * math.prod(x.shape[axis + 1 :])
        reach = step * holds.size
        fitting = [
            a for a, own in enumerate(steps) if not step % own and not own * shape[a] % reach
        ]
        if fitting:
            factors.append(Factor(fitting[0], holds, step // steps[fitting[0]]))
            continue
        # A padded axis that is cut into groups: the number of groups is the padded axis now.
        outer = next(a for a, own in enumerate(steps) if own < reach)
        group, rest = divmod(steps[outer], step)
        if isinstance(holds, Samples):
            raise MixingError("it cuts the batch axis into parts", loses=True)
        if rest or not group or holds.size % group or steps[outer] * shape[outer] % reach:
            raise ApartError("it cuts across a padded axis", loses=True)
        if any(length % group for length in holds.each):
            raise ApartError(f"it cuts a padded axis into groups of {group}", loses=True)
        each = [length // group for length in holds.each]
        factors.append(Factor(outer, holds.resized(each, holds.size // group, stride=group)))
    whole = [_with_inner_axes(factor, factors, shape) for factor in factors]
    return Layout(tuple(whole), is_pooled=layout.is_pooled)


def _with_inner_axes(factor: Factor, all_factors: list[Factor], shape: torch.Size) -> Factor:
    """A padded axis that has swallowed plain ones after it is simply a longer padded axis."""
    axis, holds, inner = factor
    is_single = sum(other.axis == axis for other in all_factors) == 1
    if inner > 1 and is_single and isinstance(holds, Lengths) and holds.size * inner == shape[axis]:
        return Factor(
            axis, holds.resized([n * inner for n in holds.each], shape[axis], scale=inner)
        )
    return factor


def _check_sizes(call: Call, y: Tensor, sizes: list[Any]) -> None:
    """Each sample must have asked for the shape that it has got."""
    for axis, asked in enumerate(sizes):
        got = size_of(call, y, axis)
        if plain(asked) == -1 or getattr(got, "spans_batch", False):
            continue
        if call.varies(asked) and not getattr(asked, "spans_batch", False):
            own, wanted = call.each(got), call.each(asked)
            if any(own[i] != wanted[i] and own[i] for i in call.alive):
                raise ApartError("each sample's entries would have to move", loses=True)
        elif call.varies(got) and not call.varies(asked):
            raise ApartError("it gives a padded axis a size that no shape gave it", loses=True)


@rule(
    "Tensor.view Tensor.reshape",
    lambda f, x: f(x.contiguous(), -1, x.shape[2]).mean(1).view(-1, 4),
    moves=True,
)
@rule("torch.reshape", lambda f, x: f(x.mT, (len(x), -1)).cumsum(1), moves=True)
@taking_sizes
@repeatable
def reshape(call: Call, x: Tensor, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    y, asked = call.run(), listed(sizes or [shape or size or ()])
    if asked and isinstance(asked[0], torch.dtype):
        if y.shape != x.shape:
            raise UnsureError("it reads the bytes as a dtype of another size", loses=True)
        return call.give(y, call.layout(x))
    _check_sizes(call, call.give(y, _reshaped(call, x, y.shape)), asked)
    return y


@rule("Tensor.view_as Tensor.reshape_as", lambda f, x: f(x.flatten(1), x), moves=True)
def reshape_as(call: Call, x: Tensor, other: Tensor) -> Any:
    y = call.give(call.run(), _reshaped(call, x, other.shape))
    _check_sizes(call, y, [size_of(call, other, axis) for axis in range(other.ndim)])
    return y


@rule("unflatten", lambda f, x: f(x.flatten(1), 1, (4, x.shape[2])), moves=True)
@taking_sizes
@repeatable
def unflatten(call: Call, x: Tensor, dim: int, sizes: Any) -> Any:
    y = call.run()
    _check_sizes(call, call.give(y, _reshaped(call, x, y.shape)), [-1] * (dim % x.ndim) + [*sizes])
    return y


@rule("flatten", lambda f, x: f(x, 1).mean(1), moves=True)
@rule("ravel", lambda f, x: f(x).view(x.shape), moves=True)
@rule("unsqueeze", lambda f, x: f(x, 1).mean(3), moves=True)
@rule("squeeze", lambda f, x: f(x[:, :1], 1).mean(1), moves=True)
@rule("torch.atleast_1d torch.atleast_2d torch.atleast_3d", lambda f, x: f(x), moves=True)
@repeatable
def regroup(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    y = call.run()
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        raise UnsureError("its rule does not cover these arguments")
    return y if y is x else call.give(y, _reshaped(call, x, y.shape))


@rule("transpose swapaxes swapdims movedim moveaxis", lambda f, x: f(x, 1, 2).mean(1))
@rule("permute", lambda f, x: f(x, (0, 2, 1)).mean(1))
@rule("Tensor.mT Tensor.mH adjoint", lambda f, x: f(x).mean(1))
@rule("t Tensor.T Tensor.H", lambda f, x: f(x[:, 0]).mean(0))
@repeatable
def permute(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    # The same call on a tensor whose sizes number its axes.
    order = call.run(torch.empty(tuple(range(x.ndim)), device="meta")).shape
    layout = call.layout(x)
    moved = layout.moved([order.index(axis) for axis in range(x.ndim)], x.ndim)
    return call.give(call.run(), moved)


@rule("Tensor.unsqueeze_ Tensor.squeeze_", lambda f, x: f(x[:, None] * 1, 1).mean(-1))
@rule("Tensor.transpose_", lambda f, x: f(x * 1, 1, 2).mean(1))
def in_place(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    twin = call.follow(getattr(Tensor, call.name[:-1]), (x, *args), kwargs)
    return call.give(call.run(), call.layout(twin))


@rule("Tensor.expand", lambda f, x: f(x.mean(2, True), -1, -1, x.shape[2]).sum(2))
@rule("broadcast_to", lambda f, x: f(x.mean(2, True), x.shape).sum(2))
@taking_sizes
@repeatable
def expand(call: Call, x: Tensor, *sizes: Any, size: Any = None) -> Any:
    y, asked = call.run(), listed(sizes or [size])
    extra = y.ndim - x.ndim
    layout = call.layout(x).moved(range(extra, y.ndim), y.ndim)
    for axis, own in enumerate(asked):
        if plain(own) == -1:
            continue
        if axis < extra or x.shape[axis - extra] == 1:
            if y.shape[axis] > 1:
                layout = layout.replaced(axis, call.axis_of_size(own))
        elif call.varies(own) and not layout.padded([axis]) and x.stride(axis - extra):
            raise ApartError("it expands an axis that is not padded to a padded size")
        elif not any(factor.axis == axis for factor in layout.factors):
            layout = layout.replaced(axis, call.axis_of_size(own))
    if call.layout(x).each is not None:
        raise ApartError("it spreads a scalar of the whole batch")
    return call.give(y, layout)


@rule("Tensor.expand_as", lambda f, x: f(x.mean(2, True), x).sum(2))
def expand_as(call: Call, x: Tensor, other: Tensor) -> Any:
    if call.layout(x).each is not None:
        raise ApartError("it spreads a scalar of the whole batch")
    layout = call.meet([(t, from_right(t)) for t in (x, other)], from_right(other))
    own = call.layout(x).moved(range(other.ndim - x.ndim, other.ndim), other.ndim)
    return call.give(call.run(), layout._replace(present=own.present))


@rule("Tensor.repeat", lambda f, x: f(x.mean(2, True), 1, 2, x.shape[2]).sum(2), moves=True)
@rule("tile", lambda f, x: f(x, (2, 1)).mean(2), moves=True)
@taking_sizes
def repeat(call: Call, x: Tensor, *sizes: Any, dims: Any = None) -> Any:
    y, asked = call.run(), listed(sizes or [dims])
    extra = y.ndim - x.ndim
    layout = call.layout(x).moved(range(extra, y.ndim), y.ndim)._replace(present=None)
    for axis, times in enumerate(asked, y.ndim - len(asked)):
        if y.shape[axis] == times and (holds := call.axis_of_size(times)):
            layout = layout.replaced(axis, holds)
        elif call.varies(times) or (times > 1 and layout.padded([axis])):
            raise ApartError("it repeats a padded axis", loses=True)
    return call.give(y, layout)


@rule("repeat_interleave", lambda f, x: f(x, 2, 2).mean(2), moves=True)
@taking_sizes
def repeat_interleave(call: Call, x: Tensor, repeats: Any, dim: Any = None, **_: Any) -> Any:
    layout = call.layout(x)
    if dim is None or (isinstance(repeats, Tensor) and repeats.numel() > 1):
        if dim is None or any(f.axis == dim % x.ndim for f in layout.factors):
            raise UnsureError("the lengths that it gives depend on the data", loses=True)
        if call.layout(repeats).factors:
            raise UnsureError("the lengths that it gives depend on the data", loses=True)
        return call.give(call.run(), layout)
    (axis,), y = axes_of(dim, x.ndim), call.run()
    if x.shape[axis] == 1 and not layout.padded([axis]):
        return call.give(y, layout.replaced(axis, call.axis_of_size(repeats)))
    if call.varies(repeats):
        raise ApartError("it repeats each entry by a padded size", loses=True)
    grown = [
        f._replace(inner=f.inner * int(repeats)) if f.axis == axis else f for f in layout.factors
    ]
    return call.give(y, Layout(tuple(_with_inner_axes(f, grown, y.shape) for f in grown)))


@rule("view_as_real", lambda f, x: f(torch.complex(x, x)).mean(2))
@rule("F.one_hot", lambda f, x: f((x > 0).long(), 2).sum(2))
@taking_sizes
def append_an_axis(call: Call, x: Tensor, num_classes: int = -1) -> Any:
    if call.name == "one_hot" and (num_classes == -1):
        raise MixingError("its number of classes depends on the whole batch")
    layout = call.layout(x).moved(range(x.ndim), x.ndim + 1)
    return call.give(call.run(), layout.replaced(x.ndim, call.axis_of_size(num_classes)))


@rule("view_as_complex", lambda f, x: f(torch.stack([x, x], 3)).abs().mean(2))
def drop_an_axis(call: Call, x: Tensor) -> Any:
    call.mixes(x, [x.ndim - 1])
    return call.give(call.run(), call.layout(x).moved([*range(x.ndim - 1), None], x.ndim - 1))


@rule("pixel_shuffle", lambda f, x: f(x[..., None], 2).mean(2))
def pixel_shuffle(call: Call, x: Tensor, upscale_factor: int) -> Any:
    layout, y = call.layout(x), call.run()
    call.mixes(x, [x.ndim - 3])
    if layout.present is not None:
        raise UnsureError("it has holes", loses=True)
    for axis in (x.ndim - 2, x.ndim - 1):
        if (old := layout.lengths(axis, x.shape)) is not None:
            each = [length * upscale_factor for length in old.each]
            layout = layout.replaced(axis, old.resized(each, y.shape[axis], scale=upscale_factor))
    return call.give(y, layout)
