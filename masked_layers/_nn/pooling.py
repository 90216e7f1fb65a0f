"""Pooling layers."""

import torch
from torch import Tensor, nn

from .._core.alignment import align, as_bool, check_both_distributed, from_left, with_rank
from .._core.checks import as_size, check_flag, check_values
from .._core.dtypes import cast, float_dtype, work_dtype
from .._core.runtime import is_free_to_read
from .._core.slices import Slices
from .._functional.pooling import Mode, check_modes, concatenate, masked_pool
from .._functional.rows import map_rows
from .._kernels.primitives.fill import fill
from .._kernels.primitives.softmax import Softmax
from .._kernels.primitives.variance import Variance
from .._kernels.primitives.weighted_sum import WeightedSum

_MAX_SCORER_WIDTH = 128


class MaskedPool(nn.Module):
    """`masked_pool` as a layer, called as `layer(x, mask, weights=None)`.

    Example:
        >>> MaskedPool(["mean", "max"])(torch.ones(2, 5, 8), lengths_to_mask([5, 3])).shape
        torch.Size([2, 16])
    """

    def __init__(self, mode: Mode = "mean") -> None:
        super().__init__()
        modes = check_modes(mode)
        self.mode = mode if isinstance(mode, str) else modes

    def forward(self, x: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
        return masked_pool(x, mask, self.mode, weights=weights)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"


class MaskedAttentionPool(nn.Module):
    """A learned weighted mean: `layer(x, mask)` pools `[*, L, C]` with a mask `[*, L]`.

    Each position gets one score for each head, `score(tanh(hidden(x)))`, where `hidden` has
    `min(features, 128)` outputs. A softmax over the included positions turns the scores into
    weights, and each head pools its own `features / heads` channels.

    Args:
        features: `C`.
        heads: A divisor of `features`.
        std: Whether to append the weighted standard deviation, uncorrected, which makes this
            attentive statistics pooling.

    Returns:
        `[*, C]`, or `[*, 2C]` with `std`. An empty sequence gives zeros.

    Example:
        >>> pool = MaskedAttentionPool(8, heads=2, std=True)
        >>> pool(torch.ones(2, 5, 8), lengths_to_mask([5, 3])).shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        features: int,
        heads: int = 1,
        *,
        std: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features, heads = as_size("features", features), as_size("heads", heads)
        check_flag("std", std)
        if features % heads:
            raise ValueError(f"heads must divide features, got heads={heads}, features={features}.")
        self.features, self.heads, self.std = features, heads, std
        width = min(features, _MAX_SCORER_WIDTH)
        self.hidden = nn.Linear(features, width, device=device, dtype=dtype)
        # A bias would shift all scores alike, which the softmax ignores.
        self.score = nn.Linear(width, heads, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        check_values("x", x, min_rank=2)
        mask, _ = align(from_left, x, mask)
        if x.shape[-1] != self.features or (mask.ndim == x.ndim and mask.shape[-1] != 1):
            raise ValueError(
                f"x must be [*, L, {self.features}] and mask [*, L], got x of shape "
                f"{list(x.shape)} and a mask of shape {list(mask.shape)}."
            )
        check_both_distributed("hidden.weight", self.hidden.weight, x)
        if is_free_to_read(mask) and is_free_to_read(x):
            positions = with_rank(as_bool(mask), x.ndim).squeeze(-1).expand(x.shape[:-1])
            scores = map_rows(self._score, positions, x)
        else:
            scores = self._score(fill(x, mask, 0))
        slices, dtype = Slices((x.ndim - 2,), False, True), float_dtype(x)
        attention = Softmax(slices)(cast(scores, work_dtype(x)), mask)
        by_head = x if self.heads == 1 else x.unflatten(-1, (self.heads, -1))
        pooled = [WeightedSum(slices, dtype)(by_head, mask, attention)]
        if self.std:
            pooled.append(Variance(slices, dtype, 0, is_root=True)(by_head, mask, attention))
        return concatenate([part.flatten(x.ndim - 2) for part in pooled])

    def _score(self, x: Tensor) -> Tensor:
        return self.score(self.hidden(cast(x, self.hidden.weight.dtype)).tanh())

    def extra_repr(self) -> str:
        return f"{self.features}, heads={self.heads}, std={self.std}"
