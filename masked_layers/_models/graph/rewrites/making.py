"""New tensors, conversions and chance."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._core import tracing
from ...._core.dtypes import widest_float
from ...._core.symbols import SYMBOLIC
from ..registry import is_ragged, rewrite
from ..rules.pointwise import SCALARS
from ..traced import slot_of

aten = torch.ops.aten


def _is_float(number: Any) -> bool:
    return isinstance(number, (float, torch.SymFloat))


def scalar(number: Any, device: Any, dtype: Any = None) -> Tensor:
    """As wide as the Python number, unless there is a `dtype`."""
    if isinstance(number, Tensor):
        return number if dtype is None else number.to(dtype)
    device = device and torch.device(device)
    own = (
        widest_float(device)
        if _is_float(number)
        else torch.bool
        if isinstance(number, bool)
        else None
    )
    return torch.full((), number, dtype=dtype or own or torch.int64, device=device)


def with_scalar_tensors(op: tracing.Operator, arguments: dict[str, Any]) -> Tensor:
    """A pointwise call with a number that is another for each sample."""
    device = next((x.device for x in arguments.values() if isinstance(x, Tensor)), "cpu")
    numbers = [n for n in SCALARS if isinstance(arguments.get(n), (int, float, *SYMBOLIC))]
    arguments = arguments | {name: scalar(arguments[name], device) for name in numbers}
    if tracing.name_of(op) == "rsub":
        return arguments["other"] - arguments["self"] * arguments["alpha"]
    args, kwargs = tracing.unbound(op, arguments)
    return op.overloadpacket(*args, **kwargs)


def _factory(name: str, make: Any) -> None:
    def like(x: Tensor, size: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Tensor:
        return make(size, dtype=dtype or x.dtype, device=device or x.device)

    rewrite(f"new_{name}.default")(like)
    rewrite(f"{name}_like.default")(lambda x, *options: like(x, x.shape, *options))


def _filled(name: str, value: int) -> None:
    def make(size: Any, dtype: Any = None, _: Any = None, device: Any = None, *__: Any) -> Tensor:
        return torch.full(size, value, dtype=dtype or torch.get_default_dtype(), device=device)

    rewrite(f"{name}.default {name}.memory_format")(make)
    _factory(name, make)


for _name, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    _filled(_name, _value)
_factory("rand", torch.rand)
_factory("randn", torch.randn)
rewrite("empty_strided.default empty_permuted.default")(
    lambda size, _, dtype, __, device, *___: torch.zeros(size, dtype=dtype, device=device)
)
rewrite("new_empty_strided.default")(lambda x, size, _, dtype, *__: x.new_zeros(size, dtype=dtype))
rewrite("zero.default")(torch.zeros_like)


@rewrite("new_full.default")
def _new_full(x: Tensor, size: Any, value: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Any:
    return torch.full(size, value, dtype=dtype or x.dtype, device=device or x.device)


rewrite("full_like.default")(lambda x, *rest: _new_full(x, x.shape, *rest))


@rewrite("scalar_tensor.default")
def _scalar_tensor(value: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Tensor:
    return scalar(value, device, dtype or torch.get_default_dtype())


@rewrite("fill.Scalar fill.Tensor copy.default")
def _copy(x: Tensor, value: Any, *_: Any) -> Tensor:
    return scalar(value, x.device, x.dtype).to(x.device).expand(x.shape).clone()


@rewrite("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, scalar(value, x.device, x.dtype), x)


@rewrite("arange.start arange.start_step")
def _arange(start: Any, end: Any, *rest: Any) -> Any:
    step, dtype, _, device, _ = rest if len(rest) == 5 else (1, *rest)
    if not any(isinstance(number, SYMBOLIC) for number in (start, end, step)):
        return NotImplemented
    is_float = any(map(_is_float, (start, end, step)))
    steps = torch.arange(math.ceil((end - start) / step), device=device)
    y = steps.to(widest_float(steps.device)) if is_float else steps
    y = y if isinstance(step, int) and step == 1 else y * step
    y = y if isinstance(start, int) and start == 0 else y + start
    return y.to(dtype or (torch.get_default_dtype() if is_float else torch.int64))


@rewrite("arange.default")
def _arange_to(end: Any, *options: Any) -> Any:
    if not _is_float(end):
        return NotImplemented
    return torch.arange(0, end, dtype=options[0], device=options[2])


@rewrite("eye.default eye.m")
def _eye(rows: Any, *rest: Any) -> Any:
    columns, dtype, _, device, _ = rest if len(rest) == 5 else (rows, *rest)
    y = torch.arange(rows, device=device)[:, None] == torch.arange(columns, device=device)
    return y.to(dtype or torch.get_default_dtype())


@rewrite("one_hot")
def one_hot(x: Tensor, num_classes: Any) -> Any:
    if not is_ragged(num_classes) and num_classes < 0:
        num_classes = x.max().item() + 1
    steps = torch.arange(num_classes, device=x.device)
    known = steps.index_select(0, x.reshape(-1)).reshape(
        x.shape
    )  # or else it raises, as torch does
    return (known.unsqueeze(-1) == steps).long()


@rewrite("_conj")
def _conjugate(x: Tensor) -> Tensor:
    return aten._conj_physical(x)


rewrite("resolve_conj resolve_neg")(lambda x: x)
rewrite("is_nonzero")(lambda x: x.bool().item() if x.numel() == 1 else NotImplemented)
rewrite("_is_all_true")(lambda x: x.all())
rewrite("_is_any_true")(lambda x: x.any())
rewrite("equal")(lambda a, b: a.shape == b.shape and bool((a == b).all()))


@rewrite("lt.Scalar")
def _below(x: Tensor, limit: Any) -> Any:
    """LayerDrop asks whether a draw lies below its rate, also if that is 0."""
    is_never = slot_of(x).is_uniform_draw and not isinstance(limit, SYMBOLIC) and limit <= 0
    return torch.zeros_like(x, dtype=torch.bool) if is_never else NotImplemented


@rewrite("dropout")
def _dropout(x: Tensor, rate: float, is_training: bool) -> Any:
    return NotImplemented if is_training and rate else x


@rewrite("native_dropout.default")
def _native_dropout(x: Tensor, rate: float, is_training: bool | None) -> Any:
    scales = torch.dropout(torch.ones_like(x), rate, is_training is not False)
    return x * scales, scales > 0


@rewrite("bernoulli.p")
def _bernoulli(x: Tensor, chance: float, generator: Any) -> Tensor:
    return torch.full_like(x, chance, dtype=torch.float).bernoulli(generator=generator).to(x.dtype)


@rewrite("uniform.default")
def _uniform(x: Tensor, low: float, high: float, generator: Any) -> Any:
    return NotImplemented if generator else torch.rand_like(x) * (high - low) + low


@rewrite("randint.default")
def _randint(high: Any, size: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Tensor:
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64
    return torch.randint(0, high, size, dtype=dtype, device=device)


@rewrite("randint.low")
def _randint_from(low: Any, high: Any, size: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Any:
    if not is_ragged(low, high):
        return NotImplemented
    y = (torch.rand(size, dtype=widest_float(device), device=device) * (high - low)).floor() + low
    return y.to(dtype if isinstance(dtype, torch.dtype) else torch.int64)


@rewrite("randperm.default")
def _randperm(count: Any, dtype: Any, _: Any, device: Any, *__: Any) -> Tensor:
    order = torch.rand([count], dtype=widest_float(device), device=device).argsort()
    return order.to(dtype) if isinstance(dtype, torch.dtype) else order
