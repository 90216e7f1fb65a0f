"""Running something on each sample with its padding cut off, and padding the results again."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._core.runtime import pytree
from ..shared.sliding.spans import beside
from .effects import Snapshot
from .layout import Factor, Layout, Lengths, Samples, UnsureError
from .sizes import BatchSize, Varying, carried, each_of, plain

if TYPE_CHECKING:
    from .tracker import Tracker


def mapped(function: Callable[[Any], Any], value: Any, depth: int = 2, copies: bool = False) -> Any:
    """Apply `function` to each tensor and number, also within objects such as a key-value cache.

    Such an object is copied if something in it changes, and with `copies` in any case.
    """

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, int, float)):
            return function(leaf)
        if isinstance(leaf, slice):
            return slice(*map(visit, (leaf.start, leaf.stop, leaf.step)))
        if depth and holds_state(leaf):
            inside = mapped(function, vars(leaf), depth - 1, copies)
            pairs = zip(pytree.tree_leaves(inside), pytree.tree_leaves(vars(leaf)), strict=False)
            if copies or any(new is not old for new, old in pairs):
                vars(leaf := copy.copy(leaf)).update(inside)
        return leaf

    return pytree.tree_map(visit, value)


def holds_state(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (
        callable(value) or isinstance(value, (Tensor, int, float))
    )


def holders_in(value: Any, depth: int = 2) -> list[Any]:
    """The objects such as a key-value cache, and those within them."""
    found = [leaf for leaf in pytree.tree_leaves(value) if holds_state(leaf)] if depth else []
    return found + [inner for own in found for inner in holders_in(vars(own), depth - 1)]


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def _cut(x: Tensor, layout: Layout, sample: int, rows: Sequence[int], is_cropped: bool) -> Tensor:
    for axis, holds, inner in sorted(layout.factors, key=lambda factor: -factor.inner):
        x = x.unflatten(axis, (-1, holds.size, inner))
        if isinstance(holds, Samples):
            x = x.index_select(axis + 1, beside(torch.tensor(rows, device="cpu"), x))
        elif is_cropped:
            x = x.narrow(axis + 1, 0, holds.each[sample])
        x = x.flatten(axis, axis + 2)
    return x.contiguous() if layout.factors else x


class Apart:
    """The arguments of one call, for one sample at a time."""

    def __init__(self, tracker: "Tracker", arguments: Any) -> None:
        self._tracker, self._arguments = tracker, arguments
        layouts = [tracker.layout(leaf) for leaf in leaves_of(arguments)]
        self.lengths: list[Any] = [f.holds for layout in layouts for f in layout.padded()]
        batches = {f.holds for own in layouts for f in own.factors if isinstance(f.holds, Samples)}
        if len(batches) > 1 or any(layout.lost_in is not None for layout in layouts):
            raise UnsureError("it is not known where the samples lie in its inputs", loses=True)
        self.batch: Samples | None = batches.pop() if batches else None
        self.order = self.batch.order if self.batch else tuple(range(tracker.count))
        self.rows = [
            row
            for row, sample in enumerate(self.order)
            if all(h.each[sample] for h in self.lengths)
        ]

    def arguments(self, row: int, copies: int = 1, is_cropped: bool = True) -> Any:
        tracker, sample = self._tracker, self.order[row]

        def own(value: Any) -> Any:
            if isinstance(value := carried(value), BatchSize):
                return copies
            if isinstance(value, Varying) and is_cropped:
                if value.spans_batch:
                    raise UnsureError("it is given a product of the batch size and a padded size")
                return each_of(value, tracker.token, tracker.count)[sample]
            if not isinstance(value, Tensor):
                return plain(value)
            layout = tracker.layout(value)
            if layout.each is not None:
                return layout.each[sample]
            return _cut(value, layout, sample, [row] * copies, is_cropped)

        # Or one sample would find in a cache what the sample before it has left there.
        return mapped(own, self._arguments, copies=True)

    def join(self, parts: Sequence[Tensor], axis: int | None, sizes: Sequence[int]) -> Tensor:
        """One padded batch. Without an `axis` for the samples, a first one is added."""
        if len({part.ndim for part in parts}) > 1:  # a length of 1 was squeezed away
            rank = max(part.ndim for part in parts)
            like = next(part for part in parts if part.ndim == rank)
            parts = [part if part.ndim == rank else _unsqueezed(part, like) for part in parts]
        if axis is None:
            parts, axis, sizes = [part[None] for part in parts], 0, [1, *sizes]
        by_row = dict(zip(self.rows, parts, strict=True))
        shape = [max(own) for own in zip(*(part.shape for part in parts), strict=True)]
        if len(sizes) == len(shape):
            shape = [own if a == axis else max(own, sizes[a]) for a, own in enumerate(shape)]
        factors: list[Factor] = []
        inner = shape[axis]
        for a, size in enumerate(shape):
            if any(part.shape[a] != size for part in parts):
                each = [0] * self._tracker.count
                for row, part in by_row.items():
                    each[self.order[row]] = part.shape[a]
                factors.append(Factor(a, self._lengths_like(each, size, len(factors))))
        padded = [
            _padded(by_row[row], shape) if row in by_row else parts[0].new_zeros(shape)
            for row in range(len(self.order))
        ]
        y = torch.cat(padded, axis)
        factors += [Factor(axis, Samples(self.order), inner)] * (len(self.order) > 1)
        self._tracker.note(y, Layout(tuple(factors)))
        return y

    def _lengths_like(self, each: list[int], size: int, number: int) -> Lengths:
        """A new padded axis is padded on the side of the input's that comes at the same place."""
        known = [*self.lengths, self._tracker.first_lengths]
        like = next((old for old in known if (old.each, old.size) == (tuple(each), size)), None)
        return like or known[number % len(known)].resized(each, size)


def _unsqueezed(part: Tensor, like: Tensor) -> Tensor:
    sizes = list(part.shape)
    return part.reshape([sizes.pop(0) if sizes[:1] == [size] else 1 for size in like.shape])


def _padded(x: Tensor, shape: Sequence[int]) -> Tensor:
    amounts = [
        n for own, size in zip(x.shape[::-1], shape[::-1], strict=True) for n in (0, size - own)
    ]
    return F.pad(x, amounts) if any(amounts) else x


def call_apart(tracker: "Tracker", function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One torch function. It runs on the padded batch too, for the shape that the model expects."""
    apart = Apart(tracker, (args, kwargs))
    if not apart.rows or (apart.batch is None and tracker.count > 1):
        raise UnsureError("its result has no batch axis")
    with torch.no_grad():
        whole = function(*args, **kwargs)
    results = [leaves_of(function(*a, **k)) for a, k in map(apart.arguments, apart.rows)]
    if any(len(own) != len(leaves_of(whole)) for own in results):
        raise UnsureError("the number of its results depends on the length")
    columns, count = iter(zip(*results, strict=True)), len(apart.order)

    def join(like: Any) -> Tensor:
        parts = next(columns)
        if not isinstance(like, Tensor) or any(part.ndim != like.ndim for part in parts):
            raise UnsureError("its result is no batch")
        axes = [
            a for a, size in enumerate(like.shape) if all(size == count * p.shape[a] for p in parts)
        ]
        axes = [a for a in axes if parts[0].shape[a] == 1] or axes[:1] * (axes[:1] == [0])
        if not axes or (len(axes) > 1 and count > 1):
            raise UnsureError("its result has no plain batch axis")
        y = apart.join(parts, axes[0], like.shape)
        is_view = (
            args
            and isinstance(args[0], Tensor)
            and like.untyped_storage() is args[0].untyped_storage()
        )
        return tracker.memory.copied(y, args[0]) if is_view else y

    return mapped(join, whole)


@contextmanager
def _without_a_trace(module: nn.Module) -> Iterator[None]:
    """For a run that only shows shapes."""
    before = Snapshot(module.modules())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            before.restore()


def _shapes(module: nn.Module, run: Callable[..., Any], arguments: Any, count: int) -> list[Any]:
    with suppress(Exception), _without_a_trace(module):
        shapes = [getattr(leaf, "shape", None) for leaf in leaves_of(run(arguments, True))]
        if len(shapes) == count:
            return shapes
    return [None] * count


def can_run(module: nn.Module, run: Callable[[Any], Any], apart: Apart) -> bool:
    """Whether the module takes the most padded sample."""
    row = min(apart.rows, key=lambda row: sum(h.each[apart.order[row]] for h in apart.lengths))
    with suppress(Exception), _without_a_trace(module):
        run(apart.arguments(row))
        return True
    return False


class TogetherError(Exception):
    """The model's result for a batch is not its results for the samples, side by side."""


def module_apart(module: nn.Module, run: Callable[..., Any], apart: Apart, is_asked: bool) -> Any:
    """Only where the user has asked for it is a loss the mean of the samples' own.

    `run` takes a sample's arguments, and whether only the shapes of its result are wanted.
    """
    results = [run(apart.arguments(row)) for row in apart.rows]
    leaves = [leaves_of(result) for result in results]
    if len({len(own) for own in leaves}) > 1:
        raise ValueError(
            f"mask_model cannot join what {type(module).__name__} returns for each sample, since "
            "the number of tensors differs. Run a module alone that returns a fixed number."
        )
    columns, first = list(zip(*leaves, strict=True)), apart.rows[0]
    tensors = [parts[0] for parts in columns if isinstance(parts[0], Tensor)]
    doubled = padded = [None] * len(columns)
    # Two copies of a sample show which axis is the batch, unless only the first can be.
    if any(not x.ndim or x.shape[0] != 1 or 1 in x.shape[1:2] for x in tensors) and apart.batch:
        doubled = _shapes(module, run, apart.arguments(first, copies=2), len(columns))
    if any(max(holds.each) < holds.size for holds in apart.lengths):
        padded = _shapes(module, run, apart.arguments(first, is_cropped=False), len(columns))
    joined = []
    for parts, twice, sizes in zip(columns, doubled, padded, strict=True):
        own = parts[0]
        if not isinstance(own, Tensor):
            joined.append(own if len(set(parts)) == 1 else list(parts))
        elif not (own.ndim or twice or own.is_floating_point()) and len({*map(int, parts)}) == 1:
            joined.append(own)  # a setting, such as a window's width
        elif not any(part.ndim for part in parts) and not twice:
            if len(parts) > 1 and not is_asked:
                raise TogetherError
            stacked = torch.stack(parts)
            joined.append(stacked.mean() if own.is_floating_point() else stacked.sum())
        elif twice == own.shape and all(torch.equal(own, part) for part in parts):
            joined.append(own)  # it has nothing to do with the batch
        elif not is_asked and sum(map(operator.ne, twice or (), own.shape)) > 1:
            raise TogetherError  # as each sample against each other is
        else:
            joined.append(apart.join(parts, _batch_axis(own, twice, apart), sizes or ()))
    remaining = iter(joined)
    return mapped(lambda _: next(remaining), results[0])


def _batch_axis(own: Tensor, twice: torch.Size | None, apart: Apart) -> int | None:
    if twice is not None and len(twice) != own.ndim:
        return None
    grown = [axis for axis, size in enumerate(twice or ()) if size != own.shape[axis]]
    single = [axis for axis, size in enumerate(own.shape) if size == 1]
    return next(iter(grown or single), 0 if len(apart.order) == 1 else None)
