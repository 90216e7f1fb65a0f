"""Pooling a sequence axis into segments."""

from torch import Tensor

from .._core.alignment import align, from_left
from .._core.checks import as_size, check_integers, check_values
from .._core.slices import Slices
from .pooling import Mode, check_modes, pool


def masked_segment_pool(
    x: Tensor,
    mask: Tensor | None,
    index: Tensor,
    num_segments: int,
    mode: Mode = "mean",
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """Pool positions into segments: atoms into residues, tokens into words or documents.

    Args:
        x: `[*, L, C]`.
        mask: `[*, L]`, or `[*, L, C]` for gaps in single channels. An axis may have size 1.
        index: Each position's segment, `[*, L]`, in any order. It may hold anything
            where excluded, and must lie in `[0, num_segments)` where included.
        num_segments: `S`.
        mode, weights: As in `masked_pool`.

    Returns:
        `[*, S, C]` for each mode. An empty segment gives zeros, or -inf for "logsumexp".

    Example:
        >>> x, index = torch.tensor([[1.0], [3.0], [5.0], [99.0]]), torch.tensor([0, 0, 1, -1])
        >>> masked_segment_pool(x, index >= 0, index, num_segments=3)
        tensor([[2.],
                [5.],
                [0.]])
    """
    modes = check_modes(mode, weights)
    check_values("x", x, min_rank=2)
    check_integers("index", index)
    num_segments = as_size("num_segments", num_segments, least=0)
    mask, weights = align(from_left, x, mask, weights)
    if from_left("index", index, x).ndim == x.ndim and index.shape[-1] != 1:
        raise ValueError(
            f"index must be [*, L] for x [*, L, C], got {list(index.shape)} for {list(x.shape)}. "
            "Segments take whole positions, so drop its last axis."
        )
    slices = Slices((x.ndim - 2,), True, True, num_segments)
    return pool(x, mask, weights, index.long(), slices, modes)
