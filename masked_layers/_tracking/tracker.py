"""Following the samples through a forward pass, by watching each torch function that it calls."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._core import runtime
from .._kernels import dispatch
from . import rules
from .apart import call_apart
from .call import Call, name_of
from .deferring import FORM, Deferred, PlaceholderError
from .layout import PLAIN, ApartError, Guess, Layout, Lengths, Samples, UnsureError, compressed
from .registry import RULES, TAKING_SIZES, Rule
from .sizes import BatchSize, Varying, thread
from .unseen import reader_of_a_size

IfUnsure = Literal["warn", "raise", "ignore"]
Place = tuple[str, str, tuple[str, int]]  # a module's path, its description, and the model's line

# Functions that read sizes or values to no effect on a result: our own checks on arguments, and in
# transformers a warning and SpecAugment, whose draws are random anyway.
_HARMLESS = {"as_bool", "check_index", "check_range", "check_weights"}
_HARMLESS |= {"warn_if_padding_and_no_attention_mask", "_mask_hidden_states"}
_HARMLESS |= {"pad_packed_sequence"}  # which checks total_length
_HARMLESS |= {"_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"}  # a choice of kernel
_OTHER_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_OTHER_NAMES |= {"batch1": "mat1", "batch2": "mat2", "split_size": "split_size_or_sections"}


class Restart(BaseException):
    """Gives a forward pass up. It is no Exception, so that the model does not catch it."""

    def __init__(self, wrong_guess: Guess | None = None, without_skipping: bool = False) -> None:
        """With neither, the samples have to be run apart."""
        self.wrong_guess, self.without_skipping = wrong_guess, without_skipping


@dataclass
class Settings:
    if_unsure: IfUnsure = "warn"
    skip_padding: bool = False
    warned: set[object] = field(default_factory=set)  # the places, over all forward passes
    unsure_in: dict[str, None] = field(default_factory=dict)  # the modules' paths, in order
    has_loss: set[tuple[str, ...]] = field(default_factory=set)  # with these arguments
    cannot_defer: set[object] = field(default_factory=set)  # with these arguments, in this mode
    # By the arguments and the mode: whether a pass has shown that the samples never meet.
    are_separate: dict[object, bool] = field(default_factory=dict)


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

    def __init__(self, model: nn.Module, settings: Settings, lengths: Lengths) -> None:
        super().__init__()
        self.model, self.settings, self.token = model, settings, object()
        self.first_lengths, self.count = lengths, len(lengths.each)
        self.alive = [sample for sample, length in enumerate(lengths.each) if length]
        self.may_run_apart = self.is_repeating = False
        self.may_skip = self.has_skipped = self.may_restart = self.mixes_samples = False
        self.plans: dict[object, Any] = {}  # for skipping
        self.deferred = Deferred()
        self.doubtable: list[Guess] = []
        self._layouts: dict[int, tuple[weakref.ref[Tensor], Layout]] = {}
        self.packings: dict[int, tuple[Tensor, Layout]] = {}  # by the id of their batch sizes
        self._in_order = Samples(tuple(range(self.count)))
        self.is_training = torch.is_grad_enabled()
        self.is_sure = True  # so far in this pass
        self.unseen: tuple[str, Place] | None = None  # what has read a padded size, and where
        self._entry: FrameType | None = None

    def layout(self, tensor: Any) -> Layout:
        found = self._layouts.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else PLAIN

    def knows(self, tensor: Tensor) -> bool:
        found = self._layouts.get(id(tensor))
        return found is not None and found[0]() is tensor

    def note(self, tensor: Tensor, layout: Layout) -> None:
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
        thread.tracker = None
        try:
            if not args and "input" in kwargs:
                args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
            seen: list[tuple[Tensor, Layout]] = []
            sizes: list[Any] = []
            self._scan((*args, *kwargs.values()), seen, sizes)
            call = Call(self, func, args, kwargs)
            result = self._on_packed_rows(call, rule, seen, sizes)
            if result is None:
                result = self._follow(call, rule, seen, sizes) if seen or sizes else call.run()
            self.look_for_readers(result)
            had_batch = self.may_skip and any(layout.batch() for _, layout in seen)
            is_mask = bool(seen) and all(layout.is_mask for _, layout in seen)
            for y in _tensors(result):
                layout = self.layout(y)
                is_batch = layout.batch() is not None and layout.batch().holds == self._in_order  # type: ignore[union-attr]
                self.mixes_samples |= had_batch and y.is_floating_point() and not is_batch
                self.note(
                    y, layout if layout.is_mask == is_mask else layout._replace(is_mask=is_mask)
                )
            return result
        finally:
            thread.tracker = self

    def _on_packed_rows(
        self, call: Call, rule: Rule | None, seen: list[tuple[Tensor, Layout]], sizes: list[Any]
    ) -> Tensor | None:
        """Or None, once each placeholder that the call will read has its values."""
        if not self.deferred.pending or call.name in FORM:
            return None
        if not sizes and (result := self.deferred.on_rows(call, rule, seen)) is not None:
            return result
        is_linear = call.function is F.linear and len(seen) == 1 and len(call.args) > 1
        if not (is_linear and seen[0][0] is call.args[0] and call.args[1].ndim == 2):
            self.deferred.fill(x for x, _ in seen)  # a linear layer takes the packed rows itself
        return None

    def look_for_readers(self, size: Any = None) -> None:
        name = reader_of_a_size(sys._getframe(2), self._entry, size, self.token)
        if name and self.unseen is None and not self._is_harmless():
            self.unseen = (name, self.place())

    def settle_unseen(self) -> None:
        """After the pass, so that a loop over time is reported once, where it reads the padding."""
        if self.unseen is not None and self.is_sure:
            name, place = self.unseen
            self._run_apart_if_allowed()
            self.unsure(name, "it is given a size that differs between the samples", place)

    def call_paused(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a rule that is made of other calls."""
        with watched_by(None):
            return self.call(func, args, kwargs, RULES.get(func))

    def with_sizes(self, arithmetic: Callable[[], Any]) -> Any:
        """Within a rule, padded sizes are plain numbers except in here."""
        with watched_by(self):
            return arithmetic()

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
            elif isinstance(value, (Varying, BatchSize)) and value.token is self.token:
                sizes.append(value)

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
            if rule is not None and rule.is_layer and rules.norms.reads_positions(call):
                self._refuse(call, *lost.split("\n"))
            return self._guess(call, seen, lost)
        varies = any(isinstance(size, Varying) for size in sizes)
        varies = varies or any(
            own.each is not None and x is not call.args[0] for x, own in seen if call.args
        )
        try:
            if rule is None or call.kwargs.get("out") is not None:
                raise UnsureError("it has no rule, so it may read the padding")
            return self._by_rule(call, rule, seen, varies)
        except UnsureError as error:
            reason, loses, is_apart = error.reason, error.loses, isinstance(error, ApartError)
        if not (varies or any(own.padded() or own.each is not None for _, own in seen)):
            if (
                any(own.is_pooled for _, own in seen)
                and any(own.batch() for _, own in seen)
                and rule
            ):
                self.unsure(call.name, reason)
            self.mixes_samples = True
            return call.give(call.run(), PLAIN)  # whatever it does, it meets no padding
        if is_apart:
            if not rules.pointwise.writes(call) and all(own.present is None for _, own in seen):
                with suppress(UnsureError, RuntimeError, ValueError, IndexError):
                    self.check_backward_follows()
                    return call_apart(self, call.function, call.args, call.kwargs)
            self._run_apart_if_allowed()
        if rule is not None and rule.is_layer:
            self._refuse(call, self.place()[0], reason)
        self.unsure(call.name, reason)
        return self._guess(call, seen, None, reason, loses)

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
        if guess in self.doubtable and not self.is_repeating:
            raise Restart(guess)

    def needs_one_value(self, reason: str, call: str = "a size") -> None:
        with watched_by(None):
            self._run_apart_if_allowed()
            self.unsure(call, reason)

    def _run_apart_if_allowed(self) -> None:
        if self.may_run_apart and not (self.is_repeating or self._is_harmless()):
            raise Restart

    def unsure(self, call: str, reason: str, place: Place | None = None) -> None:
        if self.is_repeating or self._is_harmless():
            return
        self.mixes_samples, self.is_sure = True, False
        if self.has_skipped and self.may_restart:  # it may be about to read what was skipped
            raise Restart(without_skipping=True)
        path, layer, where = place or self.place()
        self.settings.unsure_in[path] = None
        if self.settings.if_unsure == "ignore" and not self.has_skipped:
            return
        message = (
            f"mask_model cannot vouch for {call} in {layer}: {reason}. To run that on each sample "
            f"without its padding, pass {_advice(path)} to mask_model."
        )
        if self.settings.if_unsure == "raise":
            raise RuntimeError(message)
        if (path, *where) not in self.settings.warned:
            self.settings.warned.add((path, *where))
            warnings.warn_explicit(message, UserWarning, *where)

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

    def _is_harmless(self) -> bool:
        return any(frame.f_code.co_name in _HARMLESS for frame in self._frames())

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
