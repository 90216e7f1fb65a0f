"""The only place that picks a back end, and the one autograd function that records a kernel.

Operands cover `x`'s leading axes, as a mask does in `x[mask]`, and a mask may have any dtype. The
values of masks, weights and indices are checked by a CPU kernel as it reads them, and otherwise
where looking is free.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .._core import runtime
from .._core.alignment import as_bool, check_both_distributed, with_rank
from .._core.runtime import PLAIN_TYPES
from .cpu import launch as cpu
from .cpu import library
from .layout import Form
from .operands import Launch, forms_of
from .triton import launch as triton

Operands = Sequence[Any]  # x, the mask, and then tensors or None
Outputs = Any  # one tensor, or a tuple whose others are constants
Run = Callable[..., Outputs]  # (launch, *inputs) on one back end
Wanted = Collection[str]
Gradients = Mapping[str, Tensor]

_CHANGED = (
    "A tensor that a masked operation saved for backward has since been given another shape, dtype "
    "or device, as by assigning to its .data. Assign to a copy instead."
)

enabled = {"cpu": True, "triton": False}


class Primitive:
    """An operation with its options, which is called with its operands.

    A subclass is a dataclass of the options, and defines these methods:

    - `reference(x, mask, ...)` computes the result in plain torch, and so defines it. It gets a
      bool mask, and operands of `x`'s rank.
    - `launch(x)` names the kernel that computes the same.
    - `gradients(run, grad, wanted, x, mask, ...)` gives the `wanted` operands' gradients by name,
      from kernels that it starts with `run(launch, *inputs)`.
    """

    operands: ClassVar[tuple[str, ...]] = ("x", "mask")
    # What backward needs in the place of x, unless another operand wants a gradient.
    keeps: ClassVar[Literal["x", "result", "nothing"]] = "x"
    # The operands for which `gradients` has kernels. For others the reference is differentiated.
    differentiates: ClassVar[tuple[str, ...]] = ("x",)

    reference: Callable[..., Outputs]
    gradients: Callable[..., Gradients]
    gradient_from_result: Callable[..., Tensor]  # in plain torch, if the result is kept

    def launch(self, x: Tensor) -> Launch:
        raise NotImplementedError

    def check(self, operands: Operands) -> None:
        """Raise an error for bad values in the operands after the mask, where looking is free."""

    def has_gradient_kernels(self, wanted: Wanted, operands: Operands) -> bool:
        return all(name in self.differentiates for name in wanted)

    def __call__(self, x: Tensor, mask: Tensor, *others: Tensor | None) -> Tensor:
        """Operands that are left out at the end are None."""
        return self.outputs(x, mask, *others)

    def outputs(self, *operands: Tensor | None) -> Outputs:
        return run(self, operands + (None,) * (len(self.operands) - len(operands)))


def run(primitive: Primitive, operands: Operands) -> Outputs:
    if not runtime.is_eager_in_reverse_mode():
        return by_reference(primitive, operands)
    call = None
    if not (enabled["triton"] and _suits_triton(primitive, operands)):
        call = prepare_for_cpu(primitive, operands)
        if call is None:
            return by_reference(primitive, operands)
    if torch.is_grad_enabled():
        if operands[1].requires_grad:
            operands = (operands[0], operands[1].detach(), *operands[2:])
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return record(primitive, call, *operands)
    return _compute(primitive, call, operands)


def prepare_for_cpu(primitive: Primitive, operands: Operands) -> cpu.Call | None:
    """The call of a C++ kernel, if there is one that takes these operands."""
    for operand in operands:
        if operand is not None and not (operand.is_cpu and runtime.address(operand)):
            return None
    return cpu.prepare(primitive.launch(operands[0]), operands) if library.loaded else None


def _suits_triton(primitive: Primitive, operands: Operands) -> bool:
    return triton.can_read(operands) and bool(
        triton.plan_for(primitive.launch(operands[0]), operands)
    )


def _compute(primitive: Primitive, call: cpu.Call | None, operands: Operands) -> Outputs:
    """By a C++ kernel, or without a `call` by Triton."""
    if runtime.is_watched() or not (call is None or enabled["cpu"]):
        return by_reference(primitive, operands)
    if call is None:
        if operands[0].is_cpu:  # in the interpreter, where looking is free
            checked(primitive, operands)
        with suppress(triton.UnavailableError):
            return triton.run(primitive.launch(operands[0]), *operands)
        return by_reference(primitive, operands)
    result = cpu.execute(call, operands)
    if result is None:
        checked(primitive, operands)  # finds the value, and raises the error that names it
        raise ValueError(cpu.BAD_VALUE)
    return result


def by_reference(primitive: Primitive, operands: Operands) -> Outputs:
    return primitive.reference(*checked(primitive, operands))


def checked(primitive: Primitive, operands: Operands) -> Operands:
    """The operands as the reference takes them."""
    x = operands[0]
    mask = with_rank(as_bool(operands[1]), x.ndim)
    others = [None if other is None else with_rank(other, x.ndim) for other in operands[2:]]
    if runtime.is_dtensor(x):
        for name, other in zip(primitive.operands[2:], others, strict=True):
            if other is not None:
                check_both_distributed(name, other, x)
    primitive.check([x, mask, *others])
    return [x, mask, *others]


class _Recorded(torch.autograd.Function):
    """A call that a kernel could take.

    It saves the same tensors whether or not the kernel may run at the time, because a checkpoint
    repeats the call later, perhaps outside of a dispatch mode or of `use_kernels`.
    """

    @staticmethod
    def forward(ctx: Any, primitive: Primitive, call: cpu.Call | None, *operands: Any) -> Outputs:
        result = _compute(primitive, call, operands)
        if type(result) is tuple:
            ctx.mark_non_differentiable(*result[1:])
        elif runtime.base_of(result) is not None:
            result = result.detach()  # autograd forbids changing a view made here in place
        x, others = operands[0], operands[1:]
        if primitive.keeps == "result":
            x = result
        elif primitive.keeps == "nothing" and True not in ctx.needs_input_grad[3:]:
            x = None
        ctx.save_for_backward(x, *others)
        ctx.made_by = (primitive, call, call.forms if call else forms_of(operands))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (primitive, call, forms), tensors = ctx.made_by, (*ctx.saved_tensors, grad)
        if not (call and enabled["cpu"] and runtime.is_undisturbed()) or torch.is_grad_enabled():
            return _gradients(primitive, call, forms, ctx.needs_input_grad, tensors)
        try:  # a pass like an earlier one needs no checks and no planning
            key = (ctx.needs_input_grad, *forms_on_cpu(tensors))
            if known := call.gradients.get(key):
                return known.repeat(tensors)
        except (RuntimeError, TypeError):  # the long way takes it, or explains what is wrong
            key = None
        return _gradients(primitive, call, forms, ctx.needs_input_grad, tensors, key)


record = runtime.quick_apply(_Recorded)


def forms_on_cpu(tensors: Operands) -> list[Hashable]:
    """Raises a `TypeError` unless each is None, or a plain tensor on the CPU."""
    forms: list[Hashable] = []
    for x in tensors:
        if x is None:
            forms.append(None)
        elif type(x) in PLAIN_TYPES and x.is_cpu and not x.is_neg():
            forms += x.shape, x.stride(), x.dtype
        else:
            raise TypeError
    return forms


def _gradients(
    primitive: Primitive,
    call: cpu.Call | None,
    forms: Sequence[Any],
    needs: Sequence[bool],
    tensors: Operands,
    key: Hashable = None,
) -> tuple[Tensor | None, ...]:
    """`tensors` are the saved ones and the result's gradient. Under a `key`, the pass is noted."""
    *saved, grad = tensors
    for tensor, form in zip(saved, forms, strict=True):
        if tensor is not None and (
            tensor.shape != form[0] or tensor.dtype != form[2] or (call and not tensor.is_cpu)
        ):
            raise RuntimeError(_CHANGED)
    may_run = (
        runtime.is_eager_in_reverse_mode()
        and not (runtime.is_watched() or torch.is_grad_enabled())
        and (enabled["cpu"] if call else enabled["triton"] and not triton.failures)
        and runtime.address(grad)
    )
    noted, names = cpu.NotedRun(tensors), primitive.operands
    operands = (Form(*forms[0]), *saved[1:]) if saved[0] is None else saved
    wanted, found = [name for name, need in zip(names, needs[2:], strict=True) if need], None
    if may_run and primitive.has_gradient_kernels(wanted, operands):
        with suppress(triton.UnavailableError):
            found = primitive.gradients(noted if call else triton.run, grad, wanted, *operands)
    if found is None:
        found = _reference_gradients(primitive, grad, wanted, operands)
    gradients = (None, None, *[found[name] if name in wanted else None for name in names])
    if may_run and call and key:
        call.gradients[key] = noted.summary(gradients)
    return gradients


def _reference_gradients(
    primitive: Primitive, grad: Tensor, wanted: Wanted, operands: Operands
) -> Gradients:
    """Differentiate the reference, which also gives higher and batched derivatives."""
    if primitive.keeps == "result":
        return {"x": primitive.gradient_from_result(grad, *checked(primitive, operands))}
    create_graph, named = (
        torch.is_grad_enabled(),
        dict(zip(primitive.operands, operands, strict=True)),
    )
    if isinstance(x := operands[0], Form):  # the result is linear in x, so any values serve
        zero = torch.zeros((), dtype=x.dtype, device=grad.device)
        named["x"] = zero.expand(x.shape).requires_grad_()
    with torch.enable_grad():
        # Asking for the gradient of an operand itself would run its hooks a second time.
        aliases = {name: named[name].view_as(named[name]) for name in wanted}
        result = by_reference(primitive, list((named | aliases).values()))
        result = result[0] if isinstance(result, tuple) else result
    found = torch.autograd.grad(result, list(aliases.values()), grad, create_graph=create_graph)
    return dict(zip(aliases, found, strict=True))
