"""Races against hand-written forms and other peers. Run them with `make bench`."""
