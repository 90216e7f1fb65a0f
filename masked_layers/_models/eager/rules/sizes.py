"""Sizes and values that leave torch for Python."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..layout import ApartError, Samples, UnsureError, ValuesError
from ..registry import repeatable, rule
from ..sizes import asking

# These tell nothing of sizes or values, and change neither.
_PROPERTIES = """dtype device ndim layout requires_grad grad_fn grad is_leaf is_cpu is_cuda is_meta
    is_mps is_xpu is_nested is_sparse is_quantized is_mkldnn itemsize names output_nr _base
    _version"""
_METHODS = """dim ndimension is_floating_point is_complex is_contiguous is_neg is_conj is_inference
    element_size get_device data_ptr untyped_storage storage_offset register_hook retain_grad
    record_stream __hash__ __repr__ __format__"""
UNREVEALING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(torch.is_floating_point, torch.is_complex, torch.result_type),
}


def size_of(call: Call, x: Tensor, axis: int) -> Any:
    own, size = [f.holds for f in call.layout(x).factors if f.axis == axis], x.shape[axis]
    if len(own) == 1 and isinstance(own[0], Samples) and own[0].size == size:
        return call.batch_size(own[0])
    padded = [holds for holds in own if not isinstance(holds, Samples)]
    if not padded or not size:
        return size
    rest = size // math.prod(holds.size for holds in padded)
    each = [rest * math.prod(lengths) for lengths in zip(*(h.each for h in padded), strict=True)]
    return call.varying(size, each, padded[0], len(padded) < len(own))


@rule("Tensor.shape", lambda f, x: x.sum(2) / f(x)[2])
@rule("Tensor.size", lambda f, x: x.sum(2) / f(x, 2) ** 0.5)
@repeatable
def shape(call: Call, x: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return torch.Size([asking(size_of(call, x, axis)) for axis in range(x.ndim)])
    call.run()  # for its errors
    return asking(size_of(call, x, dim % x.ndim))


@rule("numel nelement", lambda f, x: x.contiguous().view(f(x)).view(x.shape))
def count(call: Call, x: Tensor) -> Any:
    sizes = [size_of(call, x, axis) for axis in range(x.ndim)]
    return asking(call.compute(lambda *own: math.prod(own), *sizes))


@rule("Tensor.__len__", lambda f, x: x * len(x.permute(2, 0, 1)))
def length(call: Call, x: Tensor) -> Any:
    if x.ndim and call.varies(size_of(call, x, 0)):
        raise ApartError("it takes the plain length of a padded axis")
    return call.run()


@rule("Tensor.stride", lambda f, x: x * f(x.contiguous())[1])
def stride(call: Call, x: Tensor, *_: Any) -> Any:
    raise ApartError("strides depend on the padded size")


def _with_own_maximum(convert: Any, x: Tensor) -> Tensor:
    return x * convert((x * 0 + 1).sum(2).long().max())


@rule("Tensor.item Tensor.tolist", _with_own_maximum)
def item(call: Call, x: Tensor) -> Any:
    layout = call.layout(x)
    if layout.padded():
        raise UnsureError("it hands padded values to Python")
    if layout.each is None or x.dtype == torch.bool or x.is_complex():
        return scalar(call, x)
    return asking(call.varying(call.run(), call.each(x)))


@rule("Tensor.__int__ Tensor.__float__ Tensor.__index__ Tensor.__bool__", _with_own_maximum)
def scalar(call: Call, x: Tensor) -> Any:
    value = call.run()
    if call.layout(x).each is None:
        return value
    each = call.each(x)
    answers = {type(value)(each[sample]) for sample in call.alive}
    if len(answers) > 1:
        raise ValuesError("its Python code reads a value that differs between the samples")
    return answers.pop() if answers else value


@rule("Tensor.numpy", lambda f, x: x.sum(2).detach() * torch.from_numpy(f(x.sum(2).detach())))
def numpy(call: Call, x: Tensor, **_: Any) -> Any:
    if call.layout(x).padded():
        raise UnsureError("it hands padded values to NumPy")
    return call.run()


@rule("equal allclose", lambda f, x: x * f(x, x))
@rule("Tensor.__contains__", lambda f, x: x * f(x, 1e9))
def compare(call: Call, *_: Any, **__: Any) -> Any:
    """By a question about its mask alone, a model decides whether it has to mask."""
    tensors = [x for x in call.args if isinstance(x, Tensor) and call.layout(x).factors]
    if all(call.layout(x).is_mask for x in tensors):
        return call.run()
    if len(answers := call.answers_apart()) > 1:
        raise ValuesError("its Python code asks a question that the samples answer differently")
    return answers.pop() if answers else call.run()
