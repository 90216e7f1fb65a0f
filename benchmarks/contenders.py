"""Each operation as this library does it, and as its peers do.

A form takes `x` and a `Masks`, from which it picks the dtype that it likes. Making that mask is
not timed. Hand-written forms guard against empty slices where that is cheap, and against NaN
padding only where their fastest form happens to.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

import torch
from torch import Tensor
from torch.nn import functional as F

import masked_layers as ml


class Masks:
    """One mask in every form that a contender might want, and the other inputs of a race."""

    def __init__(self, x: Tensor, shape: tuple[int, ...], share: float) -> None:
        self.x = x.detach()
        self.bool = torch.rand(shape, device=x.device) < share
        self.float = self.bool.to(x.dtype)
        self.weights = torch.rand_like(self.float)
        self.column, self.gate = self.bool[..., None], self.float[..., None]
        self.hidden = ~self.column
        self.row, self.row_gate = self.bool[:, None], self.float[:, None]

    @cached_property
    def target(self) -> Tensor:
        return torch.rand_like(self.x)

    @cached_property
    def labels(self) -> Tensor:
        """With -100 at excluded positions."""
        return torch.randint_like(self.bool, self.x.shape[-1], dtype=torch.int64).where(
            self.bool, -100
        )

    @cached_property
    def index(self) -> Tensor:
        return (torch.arange(self.x.shape[1], device=self.x.device) // 4).expand_as(self.bool)

    @cached_property
    def packed(self) -> Tensor:
        return self.x[self.bool].requires_grad_()

    @cached_property
    def layers(self) -> dict[str, torch.nn.Module]:
        channels = self.x.shape[1]
        layers = {
            "batch": ml.MaskedBatchNorm(channels),
            "group": ml.MaskedGroupNorm(8, channels),
            "instance": ml.MaskedInstanceNorm(channels, affine=True),
            "attention": ml.MaskedAttentionPool(self.x.shape[-1]),
        }
        return {name: layer.to(self.x.device) for name, layer in layers.items()}

    @cached_property
    def head(self) -> Tensor:
        return (torch.randn(16384, self.x.shape[-1], device=self.x.device) / 16).requires_grad_()

    def learned(self) -> list[Tensor]:
        """What else backward reaches, of the inputs that have been asked for."""
        made = vars(self)
        parameters = [p for layer in made.get("layers", {}).values() for p in layer.parameters()]
        return parameters + [made[name] for name in ("packed", "head") if name in made]


Form = Callable[[Tensor, Masks], Tensor]


@dataclass
class Contenders:
    ours: Form
    by_hand: list[Form]  # the fastest one counts
    selecting: Form | None = None  # the NaN-safe form, which races by hand and compiled
    shortcut: Form | None = None  # a matrix product for a mean; dropping rows before a projection
    torch_own: Form | None = None  # torch.masked, or linear_cross_entropy
    unmasked: Form | None = None
    mask_axes: list[int] = field(default_factory=lambda: [0, 1])  # none means all
    has_gradient: bool = True
    indexing: Form | None = None  # one more by hand, which the meta device cannot run
    prepare: Callable[[Tensor], Tensor] = torch.clone  # from standard normal values


def _count(m: Masks) -> Tensor:
    return m.gate.sum(1).clamp_min(1)


def _mean(x: Tensor, m: Masks) -> Tensor:
    return (x * m.gate).sum(1) / _count(m)


def _variance(x: Tensor, m: Masks) -> Tensor:
    count = m.gate.sum(1, True)
    centred = (x - (x * m.gate).sum(1, True) / count) * m.gate
    return (centred.square().sum(1, True) / (count - 1)).squeeze(1)


def _selecting_variance(x: Tensor, m: Masks) -> Tensor:
    count = m.gate.sum(1, True)
    centred = (x - x.where(m.column, 0).sum(1, True) / count).where(m.column, 0)
    return (centred.square().sum(1, True) / (count - 1)).squeeze(1)


def _standardize(x: Tensor, m: Masks) -> Tensor:
    count = m.gate.sum(1, True)
    centred = (x - (x * m.gate).sum(1, True) / count) * m.gate
    return centred * (centred.square().sum(1, True) / (count - 1) + 1e-8).rsqrt()


def _weighted(x: Tensor, m: Masks, total: Callable[[Tensor], Tensor]) -> Tensor:
    weights = (m.weights * m.float)[..., None]
    return total(weights) / weights.sum(1).clamp_min(1e-8)


def _last(x: Tensor, m: Masks) -> Tensor:
    position = x.shape[1] - 1 - m.float.flip(1).argmax(1)
    return x.gather(1, position[:, None, None].expand(-1, 1, x.shape[2])).squeeze(1)


def _segment_mean(x: Tensor, m: Masks) -> Tensor:
    batch, length, channels = x.shape
    index = m.index[..., None]
    total = x.new_zeros(batch, length // 4, channels).scatter_add_(
        1, index.expand_as(x), x * m.gate
    )
    return total / x.new_zeros(batch, length // 4, 1).scatter_add_(1, index, m.gate).clamp_min(1)


def _attention(x: Tensor, m: Masks) -> Tensor:
    layer = m.layers["attention"]
    scores = layer.score(layer.hidden(x).tanh()).masked_fill(m.hidden, -inf)
    return (scores.softmax(1).mT @ x).squeeze(1)


def _norm(kind: str, unmasked: Form) -> Contenders:
    def by_hand(x: Tensor, m: Masks, keep: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        layer, groups = m.layers[kind], 8 if kind == "group" else x.shape[1]
        axes = (0, 2, 3) if kind == "batch" else (2, 3)
        grouped, mask, gate = x.unflatten(1, (groups, -1)), m.row[:, None], m.row_gate[:, None]
        count = gate.sum(axes, True) * grouped.shape[2]
        mask = gate if keep is torch.mul else mask
        mean = keep(grouped, mask).sum(axes, True) / count
        centred = keep(grouped - mean, mask)
        variance = centred.square().sum(axes, True) / count
        if kind == "batch":
            layer.running_mean.lerp_(mean.detach().flatten(), 0.1)
            layer.running_var.lerp_((variance.detach() * count / (count - 1)).flatten(), 0.1)
        scale = (variance + 1e-5).rsqrt() * layer.weight.view(groups, -1, 1)
        return keep(torch.addcmul(layer.bias.view(groups, -1, 1), centred, scale), mask).flatten(
            1, 2
        )

    return Contenders(
        lambda x, m: m.layers[kind](x, m.bool),
        [lambda x, m: by_hand(x, m, torch.mul)],
        lambda x, m: by_hand(x, m, lambda values, mask: values.where(mask, 0)),
        unmasked=unmasked,
        mask_axes=[0, 2],
    )


def _elementwise(ours: Callable[..., Tensor], twin: Callable[..., Tensor]) -> Contenders:
    def multiplied(x: Tensor, m: Masks) -> Tensor:
        count = (m.float.sum() * x.shape[-1]).clamp_min(1)
        return (twin(x, m.target, reduction="none").sum(-1) * m.float).sum() / count

    return Contenders(
        lambda x, m: ours(x, m.target, m.bool),
        [multiplied],
        indexing=lambda x, m: twin(x[m.bool], m.target[m.bool]),
        unmasked=lambda x, m: twin(x, m.target),
    )


def _projected_loss(x: Tensor, m: Masks) -> Tensor:
    return F.cross_entropy(F.linear(x, m.head).flatten(0, 1), m.labels.flatten())


def _torchs_linear_cross_entropy(x: Tensor, m: Masks) -> Tensor:
    chunked = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(x.flatten(0, 1), m.head, m.labels.flatten(), options=chunked)


def _per_entry(ours: Form) -> Contenders:
    return Contenders(
        ours,
        [lambda x, m: (x * m.float).sum(-1) / m.float.sum(-1).clamp_min(1)],
        lambda x, m: x.where(m.bool, 0).sum(-1) / m.float.sum(-1).clamp_min(1),
        lambda x, m: torch.einsum("...l,...l->...", x, m.float) / m.float.sum(-1).clamp_min(1),
        lambda x, m: torch.masked.mean(x, -1, mask=m.bool),
        lambda x, m: x.sum(-1),
        mask_axes=[],
    )


def _filled(x: Tensor, m: Masks, value: float = -inf) -> Tensor:
    return torch.where(m.column, x, value)


def _biased(x: Tensor, m: Masks) -> Tensor:
    """The additive form, which is vectorised on the CPU where `where` is not."""
    return x + m.gate.log()


CONTENDERS = {
    "mean pool": Contenders(
        lambda x, m: ml.masked_pool(x, m.bool),
        [_mean],
        lambda x, m: _filled(x, m, 0).sum(1) / _count(m),
        lambda x, m: torch.bmm(m.row_gate, x).squeeze(1) / _count(m),
        lambda x, m: torch.masked.mean(x, 1, mask=m.column),
        lambda x, m: x.mean(1),
    ),
    "weighted mean pool": Contenders(
        lambda x, m: ml.masked_pool(x, m.bool, weights=m.weights),
        [lambda x, m: _weighted(x, m, lambda w: (x * w).sum(1))],
        lambda x, m: _weighted(x, m, lambda w: _filled(x * w, m, 0).sum(1)),
        lambda x, m: _weighted(x, m, lambda w: torch.bmm(w.mT, x).squeeze(1)),
        unmasked=lambda x, m: x.mean(1),
    ),
    "mean, per-entry mask": _per_entry(lambda x, m: ml.masked_mean(x, m.bool)),
    "mean, per-entry float mask": _per_entry(lambda x, m: ml.masked_mean(x, m.float)),
    "mean, channels first": Contenders(
        lambda x, m: ml.masked_mean(x, m.row),
        [lambda x, m: (x * m.row_gate).sum(2) / _count(m)],
        lambda x, m: x.where(m.row, 0).sum(2) / _count(m),
        lambda x, m: torch.bmm(x, m.gate).squeeze(2) / _count(m),
        lambda x, m: torch.masked.mean(x, 2, mask=m.row),
        lambda x, m: x.mean(2),
        mask_axes=[0, 2],
    ),
    "mean, pair mask": Contenders(
        lambda x, m: ml.masked_mean(x, m.column, (1, 2)),
        [lambda x, m: (x * m.gate).sum((1, 2)) / m.gate.sum((1, 2)).clamp_min(1)],
        lambda x, m: _filled(x, m, 0).sum((1, 2)) / m.gate.sum((1, 2)).clamp_min(1),
        lambda x, m: torch.einsum("bij,bijc->bc", m.float, x) / m.gate.sum((1, 2)).clamp_min(1),
        lambda x, m: torch.masked.mean(x, (1, 2), mask=m.column),
        lambda x, m: x.mean((1, 2)),
        mask_axes=[0, 1, 2],
    ),
    "mean by pattern": Contenders(
        lambda x, m: ml.masked_reduce(x, m.bool, "b l c, b l -> b c", "mean"), [_mean]
    ),
    "max pool": Contenders(
        lambda x, m: ml.masked_pool(x, m.bool, "max"),
        [lambda x, m: _biased(x, m).amax(1), lambda x, m: _biased(x, m).max(1).values],
        lambda x, m: _filled(x, m).amax(1),
        torch_own=lambda x, m: torch.masked.amax(x, 1, mask=m.column),
        unmasked=lambda x, m: x.amax(1),
    ),
    "last pool": Contenders(lambda x, m: ml.masked_pool(x, m.bool, "last"), [_last]),
    "attention pool": Contenders(lambda x, m: m.layers["attention"](x, m.bool), [_attention]),
    "segment mean": Contenders(
        lambda x, m: ml.masked_segment_pool(x, m.bool, m.index, x.shape[1] // 4), [_segment_mean]
    ),
    "variance": Contenders(
        lambda x, m: ml.masked_var(x, m.column, 1),
        [_variance],
        _selecting_variance,
        torch_own=lambda x, m: torch.masked.var(x, 1, correction=1, mask=m.column),
        unmasked=lambda x, m: x.mean(1),
    ),
    "standardize": Contenders(lambda x, m: ml.masked_standardize(x, m.column, 1), [_standardize]),
    "argmax": Contenders(
        lambda x, m: ml.masked_argmax(x, m.column, 1),
        [lambda x, m: _biased(x, m).max(1).indices],
        has_gradient=False,
    ),
    "median": Contenders(
        lambda x, m: ml.masked_median(x, m.column, 1),
        [lambda x, m: _filled(x, m, torch.nan).nanmedian(1).values],
    ),
    "softmax": Contenders(
        lambda x, m: ml.masked_softmax(x, m.row),
        [lambda x, m: (x + m.row_gate.log()).softmax(-1)],
        lambda x, m: x.where(m.row, -inf).softmax(-1),
        torch_own=lambda x, m: torch.masked.softmax(x, -1, mask=m.row),
        unmasked=lambda x, m: x.softmax(-1),
        mask_axes=[0, 2],
    ),
    "logsumexp": Contenders(
        lambda x, m: ml.masked_logsumexp(x, m.column, 1), [lambda x, m: _biased(x, m).logsumexp(1)]
    ),
    "fill_padding": Contenders(
        lambda x, m: ml.fill_padding(x, m.bool), [lambda x, m: _filled(x, m, 0)]
    ),
    "unpad": Contenders(lambda x, m: ml.unpad(x, m.bool), [lambda x, m: x[m.bool]]),
    "repad": Contenders(
        lambda x, m: ml.repad(m.packed, m.bool),
        [lambda x, m: torch.zeros_like(x).index_put_((m.bool,), m.packed)],
    ),
    "batch norm": _norm("batch", lambda x, m: F.batch_norm(x, None, None, training=True)),
    "group norm": _norm("group", lambda x, m: F.group_norm(x, 8)),
    "instance norm": _norm("instance", lambda x, m: F.instance_norm(x)),
    "squared error": _elementwise(ml.masked_mse_loss, F.mse_loss),
    "Huber loss": _elementwise(ml.masked_huber_loss, F.huber_loss),
    "binary cross-entropy": _elementwise(
        ml.masked_binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits
    ),
    "cross-entropy": Contenders(
        lambda x, m: ml.masked_cross_entropy(x, m.labels),
        [
            lambda x, m: F.cross_entropy(x.flatten(0, 1), m.labels.flatten()),
            lambda x, m: F.cross_entropy(x[m.bool], m.labels[m.bool]),
        ],
    ),
    "linear cross-entropy": Contenders(
        lambda x, m: ml.masked_linear_cross_entropy(x, m.head, m.labels),
        [],
        _projected_loss,
        lambda x, m: F.cross_entropy(F.linear(x[m.bool], m.head), m.labels[m.bool]),
        _torchs_linear_cross_entropy if hasattr(F, "linear_cross_entropy") else None,
    ),
}
