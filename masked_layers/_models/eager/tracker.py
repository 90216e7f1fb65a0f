"""Following the samples through a forward pass, by watching each torch function that it calls."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core import runtime
from ..._core.transfers import send
from ..._kernels import dispatch
from ..shared.settings import Settings
from . import rules
from .apart import call_apart
from .call import Call, name_of
from .deferring import FORM, Deferred, PlaceholderError
from .effects import is_collective
from .layout import (
    PLAIN,
    ApartError,
    Guess,
    Layout,
    Lengths,
    MixingError,
    Samples,
    UnsureError,
    compressed,
)
from .memo import UnlikeError, key_of
from .memory import Memory
from .registry import REPEATABLE, RULES, TAKING_SIZES, Rule
from .sizes import (
    AskingFraction,
    AskingSize,
    BatchSize,
    Kept,
    PaddedFraction,
    PaddedSize,
    carried,
    thread,
    unwrapped,
)
from .skipping import Skipper

Place = tuple[str, str, tuple[str, int]]  # a module's path, its description, and the model's line

# These read sizes or values to no effect on a result: they check an argument, or choose a kernel.
# SpecAugment draws for the padded shape, as dropout does.
_HARMLESS = {
    "masked_layers._core.": ("",),
    "torch.nn.utils.rnn": ("pad_packed_sequence",),
    "transformers.": (
        "warn_if_padding",
        "_mask_hidden_states",
        "_ignore_causal_mask",
        "_ignore_bidirectional_mask",
    ),
}
_HARMLESS_BRANCHES = {"transformers.": ("sdpa_attention_forward",)}  # on one query, for is_causal
_SIZES = {Kept, AskingSize, AskingFraction, PaddedSize, PaddedFraction, BatchSize}
_OTHER_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_OTHER_NAMES |= {"batch1": "mat1", "batch2": "mat2", "split_size": "split_size_or_sections"}


class Restart(BaseException):
    """Gives a forward pass up. It is no Exception, so that the model does not catch it."""

    def __init__(
        self, wrong_guess: Guess | None = None, without_skipping: bool = False, reason: str = ""
    ) -> None:
        """With a `reason`, the samples have to be run apart."""
        self.wrong_guess, self.without_skipping, self.reason = wrong_guess, without_skipping, reason


def current() -> "Tracker | None":
    """The tracker that is watching this thread's calls."""
    return thread.tracker


@contextmanager
def watched_by(tracker: "Tracker | None") -> Iterator[None]:
    before, thread.tracker = thread.tracker, tracker
    try:
        yield
    finally:
        thread.tracker = before


def _observe(primitive: dispatch.Primitive, operands: Sequence[Any]) -> Any:
    """The primitives' kernels are no torch functions, so they report here."""
    tracker = thread.tracker
    return tracker and tracker.call(primitive.outputs, operands, {}, rules.primitives.RULE)


def _call_script(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Nobody sees the calls that TorchScript makes, so it has to run on each sample apart."""
    if (tracker := thread.tracker) is None:
        return function(*args, **kwargs)
    return tracker.call(function, args, kwargs, rules.primitives.SCRIPT)


class Tracker(TorchFunctionMode):
    """One forward pass of one model."""

    def __init__(self, model: nn.Module, settings: Settings, lengths: Sequence[Lengths]) -> None:
        super().__init__()
        self.model, self.settings, self.token = model, settings, object()
        self.first_lengths, self.count = lengths[0], len(lengths[0].each)
        self.alive = [sample for sample, length in enumerate(lengths[0].each) if length]
        self.is_training, self.is_in_train_mode = torch.is_grad_enabled(), model.training
        self.may_run_apart = self.may_restart = self.may_hash = self.is_repeating = False
        # What has happened so far in this pass.
        self.is_sure, self.will_repeat = True, False
        self.mixes_samples = self.has_mended = self.has_failed = self.has_refused_a_hash = False
        self.skipper: Skipper | None = None
        self.deferred, self.memory = Deferred(), Memory()
        self.doubtable: list[Guess] = []
        self.counts: dict[int, str] = {}
        self.packings: dict[int, tuple[Tensor, Layout]] = {}  # by the id of their batch sizes
        self._layouts: dict[int, tuple[weakref.ref[Tensor], Layout]] = {}
        self._memo: dict[Any, tuple[Layout | None, Any]] = {}
        self._equal, self._shared = {PLAIN: PLAIN}, {id(PLAIN)}
        self.masks: dict[Any, Tensor] = {}
        self._in_order = Samples(tuple(range(self.count)))
        self._entry: FrameType | None = None

    def layout(self, tensor: Any) -> Layout:
        found = self._layouts.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else PLAIN

    def knows(self, tensor: Tensor) -> bool:
        found = self._layouts.get(id(tensor))
        return found is not None and found[0]() is tensor

    def note(self, tensor: Tensor, layout: Layout) -> None:
        if layout.present is None and layout.each is None:  # so that its id can stand for it
            layout = self._equal.setdefault(layout, layout)
            self._shared.add(id(layout))
        self._layouts[id(tensor)] = (weakref.ref(tensor), layout)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._entry = self._entry, sys._getframe()
        dispatch.observers.append(_observe)
        try:
            with runtime.intercepting(_watch_again, _call_script), watched_by(self), self:
                return function(*args, **kwargs)
        finally:
            dispatch.observers.remove(_observe)
            self._entry = before

    @runtime.uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if thread.tracker is self and func not in rules.sizes.UNREVEALING:
            return self.call(func, args, kwargs or {}, RULES.get(func))
        if thread.tracker is self and self.deferred.was_used and name_of(func) not in FORM:
            if func in (Tensor.register_hook, Tensor.retain_grad):
                self.deferred.check_hook(args[0])
            self.deferred.fill(args)
        return func(*args, **kwargs or {})

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, rule: Rule | None) -> Any:
        thread.tracker, key = None, None
        try:
            if rule is not None and rule.follow in REPEATABLE and not self.memory.sources:
                key = self._key(func, args, kwargs)
                if (known := self._memo.get(key)) is not None:
                    return self._repeat(known, func, args, kwargs)
            if args and nn.parameter.is_lazy(args[0]):  # it is being set up, and has no shape yet
                return func(*args, **kwargs)
            if not args and "input" in kwargs and func is not torch.where:
                args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
            seen: list[tuple[Tensor, Layout]] = []
            sizes: list[Any] = []
            self._scan((*args, *kwargs.values()), seen, sizes)
            if any(type(size) is not BatchSize for size in sizes):
                args, kwargs = unwrapped(args), dict(unwrapped([*kwargs.items()]))
            if rule is None and is_collective(func):  # which the other ranks would not repeat
                self.may_restart = self.may_run_apart = False
                self.doubtable = []
            call = Call(self, func, args, kwargs)
            if self.memory.sources and call.name not in FORM:
                written = args[0] if rules.pointwise.writes(call) else None
                if fault := self.memory.fault(runtime.pytree.tree_leaves((args, kwargs)), written):
                    self.needs_one_value(fault, call.name)
            result = (
                self._on_packed_rows(call, rule, seen, sizes) if self.deferred.pending else None
            )
            if result is None:
                result = self._follow(call, rule, seen, sizes) if seen or sizes else call.run()
            self._note_results(result, seen)
            if key is not None and self.is_sure and not (self.memory.sources or call.is_special):
                self._remember(key, call, result, sizes)
            return result
        except (RuntimeError, IndexError, ValueError):
            self.has_failed = True
            raise
        finally:
            thread.tracker = self

    def _key(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return func, *key_of((*args, *kwargs, *kwargs.values()), self._layout_for_a_key)
        except UnlikeError:
            return None

    def _layout_for_a_key(self, x: Tensor) -> Layout | None:
        if type(x) is nn.Parameter:
            return PLAIN if x.layout is torch.strided else None
        found = self._layouts.get(id(x))
        if found is None or found[0]() is not x or id(x) in self.deferred.pending:
            return None
        return found[1] if id(found[1]) in self._shared and x.layout is torch.strided else None

    def _remember(self, key: Any, call: Call, result: Any, sizes: list[Any]) -> None:
        """Only a call that the rule has made just as the model did, or a question about sizes."""
        if call.name in ("shape", "size"):
            self._memo[key] = None, result
        elif type(result) is Tensor and result is call.ran and not rules.pointwise.writes(call):
            layout = self.layout(result)
            self._memo |= {key: (layout, bool(sizes))} if id(layout) in self._shared else {}

    def _repeat(self, known: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        layout, has_sizes = known
        if layout is None:
            return has_sizes
        if has_sizes:
            args, kwargs = unwrapped(args), dict(unwrapped([*kwargs.items()]))
        result = func(*args, **kwargs)
        self._layouts[id(result)] = (weakref.ref(result), layout)
        return result

    def _note_results(self, result: Any, seen: list[tuple[Tensor, Layout]]) -> None:
        is_mask = bool(seen) and all(layout.is_mask for _, layout in seen)
        had_batch = self.skipper and not self.mixes_samples and any(own.batch() for _, own in seen)
        for y in _tensors(result):
            layout = self.layout(y)
            if had_batch and y.is_floating_point():
                self.mixes_samples |= getattr(layout.batch(), "holds", None) != self._in_order
            if layout is PLAIN or layout.is_mask != is_mask:
                self.note(
                    y, layout._replace(is_mask=is_mask) if is_mask or layout.is_mask else layout
                )

    def _on_packed_rows(
        self, call: Call, rule: Rule | None, seen: list[tuple[Tensor, Layout]], sizes: list[Any]
    ) -> Tensor | None:
        """Or None, once each placeholder that the call will read has its values."""
        if call.name in FORM:
            return None
        if not sizes and (result := self.deferred.on_rows(call, rule, seen)) is not None:
            return result
        is_linear = call.function is F.linear and len(seen) == 1 and len(call.args) > 1
        if not (is_linear and seen[0][0] is call.args[0] and call.args[1].ndim == 2):
            self.deferred.fill(x for x, _ in seen)  # a linear layer takes the packed rows itself
        return None

    def call_paused(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a rule that is made of other calls."""
        with watched_by(None):
            return self.call(func, args, kwargs, RULES.get(func))

    def _scan(self, values: Any, seen: list[tuple[Tensor, Layout]], sizes: list[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                found = self._layouts.get(id(value))
                if found is not None and found[0]() is value:
                    layout = found[1]
                else:
                    layout = PLAIN if isinstance(value, nn.Parameter) else self._stranger(value)
                if layout.factors or layout.is_pooled or layout.lost_in is not None:
                    seen.append((value, layout))
            elif isinstance(value, (tuple, list)):
                self._scan(value, seen, sizes)
            elif isinstance(value, slice):
                self._scan((value.start, value.stop, value.step), seen, sizes)
            elif type(value) in _SIZES:
                sizes.append(carried(value))

    def _stranger(self, x: Tensor) -> Layout:
        """The layout of a tensor that no torch function was seen to make."""
        if self.deferred.pending and not any(x is own for own in self._attributes()):
            raise PlaceholderError  # whatever made it may have read one
        layout, known = PLAIN, [(ref(), own) for ref, own in self._layouts.values() if own.factors]
        if not (nn.parameter.is_lazy(x) or x.is_nested) and x.layout == torch.strided and x.ndim:
            sizes = {f.holds.size for _, own in known for f in own.padded()}
            # An autograd function or a hook that hands its input on makes such an alias.
            aliases = [own for t, own in known if t is not None and _is_alias(t, x)]
            if aliases:
                layout = aliases[-1]
            elif self.layout(runtime.without_transforms(x)).padded():
                self.needs_one_value("torch.func hides a padded axis", "a transform")
            elif (
                x.ndim > 1
                and any(x.shape[a] == self.count and sizes & {*x.shape[1 - a :]} for a in (0, 1))
                and not any(x is own for own in self._attributes())
            ):
                reason = "it looks like a batch, but no torch function has made it of the inputs"
                # Nobody saw which module made it.
                self.unsure("a tensor", reason, ("", *self.place()[1:]))
                layout = Layout(lost_in=f"\n{reason}")
        self.note(x, layout)
        return layout

    def _attributes(self) -> Iterator[Any]:
        yield from self.model.buffers()
        for module in self.model.modules():
            yield from vars(module).values()

    def _follow(
        self, call: Call, rule: Rule | None, seen: list[tuple[Tensor, Layout]], sizes: list[Any]
    ) -> Any:
        lost = next((own.lost_in for _, own in seen if own.lost_in is not None), None)
        if lost is not None:
            call.is_special = True
            if rule is not None and rule.is_layer and rules.norms.reads_positions(call):
                self._refuse(call, *lost.split("\n"))
            return self._guess(call, seen, lost)
        varies = any(map(call.varies, sizes))
        varies = varies or any(
            own.each is not None and x is not call.args[0] for x, own in seen if call.args
        )
        try:
            if rule is None or call.kwargs.get("out") is not None:
                raise UnsureError("it has no rule, so it may read the padding")
            if rules.pointwise.writes(call):
                return self._write(call, rule, seen, varies)
            return self._by_rule(call, rule, seen, varies)
        except UnsureError as error:
            reason, loses, kind = error.reason, error.loses, type(error)
        call.is_special = True
        if not (varies or any(own.padded() or own.each is not None for _, own in seen)):
            if (
                any(own.is_pooled for _, own in seen)
                and any(own.batch() for _, own in seen)
                and rule
            ):
                self.unsure(call.name, reason)
            self.mixes_samples = True
            return call.give(call.run(), PLAIN)  # whatever it does, it meets no padding
        is_whole = all(own.present is None for _, own in seen)
        if kind is ApartError and is_whole and not rules.pointwise.writes(call):
            with suppress(UnsureError, RuntimeError, ValueError, IndexError):
                self.check_backward_follows()
                self.has_mended = True
                return call_apart(self, call.function, call.args, call.kwargs)
        # With the samples merged into one list of tokens, as for experts, nothing pairs them.
        are_merged = any(own.has_batch_in([f.axis for f in own.padded()]) for _, own in seen)
        if kind is not MixingError or are_merged:
            self._run_apart_if_allowed(f"in {call.name}, {reason}")
        if rule is not None and rule.is_layer:
            self._refuse(call, self.place()[0], reason)
        self.unsure(call.name, reason)
        return self._guess(call, seen, None, reason, loses)

    def _write(
        self, call: Call, rule: Rule, seen: list[tuple[Tensor, Layout]], varies: bool
    ) -> Any:
        """The padding of a view may cover entries that the tensor behind it includes."""
        x, layout = call.args[0], self.layout(call.args[0])
        if not (layout.padded() and self.memory.is_cut(x)):
            return self._by_rule(call, rule, seen, varies)
        kept = send(layout._replace(present=None).included(x.shape, layout.padded()), x.device)
        self.note(twin := x.clone(), layout)  # whose result autograd may save
        given = [twin if own is x else own for own in call.args]
        self._by_rule(Call(self, call.function, given, call.kwargs), rule, seen, varies)
        self.note(x.copy_(twin.where(kept, x)), self.layout(twin))
        return None if call.name == "__setitem__" else x

    def _by_rule(
        self, call: Call, rule: Rule, seen: list[tuple[Tensor, Layout]], varies: bool
    ) -> Any:
        if varies and rule.follow not in TAKING_SIZES:
            raise ApartError("it is given a size that differs between the samples")
        kwargs = {
            _OTHER_NAMES.get(name, name): value
            for name, value in call.kwargs.items()
            if name != "out"
        }
        try:
            result = rule.follow(call, *call.args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            raise UnsureError("its rule does not cover these arguments") from None
        if rule.moves and any(layout.present is not None for _, layout in seen):
            self._move_holes(call, rule, kwargs, result)
        return result

    def _move_holes(self, call: Call, rule: Rule, kwargs: Any, result: Any) -> None:
        def flags_of(x: Tensor) -> Tensor:
            layout = self.layout(x)
            flags = layout.included(x.shape, []).expand(x.shape).to(x.device).contiguous()
            self.note(flags, Layout(layout.factors))
            return flags

        data, *rest = call.args
        args = (flags_of(data) if isinstance(data, Tensor) else [*map(flags_of, data)], *rest)
        moved = rule.follow(Call(self, call.function, args, call.kwargs), *args, **kwargs)
        for y, flags in zip(_tensors(result), _tensors(moved), strict=True):
            layout = self.layout(y)
            present = compressed(flags.cpu()) if layout.padded() else None
            self.note(y, layout._replace(present=present))

    def _guess(
        self,
        call: Call,
        seen: list[tuple[Tensor, Layout]],
        lost: str | None,
        reason: str = "",
        loses: bool = False,
    ) -> Any:
        """Make the call as it is, and go on with the likeliest layout."""
        result, is_padded = call.run(), any(layout.padded() for _, layout in seen)
        for y in _tensors(call.args[0] if call.name == "__setitem__" else result):
            alike = [own for x, own in seen if x.shape == y.shape and own.lost_in is None]
            layout = max(alike, key=lambda own: len(own.factors), default=PLAIN)
            if not layout.padded() and (lost is not None or is_padded):
                loses = loses or y.ndim > 1
            if not alike and seen and y.ndim:
                x, own = seen[0]
                kept = [f for f in own.factors if y.shape[: f.axis + 1] == x.shape[: f.axis + 1]]
                layout = Layout(tuple(kept))
                loses = loses and not (kept and len(kept) == len(own.factors) and lost is None)
            if loses and (lost is not None or is_padded):
                layout = Layout(lost_in=lost or f"{self.place()[0]}\nin {call.name}, {reason}")
            self.note(y, layout._replace(each=None))
        return result

    def doubt(self, holds: Lengths | Samples) -> None:
        """An axis has turned out not to be padded. If it was a guess, start again without it."""
        guess = getattr(holds, "guess", None)
        if guess in self.doubtable and not self.is_repeating and not guess.is_confirmed:
            raise Restart(guess)

    def needs_one_value(self, reason: str, call: str = "a size") -> None:
        if "branches" in reason and self._is_harmless(_HARMLESS_BRANCHES):
            return
        with watched_by(None):
            self._run_apart_if_allowed(reason)
            self.unsure(call, reason)

    def needs_a_hash(self) -> None:
        """Code that is written for symbolic sizes, as einops is, then does without its cache."""
        if not self.may_hash:
            self.has_refused_a_hash = True
            raise TypeError("unhashable type: a size that differs between the samples")
        self.needs_one_value("its Python code looks up a size that differs between the samples")

    def ambiguous(self, name: str, reason: str, declaration: str) -> None:
        self.settings.is_ambiguous = True
        advice = f"Say what is padded, as in mask_model(model, {declaration})."
        self._report(f"the input {name!r}", reason, ("", "", (__file__, 0)), advice, name)

    def _run_apart_if_allowed(self, reason: str) -> None:
        if self.may_run_apart and not (self.is_repeating or self._is_harmless()):
            raise Restart(reason=reason)

    def unsure(self, call: str, reason: str, place: Place | None = None) -> None:
        if self.is_repeating or self._is_harmless():
            return
        place = place or self.place()
        advice = (
            "To run that on each sample without its padding, pass "
            f"{_advice(place[0])} to mask_model."
        )
        self._report(f"{call} in {place[1]}", reason, place, advice)

    def _report(self, what: str, reason: str, place: Place, advice: str, key: str = "") -> None:
        self.mixes_samples, self.is_sure = True, False
        has_skipped = self.skipper is not None and self.skipper.has_skipped
        if has_skipped and self.may_restart:  # it may be about to read what was skipped
            raise Restart(without_skipping=True)
        path, _, where = place
        self.settings.unsure_in[path] = None
        message = f"mask_model cannot vouch for {what}: {reason}. {advice}"
        if self.settings.if_unsure == "raise":
            raise RuntimeError(message)
        if self.settings.if_unsure == "warn" or has_skipped:
            self.settings.tell((path, *where, key), message, where)

    def _refuse(self, call: Call, path: str, reason: str) -> None:
        shape = list(call.args[0].shape)
        own = self.place()
        raise RuntimeError(
            f"mask_model cannot tell the mask of the tensor of shape {shape} that {own[1]} passes "
            f"to {call.name}: {reason}. Pass {_advice(path)} to mask_model, or "
            "wrap that layer in MaskedSequential and give it its mask yourself."
        )

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._entry:
            yield frame
            frame = frame.f_back

    def _is_harmless(self, known: dict[str, Any] = _HARMLESS) -> bool:
        return any(
            frame.f_globals.get("__name__", "").startswith(module)
            and frame.f_code.co_name.startswith(names)
            for frame in self._frames()
            for module, names in known.items()
        )

    def place(self) -> Place:
        """Of the innermost module that is running."""
        names = {id(module): name for name, module in self.model.named_modules()}
        line = None
        for frame in self._frames():
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "masked_layers.")):
                line = line or (frame.f_code.co_filename, frame.f_lineno)
            # Only a module that was called can be run alone, and not one whose method was.
            module = frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None
            if path := names.get(id(module)):
                return path, f"{path} ({type(module).__name__})", line or (__file__, 0)
        return "", f"the forward of {type(self.model).__name__}", line or (__file__, 0)

    def check_backward_follows(self) -> None:
        """An autograd function has a backward of its own, which nobody would mask."""
        if self.is_training and not torch.is_grad_enabled():
            for frame in self._frames():
                code = frame.f_code
                if code.co_filename == torch.utils.checkpoint.__file__:
                    return
                if code.co_name == "apply" and code.co_filename == torch.autograd.function.__file__:
                    raise ApartError("it runs in an autograd function, whose backward is unmasked")


def _watch_again(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """A checkpointed function, which backward will call on other tensors with these values."""
    if (tracker := thread.tracker) is None:
        return function
    with watched_by(None):
        tracker.deferred.stop()  # both runs must save the same tensors
    tracker.will_repeat = True
    layouts = [tracker.layout(argument) for argument in args]

    def watched(*again: Any, **kwargs: Any) -> Any:
        if thread.tracker is tracker:
            return function(*again, **kwargs)
        for argument, layout in zip(again, layouts, strict=False):
            if isinstance(argument, Tensor):
                tracker.note(argument, layout)
        before, tracker.is_repeating = tracker.is_repeating, True
        try:
            return tracker.run(function, *again, **kwargs)
        finally:
            tracker.is_repeating = before

    return watched


def _tensors(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, (tuple, list)) else (result,)
    return [part for part in parts if isinstance(part, Tensor) and not part.is_nested]


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.layout == b.layout and a.is_set_to(b)


def _advice(path: str) -> str:
    return f"alone=[{path!r}]" if path else "alone=True"
