"""The oracle for mask_model: a function of `[N, 4, L]` on each sample alone."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import masked_layers as ml

from .alone import padded_batch

LENGTHS = [[12], [7], [9]]


class Function(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(x)


def route_of(model):
    return ml.explain_masking(model).route


def own_part(batched, alone, row, side):
    """The sample's part of an output whose batch comes first."""
    ends = [
        slice(0, n) if side == "right" else slice(size - n, size)
        for n, size in zip(alone.shape, batched.shape, strict=True)
    ]
    return batched[(slice(row, row + 1), *ends[1:])]


def assert_as_alone(run, side, lengths=LENGTHS, size=13, route=None, **options):
    """In value, length and gradient, with NaN in the padding."""
    x, mask, where = padded_batch(lengths, [size], side)
    model = ml.mask_model(Function(run).eval(), **{"if_unsure": "raise"} | options)
    batched, found, wanted = tree_leaves(model(x, mask=mask)), [], []
    assert route in (None, route_of(model))
    for row, box in enumerate(where):
        alone = tree_leaves(run(x[(slice(row, row + 1), slice(None), *box)]))
        found += [own_part(y, own, row, side) for y, own in zip(batched, alone, strict=True)]
        wanted += alone
    assert_close(found, wanted, equal_nan=True)
    totals = [[y.sin().real.sum() for y in side if y.requires_grad] for side in (found, wanted)]
    if totals[1]:
        assert_close(*(torch.autograd.grad(sum(total), x) for total in totals))
    return route_of(model)
