"""Reading the arguments of a call under mask_model into samples."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from . import conventions, packed_rows
from .columns import with_own_columns
from .containers import opened
from .declaration import Arguments, Declaration, MaskMeans, names_in, spelled
from .documents import numbers_in
from .extents import included, is_numbers
from .one_name import BATCH_AXES, OneName
from .samples import Samples, Terms, of_documents
from .trees import holders_in

_MOST_REMEMBERED = 4096


class UnclearError(Exception):
    """The arguments can be read in two ways. The message says how to tell which is meant."""


def say_what_is_padded(doubt: str | None, *readings: Declaration | None) -> UnclearError:
    calls = " or ".join(f"mask_model(model, {spelled(own)})" for own in readings if own)
    return UnclearError(f"{doubt}. Say what is padded, as in {calls}.")


def say_who_shares(name: str, shape: Any, cause: str) -> UnclearError:
    return UnclearError(
        f"{name} of shape {list(shape)} may have an entry for each sample, {cause}. If all samples "
        f"share it, pass {name}[None], or bind it to the model."
    )


class Reader:
    """For one way into a model. `masks` is a declaration, or one mask's name."""

    def __init__(
        self, forward: Callable[..., Any], masks: Declaration | str, means: MaskMeans
    ) -> None:
        self._takes_numbers = means == "documents"
        means = "included" if self._takes_numbers else means
        self.masks, self.means = masks, means
        self.names = (masks,) if isinstance(masks, str) else tuple(masks)
        self.knows_packed_rows = self.names[0] == conventions.MASK and means == "included"
        self.arguments = Arguments(forward, self.names)
        self._one_name = OneName(self.names[0], means, self.arguments.named)
        # Under one name, the mask may be meant for what a forward passes its **kwargs on to.
        is_passed_on = self.arguments.has_keywords and isinstance(masks, str)
        self.left_out = [] if is_passed_on else self.arguments.added
        self._is_cut: dict[
            tuple[str, Any], bool
        ] = {}  # by the name and shape of an undeclared input

    def mask_in(self, given: Mapping[str, Any]) -> Any:
        return opened(given, self.names).get(self.names[0])

    def includes_all(self, mask: Any) -> bool:
        """The host reads the mask, so a bad value in it is an error and no device's assertion."""
        if self._takes_numbers:
            numbers = numbers_in(self.names[0], mask)
            return bool(((numbers == numbers[:, :1]) & (numbers > 0)).all())
        is_positions = isinstance(mask, Tensor) and not is_numbers(self.means)
        return is_positions and bool(included(self.names[0], mask.cpu(), self.means).all())

    def _declaration(self, given: Mapping[str, Any], has_documents: bool) -> Declaration:
        if not isinstance(self.masks, str):
            values = opened(given, [*names_in(self.masks), *conventions.dotted_names(given)])
            return conventions.completed(self.masks, values, self.arguments.named)
        ordered = {name: given[name] for name in self.arguments.positional if name in given}
        reading = self._one_name.read(ordered | dict(given), mask := self.mask_in(given))
        if reading.doubt is not None and (has_documents or not self.includes_all(mask)):
            raise say_what_is_padded(reading.doubt, reading.declared)
        return reading.declared

    def _documents_in(self, given: Mapping[str, Any]) -> Tensor | None:
        if self._takes_numbers:
            return numbers_in(self.names[0], self.mask_in(given))
        return packed_rows.documents_in(given, self.names[0]) if self.knows_packed_rows else None

    def read(self, given: Mapping[str, Any], positional: int) -> Samples | None:
        """Returns None if the masks cover nothing in this call."""
        if conventions.has_a_filled_cache(given):
            return None
        columns, numbers = given.get(conventions.LAST_COLUMNS), self._documents_in(given)
        if numbers is not None and self.knows_packed_rows:
            given = {
                name: None if name in conventions.OF_PACKED_ROWS else value
                for name, value in given.items()
                if name not in conventions.OF_PACKED_ROWS or name in self.arguments.named
            }
        if isinstance(columns, Tensor) or (columns and numbers is not None):
            given = {**given, conventions.LAST_COLUMNS: 0}
        declared = self._declaration(given, numbers is not None)
        values = opened(given, names_in(declared))
        if not any(
            values.get(mask) is not None and values.get(name) is not None
            for mask, covered in declared.items()
            for name in covered
        ):
            return None
        axes = BATCH_AXES if isinstance(self.masks, str) else (0,)
        try:
            terms = Terms(declared, self.means, positional, self.left_out, axes)
            samples = (
                Samples(values, terms) if numbers is None else of_documents(values, terms, numbers)
            )
        except ValueError:
            if holders_in([*given.values()]):  # the mask covers what the cache holds as well
                return None
            raise
        self._check_who_shares(samples)
        samples = conventions.with_own_positions(samples)
        is_cut = isinstance(columns, Tensor) or (type(columns) is int and columns > 0)
        is_cut &= numbers is None
        return with_own_columns(samples, columns) if is_cut else samples  # type: ignore[arg-type]

    def _check_who_shares(self, samples: Samples) -> None:
        """An input must not be cut by sample in one call, and shared in another."""
        for name, x, role in zip(samples.names, samples.tensors, samples.roles, strict=True):
            if role.padded or samples.count == 1 or x.shape[:1] in ((), (1,)):
                continue
            if len(self._is_cut) < _MOST_REMEMBERED:
                self._is_cut.setdefault((name, x.shape), role.batch is not None)
            if self._is_cut.get((name, x.shape), role.batch is not None) != (
                role.batch is not None
            ):
                cause = "but it had that shape beside a batch of another size too"
                raise say_who_shares(name, x.shape, cause)
