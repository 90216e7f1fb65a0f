"""Where pickles of models under mask_model look for this class."""

from .._tracking.model import MaskedForward

__all__ = ["MaskedForward"]
