"""Operators said in terms of the few that have a rule, as ordinary torch code on one sample.

A size is a `torch.SymInt` here, and each `if` on one becomes a guard. What is not rewritten here
is taken apart by torch's own definitions.
"""

from . import counting, indexing, layers, making, moving, reducing, windows

__all__ = ["counting", "indexing", "layers", "making", "moving", "reducing", "windows"]
