"""The tensors that a model holds while it is being captured."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..._core import tracing
from ..._core.runtime import pytree
from ..._core.symbols import SYMBOLIC
from .trace import Slot


@dataclass(eq=False)
class Cell:
    """A tensor that may be written to, and the slot that has its present value."""

    slot: Slot
    real: Tensor
    is_held: bool = False  # by the model, so that a write would outlast the call
    parent: "Cell | None" = None  # of a view
    view: Callable[[Tensor], Tensor] | None = None  # makes it of its parent
    made_by: tuple[str, list[Any]] = ("", [])  # the view's operator and other arguments
    version: int = 0  # how many writes to its memory `slot` has seen
    # The cells that share its memory at some lengths only.
    twins: list["weakref.ref[Cell]"] = field(default_factory=list)

    def root(self) -> "Cell":
        return self if self.parent is None else self.parent.root()


class Traced(Tensor):
    cell: Cell
    __torch_function__ = tracing.without_torch_function  # type: ignore[assignment]

    def __new__(cls, cell: Cell, shape: Sequence[Any]) -> "Traced":
        x = tracing.hollow(cls, shape, cell.real)
        x.cell = cell
        return x

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a tensor of shape {list(self.shape)} from a capture by masked_vmap"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """One that a hook has kept beyond the capture acts as its example."""

        def plain(value: Any) -> Any:
            return value.node.guard_int() if isinstance(value, SYMBOLIC) else real_of(value)

        args, kwargs = pytree.tree_map(plain, (args, kwargs or {}))
        return op(*args, **kwargs)

    def memory_order(self) -> list[int] | None:
        """The axes from the outermost in, or None if the entries have gaps or overlap."""
        real = self.cell.real
        order = sorted(
            range(real.ndim), key=lambda axis: (-real.stride()[axis], real.shape[axis] > 1)
        )
        size = 1
        for axis in reversed(order):
            if real.shape[axis] != 1 and real.stride(axis) != size:
                return None
            size *= real.shape[axis]
        return order


def real_of(value: Any) -> Any:
    return value.cell.real if isinstance(value, Traced) else value


def slot_of(x: Any) -> Slot:
    return x.cell.slot


def is_fixed(*tensors: Any) -> bool:
    """Whether each that is given is the same for all samples."""
    return all(x is None or slot_of(x).is_fixed() for x in tensors)


def is_alias(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()
