"""Flex attention in plain operators: as scaled_dot_product_attention, or with all its scores."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._core.dtypes import work_dtype
from ...._core.patches import intercepted
from ...._core.runtime import without_autocast
from ...._core.tracing import indexing_under_vmap
from ...trust.reach import Reach

_HOME, _SHAPE_CHECK = "torch.nn.attention.flex_attention", "_validate_block_mask_shape"
_MOST_KEYS = 512  # Beyond that, all scores would take more memory than the rest of a layer does.


class _Dense(NamedTuple):
    mask: Tensor


def _block_mask(
    _: Any, mask_mod: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, device: Any = None, **more: Any
) -> Any:
    """Sorting the blocks would fix their number, so it has only what flex_attention asks of it."""
    home = sys.modules[_HOME]
    mask = home.create_mask(mask_mod, B, H, Q_LEN, KV_LEN, device)
    kind: Any = type("BlockMask", (home.BlockMask,), {"shape": property(lambda own: own.sizes)})
    blocks = object.__new__(kind)
    size = more.get("BLOCK_SIZE", 128)
    blocks.BLOCK_SIZE = (size, size) if isinstance(size, int) else size
    blocks.sizes, blocks.as_tuple = mask.shape, lambda: (_Dense(mask),)
    blocks.kv_num_blocks = SimpleNamespace(device=mask.device)
    return blocks


@contextmanager
def dense_block_masks(reach: Reach) -> Iterator[None]:
    """Stands in for create_block_mask, compiled or not, under each global name that it has."""
    with ExitStack() as undo:
        if (home := sys.modules.get(_HOME)) is not None:
            stock = home.create_block_mask
            if hasattr(home, _SHAPE_CHECK):  # it takes torch's own symbols only, and we check too
                undo.enter_context(intercepted(home, _SHAPE_CHECK, lambda *_: None))
            for table, name, value in [*reach.globals(), (vars(home), "create_block_mask", stock)]:
                if type(value) is FunctionType and stock in (value, vars(value).get("__wrapped__")):
                    undo.enter_context(intercepted(table, name, _block_mask))
        yield


def _changed(scores: Tensor, score_mod: Callable[..., Tensor]) -> Tensor:
    """`score_mod` takes one score and its place along each axis."""
    places = [torch.arange(size, device=scores.device) for size in scores.shape]
    for axis in reversed(range(4)):
        score_mod = torch.vmap(score_mod, (0, *[0 if own == axis else None for own in range(4)]))
    with indexing_under_vmap():
        return score_mod(scores, *places)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    blocks: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    *_: Any,
) -> tuple[Tensor, ...]:
    """Takes the arguments of torch's operator."""
    score, place = query.new_zeros(()), query.new_zeros((), dtype=torch.long)
    with indexing_under_vmap():
        changes_scores = score_mod(score, place, place, place, place) is not score
    if changes_scores and key.shape[2] > _MOST_KEYS:
        raise NotImplementedError(
            f"its flex attention changes the scores of over {_MOST_KEYS} keys"
        )
    mask = blocks[0].mask if isinstance(blocks[0], _Dense) else None
    if mask is None and not (blocks[-1] is sys.modules[_HOME].noop_mask and blocks[:2] == (1, 1)):
        raise NotImplementedError("its flex attention has a block mask that the call has not made")
    groups, wide = query.shape[1] // key.shape[1], work_dtype(query)
    # The graph drops those of these steps that nothing uses.
    with without_autocast(query):
        scores = query.to(wide) @ key.to(wide).repeat_interleave(groups, 1).mT * scale
    scores = _changed(scores, score_mod) if changes_scores else scores
    scores = scores if mask is None else scores.where(mask, -math.inf)
    if changes_scores:
        is_blind = scores.isneginf().all(3, keepdim=True)  # such a query gets zeros
        weights = scores.masked_fill(is_blind, 0).softmax(3).to(query.dtype)
        y = (weights @ value.repeat_interleave(groups, 1)).masked_fill(is_blind, 0)
    else:
        y = F.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=groups > 1
        )
    unit = 1 if options.get("BACKEND") == "FLASH" else math.log(2)
    results = y, scores.logsumexp(3) / unit, scores.amax(3) / unit
    return results if "OUTPUT_MAX" in options else results[:2]
