"""Every public operation in one form, each with an oracle that runs torch on the unpadded data.

An operation maps `x` [B, L, C] and a mask [B, L], and perhaps weights [B, L], to one tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import masked_layers as ml

from . import geometry

CHANNELS = 4


@dataclass
class Operation:
    name: str  # the public name, then perhaps a variant after a colon
    call: Callable  # (x, mask, weights, layer)
    oracle: Callable  # the same, in float64 with a bool mask and weights that are never None
    layer: Callable | None = None
    weighted: bool = False
    result: str = "float"  # or "same" as x, "sum", "index", "loss", "bool"
    empty: float = 0
    per_position: bool = False

    def build(self, device="cpu", dtype=torch.float64):
        return Bound(self).to(device, dtype)


class Bound(nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.call, self.layer = operation.call, operation.layer and operation.layer()
        generator = torch.Generator().manual_seed(1)
        for parameter in self.parameters():  # eighths, which every dtype holds exactly
            parameter.data = (
                torch.randint(1, 9, parameter.shape, generator=generator, device="cpu") / 8
            )

    def forward(self, x, mask, weights=None):
        return self.call(x, mask, weights, self.layer)


def per_row(function, empty=0.0):
    def oracle(x, mask, weights, layer):
        like = function(x.new_ones(3, x.shape[-1]), x.new_ones(3, 1), layer)
        return torch.stack(
            [
                function(row[m], w[m][:, None], layer) if m.any() else torch.full_like(like, empty)
                for row, m, w in zip(x, mask, weights, strict=True)
            ]
        )

    return oracle


def scattered(packed, mask, fill=0.0):
    return packed.new_full(mask.shape + packed.shape[1:], fill).index_put((mask,), packed)


def per_position(function, fill=0.0):
    def oracle(x, mask, weights, layer):
        rows = [
            (row[m], w[m][:, None]) for row, m, w in zip(x, mask, weights, strict=True) if m.any()
        ]
        return scattered(torch.cat([function(*row, layer) for row in rows]), mask, fill)

    return oracle


def column(tensor):
    return None if tensor is None else tensor[..., None]


def is_included(x, mask):
    return torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask != 0


def along_length(function, **options):
    def call(x, mask, weights, layer):
        given = {} if weights is None else {"weights": column(weights)}
        return function(x, column(mask), 1, **given, **options)

    return call


def mean(v, w, _=None, eps=0.0):
    return (v * w).sum(0) / (w.sum() + eps)


def variance(v, w, _=None, correction=1):
    if len(v) == 1:
        return v[0] * 0
    return torch.cov(v.T, aweights=w[:, 0], correction=correction).diagonal()


def deviation(v, w, _=None, correction=1):
    return variance(v, w, correction=correction).sqrt() if len(v) > 1 else v[0] * 0


def places(v):
    return torch.arange(1, len(v) + 1, device=v.device)[:, None]


POOLS = {
    "mean": mean,
    "sum": lambda v, w, _=None: (v * w).sum(0),
    "std": deviation,
    "mean_sqrt_len": lambda v, w, _=None: (v * w).sum(0) / w.sum().sqrt(),
    "position_weighted": lambda v, w, _=None: mean(v, w * places(v)),
    "max": lambda v, w, _=None: v.amax(0),
    "min": lambda v, w, _=None: v.amin(0),
    "first": lambda v, w, _=None: v[0],
    "last": lambda v, w, _=None: v[-1],
    "logsumexp": lambda v, w, _=None: v.logsumexp(0),
}
SELECTING_MODES = ("max", "min", "first", "last")


def empty_pool(mode):
    return -math.inf if mode == "logsumexp" else 0.0


def pool_options(mode):
    result = "same" if mode in SELECTING_MODES else "sum" if mode == "sum" else "float"
    weighted = mode not in (*SELECTING_MODES, "logsumexp")
    return {"weighted": weighted, "result": result, "empty": empty_pool(mode)}


def pool(mode):
    def call(x, mask, weights, _):
        return ml.masked_pool(x, mask, mode, weights=weights)

    return Operation(
        f"masked_pool:{mode}", call, per_row(POOLS[mode], empty_pool(mode)), **pool_options(mode)
    )


def segment_pool(mode):
    """Included positions go to segments 0 and 1 in turn, and segment 2 stays empty."""

    def call(x, mask, weights, _):
        included = is_included(x, mask)
        included = included.expand(-1, x.shape[1]) if included.shape[1] == 1 else included
        index = torch.where(included, (included.cumsum(-1) + 1) % 2, -99)
        return ml.masked_segment_pool(x, mask, index, 3, mode, weights=weights)

    def segments(v, w, _):
        nothing = torch.full_like(v[0], empty_pool(mode))
        pooled = [POOLS[mode](v[s::2], w[s::2]) if len(v) > s else nothing for s in (0, 1)]
        return torch.stack([*pooled, nothing])

    return Operation(
        f"masked_segment_pool:{mode}",
        call,
        per_row(segments, empty_pool(mode)),
        **pool_options(mode),
    )


def locate(pick):
    def oracle(x, mask, *_):
        none = torch.full((x.shape[-1],), -1, device=x.device)
        rows = zip(x, mask, strict=True)
        return torch.stack(
            [m.nonzero()[pick(row[m], 0), 0] if m.any() else none for row, m in rows]
        )

    return oracle


def attention(v, _, layer):
    scores = layer.score(layer.hidden(v).tanh()).softmax(0)
    heads = list(zip(v.chunk(2, 1), scores.split(1, 1), strict=True))
    means = [mean(*head) for head in heads]
    spreads = [deviation(*head, correction=0) for head in heads] if layer.std else []
    return torch.cat(means + spreads)


def channels_first(x, mask, _, layer):
    return layer(x.mT, mask).mT


def batch_norm(x, mask, _, layer):
    running = (None, None) if layer.training else (layer.running_mean, layer.running_var)
    return scattered(
        F.batch_norm(x[mask], *running, layer.weight, layer.bias, layer.training), mask
    )


def group_norm(groups):
    def normalise(v, _, layer):
        return torch.group_norm(v.T[None], groups, layer.weight, layer.bias)[0].T

    return per_position(normalise)


def average(losses, weights, mask, how):
    """`losses` and `weights` are packed, [count, K] and [count, 1]."""
    weights, sizes = weights.expand_as(losses), [n for n in mask.sum(1).tolist() if n]
    if how == "token":
        return (losses * weights).sum() / weights.sum()
    rows = zip((losses * weights).split(sizes), weights.split(sizes), strict=True)
    return sum(v.sum() / (w.sum() if how == "sequence" else 1) for v, w in rows) / len(sizes)


def averaged(how):
    return Operation(
        f"average_loss:{how}",
        lambda x, m, w, _: ml.average_loss(x, m, weights=w, average=how),
        lambda x, m, w, _: average(x[m], w[m][:, None], m, how),
        weighted=True,
        result="loss",
    )


def elementwise(name, twin, how="token"):
    """The target is a part of `x`, so it holds garbage in the padding too."""

    def call(x, mask, weights, _):
        return getattr(ml, name)(x[..., :2], x[..., 2:], mask, weights=weights, average=how)

    def oracle(x, mask, weights, _):
        losses = twin(x[mask][:, :2], x[mask][:, 2:], reduction="none")
        return average(losses, weights[mask][:, None], mask, how)

    return Operation(name, call, oracle, weighted=True, result="loss")


def labels(x, mask):
    return torch.where(is_included(x, mask), (x[..., 0] > 0).long() + (x[..., 1] > 0).long(), 777)


def cross_entropy(x, mask, weights, layer):
    logits = x[mask] if layer is None else layer(x[mask])
    losses = F.cross_entropy(logits, labels(x, mask)[mask], reduction="none")
    return average(losses[:, None], weights[mask][:, None], mask, "token")


def linear_cross_entropy(x, mask, weights, layer):
    head, bias = layer.weight, layer.bias
    hidden = x if x.is_floating_point() else x.to(head.dtype)
    return ml.masked_linear_cross_entropy(
        hidden, head, labels(x, mask), mask, bias=bias, weights=weights
    )


def repadded(x, mask, *_):
    return ml.repad(ml.unpad(x, mask), mask)


def masked_by_ones(x, mask, *_):
    return scattered(x[mask], mask)


def standardize(v, w, _):
    return (v - mean(v, w)) / (variance(v, w) + 1e-8).sqrt()


def eps_mean(eps):
    return per_row(lambda v, w, _: mean(v, w, eps=eps))


def apply_layer(x, mask, weights, layer):
    return layer(x, mask) if weights is None else layer(x, mask, weights)


def apply_along_length(x, mask, weights, layer):
    return layer(x, column(mask), column(weights))


def reduction(name, oracle, **options):
    return Operation(name, along_length(getattr(ml, name)), oracle, **options)


def norm(name, layer, oracle):
    return Operation(name, channels_first, oracle, layer, per_position=True)


def top_three(v, *_):
    best = v.sort(stable=True, dim=0, descending=True).values[:3]
    return F.pad(best, (0, 0, 0, 3 - len(best)))


def discounted(v, *_):
    lags = places(v).T - places(v)
    return (0.75 ** lags.to(v.dtype)).triu() @ v


def filled_forward(x, mask, *_):
    rows = []
    for row, included in zip(x, mask, strict=True):
        values = [torch.zeros_like(row[0])]
        for value, is_included in zip(row, included, strict=True):
            values.append(value if is_included else values[-1])
        rows.append(torch.stack(values[1:]))
    return torch.stack(rows)


def points(x):
    return x[..., :3]


def targets(x):
    """Parts of `x`, so that they hold garbage in the padding too."""
    return x[..., 1:]


def corners(x):
    """A channel is one coordinate, or autograd would add up rounded gradients that cancel."""
    first, second, third = x.split([2, 1, 1], -1)
    return F.pad(first, (0, 1), value=1), F.pad(second, (2, 0)), F.pad(third, (0, 2), value=-1)


def anchors(x):
    """Made on the device, since a copy from the host would wait."""
    numbers = torch.arange(3, device=x.device)
    return (numbers[:2, None] != numbers).to(x.dtype)


def nearest_two(v, *_):
    nearest = geometry.distances(points(v), points(v)).sort(stable=True).values[:, 1:3]
    return F.pad(nearest, (0, 2 - nearest.shape[1]))


def framed(x):
    """Matrices that are linear in `x`. The formula does not need them to be rotations."""
    frames = torch.stack([x, x.flip(-1), torch.cat([x[..., 2:], x[..., :2]], -1), x], -2)
    return frames, frames.mT


def fape(x, mask, *_):
    with torch.autocast(x.device.type if not x.is_meta else "cpu", enabled=False):
        frames = framed(x)
    return ml.structure.fape(*frames, mask, points(x), targets(x), mask, clamp=4.0)


STRUCTURE = [
    Operation(
        "structure.distances",
        lambda x, m, *_: ml.structure.distances(points(x), m, anchors(x)[None]),
        per_position(lambda v, *_: geometry.distances(points(v), anchors(v))),
        per_position=True,
    ),
    Operation(
        "structure.nearest_neighbors",
        lambda x, m, *_: ml.structure.nearest_neighbors(points(x), m, 2)[0],
        per_position(nearest_two),
        per_position=True,
    ),
    Operation(
        "structure.superpose",
        lambda x, m, w, _: ml.structure.superpose(points(x), targets(x), m, weights=w),
        per_position(lambda v, w, _: geometry.superpose(points(v), targets(v), w)),
        weighted=True,
        per_position=True,
    ),
    Operation(
        "structure.rmsd",
        lambda x, m, w, _: ml.structure.rmsd(points(x), targets(x), m, weights=w),
        per_row(lambda v, w, _: geometry.rmsd(points(v), targets(v), w)),
        weighted=True,
    ),
    Operation(
        "structure.lddt",
        lambda x, m, *_: ml.structure.lddt(points(x), targets(x), m, cutoff=2.5),
        per_row(lambda v, *_: geometry.lddt(points(v), targets(v), 2.5) + 0 * v.square().sum()),
    ),
    Operation(
        "structure.frames_from_points",
        lambda x, m, *_: ml.structure.frames_from_points(*corners(x), m).flatten(-2),
        per_position(lambda v, *_: geometry.frames(*corners(v)).flatten(-2)),
        per_position=True,
    ),
    Operation(
        "structure.fape",
        fape,
        per_row(lambda v, *_: geometry.fape(*framed(v), points(v), targets(v), clamp=4.0)),
        result="loss",
    ),
]


def heads(x):
    """Two heads of queries, keys and values, which are parts of `x`."""
    split = x.unflatten(-1, (2, 2)).transpose(-2, -3)
    return split, split.flip(-1), split.flip(-3)


def self_attention(x, mask, *_):
    with sdpa_kernel(SDPBackend.MATH):  # the only one of torch's that has every derivative
        return ml.masked_attention(*heads(x), mask).transpose(1, 2).flatten(2)


def attend(v, *_):
    query, key, value = heads(v)
    return ((query @ key.mT / math.sqrt(2)).softmax(-1) @ value).transpose(0, 1).flatten(1)


OPERATIONS = [
    *STRUCTURE,
    Operation("masked_attention", self_attention, per_position(attend), per_position=True),
    Operation(
        "masked_topk",
        lambda x, m, *_: ml.masked_topk(x, column(m), 3, 1)[0],
        per_row(top_three),
        result="same",
    ),
    Operation(
        "masked_quantile",
        lambda x, m, *_: ml.masked_quantile(x, column(m), 0.375, 1),
        per_row(lambda v, *_: v.quantile(0.375, 0)),
    ),
    reduction("masked_prod", per_row(lambda v, *_: v.prod(0), 1), result="sum", empty=1),
    *[
        Operation(
            f"masked_norm:{order}",
            along_length(ml.masked_norm, ord=order),
            per_row(lambda v, *_, order=order: torch.linalg.vector_norm(v, order, 0)),
        )
        for order in (2, 3)
    ],
    reduction(
        "masked_cumsum", per_position(lambda v, *_: v.cumsum(0)), result="sum", per_position=True
    ),
    Operation(
        "masked_cumsum:discounted",
        lambda x, m, *_: ml.masked_cumsum(x, column(m), 1, discount=0.75, reverse=True),
        per_position(discounted),
        per_position=True,
    ),
    Operation(
        "fill_forward",
        lambda x, m, *_: ml.fill_forward(x, column(m), 1),
        filled_forward,
        result="same",
    ),
    Operation(
        "masked_reductions",
        lambda x, m, w, _: ml.masked_reductions(x, column(m), column(w), 1, eps=0.25),
        eps_mean(0.25),
        weighted=True,
    ),
    reduction("masked_sum", per_row(POOLS["sum"]), weighted=True, result="sum"),
    reduction("masked_mean", eps_mean(1e-8), weighted=True),
    reduction("masked_var", per_row(variance), weighted=True),
    reduction("masked_std", per_row(deviation), weighted=True),
    reduction("masked_amax", per_row(POOLS["max"]), result="same"),
    reduction("masked_amin", per_row(POOLS["min"]), result="same"),
    reduction("masked_argmax", locate(torch.argmax), result="index", empty=-1),
    reduction("masked_argmin", locate(torch.argmin), result="index", empty=-1),
    reduction("masked_median", per_row(lambda v, *_: v.median(0).values), result="same"),
    reduction(
        "masked_logsumexp", per_row(lambda v, *_: v.logsumexp(0), -math.inf), empty=-math.inf
    ),
    Operation(
        "masked_softmax:last_axis",
        lambda x, m, *_: ml.masked_softmax(x.mT, m if m is None else m[:, None]).mT,
        per_position(lambda v, *_: v.softmax(0)),
        per_position=True,
    ),
    reduction("masked_softmax", per_position(lambda v, *_: v.softmax(0)), per_position=True),
    reduction(
        "masked_log_softmax",
        per_position(lambda v, *_: v.log_softmax(0), -math.inf),
        empty=-math.inf,
        per_position=True,
    ),
    reduction(
        "masked_center",
        per_position(lambda v, w, _: v - mean(v, w)),
        weighted=True,
        per_position=True,
    ),
    reduction("masked_standardize", per_position(standardize), weighted=True, per_position=True),
    Operation(
        "masked_reduce",
        lambda x, m, w, _: ml.masked_reduce(x, m, "... l c, ... l -> ... c", "mean", weights=w),
        eps_mean(1e-8),
        weighted=True,
    ),
    Operation(
        "tensor_utils",
        lambda x, m, *_: ml.tensor_utils.masked_mean(column(m), x, 1),
        eps_mean(1e-4),
    ),
    Operation(
        "MaskedSum", apply_along_length, per_row(POOLS["sum"]), lambda: ml.MaskedSum(1), True, "sum"
    ),
    Operation(
        "MaskedMean", apply_along_length, eps_mean(0.5), lambda: ml.MaskedMean(1, eps=0.5), True
    ),
    Operation(
        "MaskedReduce",
        apply_layer,
        per_row(lambda v, *_: v.unflatten(1, (2, 2)).amax((0, 2))),
        lambda: ml.MaskedReduce("b l (g k), b l -> b g", "max", k=2),
        result="same",
    ),
    *map(pool, POOLS),
    *map(segment_pool, POOLS),
    Operation(
        "MaskedPool",
        apply_layer,
        per_row(lambda v, w, _: torch.cat([mean(v, w), deviation(v, w)])),
        lambda: ml.MaskedPool(["mean", "std"]),
        weighted=True,
    ),
    Operation(
        "MaskedAttentionPool",
        apply_layer,
        per_row(attention),
        lambda: ml.MaskedAttentionPool(CHANNELS, 2),
    ),
    Operation(
        "MaskedAttentionPool:std",
        apply_layer,
        per_row(attention),
        lambda: ml.MaskedAttentionPool(CHANNELS, 2, std=True),
    ),
    Operation(
        "fill_padding",
        lambda x, m, *_: ml.fill_padding(x, m),
        masked_by_ones,
        result="same",
        per_position=True,
    ),
    Operation("unpad", lambda x, m, *_: ml.unpad(x, m), lambda x, m, *_: x[m], result="same"),
    Operation("repad", repadded, masked_by_ones, result="same", per_position=True),
    norm(
        "MaskedBatchNorm",
        lambda: ml.MaskedBatchNorm(CHANNELS, track_running_stats=False),
        batch_norm,
    ),
    norm("MaskedBatchNorm:eval", lambda: ml.MaskedBatchNorm(CHANNELS).eval(), batch_norm),
    norm("MaskedGroupNorm", lambda: ml.MaskedGroupNorm(2, CHANNELS), group_norm(2)),
    norm(
        "MaskedInstanceNorm",
        lambda: ml.MaskedInstanceNorm(CHANNELS, affine=True),
        group_norm(CHANNELS),
    ),
    Operation(
        "MaskedSequential",
        lambda x, m, _, layer: layer(x.mT, m)[0].mT,
        per_position(lambda v, _, layer: nn.Sequential(*layer)(v.T[None])[0].T),
        lambda: ml.MaskedSequential(nn.GroupNorm(1, CHANNELS)),
        per_position=True,
    ),
    *map(averaged, ["token", "sequence", "sequence_sum"]),
    Operation(
        "Tally",
        lambda x, m, w, _: sum([ml.Tally.of(x, m, weights=w)] * 2).mean(),
        lambda x, m, w, _: average(x[m], w[m][:, None], m, "token"),
        weighted=True,
        result="loss",
    ),
    elementwise("masked_mse_loss", F.mse_loss),
    elementwise("masked_l1_loss", F.l1_loss, "sequence"),
    elementwise("masked_huber_loss", F.huber_loss, "sequence_sum"),
    elementwise("masked_binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits),
    Operation(
        "masked_cross_entropy",
        lambda x, m, w, _: ml.masked_cross_entropy(x, labels(x, m), m, weights=w),
        cross_entropy,
        weighted=True,
        result="loss",
    ),
    Operation(
        "masked_linear_cross_entropy",
        linear_cross_entropy,
        cross_entropy,
        lambda: nn.Linear(CHANNELS, 3),
        weighted=True,
        result="loss",
    ),
]

# Exports that map no values and mask to a result, with the file that tests each instead.
TESTED_ELSEWHERE = {
    "LengthBatchSampler": "test_batching.py",
    "masked_vmap": "test_vmap.py",
    "show_config": "test_kernels.py",
    "use_kernels": "test_kernels.py",
    "lengths_to_mask": "test_masks_and_packing.py",
    "pair_mask": "test_masks_and_packing.py",
    "GradientAverager": "test_averaging.py",
    "window_scales": "test_averaging.py",
    "counted_windows": "test_counted.py",
    "segment_ids": "test_packed.py",
    "pad_sequences": "test_packed.py",
    "audit_padding": "test_audit.py",
    "assert_padding_invariant": "test_audit.py",
    "PaddingReport": "test_audit.py",
    "window_mask": "test_stock_layers.py",
    "mask_model": "test_mask_model.py",
    "unmask_model": "test_hosts.py",
    "explain_masking": "test_hosts.py",
    "unpad_sequences": "test_masks_and_packing.py",
}

# Right padding, left padding, holes, nothing, everything, and a single entry.
MASK = torch.tensor(
    [
        [1, 1, 1, 1, 0, 0, 0],
        [0, 0, 1, 1, 1, 1, 1],
        [0, 1, 0, 1, 1, 0, 1],
        [0, 0, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 1, 0, 0, 0],
    ],
    dtype=torch.bool,
)


def batch(device="cpu", dtype=torch.float64, weighted=False, mask=MASK, garbage=torch.nan):
    """`x`, mask and weights, with `garbage` at the excluded positions."""
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(*mask.shape, CHANNELS, generator=generator, dtype=torch.float64, device="cpu")
    weights = torch.rand(mask.shape, generator=generator, dtype=torch.float64, device="cpu") + 0.5
    if garbage is not None:
        x[~mask.cpu()], weights[~mask.cpu()] = garbage, garbage
    return x.to(device, dtype), mask.to(device), weights.to(device, dtype) if weighted else None


def expected(operation, x, mask, weights=None, bound=None):
    """The oracle's result in float64."""
    weights = torch.ones_like(mask) if weights is None else weights
    layer = (bound or operation.build(x.device)).layer
    return operation.oracle(x.double(), mask, weights.double(), layer)


def gradients(result, *inputs, **options):
    """The gradients of a fixed random projection of the finite results."""
    generator = torch.Generator().manual_seed(3)
    factors = torch.randn(result.shape, generator=generator, device="cpu").bfloat16().to(result)
    inputs = [tensor for tensor in inputs if tensor is not None]
    slopes = factors * result.isfinite()
    return torch.autograd.grad(result, inputs, slopes, materialize_grads=True, **options)
