"""Geometry with missing points: points `[*, N, 3]`, masks `[*, N]` and frames `[*, N, 4, 4]`."""

from ._structure.distances import distances, lddt, nearest_neighbors
from ._structure.frames import fape, frames_from_points
from ._structure.superposition import rmsd, superpose

__all__ = [
    "distances",
    "fape",
    "frames_from_points",
    "lddt",
    "nearest_neighbors",
    "rmsd",
    "superpose",
]
