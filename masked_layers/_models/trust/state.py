"""A snapshot of a model's state: whether it has changed, and putting it back."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import getitem, is_
from typing import Any

from .places import ABSENT, Attributes, Contents, Form, Place, Stream, form_of, is_same


class State:
    """What some places hold now."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places, self._saved = places, list[Any]()
        self._glance: _Glance | None = None
        self.catch_up()

    def catch_up(self) -> None:
        """Save the places that have been added since."""
        if len(self._saved) < len(self.places):
            self._saved += [place.read() for place in self.places[len(self._saved) :]]

    def _pairs(self) -> list[tuple[Place, Any]]:
        return list(zip(self.places, self._saved, strict=False))

    def changed(self) -> list[Place]:
        return [place for place, saved in self._pairs() if place.changes(saved)]

    def changes(self, among: Collection[Place] | None = None) -> dict[str, Any]:
        """The old values, by name. A random stream moves by itself, so it does not count."""
        found: dict[str, Any] = {}
        for place, saved in self._pairs():
            if not isinstance(place, Stream) and (among is None or place in among):
                found |= place.changes(saved)
        return found

    def restore(self, is_spared: Callable[[Place], bool] = lambda _: False) -> list[Place]:
        """Returns the places that had changed."""
        changed = []
        for place, saved in self._pairs():
            if place.changes(saved):
                changed.append(place)
            if (changed[-1:] == [place] or getattr(place, "left_out", None)) and not is_spared(
                place
            ):
                place.write(saved)
        return changed

    def is_unchanged(self) -> bool:
        """As `not changes()`, but quick enough for every call."""
        if self._glance is not None and self._glance.sees_no_change():
            return True
        if self.changes():
            return False
        self._glance = _Glance(self._pairs())
        return True


class _Glance:
    """All places in a few flat lists, which C compares by identity. It may raise a false alarm."""

    def __init__(self, pairs: list[tuple[Place, Any]]) -> None:
        self._holders: list[Any] = []
        self._tables: list[Any] = []
        self._keys: list[str] = []
        self._views: list[Any] = []
        self._tensors: list[Any] = []
        self._others: list[tuple[Place, Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._empty: list[Any] = []
        for place, saved in pairs:
            if isinstance(place, Attributes):
                keys = list(filter(place.watches, place.table))
                self._holders.append(place.table)
                self._tables += [place.table] * len(keys)
                self._keys += keys
            elif isinstance(place, Contents) and not saved:
                self._empty.append(place.container)
            elif isinstance(place, Contents):
                self._holders.append(place.container)
                self._views += place.views
            elif isinstance(place, Form):
                self._tensors.append(place.tensor)
            elif type(place) is Place and saved is not ABSENT and place.compare is is_same:
                self._readers.append(place.get)
            elif not isinstance(place, Stream):
                self._others.append((place, saved))
        self._sizes, self._forms = list(map(len, self._holders)), list(map(form_of, self._tensors))
        self._values = list(self._present())

    def _present(self) -> Any:
        singles = [read() for read in self._readers]
        return chain(
            map(getitem, self._tables, self._keys), singles, chain.from_iterable(self._views)
        )

    def sees_no_change(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._holders)) == self._sizes
                and all(map(is_, self._present(), self._values))
                and list(map(form_of, self._tensors)) == self._forms
                and not any(place.changes(saved) for place, saved in self._others)
            )
        except (LookupError, AttributeError, ValueError, RuntimeError):  # something is gone
            return False
