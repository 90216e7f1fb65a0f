"""Running a half-precision model in float32, so that the check sees what rounding would hide.

Each half-precision tensor that depends on the samples has a float32 shadow, and each operator runs
on both. The model sees its usual dtypes, and a weight is widened for one operator at a time.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import tracing
from ..._core.runtime import pytree
from .stand_ins import is_plain

HALVES = (torch.float16, torch.bfloat16)


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if is_plain(x)]


class Widening:
    def __init__(self) -> None:
        # By the memory of each tensor that depends on the samples. It is None unless that is half.
        self._shadows = WeakIdKeyDictionary()
        self.is_complete = True  # whether every operator could be widened

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Takes these tensors to depend on the samples."""
        for x in tensors:
            if is_plain(x) and (memory := x.untyped_storage()) not in self._shadows:
                count = memory.nbytes() // x.element_size()
                is_half = x.dtype in HALVES
                self._shadows[memory] = (
                    x.detach().as_strided([count], [1], 0).float() if is_half else None
                )

    def wide(self, x: Any) -> Any:
        """Returns the float32 values of a half-precision tensor, and anything else as it is."""
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        if not (is_plain(x) and x.dtype in HALVES):
            return x
        if (shadow := self._shadows.get(x.untyped_storage())) is None:
            return x.detach().float()
        return shadow.as_strided(x.shape, x.stride(), x.storage_offset())

    def run(self, run: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        """Returns `run(op, args, kwargs)`, and keeps the shadows of its results."""
        given = _tensors((args, kwargs))
        is_followed = any(x.untyped_storage() in self._shadows for x in given)
        if not (is_followed and isinstance(op, tracing.Operator)) or op.is_view:
            return run(op, args, kwargs)
        if names := tracing.written_by(op):
            return self._write(run, op, tracing.bound(op, args, kwargs), names)
        result = run(op, args, kwargs)
        self.follow(made := _tensors(result))
        if not any(x.dtype in HALVES for x in (*given, *made)):
            return result
        if "rnn" in tracing.name_of(op):
            return result
        wide = self._run_wide(run, op, tracing.bound(op, args, kwargs))
        return pytree.tree_map(self._merged, result, wide)

    def _run_wide(self, run: Callable[..., Any], op: Any, arguments: dict[str, Any]) -> Any:
        arguments = pytree.tree_map(self.wide, arguments)
        arguments |= {"half_to_float": False} if "half_to_float" in arguments else {}
        return run(op, *tracing.unbound(op, arguments))

    def _merged(self, y: Any, wide: Any) -> Any:
        """A result that is not half, such as an argmax, is taken from the float32 run."""
        if not isinstance(y, Tensor):
            return wide
        if not is_plain(y) or not isinstance(wide, Tensor) or y.shape != wide.shape:
            return y
        if 0 not in y.stride() or y.numel() <= 1 or y.is_contiguous():
            self.wide(y).copy_(wide)
        return y

    def _write(self, run: Callable[..., Any], op: Any, arguments: Any, names: list[str]) -> Any:
        written = _tensors([arguments[name] for name in names])
        if torch.Tag.inplace_view in op.tags:
            return run(op, *tracing.unbound(op, arguments))
        self.follow(written)
        shadows = {id(wide): x for x in written if (wide := self.wide(x)) is not x}
        result = self._run_wide(run, op, arguments)
        for x in shadows.values():
            run(torch.ops.aten.copy_.default, (x, self.wide(x)), {})
        targets = iter(written)
        return pytree.tree_map_only(Tensor, lambda _: next(targets), result)
