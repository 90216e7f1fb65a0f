"""How tags pass through the operations that are not masked themselves.

A rule says where each axis of an input goes. Without a rule, an operation is taken to keep its
inputs' axes where broadcasting would put them, and a padded axis that changes its size is lost.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .resizing import pad
from .spans import find_spans
from .tags import BATCH, MOVED, Extent, Extents, Mark, Origin, Tag


class Call(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tagged: list[tuple[Tensor, Tag]]
    extents: Extents

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def axes(self, position: int, x: Tensor, default: Any = None) -> list[int]:
        dim = self.get(position, "dim", "dims", "axis", default=default)
        if dim is None or isinstance(dim, (bool, Tensor)):
            return list(range(x.ndim))
        return [a % max(x.ndim, 1) for a in (dim if isinstance(dim, (list, tuple)) else [dim])]


Rule = Callable[[Call, Tensor, Tag, Tensor], Tag]
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def follow(call: Call, y: Tensor) -> Tag:
    """The tag of one output."""
    rule = _RULES.get(call.name, _broadcast)
    tags = [rule(call, x, tag, y) for x, tag in call.tagged]
    if len(tags) == 1:
        return tags[0]
    marks = dict.fromkeys(mark for tag in tags for mark in tag.marks)
    certain = {(mark.what, mark.number) for mark in marks if not mark.is_guess}
    marks = {m: None for m in marks if not (m.is_guess and (m.what, m.number) in certain)}
    hidden = {m: None for tag in tags for m in tag.hidden if (m.what, m.number) not in certain}
    if rule is _broadcast:  # as in a residual sum, where one operand shows where the samples lie
        for (x, _), tag in zip(call.tagged, tags, strict=True):
            axes = {m.axis for m in tag.marks if isinstance(m.what, Extent) and not m.is_guess}
            if x.shape == y.shape and axes and not tag.hidden:
                marks = {m: None for m in marks if m.what != MOVED or m.axis not in axes}
                hidden = {}
    origins = {tag.origin for tag in tags}
    return Tag(tuple(marks), tuple(hidden), origins.pop() if len(origins) == 1 else Origin.MASKED)


def _moved(mark: Mark, axis: int, y: Tensor) -> list[Mark]:
    return [] if y.shape[axis] == 1 or mark.what == BATCH else [Mark(axis, y.shape[axis], MOVED)]


def _map(tag: Tag, x: Tensor, y: Tensor, places: Sequence[int | None]) -> Tag:
    """Send each axis of `x` to its place in `y`, or drop it."""
    marks = []
    for mark in tag.marks:
        if (axis := places[mark.axis]) is None:
            continue
        if y.shape[axis] == x.shape[mark.axis]:
            marks.append(mark.at(axis))
        elif x.shape[mark.axis] != 1:
            marks += _moved(mark, axis, y)
    return Tag(tuple(marks), tag.hidden, tag.origin)


def _as_data(tag: Tag) -> Tag:
    return Tag(tag.marks, tag.hidden) if tag.origin == Origin.MASKED else tag


def _broadcast(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if x.shape == y.shape:
        return tag
    extra = y.ndim - x.ndim
    if extra == 0 or (
        extra > 0 and all(s in (1, t) for s, t in zip(x.shape, y.shape[extra:], strict=True))
    ):
        return _map(tag, x, y, range(extra, y.ndim))
    return _restore(Tag((), tag.marks + tag.hidden, tag.origin), y) if y.ndim else Tag()


def _restore(tag: Tag, y: Tensor) -> Tag:
    """A lost axis is back if its size is there again, and leaves no choice."""
    marks, hidden = list(tag.marks), []
    for mark in tag.hidden:
        taken = {known.axis for known in marks}
        free = [a for a, size in enumerate(y.shape) if size == mark.size and a not in taken]
        if mark.what == BATCH and free[:1] == [0]:
            free = [0]
        if len(free) == 1 and mark.what != MOVED:
            marks.append(Mark(free[0], mark.size, mark.what, mark.number))
        else:
            hidden.append(mark)
    return Tag(tuple(marks), tuple(hidden), tag.origin)


def _first_only(rule: Rule) -> Rule:
    def apply(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
        own = call.tagged[0][1].origin
        return rule(call, x, tag, y) if x is call.get(0, "input", "query") else Tag(origin=own)

    return apply


_rule("to type_as expand_as")(_first_only(_broadcast))


@_rule("new_zeros new_ones new_empty new_full new_tensor new")
def _fresh(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return tag if x.shape == y.shape else Tag()


@_rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as ravel")
@_first_only
def _reshape(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if x.shape == y.shape:
        return tag
    marks, split = [], []
    for mark in tag.marks:
        step = mark.inner * math.prod(x.shape[mark.axis + 1 :])
        for axis, size in enumerate(y.shape):
            own = math.prod(y.shape[axis + 1 :])
            if step and own and step % own == 0 and (own * size) % (step * mark.size) == 0:
                marks.append(mark._replace(axis=axis, inner=step // own))
                break
        else:
            split.append(mark)
    restored = _restore(Tag(tuple(marks), tag.hidden, tag.origin), y)
    return restored._replace(hidden=(*restored.hidden, *split))


@_rule("transpose swapaxes swapdims permute movedim moveaxis t T mT mH")
def _permute(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    # The same call on a tensor whose sizes number its axes.
    probe = torch.empty(tuple(range(x.ndim)), device="meta")
    member = getattr(probe, call.name)
    order = (member(*call.args[1:], **call.kwargs) if callable(member) else member).shape
    return _map(tag, x, y, [order.index(axis) for axis in range(x.ndim)])


def reduced(tag: Tag, x: Tensor, y: Tensor, axes: Sequence[int]) -> Tag:
    kept = [axis for axis in range(x.ndim) if axis not in axes or y.ndim == x.ndim]
    if len(kept) != y.ndim:
        return Tag()
    result = _map(tag, x, y, [None if a in axes else kept.index(a) for a in range(x.ndim)])
    if any(mark.is_guess for mark in tag.padded(axes)):  # was that the padded axis, or the other?
        marks = [Mark(m.axis, m.size, MOVED) if m.is_guess else m for m in result.marks]
        return result._replace(marks=tuple(marks))
    return result


@_rule("sum mean nansum nanmean prod amax amin max min argmax argmin var std var_mean std_mean")
@_rule("any all logsumexp median count_nonzero select unbind")
def _reduce(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if isinstance(call.get(1, "other"), Tensor):
        return _broadcast(call, x, tag, y)
    return reduced(tag, x, y, call.axes(1, x, 0 if call.name == "unbind" else None))


@_rule("norm linalg_norm linalg_vector_norm")
def _norm(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return reduced(tag, x, y, call.axes(2, x))


@_rule("primitive")
@_first_only
def _primitive(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    slices = next((argument for argument in call.args if hasattr(argument, "is_pooled")), None)
    if x.shape == y.shape:
        return _as_data(tag)
    return reduced(tag, x, y, [x.ndim - 1] if slices is None else slices.axes)


def without_channels(tag: Tag, axis: int) -> Tag:
    """A layer has mixed this axis, so it was not the padded one."""
    is_settled = any(mark.is_guess for mark in tag.padded([axis]))
    marks = [mark for mark in tag.marks if mark.axis != axis]
    if is_settled and sum(mark.is_guess and not mark.number for mark in marks) == 1:
        marks = [mark._replace(is_guess=False) for mark in marks]
    return _as_data(tag._replace(marks=tuple(marks)))


@_rule("linear")
@_first_only
def _linear(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return without_channels(tag, x.ndim - 1)


@_rule("layer_norm rms_norm scaled_dot_product_attention")
@_first_only
def _keeps_the_first(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return _as_data(_map(tag, x, y, range(x.ndim)))


@_rule("multi_head_attention_forward")
@_first_only
def _attention(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return without_channels(tag, x.ndim - 1) if x.shape == y.shape else Tag()


@_rule("embedding one_hot view_as_real")
@_first_only
def _appends_an_axis(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return Tag(tag.marks, tag.hidden)


@_rule("matmul bmm mm baddbmm addmm")
def _multiply(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    operands = [*call.args, *call.kwargs.values()]
    left, right = [operand for operand in operands if isinstance(operand, Tensor)][-2:]
    if min(left.ndim, right.ndim) < 2 or (x is not left and x is not right):
        return _broadcast(call, x, tag, y)
    marks: list[Mark] = []
    for operand, summed in ((left, x.ndim - 1), (right, x.ndim - 2)):
        if x is operand:
            marks += _map(without_channels(tag, summed), x, y, range(y.ndim - x.ndim, y.ndim)).marks
    return Tag(tuple(dict.fromkeys(marks)), tag.hidden)


@_rule("einsum")
def _einsum(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    equation, *operands = call.args
    if not isinstance(equation, str) or "->" not in equation:
        return _restore(Tag((), tag.marks + tag.hidden), y)

    def letters(term: str, rank: int) -> list[Any]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - rank, 0), *tail]

    inputs, output = equation.replace(" ", "").split("->")
    operands = list(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    kept = letters(output, y.ndim)
    marks: list[Mark] = []
    for term, operand in zip(inputs.split(","), operands, strict=True):
        if operand is x:
            places = [kept.index(c) if c in kept else None for c in letters(term, x.ndim)]
            marks += _map(tag, x, y, places).marks
    return Tag(tuple(dict.fromkeys(marks)), tag.hidden)


@_rule("stack")
def _stack(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    (new,) = call.axes(1, y, 0)
    result = _map(tag, x, y, [axis + (axis >= new) for axis in range(x.ndim)])
    # Steps that a loop took one by one have come together again, or else something else has.
    if not tag.padded(range(x.ndim)) and any(
        y.shape[new] in e.mask.shape[1:] for e in call.extents.all
    ):
        return result._replace(marks=(*result.marks, Mark(new, y.shape[new], MOVED)))
    return result


def _replace(
    call: Call, tag: Tag, axis: int, y: Tensor, change: Callable[[Tensor, int], Tensor | None]
) -> Tag:
    """Do to the masks along an axis of `y` what was done to the tensor. None means unknown."""
    marks = [mark for mark in tag.marks if mark.axis != axis]
    for mark in tag.padded([axis]):
        is_whole = isinstance(mark.what, Extent) and mark.inner == 1
        new = change(mark.what.mask, mark.number + 1) if is_whole else None  # type: ignore[union-attr]
        if new is None or new.shape[mark.number + 1] != y.shape[axis]:
            marks += _moved(mark, axis, y)
            continue
        extent = call.extents.of(new)
        marks = [
            m._replace(what=extent) if m.what is mark.what and m.number != mark.number else m
            for m in marks
        ]
        marks.append(mark._replace(size=y.shape[axis], what=extent))
    return tag._replace(marks=tuple(marks))


def _is_flush(mask: Tensor, axis: int, at_start: bool) -> bool:
    start, length = find_spans(mask, mask.shape, range(1, mask.ndim))[axis]
    return bool(
        ((start == 0 if at_start else start + length == mask.shape[axis]) | (length == 0)).all()
    )


def _padded_mask(mask: Tensor, axis: int, before: int, after: int) -> Tensor:
    amounts = [0] * (2 * (mask.ndim - 1))
    amounts[2 * (mask.ndim - 1 - axis) : 2 * (mask.ndim - axis)] = before, after
    return pad(mask, mask, amounts, "constant", 0)[1]


@_rule("cat concat concatenate")
def _cat(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if x.ndim != y.ndim:
        return Tag(origin=tag.origin)
    (axis,), parts = call.axes(1, y, 0), call.get(0, "tensors")
    if x.shape == y.shape or not any(mark.axis == axis for mark in tag.marks):
        return tag
    if not tag.padded([axis]):  # the batch, as for two views of each sample
        is_tiled = all(any(part is t for t, _ in call.tagged) for part in parts)
        is_tiled = is_tiled and all(part.shape == x.shape for part in parts)
        return tag if is_tiled else _map(tag, x, y, range(x.ndim))
    is_alone = sum(bool(other.padded([axis])) for _, other in call.tagged) == 1
    place = next(number for number, part in enumerate(parts) if part is x)
    before = sum(part.shape[axis] for part in parts[:place] if part.ndim == y.ndim)
    after = y.shape[axis] - before - x.shape[axis]

    def extend(mask: Tensor, own: int) -> Tensor | None:
        touches = [_is_flush(mask, own, side) for side, n in ((True, before), (False, after)) if n]
        return _padded_mask(mask, own, before, after) if is_alone and all(touches) else None

    return _replace(call, tag, axis, y, extend)


def _slice(call: Call, tag: Tag, axis: int, y: Tensor, cut: slice, size: int) -> Tag:
    start, stop, step = cut.indices(size)
    if (start, stop, step) == (0, size, 1):
        return tag

    def crop(mask: Tensor, own: int) -> Tensor | None:
        if stop <= start or (cut.start or 0) < 0 or (step > 1 and not _is_flush(mask, own, True)):
            return None
        cropped = _padded_mask(mask, own, -start, stop - size)
        cropped = cropped[(*[slice(None)] * own, slice(None, None, step))]
        # A stop from the front may be a constant, or another tensor's padded length. It is
        # taken for the second only if that is the one mask of this shape so far.
        if stop < size and cut.stop > 0:
            alike = [e for e in call.extents.all if e.mask.shape == cropped.shape]
            return cropped if alike == [call.extents.find(cropped)] else None
        return cropped

    return _replace(call, tag, axis, y, crop)


def _select_rows(call: Call, tag: Tag, x: Tensor, rows: Any) -> Tag:
    """The same tensor with other samples, as after sorting by length."""
    batch = tag.batch()
    assert batch is not None
    is_tensor = isinstance(rows, Tensor)
    chosen = batch.numbers(x.shape, x.new_empty([0] * x.ndim, device="cpu")).flatten()
    chosen = chosen[rows.cpu() if is_tensor else rows]
    marks = [
        m._replace(what=call.extents.of(m.what.mask[chosen])) if isinstance(m.what, Extent) else m
        for m in tag.marks
        if m.axis != batch.axis
    ]
    return tag._replace(marks=(Mark(batch.axis, len(chosen), BATCH), *marks))


def _holds_only_the_batch(tag: Tag, axis: int) -> bool:
    return [mark.what for mark in tag.marks if mark.axis == axis] == [BATCH] and bool(tag.batch())


@_rule("__getitem__")
def _getitem(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    fancy = [part for part in index if isinstance(part, (Tensor, list))]
    if x is not call.args[0]:  # an index, such as ids into a table
        is_lookup = len(index) == 1 and x.dtype != torch.bool
        return Tag(tag.marks, tag.hidden) if is_lookup else Tag((), tag.marks + tag.hidden)
    if len(fancy) > 1 or any(isinstance(part, Tensor) and part.ndim > 1 for part in fancy):
        return Tag((), tuple(m if m.what == BATCH else m._replace(what=MOVED) for m in tag.marks))
    ellipsis = next((i for i, part in enumerate(index) if part is ...), len(index))
    used = sum(part is not None and part is not ... for part in index)
    index[ellipsis : ellipsis + 1] = [slice(None)] * (x.ndim - used)
    places: list[int | None] = []
    cuts, place = [], 0
    for part in index:
        is_dropped = isinstance(part, int) or (isinstance(part, Tensor) and not part.ndim)
        if part is not None:
            if not is_dropped and not (isinstance(part, slice) and part == slice(None)):
                if _holds_only_the_batch(tag, len(places)):
                    tag = _select_rows(call, tag, x, part)
                else:
                    cuts.append((place, part, x.shape[len(places)]))
            places.append(None if is_dropped else place)
        place += not is_dropped
    if place != y.ndim:
        return Tag((), tag.marks + tag.hidden)
    kept = [mark.at(a) for mark in tag.marks if (a := places[mark.axis]) is not None]
    tag = tag._replace(marks=tuple(kept))
    for axis, cut, size in cuts:
        if isinstance(cut, slice):
            tag = _slice(call, tag, axis, y, cut, size)
        else:
            tag = _replace(call, tag, axis, y, lambda *_: None)
    return tag


@_rule("narrow")
def _narrow(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    (axis,), start = call.axes(1, x), int(call.get(2, "start"))
    if not tag.padded([axis]) or start < 0:
        return _map(tag, x, y, range(x.ndim))
    return _slice(call, tag, axis, y, slice(start, start + y.shape[axis]), x.shape[axis])


@_rule("flip")
def _flip(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    axes = [a % x.ndim for a in call.args[1:]] if len(call.args) > 2 else call.axes(1, x)
    for axis in axes:
        tag = _replace(call, tag, axis, y, Tensor.flip)
    return tag


@_rule("index_select")
@_first_only
def _index_select(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    (axis,) = call.axes(1, x)
    if _holds_only_the_batch(tag, axis):
        return _select_rows(call, tag, x, call.get(2, "index"))
    return _replace(call, tag, axis, y, lambda *_: None)


_AXIS_ARGUMENT = {"roll": 2, "take_along_dim": 2, "topk": 2, "repeat_interleave": 2}


@_rule("gather roll sort argsort topk take_along_dim scatter scatter_add repeat_interleave")
@_rule("fft_fft fft_rfft fft_ifft fft_irfft")
def _reorder(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if x.ndim != y.ndim:
        return Tag((), tag.marks + tag.hidden)
    position = 2 if call.name.startswith("fft") else _AXIS_ARGUMENT.get(call.name, 1)
    axes = call.axes(position, x, None if call.name == "roll" else -1)
    for axis in axes:
        if call.name == "repeat_interleave" and _holds_only_the_batch(tag, axis):
            rows = torch.arange(x.shape[axis], device="cpu")
            repeats = torch.as_tensor(call.get(1, "repeats")).cpu()
            return _select_rows(call, tag, x, rows.repeat_interleave(repeats))
        tag = _replace(call, tag, axis, y, lambda *_: None)
    return _map(tag, x, y, range(x.ndim)) if x is not call.get(0, "input") else tag


@_rule("unfold stft istft fold pixel_shuffle pixel_unshuffle grid_sample as_strided")
def _reframe(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    batch = [mark for mark in tag.marks if mark.what == BATCH and mark.axis == 0]
    lost = [Mark(0, 0, MOVED)] if tag.hidden or len(batch) < len(tag.marks) else []
    return Tag(tuple(batch), tuple(lost))


@_rule("_pad_packed_sequence")
def _unpack(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    if y.ndim < 2:
        return Tag()
    sizes, (batch, time) = call.args[1], (0, 1) if call.args[2] else (1, 0)
    mask = torch.arange(y.shape[batch], device="cpu").unsqueeze(1) < sizes
    extent = call.extents.of(torch.nn.functional.pad(mask, (0, y.shape[time] - len(sizes))))
    return Tag((Mark(batch, y.shape[batch], BATCH), Mark(time, y.shape[time], extent)))


@_rule("_pack_padded_sequence")
def _pack(call: Call, x: Tensor, tag: Tag, y: Tensor) -> Tag:
    return Tag()  # no padding is left
