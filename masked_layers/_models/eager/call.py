"""One call of a torch function, as a rule sees it."""

from collections.abc import Callable, Collection, Hashable, Sequence
from operator import attrgetter, is_
from typing import Any, Protocol

import torch
from torch import Tensor

from ..sliding import spans
from .layout import (
    ApartError,
    Factor,
    Layout,
    Lengths,
    MixingError,
    Samples,
    UnsureError,
    compressed,
)
from .memory import Memory
from .sizes import BatchSize, Owner, Varying, carried, compute, each_of, plain, varying

# A tensor, and a label for each of its axes. Axes with one label meet, as in einsum.
Labelled = tuple[Tensor, Sequence[Hashable]]


def _of_the_pass(name: str) -> Any:
    return property(attrgetter(f"_tracker.{name}"))


class Follower(Owner, Protocol):
    """What a call needs of the pass that it is made in."""

    count: int
    first_lengths: Lengths
    is_training: bool  # whether the pass began with gradients on
    is_in_train_mode: bool
    has_statistics: bool
    marks: set[Any]
    memory: Memory
    masks: dict[Any, Tensor]  # that have been made in this pass
    skipper: Any  # None unless the padding may be skipped
    packings: dict[int, tuple[Tensor, Layout]]
    counts: dict[int, str]  # the whole numbers among the model's arguments, and their names

    def layout(self, tensor: Any) -> Layout: ...
    def knows(self, tensor: Tensor) -> bool: ...
    def note(self, tensor: Tensor, layout: Layout) -> None: ...
    def answers_apart(self, call: "Call") -> set[Any]: ...
    def call_paused(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def check_backward_follows(self) -> None: ...


class Call:
    def __init__(
        self, tracker: Follower, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._tracker, self.function, self.args, self.kwargs = tracker, function, args, kwargs
        self.layout, self.count, self.alive = tracker.layout, tracker.count, tracker.alive
        self.name = name_of(function)
        self.ran: Any = None  # the result, if the rule has made the call just as the model did
        self.is_special = False  # whether the rule has looked at more than shapes and layouts

    is_training = _of_the_pass("is_training")
    memory = _of_the_pass("memory")
    skipper = _of_the_pass("skipper")
    packings = _of_the_pass("packings")
    counts = _of_the_pass("counts")
    knows = _of_the_pass("knows")
    marks = _of_the_pass("marks")
    follow = _of_the_pass("call_paused")  # for a rule that is made of other calls
    check_backward_follows = _of_the_pass("check_backward_follows")

    def compute(self, function: Callable[..., Any], *numbers: Any) -> Any:
        """Arithmetic on sizes."""
        return compute(self._tracker, function, *numbers)

    def varying(self, value: Any, each: Sequence[Any], *origin: Any) -> Any:
        return varying(value, each, self._tracker.token, *origin)

    def batch_size(self, samples: Samples) -> BatchSize:
        size = BatchSize(samples.size)
        size.samples, size.token = samples, self._tracker.token
        return size

    def answers_apart(self) -> set[Any]:
        return self._tracker.answers_apart(self)

    def run(self, *leading: Any) -> Any:
        """Make the call, with other first arguments if there are any."""
        result = self.function(*leading, *self.args[len(leading) :], **self.kwargs)
        self.ran = result if all(map(is_, leading, self.args)) else None
        return result

    def run_with(self, operands: Sequence[Any]) -> Any:
        """Make the call with these in place of its arguments and then its keywords' values."""
        count = len(self.args)
        keywords = dict(zip(self.kwargs, operands[count:], strict=True))
        return self.function(*operands[:count], **keywords)

    def give(self, result: Any, layout: Layout) -> Any:
        """Note the layout of a tensor, or of each in a tuple."""
        for part in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(part, Tensor):
                self._tracker.note(part, layout)
        return result

    def each(self, number: Any) -> tuple[Any, ...]:
        """What a number, or a scalar tensor, would be for each sample alone."""
        if isinstance(number, Tensor):
            own = self.layout(number).each
            return (
                tuple(own.tolist()) if own is not None else (number.item(),) * self._tracker.count
            )
        if getattr(number, "spans_batch", False):
            raise UnsureError("it is given a product of the batch size and a padded size")
        return each_of(number, self._tracker.token, self._tracker.count)

    def varies(self, number: Any) -> bool:
        if isinstance(number, Tensor):
            return self.layout(number).each is not None
        number = carried(number)
        return isinstance(number, Varying) and number.token is self._tracker.token

    def axis_of_size(self, size: Any) -> Lengths | Samples | None:
        """What an axis holds that is made with this size."""
        if isinstance(size, BatchSize) and size.token is self._tracker.token:
            return size.samples
        if not self.varies(size):
            return None
        return self.new_lengths(self.each(size), int(plain(size)), getattr(size, "source", None))

    def new_lengths(
        self, each: Sequence[int], size: int, like: Lengths | None = None, stride: int = 1
    ) -> Lengths:
        return (like or self._tracker.first_lengths).resized(each, size, stride)

    def mask(self, x: Tensor, axes: Collection[int] | None = None) -> Tensor | None:
        """The mask of `x`, on the CPU, or None if it has no padding along these axes."""
        layout = self.layout(x)
        along = layout.padded(axes)
        if not along or (layout.present is None and all(is_full(factor) for factor in along)):
            return None
        self.check_backward_follows()
        self.is_special, masks = True, self._tracker.masks
        factors = layout.padded()
        if layout.present is not None:
            return layout.included(x.shape, factors)
        if (key := (layout.factors, x.shape, *factors)) not in masks:
            masks[key] = layout.included(x.shape, factors)
        return masks[key]

    def filled(self, x: Tensor, axes: Collection[int] | None = None, value: float = 0) -> Tensor:
        mask = self.mask(x, axes)
        return x if mask is None else fill(x, mask, value)

    def mixes(self, x: Tensor, axes: Collection[int]) -> None:
        """A weight of a fixed size meets these axes, so they cannot be padded."""
        layout = self.layout(x)
        for factor in layout.padded(axes):
            if not is_full(factor):
                raise UnsureError("a weight of a fixed size runs over a padded axis", loses=True)
        if layout.has_batch_in(axes):
            raise MixingError("a weight runs over the samples", loses=True)

    def meet(self, operands: Sequence[Labelled], labels: Sequence[Hashable]) -> Layout:
        """The layout of a result with these labels, once the operands are seen to agree."""
        held: dict[Hashable, dict[int, Lengths | Samples]] = {}
        sizes: dict[Hashable, int] = {}
        layouts = [self.layout(x) for x, _ in operands]
        for x, own in operands:
            for label, size in zip(own, x.shape, strict=True):
                sizes[label] = size if size != 1 else sizes.get(label, 1)
        for (x, own), layout in zip(operands, layouts, strict=True):
            for axis, holds, inner in layout.factors:
                if x.shape[axis] == sizes[own[axis]]:
                    _join(held.setdefault(own[axis], {}), holds, inner)
        factors = [
            Factor(axis, holds, inner)
            for axis, label in enumerate(labels)
            for inner, holds in held.get(label, {}).items()
        ]
        present = None
        for (x, own), layout in zip(operands, layouts, strict=True):
            for axis, label in enumerate(own):
                if label in held and x.shape[axis] > 1 and x.stride(axis):
                    self._check_follows(x, axis, own, held)
            if layout.present is not None:
                places = [labels.index(label) if label in labels else None for label in own]
                if (moved := layout.moved(places, len(labels)).present) is not None:
                    present = moved if present is None else compressed(present & moved)
        is_pooled = any(layout.is_pooled for layout in layouts)
        result = Layout(tuple(factors), present)
        if is_pooled and result.batch():
            if not self._tracker.is_in_train_mode:
                raise MixingError(
                    "it gives each sample a statistic of the whole batch, in eval mode"
                )
            self._tracker.has_statistics = True
        return result._replace(is_pooled=is_pooled and not result.batch())

    def _check_follows(
        self,
        x: Tensor,
        axis: int,
        labels: Sequence[Hashable],
        held: dict[Hashable, dict[int, Lengths | Samples]],
    ) -> None:
        """An axis that meets a padded one must be padded too, or alone it would not fit."""
        own = {factor.inner for factor in self.layout(x).padded([axis])}
        for inner, holds in held[labels[axis]].items():
            if isinstance(holds, Lengths) and inner not in own and not holds.is_full():
                self.is_special = True
                if not x.requires_grad and _includes_all(x, labels, held):
                    return
                raise ApartError(
                    "it lines a padded axis up with an axis whose size did not come from the "
                    "padded tensor's shape"
                )


def _includes_all(
    x: Tensor, labels: Sequence[Hashable], held: dict[Hashable, dict[int, Lengths | Samples]]
) -> bool:
    """Whether it is a mask that the model has made, and is all 1 or all 0 within the samples."""
    factors = [
        Factor(axis, holds, inner)
        for axis, label in enumerate(labels)
        for inner, holds in held.get(label, {}).items()
        if x.shape[axis] > 1
    ]
    layout = Layout(tuple(factors))
    if len({getattr(f.holds, "each", None) for f in factors}) == 1 and not layout.batch():
        values = x.cpu()  # it has no batch axis, so all of it counts
    else:
        values = x.cpu().masked_select(layout.included(x.shape, layout.padded()))
    return bool((values == 0).all() or (values == 1).all())


def _join(known: dict[int, Lengths | Samples], new: Lengths | Samples, inner: int) -> None:
    old = known.setdefault(inner, new)
    for other, holds in known.items():
        is_overlapping = other < inner * new.size and inner < other * holds.size
        if is_overlapping and (other != inner or holds.size != new.size):
            raise ApartError("it combines tensors whose samples or positions lie in other orders")
    if old is new:
        return
    if not (isinstance(old, Lengths) and isinstance(new, Lengths)):
        if old != new:
            raise MixingError("it combines tensors whose samples lie in other orders", loses=True)
        return
    if not old.agrees_with(new):
        raise UnsureError(
            "there are two candidates for the mask: it combines tensors whose samples have the "
            f"lengths {list(old.each[:8])} and {list(new.each[:8])}",
            loses=True,
        )


def is_full(factor: Factor) -> bool:
    return isinstance(factor.holds, Lengths) and factor.holds.is_full()


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def fill(x: Tensor, mask: Tensor, value: float = 0) -> Tensor:
    if x.is_complex():
        return torch.where(spans.beside(mask, x), x, value)
    return spans.fill(x, mask, value)


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather` keeps its input for backward, and the model may yet write to `x`."""
    return spans.take(x.clone() if x.requires_grad else x, axis, index)


def axes_of(dim: Any, rank: int) -> list[int]:
    """None and an empty list mean all axes."""
    listed = list(dim) if isinstance(dim, (list, tuple)) else [] if dim is None else [dim]
    if not all(isinstance(axis, int) and not isinstance(axis, bool) for axis in listed):
        raise UnsureError("its axes are not given as numbers")
    return [axis % rank for axis in listed] if listed and rank else list(range(rank))


def trailing(x: Tensor, count: int) -> range:
    return range(x.ndim - count, x.ndim)


def from_right(x: Tensor) -> range:
    """Labels that line axes up as broadcasting does."""
    return range(-x.ndim, 0)


def listed(values: Sequence[Any]) -> list[Any]:
    """Sizes or axes that torch takes one by one, or as one sequence."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], (list, tuple)) else values)
