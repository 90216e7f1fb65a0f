"""Tallies, the masked losses, and averaging over micro-batches and ranks."""
