"""Following holes through a model, as one more mask for each tensor that has any.

A convolution reads a hole as zero. A pool, a norm, an RNN and any other sum leave it out. Whatever
moves positions moves their holes too. An operator that is in no table here has no graph with holes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._core import tracing
from ...._core.dtypes import worst_value
from ...._core.tracing import Operator, name_of
from ..registry import REWRITES, axes_of, is_ragged
from ..rules import along, pointwise
from ..trace import leaves, map_arguments
from ..traced import Traced, slot_of
from .recorder import Recorder

Run = Callable[..., Any]  # makes the call with some arguments changed, and ignores the holes

_MOVING = {"reshape", "permute", "expand", "slice", "select", "cat"}
_UNCHANGED = {"clone", "contiguous", "detach", "_to_copy", "dropout"}
_SCANS = {"cumsum", "cumprod", "softmax", "log_softmax"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The rewrites in these files may take a size for a count, except for the operators listed.
_COUNTING_FILES = ("reducing", "windows", "counting")
_NOT_COUNTING = [
    "sum",
    "mean",
    "prod",
    "max",
    "min",
    "any",
    "all",
    "_softmax",
    "_log_softmax",
    "_safe_softmax",
    "aminmax",
    "argmax",
    "argmin",
    "var_mean",
    "std_mean",
    "glu",
    "cdist",
    "cosine_similarity",
    "nll_loss",
    "nll_loss_nd",
    "nll_loss2d",
    "masked_select",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
]


class _DeclinedError(Exception):
    """The operator's rule does not take these arguments, so it is taken apart instead."""


class Holes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @contextmanager
    def _ignored(self) -> Iterator[None]:
        """Calls are recorded within this, as if their tensors had no holes."""
        recorder, recorder.holes = self._recorder, None
        try:
            with recorder:
                yield
        finally:
            recorder.holes = self

    def present(self, x: Any) -> Tensor:
        """Returns a mask of `x`'s shape that is false in its holes."""
        cell = slot_of(x).present
        return torch.ones_like(x, dtype=torch.bool) if cell is None else self._recorder.wrap(cell)

    def filled(self, x: Any, value: Any = 0) -> Any:
        if not (isinstance(x, Traced) and slot_of(x).present):
            return x
        return torch.where(
            self.present(x), x, torch.full((), value, dtype=x.dtype, device=x.device)
        )

    def note(self, result: Any, present: Tensor) -> Any:
        for y in leaves([result]):
            if isinstance(y, Traced) and slot_of(y).tensor is None:
                slot_of(y).present = present.expand(y.shape).cell  # type: ignore[attr-defined]
        return result

    def __call__(self, op: Operator, arguments: dict[str, Any], record: Run | None) -> Any:
        """Without `record`, the call is about to be rewritten, which NotImplemented allows."""
        if record is None:
            return self._before_rewrites(op, arguments)

        def run(**changed: Any) -> Any:
            with tracing.paused():
                result = record(arguments | changed)
            if result is NotImplemented:
                raise _DeclinedError
            return result

        try:
            with self._ignored():
                return self._by_rule(op, arguments, run)
        except _DeclinedError:
            return NotImplemented

    def _refusal(self, op: Operator) -> Exception:
        return self._recorder.refuse(f"there is no rule for a hole in {name_of(op)}")

    def _before_rewrites(self, op: Operator, arguments: dict[str, Any]) -> Any:
        name, x = name_of(op), next(iter(arguments.values()))

        def run(*first: Any, **changed: Any) -> Any:
            args, kwargs = tracing.unbound(
                op, arguments | dict(zip(arguments, first, strict=False)) | changed
            )
            return op(*args, **kwargs)

        if name in ("var", "std") and "correction" in arguments:
            with self._recorder:
                return self._spread(name, *arguments.values())
        if name in ("layer_norm", "rms_norm", "group_norm"):
            with self._recorder:
                return _normalised(name, *arguments.values())
        if "_pool" in name and "indices" not in name and op in REWRITES:
            with self._ignored():
                return self._pool(name, x, run, arguments.get("divisor_override"))
        if name in ("nonzero", "_local_scalar_dense"):
            with self._ignored():
                return run(self.filled(x))
        home = getattr(REWRITES.get(op), "func", REWRITES.get(op))
        is_counting = home is not None and home.__module__.endswith(_COUNTING_FILES)
        if is_counting and name not in _NOT_COUNTING:
            if "dim" not in arguments:
                raise self._refusal(op)
            with self._ignored():
                return self._along_whole_slices(x, arguments["dim"], run)
        return NotImplemented

    def _spread(self, name: str, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
        axes, wide = axes_of(dim, x.ndim), x.to(torch.promote_types(x.dtype, torch.float32))
        count = self.present(x).sum(axes, keepdim) - (1 if correction is None else correction)
        variance = (wide - wide.mean(axes, True)).square().sum(axes, keepdim) / count.clamp_min(0)
        if name == "std":  # whose gradient is 0 where it is 0
            variance = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
        return variance.to(x.dtype)

    def _pool(self, name: str, x: Tensor, run: Run, divisor: Any) -> Any:
        present = self.present(x).to(x.dtype)
        if "max" in name:
            share = leaves([run(present)])[0]
            return self.note(run(self.filled(x, worst_value(x.dtype, True))), share > 0)
        is_present, y = run(present) > 0, run(self.filled(x))
        y = y if divisor else y / (1 - run(1 - present)).where(is_present, 1)
        return self.note(y, is_present)

    def _along_whole_slices(self, x: Tensor, dim: Any, run: Run) -> Any:
        """For an operator that cannot leave a hole out. Its slices must have none, or be one."""
        axes, present = axes_of(dim, x.ndim), self.present(x)
        is_whole = present.all(axes, True)
        if is_ragged(*[x.shape[axis] for axis in axes]) or (present != is_whole).any():
            raise self._recorder.refuse("it sorts, or takes a rank, along an axis that has a hole")
        result = run(**{"self": self.filled(x, 1)})
        is_kept = leaves([result])[0].ndim == x.ndim
        return self.note(result, is_whole if is_kept else is_whole.squeeze(axes))

    def _by_rule(self, op: Operator, arguments: dict[str, Any], run: Run) -> Any:
        name, (first, x) = name_of(op), next(iter(arguments.items()))
        if name in _UNCHANGED:
            return self.note(run(), self.present(x))
        if name in _MOVING:
            return self.note(run(), run(**{first: map_arguments(self.present, {"x": x})["x"]}))
        if name == "constant_pad_nd":
            return self.note(run(), ~run(self=~self.present(x), value=0))
        if name == "where":
            sides = [self.present(own) for own in arguments.values()]
            return self.note(run(), sides[0] & torch.where(self.filled(x), sides[1], sides[2]))
        if pointwise.is_pointwise(op):  # ones keep each operator and its slope finite
            tensors = [own for own in arguments.values() if isinstance(own, Traced)]
            present = reduce(
                torch.logical_and, [self.present(own) for own in tensors if slot_of(own).present]
            )
            return self.note(
                run(**map_arguments(partial(self.filled, value=1), arguments)), present
            )
        if op in along.NEUTRAL:
            return self._along(op, x, arguments, run)
        if name in _RECURRENT:
            return self._with_its_mask(run(input=self.filled(x)), x, self.present(x).any(2))
        if (rule := getattr(self, f"_{name}", None)) is None:
            raise self._refusal(op)
        return rule(run, *arguments.values())

    def _along(self, op: Operator, x: Tensor, arguments: dict[str, Any], run: Run) -> Any:
        name, dim, neutral = name_of(op), arguments[along.dim_argument(op)], along.NEUTRAL[op]
        if name == "flip":
            return self.note(run(), run(self=self.present(x)))
        if neutral is None or name in ("sort", "cummax", "cummin", "logcumsumexp"):
            return self._along_whole_slices(x, dim, run)
        if isinstance(neutral, str):  # finite, so that a slice of nothing but holes gives no NaN
            limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
            neutral = limits.min if neutral == "lowest" else limits.max
        present, filled = self.present(x), self.filled(x, neutral)
        if name in _SCANS:
            return self.note(run(self=filled), present)
        count = present.sum(axes := axes_of(dim, x.ndim), arguments["keepdim"])
        if name != "mean":
            return self.note(run(self=filled), count > 0)
        work = torch.promote_types(dtype := arguments["dtype"] or x.dtype, torch.float32)
        total = filled.sum(axes, arguments["keepdim"], dtype=work)
        return self.note((total / count.clamp_min(1)).to(dtype), count > 0)

    def _with_its_mask(self, result: Any, x: Tensor, mask: Tensor) -> Any:
        """For the step that was recorded last, whose rule leaves the holes out itself."""
        steps, y = self._recorder.trace.steps, leaves([result])[0]
        step = next(own for own in reversed(steps) if slot_of(y) in own.results)
        step.arguments["present"] = slot_of(mask)
        steps.append(steps.pop(steps.index(step)))
        self.note(y, mask if mask.ndim == y.ndim else mask.unsqueeze(2))
        return result

    def _batch_norm(self, run: Run, x: Tensor, *options: Any) -> Any:
        if not options[4]:
            return self.note(run(input=self.filled(x)), self.present(x))
        return self._with_its_mask(run(input=self.filled(x)), x, self.present(x).any(1, True))

    def _linear(self, run: Run, x: Tensor, *_: Any) -> Any:
        return self.note(run(input=self.filled(x)), self.present(x).any(-1, True))

    def _matmul(self, run: Run, a: Tensor, b: Tensor) -> Any:
        present = self.present(a).any(-1, True) & self.present(b).any(-2, True)
        return self.note(run(self=self.filled(a), other=self.filled(b)), present)

    def _einsum(self, run: Run, _: str, tensors: list[Tensor], __: Any) -> Any:
        counts = run(tensors=[self.present(x).float() for x in tensors])
        return self.note(run(tensors=[*map(self.filled, tensors)]), counts > 0)

    def _cdist(self, run: Run, a: Tensor, b: Tensor, *_: Any) -> Any:
        present = self.present(a).all(-1, True) & self.present(b).all(-1, True).mT
        return self.note(run(x1=self.filled(a), x2=self.filled(b)), present)

    def _convolution(self, run: Run, x: Tensor, weight: Tensor, *_: Any) -> Any:
        """An output is excluded if its window holds a hole and nothing included."""
        lines, ones = (
            self.present(x).any(1, True),
            torch.ones(1, 1, *weight.shape[2:], device=x.device),
        )
        included, holes = (
            run(input=own.float(), weight=ones, bias=None, groups=1) for own in (lines, ~lines)
        )
        return self.note(
            run(input=self.filled(x), weight=self.filled(weight)), (included > 0.5) | (holes < 0.5)
        )

    def _scaled_dot_product_attention(
        self, _: Run, query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any
    ) -> Any:
        allowed = self.present(key).any((1, 3))[:, None, None]
        if options[1]:
            allowed = (
                allowed & query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
            )
        is_present = self.present(query).any(3, True)
        allowed = allowed | ~is_present.any(
            1, True
        )  # a hole may see anything, but must see some key
        if mask is not None and mask.dtype == torch.bool:
            allowed = allowed & self.filled(mask, True)
        elif mask is not None:
            allowed = self.filled(mask).where(allowed, -math.inf)
        query, key, value = map(self.filled, (query, key, value))
        y = F.scaled_dot_product_attention(
            query, key, value, allowed, options[0], scale=options[2], enable_gqa=options[3]
        )
        return self.note(y, is_present)

    def _embedding(self, run: Run, _: Tensor, ids: Tensor, *__: Any) -> Any:
        return self.note(run(indices=self.filled(ids)), self.present(ids).unsqueeze(-1))

    def _index_select(self, run: Run, x: Tensor, dim: int, index: Tensor) -> Any:
        own, line = self.filled(index), self.present(index).reshape(-1, *[1] * (x.ndim - 1 - dim))
        return self.note(run(index=own), run(self=self.present(x), index=own) & line)

    def _gather(self, run: Run, x: Tensor, _: int, index: Tensor, __: Any) -> Any:
        own = self.filled(index)
        return self.note(run(index=own), run(self=self.present(x), index=own) & self.present(index))

    def _index(self, run: Run, x: Tensor, indices: list[Tensor]) -> Any:
        own = [*map(self.filled, indices)]
        lines = reduce(torch.logical_and, map(self.present, indices))
        present = (
            run(self=self.present(x), indices=own) & lines[(..., *[None] * (x.ndim - len(own)))]
        )
        return self.note(run(indices=own), present)


def _normalised(name: str, x: Tensor, form: Any, weight: Any, *rest: Any) -> Tensor:
    """A norm as means, which leave the holes out."""
    bias, eps = (None, *rest) if name == "rms_norm" else rest[:2]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if name == "group_norm":
        wide, axes = wide.unflatten(1, (form, -1)), list(range(2, x.ndim + 1))
        weight, bias = (
            p if p is None else p.reshape(-1, *[1] * (x.ndim - 2)) for p in (weight, bias)
        )
    else:
        axes = list(range(-len(form), 0))
    wide = wide if name == "rms_norm" else wide - wide.mean(axes, True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    y = (wide * (wide.square().mean(axes, True) + eps).rsqrt()).reshape(x.shape)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)
