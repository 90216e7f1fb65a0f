"""Running along an axis, from one included entry to the next."""

from torch import Tensor

from .._core.alignment import align_for_axis
from .._core.checks import check_flag, check_fraction
from .._core.dtypes import float_dtype, sum_dtype
from .._core.slices import Slices
from .._kernels.primitives.hold import Hold
from .._kernels.primitives.running_sum import RunningSum


def masked_cumsum(
    x: Tensor, mask: Tensor | None, dim: int = -1, *, discount: float = 1.0, reverse: bool = False
) -> Tensor:
    """The running sum `y = x + discount · (y at the included entry before)`, and 0 where excluded.

    Args:
        x, mask: As in `masked_reductions`.
        dim: One axis.
        discount: In `[0, 1]`. It applies once for each included step, and never for a gap.
        reverse: Whether to run from the end, as for the returns of rewards.

    Returns:
        A tensor of `x`'s shape and dtype. Without a discount, integers and bools give int64.

    Example:
        >>> masked_cumsum(torch.tensor([4.0, 9.0, 1.0]), torch.tensor([1, 0, 1]), discount=0.5)
        tensor([4., 0., 3.])
    """
    mask, axis = align_for_axis(x, mask, dim)
    check_fraction("discount", discount)
    check_flag("reverse", reverse)
    dtype = sum_dtype(x, None) if discount == 1 else float_dtype(x)
    return RunningSum(Slices((axis,), True), dtype, discount, reverse)(x, mask)


def fill_forward(x: Tensor, mask: Tensor | None, dim: int = -1, *, reverse: bool = False) -> Tensor:
    """Give each position the latest included value up to it, or 0 if there is none yet.

    Args:
        x, mask: As in `masked_reductions`.
        dim: One axis.
        reverse: Whether to take the next included value instead.

    Example:
        >>> fill_forward(torch.tensor([9, 2, 9, 9, 5]), torch.tensor([0, 1, 0, 0, 1]))
        tensor([0, 2, 2, 2, 5])
    """
    mask, axis = align_for_axis(x, mask, dim)
    check_flag("reverse", reverse)
    return Hold(Slices((axis,), True), reverse)(x, mask)
