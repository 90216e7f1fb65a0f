"""Tensors that a model keeps from a call, such as a penalty. Each is one more output."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.with_masks import Form, Outputs
from ..trust.places import Place, form_of


class Kept(NamedTuple):
    place: Place
    form: Form | None  # of what the model puts there. None if it writes into a buffer instead.
    is_read: bool = False  # whether a call uses what the one before has left

    def store(self, tensors: Iterator[Tensor]) -> None:
        if self.form is not None:
            self.place.write(self.form.filled(tensors))
            return
        with torch.no_grad():
            self.place.tensor.copy_(next(tensors))  # type: ignore[attr-defined]

    def stand_in(self) -> Place:
        """Returns a place that changes with the form of what is kept, and not with its values."""
        return Place(
            self.place.name, partial(_outline, self.place, self.is_read), lambda _: None, _is_alike
        )


def _outline(place: Place, with_forms: bool) -> tuple[Form, list[Any]]:
    tensors, form = Outputs.of(place.read())
    return form, [form_of(x) for x in tensors] if with_forms else []


def _is_alike(a: tuple[Form, list[Any]], b: tuple[Form, list[Any]]) -> bool:
    return a[0].is_like(b[0]) and a[1] == b[1]


def left_before(kept: Sequence[Kept]) -> Iterable[Tensor]:
    """Yields the tensors that now lie in the places that a graph reads, always in one order."""
    for own in kept:
        if own.form is None:
            yield own.place.tensor  # type: ignore[attr-defined]
        elif own.is_read:
            yield from Outputs.of(own.place.read()).tensors
