"""The oracle for torch's own layers: each sample run alone, with its padding cut off."""

import torch
from torch.testing import assert_close


def boxes(lengths, shape, side):
    """For each sample, a slice along each padded axis."""

    def place(length, size):
        start = {"right": 0, "left": size - length, "both": (size - length) // 2}[side]
        return slice(start, start + length)

    return [tuple(map(place, own, shape)) for own in lengths]


def padded_batch(lengths, shape, side="right", channels=4, garbage=torch.nan, unpadded=()):
    """`x` [N, C, *shape, *unpadded] in float64, its mask [N, *shape], and the samples' boxes."""
    where, mask = boxes(lengths, shape, side), torch.zeros(len(lengths), *shape, dtype=torch.bool)
    for row, box in zip(mask, where, strict=True):
        row[box] = True
    x = torch.randn(len(lengths), channels, *shape, *unpadded, dtype=torch.float64)
    x.movedim(1, -1)[~mask] = garbage
    return x.requires_grad_(), mask, where


def run_alone(layer, x, where):
    """Each sample's output without the batch axis, or None if torch refuses the sample."""
    outputs = []
    for sample, box in zip(x, where, strict=True):
        own = sample[(None, slice(None), *box)]
        try:
            outputs.append(layer(own)[0] if own.numel() else None)
        except RuntimeError:
            outputs.append(None)
    return outputs


def assert_equals_alone(y, mask, wanted, inputs):
    """In value, length and gradient. Excluded outputs must be 0."""
    assert not y.movedim(1, -1)[~mask].any()
    found, expected = [], []
    for row, own, alone in zip(y, mask, wanted, strict=True):
        if alone is None or not alone.numel():
            assert not own.any()
            continue
        for axis in range(own.ndim):
            assert (
                own.movedim(axis, 0).reshape(own.shape[axis], -1).any(1).sum()
                == alone.shape[axis + 1]
            )
        found.append(row[:, own].flatten())
        expected.append(alone.flatten())
    if found:
        found, expected = torch.cat(found), torch.cat(expected)
        assert_close(found, expected, rtol=1e-9, atol=1e-10)
        slopes = torch.randn_like(found)
        grads = [
            torch.autograd.grad(result, inputs, slopes, retain_graph=True, materialize_grads=True)
            for result in (found, expected)
        ]
        assert_close(*grads, rtol=1e-8, atol=1e-9)
