"""The only place that picks a back end, and the one autograd function that records a kernel.

Operands cover `x`'s leading axes, as a mask does in `x[mask]`, and a mask may have any dtype. The
values of masks, weights and indices are checked here: by a CPU kernel as it reads them, and else
where looking is free. The reference says what each primitive computes.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor

from .._core import runtime
from .._core.alignment import as_bool, check_weights, with_rank
from .._core.checks import check_index, check_range
from . import backward, forward, reference, reference_order
from .cpu import launch as cpu
from .cpu import library
from .cpu.launch import BadValueError, execute
from .cpu.plan import plan
from .layout import Form
from .triton import launch as triton

enabled = {"cpu": True, "triton": False}
# Each may take over a call, to see its result, and returns None otherwise.
observers: list[Callable[["Primitive", Sequence[Any]], Any]] = []


class Primitive:
    """Call it with the arguments of the function of that name in the reference.

    Args:
        operands: The names of the tensor arguments, which come first.
        keeps: What backward needs besides the other operands, if those want no gradient.
    """

    def __init__(
        self, name: str, operands: str, keeps: Literal["x", "result", "nothing"] = "x"
    ) -> None:
        self.name, self.operands, self.keeps = name, tuple(operands.split()), keeps
        self.count, self.kernel_call = len(self.operands), getattr(forward, name)
        self.reference = (vars(reference) | vars(reference_order))[name]

    def __call__(self, *arguments: Any) -> Any:
        if observers and not torch.compiler.is_compiling():
            for observer in observers[:1]:
                if (result := observer(self, arguments)) is not None:
                    return result
        operands, options = arguments[: self.count], arguments[self.count :]
        if not runtime.is_eager_in_reverse_mode():
            return self.by_reference(operands, options)
        if enabled["triton"] and self.suits_triton(operands, options):
            wants_grad = any(operand is not None and operand.requires_grad for operand in operands)
            return self.run(operands, options, None, wants_grad)
        if not library.loaded:
            return self.by_reference(operands, options)
        # At everyday sizes a call is mostly Python, so one loop gathers all that it needs.
        forms: list[Any] = []
        addresses, wants_grad = [], False
        for operand in operands:
            if operand is None:
                forms.append(None)
            elif address := operand.is_cpu and runtime.address(operand):
                forms.append((operand.shape, operand.stride(), operand.dtype))
                addresses.append(address)
                wants_grad = wants_grad or operand.requires_grad
            else:
                return self.by_reference(operands, options)
        kernel, slices, dtypes, numbers = self.kernel_call(operands[0], *options)
        planned = plan(kernel, slices, dtypes, *forms)
        if not planned.fits:
            return self.by_reference(operands, options)
        return self.run(operands, options, (planned, numbers, addresses), wants_grad)

    def suits_triton(self, operands: Sequence[Any], options: Sequence[Any]) -> bool:
        if not triton.can_read(operands):
            return False
        kernel, slices, dtypes, _ = self.kernel_call(operands[0], *options)
        return triton.plan_for(kernel, slices, dtypes, operands) is not None

    def run(self, operands: Any, options: Any, call: Any, wants_grad: bool) -> Any:
        """`call` is what the CPU kernel is executed with, or None for Triton."""
        if not (wants_grad and torch.is_grad_enabled()):
            return self.compute(operands, options, call)
        if operands[1].requires_grad:
            return self(operands[0], operands[1].detach(), *operands[2:], *options)
        return _record(self, options, call, *operands)

    def compute(self, operands: Sequence[Any], options: Sequence[Any], call: Any) -> Any:
        if call is None:
            return self.by_triton(operands, options)
        if not enabled["cpu"] or runtime.is_watched():
            return self.by_reference(operands, options)
        try:
            return execute(*call)
        except BadValueError as error:
            unexplained = error
        self.checked(operands, options)  # finds the value, and raises the error that names it
        raise unexplained

    def by_triton(self, operands: Sequence[Any], options: Sequence[Any]) -> Any:
        if not runtime.is_watched():
            if operands[0].is_cpu:  # in the interpreter, where looking is free
                self.checked(operands, options)
            with suppress(triton.UnavailableError):
                return triton.launch(*self.kernel_call(operands[0], *options), *operands)
        return self.by_reference(operands, options)

    def by_reference(self, operands: Sequence[Any], options: Sequence[Any]) -> Any:
        return self.reference(*self.checked(operands, options), *options)

    def checked(self, operands: Sequence[Any], options: Sequence[Any]) -> list[Any]:
        """The operands as the reference takes them."""
        x, mask = operands[0], with_rank(as_bool(operands[1]), operands[0].ndim)
        others = [None if other is None else with_rank(other, x.ndim) for other in operands[2:]]
        for name, other in zip(self.operands[2:], others, strict=True):
            if other is not None and name == "weights":
                check_weights(other, mask)
            elif other is not None and name == "index":
                check_index(other, mask, options[0].segments)
            elif other is not None and name == "labels" and runtime.is_free_to_read(other):
                fix = "Mask that label out, or use ignore_index."
                check_range("target", other.masked_select(mask), x.shape[-1], fix)
        return [x, mask, *others]


class _Recorded(torch.autograd.Function):
    """A call that a kernel could take.

    It saves the same tensors whether or not the kernel may run at the time, because a checkpoint
    repeats the call later, perhaps outside of a dispatch mode or of `use_kernels`.
    """

    @staticmethod
    def forward(
        ctx: Any, primitive: Primitive, options: Any, call: Any, x: Tensor, *others: Any
    ) -> Any:
        result = primitive.compute((x, *others), options, call)
        if isinstance(result, tuple):
            ctx.mark_non_differentiable(*result[1:])
        elif result._base is not None:
            result = result.detach()  # autograd forbids changing a view made here in place
        ctx.primitive, ctx.options, ctx.is_triton = primitive, options, call is None
        if primitive.keeps == "nothing" and not any(ctx.needs_input_grad[4:]):
            ctx.form = Form.of(x)
            ctx.save_for_backward(None, *others)
        else:
            ctx.save_for_backward(result if primitive.keeps == "result" else x, *others)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        primitive, options, needs = ctx.primitive, ctx.options, ctx.needs_input_grad[3:]
        x, *others = ctx.saved_tensors
        operands = (ctx.form if x is None else x, *others)
        if (
            runtime.is_eager_in_reverse_mode()
            and not torch.is_grad_enabled()
            and (enabled["triton"] and not triton.failures if ctx.is_triton else enabled["cpu"])
            and not runtime.is_watched()
            and runtime.address(grad)
            and backward.has_kernels(primitive.name, needs, operands, options)
        ):
            launch = triton.launch if ctx.is_triton else cpu.launch
            by_kernels = getattr(backward, primitive.name)
            try:
                return None, None, None, *by_kernels(launch, grad, needs, *operands, *options)
            except triton.UnavailableError:
                pass
        return None, None, None, *_reference_gradients(primitive, grad, needs, operands, options)


# Function.apply only prepares for torch.func, which never gets here, and takes as long as a kernel.
_record = super(torch.autograd.Function, _Recorded).apply


def _reference_gradients(
    primitive: Primitive, grad: Tensor, needs: Sequence[bool], operands: Any, options: Any
) -> Sequence[Tensor | None]:
    """Differentiate the reference, which also gives higher and batched derivatives."""
    x, *others = operands
    if primitive.keeps == "result":
        from_result = getattr(reference, primitive.name + "_backward")
        return from_result(grad, *primitive.checked(operands, options), *options), None
    create_graph = torch.is_grad_enabled()
    if isinstance(x, Form):  # the result is linear in x, so any values serve
        x = torch.zeros((), dtype=x.dtype, device=grad.device).expand(x.shape).requires_grad_()
    with torch.enable_grad():
        # Asking for the gradient of an operand itself would run its hooks a second time.
        aliases = [t.view_as(t) if need else t for t, need in zip((x, *others), needs, strict=True)]
        result = primitive.by_reference(aliases, options)
        result = result[0] if isinstance(result, tuple) else result
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needs]


weighted_sum = Primitive("weighted_sum", "x mask weights index", keeps="nothing")
total_weight = Primitive("total_weight", "x mask weights index")
variance = Primitive("variance", "x mask weights index")
normalise = Primitive("normalise", "x mask weights gain bias")
affine = Primitive("affine", "x mask centre scale shift", keeps="nothing")
fill = Primitive("fill", "x mask", keeps="nothing")
extreme = Primitive("extreme", "x mask index")
locate_extreme = Primitive("locate_extreme", "x mask")
edge = Primitive("edge", "x mask index", keeps="nothing")
softmax = Primitive("softmax", "x mask", keeps="result")
logsumexp = Primitive("logsumexp", "x mask")
negative_log_likelihood = Primitive("negative_log_likelihood", "x mask labels")
pointwise_loss = Primitive("pointwise_loss", "x mask weights target pos_weight")
norm = Primitive("norm", "x mask")
product = Primitive("product", "x mask")
running_sum = Primitive("running_sum", "x mask", keeps="nothing")
hold = Primitive("hold", "x mask", keeps="nothing")
locate_top = Primitive("locate_top", "x mask")
