"""Functions that treat each entry by itself."""

from typing import Any

import torch
from torch import Tensor

from ...._core.runtime import base_of
from ...._core.transfers import send
from ..call import Call, fill, from_right
from ..layout import Layout, MixingError, UnsureError
from ..registry import repeatable, rule, taking_sizes
from ..sizes import plain


def _with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


_UNARY = """abs absolute neg negative positive sign sgn signbit sin cos tan sinh cosh tanh asinh
    arcsinh atan arctan erf erfc expm1 sigmoid square ceil floor round trunc fix frac sinc deg2rad
    rad2deg isnan isinf isfinite isneginf isposinf isreal nan_to_num logical_not relu relu6 elu selu
    celu gelu silu mish softplus softsign tanhshrink hardswish hardsigmoid hardtanh hardshrink
    softshrink leaky_relu logsigmoid conj conj_physical resolve_conj resolve_neg clone detach i0
    special.expit special.erf special.erfc special.expm1 special.sinc special.ndtr special.i0"""
# At a padded 0 these give an infinity, or their gradients do, and 0 times that is NaN.
_STEEP = """sqrt rsqrt log log2 log10 log1p reciprocal exp exp2 asin acos arcsin arccos atanh
    arctanh logit erfinv lgamma digamma angle special.gammaln special.digamma special.logit
    special.log1p special.erfinv special.entr special.exp2"""
_BINARY = """add sub subtract mul multiply maximum minimum fmax fmin eq ne lt le gt ge not_equal
    less less_equal greater greater_equal logical_and logical_or logical_xor isclose copysign
    logaddexp logaddexp2 heaviside rsub clamp clip clamp_min clamp_max
    complex polar __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
_STEEP_BINARY = """div divide true_divide pow float_power atan2 arctan2 hypot xlogy special.xlogy
    __truediv__ __rtruediv__ __itruediv__ __div__ __rdiv__ __idiv__ __pow__ __rpow__ __ipow__
    remainder fmod floor_divide __mod__ __rmod__ __imod__ __floordiv__ __rfloordiv__
    __ifloordiv__"""
_BITWISE = """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __and__
    __or__ __xor__ __rand__ __ror__ __rxor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__"""
_ON_FORM = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "transpose_"}
_LARGEST_EXPONENT = 5  # the square of its exp fits float16


def _operands(call: Call) -> list[Any]:
    return [*call.args, *call.kwargs.values()]


def _unary(f: Any, x: Tensor) -> Tensor:
    return f(x.detach().clone() if f.__name__.endswith("_") else x)


def _binary(f: Any, x: Tensor) -> Tensor:
    return f(x.detach().exp(), x.detach().mean(2, True).exp())


@rule(_with_in_place(_UNARY), _unary)
@rule(_with_in_place(_BINARY), _binary)
@rule(_with_in_place(_BITWISE), lambda f, x: f((x > 0).long(), (x.mean(2, True) > 0).long()))
@rule(_with_in_place("bitwise_not") + " __invert__", lambda f, x: f(x > 0))
@rule("Tensor.__neg__ Tensor.__abs__ Tensor.__pos__", _unary)
@rule("where Tensor.where", lambda f, x: f(x > 0, x > 1, x.mean(2, True) > 0))
@rule(_with_in_place("masked_fill"), lambda f, x: f(x.clone(), x > 0, x.shape[2]))
@rule(_with_in_place("lerp addcmul"), lambda f, x: f(x.clone(), x.mean(2, True), x.sin()))
@rule(_with_in_place("threshold"), lambda f, x: f(x.clone(), 0.5, 2.0))
@rule("Tensor.copy_", lambda f, x: f(torch.zeros_like(x), x.mean(2, True)))
@rule("Tensor.fill_", lambda f, x: f(x.clone(), x.shape[2]))
@taking_sizes
@repeatable
def pointwise(call: Call, *_: Any, is_steep: bool = False, **__: Any) -> Any:
    operands = _operands(call)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if call.name == "where" and len(operands) == 1:
        raise UnsureError("the positions that it lists include the padding's", loses=True)
    if any(call.varies(operand) for operand in operands):
        if not any(x.ndim for x in tensors):
            return _of_scalars(call, operands)
        tensors = [x for x in tensors if not call.varies(x)]
    labels = range(-max([x.ndim for x in tensors], default=0), 0)
    layout = call.meet([(x, from_right(x)) for x in tensors], labels)
    check_writable(call, layout)
    if any(call.varies(operand) for operand in operands):
        return call.give(_with_own_numbers(call, operands, tensors, layout), layout)
    if is_steep and layout.padded() and (layout.batch() or call.count == 1):
        return call.give(_on_harmless_padding(call, operands), layout)
    return call.give(call.run(), layout)


@rule(_with_in_place(_STEEP), lambda f, x: _unary(f, (x * x + 0.1).clamp_max(0.9)).nan_to_num())
@rule(_with_in_place("acosh arccosh"), lambda f, x: _unary(f, x * x + 2))
@rule(_with_in_place(_STEEP_BINARY), _binary)
@rule(_with_in_place("addcdiv"), lambda f, x: f(x.clone(), x.mean(2, True), x.exp()))
@taking_sizes
def steep(call: Call, *_: Any, **__: Any) -> Any:
    """What is not finite in the padding would reach the gradient of any later parameter."""
    is_training = call.is_training or torch.is_grad_enabled()
    return pointwise(call, is_steep=is_training and not _is_gentle(call))


def _is_gentle(call: Call) -> bool:
    """Whether it divides by a plain number, or takes a whole power."""
    if len(call.args) != 2 or type(number := call.args[1]) not in (int, float):
        return False
    if call.name.startswith("__r"):
        return False
    return number >= 1 and number % 1 == 0 if "pow" in call.name else "div" in call.name


def is_in_place(call: Call) -> bool:
    name = call.name
    if name.endswith("__"):
        return name.startswith("__i") and name not in ("__invert__", "__int__", "__index__")
    return name.endswith("_") or call.kwargs.get("inplace") is True


def writes(call: Call) -> bool:
    is_in_tensor = (
        bool(call.args) and isinstance(call.args[0], Tensor) and call.name not in _ON_FORM
    )
    return is_in_tensor and (is_in_place(call) or call.name == "__setitem__")


def check_writable(call: Call, layout: Layout) -> None:
    """A write must reach what it would reach alone, and no tensor that is thought to be plain."""
    if not writes(call):
        return
    x = call.args[0]
    base = base_of(x)
    is_seen = base is not None and call.knows(base)  # or else torch made it for itself
    if is_seen and layout.padded() and not call.layout(base).padded():
        raise UnsureError("it writes padded values through a view of a tensor with no padding")


def _on_harmless_padding(call: Call, operands: list[Any]) -> Tensor:
    value = 1.5 if "cosh" in call.name else 0.5
    for number, x in enumerate(operands):
        own = call.layout(x)
        if (
            not ((own.batch() or call.count == 1) and own.padded() and x.is_floating_point())
            or own.is_mask
        ):
            continue
        if x.requires_grad and torch.is_grad_enabled():
            kept = call.mask(x)
        else:
            kept = own.included(x.shape, own.padded())
        if kept is None:
            continue
        if "exp" in call.name:  # a model may rely on its range, so only an overflow is replaced
            kept = send(kept, x.device) | (x < _LARGEST_EXPONENT)
        if number == 0 and is_in_place(call):
            x.masked_fill_(~send(kept, x.device), value)
        else:
            operands[number] = fill(x, kept, value)
    return call.run_with(operands)


def _with_own_numbers(
    call: Call, operands: list[Any], tensors: list[Tensor], layout: Layout
) -> Tensor:
    """Each sample gets its own value of a size, or of a scalar that was reduced over the batch."""
    shape, like = torch.broadcast_shapes(*[x.shape for x in tensors]), tensors[0]
    wanted = like.dtype if is_in_place(call) else call.run_with([*map(plain, operands)]).dtype
    # An empty sample's own 0 could divide.
    stand_ins = [
        n if n in call.alive or not call.alive else call.alive[0] for n in range(call.count)
    ]
    for number, operand in enumerate(operands):
        if isinstance(operand, Tensor) and (each := call.layout(operand).each) is not None:
            rows = layout.spread(stand_ins, shape)
            operands[number] = send(each[send(rows, each.device)], like.device)
        elif call.varies(operand):
            values = layout.spread([call.each(operand)[sample] for sample in stand_ins], shape)
            is_wide = like.dtype == torch.float64 or not (
                values.is_floating_point() or like.is_floating_point()
            )
            operands[number] = send(values if is_wide else values.float(), like.device)
    if call.name.startswith(("masked_fill", "fill_")):  # which take no tensor of values
        named = dict(
            zip(
                [*("input", "mask", "value")[: len(call.args)], *call.kwargs], operands, strict=True
            )
        )
        x, value = operands[0], named.get("value", operands[-1]).to(wanted)
        result = value.where(named["mask"], x) if call.name != "fill_" else value
        return x.copy_(result) if is_in_place(call) else result
    if call.name.startswith(("clamp", "clip")):  # which take no number beside a tensor
        operands = [like.new_tensor(n) if isinstance(n, (int, float)) else n for n in operands]
    try:
        return call.run_with(operands).to(wanted)
    except TypeError:
        raise UnsureError("it takes a padded size where it takes no tensor") from None


def _of_scalars(call: Call, operands: list[Any]) -> Any:
    """Scalars that were reduced over the batch, such as losses, keep each sample's value too."""
    each: list[Any] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            layout = call.layout(operand)
            if layout.is_pooled and layout.each is None:
                return call.give(call.run(), Layout(is_pooled=True))
            if layout.each is None and is_in_place(call) and not each:
                operand = operand.expand(call.count)
            each.append((operand if layout.each is None else layout.each).clone())
        elif call.varies(operand):
            if any(x.requires_grad for x in operands if isinstance(x, Tensor)):
                raise MixingError("it combines a total over the batch with a padded size")
            each.append(send(torch.tensor(call.each(operand), device="cpu"), _device(operands)))
        else:
            each.append(operand)
    own = call.run_with(each)
    result = call.run()
    return call.give(result, Layout(is_pooled=True, each=own.to(result.dtype)))


def _device(operands: list[Any]) -> torch.device:
    return next((x.device for x in operands if isinstance(x, Tensor)), torch.get_default_device())


_CONVERSIONS = """float double half bfloat16 long int short char byte bool cpu contiguous data real
    zero_"""
_RANDOM = "dropout dropout1d alpha_dropout feature_alpha_dropout"


@rule(" ".join(f"Tensor.{name}" for name in _CONVERSIONS.split()), lambda f, x: f(x.detach() * 3))
@rule("Tensor.imag", lambda f, x: f(torch.complex(x, x)))
@rule("Tensor.to Tensor.type", lambda f, x: f(x, torch.float32))
@rule("Tensor.type_as", lambda f, x: f(x, x.float()))
@rule("torch.as_tensor torch.asarray torch.real zeros_like ones_like", lambda f, x: f(x.detach()))
@rule("full_like", lambda f, x: f(x, 2))
@rule("empty_like rand_like randn_like", lambda f, x: f(x).isnan() & False)
@rule("Tensor.normal_ Tensor.uniform_ Tensor.bernoulli_", lambda f, x: f(x.detach().clone()) * 0)
@rule("bernoulli", lambda f, x: f(torch.ones_like(x)))
@rule(_RANDOM + " dropout_ F.dropout3d torch.feature_dropout", lambda f, x: f(x * 1, 0.0, True))
@rule("F.dropout2d", lambda f, x: f(x[..., None], 0.0))
@rule("F.rrelu", _unary)
@rule("bucketize", lambda f, x: f(x.contiguous(), torch.tensor([-1.0, 0, 1])))
@rule("isin", lambda f, x: f(x.round(), torch.tensor([0.0, 1])))
@repeatable
def of_the_first(call: Call, x: Any, *_: Any, **__: Any) -> Any:
    """Only the first argument has positions. The others give a dtype, a device or a table."""
    if not isinstance(x, Tensor):
        raise UnsureError("its rule does not cover these arguments")
    if call.name in ("bucketize", "isin") and any(
        call.layout(t).factors for t in _operands(call)[1:]
    ):
        raise UnsureError("its table is a batch")
    result, layout = call.run(), call.layout(x)
    if result is x and call.name == "zero_":
        check_writable(call, layout)
    if layout.each is not None and isinstance(result, Tensor):
        is_converted = call.name in f"{_CONVERSIONS} to type type_as as_tensor".split()
        each = layout.each.to(result) if is_converted and call.name != "zero_" else None
        layout = layout._replace(each=each, is_pooled=each is not None)
    return call.give(result, layout)


@rule("Tensor.cuda", lambda f, x: f(x).cpu())
def to_a_gpu(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    return of_the_first(call, x)


@rule("Tensor.requires_grad_ Tensor.detach_", lambda f, x: f(x * 1))
def unchanged(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    """In place, but with no write."""
    return call.run()


@rule("prelu", lambda f, x: f(x, torch.arange(4.0).to(x)))
def prelu(call: Call, x: Tensor, weight: Tensor) -> Any:
    if weight.numel() > 1:
        call.mixes(x, [1])
    return call.give(call.run(), call.layout(x))


@rule("broadcast_tensors", lambda f, x: f(x, x.mean(2, True)))
def broadcast_tensors(call: Call, *tensors: Tensor) -> Any:
    labels = range(-max(x.ndim for x in tensors), 0)
    return call.give(call.run(), call.meet([(x, from_right(x)) for x in tensors], labels))
