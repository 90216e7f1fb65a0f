"""torch's losses. A mean or a sum runs over the included entries of the whole batch."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...._functional.reductions import masked_mean
from ...sliding.spans import beside
from ..call import Call, fill, from_right
from ..layout import ApartError, Layout, UnsureError
from ..registry import rule, taking_sizes
from ..sizes import plain


def _arguments(call: Call) -> dict[str, Any]:
    bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    if any(bound.arguments.get(old) is not None for old in ("size_average", "reduce")):
        raise UnsureError("it is given size_average or reduce")
    return bound.arguments


def _reduced(call: Call, each: Tensor, mask: Tensor, layout: Layout, reduction: str) -> Tensor:
    if reduction == "none":
        return call.give(each, layout)
    if reduction == "mean":
        total = masked_mean(each, beside(mask, each), None, eps=0)
    else:
        total = fill(each, mask).sum()
    if reduction == "batchmean":
        total = total / mask.expand(each.shape).reshape(len(each), -1).any(1).sum().item()
    return call.give(total, Layout(is_pooled=True))


def _mask(call: Call, layout: Layout, shape: torch.Size) -> Tensor:
    call.check_backward_follows()
    return layout.included(shape, layout.padded())


_POINTWISE = """F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy
    F.binary_cross_entropy_with_logits F.kl_div F.soft_margin_loss F.poisson_nll_loss"""


@rule(_POINTWISE, lambda f, x: f(x.sigmoid(), x.detach().cos().abs(), reduction="none").mean(2))
def pointwise_loss(call: Call, x: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    given = _arguments(call)
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    shape = torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    layout = call.meet([(t, from_right(t)) for t in tensors], range(-len(shape), 0))
    if not layout.padded():
        return call.give(
            call.run(), layout if given["reduction"] == "none" else Layout(is_pooled=True)
        )
    if given.get("weight") is not None and "entropy" not in call.name:
        raise UnsureError("it divides by its weights")
    mask = _mask(call, layout, shape)
    harmless = {name: fill(given[name].expand(shape), mask, 0.5) for name in ("input", "target")}
    each = call.function(**given | harmless | {"reduction": "none"})
    return _reduced(call, each, mask, layout, given["reduction"])


@rule("F.cross_entropy F.nll_loss", lambda f, x: f(x, x.cos().argmax(1), reduction="none").mean(1))
@taking_sizes
def class_loss(call: Call, x: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    given, classes = _arguments(call), min(1, x.ndim - 1)
    positions = [axis for axis in range(x.ndim) if axis != classes]
    is_soft = target.ndim == x.ndim
    if any(call.varies(value) for name, value in given.items() if name != "ignore_index"):
        raise ApartError("it is given a size that differs between the samples")
    if call.varies(ignored := given["ignore_index"]):  # as an answer beyond the text's end is
        own = call.layout(target).spread(call.each(ignored), target.shape)
        given["ignore_index"] = plain(ignored)
        given["target"] = target.masked_fill(target == beside(own, target), plain(ignored))
        target = call.give(given["target"], call.layout(target))
    layout = call.meet(
        [(x, range(x.ndim)), (target, range(x.ndim) if is_soft else positions)], positions
    )
    if call.layout(x).padded([classes]):  # as in choosing a position
        if is_soft or given.get("label_smoothing"):
            raise UnsureError("its classes are padded, and all of them count")
        given["input"] = call.filled(x, [classes], torch.finfo(x.dtype).min)
    if not layout.padded():
        pooled = Layout(is_pooled=True)
        return call.give(call.function(**given), layout if given["reduction"] == "none" else pooled)
    mask = _mask(call, layout, torch.Size([x.shape[axis] for axis in positions]))
    if is_soft:
        each = call.function(**given | {"reduction": "none"})
        return _reduced(call, each, mask, layout, given["reduction"])
    labels = target.masked_fill(beside(~mask, target), given["ignore_index"])
    y = call.function(**given | {"target": labels})
    return call.give(y, layout if y.ndim else Layout(is_pooled=True))


def _aligning(f: Any, x: Tensor) -> Tensor:
    lengths, labels = (x[:, 0] * 0 + 1).sum(1).long(), (x[:, 0, :2] > 0).long() + 1
    return f(x.permute(2, 0, 1).log_softmax(2), labels, lengths, lengths * 0 + 2, reduction="none")


@rule("F.ctc_loss", _aligning)
def ctc_loss(call: Call, log_probs: Tensor, *_: Any, **__: Any) -> Any:
    """It is told each sample's length, as it would be alone."""
    given, y = _arguments(call), call.run()
    if not isinstance(given["input_lengths"], Tensor):
        raise UnsureError("its lengths are no tensor")
    return call.give(
        y, call.layout(log_probs).moved([None, 0, None], 1) if y.ndim else Layout(is_pooled=True)
    )
