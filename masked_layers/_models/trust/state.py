"""A snapshot of a model's state: whether it has changed, and putting it back."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import getitem, is_
from typing import Any

from .places import (
    ABSENT,
    Attributes,
    Contents,
    Entry,
    Form,
    Named,
    Place,
    Stream,
    form_of,
    is_same,
)


class State:
    """What some places held when each was first saved."""

    def __init__(self, places: Sequence[Place], saved: Sequence[Any] = ()) -> None:
        self.places, self._saved = places, list(saved)
        self._flattened: _FlatState | None = None
        self.catch_up()

    def catch_up(self) -> None:
        """Save the places that have been added since."""
        if len(self._saved) < len(self.places):
            self._saved += [place.read() for place in self.places[len(self._saved) :]]
            self._flattened = None

    def pairs(self) -> list[tuple[Place, Any]]:
        return list(zip(self.places, self._saved, strict=False))

    def changed(self) -> list[Place]:
        return [place for place, saved in self.pairs() if place.changes(saved)]

    def changes(self) -> dict[str, Any]:
        """Returns the old values, by name. A random stream moves by itself, and does not count."""
        found: dict[str, Any] = {}
        for place, saved in self.pairs():
            if not isinstance(place, Stream):
                found |= place.changes(saved)
        return found

    def differing(self) -> list[tuple[Place, Any]]:
        """Returns the places that may need putting back, with their old values."""
        return [
            (place, saved)
            for place, saved in self.pairs()
            if getattr(place, "left_out", None) or place.changes(saved)
        ]

    def restore(self) -> None:
        for place, saved in self.differing():
            place.write(saved)

    def restore_only(self, places: Collection[Place]) -> None:
        """Puts back these places, or these entries of its places."""
        wanted = {place.identity() for place in places}
        for place, saved in self.differing():
            parts = (
                place.changed_entries(saved) if isinstance(place, Attributes) else [(place, saved)]
            )
            for part, old in parts:
                if part.identity() in wanted:
                    part.write(old)

    def without(self, left_out: Collection[Place], instead: Sequence[Place]) -> "State":
        """Returns a state that does not watch these places or entries, but those `instead`."""
        identities, pairs = {place.identity() for place in left_out}, list[tuple[Place, Any]]()
        for place, saved in self.pairs():
            table = getattr(place, "table", getattr(place, "container", None))
            keys = {own.key for own in left_out if isinstance(own, Entry) and own.table is table}
            if keys:
                part = Attributes(place.name, None, table, getattr(place, "names", None))
                part.left_out = keys | getattr(place, "left_out", set())
                pairs.append((part, dict(saved)))
            elif place.identity() not in identities:
                pairs.append((place, saved))
        return State([*(place for place, _ in pairs), *instead], [saved for _, saved in pairs])

    def is_unchanged(self) -> bool:
        """As `not changes()`, but quick enough for every call."""
        if self._flattened is not None and self._flattened.sees_no_change():
            return True
        if self.changes():
            return False
        self._flattened = _FlatState(self.pairs())
        return True


class _FlatState:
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
            elif type(place) in (Place, Named) and saved is not ABSENT and place.compare is is_same:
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
