"""Running a network on the included rows only."""

from collections.abc import Callable

from torch import Tensor


def map_rows(function: Callable[..., Tensor], mask: Tensor, *tensors: Tensor) -> Tensor:
    """Apply `function` to the included rows only, and give the others 0.

    `mask` has the tensors' leading shape. This reads its values, so an accelerator waits.
    """
    included = mask.flatten().nonzero().squeeze(1)
    if included.shape[0] == mask.numel():
        return function(*tensors)
    packed = function(*(t.flatten(0, mask.ndim - 1).index_select(0, included) for t in tensors))
    result = packed.new_zeros((mask.numel(), *packed.shape[1:])).index_put_((included,), packed)
    return result.view(mask.shape + result.shape[1:])
