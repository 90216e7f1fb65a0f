"""Calls that are no torch functions: this library's own operations, and TorchScript's."""

from typing import Any

from torch import Tensor

from ...._core.alignment import as_bool, with_rank
from ...._functional.pooling import masked_pool
from ...sliding.spans import beside
from ..call import Call
from ..layout import PLAIN, ApartError, UnsureError
from ..registry import Rule
from .reductions import without_axes


def primitive(call: Call, x: Tensor, mask: Tensor, *others: Tensor | None) -> Any:
    """It gets the tracker's mask in addition to the model's."""
    kernel, slices, _, options = call.function.__self__.launch(x)  # type: ignore[attr-defined]
    if any(call.varies(number) for number in (slices.segments, *options.values())):
        raise UnsureError("it is given a padded size", loses=True)
    operands = [(t, range(t.ndim)) for t in (x, mask, *others) if t is not None]
    layout, axes = call.meet(operands, range(x.ndim)), list(slices.axes)
    is_pointwise = kernel.name in ("fill", "affine")
    if not is_pointwise and (own := call.mask(call.give(x.view_as(x), layout), axes)) is not None:
        mask = with_rank(as_bool(mask), x.ndim) & beside(own, x)
    result = call.run(x, mask)
    first, *statistics = result if isinstance(result, tuple) else (result,)
    call.give(statistics, PLAIN)
    call.give(first, layout if kernel.maps else without_axes(layout, x.ndim, axes, slices.keepdim))
    return result


def script(call: Call, *_: Any, **__: Any) -> Any:
    raise ApartError("it is TorchScript, whose calls cannot be seen", loses=True)


SCRIPT = Rule("TorchScript", script, lambda f, x: f(x), moves=False)
RULE = Rule("masked_layers", primitive, lambda _, x: masked_pool(x.mT, None), moves=False)
