"""The rules, a file for each family of torch's functions.

A rule takes the `Call` and then the function's own arguments. It returns what each sample would get
alone, with its layout noted, or raises `UnsureError` before it has changed anything.
"""

from . import (
    attention,
    creation,
    indexing,
    joining,
    losses,
    norms,
    pointwise,
    primitives,
    products,
    recurrent,
    reductions,
    reshaping,
    scans,
    sizes,
    spectra,
    windows,
)

__all__ = [
    "attention",
    "creation",
    "indexing",
    "joining",
    "losses",
    "norms",
    "pointwise",
    "primitives",
    "products",
    "recurrent",
    "reductions",
    "reshaping",
    "scans",
    "sizes",
    "spectra",
    "windows",
]
