"""The oracle for masked_vmap: a plain loop over the samples, each without its padding."""

import logging
from contextlib import contextmanager
from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from masked_layers._models.graph import graph, results

from .alone import boxes


def pad(samples, axes, side="right", more=2, garbage=None):
    """A batch of samples `[1, *]`, and its mask over these axes."""
    lengths = [[x.shape[axis] for axis in axes] for x in samples]
    widths = [max(own) + more for own in zip(*lengths, strict=True)]
    like, shape = samples[0], list(samples[0].shape[1:])
    for axis, width in zip(axes, widths, strict=True):
        shape[axis - 1] = width
    if garbage is None:
        garbage = (
            torch.nan if like.is_floating_point() else True if like.dtype == torch.bool else 99
        )
    batch = like.new_full((len(samples), *shape), garbage)
    mask = torch.zeros(len(samples), *widths, dtype=torch.bool)
    for row, (x, box) in enumerate(zip(samples, boxes(lengths, widths, side), strict=True)):
        own = dict(zip(axes, box, strict=True))
        batch[(row, *[own.get(axis, slice(None)) for axis in range(1, x.ndim)])] = x[0]
        mask[(row, *box)] = True
    return batch, mask


def assert_matches(result, wanted, sources=(), rtol=1e-7, atol=1e-8, is_clean=True):
    """`wanted` has what the model gave each sample, or None for an empty one."""
    found, expected = [], []
    ys, masks = (pytree.tree_leaves(part) for part in result)
    for number, (y, mask) in enumerate(zip(ys, masks, strict=True)):
        if y is None:
            continue
        assert mask.dtype == torch.bool
        mask = mask.expand_as(y)
        assert not is_clean or not y[~mask].any()
        for row, outputs in enumerate(wanted):
            if outputs is None:
                assert not mask[row].any()
                continue
            own = pytree.tree_leaves(outputs)[number]
            assert_close(y[row][mask[row]], own.flatten(), rtol=rtol, atol=atol, equal_nan=True)
            extents = [
                int(mask[row].movedim(a, 0).reshape(n, -1).any(1).sum())
                for a, n in enumerate(y.shape[1:])
                if own.numel()
            ]
            assert [n for n in extents if n != 1] == [
                n for n in own.shape if n != 1 and own.numel()
            ]
            if own.requires_grad:
                found.append(y[row][mask[row]])
                expected.append(own.flatten())
    if found and sources:
        slopes = [torch.randn_like(own) for own in found]
        options = {"retain_graph": True, "materialize_grads": True}
        grads = [
            torch.autograd.grad(side, sources, slopes, **options) for side in (found, expected)
        ]
        assert_finite_ones_close(*grads, rtol=10 * rtol, atol=10 * atol)


def assert_finite_ones_close(found, wanted, **options):
    """Wherever the reference has a finite gradient."""
    found, wanted = ([x.to_dense() for x in side] for side in (found, wanted))
    kept = [grad.isfinite() for grad in wanted]
    sides = [[x[own] for x, own in zip(side, kept, strict=True)] for side in (found, wanted)]
    assert_close(*sides, **options)


PACKINGS = [None, "rows", "samples"]


@contextmanager
def packing(way):
    """At test sizes, the estimate would always choose the padded batch."""

    def variant_for(*args, stock=graph.Graph.variant_for):
        own, has_documents = stock(*args), args[1].terms.documents is not None
        own = own._replace(skips_unread=False, shares_prefixes=False) if not way else own
        return (
            own if own.is_full else own._replace(packs=way, gives_rows=bool(way) and has_documents)
        )

    with mock.patch.object(graph.Graph, "variant_for", variant_for), logged() as messages:
        yield
    # The check would put another variant in the place of a wrong one.
    assert not [message for message in messages if "dropped" in message]


@contextmanager
def logged():
    messages = []

    class Collector(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())

    logger, handler = logging.getLogger("masked_layers"), Collector()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def routes():
    """Counts the graphs that are captured, and the samples that run in the loop."""
    counts = {}
    with mock.patch.object(results, "run_one", wraps=results.run_one) as run, logged() as messages:
        yield counts
    counts["graphs"] = sum("captured a graph" in message for message in messages)
    counts["looped"] = run.call_count
