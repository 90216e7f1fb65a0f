"""Writes in place, through any views, as steps that make new tensors."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ...._core import tracing
from ...._core.tracing import Operator, name_of
from ..trace import leaves
from ..traced import Cell, Traced, is_alias

_ON_THE_SHAPE = {"unsqueeze_", "squeeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}
_MOVING = {"expand", "unfold", "diagonal"}


class Recording(Protocol):
    """What a write needs of the recorder. Calls that are made within it are recorded."""

    def __enter__(self) -> Any: ...
    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> Any: ...
    def run_example(self, op: Operator, arguments: dict[str, Any]) -> Any: ...
    def refuse(self, reason: str) -> Exception: ...
    def traced(self, value: Any) -> Any: ...
    def wrap(self, cell: Cell) -> Traced: ...


def link(cell: Cell, op: Operator, arguments: dict[str, Any]) -> None:
    """Note that `cell` is a view of the first argument."""
    (x, *args), kwargs = tracing.unbound(op, arguments)
    has_grad = torch.is_grad_enabled()

    def view(parent: Tensor) -> Tensor:
        with torch.set_grad_enabled(has_grad):
            return op(parent, *args, **kwargs)

    cell.parent, cell.view, cell.made_by = x.cell, view, (name_of(op), args)
    cell.version = x.cell.root().version


def as_in_torch(recorder: Recording, op: Operator, arguments: dict[str, Any], result: Any) -> Any:
    """The result of an operator that was taken apart, in the memory that torch would give it.

    That decides which later calls make views, and so what a write reaches.
    """
    parts = list(leaves([result]))
    if not parts or not all(isinstance(y, Traced) for y in parts):
        return result
    given = [x for x in leaves(arguments.values()) if isinstance(x, Traced)]
    for number, real in enumerate(leaves([recorder.run_example(op, arguments)])):
        y, original = parts[number], next((x for x in given if is_alias(real, x.cell.real)), None)
        if y.cell.slot.example != real.shape or y.dtype != real.dtype:
            raise recorder.refuse(f"there is no rule for {op} with these arguments")
        if original is None or y.cell.root() is not original.cell.root():
            parts[number] = recorder.wrap(cell := Cell(recorder.traced(y).cell.slot, real))
            if original is not None and original is given[0] and isinstance(result, Traced):
                link(cell, op, arguments)
    return (
        parts[0]
        if isinstance(result, Traced)
        else parts
        if isinstance(result, list)
        else tuple(parts)
    )


def _present(recorder: Recording, cell: Cell) -> Traced:
    """Its present value, which later writes do not reach."""
    refresh(recorder, cell)
    return recorder.wrap(Cell(cell.slot, cell.real))


def refresh(recorder: Recording, cell: Cell) -> None:
    if cell.parent is not None and cell.view is not None and cell.version != cell.root().version:
        with recorder:
            again: Any = cell.view(_present(recorder, cell.parent))
        cell.slot, cell.real, cell.version = again.cell.slot, again.cell.real, cell.root().version


def _write(recorder: Recording, cell: Cell, new: Any) -> None:
    if cell.parent is None or cell.view is None:
        with tracing.paused(), torch.no_grad():
            cell.real.copy_(new.cell.real.clone())
        cell.slot, cell.version = recorder.traced(new).cell.slot, cell.version + 1
        return
    old, (name, args) = _present(recorder, cell.parent), cell.made_by
    if name in ("reshape", "view") or (name == "detach" and not old.cell.slot.needs_grad):
        new = new.reshape(old.shape)
    elif name == "permute":
        new = new.permute([args[0].index(axis) for axis in range(old.ndim)])
    elif name in ("slice", "select"):
        new = getattr(torch, f"{name}_scatter")(old, new, *args)
    elif name in _MOVING:
        places = cell.view(torch.arange(old.numel(), device=old.device).reshape(old.shape))
        new = old.reshape(-1).scatter(0, places.reshape(-1), new.reshape(-1)).reshape(old.shape)
    else:
        raise recorder.refuse(f"it writes through a view that {name} made")
    _write(recorder, cell.parent, new)


def _new_value(recorder: Recording, op: Operator, arguments: dict[str, Any]) -> Any:
    if op is torch.ops.aten.bernoulli_.float or op is torch.ops.aten.bernoulli_.Tensor:
        return torch.bernoulli(
            torch.zeros_like(arguments["self"], dtype=torch.float) + arguments["p"]
        )
    if op is torch.ops.aten.normal_.default:
        return torch.randn_like(arguments["self"]) * arguments["std"] + arguments["mean"]
    if (pure := tracing.out_of_place(op)) is None:
        raise recorder.refuse(f"there is no rule for {op}")
    names = [argument.name for argument in tracing.schema_of(pure).arguments]
    args, kwargs = tracing.unbound(pure, dict(zip(names, arguments.values(), strict=False)))
    return pure(*args, **kwargs)


def in_place(recorder: Recording, op: Operator, arguments: dict[str, Any]) -> Any:
    name, (written, *others) = name_of(op), tracing.written_by(op)
    x = arguments[written]
    if tracing.is_composite(op) and tracing.out_of_place(op) is None:
        args, kwargs = tracing.unbound(op, arguments)
        return tracing.run_composite(op, *args, **kwargs)
    if name == "detach_":
        x.cell = x.detach().cell if x.cell.slot.needs_grad else x.cell
        return x
    if others or not isinstance(x, Traced) or name.startswith(("resize", "set_", "as_strided")):
        raise recorder.refuse(f"there is no rule for {op}")
    if x.cell.root().is_held:
        raise recorder.refuse("it writes to a parameter or a buffer, which each sample would do")
    if any(twin() is not None for twin in x.cell.root().twins):
        raise recorder.refuse("it writes to a tensor that is a copy at some lengths only")
    if name in _ON_THE_SHAPE:
        tracing.reshape_hollow(x, view := _new_value(recorder, op, arguments))
        x.cell = view.cell
        return x
    if not torch.is_grad_enabled() and x.cell.root().slot.needs_grad:
        raise recorder.refuse("it writes under no_grad to a tensor that has a gradient")
    new = _new_value(recorder, op, arguments)
    if new is not x:
        new = new.to(x.dtype)
        is_whole = new.cell.slot.shape == x.cell.slot.shape
        _write(recorder, x.cell, new if is_whole else new.expand(x.shape))
    return x
