"""New tensors whose sizes come from a padded tensor's shape."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._core.runtime import pytree
from ..call import Call, listed
from ..layout import PLAIN, ApartError, Factor, Layout, MixingError
from ..registry import rule, taking_sizes
from ..sizes import plain


def layout_of_sizes(call: Call, sizes: list[Any]) -> Layout:
    held = [call.axis_of_size(size) for size in sizes]
    return Layout(tuple(Factor(axis, holds) for axis, holds in enumerate(held) if holds))


@rule("torch.zeros torch.ones", lambda f, x: f(x.shape).sum(2))
@rule("torch.empty torch.rand torch.randn", lambda f, x: (f(x.shape).isnan() | True).sum(2))
@taking_sizes
def of_sizes(call: Call, *sizes: Any, size: Any = None, **_: Any) -> Any:
    return call.give(call.run(), layout_of_sizes(call, listed(sizes or [size])))


@rule("Tensor.new_zeros Tensor.new_ones", lambda f, x: f(x, len(x), x.shape[2]).cumsum(1))
@rule("Tensor.new_empty Tensor.new", lambda f, x: f(x, x.shape).fill_(1).sum(2))
@taking_sizes
def like_a_tensor(call: Call, x: Tensor, *sizes: Any, **options: Any) -> Any:
    if call.name == "new" and sizes and type(sizes[0]) in (list, tuple):  # values, and no shape
        return of_values(call, sizes[0])
    return of_sizes(call, *sizes, **options) if sizes or "size" in options else call.run()


@rule("torch.full", lambda f, x: f(x.shape, 2.0).sum(2))
@taking_sizes
def full(call: Call, size: Any, fill_value: Any, **_: Any) -> Any:
    if call.varies(fill_value):
        raise ApartError("it fills a tensor with a size")
    return of_sizes(call, size)


@rule("Tensor.new_full", lambda f, x: f(x, x.shape, 2.0).sum(2))
@taking_sizes
def full_like_a_tensor(call: Call, x: Tensor, size: Any, fill_value: Any, **_: Any) -> Any:
    return full(call, size, fill_value)


@rule("torch.tensor torch.scalar_tensor", lambda f, x: x / f(x.shape[2]))
@taking_sizes
def of_values(call: Call, data: Any, **_: Any) -> Any:
    if isinstance(data, Tensor):
        return call.give(call.run(), call.layout(data))
    if call.varies(data):
        result = call.run(plain(data))
        return call.give(result, Layout(is_pooled=True, each=result.new_tensor(call.each(data))))
    if any(map(call.varies, pytree.tree_leaves(data))):
        raise ApartError("it makes a tensor of sizes")
    return call.run()


@rule("Tensor.new_tensor", lambda f, x: x / f(x, x.shape[2]))
@taking_sizes
def of_values_like_a_tensor(call: Call, x: Tensor, data: Any, **_: Any) -> Any:
    if call.varies(data) or (isinstance(data, (list, tuple)) and any(map(call.varies, data))):
        raise ApartError("it makes a tensor of sizes")
    return call.give(call.run(), call.layout(data))


@rule("torch.arange", lambda f, x: x * f(2, x.shape[2] + 2) + f(x.shape[2]))
@taking_sizes
def arange(call: Call, *bounds: Any, **options: Any) -> Any:
    given = dict(
        zip(
            ("end",) if len(bounds) == 1 and "end" not in options else ("start", "end", "step"),
            bounds,
            strict=False,
        )
    )
    start, end, step = (
        (given | options).get(*pair) for pair in (("start", 0), ("end",), ("step", 1))
    )
    if call.varies(start) or call.varies(step):
        raise ApartError("it counts from a padded size")
    if any(call.layout(bound).is_pooled and not call.varies(bound) for bound in bounds):
        raise MixingError("it counts up to a statistic of the whole batch")
    result = call.run()
    if not call.varies(end):
        holds = call.axis_of_size(end) if start == 0 and step == 1 else None
        return call.give(result, Layout((Factor(0, holds),)) if holds else PLAIN)
    each = [math.ceil((own - start) / step) for own in call.each(end)]
    lengths = call.new_lengths(each, len(result), getattr(end, "source", None))
    return call.give(result, Layout((Factor(0, lengths),)))


@rule("torch.eye", lambda f, x: x @ f(x.shape[2]).to(x))
@taking_sizes
def eye(call: Call, n: Any, m: Any = None, **_: Any) -> Any:
    return of_sizes(call, n, n if m is None else m)


@rule("torch.linspace torch.logspace", lambda f, x: x * f(0, 1, x.shape[2]))
@rule("torch.hann_window torch.hamming_window", lambda f, x: x * f(x.shape[2]))
def stretched(call: Call, *_: Any, **__: Any) -> Any:
    """Each value depends on the size, so the tracker has the samples run apart."""
    return call.run()


@rule("torch.meshgrid", lambda f, x: x @ f(*[torch.arange(x.shape[2])] * 2, indexing="ij")[0].to(x))
def meshgrid(call: Call, *tensors: Any, indexing: str | None = None) -> Any:
    lines = listed(tensors)
    places = [1, 0, *range(2, len(lines))] if indexing == "xy" and lines[1:] else range(len(lines))
    pairs = zip(lines, places, strict=True)
    factors = [f._replace(axis=place) for x, place in pairs for f in call.layout(x).factors]
    return call.give(call.run(), Layout(tuple(factors)))
