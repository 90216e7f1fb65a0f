"""The functions of OpenFold's `tensor_utils`, with its names and arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._core.checks import Dim, check_tensor
from ._core.dtypes import cast, work_dtype
from ._functional.reductions import masked_reductions
from ._structure.distances import squared_distances

__all__ = [
    "add",
    "batched_gather",
    "dict_map",
    "dict_multimap",
    "flatten_final_dims",
    "masked_mean",
    "one_hot",
    "permute_final_dims",
    "pts_to_distogram",
    "tensor_tree_map",
    "tree_map",
]


def masked_mean(mask: Tensor | None, value: Tensor, dim: Dim, eps: float = 1e-4) -> Tensor:
    """`Σ mask·value / (eps + Σ mask)`, with the mask first, as OpenFold calls it.

    Here alone a mask may be fractional, and then acts as weights. A value under a zero mask is
    excluded, so NaN there does not leak, and float16 does not overflow.

    Args:
        mask: Non-negative. It broadcasts to `value` from the right.
        value: Floating, integer or bool.
        dim: An axis, or a list or tuple of axes.
        eps: Added to the denominator, so one included 1.0 gives 0.9999.

    Returns:
        A tensor of `value`'s dtype, or the default float dtype. An empty slice gives 0.

    Example:
        >>> from masked_layers import tensor_utils
        >>> tensor_utils.masked_mean(torch.tensor([1.0, 0.0]), torch.tensor([1.0, torch.nan]), -1)
        tensor(0.9999)
    """
    check_tensor("value", value)
    if mask is None:
        return masked_reductions(value, None, dim=dim, eps=eps)
    check_tensor("mask", mask)
    included = mask.bool()
    return masked_reductions(value, included, None if included is mask else mask, dim, eps=eps)


def add(m1: Tensor, m2: Tensor, inplace: bool) -> Tensor:
    """`m1 + m2`, written into `m1` if `inplace`.

    Example:
        >>> tensor_utils.add(torch.ones(2), torch.ones(2), inplace=False)
        tensor([2., 2.])
    """
    return m1.add_(m2) if inplace else m1 + m2


def permute_final_dims(tensor: Tensor, inds: Sequence[int]) -> Tensor:
    """A view with the last `len(inds)` axes in that order, where 0 is the first of them.

    Example:
        >>> tensor_utils.permute_final_dims(torch.ones(9, 2, 3, 4), (2, 0, 1)).shape
        torch.Size([9, 4, 2, 3])
    """
    if len(inds) > tensor.ndim or sorted(inds) != list(range(len(inds))):
        raise ValueError(
            f"inds must hold each of 0 to n - 1 once, for the last n axes of {list(tensor.shape)}, "
            f"got {list(inds)}."
        )
    kept = tensor.ndim - len(inds)
    return tensor.permute([*range(kept), *[kept + axis for axis in inds]])


def flatten_final_dims(t: Tensor, no_dims: int) -> Tensor:
    """The last `no_dims` axes as one.

    Example:
        >>> tensor_utils.flatten_final_dims(torch.ones(9, 2, 3), 2).shape
        torch.Size([9, 6])
    """
    if not 1 <= no_dims <= t.ndim:
        raise ValueError(f"no_dims must lie in [1, {t.ndim}] for {list(t.shape)}, got {no_dims}.")
    return t.flatten(-no_dims)


def pts_to_distogram(
    pts: Tensor, min_bin: float = 2.3125, max_bin: float = 21.6875, no_bins: int = 64
) -> Tensor:
    """The bin of each pair's distance: `[*, N, 3]` to int64 `[*, N, N]`.

    The `no_bins - 1` edges are evenly spaced from `min_bin` to `max_bin`. A distance on an edge
    goes below it, and NaN goes to the last bin, so mask the pairs in the loss.

    Example:
        >>> tensor_utils.pts_to_distogram(torch.tensor([[0.0, 0, 0], [3, 4, 0]]), 2, 8, 5)
        tensor([[0, 2],
                [2, 0]])
    """
    points = cast(pts.detach(), work_dtype(pts))
    edges = torch.linspace(min_bin, max_bin, no_bins - 1, device=pts.device)
    return torch.bucketize(squared_distances(points, points).sqrt().contiguous(), edges)


def one_hot(x: Tensor, v_bins: Tensor) -> Tensor:
    """A new last axis, in float32, that marks the nearest of the values `v_bins`.

    Example:
        >>> tensor_utils.one_hot(torch.tensor([1.2]), torch.tensor([0.0, 1.0, 2.0]))
        tensor([[0., 1., 0.]])
    """
    nearest = (x.unsqueeze(-1) - v_bins).abs().argmin(-1, keepdim=True)
    return (nearest == torch.arange(v_bins.shape[0], device=x.device)).float()


def batched_gather(data: Tensor, inds: Tensor, dim: int = 0, no_batch_dims: int = 0) -> Tensor:
    """`data` indexed by `inds` along `dim`, for each index of the first `no_batch_dims` axes.

    `inds` starts with those axes too. As in any indexing by tensors, if other axes stand between
    them and `dim`, those come after the axes of `inds`.

    Example:
        >>> data, inds = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[2], [0]])
        >>> tensor_utils.batched_gather(data, inds, dim=1, no_batch_dims=1)
        tensor([[3],
                [4]])
    """
    axis = dim + data.ndim if dim < 0 else dim
    if not 0 <= no_batch_dims <= axis < data.ndim:
        raise IndexError(
            f"dim must be an axis of {list(data.shape)} after the first {no_batch_dims}, got {dim}."
        )
    batch: list[Any] = [
        torch.arange(size, device=data.device).view(size, *[1] * (inds.ndim - a - 1))
        for a, size in enumerate(data.shape[:no_batch_dims])
    ]
    return data[(*batch, *[slice(None)] * (axis - no_batch_dims), inds)]


def dict_multimap(fn: Callable[[list[Any]], Any], dicts: Sequence[dict]) -> dict:
    """`fn` of the list of values under each key of the first dict, through nested dicts.

    Example:
        >>> tensor_utils.dict_multimap(sum, [{"a": {"b": 1}}, {"a": {"b": 2}}])
        {'a': {'b': 3}}
    """
    columns = {key: [each[key] for each in dicts] for key in dicts[0]}
    return {
        key: dict_multimap(fn, values) if isinstance(values[0], dict) else fn(values)
        for key, values in columns.items()
    }


def tree_map(fn: Callable[[Any], Any], tree: Any, leaf_type: type | tuple[type, ...]) -> Any:
    """`fn` of each leaf, in plain dicts, lists and tuples like `tree`'s. Other types are an error.

    Example:
        >>> tensor_utils.tree_map(abs, {"a": [-1, (-2,)]}, int)
        {'a': [1, (2,)]}
    """
    if isinstance(tree, dict):
        return dict_map(fn, tree, leaf_type)
    if isinstance(tree, (list, tuple)):
        branches = [tree_map(fn, branch, leaf_type) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if not isinstance(tree, leaf_type):
        raise TypeError(
            f"tree must hold only dicts, lists, tuples and {leaf_type}, got {type(tree).__name__}. "
            "Take that entry out, or name its type in leaf_type."
        )
    return fn(tree)


def dict_map(fn: Callable[[Any], Any], dic: dict, leaf_type: type | tuple[type, ...]) -> dict:
    """`tree_map` of each value of a mapping.

    Example:
        >>> tensor_utils.dict_map(abs, {"a": -1}, int)
        {'a': 1}
    """
    return {key: tree_map(fn, value, leaf_type) for key, value in dic.items()}


def tensor_tree_map(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree_map` where the leaves are tensors.

    Example:
        >>> tensor_utils.tensor_tree_map(torch.sum, {"a": [torch.ones(2)]})
        {'a': [tensor(2.)]}
    """
    return tree_map(fn, tree, Tensor)
