"""The primitives that every operation is composed from, and their back ends."""
