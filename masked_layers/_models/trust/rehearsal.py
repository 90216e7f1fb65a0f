"""Runs that leave nothing behind and draw no random number, so that two can be compared."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core import runtime, tracing
from . import ranks
from .chance import is_random, without_chance
from .norms import batch_norm
from .places import Form, Place, Stream, Values, is_dense
from .reach import Reach
from .state import State

_one_at_a_time = threading.RLock()  # or one rehearsal would save what another has changed
_thread = threading.local()
RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_TF32 = 2.0**-10


class Rehearsal:
    """It knows what the runs have changed so far, and can put that back."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self.state = reach, State(reach.places)
        self.is_sharded = reach.is_sharded()
        self.effects: dict[int, Place] = {}  # the places that any run has changed
        self.precision = 0.0  # the rounding of the coarsest arithmetic
        self.has_collectives = self.has_statistics = False
        self._held: dict[int, Form] = {}  # the model's tensors, by their memory
        self._searched = 0
        # For each that was written to: what it held before, and after this thread's last write.
        self._written: dict[int, tuple[State, State]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """The model's own code runs within this, so that what it may change is saved first."""
        with self.reach.following(self.state.catch_up):
            yield

    def has_drawn(self) -> bool:
        """From a generator of Python's or NumPy's, whose draws cannot be taken out."""
        return any(isinstance(p, Stream) for p in (*self.effects.values(), *self.state.changed()))

    def written(self) -> list[Any]:
        return [before.places[0] for before, _ in self._written.values()]

    def reset(self) -> None:
        with tracing.unwatched():
            # FSDP exchanges the parameters as it goes, and keeps its own account of that.
            changed = self.state.restore(
                lambda place: self.is_sharded and place.name == "_parameters"
            )
            self.effects |= {id(place): place for place in changed}
            for key, (before, after) in self._written.items():
                self.effects[key] = before.places[0]
                if not after.changed():  # or else another thread has had the last word
                    before.restore()
            self._written.clear()

    @contextmanager
    def writing(self, tensors: list[Any]) -> Iterator[None]:
        for place in self.reach.places[self._searched :]:
            if isinstance(place, Form) and _is_plain(x := place.tensor):
                is_fsdps = self.is_sharded and x.requires_grad
                self._held |= {} if is_fsdps else {id(x.untyped_storage()): place}
        self._searched = len(self.reach.places)
        found = [self._held.get(id(x.untyped_storage())) for x in tensors if _is_plain(x)]
        places = {id(own.tensor): [Values(own.name, own.tensor)] for own in found if own}
        before = {
            key: self._written[key][0] if key in self._written else State(own)
            for key, own in places.items()
        }
        yield
        self._written |= {key: (before[key], State(own)) for key, own in places.items()}


def _is_plain(x: Any) -> bool:
    return type(x) in runtime.PLAIN_TYPES and is_dense(x)


class _Operators(tracing.DispatchMode):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal, self._dtypes = rehearsal, set[tuple[torch.dtype, bool]]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = self._run(op, args, kwargs or {})
        if type(y) is Tensor and y.numel() and (y.dtype, y.is_cuda) not in self._dtypes:
            self._dtypes.add((y.dtype, y.is_cuda))
            if y.is_floating_point():
                rounding = max(torch.finfo(y.dtype).eps, _TF32 if _may_use_tf32(y) else 0)
                self._rehearsal.precision = max(self._rehearsal.precision, rounding)
        return y

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, tracing.Operator) or not (is_random(op) or tracing.changed_by(op)):
            return op(*args, **kwargs)
        if tracing.is_composite(op):  # under inference_mode
            with self:
                return tracing.run_composite(op, *args, **kwargs)
        arguments, written = tracing.bound(op, args, kwargs), tracing.changed_by(op)
        with self._rehearsal.writing(runtime.pytree.tree_leaves([arguments[n] for n in written])):
            return without_chance(op, arguments) if is_random(op) else op(*args, **kwargs)


def _may_use_tf32(x: Tensor) -> bool:
    """cuDNN does by default."""
    return x.is_cuda and x.dtype == torch.float32


class _Functions(TorchFunctionMode):
    """Under any such mode, torch's transformer also keeps off its path for nested tensors."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            self._rehearsal.has_statistics |= bool(kwargs.get("training"))
            return batch_norm(*args, **kwargs)
        if func is torch.batch_norm:
            self._rehearsal.has_statistics |= args[5] if len(args) > 5 else kwargs["training"]
        if func in RECURRENT:  # cuDNN draws for itself, and asserts if its rate changes later
            place = 5 if type(args[3]) is bool else 6  # which is later for packed input
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        if ranks.is_collective(func) and not self._rehearsal.is_sharded:
            self._rehearsal.has_collectives = True
            return ranks.as_the_only_rank(func, args, kwargs)
        return func(*args, **kwargs)


def is_rehearsing() -> bool:
    return getattr(_thread, "is_rehearsing", False)


@contextmanager
def on_scratch(reach: Reach) -> Iterator[Rehearsal]:
    """Whatever changes in the known places is put back, and no mode or hook looks on."""
    with _one_at_a_time, ExitStack() as undo:
        undo.enter_context(tracing.paused())
        undo.enter_context(runtime.without_the_compiler())  # which would compile our modes
        undo.enter_context(runtime.without_save_hooks())
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.callback(setattr, _thread, "is_rehearsing", is_rehearsing())
        _thread.is_rehearsing = True
        own = Rehearsal(reach)
        undo.callback(own.reset)
        yield own


@contextmanager
def rehearsal(reach: Reach) -> Iterator[Rehearsal]:
    if reach.takes_modes:
        with on_scratch(reach) as own, _Operators(own), _Functions(own):
            yield own
        return
    # Nobody sees the draws and writes then, so all that they could reach is saved.
    held = [own for own in reach.places if isinstance(own, Form) and _is_plain(own.tensor)]
    values = [Values(own.name, own.tensor) for own in held if not own.tensor.requires_grad]
    with on_scratch(reach) as own, torch.random.fork_rng(), _Functions(own):
        before = State(values)
        dtypes = [x.dtype for x in (torch.ones(1, 1) @ torch.ones(1, 1), *(p.tensor for p in held))]
        own.precision = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        try:
            yield own
        finally:
            before.restore()


def is_due_to_a_mode(error: Exception) -> bool:
    """The second is from torch 2.6, where no mode takes `torch.cond` and its like."""
    return any(own in str(error) for own in ("a new Tensor subclass", "no rule registered for HOP"))
