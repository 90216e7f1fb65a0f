"""Select, scatter and fill, all with true meaning included."""

import math
from collections.abc import Sequence
from functools import reduce
from numbers import Real

import torch
from torch import Tensor

from .._core.alignment import (
    align,
    as_bool,
    check_device,
    fits,
    from_left,
    from_right,
    including_all,
    with_rank,
)
from .._core.checks import as_size, check_choice, check_values, refuse_dtensor, resolve_dim
from .._core.runtime import is_free_to_read, without_autocast
from .._core.transfers import send
from .._kernels import shortcut
from .._kernels.primitives.fill import Fill, fill
from .masks import PaddingSide, lengths_to_mask


def _check_fill(value: Tensor | float, x: Tensor) -> Tensor | float:
    """Return `value` as a number that `x`'s dtype can hold, or as a tensor beside `x`."""
    if isinstance(value, Tensor):
        return value.to(x.device)
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"value must be a number or a tensor, got {type(value).__name__}.")
    if x.is_floating_point():
        holds = not torch.finfo(x.dtype).max < abs(value) < torch.inf
    elif x.dtype == torch.bool:
        holds = value in (0, 1)
    else:
        holds = torch.iinfo(x.dtype).min <= value <= torch.iinfo(x.dtype).max and value % 1 == 0
    if not holds:
        raise ValueError(f"value must fit {x.dtype}, got {value}. Convert the tensor first.")
    return value


def _fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return fill(x, mask, value)
    value = from_right("value", value, x).to(x.dtype)
    return torch.where(with_rank(as_bool(mask), x.ndim), x, value)


def fill_padding(x: Tensor, mask: Tensor | None, value: Tensor | float = 0) -> Tensor:
    """A copy of `x` with `value` at the excluded positions.

    Use it on inputs before they enter a model: no later mask can repair the NaN gradient that a
    weight gets from a NaN input.

    Args:
        x: Values of any dtype.
        mask: Over the leading axes of `x`. An axis may have size 1.
        value: A number, or a tensor that broadcasts to `x`, such as a learned vector.

    Example:
        >>> fill_padding(torch.tensor([2.0, 4.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor([2., 4., 0.])
    """
    if type(value) is int:  # as a key, a float would mistake -0.0 for 0.0
        return shortcut.call(_filled, x, mask, None, value)
    check_values("x", x)
    return _fill(x, align(from_left, x, mask)[0], _check_fill(value, x))


def _filled(x: Tensor, mask: Tensor | None, _: None, value: int) -> shortcut.Described:
    check_values("x", x)
    mask = align(from_left, x, mask)[0]
    _check_fill(value, x)
    return Fill(value), (x, mask)


def unpad(x: Tensor, mask: Tensor | None) -> Tensor:
    """The included entries, packed along one axis in order: `x[mask]`.

    The result's shape depends on the data, so an accelerator waits, and `vmap` over the mask and
    the meta device do not work.

    Args:
        x: `[*, ...]`.
        mask: `[*]`, over the leading axes of `x`. An axis may have size 1. None stands for a
            mask `[B, L]` that includes all.

    Returns:
        `[count, ...]`. With a mask of `x`'s rank this is `torch.masked_select`.

    Example:
        >>> unpad(torch.tensor([[1, 2], [3, 0]]), torch.tensor([[1, 1], [1, 0]]))
        tensor([1, 2, 3])
    """
    check_values("x", x)
    if mask is None:
        return x.flatten(0, min(1, x.ndim - 1)).clone()
    refuse_dtensor("x", x, "unpad")
    mask = as_bool(mask)
    from_left("mask", mask, x)
    mask = mask.expand(x.shape[: mask.ndim])
    if 0 < mask.ndim < x.ndim and x.is_contiguous():
        # This copies whole rows, unlike indexing.
        return x.flatten(0, mask.ndim - 1).index_select(0, mask.flatten().nonzero().squeeze(1))
    return x[mask]


def repad(values: Tensor, mask: Tensor | None, value: Tensor | float = 0) -> Tensor:
    """Scatter packed `values` back to the included positions: the inverse of `unpad`.

    Args:
        values: `[count, ...]`, one row for each included position.
        mask: `[*]`. None stands for a mask `[B, L]` that includes all, and needs a full `value`.
        value: What excluded positions get: a number, or a tensor that broadcasts to the result.
            A tensor of the result's full rank also gives the size of axes where `mask` has 1,
            so `repad(values, mask, x)` is `x.masked_scatter(mask, values)`.

    Returns:
        `[*, ...]`.

    Example:
        >>> repad(torch.tensor([1, 2, 3]), torch.tensor([[1, 1], [1, 0]]), value=-1)
        tensor([[ 1,  2],
                [ 3, -1]])
    """
    check_values("values", values)
    refuse_dtensor("values", values, "repad")
    if mask is None:
        if not (isinstance(value, Tensor) and value.ndim == values.ndim + 1):
            raise ValueError(
                "mask=None has no shape to scatter to. Give the padded tensor too, as in "
                "repad(values, None, x)."
            )
        mask = including_all(values, 2)
    mask = as_bool(mask)
    check_device("mask", mask, values)
    value = _check_fill(value, values)
    row_shape = values.shape[1:]
    if isinstance(value, Tensor) and value.ndim == mask.ndim + len(row_shape):
        leading = value.shape[: mask.ndim]
        mask = mask.expand(leading) if fits(mask.shape, leading) else mask
    flat = mask.reshape(-1)
    if is_free_to_read(flat):
        rows = flat.nonzero().squeeze(1)
        if len(rows) != len(values):
            raise ValueError(
                f"values must have one row for each included position, got {len(values)} rows "
                f"for {len(rows)} positions. If unpad broadcast the mask, expand it here too."
            )
        if not isinstance(value, Tensor):
            padded = values.new_full((len(flat), *row_shape), value).index_put_((rows,), values)
            return padded.view(mask.shape + row_shape)
    # Excluded positions read a spare first row, so no shape depends on the data.
    spare = torch.nn.functional.pad(values, [0, 0] * len(row_shape) + [1, 0])
    padded = spare.index_select(0, torch.where(flat, flat.cumsum(0), 0)).reshape(
        mask.shape + row_shape
    )
    return _fill(padded, mask, value)


def pad_sequences(
    sequences: Sequence[Tensor] | Tensor,
    *,
    dim: int | Sequence[int] = 0,
    padding_side: PaddingSide = "right",
    multiple_of: int = 1,
    value: float = 0,
) -> tuple[Tensor, Tensor]:
    """Stack sequences of different lengths. Gradients flow back to them.

    Args:
        sequences: Tensors `[length, ...]`, or a nested tensor `[B, j, ...]`, for whose lengths an
            accelerator waits.
        dim: The axis or axes of one item that vary: 1 for clips `[C, T]`, (1, 2) for images
            `[C, H, W]`, and (0, 1) for pairs `[L, L, C]`.
        padding_side: "right" or "left".
        multiple_of: The padded length is rounded up to a multiple of this.
        value: What the padding holds.

    Returns:
        `x` `[B, ...]`, with each item's axes in their order, and a bool mask over the batch and the
        axes that vary, such as `[B, L]` or `[B, H, W]`.

    Example:
        >>> x, mask = pad_sequences([torch.tensor([1, 3]), torch.tensor([2, 4, 9])])
        >>> masked_mean(x, mask)
        tensor([2., 5.])
    """
    check_choice("padding_side", padding_side, ("right", "left"))
    multiple_of = as_size("multiple_of", multiple_of)
    if isinstance(sequences, Tensor) and not sequences.is_nested:
        raise TypeError(
            "sequences must be a list of tensors or a nested tensor, got a dense tensor. "
            "If it is padded already, make its mask with lengths_to_mask."
        )
    listed = list(sequences.unbind() if isinstance(sequences, Tensor) else sequences)
    if not listed:
        raise ValueError("sequences must hold at least one tensor, which may be empty.")
    for number, sequence in enumerate(listed):
        check_values(f"sequences[{number}]", sequence)
        check_device(f"sequences[{number}]", sequence, listed[0])
    axes = sorted(resolve_dim(dim, listed[0].ndim))
    fixed = [[n for axis, n in enumerate(item.shape) if axis not in axes] for item in listed]
    for sequence, sizes in zip(listed, fixed, strict=True):
        if sizes != fixed[0] or sequence.ndim != listed[0].ndim:
            raise ValueError(
                f"sequences may differ along dim={dim} only, got {list(listed[0].shape)} and "
                f"{list(sequence.shape)}. Name every axis that varies in dim."
            )
    masks = []
    for axis in axes:
        lengths = [sequence.shape[axis] for sequence in listed]
        length = (max(lengths) + multiple_of - 1) // multiple_of * multiple_of
        on_device = send(torch.tensor(lengths, device="cpu"), listed[0].device)
        own = lengths_to_mask(on_device, length, padding_side=padding_side)
        masks.append(own.view(len(listed), *[length if a == axis else 1 for a in axes]))
    mask, front = reduce(torch.logical_and, masks), list(range(len(axes)))
    # Copying each into place would make backward quadratic in the batch.
    with without_autocast(listed[0]):
        packed = torch.cat([item.movedim(axes, front).flatten(0, front[-1]) for item in listed])
    padded = repad(packed, mask, value).movedim([a + 1 for a in front], [a + 1 for a in axes])
    return padded.contiguous(), mask


def unpad_sequences(
    x: Tensor, mask: Tensor | None, *, dim: int | Sequence[int] = 0
) -> list[Tensor]:
    """The inverse of `pad_sequences`: each sample without its padding. Gradients flow back to `x`.

    Args:
        x: `[B, ...]`.
        mask: Over the batch and the axes that vary, such as `[B, L]` or `[B, H, W]`, or with the
            rank of `x`, as `masked_vmap` returns it. One `[B, L]` also serves several axes, as of
            pairs. Holes are closed. An accelerator waits for it.
        dim: The axis or axes of one item that vary.

    Returns:
        A list of `B` tensors. One without holes is a view of `x`.

    Example:
        >>> unpad_sequences(torch.tensor([[1, 3, 0], [2, 4, 9]]), lengths_to_mask([2, 3]))
        [tensor([1, 3]), tensor([2, 4, 9])]
    """
    check_values("x", x, min_rank=2)
    axes = sorted(resolve_dim(dim, x.ndim - 1))
    if mask is None:
        return list(x.unbind())
    kept = _over_the_axes(mask, x, axes)
    lines = [
        kept.movedim(axis, -1).flatten(1, -2).any(1) if kept.ndim > 2 else kept
        for axis in range(1, kept.ndim)
    ]
    if not torch.equal(kept.flatten(1).sum(1), torch.stack([own.sum(1) for own in lines]).prod(0)):
        raise ValueError(
            "mask must include whole rows and columns, or a sample has no shape of its own. For a "
            "flat list of the included entries, use unpad."
        )
    items = list(x.unbind())
    for axis, line in zip(axes, lines * len(axes), strict=False):
        items = [_included_part(item, axis, own) for item, own in zip(items, line, strict=True)]
    return items


def _over_the_axes(mask: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    """On the CPU, as `[B, *widths]`, or as `[B, L]` for several axes of that width."""
    check_values("mask", mask, min_rank=2)
    kept, wanted = as_bool(mask.cpu()), [len(x), *[x.shape[axis + 1] for axis in axes]]
    own = [size for axis, size in enumerate(kept.shape) if axis - 1 in axes or not axis]
    if kept.ndim == x.ndim and own == wanted and kept.numel() == math.prod(wanted):
        return kept.reshape(wanted)
    is_shared = kept.ndim == 2 and [len(kept), *[kept.shape[1]] * len(axes)] == wanted
    if not (is_shared or list(kept.shape) == wanted):
        raise ValueError(
            f"mask must have the shape {wanted} for x of shape {list(x.shape)} and dim={axes}, got "
            f"{list(mask.shape)}. dim names the axes of one item that vary, without the batch axis."
        )
    return kept


def _included_part(item: Tensor, axis: int, line: Tensor) -> Tensor:
    places = line.nonzero().flatten()
    start, end = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
    if end - start == len(places):
        return item.narrow(axis, start, end - start)
    return item.index_select(axis, send(places, item.device))
