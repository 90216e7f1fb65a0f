"""Recording a call as one step, without looking into it: an unknown operator, or autograd's own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import BuiltinMethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...._core import runtime, tracing
from ...._core.patches import intercepted
from ...._core.runtime import pytree
from ...._core.symbols import SYMBOLIC
from ...trust.reach import Reach
from ..rules.opaque import OPAQUE, likely_shape
from ..trace import BATCH
from ..traced import Cell, Traced, slot_of
from .frames import model_line

if TYPE_CHECKING:
    from .recorder import Recorder


class Opaque:
    """In place of an operator. It takes a call's tensors and sizes, and returns its tensors."""

    tags, __name__ = (), "opaque"

    def __init__(self, function: Callable[..., Any], label: str, leaves: list[Any], tree: Any):
        self._function, self._tree, self.label, self.line = function, tree, label, model_line()
        self._leaves = [Opaque if _varies(leaf) else leaf for leaf in leaves]
        self.overloadpacket = self

    def __repr__(self) -> str:
        return self.label

    def result_for(self, *given: Any) -> Any:
        remaining = iter(given)
        leaves = [next(remaining) if leaf is Opaque else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        return self._function(*args, **kwargs)

    def __call__(self, *given: Any) -> list[Tensor]:
        return [y for y in pytree.tree_leaves(self.result_for(*given)) if y is not None]


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, *SYMBOLIC))


def _has_samples(shape: Any) -> bool:
    return any(BATCH in getattr(size, "symbols", ()) for size in shape)


def record_opaque(recorder: "Recorder", function: Any, label: str, args: Any, kwargs: Any) -> Any:
    leaves, tree = pytree.tree_flatten((args, kwargs))
    given = [recorder.traced(leaf) for leaf in leaves if _varies(leaf)]
    tensors, op = [x for x in given if isinstance(x, Traced)], Opaque(function, label, leaves, tree)
    refusal = f"there is no rule for {label} with these arguments"
    if not tensors or any(slot_of(x).present for x in tensors):
        raise recorder.refuse(refusal)
    with tracing.unwatched(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        reals = list(map(recorder.example_of, given))
        copies = [x.clone() if type(x) is Tensor else x for x in reals]
        found, form = pytree.tree_flatten(op.result_for(*copies))
        pairs = [(a, b) for a, b in zip(reals, copies, strict=True) if a is not b]
        if not all(((a == b) | (a != a)).all() for a, b in pairs):
            raise recorder.refuse(f"{label} writes to its input")
        ys = [y.clone() if isinstance(y, Tensor) else y for y in found if y is not None]
    if not ys or not all(type(y) is Tensor for y in ys):
        raise recorder.refuse(refusal)
    slots = sorted(map(slot_of, tensors), key=lambda x: x.is_fixed())
    shapes = [likely_shape(y, [(x.example, x.shape) for x in slots]) for y in ys]
    # What has lost the samples' axis may be a loss, or a sample's own number.
    if any(_has_samples(x.shape) for x in slots) and not all(map(_has_samples, shapes)):
        raise recorder.refuse(refusal)
    step = recorder.step(op, {f"argument_{n}": x for n, x in enumerate(given)}, ys, shapes)
    step.rule = OPAQUE
    results = (recorder.wrap(Cell(slot, y)) for slot, y in zip(step.results, ys, strict=True))
    return pytree.tree_unflatten([y if y is None else next(results) for y in found], form)


def record_function(
    recorder: "Recorder", swap: Any, apply: Any, kind: type, *args: Any, **kwargs: Any
) -> Any:
    """For a `torch.autograd.Function`. Where no gradient passes, its forward is code like any."""
    leaves = pytree.tree_leaves(given := swap((args, kwargs)))
    is_watched = recorder.is_recording and tracing.is_watching(recorder)
    tensors = [recorder.traced(x) for x in leaves if isinstance(x, Tensor) and is_watched]
    has_grad = torch.is_grad_enabled() and any(slot_of(x).needs_grad for x in tensors)
    # One that is handed a layer or a function may do all that a model does.
    if not has_grad or any(callable(leaf) for leaf in leaves):
        return apply(kind, *args, **kwargs)
    # torch casts within a function as it is told outside, and a program runs without autocast.
    device = slot_of(tensors[0]).device
    run = partial(
        _under_autocast, partial(apply, kind), device.type, tracing.autocast_state(device)
    )
    return record_opaque(recorder, run, kind.__name__, *given)


@contextmanager
def functions_as_steps(recorder: "Recorder", swap: Any, reach: Reach) -> Iterator[None]:
    """A global such as `swish = Swish.apply` may be C's own method, which no patch reaches."""
    with ExitStack() as undo:
        undo.enter_context(runtime.autograd_functions_by(partial(record_function, recorder, swap)))
        for table, name, value in reach.globals():
            kind = value.__self__ if type(value) is BuiltinMethodType else None
            if isinstance(kind, type) and issubclass(kind, torch.autograd.Function):
                undo.enter_context(intercepted(table, name, _by_the_class))
        yield


def _by_the_class(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(stock.__self__, stock.__name__)(*args, **kwargs)


def _under_autocast(run: Any, device: str, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if dtype is None else torch.autocast(device, dtype):
        return run(*args, **kwargs)
