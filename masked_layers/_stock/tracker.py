"""Following masks through a forward pass, by watching each torch function that it calls."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core import runtime
from .._core.alignment import as_bool
from .._kernels import dispatch
from .._kernels.primitives.fill import fill
from . import flow
from .calls import LAYERS, MASKED_FORMS, REORDERED, Site
from .tags import BATCH, Extents, Mark, Tag, UnknownMaskError

_thread = threading.local()
_RECOMPUTING = (torch.autograd.function.__file__, "checkpoint.py")


def current() -> "Tracker | None":
    """The tracker that is watching this thread's calls."""
    return getattr(_thread, "tracker", None)


@contextmanager
def watched_by(tracker: "Tracker | None") -> Iterator[None]:
    before, _thread.tracker = current(), tracker
    try:
        yield
    finally:
        _thread.tracker = before


def _observe(primitive: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """The primitives' kernels are no torch functions, so they report here."""
    tracker = current()
    return (
        None
        if tracker is None
        else tracker.call(
            "primitive",
            lambda *a: primitive.outputs(*a[:-1]),
            (*arguments, getattr(primitive, "slices", None)),
            {},
        )
    )


class Tracker(TorchFunctionMode):
    """One forward pass of one model, in one thread."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.extents, self._model = Extents(), model
        self._tags: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}
        self._is_training = torch.is_grad_enabled()
        self._entry: FrameType | None = None

    def tag_of(self, tensor: Any) -> Tag | None:
        found = self._tags.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def set_tag(self, tensor: Tensor, tag: Tag) -> None:
        self._tags[id(tensor)] = (weakref.ref(tensor), tag)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._entry is not None:  # a masked model within a masked model
            with watched_by(self):
                return function(*args, **kwargs)
        self._entry = sys._getframe()
        dispatch.observers.append(_observe)
        try:
            with watched_by(self), self:
                return function(*args, **kwargs)
        finally:
            dispatch.observers.remove(_observe)
            self._entry = None

    @runtime.uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if current() is not self:
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return self.call(name, func, args, kwargs or {})

    def call(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        _thread.tracker = None
        try:
            if not args and "input" in kwargs:
                args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
            if name in MASKED_FORMS and args and isinstance(args[0], Tensor):
                if func in REORDERED:
                    given = [*args, *kwargs.values()]
                    args = (given[0], *given[3:5], *given[1:3], *given[5:8])
                    func, kwargs = REORDERED[func], {}
                if (result := self._mask(name, func, args, kwargs)) is not None:
                    return result
            return self._follow(name, func, args, kwargs)
        finally:
            _thread.tracker = self

    def _follow(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        is_in_place = name.endswith("_") and not name.endswith("__")
        # A method such as transpose_ changes the shape that the rule must see.
        before = args[0].size() if is_in_place and args and isinstance(args[0], Tensor) else None
        result = func(*args, **kwargs)
        outputs: Any = result if isinstance(result, (tuple, list)) else (result,)
        if name == "__setitem__":
            outputs, args = args[:1], (args[0], args[2])
        if not (outputs and isinstance(outputs[0], Tensor)):
            return result
        tagged = []
        for argument in (*args, *kwargs.values()):
            for part in argument if isinstance(argument, (tuple, list)) else (argument,):
                if (tag := self.tag_of(part)) is not None:
                    tagged.append((part, tag))
        if not tagged:
            return result
        if before is not None and before != args[0].shape:
            args = (torch.empty(before, device="meta"), *args[1:])
            tagged = [(args[0], tagged[0][1])]
        if name == "__setitem__" and self.tag_of(args[0]) not in (None, Tag()):
            return result
        call = flow.Call(name[:-1] if is_in_place else name, args, kwargs, tagged, self.extents)
        for output in outputs:
            if isinstance(output, Tensor) and not output.is_nested:
                self.set_tag(output, flow.follow(call, output))
        return result

    def _mask(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        x, tag = args[0], self.tag_of(args[0])
        try:
            if tag is None or not (tag.marks or tag.hidden):
                if name in LAYERS:
                    self._check_unrelated(name, x, args, kwargs)
                return None

            def run(other: Tensor) -> Any:
                return func(other, *args[1:], **kwargs)

            site = Site(func, run, x, tag, self.extents, self._check_not_recomputed)
            if (found := MASKED_FORMS[name](site, *args[1:], **kwargs)) is None:
                return None
        except UnknownMaskError as error:
            raise RuntimeError(
                f"mask_model cannot tell the mask of the tensor of shape {list(x.shape)} that "
                f"{self._running_layer()} passes to {name}: {error}. Wrap that layer in "
                "MaskedSequential and give it its mask yourself."
            ) from None
        result, tag = found
        first, *others = result if isinstance(result, tuple) else (result,)
        self.set_tag(first, tag)
        for other in others:  # indices, or an RNN's final states [layers, N, C]
            rows = Tag((Mark(1, other.shape[1], BATCH),)) if other.shape != first.shape else tag
            self.set_tag(other, rows)
        return result

    def _check_unrelated(self, name: str, x: Tensor, args: Sequence[Any], kwargs: Any) -> None:
        """A tensor of unknown origin may pass only if it does not look like a padded batch."""
        if name == "batch_norm" and not (args[5] if len(args) > 5 else kwargs.get("training")):
            return
        is_recurrent = name.startswith(("lstm", "gru", "rnn"))
        lengths, sizes = (x.shape[:2], x.shape[:2]) if is_recurrent else (x.shape[2:], x.shape[:1])
        for extent in self.extents.all if x.ndim > 2 and max(lengths) > 1 else ():
            rows, *padded = extent.mask.shape
            if rows in sizes and ((rows > 1 and not is_recurrent) or {*lengths} & {*padded}):
                raise UnknownMaskError(
                    "it looks like a batch, but no torch function has made it of the model's inputs"
                )

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._entry:
            yield frame
            frame = frame.f_back

    def _running_layer(self) -> str:
        names = {id(module): name for name, module in self._model.named_modules()}
        for frame in self._frames():
            if names.get(id(module := frame.f_locals.get("self"))):
                return f"{names[id(module)]} ({type(module).__name__})"
        return f"the forward of {type(self._model).__name__}"

    def _check_not_recomputed(self) -> None:
        """Backward would run a checkpointed layer again, with nobody watching."""
        for frame in self._frames() if self._is_training else ():
            if frame.f_code.co_filename.endswith(_RECOMPUTING) and frame.f_code.co_name in (
                "apply",
                "checkpoint",
            ):
                raise RuntimeError(
                    f"mask_model cannot mask {self._running_layer()} within gradient checkpointing "
                    "or a custom autograd function, whose backward would not be masked. Leave that "
                    "layer out of checkpointing, or checkpoint around the masked module."
                )

    def mark(self, x: Tensor, mask: Tensor) -> None:
        """Tag `x` with a mask of its rank."""
        axes = [axis for axis in range(1, x.ndim) if mask.shape[axis] > 1]
        extent = self.extents.of(mask.cpu().reshape(len(x), *[x.shape[axis] for axis in axes]))
        marks = [Mark(axis, x.shape[axis], extent, number) for number, axis in enumerate(axes)]
        self.set_tag(x, Tag((Mark(0, len(x), BATCH), *marks)))

    def run_by_own_mask(self, forward: Callable[..., Any], x: Tensor, mask: Tensor) -> Any:
        """Let a layer that is given its mask run unwatched, and go on with what it returns."""
        with watched_by(None):
            y, mask = forward(x, mask)
            self.mark(y, mask[(slice(None), None, ..., *[None] * (y.ndim - mask.ndim - 1))])
        return y, mask


@contextmanager
def setting_up(model: nn.Module, mask: Tensor) -> Iterator[tuple[Tracker, Tensor]]:
    """A tracker that is not watching yet, and the checked mask on the CPU."""
    if not runtime.is_eager() or mask.is_meta:
        raise RuntimeError(
            f"The mask inside {type(model).__name__} is followed in eager mode only, and not under "
            "export, tracing or torch.func. For those, build it of MaskedSequential."
        )
    tracker = current() or Tracker(model)
    with watched_by(None):
        yield tracker, as_bool(mask.detach().cpu())


@runtime.uncompiled
def run_layer(layer: nn.Module, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The output of a layer that takes no mask, and its mask. Masks have their tensor's rank."""
    with setting_up(layer, mask) as (tracker, on_host):
        x = fill(x, mask, 0)
        tracker.mark(x, on_host)
    y = tracker.run(layer, x)
    tag = tracker.tag_of(y)
    try:
        if tag is None or tag.hidden or tag.padded([1]) or tag.batch() != Mark(0, len(x), BATCH):
            raise UnknownMaskError("it is no tensor [N, C, *] whose axes could be followed")
        new = tag.mask(y.shape, tag.padded(range(y.ndim))).to(y.device, non_blocking=True)
    except UnknownMaskError as error:
        raise RuntimeError(
            f"MaskedSequential cannot tell the mask of what {type(layer).__name__} returns: "
            f"{error}. Give its forward a `mask` argument, and return (y, mask)."
        ) from None
    return y, new & mask.flatten(1).any(1).view(-1, *[1] * (y.ndim - 1))
