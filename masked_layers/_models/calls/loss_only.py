"""`loss_only`: a training step that returns a loss gives up its other outputs."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..._core.runtime import pytree
from .trees import holds_state, tensors_in


def _is_dropped(leaf: Any) -> bool:
    return (
        leaf.ndim > 0 if isinstance(leaf, Tensor) else holds_state(leaf) and bool(tensors_in(leaf))
    )


def with_losses_only(
    model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = forward(*args, **kwargs)
    # Where there is a field of that name, another scalar is only a term, as that of experts is.
    losses = getattr(result, "loss", result)
    if not (
        model.training and any(not x.ndim and x.is_floating_point() for x in tensors_in(losses))
    ):
        return result
    if isinstance(result, Mapping) and hasattr(result, "loss"):  # transformers' leaves out a None
        return type(result)(
            **{key: y for key, y in result.items() if isinstance(y, Tensor) and not y.ndim}
        )
    return pytree.tree_map(lambda leaf: None if _is_dropped(leaf) else leaf, result)
