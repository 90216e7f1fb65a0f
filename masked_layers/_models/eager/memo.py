"""What a pass has worked out for one layer, kept for the next, which is nearly always alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .layout import Layout
from .sizes import AskingSize, BatchSize, carried

_PLAIN = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device}


class UnlikeError(Exception):
    """An argument that no key can stand for."""


def key_of(values: Sequence[Any], layout_of: Callable[[Tensor], Layout | None]) -> list[Any]:
    """All that a rule's answer depends on, unless the rule reads values."""
    key: list[Any] = []
    for value in values:
        if (kind := type(value)) in _PLAIN:
            key += kind, value
        elif isinstance(value, Tensor):
            if (layout := layout_of(value)) is None:
                raise UnlikeError
            key += id(layout), value.shape, value.stride()
        elif kind in (tuple, list, torch.Size):
            key += kind, *key_of(value, layout_of), None
        elif kind is slice:
            key += kind, *key_of((value.start, value.stop, value.step), layout_of)
        elif kind is AskingSize:
            own = carried(value)
            key += int.__int__(own), own.each, own.token, own.source, own.spans_batch
        elif kind is BatchSize:
            key += value.samples, value.token
        else:
            raise UnlikeError
    return key
