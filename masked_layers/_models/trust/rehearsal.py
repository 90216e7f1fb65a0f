"""Runs that leave nothing behind and draw no random number, so that two can be compared."""

import builtins
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core import hooks, runtime, tracing
from ..._core.hooks import Hook, Passage
from ..._core.patches import ForkSafeLock, intercepted
from ..._functional.normalization import batch_norm_of
from .. import repeats
from . import norms, ranks
from .chance import is_random, without_chance
from .following import following
from .module_calls import Pass, call_module, with_fetched_dtypes
from .places import Entry, Form, Place, Stream, Values, is_dense
from .pure import is_pure
from .reach import Reach
from .stand_ins import StandIns, is_plain
from .state import State
from .widening import HALVES, Widening

Result = TypeVar("Result")

RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_FLOAT32, _TF32 = 2.0**-23, 2.0**-10
_WIDENED = 2.0**-18  # what follows from the lengths alone is still rounded to half precision

_one_at_a_time = ForkSafeLock()  # or one rehearsal would save what another has changed
_thread = threading.local()


class ModelError(Exception):
    """The model's own code has raised an error in a rehearsal. That is the caller's to see."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause!s:.200}")
        self.cause = cause


class Rehearsal:
    """It knows what the runs have changed so far, and can put that back."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self.state, self.stand_ins = reach, State(reach.places), StandIns(reach)
        self.effects: dict[Any, Place] = {}  # the places that any run has changed
        self.widening: Widening | None = None
        self.precision = 0.0  # the rounding of the coarsest arithmetic
        self.has_collectives = False
        self.freezes_norms = False  # whether a batch norm treats the samples apart, for a check
        self.skips_repeats = False  # whether a linear layer looks for rows that repeat
        self.acting: set[Any] = set()  # the hooks that have run, and changed a value
        self._held: dict[int, tuple[str, Tensor]] = {}  # the model's tensors, also by their memory
        self._searched = 0
        # For each that was written to: what it held before, and after this thread's last write.
        self._written: dict[int, tuple[State, State]] = {}

    def _catch_up(self) -> None:
        self.state.catch_up()
        self.reach.first_state.catch_up()

    @contextmanager
    def following(self, passed_over: Pass = with_fetched_dtypes) -> Iterator[None]:
        """The model's own code runs within this, so that what it may change is saved first.

        `passed_over` stands in for each hook that must not fire.
        """

        def run_hook(hook: Hook, passage: Passage) -> Passage:
            if not self.reach.runs_hook(hook):
                return passed_over(hook, passage)
            self.reach.add(hook.function)
            self._catch_up()
            return self._run_hook(hook, passage)

        def on_module(stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self.reach.called[module] = None
            if hooks.is_lazy(module):
                with tracing.unwatched(), torch.no_grad():
                    hooks.set_up_lazily(module, args, kwargs)
                self.reach.add_again(module)
                self._catch_up()
            return call_module(module, args, kwargs, run_hook)

        def silently(*_: Any, **__: Any) -> None:
            self.reach.footprint.note_output(sys._getframe(2))

        with (
            hooks.module_calls_by(on_module),
            intercepted(builtins, "print", silently),
            intercepted(builtins, "breakpoint", silently),
            following(self.reach, self._catch_up),
        ):
            yield

    def _run_hook(self, hook: Hook, passage: Passage) -> Passage:
        if hook.purpose is not hooks.Purpose.USER or not self.reach.sorts_hooks:
            return hook.run(passage, [])
        result, has_acted = hooks.run_watched(hook, passage)
        self.acting |= {id(hook.function)} if has_acted else set()
        return result

    def run_model(self, run: Callable[..., Result], *args: Any) -> Result:
        """Returns `run(*args)`, which runs the model's own code, or raises a `ModelError`."""
        try:
            with self.following():
                return run(*args)
        except Exception as error:
            if runtime.is_out_of_memory(error) or isinstance(error, Warning):
                raise
            raise ModelError(error) from None

    def changes_since(self, state: State) -> list[tuple[Place, Any]]:
        """Returns what this thread has changed, entry by entry, with the old values."""
        with tracing.unwatched():
            footprint, differing = self.reach.footprint, state.differing()
            touched = footprint.touched_containers(state.places) if differing else set()
            return [own for pair in differing for own in footprint.own_changes(*pair, touched)]

    def has_drawn(self) -> bool:
        """Whether it has used a generator of Python's or NumPy's, whose draws cannot be fixed."""
        return any(isinstance(p, Stream) for p in (*self.effects.values(), *self.state.changed()))

    def is_incidental(self, place: Place) -> bool:
        """A random stream moves by itself, and torch derives some attributes anew for each call."""
        if not isinstance(place, Entry):
            return isinstance(place, Stream)
        owners = [module for module in self.reach.modules if vars(module) is place.table]
        return any(place.key in runtime.derived_attributes(module) for module in owners)

    def written(self) -> list[Any]:
        """Returns the `Values` of the tensors that the runs have written into."""
        return [before.places[0] for before, _ in self._written.values()]

    def reset(self) -> None:
        for place, old in self.changes_since(self.state):
            with tracing.unwatched():
                place.write(old)
            self.effects[place.identity()] = place
        self.reset_tensors()

    @tracing.unwatched()
    def reset_tensors(self) -> None:
        for before, after in self._written.values():
            self.effects[before.places[0].identity()] = before.places[0]
            if not after.changed():  # or else another thread has had the last word
                before.restore()
        self._written.clear()

    def _note_held(self, named: list[tuple[str, Tensor]]) -> None:
        for name, x in named:
            if _has_memory(x):
                self._held[id(x)] = name, x
                self._held.setdefault(id(x.untyped_storage()), (name, x))

    @contextmanager
    def writing(self, tensors: list[Any]) -> Iterator[None]:
        """Around a call that writes into these tensors, or gives them other memory."""
        with tracing.unwatched():
            new = self.reach.places[self._searched :]
            self._note_held([(p.name, p.tensor) for p in new if type(p) is Form])
            if not self._searched:
                self._note_held([("a weight", x) for x in self.stand_ins.tensors()])
            self._searched = len(self.reach.places)
            keys = [
                id(x if id(x) in self._held else x.untyped_storage())
                for x in filter(_has_memory, tensors)
            ]
            found = [self._held[key] for key in keys if key in self._held]
            places = {id(x): [Values(name, x)] for name, x in found}
            before = {
                key: self._written[key][0] if key in self._written else State(own)
                for key, own in places.items()
            }
        yield
        with tracing.unwatched():
            self._written |= {key: (before[key], State(own)) for key, own in places.items()}
            self._note_held(found)

    def note_precision(self, op: Any, result: Any) -> None:
        y = result[0] if type(result) is tuple and result else result
        if type(y) is not Tensor:
            return
        is_noted = y.dtype is torch.float32 and self.precision >= _FLOAT32 and not y.is_cuda
        if is_noted or not (y.is_floating_point() and y.numel()):
            return
        is_widened = self.widening is not None and self.widening.is_complete and y.dtype in HALVES
        rounding = _WIDENED if is_widened else torch.finfo(y.dtype).eps
        self.precision = max(self.precision, rounding, _TF32 if uses_tf32(op, y) else 0)


def _has_memory(x: Any) -> bool:
    """A subclass that wraps other tensors has none of its own."""
    is_wrapper = getattr(type(x), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__
    return isinstance(x, Tensor) and not is_wrapper and is_dense(x)


def uses_tf32(op: Any, y: Tensor) -> bool:
    """`op` is an operator or a torch function."""
    if not (y.is_cuda and y.dtype in (torch.float32, *HALVES)):
        return False
    name = op.__name__.partition(".")[0]
    if "conv" in name or "rnn" in name:
        return torch.backends.cudnn.enabled and runtime.allows_tf32(
            "rnn" if "rnn" in name else "conv"
        )
    return name.endswith(("mm", "matmul", "linear")) and runtime.allows_tf32("matmul")


class _Operators(tracing.DispatchMode):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, widening = kwargs or {}, self._rehearsal.widening
        if (
            torch.is_inference_mode_enabled()
            and isinstance(op, tracing.Operator)
            and tracing.is_composite(op)
        ):
            with self:
                return tracing.run_composite(op, *args, **kwargs)
        result = (
            widening.run(self._run, op, args, kwargs) if widening else self._run(op, args, kwargs)
        )
        self._rehearsal.note_precision(op, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, tracing.Operator) or not (is_random(op) or tracing.changed_by(op)):
            return op(*args, **kwargs)
        arguments, written = tracing.bound(op, args, kwargs), tracing.changed_by(op)
        if not written:
            return without_chance(op, arguments)
        with self._rehearsal.writing(runtime.pytree.tree_leaves([arguments[n] for n in written])):
            return without_chance(op, arguments) if is_random(op) else op(*args, **kwargs)


class _Functions(TorchFunctionMode):
    """Under any such mode, torch's transformer also keeps off its path for nested tensors."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which traces through a mode
            return func(*args, **kwargs or {})
        rehearsal, kwargs = self._rehearsal, kwargs or {}
        stand_ins, is_unwatched = rehearsal.stand_ins, is_pure(func, args, kwargs)
        if not is_unwatched or stand_ins.has_other_values or torch.is_grad_enabled():
            args, kwargs = stand_ins.swapped(args), kwargs and stand_ins.swapped(kwargs)
        if is_unwatched and rehearsal.widening is None:
            run = repeats.linear if func is F.linear and rehearsal.skips_repeats else func
            result = tracing.call_past(_Operators, run, args, kwargs)
            rehearsal.note_precision(func, result)
            return result
        if rehearsal.freezes_norms and func in norms.BATCH_NORMS:
            return (
                args[1] if func is batch_norm_of else norms.NORMS[func](*args, **kwargs).input
            ).tanh()
        if func is batch_norm_of:
            with self:
                return norms.on_this_rank(*args)
        if func in RECURRENT:  # cuDNN draws for itself, and asserts if its rate changes later
            if rehearsal.widening is not None:  # its backward reads a workspace in its own dtype
                rehearsal.widening.is_complete = False
            place = 5 if type(args[3]) is bool else 6  # which is later for packed input
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        if func == _SET_DATA:  # which no dispatch mode sees
            with rehearsal.writing([args[0]]):
                return func(*args)
        if ranks.is_collective(func):
            rehearsal.has_collectives = True
            return ranks.as_the_only_rank(func, args, kwargs)
        return norms.SOUND.get(func, func)(*args, **kwargs)


def is_rehearsing() -> bool:
    return getattr(_thread, "is_rehearsing", False)


@contextmanager
def on_scratch(reach: Reach) -> Iterator[Rehearsal]:
    """Whatever this thread changes in the known places is put back, and no mode looks on."""
    with _one_at_a_time.held(), ExitStack() as undo:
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
    held = [own for own in reach.places if isinstance(own, Form) and is_plain(own.tensor)]
    values = [Values(own.name, own.tensor) for own in held if not own.tensor.requires_grad]
    with on_scratch(reach) as own, torch.random.fork_rng(), _Functions(own):
        before = State(values)
        dtypes = [x.dtype for x in (torch.ones(1, 1) @ torch.ones(1, 1), *(p.tensor for p in held))]
        own.precision = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        try:
            yield own
        finally:
            before.restore()


def rehearsed(reach: Reach, job: Callable[[Rehearsal], Result]) -> Result:
    """Returns `job(rehearsal)`. A model that only fails under a dispatch mode goes without one."""
    try:
        with rehearsal(reach) as own:
            return job(own)
    except ModelError as first:
        if not reach.takes_modes:
            raise
        reach.takes_modes = False
        try:
            with rehearsal(reach) as own:
                return job(own)
        except BaseException as second:
            reach.takes_modes = True
            raise (first if isinstance(second, ModelError) else second) from None
