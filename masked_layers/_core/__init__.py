"""Argument checks, the reductions that everything else is built on, and their tuned paths."""
