"""Following the samples through a forward pass, by watching each torch function that it calls."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import runtime
from ..._core.transfers import send
from ..._kernels import dispatch
from . import rules
from .apart import answers_apart, call_apart
from .call import Call
from .doubts import (
    Basis,
    Doubt,
    Place,
    frames,
    is_harmless,
    is_library,
    line_in_the_model,
    place_in,
)
from .layout import (
    PLAIN,
    ApartError,
    Layout,
    Lengths,
    MixingError,
    Samples,
    UnsureError,
    ValuesError,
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

_SIZES = {Kept, AskingSize, AskingFraction, PaddedSize, PaddedFraction, BatchSize}
_OF_THE_FORM = {"shape", "size", "numel", "nelement", "__len__", "dim"}
_OTHER_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_OTHER_NAMES |= {"batch1": "mat1", "batch2": "mat2", "split_size": "split_size_or_sections"}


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

    def __init__(self, model: nn.Module, lengths: Sequence[Lengths]) -> None:
        super().__init__()
        self.model, self.token = model, object()
        self.first_lengths, self.count = lengths[0], len(lengths[0].each)
        self.alive = [sample for sample, length in enumerate(lengths[0].each) if length]
        self.is_training, self.is_in_train_mode = torch.is_grad_enabled(), model.training
        self.is_repeating = self.will_repeat = False  # for gradient checkpointing
        self.marks: set[Any] = set()  # each function that has been called, with the model's line
        self.doubts: dict[Any, Doubt] = {}
        self.has_statistics = False  # whether a sample has been given one of the whole batch
        self.skipper: Skipper | None = None
        self.memory = Memory()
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
            frame: Any = sys._getframe(1)
            while (
                frame is not self._entry
                and frame.f_back
                and is_library(frame.f_globals.get("__name__", ""))
            ):
                frame = frame.f_back
            self.marks.add((id(frame.f_code), frame.f_lasti, func))
            return self.call(func, args, kwargs or {}, RULES.get(func))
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
            call = Call(self, func, args, kwargs)
            if self.memory.sources and call.name not in _OF_THE_FORM:
                written = args[0] if rules.pointwise.writes(call) else None
                if fault := self.memory.fault(runtime.pytree.tree_leaves((args, kwargs)), written):
                    self.needs_one_value(fault, call.name)
            result = self._follow(call, rule, seen, sizes) if seen or sizes else call.run()
            self._note_results(result, seen)
            if key is not None and not (self.doubts or self.memory.sources or call.is_special):
                self._remember(key, call, result, sizes)
            return result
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
        if found is None or found[0]() is not x:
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
        for y in _tensors(result):
            layout = self.layout(y)
            if layout is PLAIN or layout.is_mask != is_mask:
                self.note(
                    y, layout._replace(is_mask=is_mask) if is_mask or layout.is_mask else layout
                )

    def call_paused(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a rule that is made of other calls."""
        with watched_by(None):
            return self.call(func, args, kwargs, RULES.get(func))

    def answers_apart(self, call: Call) -> set[Any]:
        return answers_apart(self, call.function, call.args, call.kwargs)

    def _scan(self, values: Any, seen: list[tuple[Tensor, Layout]], sizes: list[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                found = self._layouts.get(id(value))
                if found is not None and found[0]() is value:
                    layout = found[1]
                else:
                    layout = PLAIN if isinstance(value, nn.Parameter) else self._stranger(value)
                if layout.factors or layout.is_pooled or layout.is_lost:
                    seen.append((value, layout))
            elif isinstance(value, (tuple, list)):
                self._scan(value, seen, sizes)
            elif isinstance(value, slice):
                self._scan((value.start, value.stop, value.step), seen, sizes)
            elif type(value) in _SIZES:
                sizes.append(carried(value))

    def _stranger(self, x: Tensor) -> Layout:
        """The layout of a tensor that no torch function was seen to make."""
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
                self.unsure("a tensor", reason, place=self.place()._replace(path=""))
                layout = Layout(is_lost=True)
        self.note(x, layout)
        return layout

    def _attributes(self) -> Iterator[Any]:
        yield from self.model.buffers()
        for module in self.model.modules():
            yield from vars(module).values()

    def _follow(
        self, call: Call, rule: Rule | None, seen: list[tuple[Tensor, Layout]], sizes: list[Any]
    ) -> Any:
        if any(own.is_lost for _, own in seen):  # which has been doubted already
            call.is_special = True
            return self._go_on(call, seen, is_lost=True)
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
                self.unsure(call.name, reason, is_mixing=kind is MixingError)
            elif kind is ValuesError:
                self.unsure(call.name, reason, Basis.VALUES)
            return call.give(call.run(), PLAIN)  # whatever it does, it meets no padding
        is_whole = all(own.present is None for _, own in seen)
        if kind is ApartError and is_whole and not rules.pointwise.writes(call):
            with suppress(UnsureError, RuntimeError, ValueError, IndexError):
                self.check_backward_follows()
                return call_apart(self, call.function, call.args, call.kwargs)
        # With the samples merged into one list of tokens, as for experts, nothing pairs them.
        are_merged = any(own.has_batch_in([f.axis for f in own.padded()]) for _, own in seen)
        basis = {ApartError: Basis.LENGTHS, ValuesError: Basis.VALUES}.get(kind, Basis.CODE)
        self.unsure(call.name, reason, basis, is_mixing=kind is MixingError and not are_merged)
        return self._go_on(call, seen, loses=loses)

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

    def _go_on(
        self,
        call: Call,
        seen: list[tuple[Tensor, Layout]],
        is_lost: bool = False,
        loses: bool = False,
    ) -> Any:
        """Make the call as it is, and go on with the likeliest layout."""
        result, is_padded = call.run(), is_lost or any(layout.padded() for _, layout in seen)
        for y in _tensors(call.args[0] if call.name == "__setitem__" else result):
            alike = [own for x, own in seen if x.shape == y.shape and not own.is_lost]
            layout = max(alike, key=lambda own: len(own.factors), default=PLAIN)
            if is_padded and not layout.padded():
                loses = loses or y.ndim > 1
            if not alike and seen and y.ndim:
                x, own = seen[0]
                kept = [f for f in own.factors if y.shape[: f.axis + 1] == x.shape[: f.axis + 1]]
                layout = Layout(tuple(kept))
                loses = loses and (is_lost or not kept or len(kept) < len(own.factors))
            self.note(
                y, Layout(is_lost=True) if loses and is_padded else layout._replace(each=None)
            )
        return result

    def needs_one_value(self, reason: str, call: str = "a size", is_slight: bool = False) -> None:
        with watched_by(None):
            self.unsure(call, reason, Basis.LENGTHS, is_slight=is_slight)

    def needs_a_hash(self) -> None:
        """einops is written for symbolic sizes, and then does without its cache."""
        if any(
            own.f_globals.get("__name__", "").startswith("einops.") for own in frames(self._entry)
        ):
            raise TypeError("unhashable type: a size that differs between the samples")
        self.needs_one_value("its Python code looks up a size that differs between the samples")

    def assume(self) -> None:
        """That what the model is doing changes no result. The check sees to that, once."""
        self.marks.add(line_in_the_model(self._entry))

    def unsure(
        self,
        call: str,
        reason: str,
        basis: Basis = Basis.CODE,
        place: Place | None = None,
        **kind: bool,
    ) -> None:
        self.assume()
        if not (self.is_repeating or is_harmless(self._entry, "branches" in reason)):
            place = place or self.place()
            doubt = Doubt(f"{call} in {place.description}", reason, place, basis, **kind)
            self.doubts.setdefault((place.line, reason), doubt)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(module): name for name, module in self.model.named_modules()}

    def place(self) -> Place:
        return place_in(self.model, self._paths, self._entry)

    def check_backward_follows(self) -> None:
        """An autograd function has a backward of its own, which nobody would mask."""
        if self.is_training and not torch.is_grad_enabled():
            for frame in frames(self._entry):
                code = frame.f_code
                if code.co_filename == torch.utils.checkpoint.__file__:
                    return
                if code.co_name == "apply" and code.co_filename == torch.autograd.function.__file__:
                    raise ApartError("it runs in an autograd function, whose backward is unmasked")


def _watch_again(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """A checkpointed function, which backward will call on other tensors with these values."""
    if (tracker := thread.tracker) is None:
        return function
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
    is_real = type(b).__name__ != "FakeTensor"  # as a submodule that is being compiled makes
    return is_real and a.shape == b.shape and a.layout == b.layout and a.is_set_to(b)
