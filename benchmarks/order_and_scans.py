"""The contenders for operations that torch's own sorting, products and scans carry."""

from math import inf, nan

import torch
from torch import Tensor

import masked_layers as ml

from .contenders import Contenders, Masks

DISCOUNT = 0.99


def _discounted_by_loop(x: Tensor, m: Masks) -> Tensor:
    """The loop of RL trainers."""
    sums, running, factors = [], torch.zeros_like(x[:, 0]), DISCOUNT**m.gate
    for term, factor in zip((x * m.gate).unbind(1), factors.unbind(1), strict=True):
        running = term.addcmul(factor, running)
        sums.append(running)
    return torch.stack(sums, 1) * m.gate


def _discounted_by_powers(x: Tensor, m: Masks) -> Tensor:
    """It overflows after 8,800 steps at this discount."""
    powers = DISCOUNT ** m.gate.cumsum(1)
    return (x * (m.gate / powers)).cumsum(1) * (powers * m.gate)


def _fill_forward(x: Tensor, m: Masks) -> Tensor:
    latest = torch.arange(x.shape[1], device=x.device).where(m.bool, -1).cummax(1).values[..., None]
    return x.gather(1, latest.clamp_min(0).expand_as(x)) * (latest >= 0)


ORDER_AND_SCANS = {
    "top-k": Contenders(
        lambda x, m: ml.masked_topk(x, m.column, 8, 1)[0],
        [lambda x, m: (x + m.gate.log()).topk(8, 1).values],
        lambda x, m: x.where(m.column, -inf).topk(8, 1).values,
    ),
    "quantile": Contenders(
        lambda x, m: ml.masked_quantile(x, m.column, 0.25, 1),
        [lambda x, m: x.where(m.column, nan).nanquantile(0.25, 1)],
    ),
    "product": Contenders(
        lambda x, m: ml.masked_prod(x, m.column, 1),
        [lambda x, m: torch.addcmul(1 - m.gate, x, m.gate).prod(1)],
        lambda x, m: x.where(m.column, 1).prod(1),
        prepare=lambda x: 1 + x / 100,  # or every product would vanish
    ),
    "norm": Contenders(
        lambda x, m: ml.masked_norm(x, m.column, 1),
        [
            lambda x, m: torch.linalg.vector_norm(x * m.gate, dim=1),
            lambda x, m: torch.bmm(m.row_gate, x.square()).squeeze(1).sqrt(),
        ],
    ),
    "cumsum": Contenders(
        lambda x, m: ml.masked_cumsum(x, m.column, 1),
        [lambda x, m: (x * m.gate).cumsum(1) * m.gate],
    ),
    "discounted sum": Contenders(
        lambda x, m: ml.masked_cumsum(x, m.column, 1, discount=DISCOUNT),
        [_discounted_by_loop, _discounted_by_powers],
    ),
    "fill_forward": Contenders(lambda x, m: ml.fill_forward(x, m.column, 1), [_fill_forward]),
}
